//! Turning a request into a channel, and into the child process behind it.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use crate::channel::{Channel, Ending, Peer};
use crate::context::Context;
use crate::control::Control;
use crate::dial::Dial;
use crate::job::{self, Role};
use crate::launch::Streams;
use crate::protocol::{Failure, Request, Run, Subject, errno};
use crate::sys;

/// The work of a child of the server.
pub(crate) enum Forked {
    /// A detached command has no `stdio` from the server.
    Keeper {
        run: Run,
        stdio: Option<[OwnedFd; 3]>,
        control: Control,
    },
    Worker {
        request: Request,
        input: File,
        output: File,
        control: Control,
    },
}

/// What a request comes to, on each side of a fork.
pub(crate) enum Opened {
    Channel(Channel),
    Child(Forked),
}

pub(crate) fn open(context: &Context, request: Request) -> Result<Opened, Failure> {
    match request {
        Request::Unknown => Err(Failure::new(Subject::Guest, errno::ENOSYS, b"")),
        Request::Run { run } => {
            let program = run.command.first().cloned().unwrap_or_default();
            command(run).map_err(|error| Failure::of(Subject::Guest, &error, program.as_bytes()))
        }
        Request::Dial { port } => {
            let peer = Peer::Socket(Dial::begin(port)?);
            Ok(Opened::Channel(Channel::new(peer, None, None, [None, None])))
        }
        Request::Attach { id, follow } => attach(context, &id, follow)
            .map_err(|error| Failure::of(Subject::Job, &error, id.as_bytes())),
        request => worker(request).map_err(|error| Failure::of(Subject::Guest, &error, b"")),
    }
}

/// The server's end and the child's.
fn control_pair() -> io::Result<(Control, Control)> {
    let (own, theirs) = UnixStream::pair()?;
    own.set_nonblocking(true)?;
    Ok((Control::new(own), Control::new(theirs)))
}

fn command(run: Run) -> io::Result<Opened> {
    let streams = run.detach.is_none().then(|| Streams::open(&run)).transpose()?;
    let (own, control) = control_pair()?;
    let Some(keeper) = sys::fork_self()? else {
        let stdio = streams.map(|streams| streams.stdio);
        return Ok(Opened::Child(Forked::Keeper { run, stdio, control }));
    };
    Ok(Opened::Channel(match streams {
        Some(Streams { input, outputs, terminal, .. }) => Channel::new(
            Peer::Command { keeper, has_started: false, terminal },
            Some(own),
            input,
            outputs,
        ),
        None => Channel::new(Peer::Worker(keeper), Some(own), None, [None, None]),
    }))
}

fn worker(request: Request) -> io::Result<Opened> {
    let ((input, feed), (drain, output)) = (io::pipe()?, io::pipe()?);
    let (feed, drain) = (sys::nonblocking(feed)?, sys::nonblocking(drain)?);
    let (own, control) = control_pair()?;
    Ok(match sys::fork_self()? {
        Some(pid) => {
            let outputs = [Some(drain), None];
            Opened::Channel(Channel::new(Peer::Worker(pid), Some(own), Some(feed), outputs))
        }
        None => {
            let (input, output) = (OwnedFd::from(input).into(), OwnedFd::from(output).into());
            Opened::Child(Forked::Worker { request, input, output, control })
        }
    })
}

fn attach(context: &Context, id: &str, follow: bool) -> io::Result<Opened> {
    let output = |role| {
        let socket = follow.then(|| job::connect(context, id, role)).transpose();
        socket.map(|socket| socket.map(|socket| File::from(OwnedFd::from(socket))))
    };
    // The outputs come first, so that the count of dropped bytes covers all that they miss.
    let outputs = [output(Role::Stdout)?, output(Role::Stderr)?];
    let control = Control::new(job::connect(context, id, Role::Control)?);
    Ok(Opened::Channel(Channel::new(Peer::Job(Ending::Unasked), Some(control), None, outputs)))
}
