//! The simulated kernel, as a witness. It gives the real witness's [`Tracker`] its readings.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures::future::OptionFuture;
use sandbox_driver_api::WitnessSource::{self, KernelLog, PidfdInfo, ProcessEvents, SignalTrace};
use sandbox_driver_api::{Namespace, Signal};
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;

use super::world::{State, World};
use crate::clock::{Clock, Moment};
use crate::model::{KernelState, Origin, Process, Proof, Sent, WaitStatus};
use crate::witness::tracker::{Ending, Gauges, Tracker, UNNOTICED_GAP, Victim, Who};
use crate::witness::{Abilities, Candidate, Connection, Gone, Kernel, Refusal, TaskHandle};
use crate::{DriverConfig, Freezer, lock};

pub(super) const RELEASE: &str = "simulated";
const COUNTING: Duration = Duration::from_millis(5);

pub(super) struct Simulated {
    host: Arc<Host>,
    abilities: Abilities,
}

/// What one driver may see of the world.
struct Host {
    world: Arc<World>,
    without: Vec<WitnessSource>,
    freezer: Option<Freezer>,
    /// Since when it traces signals.
    tracing: Mutex<Option<Moment>>,
}

/// The kernel's answers about one task.
struct View {
    host: Arc<Host>,
    pid: u32,
    attached: Moment,
}

struct SimulatedHandle {
    view: View,
    tracker: Mutex<Tracker>,
    touched: tokio::sync::Mutex<watch::Receiver<()>>,
}

impl Host {
    fn has(&self, source: WitnessSource) -> bool {
        !self.without.contains(&source)
    }

    fn lacks(&self, source: WitnessSource) -> Option<String> {
        (!self.has(source)).then(|| format!("{source} is switched off"))
    }
}

impl Simulated {
    pub(super) fn new(world: Arc<World>, config: &DriverConfig) -> Self {
        let (without, freezer) =
            (config.witness_without.iter().copied().collect(), config.freezer.clone());
        let host = Host { world, without, freezer, tracing: Mutex::default() };
        let sources = [PidfdInfo, ProcessEvents, KernelLog];
        let abilities = Abilities {
            release: Some(RELEASE.to_owned()),
            sources: sources.into_iter().filter(|source| host.has(*source)).collect(),
            no_wait_status: host.lacks(ProcessEvents).and(host.lacks(PidfdInfo)),
            no_stamps: host.lacks(ProcessEvents),
            no_victims: host.lacks(KernelLog),
            ..Abilities::default()
        };
        Self { host: Arc::new(host), abilities }
    }

    fn proof(&self, task: Process, monitored: bool) -> Proof {
        Proof {
            task,
            monitor: monitored.then_some(task),
            boot: self.host.world.now().boot,
            pid_namespace: 0,
        }
    }

    fn handle(&self, proof: Proof, task: &Candidate<'_>) -> Arc<dyn TaskHandle> {
        let (host, pid) = (self.host.clone(), proof.task.pid);
        let view = View { attached: host.world.now(), host, pid };
        let touched = view.task(|task| task.touched.subscribe()).into();
        let tracker = Mutex::new(Tracker::new(proof, task.is_init, &view));
        Arc::new(SimulatedHandle { view, tracker, touched })
    }

    fn gone(&self, proof: Proof) -> Arc<dyn TaskHandle> {
        let world = &self.host.world;
        let orphaned = world.read(|state| process(state, proof.task.pid).monitor_end.is_some());
        Arc::new(Gone(KernelState::found_dead(proof, orphaned, world.now())))
    }
}

fn process(state: &State, pid: u32) -> &super::world::Process {
    &state.processes[pid as usize - 1]
}

#[async_trait]
impl Kernel for Simulated {
    fn abilities(&self) -> &Abilities {
        &self.abilities
    }

    fn start_tracing(&self) {
        if self.host.has(SignalTrace) {
            lock(&self.host.tracing).get_or_insert(self.host.world.now());
        }
    }

    fn no_sender(&self) -> Option<String> {
        self.host.lacks(SignalTrace)
    }

    fn attach(&self, task: &Candidate<'_>) -> Result<Arc<dyn TaskHandle>, Refusal> {
        let found = self.host.world.read(|state| {
            let alive = state.live_pid(task.container) == Some(task.pid);
            let found = alive.then(|| process(state, task.pid));
            found.map(|found| (found.forked, found.monitor_end.is_none()))
        });
        let (forked, monitored) = found.ok_or(Refusal::NoSuchProcess)?;
        // Zero stands for a start that is not known.
        let started = (forked.tick / Process::TICK).max(1).cast_unsigned();
        Ok(self.handle(self.proof(Process { pid: task.pid, started }, monitored), task))
    }

    fn reattach(&self, proof: &Proof, task: &Candidate<'_>) -> Option<Arc<dyn TaskHandle>> {
        let boot = self.host.world.now().boot;
        let alive = self.host.world.read(|state| {
            let found = process(state, proof.task.pid);
            found.end.is_none() && found.forked.boot == boot
        });
        Some(if alive { self.handle(*proof, task) } else { self.gone(*proof) })
    }

    fn missed(&self, pid: u32) -> Arc<dyn TaskHandle> {
        self.gone(self.proof(Process { pid, started: 0 }, false))
    }

    fn kill_command(&self, _: &Candidate<'_>, _: &str) -> bool {
        false
    }

