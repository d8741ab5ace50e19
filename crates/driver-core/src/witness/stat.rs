//! `/proc/PID/stat`.

use std::io;

/// The kernel's flag for a process that has entered `do_exit`.
const PF_EXITING: u64 = 0x4;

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
        Self::parse(&String::from_utf8_lossy(&bytes))
            .ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// A process chooses its own name, so the fields start after the last parenthesis.
    fn parse(line: &str) -> Option<Self> {
        let (pid, rest) = line.split_once(" (")?;
        let (program, rest) = rest.rsplit_once(") ")?;
        let fields: Vec<&str> = rest.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            pid: pid.parse().ok()?,
            program: program.to_owned(),
            parent: field(4)?.try_into().ok()?,
            session: field(6)?.try_into().ok()?,
            exiting: field(9)? & PF_EXITING != 0,
            started: field(22)?,
            exit_status: field(52).filter(|_| fields[0] == "Z").and_then(|n| n.try_into().ok()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_cannot_forge_fields_through_its_name() {
        let line = "7 (a) Z 1 (b) S 42 7 7 0 -1 4194564 0 0 0 0 0 0 0 0 20 0 1 0 991 0 0";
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
        assert_eq!(Stat::parse(line), Some(expected));
    }
}
