//! Who sent each signal to a watched process.
//!
//! A sender such as `kill` or `runc` is gone a moment later, so its name, user and parent must be
//! taken as it sends. Two small BPF [programs] do that and keep the last of each signal in a map.
//! The watcher reads the map after a death, so it is never woken and has no queue to overflow.

mod assembler;
mod bpf;
mod programs;
mod tracefs;

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use linux_raw_sys::general::{SI_QUEUE, SI_TKILL, SI_USER};
use programs::{Maps, RELAYED, record};
use sandbox_driver_api::Signal;

use super::decode::{bytes_at, moment_of};
use crate::clock::Clock;
use crate::lock;
use crate::model::{Origin, Process, Sent};
use crate::procfs::Stat;

/// How many processes can be traced: a task and a monitor for each container.
const CAPACITY: u32 = 8192;

pub(super) struct Tracer {
    maps: Maps,
    followed: Mutex<Followed>,
    /// Closing one detaches its program.
    _attached: Vec<OwnedFd>,
}

#[derive(Default)]
struct Followed {
    /// Each one's number in the maps, and how many handles share it.
    processes: HashMap<Process, (u32, usize)>,
    last_number: u32,
}

/// One process whose signals are traced.
pub(super) struct Traced {
    tracer: Arc<Tracer>,
    process: Process,
    number: u32,
}

impl Tracer {
    /// The one tracer of this process. A tracepoint takes only 64 programs on the whole host.
    pub(super) fn shared() -> io::Result<Arc<Self>> {
        static SHARED: Mutex<Weak<Tracer>> = Mutex::new(Weak::new());
        let mut shared = lock(&SHARED);
        if let Some(tracer) = shared.upgrade() {
            return Ok(tracer);
        }
        let (maps, programs) = programs::load(CAPACITY)?;
        let attached = programs.iter().map(|(point, program)| bpf::attach(program, *point));
        let _attached = attached.collect::<io::Result<_>>()?;
        let tracer = Arc::new(Self { maps, followed: Mutex::default(), _attached });
        *shared = Arc::downgrade(&tracer);
        Ok(tracer)
    }

    /// Whether tracing could start, without the cost of starting and ending it.
    pub(super) fn check() -> io::Result<()> {
        programs::load(1).and_then(|_| bpf::may_attach())
    }

    /// Traces a process from now on. `monitor` is the pid whose signals count as relayed.
    pub(super) fn follow(
        self: &Arc<Self>,
        process: Process,
        monitor: Option<u32>,
    ) -> Option<Traced> {
        let followed = &mut *lock(&self.followed);
        if !followed.processes.contains_key(&process) {
            followed.last_number = followed.last_number.wrapping_add(1);
            let entry = bpf::pair(followed.last_number, monitor.unwrap_or(0));
            if let Err(error) = self.maps.traced.put(&process.pid.to_ne_bytes(), &entry) {
                tracing::warn!(%error, pid = process.pid, "a task's signals are not traced");
                return None;
            }
        }
        let (number, handles) =
            followed.processes.entry(process).or_insert((followed.last_number, 0));
        *handles += 1;
        Some(Traced { tracer: self.clone(), process, number: *number })
    }
}

impl Traced {
    pub(super) fn sent(&self, signal: Signal, clock: &dyn Clock) -> Option<Sent> {
        self.read(signal.number().cast_unsigned(), clock)
    }

    pub(super) fn relayed(&self, clock: &dyn Clock) -> Option<Sent> {
        self.read(RELAYED, clock)
    }

    fn read(&self, slot: u32, clock: &dyn Clock) -> Option<Sent> {
        let found = self.tracer.maps.sent.get(&bpf::pair(self.number, slot))?;
        let word = |offset: i16| bytes_at(&found, offset as usize).map(u32::from_ne_bytes);
        let (pid, stamp) =
            (word(record::PID)?, u64::from_ne_bytes(bytes_at(&found, record::STAMP as usize)?));
        let origin = match word(record::CODE)?.cast_signed() {
            _ if word(record::RELAYED)? == 1 => Origin::Monitor,
            code if [SI_USER as i32, SI_TKILL, SI_QUEUE].contains(&code) => Origin::Process,
            _ => Origin::Kernel,
        };
        let at = moment_of(stamp, clock);
        // The trace has the name of the thread. The process's is better, while it is still there.
        let ticks = at.tick.unsigned_abs() * rustix::param::clock_ticks_per_second() / 1_000_000;
        let name = match Stat::read(pid) {
            Ok(stat) if word(record::THREAD)? != pid && stat.started <= ticks => {
                Sent::pad(stat.program.as_bytes())
            }
            _ => bytes_at(&found, record::NAME as usize)?,
        };
        let signal = word(record::SIGNAL)?.cast_signed().try_into().ok()?;
        Some(Sent { signal, at, origin, pid, uid: word(record::UID)?, name })
    }
}

impl Drop for Traced {
    /// Its records are left to age out of their map, since no other process gets its number.
    fn drop(&mut self) {
        let mut followed = lock(&self.tracer.followed);
        let Some((_, handles)) = followed.processes.get_mut(&self.process) else { return };
        *handles -= 1;
        if *handles == 0 {
            followed.processes.remove(&self.process);
            let (traced, key) = (&self.tracer.maps.traced, self.process.pid.to_ne_bytes());
            if traced.get(&key).is_some_and(|entry| entry.starts_with(&self.number.to_ne_bytes())) {
                traced.remove(&key);
            }
        }
    }
}
