//! Watching one task, its monitor and its cgroup.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use futures::future::OptionFuture;
use jiff::SignedDuration;
use sandbox_driver_api::{ContainerId, Signal, Stats, Usage};

use super::cgroup::{Membership, OomWatch};
use super::decode::wait_status;
use super::exits::Subscription;
use super::pidfd::PidFd;
use super::signals::Traced;
use super::sources::Sources;
use super::usage::Counters;
use crate::clock::{Moment, ms};
use crate::lock;
use crate::model::{KernelState, Process, Proof, Sent, WaitStatus};
use crate::procfs::{self, Stat};
use crate::witness::tracker::{Ending, Gauges, Tracker, Victim, Who};
use crate::witness::{Candidate, TaskHandle};

/// How long to keep reading the count of OOM kills after a notification.
const COUNT_FOR: SignedDuration = ms(3000);

/// One process, with each source that follows it.
struct Followed {
    process: Process,
    fd: PidFd,
    exit: Option<Subscription>,
    /// The trace, and when it began.
    traced: OnceLock<Option<(Traced, Moment)>>,
    /// Its status, if it was caught before its parent had reaped it.
    zombie: OnceLock<WaitStatus>,
}

struct Parts {
    sources: Arc<Sources>,
    task: Followed,
    /// `None` if there is none, or if the one in the proof is gone.
    monitor: Option<Followed>,
    oom: Option<OomWatch>,
    /// Its count as the task was found dead, since systemd soon removes an empty cgroup.
    kills_at_death: OnceLock<u64>,
    counters: Option<Counters>,
    last_stats: Mutex<Option<Stats>>,
    container: ContainerId,
    is_anchor: bool,
    /// If the task is an init, the pid of its workload once that has been seen.
    workload: Option<OnceLock<u32>>,
}

pub(super) struct PidHandle {
    parts: Parts,
    tracker: Mutex<Tracker>,
    notified: Mutex<Option<Moment>>,
}

impl Followed {
    fn new(process: Process, fd: PidFd, sources: &Sources) -> Self {
        let exit = sources.exits.as_ref().and_then(|exits| exits.subscribe(process));
        // The record of an exit before the subscription is never going to come.
        let exit = exit.filter(|_| !fd.is_dead());
        Self { process, fd, exit, traced: OnceLock::new(), zombie: OnceLock::new() }
    }

    fn traced(&self) -> Option<&Traced> {
        self.traced.get()?.as_ref().map(|(traced, _)| traced)
    }

    /// For a watcher with no other source. The parent reaps at once, so it seldom gets there first.
    fn zombie_status(&self) -> Option<WaitStatus> {
        if self.zombie.get().is_none() {
            let stat = Stat::read(self.process.pid).ok();
            let own = stat.filter(|stat| stat.started == self.process.started);
            let status = own?.exit_status.filter(|status| *status != 0)?;
            self.zombie.set(wait_status(status)?).ok();
        }
        self.zombie.get().copied()
    }
}

impl PidHandle {
    pub(super) fn new(
        proof: Proof,
        candidate: &Candidate<'_>,
        (task, monitor): (PidFd, Option<PidFd>),
        sources: Arc<Sources>,
    ) -> Self {
        let cgroups = std::fs::read_to_string(format!("/proc/{}/cgroup", candidate.pid));
        let cgroups = Membership::parse(&cgroups.unwrap_or_default(), candidate.container.as_str());
        let parts = Parts {
            task: Followed::new(proof.task, task, &sources),
            monitor: proof.monitor.zip(monitor).map(|(of, fd)| Followed::new(of, fd, &sources)),
            oom: sources.hierarchy.as_ref().and_then(|memory| memory.watch(&cgroups).ok()),
            counters: sources.controllers.as_ref().and_then(|all| all.counters(&cgroups)),
            kills_at_death: OnceLock::new(),
            last_stats: Mutex::default(),
            container: candidate.container.clone(),
            is_anchor: candidate.is_anchor,
            workload: candidate.is_init.then(OnceLock::new),
            sources,
        };
        parts.follow();
        let tracker = Mutex::new(Tracker::new(proof, candidate.is_init, &parts));
        Self { parts, tracker, notified: Mutex::default() }
    }
}

impl Parts {
    fn followed(&self, who: Who) -> Option<&Followed> {
        match who {
            Who::Task => Some(&self.task),
            Who::Monitor => self.monitor.as_ref(),
        }
    }

    /// Takes up what was not there yet when the task was attached: the trace, and an init's child.
    fn follow(&self) {
        if let Some(Ok(tracer)) = self.sources.tracer.get() {
            let monitor = self.monitor.as_ref();
            let trace = |of: &Followed, parent| {
                of.traced.get_or_init(|| {
                    let traced = tracer.follow(of.process, parent).filter(|_| !of.fd.is_dead())?;
                    Some((traced, self.sources.clock.now()))
                });
            };
            monitor.into_iter().for_each(|monitor| trace(monitor, None));
            trace(&self.task, monitor.map(|monitor| monitor.process.pid));
        }
        if let Some(workload) = self.workload.as_ref().filter(|known| known.get().is_none()) {
            let pid = self.task.process.pid;
            let children = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
            let oldest = children.ok().and_then(|pids| pids.split(' ').next()?.parse().ok());
            oldest.filter(|_| !self.task.fd.is_dead()).map(|pid| workload.set(pid));
        }
    }
}

