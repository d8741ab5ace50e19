//! `sandboxctl` on a real pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};
use sandbox_driver::{ExecRequest, SandboxSpec, TerminalSize};
use sandbox_driver_conformance::{Harness, Setup};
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

/// A conmon that is stopped stands for one that a busy host does not run for a while.
pub(crate) async fn late_conmon(testbed: &Testbed) -> Result<()> {
    let driver = testbed.open(&Setup::default()).await?;
    let spec = format!("name = 'web'\nimage = '{}'\nguest = false", testbed.image());
    driver.create(SandboxSpec::from_toml(&spec)?).await?;
    let container = crate::ctl::id(&driver.start("web").await?, "main")?;
    let request =
        ExecRequest::new(["sh", "-c", "echo up; exec sleep 9999"]).tty(TerminalSize::new(101, 31));
    let mut command = testbed.backend().spawn(&container, &request).await?;
    command.output.try_next().await?.context("it wrote nothing")?;
    let pid = command.process.pid().await?.context("it has no pid")?;
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let conmon = stat.split(' ').nth(3).context("it has no parent")?.parse()?;
    let conmon = Pid::from_raw(conmon).context("it has no parent")?;

    kill_process(conmon, Signal::STOP)?;
    let resized = command.process.resize(TerminalSize::new(132, 43)).await;
    let terminal = rustix::fs::open(format!("/proc/{pid}/fd/1"), OFlags::NOCTTY, Mode::empty());
    let size = terminal.and_then(termios::tcgetwinsize);
    kill_process(conmon, Signal::CONT)?;
    resized?;
    let Winsize { ws_col, ws_row, .. } = size?;
    ensure!((ws_col, ws_row) == (132, 43), "after a resize it is {ws_col} by {ws_row}");
    Ok(())
}
