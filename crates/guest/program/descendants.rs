//! Killing all that descends from a process.

use std::collections::BTreeMap;
use std::fs;

use crate::protocol::errno;
use crate::sys::{self, SIGKILL};

/// A process's parent, and whether it has ended and only waits to be reaped.
fn describe(pid: u32) -> Option<(u32, bool)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name before them is the process's own choice, and may hold anything.
    let fields = stat.rsplit(|byte| *byte == b')').next()?;
    let mut fields = str::from_utf8(fields).ok()?.split_whitespace();
    let is_zombie = fields.next()? == "Z";
    Some((fields.next()?.parse().ok()?, is_zombie))
}

/// Sends SIGKILL to each descendant of `root`. One that is forked meanwhile is left for the next time.
///
/// Returns whether that is hopeless: all that still lives has become another user's.
pub(crate) fn kill_all(root: u32) -> bool {
    let mut children: BTreeMap<u32, Vec<(u32, bool)>> = BTreeMap::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(|name| name.parse().ok());
        if let Some((pid, (parent, is_zombie))) = pid.and_then(|pid| Some((pid, describe(pid)?))) {
            children.entry(parent).or_default().push((pid, is_zombie));
        }
    }
    let (mut killed, mut refused) = (false, false);
    let mut parents = vec![root];
    while let Some(parent) = parents.pop() {
        for (pid, is_zombie) in children.remove(&parent).unwrap_or_default() {
            parents.push(pid);
            // It shows as a zombie too if only its first thread has ended.
            match sys::kill(pid, SIGKILL) {
                Ok(()) => killed |= !is_zombie,
                Err(error) => refused |= !is_zombie && error.raw_os_error() == Some(errno::EPERM),
            }
        }
    }
    refused && !killed
}
