//! Watching one task, its monitor and its cgroup.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures::future::OptionFuture;
use jiff::SignedDuration;
use sandbox_driver_api::{ContainerId, Signal};

use super::cgroup::OomWatch;
use super::pidfd::PidFd;
use super::pulse::Pulse;
use super::victims::{Killed, Victims};
use crate::clock::{Clock, Moment, ms};
use crate::lock;
use crate::model::{KernelDeath, MonitorDeath, Order, Proof, Sighting, WaitStatus};
use crate::witness::{Hold, Stat};

/// The kernel counts an OOM kill just before it sends the signal. A task that is still healthy
/// this long after was not the victim.
const SURVIVAL: SignedDuration = ms(15);
/// An init learns of its workload's death only when all its memory has been freed.
const INIT_SURVIVAL: SignedDuration = ms(1000);
/// How long to keep reading the count after a notification, and statuses after a death.
const AFTERMATH: SignedDuration = ms(3000);
const LINGER: SignedDuration = ms(500);

pub(super) struct Parts {
    pub task: PidFd,
    /// `None` if there is none, or if the one in the proof is gone.
    pub monitor: Option<PidFd>,
    pub oom: Option<OomWatch>,
    pub victims: Option<Arc<Victims>>,
    pub container: ContainerId,
    pub is_init: bool,
    pub gives_wait_status: bool,
    pub clock: Arc<dyn Clock>,
    pub pulse: Arc<Pulse>,
}

pub(super) struct TaskHold {
    parts: Parts,
    state: Mutex<State>,
}

#[derive(Clone, Copy)]
struct State {
    seen: Sighting,
    /// A count of OOM kills that the task has not yet been shown to survive, and when it was read.
    suspect: Option<(u64, Moment)>,
    stirred: Option<Moment>,
    /// The place in the kernel's log before which the task has survived every OOM kill.
    mark: usize,
}

impl TaskHold {
    pub(super) fn new(proof: Proof, parts: Parts) -> Self {
        let survived_ooms = parts.oom.as_ref().map(|_| 0);
        let seen = Sighting { survived_ooms, ..Sighting::new(proof) };
        let mark = parts.victims.as_deref().map_or(0, Victims::mark);
        let hold =
            Self { parts, state: Mutex::new(State { seen, suspect: None, stirred: None, mark }) };
        let kills = hold.parts.oom.as_ref().and_then(OomWatch::kills);
        if kills > Some(0) && !is_doomed(proof.task.pid) {
            lock(&hold.state).seen.survived_ooms = kills;
        }
        hold
    }

    fn read_alive(&self, state: &mut State, kills: Option<u64>, now: Moment) {
        let Some(kills) = kills.filter(|_| kills > state.seen.survived_ooms) else { return };
        let survival = if self.parts.is_init { INIT_SURVIVAL } else { SURVIVAL };
        let (count, since) = *state.suspect.get_or_insert((kills, now));
        let mark = self.parts.victims.as_deref().map_or(0, Victims::mark);
        if now.since(since) >= survival && !is_doomed(state.seen.proof.task.pid) {
            state.seen.survived_ooms = Some(count);
            state.mark = mark;
            state.suspect = None;
        }
    }

    fn read_dead(&self, state: &mut State, monitor_is_dead: bool, now: Moment) {
        let Parts { task, oom, victims, container, pulse, gives_wait_status, .. } = &self.parts;
        let (survived, suspect, pid) =
            (state.seen.survived_ooms, state.suspect, state.seen.proof.task.pid);
        let mark = state.mark;
        let death = state.seen.death.get_or_insert_with(|| {
            let prompt = pulse.beat();
            let logged = || {
                victims
                    .as_ref()
                    .map_or(Killed::Unknown, |log| log.since(mark, pid, container.as_str()))
            };
            let killed = match oom.as_ref().and_then(OomWatch::kills) {
                Some(kills) if Some(kills) == survived => Killed::Nobody,
                None if suspect.is_none() => logged(),
                _ => logged().max(Killed::Another),
            };
            let oom = match killed {
                Killed::Nobody => Some(false),
                Killed::Unknown => None,
                // After a freeze, the victim may have been a child, long before the task died.
                Killed::Another => prompt.then_some(true),
                Killed::Task => Some(true),
            };
            KernelDeath {
                prompt,
                oom,
                wait_expected: *gives_wait_status,
                ..KernelDeath::unwatched(now)
            }
        });
        death.wait = death.wait.or_else(|| task.wait_status());
        let has_monitor = state.seen.proof.monitor.is_some();
        death.monitor_lingered |= has_monitor && !monitor_is_dead && now.since(death.at) >= LINGER;
    }
}

