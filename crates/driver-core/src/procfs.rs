//! What `/proc` says of a process, and of its network.

use std::io;

use procfs_core::net::{TcpNetEntries, TcpNetEntry, TcpState};
use procfs_core::{ExplicitSystemInfo, FromBufReadSI, FromRead, process};

/// The kernel's flag for a process that has entered `do_exit`.
const PF_EXITING: u32 = 0x4;

/// The fields of a process's `stat` file that the driver uses.
#[derive(Debug, PartialEq, Eq)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) struct Stat {
    pub pid: u32,
    pub program: String,
    pub parent: u32,
    pub session: u32,
    pub exiting: bool,
    /// Clock ticks from boot to its start.
    pub started: u64,
    /// The wait status of a zombie. It is 0 for a reader who may not trace the process.
    pub exit_status: Option<i32>,
}

impl Stat {
    pub(crate) fn read(pid: u32) -> io::Result<Self> {
        let bytes = std::fs::read(format!("/proc/{pid}/stat"))?;
        Self::parse(&bytes).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let stat = process::Stat::from_read(line).ok()?;
        Some(Self {
            pid: stat.pid.try_into().ok()?,
            program: stat.comm,
            parent: stat.ppid.try_into().ok()?,
            session: stat.session.try_into().ok()?,
            exiting: stat.flags & PF_EXITING != 0,
            started: stat.starttime,
            exit_status: stat.exit_code.filter(|_| stat.state == 'Z'),
        })
    }
}

/// Whether a signal waits for a process or for its first thread. False if that cannot be read.
#[cfg(target_os = "linux")]
pub(crate) fn is_pending(pid: u32, signal: sandbox_driver_api::Signal) -> bool {
    let bytes = std::fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    // A process chooses its own name, and the parser takes only UTF-8.
    let status = process::Status::from_read(String::from_utf8_lossy(&bytes).as_bytes());
    status.is_ok_and(|status| (status.shdpnd | status.sigpnd) >> (signal.number() - 1) & 1 == 1)
}

/// One line of `net/tcp`, `net/udp` or their twins for IPv6.
pub(crate) struct Socket {
    pub port: u16,
    /// Whether it is connected to another address than a loopback one.
    pub has_outside_peer: bool,
}

pub(crate) fn sockets(table: &[u8]) -> Vec<Socket> {
    let system = ExplicitSystemInfo {
        boot_time_secs: 0,
        ticks_per_second: 0,
        page_size: 0,
        is_little_endian: cfg!(target_endian = "little"),
    };
    // UDP's tables have TCP's columns and states.
    let entries = TcpNetEntries::from_buf_read(table, &system).map(|all| all.0).unwrap_or_default();
    let socket = |entry: TcpNetEntry| Socket {
        port: entry.local_address.port(),
        has_outside_peer: entry.state == TcpState::Established
            && !entry.remote_address.ip().to_canonical().is_loopback(),
    };
    entries.into_iter().map(socket).collect()
}

/// How many TCP connections a network namespace has accepted, from its `net/snmp`.
pub(crate) fn accepted_connections(snmp: &[u8]) -> Option<u64> {
    let text = String::from_utf8_lossy(snmp);
    let mut rows = text.lines().filter(|line| line.starts_with("Tcp:")).map(str::split_whitespace);
    let mut columns = rows.next()?.zip(rows.next()?);
    columns.find(|(name, _)| *name == "PassiveOpens")?.1.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_cannot_forge_fields_through_its_name() {
        let line = "7 (a) Z 1 (b) S 42 7 7 0 -1 4194564 0 0 0 0 0 0 0 0 20 0 1 0 991 0 0 \
                    0 0 0 0 0 0 0 0 0 0 0 0 0 17 0 0 0 0 0 0 0 0 0 0 0 0 0 9";
        let program = "a) Z 1 (b".to_owned();
        let expected = Stat {
            pid: 7,
            program,
            parent: 42,
            session: 7,
            exiting: true,
            started: 991,
            exit_status: None,
        };
        assert_eq!(Stat::parse(line.as_bytes()), Some(expected));
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_pending_signal_is_seen_whatever_the_process_is_named() {
        use std::io::Read;
        use std::process::{Command, Stdio};

        use rustix::process::{Pid, WaitOptions, kill_process, waitpid};
        use sandbox_driver_api::Signal;

        let script = r"printf '\377:\nShdPnd:\t100' >/proc/self/comm; echo; kill -STOP $$";
        let mut child =
            Command::new("sh").args(["-c", script]).stdout(Stdio::piped()).spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        // A stopped process takes no signal but SIGKILL and SIGCONT, so this one stays pending.
        waitpid(Some(Pid::from_child(&child)), WaitOptions::UNTRACED).unwrap();
        kill_process(Pid::from_child(&child), rustix::process::Signal::TERM).unwrap();
        let pending = [Signal::TERM, Signal::KILL].map(|signal| is_pending(child.id(), signal));
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(pending, [true, false]);
    }
}
