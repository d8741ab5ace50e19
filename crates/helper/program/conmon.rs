//! Rotating the log of a Podman container.
//!
//! conmon empties a log that reaches its limit. So it gets a higher limit, each of its files is also
//! linked in as a segment, and it is told to begin a new file at each quarter of the log's size, as
//! a kubelet does. It writes to the old file until then, so no line is lost.
//!
//! Version 2.1.6 counts towards its limit across those files, and so may begin another by itself at
//! any moment. It does so by opening a spare name and renaming that, so the spare is linked in ahead.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::segments::{self, CONMON_LOG, CONMON_SEGMENTS};
use crate::sys;

/// The line on conmon's control FIFO that has it begin a new file.
const REOPEN: &[u8] = b"2 0 0\n";
/// How long an idle log is left alone, if the kernel will tell of a write and if not.
const IDLE_POLL: (Duration, Duration) = (Duration::from_secs(5), Duration::from_millis(30));
const BUSY_POLL: Duration = Duration::from_millis(10);

/// Starts the log rotator as nobody's child, and in conmon's cgroups, so that it lives as long as conmon
/// does whatever becomes of the driver.
pub(crate) fn detach(conmon: &str, size: &str, folder: &str) -> io::Result<()> {
    let mut rotator = Command::new("/proc/self/exe");
    rotator.arg0("sandbox-helper").args(["rotate", size, folder]).current_dir("/");
    // Root may drive a user's Podman, whose conmon dies of a file that it cannot open.
    let owner = fs::metadata(format!("/proc/{conmon}"))?;
    if owner.uid() != fs::metadata("/proc/self")?.uid() {
        rotator.uid(owner.uid()).gid(owner.gid());
    }
    let pid = rotator.spawn()?.id();
    let cgroups = fs::read_to_string(format!("/proc/{conmon}/cgroup"))?;
    for (controllers, path) in
        cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'))
    {
        let hierarchies = match controllers.trim_start_matches("name=") {
            "" => ["", "unified"],
            named => [named, named],
        };
        // A user may lack the right. It then ends with the driver's service, and conmon's limit holds.
        let join = |hierarchy: &str| {
            let procs = format!("/sys/fs/cgroup/{hierarchy}{path}/cgroup.procs");
            File::options().write(true).open(procs)?.write_all(pid.to_string().as_bytes())
        };
        let _ = hierarchies.into_iter().any(|hierarchy| join(hierarchy).is_ok());
    }
    Ok(())
}

pub(crate) fn rotate(size: &str, home: &Path) -> io::Result<()> {
    sys::leave_session();
    let size: u64 = size.parse().map_err(io::Error::other)?;
    let (log, folder) = (home.join(CONMON_LOG), home.join(CONMON_SEGMENTS));
    fs::create_dir(&folder).or_else(|error| if folder.is_dir() { Ok(()) } else { Err(error) })?;
    let lock = File::create(folder.join(segments::LOCK))?;
    lock.lock()?;

    let open_control = || sys::open_fifo(&home.join("ctl"));
    let mut control = open_control().ok();
    let files = Files { spare: log.with_extension("log.tmp"), log, folder };
    let (watched, mut seen, mut asked) = (File::open(home)?, None, None);
    while let Some(fifo) = &mut control {
        let current = files.log.metadata()?;
        match files.prepare(&current) {
            Ok(false) => continue,
            Ok(true) if current.len() >= size / 4 && asked != Some(current.ino()) => {
                asked = fifo.write_all(REOPEN).ok().map(|()| current.ino());
            }
            // A full disk must not end the rotation for good.
            _ => drop(segments::shrink(&files.folder, size)),
        }
        asked.take_if(|inode| *inode != current.ino());
        let now = Some((current.ino(), current.len()));
        let is_busy = std::mem::replace(&mut seen, now) != now || asked.is_some();
        let is_told = !is_busy && sys::interrupt_on_write(&watched);
        // A write just before that would go untold.
        let pause = match is_busy || files.log.metadata()?.len() != current.len() {
            true => BUSY_POLL,
            false if is_told => IDLE_POLL.0,
            false => IDLE_POLL.1,
        };
        if sys::loses_reader(fifo, pause) {
            control = None;
        }
    }

    // conmon has ended. What it wrote last may be far too much, and only a finished file is trimmed.
    while !files.prepare(&files.log.metadata()?)? {}
    if files.log.metadata()?.len() > size / 4 {
        fs::rename(&files.spare, &files.log)?;
        // The next conmon may have opened the old file already.
        let _ = open_control().and_then(|mut fifo| fifo.write_all(REOPEN));
    }
    segments::shrink(&files.folder, size)
}

struct Files {
    log: PathBuf,
    spare: PathBuf,
    folder: PathBuf,
}

impl Files {
    /// Says whether the current file and the spare are both segments. If not, it takes one step
    /// towards that, after which conmon may have moved on.
    fn prepare(&self, current: &Metadata) -> io::Result<bool> {
        let next = || {
            segments::list(&self.folder)
                .map(|all| self.folder.join(all.last().map_or(0, |last| last + 1).to_string()))
        };
        if current.nlink() == 1 {
            // The spare's number would come before this file's.
            let _ = fs::remove_file(&self.spare);
            fs::hard_link(&self.log, next()?)?;
        } else if !self.spare.exists() {
            let segment = next()?;
            File::options().write(true).create_new(true).mode(0o600).open(&segment)?;
            fs::hard_link(&segment, &self.spare)
                .inspect_err(|_| drop(fs::remove_file(&segment)))?;
        } else {
            return Ok(true);
        }
        Ok(false)
    }
}