    async fn dial(
        &self,
        task: &Candidate<'_>,
        port: u16,
    ) -> Result<io::Result<Connection>, Refusal> {
        let listening = self.host.world.read(|state| {
            let network =
                process(state, state.live_pid(task.container)?).namespaces[&Namespace::Net];
            let mut neighbours =
                state.processes.iter().filter(|other| other.namespaces[&Namespace::Net] == network);
            Some(neighbours.any(|other| other.end.is_none() && other.ports.contains(&port)))
        });
        if !listening.ok_or(Refusal::NoSuchProcess)? {
            return Ok(Err(io::ErrorKind::ConnectionRefused.into()));
        }
        let (client, mut server) = tokio::io::duplex(4096);
        tokio::spawn(async move {
            server.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            tokio::io::copy(&mut server, &mut tokio::io::sink()).await
        });
        Ok(Ok(Box::new(client)))
    }
}

impl View {
    fn task<T>(&self, read: impl FnOnce(&super::world::Process) -> T) -> T {
        self.host.world.read(|state| read(process(state, self.pid)))
    }

    /// A stamp of the kernel's has no wall time but the one that the present gives it.
    fn stamp(&self, at: Moment) -> Moment {
        let now = self.now();
        now.earlier_by(now.since(at))
    }

    fn traced(&self, sent: Sent) -> Option<Sent> {
        let seen = sent.at.tick >= self.traced_since()?.tick;
        seen.then(|| Sent { at: self.stamp(sent.at), ..sent })
    }

    fn last_sent(&self, wanted: impl Fn(&&Sent) -> bool) -> Option<Sent> {
        self.traced(self.task(|task| task.signals.iter().rfind(wanted).copied())?)
    }
}

impl Gauges for View {
    fn now(&self) -> Moment {
        self.host.world.now()
    }

    fn is_steady(&self) -> bool {
        let last = self.host.freezer.as_ref().and_then(Freezer::last);
        last.is_none_or(|(thawed, long)| long <= UNNOTICED_GAP || thawed.elapsed() > UNNOTICED_GAP)
    }

    fn is_dead(&self, who: Who) -> bool {
        self.task(|task| match who {
            Who::Task => task.end.is_some(),
            Who::Monitor => task.monitor_end.is_some(),
        })
    }

    fn is_exiting(&self) -> bool {
        self.is_dead(Who::Task)
    }

    fn is_doomed(&self, who: Who) -> bool {
        self.is_dead(who)
    }

    fn ending(&self, who: Who) -> Ending {
        let end = self.task(|task| match who {
            Who::Task => task.end.map(|end| (end.at, end.status)),
            Who::Monitor => task.monitor_end.map(|(at, killed)| match killed {
                true => (at, WaitStatus::Signaled(Signal::KILL)),
                false => (at, WaitStatus::Exited(0)),
            }),
        });
        let (at, wait) = end.filter(|(at, _)| at.tick >= self.attached.tick).unzip();
        let stamped = self.host.has(ProcessEvents);
        Ending {
            wait: wait.filter(|_| stamped || self.host.has(PidfdInfo)),
            stamp: at.filter(|_| stamped).map(|at| self.stamp(at)),
            incomplete: false,
        }
    }

    fn sent(&self, who: Who, signal: Signal) -> Option<Sent> {
        if who == Who::Task {
            return self.last_sent(|sent| sent.signal == signal);
        }
        let (at, _) = self.task(|task| task.monitor_end.filter(|(_, killed)| *killed))?;
        self.traced(super::senders::from_the_host(signal, at))
    }

    fn relayed(&self) -> Option<Sent> {
        self.last_sent(|sent| sent.origin == Origin::Monitor && sent.signal != Signal::KILL)
    }

    fn traced_since(&self) -> Option<Moment> {
        let since = (*lock(&self.host.tracing))?;
        Some(std::cmp::max_by_key(since, self.attached, |moment| moment.tick))
    }

    fn oom_kills(&self) -> Option<u64> {
        self.task(|task| Some(task.survived_ooms + u64::from(task.end.is_some_and(|end| end.oom))))
    }

    fn log_mark(&self) -> usize {
        self.task(|task| task.survived_ooms as usize)
    }

    fn victim_since(&self, mark: usize) -> Victim {
        match self.task(|task| task.end.is_some_and(|end| end.oom)) {
            _ if !self.host.has(KernelLog) => Victim::Unknown,
            true => Victim::Task,
            false if self.log_mark() > mark => Victim::Another,
            false => Victim::Nobody,
        }
    }
}

#[async_trait]
impl TaskHandle for SimulatedHandle {
    fn read(&self) -> KernelState {
        lock(&self.tracker).read(&self.view)
    }

    fn secure_death(&self) -> bool {
        self.view.is_dead(Who::Task)
    }

    async fn changed(&self) -> bool {
        let tracker = *lock(&self.tracker);
        let pause = match (tracker.seen().death, tracker.next_reading(self.view.now())) {
            (Some(_), None) => return false,
            (Some(_), pause) => pause,
            (None, _) => tracker.is_counting().then_some(COUNTING),
        };
        let mut touched = self.touched.lock().await;
        tokio::select! {
            biased;
            _ = touched.changed() => {}
            Some(()) = OptionFuture::from(pause.map(tokio::time::sleep)) => {}
        }
        true
    }

    fn signal(&self, signal: Signal) -> bool {
        let (world, pid) = (&self.view.host.world, self.view.pid);
        world.change(|state| {
            let alive = process(state, pid).end.is_none();
            if alive {
                world.deliver(state, pid, signal, None);
            }
            alive
        })
    }
}
