//! This process's own terminal.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use rustix::termios::{self, OptionalActions, Termios};
use sandbox_driver::TerminalSize;

/// The size of the terminal on any of the three standard streams.
pub(crate) fn size() -> Option<TerminalSize> {
    let sizes = [io::stdout().as_fd(), io::stderr().as_fd(), io::stdin().as_fd()]
        .map(termios::tcgetwinsize);
    let size = sizes.into_iter().flatten().find(|size| size.ws_col > 0 && size.ws_row > 0)?;
    Some(TerminalSize::new(size.ws_col, size.ws_row))
}

/// While this lives, each key goes to standard input as it is typed, Ctrl-C included.
pub(crate) struct RawMode(Termios);

impl RawMode {
    /// `None` if standard input is no terminal.
    pub(crate) fn enter() -> io::Result<Option<Self>> {
        if !io::stdin().is_terminal() {
            return Ok(None);
        }
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Some(Self(before)))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // It fails only if the terminal is gone.
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
