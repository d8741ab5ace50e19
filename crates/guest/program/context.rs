//! What the guest was started with.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::leaders::Notes;
use crate::sys;

/// When each account file last changed, and which file it is.
type Accounts = [Option<(u64, u64, i64, i64)>; 2];

pub(crate) struct Context {
    /// Sets this container's detached commands apart from those of others on its network.
    pub scope: String,
    /// The container's working directory, as a path, since the folder may be made anew.
    pub workdir: PathBuf,
    /// Whether the guest was started there. It stays, since its user may have no way back.
    pub is_in_workdir: bool,
    /// The container's limit on open files. The guest's own is higher.
    pub file_limit: sys::Limit,
    pub notes: Notes,
    accounts: Accounts,
}

fn accounts() -> Accounts {
    ["/etc/passwd", "/etc/group"].map(|path| {
        let found = std::fs::metadata(path).ok()?;
        Some((found.ino(), found.size(), found.ctime(), found.ctime_nsec()))
    })
}

impl Context {
    pub(crate) fn new(scope: &str, workdir: Option<&String>) -> io::Result<Self> {
        sys::block_signals();
        let is_in_workdir = workdir.is_none();
        let workdir = workdir.map_or_else(std::env::current_dir, |path| Ok(path.into()))?;
        let file_limit = sys::raise_file_limit()?;
        Ok(Self {
            scope: scope.to_owned(),
            workdir,
            is_in_workdir,
            file_limit,
            notes: Notes::new()?,
            accounts: accounts(),
        })
    }

    /// Whether the runtime might now give this user other ids, groups or a home than the guest got.
    pub(crate) fn is_stale(&self) -> bool {
        self.accounts != accounts()
    }
}

/// An empty input. Root in a container can remove `/dev/null`.
pub(crate) fn null() -> io::Result<OwnedFd> {
    let device = std::fs::File::options().read(true).write(true).open("/dev/null");
    device.map(OwnedFd::from).or_else(|_| Ok(io::pipe()?.0.into()))
}
