//! A command in a sandbox, on this process's streams and terminal.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::process::ExitCode;
use std::time::Duration;

use futures::StreamExt;
use futures::future::select_all;
use sandbox_driver::{
    Error, ErrorKind, Exec, ExecProcess, ExecRequest, OutputStream, Signal, Writer,
};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};

use crate::args;
use crate::output::{Failure, Output, Result};
use crate::target::Target;
use crate::terminal::{self, RawMode};
use crate::{flags, spec, streams};

/// A shell's codes for a command that cannot run, for one that is not there, and for SIGPIPE.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
const PIPE_CLOSED: u8 = 141;
/// Ctrl-D.
const END_OF_INPUT: u8 = 4;
/// How long the runtime gets to tell the code of a command that has been killed.
const LAST_WORD: Duration = Duration::from_secs(5);

/// How the attachment to a command ended.
enum End {
    Exited(Option<i32>),
    /// This process got the signal with this number.
    Signalled(i32),
}

pub(crate) async fn run(
    target: &Target,
    arguments: args::Exec,
    output: Output,
) -> Result<ExitCode> {
    let request = request(&arguments)?;
    let driver = target.open_for(&arguments.name).await?;
    let mut exec = match driver.spawn(&arguments.name, request).await {
        Err(error) if error.kind() == ErrorKind::StartFailed => {
            output.report(&error);
            return Ok(code_for_failed_start(&error).into());
        }
        started => started?,
    };
    // It may be read again after its end.
    exec.output = exec.output.fuse().boxed();
    // Nobody would read the command's output or enforce its timeout once this process is gone.
    let kill = async |exec: &mut Exec| {
        if let Err(error) = draining(&mut exec.output, exec.process.kill()).await {
            output.report(&error.context("the command may still run"));
        }
    };
    let code = match attach(&mut exec, arguments.tty).await {
        Ok(End::Exited(code)) => code,
        Ok(End::Signalled(number)) => {
            kill(&mut exec).await;
            Some(128 + number)
        }
        Err(Failure::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            kill(&mut exec).await;
            // A command that had ended by then keeps its own code.
            let waited = tokio::time::timeout(LAST_WORD, exec.process.wait());
            let code = draining(&mut exec.output, waited).await.ok().and_then(|code| code.ok()?);
            code.filter(|code| *code != Signal::KILL.exit_code()).or(Some(PIPE_CLOSED.into()))
        }
        Err(failure @ Failure::Io(_)) => {
            kill(&mut exec).await;
            return Err(failure);
        }
        Err(failure) => return Err(failure),
    };
    let code = code.and_then(|code| u8::try_from(code).ok());
    Ok(code
        .ok_or_else(|| Error::runtime("the runtime does not know the command's exit code"))?
        .into())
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

/// No runtime has a type for a missing program, so its words decide.
fn code_for_failed_start(error: &Error) -> u8 {
    let said = error.message().to_lowercase();
    let missing = said.contains("executable file") && said.contains("not found")
        || said.contains("no such file") && !said.contains("chdir");
    if missing { NOT_FOUND } else { CANNOT_RUN }
}

/// Relays the streams until the command ends or a signal comes. The terminal is as before then.
async fn attach(exec: &mut Exec, tty: bool) -> Result<End> {
    let Exec { stdin, output, process, .. } = exec;
    // The signals are caught first, so that none finds the terminal raw and ends this process.
    let signalled = signalled(tty)?;
    let resized = follow_size(&**process, tty)?;
    let _raw = if tty && stdin.is_some() { RawMode::enter()? } else { None };
    let exited = async {
        streams::relay(output).await?;
        Ok(End::Exited(process.wait().await?))
    };
    tokio::select! {
        end = exited => end,
        number = signalled => Ok(End::Signalled(number)),
        Err(error) = feed(stdin.as_mut(), tty) => Err(error.into()),
        never = resized => match never {},
    }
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

/// Catches the signals that end a program from now on, and gives the number of the first.
/// Without a terminal SIGHUP is left alone, so that `nohup` works.
fn signalled(tty: bool) -> io::Result<impl Future<Output = i32>> {
    let always = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::quit()];
    let caught = always.into_iter().chain(tty.then(SignalKind::hangup)).map(|kind| {
        let mut signal = signal(kind)?;
        Ok(Box::pin(async move {
            signal.recv().await;
            kind.as_raw_value()
        }))
    });
    let first = select_all(caught.collect::<io::Result<Vec<_>>>()?);
    Ok(async { first.await.0 })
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
