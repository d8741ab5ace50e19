//! Starting a command: its streams, its folder, its environment and its program.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};

use crate::context::{self, Context};
use crate::protocol::{Failure, Run, Subject, errno};
use crate::sys::{self, Spawn};

const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Both ends of a command's streams.
pub(crate) struct Streams {
    /// The command's own.
    pub stdio: [OwnedFd; 3],
    pub input: Option<File>,
    pub outputs: [Option<File>; 2],
    pub terminal: Option<File>,
}

impl Streams {
    pub(crate) fn open(run: &Run) -> io::Result<Self> {
        if let Some(size) = run.terminal {
            let (master, slave) = sys::open_terminal(size)?;
            let (master, slave) = (sys::nonblocking(master)?, OwnedFd::from(slave));
            return Ok(Self {
                stdio: [slave.try_clone()?, slave.try_clone()?, slave],
                input: run.stdin.then(|| master.try_clone()).transpose()?,
                outputs: [Some(master.try_clone()?), None],
                terminal: Some(master),
            });
        }
        let (stdin, input) = match run.stdin.then(io::pipe).transpose()? {
            Some((theirs, own)) => (theirs.into(), Some(sys::nonblocking(own)?)),
            None => (context::null()?, None),
        };
        let ((output, stdout), (errors, stderr)) = (io::pipe()?, io::pipe()?);
        let outputs = [Some(sys::nonblocking(output)?), Some(sys::nonblocking(errors)?)];
        Ok(Self { stdio: [stdin, stdout.into(), stderr.into()], input, outputs, terminal: None })
    }
}

/// Starts the command as a child of this process, and gives its pid.
pub(crate) fn launch(context: &Context, run: &Run, stdio: [OwnedFd; 3]) -> Result<u32, Failure> {
    let workdir = run.workdir.as_ref().map_or(context.workdir.as_path(), Path::new);
    let is_here = context.is_in_workdir && workdir == context.workdir;
    match std::env::set_current_dir(workdir) {
        // A runtime enters the container's own folder before it gives up root.
        Err(error) if is_here && error.kind() == io::ErrorKind::PermissionDenied => {}
        entered => entered.map_err(|error| {
            Failure::of(Subject::Workdir, &error, workdir.as_os_str().as_bytes())
        })?,
    }

    let mut env: BTreeMap<OsString, OsString> = std::env::vars_os().collect();
    if run.terminal.is_some() {
        env.entry("TERM".into()).or_insert("xterm".into());
    }
    env.extend(run.env.iter().map(|(key, value)| (key.into(), value.into())));
    let name = run.command.first().map_or("", String::as_str);
    let keeper = std::process::id();
    // The server reads the note when it reaps the keeper, so one that comes after that is too late.
    let announce = || {
        context.notes.send(keeper, Some(std::process::id()));
        parent_id() == keeper
    };
    let start = || {
        let path = find(name, env.get(&OsString::from("PATH")))?;
        let pair = |(key, value): (&OsString, &OsString)| {
            CString::new([key.as_bytes(), b"=", value.as_bytes()].concat())
        };
        let args = run.command.iter().map(|word| CString::new(word.as_bytes()));
        let spawn = Spawn {
            path: &CString::new(path.as_os_str().as_bytes())?,
            args: &args.collect::<Result<Vec<_>, _>>()?,
            env: &env.iter().map(pair).collect::<Result<Vec<_>, _>>()?,
            stdio: &stdio,
            has_terminal: run.terminal.is_some(),
            file_limit: context.file_limit,
            before_exec: &announce,
        };
        spawn.start()
    };
    let started = start().map_err(|error| Failure::of(Subject::Program, &error, name.as_bytes()));
    if started.is_err() {
        context.notes.send(keeper, None);
    }
    let _ = std::env::set_current_dir("/");
    started
}

/// Looks a program up as a shell does.
fn find(name: &str, path: Option<&OsString>) -> io::Result<PathBuf> {
    if name.contains('/') {
        return Ok(name.into());
    }
    let mut missed = errno::ENOENT;
    for folder in std::env::split_paths(path.unwrap_or(&USUAL_PATH.into())) {
        let program = Path::new(".").join(folder).join(name);
        if program.is_file() {
            match sys::check_access(&program, sys::EXECUTE) {
                Ok(()) => return Ok(program),
                Err(_) => missed = errno::EACCES,
            }
        }
    }
    Err(io::Error::from_raw_os_error(missed))
}
