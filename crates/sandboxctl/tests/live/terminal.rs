//! `sandboxctl` on a real pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};
use sandbox_driver_testbed::Testbed;
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

use crate::ctl::{Ctl, DEADLINE, send};

const FLAGS: OpenptFlags = OpenptFlags::RDWR.union(OpenptFlags::NOCTTY).union(OpenptFlags::CLOEXEC);

/// The side of a terminal that a person has.
pub(crate) struct Terminal {
    master: File,
    pieces: mpsc::UnboundedReceiver<Vec<u8>>,
    screen: String,
    modes_before: String,
    program: Child,
}

impl Terminal {
    /// Runs a bash script on a new terminal of 100 by 30, which is its controlling one.
    pub(crate) fn run(ctl: &Ctl, script: &str) -> Result<Self> {
        let master = File::from(pty::openpt(FLAGS)?);
        pty::unlockpt(&master)?;
        resize(&master, 100, 30)?;
        let (modes_before, inner) = (modes(&master)?, pty::ioctl_tiocgptpeer(&master, FLAGS)?);
        let mut command: Command = ctl.beside("setsid");
        command.args(["--ctty", "bash", "-c", script]).env("TERM", "xterm");
        let program =
            command.stdin(inner.try_clone()?).stdout(inner.try_clone()?).stderr(inner).spawn()?;
        let ((sender, pieces), mut reader) = (mpsc::unbounded_channel(), master.try_clone()?);
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(read @ 1..) = reader.read(&mut buffer)
                && sender.send(buffer[..read].to_vec()).is_ok()
            {}
        });
        Ok(Self { master, pieces, screen: String::new(), modes_before, program })
    }

    async fn shows(&mut self, text: &str) -> Result<()> {
        while !self.screen.contains(text) {
            let piece = tokio::time::timeout(DEADLINE, self.pieces.recv()).await.ok().flatten();
            let piece = piece.with_context(|| format!("{text:?} is not in {:?}", self.screen))?;
            self.screen += &String::from_utf8_lossy(&piece);
        }
        Ok(())
    }

    /// Checks the exit status and that the terminal is as it was, and gives all that was shown.
    pub(crate) async fn ends_with(mut self, code: i32) -> Result<String> {
        let status = tokio::time::timeout(DEADLINE, self.program.wait()).await??;
        while let Some(piece) = tokio::time::timeout(DEADLINE, self.pieces.recv()).await? {
            self.screen += &String::from_utf8_lossy(&piece);
        }
        ensure!(status.code() == Some(code), "{status}, and not {code}, after {:?}", self.screen);
        ensure!(modes(&self.master)? == self.modes_before, "the terminal was not restored");
        Ok(self.screen)
    }
}

fn modes(terminal: &File) -> Result<String> {
    Ok(format!("{:?}", termios::tcgetattr(terminal)?))
}

fn resize(terminal: &File, ws_col: u16, ws_row: u16) -> Result<()> {
    Ok(termios::tcsetwinsize(terminal, Winsize { ws_col, ws_row, ws_xpixel: 0, ws_ypixel: 0 })?)
}

pub(crate) async fn exec(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    ctl.status("run --name web IMAGE").await?;
    let script = r#"exec sandboxctl exec -it web sh -c '
        sized() { until [ "$(stty size 2>/dev/null)" = "$1" ]; do sleep 0.01; done; echo "is $1"; }
        trap "exit 7" INT; sized "30 100"; sized "40 120"; read a; echo "read $a"; read a'"#;
    let mut terminal = Terminal::run(&ctl, script)?;
    terminal.shows("is 30 100").await?;
    let cooked = LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
    ensure!(!termios::tcgetattr(&terminal.master)?.local_modes.intersects(cooked), "it is not raw");
    resize(&terminal.master, 120, 40)?;
    terminal.shows("is 40 120").await?;
    terminal.master.write_all(b"keys\r")?;
    terminal.shows("read keys").await?;
    // Ctrl-C reaches the command, and not sandboxctl.
    terminal.master.write_all(b"\x03")?;
    terminal.ends_with(7).await?;

    let waiting = "web sh -c 'echo up; sleep 9999'";
    for signal in [Signal::TERM, Signal::HUP] {
        let mut terminal = Terminal::run(&ctl, &format!("exec sandboxctl exec -it {waiting}"))?;
        terminal.shows("up").await?;
        send(&terminal.program, signal)?;
        terminal.ends_with(128 + signal.as_raw()).await?;
    }
    for (arguments, code, said) in [
        (&*format!("exec -it --timeout 300ms {waiting}"), 1, "within 300ms\r\n"),
        ("cp web:/www -", 2, "not a terminal"),
        ("pull -u me --password-stdin localhost/absent", 2, "would show the password"),
    ] {
        let screen =
            Terminal::run(&ctl, &format!("sandboxctl {arguments}"))?.ends_with(code).await?;
        ensure!(screen.contains(said), "{arguments}: {screen:?}");
    }

    for (setting, coloured) in [("", true), ("1", false)] {
        for call in ["sandboxctl --help", "SANDBOX_LOG=debug sandboxctl restart web"] {
            let screen =
                Terminal::run(&ctl, &format!("NO_COLOR={setting} {call}"))?.ends_with(0).await?;
            ensure!(screen.contains('\u{1b}') == coloured, "NO_COLOR={setting} {call}: {screen:?}");
        }
    }
    Ok(())
}