impl Gauges for Parts {
    fn now(&self) -> Moment {
        self.sources.clock.now()
    }

    fn is_steady(&self) -> bool {
        self.sources.heartbeat.is_steady()
    }

    fn is_dead(&self, who: Who) -> bool {
        self.followed(who).is_none_or(|followed| followed.fd.is_dead())
    }

    fn is_exiting(&self) -> bool {
        self.is_anchor && Stat::read(self.task.process.pid).is_ok_and(|stat| stat.exiting)
    }

    fn is_doomed(&self, who: Who) -> bool {
        let Some(pid) = self.followed(who).map(|followed| followed.process.pid) else {
            return true;
        };
        procfs::is_pending(pid, Signal::KILL)
            || Stat::read(pid).is_ok_and(|stat| stat.exiting)
            || self.is_dead(who)
    }

    fn ending(&self, who: Who) -> Ending {
        let Some(followed) = self.followed(who) else { return Ending::default() };
        let mut ending = followed.exit.as_ref().map(Subscription::ending).unwrap_or_default();
        if self.sources.pidfd_info {
            let reaped = followed.fd.wait_status();
            if reaped.is_some() && reaped != ending.wait {
                (ending.wait, ending.stamp) = (reaped, None);
            }
            ending.incomplete |= ending.wait.is_none();
        } else if ending.wait.is_none() && !ending.incomplete {
            ending.wait = followed.zombie_status();
        }
        ending
    }

    fn sent(&self, who: Who, signal: Signal) -> Option<Sent> {
        self.followed(who)?.traced()?.sent(signal, &*self.sources.clock)
    }

    fn relayed(&self) -> Option<Sent> {
        self.task.traced()?.relayed(&*self.sources.clock)
    }

    fn traced_since(&self) -> Option<Moment> {
        self.task.traced.get()?.as_ref().map(|(_, since)| *since)
    }

    fn oom_kills(&self) -> Option<u64> {
        self.kills_at_death.get().copied().or_else(|| self.oom.as_ref()?.kills())
    }

    fn usage(&self) -> Option<Usage> {
        let earlier = || lock(&self.last_stats).map(|stats| Usage::from(stats).partial(true));
        self.counters.as_ref()?.read().map(Usage::from).or_else(earlier)
    }

    fn log_mark(&self) -> usize {
        self.sources.victims.as_ref().map_or(0, |log| log.mark())
    }

    fn victim_since(&self, mark: usize) -> Victim {
        let Some(log) = &self.sources.victims else { return Victim::Unknown };
        let workload = self.workload.as_ref().map(|workload| workload.get().copied());
        let pids = [Some(self.task.process.pid), workload.flatten()];
        match log.since(mark, |pid| pids.contains(&Some(pid)), self.container.as_str()) {
            // It may be the workload, whose pid was never seen.
            Victim::Another | Victim::Unplaced if workload == Some(None) => Victim::Unknown,
            victim => victim,
        }
    }
}

#[async_trait]
impl TaskHandle for PidHandle {
    fn read(&self) -> KernelState {
        self.parts.follow();
        lock(&self.tracker).read(&self.parts)
    }

    fn is_sound(&self) -> bool {
        !self.parts.is_dead(Who::Task) && !self.parts.is_dead(Who::Monitor)
    }

    fn was_sound(&self) -> bool {
        let seen = lock(&self.tracker).seen();
        self.parts.monitor.is_some() && seen.death.is_none() && seen.monitor_death.is_none()
    }

    fn secure_death(&self) -> bool {
        let Parts { oom, kills_at_death, .. } = &self.parts;
        let is_dead = self.parts.is_dead(Who::Task);
        if is_dead && let Some(kills) = oom.as_ref().and_then(OomWatch::kills) {
            kills_at_death.get_or_init(|| kills);
        }
        is_dead
    }

    fn sample(&self) -> Option<Stats> {
        let (counters, last) = (self.parts.counters.as_ref()?, *lock(&self.parts.last_stats));
        last.filter(|last| counters.cpu_time() == Some(last.cpu_time)).or_else(|| self.stats())
    }

    fn stats(&self) -> Option<Stats> {
        let stats = self.parts.counters.as_ref()?.read()?;
        Some(*lock(&self.parts.last_stats).insert(stats))
    }

    async fn changed(&self) -> bool {
        let Parts { task, monitor, oom, .. } = &self.parts;
        let (tracker, now) = (*lock(&self.tracker), self.parts.now());
        if tracker.seen().death.is_some() {
            let pause = tracker.next_reading(now).map(tokio::time::sleep);
            return OptionFuture::from(pause).await.is_some();
        }
        let monitor = monitor.as_ref().filter(|_| tracker.seen().monitor_death.is_none());
        let notified = lock(&self.notified).is_some_and(|at| now.since(at) < COUNT_FOR);
        tokio::select! {
            () = task.fd.death() => {}
            Some(()) = OptionFuture::from(monitor.map(|monitor| monitor.fd.death())) => {}
            Some(()) = OptionFuture::from(oom.as_ref().map(OomWatch::notified)) => {
                *lock(&self.notified) = Some(self.parts.now());
            }
            () = tokio::time::sleep(Duration::from_millis(5)), if notified || tracker.is_counting() => {}
        }
        true
    }

    fn signal(&self, signal: Signal) -> bool {
        !self.parts.task.fd.is_dead() && self.parts.task.fd.signal(signal)
    }
}
