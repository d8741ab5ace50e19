//! Which command each keeper has, so that the server can kill one whose keeper has been killed.
//!
//! The keeper cannot tell that in time: it is suspended until the command's program runs, and that
//! may kill it at once. So the new process says it itself, before it runs the program. The test
//! `a_command_that_kills_its_keeper_in_its_first_instant_is_killed` plays this.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;

use crate::{descendants, sys};

/// The socket from the keepers to their server. Each of them holds both ends, and neither blocks.
pub(crate) struct Notes {
    sender: UnixDatagram,
    receiver: UnixDatagram,
}

impl Notes {
    pub(crate) fn new() -> io::Result<Self> {
        let (sender, receiver) = UnixDatagram::pair()?;
        sender.set_nonblocking(true)?;
        receiver.set_nonblocking(true)?;
        Ok(Self { sender, receiver })
    }

    /// Says which process a keeper has, or `None` once that is reaped. It allocates nothing.
    pub(crate) fn send(&self, keeper: u32, leader: Option<u32>) {
        let note = [keeper, leader.unwrap_or(0)].map(u32::to_ne_bytes);
        let _ = self.sender.send(note.as_flattened());
    }

    fn receive(&self) -> Option<(u32, Option<u32>)> {
        let mut note = [[0; 4]; 2];
        self.receiver.recv(note.as_flattened_mut()).ok()?;
        let [keeper, leader] = note.map(u32::from_ne_bytes);
        Some((keeper, Some(leader).filter(|leader| *leader > 0)))
    }
}

impl AsFd for Notes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.receiver.as_fd()
    }
}

/// The server's keepers and workers that have not ended, each with the leader of its command.
#[derive(Default)]
pub(crate) struct Leaders(BTreeMap<u32, Option<u32>>);

impl Leaders {
    pub(crate) fn add(&mut self, child: u32) {
        self.0.insert(child, None);
    }

    pub(crate) fn has(&self, child: u32) -> bool {
        self.0.contains_key(&child)
    }

    /// Forgets a child that has ended. If it leaves its command running, nothing else would end that.
    /// A channel may learn of the end before the child can be reaped, so this can come twice.
    pub(crate) fn remove(&mut self, child: u32, notes: &Notes) {
        self.read(notes);
        if let Some(leader) = self.0.remove(&child).flatten() {
            // Stopped, it keeps its children to be found, and does not go on when they die.
            let _ = sys::kill_group(leader, sys::SIGSTOP);
            descendants::kill_all(leader);
            let _ = sys::kill_group(leader, sys::SIGKILL);
        }
    }

    pub(crate) fn read(&mut self, notes: &Notes) {
        while let Some((keeper, leader)) = notes.receive() {
            self.0.entry(keeper).and_modify(|known| *known = leader);
        }
    }
}