/// Whether the process has been sent SIGKILL or is already on its way out.
fn is_doomed(pid: u32) -> bool {
    let status = std::fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let killed = String::from_utf8_lossy(&status).lines().any(|line| {
        let pending = line.strip_prefix("ShdPnd:").or_else(|| line.strip_prefix("SigPnd:"));
        let pending = pending.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
        pending.is_some_and(|mask| mask & 1 << (Signal::KILL.number() - 1) != 0)
    });
    killed || Stat::read(pid).map_or(true, |stat| stat.exiting)
}

#[async_trait]
impl Hold for TaskHold {
    fn read(&self) -> Sighting {
        let Parts { task, monitor, oom, clock, .. } = &self.parts;
        let mut state = lock(&self.state);
        let (now, was_dead) = (clock.now(), state.seen.death.is_some());
        let proof = state.seen.proof;
        // The task is asked last: if it is alive, then it was alive through the other answers.
        let monitor_is_dead =
            proof.monitor.is_some() && monitor.as_ref().is_none_or(PidFd::is_dead);
        let kills = oom.as_ref().and_then(OomWatch::kills);
        let exiting = was_dead || Stat::read(proof.task.pid).is_ok_and(|stat| stat.exiting);
        let is_dead = task.is_dead();

        state.seen.exiting = exiting && !is_dead;
        if is_dead {
            self.read_dead(&mut state, monitor_is_dead, now);
        } else {
            self.read_alive(&mut state, kills, now);
        }
        if monitor_is_dead {
            let order = match (was_dead, is_dead) {
                (true, _) => Order::After,
                (false, true) => Order::Unknown,
                (false, false) => Order::Before,
            };
            let death = MonitorDeath { at: now, order, killed: None };
            let death = state.seen.monitor_death.get_or_insert(death);
            let status = monitor.as_ref().and_then(PidFd::wait_status);
            death.killed = status.map(|status| matches!(status, WaitStatus::Signaled(_)));
        }
        state.seen
    }

    fn is_sound(&self) -> bool {
        !self.parts.task.is_dead() && self.parts.monitor.as_ref().is_some_and(|m| !m.is_dead())
    }

    async fn changed(&self) -> bool {
        let Parts { task, monitor, oom, clock, gives_wait_status, .. } = &self.parts;
        let (State { seen, suspect, stirred, .. }, now) = (*lock(&self.state), clock.now());
        if let Some(death) = seen.death {
            // Nothing signals that a parent has reaped its child, on every kernel that says how.
            let since = now.since(death.at);
            let statuses_in = !gives_wait_status
                || death.wait.is_some() && seen.monitor_death.is_none_or(|m| m.killed.is_some());
            let monitor_known =
                monitor.is_none() || seen.monitor_death.is_some() || death.monitor_lingered;
            if statuses_in && monitor_known || since > AFTERMATH {
                return false;
            }
            tokio::time::sleep(since.unsigned_abs().min(Duration::from_millis(200)) / 2).await;
            return true;
        }
        let monitor = monitor.as_ref().filter(|_| seen.monitor_death.is_none());
        let counting = suspect.is_some() || stirred.is_some_and(|at| now.since(at) < AFTERMATH);
        tokio::select! {
            () = task.death() => {}
            Some(()) = OptionFuture::from(monitor.map(PidFd::death)) => {}
            Some(()) = OptionFuture::from(oom.as_ref().map(OomWatch::stirred)) => {
                lock(&self.state).stirred = Some(clock.now());
            }
            () = tokio::time::sleep(Duration::from_millis(5)), if counting => {}
        }
        true
    }

    fn signal(&self, signal: Signal) -> bool {
        !self.parts.task.is_dead() && self.parts.task.signal(signal)
    }
}
