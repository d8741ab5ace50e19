//! The worker for one request about files. It may block, since it is a process of its own.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::context::Context;
use crate::control::Control;
use crate::protocol::{
    Blob, CHUNK_BYTES, Exit, Failure, Message, Request, Subject, errno, write_record,
};
use crate::tree::{self, At, describe, open_regular, os_error, pump};
use crate::{job, sys};

/// Linux follows no more links in one path.
const MOST_LINKS: usize = 40;

pub(crate) fn work(
    context: &Context,
    request: Request,
    input: File,
    output: File,
    mut control: Control,
) {
    let mut input = BufReader::with_capacity(CHUNK_BYTES, input);
    let mut output = BufWriter::with_capacity(CHUNK_BYTES, output);
    let done = carry_out(context, request, &mut input, &mut output);
    let flushed = |()| output.flush().map_err(|error| Failure::of(Subject::Guest, &error, b""));
    control.send(&match done.and_then(flushed) {
        Ok(()) => Message::Exited { exit: Exit { status: Some(0), ..Exit::default() } },
        Err(failure) => Message::Failed { failure },
    });
}

fn carry_out(
    context: &Context,
    request: Request,
    input: &mut impl Read,
    output: &mut impl Write,
) -> Result<(), Failure> {
    fn path(bytes: &Blob) -> &Path {
        Path::new(OsStr::from_bytes(&bytes.0))
    }
    match &request {
        Request::Read { path: at, limit } => read(path(at), *limit, output).at(path(at)),
        Request::Write { path: at, size, mode } => {
            write(path(at), *size, *mode, input).at(path(at))
        }
        Request::Stat { path: at, follow } => stat(path(at), *follow, output).at(path(at)),
        Request::List { path: at } => list(path(at), output).at(path(at)),
        Request::Remove { path: at, recursive } => remove(path(at), *recursive).at(path(at)),
        Request::Pack { path: at } => tree::pack(path(at), output),
        Request::Unpack { path: at, owners } => tree::unpack(path(at), *owners, input),
        Request::Jobs => job::list(context)
            .and_then(|ids| ids.iter().try_for_each(|id| write_record(id, output)))
            .map_err(|error| Failure::of(Subject::Guest, &error, b"")),
        _ => Err(Failure::new(Subject::Guest, errno::ENOSYS, b"")),
    }
}

fn read(path: &Path, limit: u64, output: &mut impl Write) -> io::Result<()> {
    let (file, found) = open_regular(path)?;
    // A file may grow, and one in /proc does not say its size.
    if found.len() > limit || pump(&mut file.take(limit.saturating_add(1)), output)? > limit {
        return Err(os_error(errno::EFBIG));
    }
    Ok(())
}

/// Where a link at the end of a path leads, and what is there if anything is.
fn destination(path: &Path) -> io::Result<(PathBuf, Option<Metadata>)> {
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        match fs::symlink_metadata(&path) {
            Ok(found) if found.is_symlink() => path = path.with_file_name(fs::read_link(&path)?),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok((path, None)),
            found => return Ok((path, Some(found?))),
        }
    }
    Err(os_error(errno::ELOOP))
}

/// Writes beside the file and then renames, so that a reader sees the old content or the new.
fn write(path: &Path, size: u64, mode: Option<u32>, input: &mut impl Read) -> io::Result<()> {
    let (path, old) = destination(path)?;
    let names_folder =
        [&b"/"[..], b"/.", b"/.."].iter().any(|end| path.as_os_str().as_bytes().ends_with(end));
    match &old {
        _ if names_folder || old.as_ref().is_some_and(Metadata::is_dir) => {
            return Err(os_error(errno::EISDIR));
        }
        Some(old) if !old.is_file() => return Err(os_error(errno::ENODEV)),
        // The rename would ask only the folder.
        Some(_) => sys::check_access(&path, sys::WRITE)?,
        None => fs::create_dir_all(path.parent().unwrap_or(&path))?,
    }
    let nonce = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let draft = path.with_file_name(format!(".sandbox-write-{}-{nonce:x}", std::process::id()));
    let mode = mode.or(old.as_ref().map(|old| old.mode() & 0o777));
    // Nobody else may open it before it has a mode that lets them.
    let first_mode = if mode.is_some() { 0o600 } else { 0o666 };
    let mut file = File::options().write(true).create_new(true).mode(first_mode).open(&draft)?;
    let mut fill = || {
        if pump(&mut input.take(size), &mut file)? < size {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        // Only root can give a file away. Anybody else's new file is their own, as from an editor.
        if let Some(old) = &old {
            let _ = fchown(&file, Some(old.uid()), Some(old.gid()))
                .or_else(|_| fchown(&file, None, Some(old.gid())));
        }
        mode.iter().try_for_each(|mode| file.set_permissions(Permissions::from_mode(*mode)))?;
        fs::rename(&draft, &path)
    };
    fill().inspect_err(|_| drop(fs::remove_file(&draft)))
}

fn stat(path: &Path, follow: bool, output: &mut impl Write) -> io::Result<()> {
    let found = if follow { fs::metadata(path) } else { fs::symlink_metadata(path) }?;
    let name = path.file_name().unwrap_or(path.as_os_str());
    write_record(&describe(path, Blob(name.as_bytes().to_vec()), &found)?, output)
}

fn list(folder: &Path, output: &mut impl Write) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = Blob(entry.file_name().into_vec());
        match entry.metadata().and_then(|found| describe(&entry.path(), name, &found)) {
            // It has been removed meanwhile.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            described => write_record(&described?, output)?,
        }
    }
    Ok(())
}

fn remove(path: &Path, recursive: bool) -> io::Result<()> {
    // With a slash or a dot at its end, a link would stand for the folder that it leads to.
    let path: PathBuf = path.components().collect();
    if path.file_name().is_none() {
        return Err(os_error(errno::EINVAL));
    }
    match fs::symlink_metadata(&path)?.is_dir() {
        true if recursive => fs::remove_dir_all(path),
        true => fs::remove_dir(path),
        false => fs::remove_file(path),
    }
}
