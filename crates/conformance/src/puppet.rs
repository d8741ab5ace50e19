//! The workload of every scenario: a small program that does as it is told.
//!
//! A real image has [`SCRIPT`] at [`PATH`], on top of busybox. A simulation imitates the same
//! arguments, which the script lists.

use std::fmt;

/// The puppet, as a busybox shell script.
pub const SCRIPT: &str = include_str!("puppet.sh");

/// Where the script lies in the image.
pub const PATH: &str = "/bin/puppet";

/// The FIFO from which a running puppet reads one [`Act`] on each line.
pub const FIFO: &str = "/dev/puppet";

/// The port on which it serves HTTP.
pub const PORT: u16 = 8080;

/// Something that a running puppet can be told to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Act {
    /// Nothing. Once it can be told this, its signal handlers are in place.
    Nothing,
    /// Exit with this code.
    Exit(i32),
    /// Overflow its stack.
    Crash,
    /// Use memory without end.
    Hog,
    /// Have a child use memory without end, and live on.
    ChildHog,
    /// The same, and exit 0 once the child is dead.
    ChildHogThenExit,
    /// Start answering on [`PORT`].
    Listen,
    /// Stop answering on [`PORT`].
    Deafen,
}

/// The line to write to the [`FIFO`], without its newline.
impl fmt::Display for Act {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Exit(code) => return write!(f, "exit {code}"),
            Self::Nothing => "nothing",
            Self::Crash => "crash",
            Self::Hog => "hog",
            Self::ChildHog => "child-hog",
            Self::ChildHogThenExit => "child-hog-then-exit",
            Self::Listen => "listen",
            Self::Deafen => "deafen",
        })
    }
}
