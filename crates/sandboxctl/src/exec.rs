//! A command in a sandbox, on this process's streams and terminal.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::pin::pin;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use futures::{Stream, StreamExt, stream};
use sandbox_driver::{Exec, ExecProcess, ExecRequest, OutputStream, Signal, Writer};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};

use crate::args;
use crate::outcome::Outcome;
use crate::output::{Failure, Output, Result};
use crate::target::Target;
use crate::terminal::{self, RawMode};
use crate::{detached, flags, spec, streams};

/// A shell's code for SIGPIPE.
const PIPE_CLOSED: i32 = 141;
/// Ctrl-D.
const END_OF_INPUT: u8 = 4;
/// How long the runtime gets to tell the code of a command that has been killed.
const LAST_WORD: Duration = Duration::from_secs(5);

pub(crate) async fn run(
    target: &Target,
    arguments: args::Exec,
    output: Output,
) -> Result<ExitCode> {
    if arguments.detach {
        return detached::start(target, &arguments.name, request(&arguments)?, output).await;
    }
    let mut outcome = Outcome::new(arguments.result.as_deref())?;
    let code = async {
        let request = request(&arguments)?;
        let driver = target.open_for(&arguments.name).await?;
        outcome.deadline = request.timeout.map(|limit| Instant::now() + limit);
        follow(driver.spawn(&arguments.name, request).await?, &arguments, &mut outcome, output)
            .await
    };
    let code = code.await;
    outcome.finish(code, output)
}

/// Sees a command to its end, and gives the code to exit with.
async fn follow(
    mut exec: Exec,
    arguments: &args::Exec,
    outcome: &mut Outcome,
    output: Output,
) -> Result<Option<i32>> {
    // It may be read again after its end.
    exec.output = exec.output.fuse().boxed();
    let attached = attach(&mut exec, arguments).await;
    let is_over = matches!(attached, Ok(None) | Err(Failure::Driver(_)));
    // Nobody would read the command's output once this process is gone.
    if !is_over && let Err(error) = draining(&mut exec.output, exec.process.kill()).await {
        output.report(&error.context("the command may still run"));
    }
    let result = tokio::time::timeout(LAST_WORD, exec.process.result());
    outcome.result = draining(&mut exec.output, result).await.ok().and_then(Result::ok);
    let code = outcome.result.and_then(|result| result.code);
    // A command that ended by itself keeps its own code.
    let own = code.filter(|code| *code != Signal::KILL.exit_code());
    match attached {
        Ok(None) => Ok(code),
        Ok(Some(signal)) => Ok(own.or(Some(signal.exit_code()))),
        Err(Failure::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            Ok(own.or(Some(PIPE_CLOSED)))
        }
        Err(failure) => Err(failure),
    }
}

fn request(arguments: &args::Exec) -> Result<ExecRequest> {
    let mut request = ExecRequest::new(&arguments.command).stdin(arguments.interactive);
    (request.container, request.timeout) = (arguments.container.clone(), arguments.timeout);
    (request.user, request.workdir) = (arguments.user.clone(), arguments.workdir.clone());
    request.tty = arguments.tty.then(|| terminal::size().unwrap_or_default());
    for file in &arguments.env_file {
        request.env.append(&mut *spec::read_env(file)?);
    }
    flags::add_variables(&mut request.env, &arguments.env)?;
    request.if_id.clone_from(&arguments.guard.if_id);
    request.validate()?;
    Ok(request)
}

/// Relays the streams until the command ends. The terminal is as before then.
///
/// A signal to this process is passed on, and returned. The command then has until its grace period
/// is over or a second signal comes.
async fn attach(exec: &mut Exec, arguments: &args::Exec) -> Result<Option<Signal>> {
    let (Exec { stdin, output, process, .. }, tty) = (exec, arguments.tty);
    // The signals are caught first, so that none finds the terminal raw and ends this process.
    let mut signals = signals(tty)?;
    let resized = follow_size(&**process, tty)?;
    let _raw = if tty && stdin.is_some() { RawMode::enter()? } else { None };
    let mut exited = pin!(async {
        streams::relay(output).await?;
        Ok(process.wait().await.map(drop)?)
    });
    let signal = tokio::select! {
        end = &mut exited => return end.map(|()| None),
        Some(signal) = signals.next() => signal,
        Err(error) = feed(stdin.as_mut(), tty) => return Err(error.into()),
        never = resized => match never {},
    };
    tokio::select! {
        _ = exited => {}
        _ = signals.next() => {}
        () = tokio::time::sleep(arguments.grace) => {}
        Err(_) = process.signal(signal) => {}
    }
    Ok(Some(signal))
}

/// Passes standard input on, and then its end. Only a failure to read it is an error: a command
/// may end without reading all of it.
async fn feed(command: Option<&mut Writer>, tty: bool) -> io::Result<()> {
    let Some(command) = command else { return Ok(()) };
    let (mut input, mut line_is_open) = (streams::stdin(), false);
    loop {
        let bytes = input
            .fill_buf()
            .await
            .map_err(|error| io::Error::other(format!("cannot read standard input: {error}")))?;
        let (Some(last), read) = (bytes.last(), bytes.len()) else { break };
        line_is_open = *last != b'\n';
        if send(command, bytes).await.is_err() {
            return Ok(());
        }
        input.consume(read);
    }
    // A terminal has no half to close. Its input ends with Ctrl-D at the start of a line.
    let _ = match tty {
        true => send(command, &[END_OF_INPUT; 2][..=usize::from(line_is_open)]).await,
        false => command.shutdown().await,
    };
    Ok(())
}

async fn send(command: &mut Writer, bytes: &[u8]) -> io::Result<()> {
    command.write_all(bytes).await?;
    command.flush().await
}

/// Catches the signals that end a program from now on. Without a terminal SIGHUP is left alone, so
/// that `nohup` works.
fn signals(tty: bool) -> io::Result<impl Stream<Item = Signal> + Unpin> {
    let always = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::quit()];
    let caught = always.into_iter().chain(tty.then(SignalKind::hangup)).map(|kind| {
        let (mut caught, which) = (signal(kind)?, Signal::try_from(kind.as_raw_value()).ok());
        Ok(stream::poll_fn(move |cx| caught.poll_recv(cx).map(|got| got.and(which))))
    });
    Ok(stream::select_all(caught.collect::<io::Result<Vec<_>>>()?))
}

/// Keeps the command's terminal, if it has one, as large as this one.
fn follow_size(
    process: &dyn ExecProcess,
    tty: bool,
) -> io::Result<impl Future<Output = Infallible>> {
    let mut changes = signal(SignalKind::window_change())?;
    Ok(async move {
        while tty && changes.recv().await.is_some() {
            if let Some(size) = terminal::size() {
                // The command may have ended, and a wrong size is no reason to end it.
                let _ = process.resize(size).await;
            }
        }
        pending().await
    })
}

/// Awaits `work` and discards the output meanwhile: a runtime may wait until that has been read.
async fn draining<T>(output: &mut OutputStream, work: impl Future<Output = T>) -> T {
    let drain = async {
        output.count().await;
        pending().await
    };
    tokio::select! {
        done = work => done,
        never = drain => never,
    }
}
