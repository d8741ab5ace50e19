//! The OOM killer's victims, from the kernel's log. It outlasts a cgroup, which systemd removes
//! as soon as it is empty.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Mutex;

use rustix::fs::{Mode, OFlags};

use crate::lock;
use crate::witness::tracker::Victim;

const KEPT: usize = 256;
/// A smaller buffer cannot take every record.
const RECORD_BYTES: usize = 8192;

pub(super) struct Victims(Mutex<(File, History)>);

#[derive(Default)]
struct History {
    /// Each one's pid and cgroup. A gap counts as a victim with neither.
    victims: VecDeque<(u32, Option<String>)>,
    forgotten: usize,
    /// The summary that comes just before a kill, unless the kernel's rate limit drops it.
    summary: Option<String>,
}

impl Victims {
    /// Follows the log from now on.
    pub(super) fn open() -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut log = File::from(rustix::fs::open("/dev/kmsg", flags, Mode::empty())?);
        log.seek(SeekFrom::End(0))?;
        Ok(Self(Mutex::new((log, History::default()))))
    }

    /// The present place in the log.
    pub(super) fn mark(&self) -> usize {
        self.read(|history| history.forgotten + history.victims.len())
    }

    pub(super) fn since(
        &self,
        mark: usize,
        is_task: impl Fn(u32) -> bool,
        container: &str,
    ) -> Victim {
        self.read(|history| history.since(mark, is_task, container))
    }

    fn read<T>(&self, answer: impl FnOnce(&History) -> T) -> T {
        let ((log, history), mut record) = (&mut *lock(&self.0), [0; RECORD_BYTES]);
        loop {
            match log.read(&mut record) {
                Ok(length @ 1..) => history.take(&String::from_utf8_lossy(&record[..length])),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // Records were overwritten, and the next read gives the oldest that is left.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => history.add(0, None),
                _ => {
                    history.add(0, None);
                    break;
                }
            }
        }
        answer(history)
    }
}

impl History {
    fn take(&mut self, record: &str) {
        let Some((head, text)) = record.lines().next().and_then(|line| line.split_once(';')) else {
            return;
        };
        // What a program writes to the log has a priority of 8 or more.
        if head.split(',').next().is_none_or(|priority| !matches!(priority.parse(), Ok(0..8u32))) {
            return;
        }
        if text.starts_with("oom-kill:constraint=") {
            self.summary = Some(text.to_owned());
        } else if let Some((why, rest)) = text.split_once(": Killed process ")
            && (why == "Memory cgroup out of memory" || why.starts_with("Out of memory"))
            && let Some(Ok(pid)) = rest.split(' ').next().map(str::parse)
        {
            let summary = self.summary.take().filter(|text| text.contains(&format!(",pid={pid},")));
            self.add(
                pid,
                summary.and_then(|text| Some(text.split_once(",task_memcg=")?.1.to_owned())),
            );
        }
    }

    fn add(&mut self, pid: u32, cgroup: Option<String>) {
        if self.victims.len() == KEPT {
            self.victims.pop_front();
            self.forgotten += 1;
        }
        self.victims.push_back((pid, cgroup));
    }

    fn since(&self, mark: usize, is_task: impl Fn(u32) -> bool, container: &str) -> Victim {
        let victims = self.victims.iter().skip(mark.saturating_sub(self.forgotten));
        let killed = victims.map(|(pid, cgroup)| match cgroup {
            _ if is_task(*pid) => Victim::Task,
            Some(cgroup) if cgroup.contains(container) => Victim::Another,
            Some(_) => Victim::Nobody,
            None if *pid == 0 => Victim::Unknown,
            None => Victim::Unplaced,
        });
        killed.fold(if mark < self.forgotten { Victim::Unknown } else { Victim::Nobody }, Ord::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SUMMARY: &str = "6,901,5000,-;oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),\
        oom_memcg=/machine.slice,task_memcg=/machine.slice/libpod-c1.scope,task=app,pid=70,uid=0\n";
    const KILL: &str =
        "3,902,5001,-;Memory cgroup out of memory: Killed process 70 (app) total-vm:43228kB\n";

    fn history(records: &[&str]) -> History {
        let mut history = History::default();
        records.iter().for_each(|record| history.take(record));
        history
    }

    #[test]
    fn a_victim_is_known_by_its_pid_or_its_cgroup() {
        let both = history(&[SUMMARY, KILL]);
        assert_eq!(both.since(0, |pid| pid == 70, "c1"), Victim::Task);
        assert_eq!(both.since(0, |pid| pid == 60, "c1"), Victim::Another);
        assert_eq!(both.since(0, |pid| pid == 60, "c2"), Victim::Nobody);
        assert_eq!(both.since(1, |pid| pid == 70, "c1"), Victim::Nobody);
    }

    #[test]
    fn what_the_log_leaves_out_is_not_ruled_out() {
        assert_eq!(history(&[KILL]).since(0, |pid| pid == 60, "c1"), Victim::Unplaced);
        let long = history(&[SUMMARY, KILL].repeat(KEPT + 1));
        assert_eq!(
            [0, 1].map(|mark| long.since(mark, |pid| pid == 60, "c2")),
            [Victim::Unknown, Victim::Nobody]
        );
    }

    #[test]
    fn a_line_that_a_program_wrote_is_no_evidence() {
        assert_eq!(history(&[&format!("1{KILL}")]).since(0, |pid| pid == 70, "c1"), Victim::Nobody);
    }
}
