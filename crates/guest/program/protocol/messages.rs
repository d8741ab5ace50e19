//! The messages.

use std::io;

use super::errno;
use super::wire::{Blob, Wire};

pub(super) const DATA_TAG: u8 = 4;

wire_enum! {
    /// What a frame says.
    Message {
        /// The guest's first word: its protocol, and the user that it runs as.
        0 => Hello { version: u32, uid: u32 },
        /// The driver asks for a sign of life.
        1 => Ping,
        /// The guest gives one.
        2 => Pong,
        /// The driver opens a channel. With a `nonce` it has made no `Check`, and a stale guest declines.
        3 => Open { nonce: Option<u64>, request: Request },
        /// Input from the driver, or output from the guest.
        4 => Data { is_stderr: bool, bytes: Blob },
        /// The sender has no more data.
        5 => End,
        /// The sender has taken this much out of its window.
        6 => Credit { bytes: u32 },
        /// The driver has no more use for the channel. The guest says it last of all.
        7 => Close,
        /// The request is under way, as this process if it is a command.
        8 => Started { pid: u32 },
        /// A detached command is under way, or has been found.
        9 => Found { job: Job },
        /// The request has failed.
        10 => Failed { failure: Failure },
        /// The command has ended, or the request is done. Output may still follow.
        11 => Exited { exit: Exit },
        /// Nothing reads the channel's input any more.
        12 => InputClosed,
        /// Send this signal to the command's process group.
        13 => Signal { number: i32 },
        /// Kill the command and every descendant, and perhaps `forget` a detached one after that.
        14 => Kill { forget: bool },
        /// A `Signal` or a `Kill` has been carried out, unless some process was `beyond_reach`.
        15 => Done { beyond_reach: bool },
        /// Change the size of the command's terminal.
        16 => Resize { size: Size },
        /// The driver asks, before it opens a channel, whether this guest is still fit for that.
        17 => Check,
        /// The answer. A guest `is_stale` once the container's account files have changed.
        18 => Checked { is_stale: bool },
        /// A stale guest has done nothing. The `nonce` shows that the sender has read the request.
        19 => Declined { nonce: u64 },
    }
}

wire_enum! {
    /// What a channel is for. A request's records are [`Entry`] values unless it says otherwise.
    Request else Unknown {
        /// One from a later release.
        0 => Unknown,
        /// Start a command.
        1 => Run { run: Run },
        /// Find a detached command, and with `follow` give its output.
        2 => Attach { id: String, follow: bool },
        /// Give the id of each detached command, as a record.
        3 => Jobs,
        /// Connect to a TCP port on loopback.
        4 => Dial { port: u16 },
        /// Give a file's content, unless it is longer than `limit`.
        5 => Read { path: Blob, limit: u64 },
        /// Make the input a file's content, all of its `size` or none.
        6 => Write { path: Blob, size: u64, mode: Option<u32> },
        /// Give a record of a path, or with `follow` of what a link there leads to.
        7 => Stat { path: Blob, follow: bool },
        /// Give a record of each thing in a folder.
        8 => List { path: Blob },
        /// Remove a file, a link or an empty folder, or if `recursive` any folder.
        9 => Remove { path: Blob, recursive: bool },
        /// Give a record of a path and of all below it, each file's followed by its content.
        10 => Pack { path: Blob },
        /// Make in a folder what the input has in that form, with or without its `owners`.
        11 => Unpack { path: Blob, owners: bool },
    }
}

wire_struct! {
    /// A command.
    Run {
        /// The program and its arguments.
        command: Vec<String>,
        /// Added to the guest's own environment, which is the container's.
        env: Vec<(String, String)>,
        /// Its working directory, if not the container's.
        workdir: Option<String>,
        /// Whether it gets the channel's input.
        stdin: bool,
        /// The size of its terminal, if it gets one.
        terminal: Option<Size>,
        /// When it is killed with every descendant.
        timeout_ms: Option<u64>,
        /// The id under which it goes on apart from its channel, and how many such commands of the
        /// container's may be remembered after their end.
        detach: Option<(String, u32)>,
    }
}

wire_struct! {
    /// The size of a terminal.
    #[derive(Copy)]
    Size {
        /// Its width.
        columns: u16,
        /// Its height.
        rows: u16,
    }
}

wire_struct! {
    /// How a command ended.
    #[derive(Copy, Default)]
    Exit {
        /// Its wait status. `None` if it outlived its timeout.
        status: Option<i32>,
        /// Whether its time ran out.
        timed_out: bool,
        /// Whether a process outlived that, since it had become another user's.
        beyond_reach: bool,
    }
}

wire_struct! {
    /// A detached command.
    Job {
        /// Its pid in the container.
        pid: u32,
        /// Its command line, cut short if that is long.
        command: Vec<String>,
        /// When it started, in milliseconds since 1970.
        started_ms: i64,
        /// Its timeout.
        timeout_ms: Option<u64>,
        /// How many bytes at the start of its output are no longer kept.
        dropped: u64,
        /// How it ended, if it has.
        exit: Option<Exit>,
    }
}

/// As much of a command line as is kept to be listed.
pub fn clip(command: &[String]) -> Vec<String> {
    let mut room = 4096usize;
    let clipped = command.iter().map_while(|word| {
        let kept = &word[..word.floor_char_boundary(room.checked_sub(1)?)];
        room = room.saturating_sub(word.len().max(8));
        Some(kept.to_owned())
    });
    clipped.collect()
}

wire_enum! {
    /// What a failure is about.
    #[derive(Copy)]
    Subject else Guest {
        /// The guest itself.
        0 => Guest,
        /// A command's program.
        1 => Program,
        /// A command's working directory.
        2 => Workdir,
        /// A file.
        3 => Path,
        /// A port.
        4 => Port,
        /// A detached command.
        5 => Job,
        /// The process that was to carry the request out, which has been killed.
        6 => Lost,
    }
}

wire_struct! {
    /// Why a request failed.
    Failure {
        /// What is at fault.
        subject: Subject,
        /// Linux's number for the error.
        errno: i32,
        /// The subject's name, if it has one.
        name: Blob,
    }
}

impl Failure {
    /// A failure with this number.
    pub fn new(subject: Subject, errno: i32, name: &[u8]) -> Self {
        Self { subject, errno, name: Blob(name[..name.len().min(4096)].to_vec()) }
    }

    /// A failure for an error of the system.
    pub fn of(subject: Subject, error: &io::Error, name: &[u8]) -> Self {
        Self::new(subject, error.raw_os_error().unwrap_or(errno::EIO), name)
    }
}

wire_enum! {
    /// What a file is.
    Kind {
        /// A regular file.
        0 => File,
        /// A folder.
        1 => Folder,
        /// A symbolic link.
        2 => Symlink { target: Blob },
        /// Another name of an earlier entry.
        3 => HardLink { first: Blob },
        /// A named pipe.
        4 => Fifo,
        /// A device.
        5 => Device { is_block: bool, major: u32, minor: u32 },
        /// A socket.
        6 => Socket,
    }
}

wire_struct! {
    /// The description of a file.
    Entry {
        /// Its name, or in a tree its path from the top.
        name: Blob,
        /// What it is.
        kind: Kind,
        /// Its size.
        size: u64,
        /// Its permission bits.
        mode: u32,
        /// Its user and group.
        owner: (u32, u32),
        /// When it was last written: seconds since 1970, and nanoseconds.
        modified: (i64, u32),
        /// Its extended attributes, in a tree.
        xattrs: Vec<(String, Blob)>,
    }
}
