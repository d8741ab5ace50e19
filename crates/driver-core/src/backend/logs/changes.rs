//! Waiting for a new file in a folder.

use std::path::Path;
use std::time::Duration;

/// Docker can rotate a small log through all its files within milliseconds, so a follower asks the
/// kernel to wake it. A user has only 128 such watchers by default, and without one it polls.
pub(super) struct Changes(Option<std::os::fd::OwnedFd>);

impl Changes {
    #[cfg(target_os = "linux")]
    pub(super) fn of(folder: &Path) -> Self {
        use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
        let events = WatchFlags::CREATE | WatchFlags::MOVED_TO;
        let watcher = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self(watcher.filter(|watcher| inotify::add_watch(watcher, folder, events).is_ok()))
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn of(_: &Path) -> Self {
        Self(None)
    }

    pub(super) fn wait(&self, most: Duration) {
        use rustix::event::{PollFd, PollFlags, poll};
        let Some(watcher) = &self.0 else { return std::thread::sleep(most) };
        let _ = poll(&mut [PollFd::new(watcher, PollFlags::IN)], most.try_into().ok().as_ref());
        while rustix::io::read(watcher, &mut [0; 4096]).is_ok() {}
    }
}
