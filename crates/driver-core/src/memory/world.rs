//! The simulated host: what is true, and what its runtime believes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use sandbox_driver_api::{Cause, ContainerId, Error, ErrorKind, Namespace, Result, Signal};
use tokio::sync::{broadcast, watch};
use tokio::time::Instant;

use super::workload::Files;
use super::{Flavor, Incident, Program, TrueRequest, TrueTask, Workloads, senders};
use crate::backend::{ContainerConfig, EventKind, Labels, RuntimeEvent, Snapshot, Task};
use crate::clock::{Clock, Moment};
use crate::lock;
use crate::model::{Sent, WaitStatus};

/// How long a runtime that is not overloaded takes to notice a death.
pub(super) const LAG: Duration = Duration::from_millis(5);

pub(super) struct World {
    pub flavor: Flavor,
    pub workloads: Box<dyn Workloads>,
    pub time: Mutex<Time>,
    state: Mutex<State>,
    pub changed: watch::Sender<()>,
}

pub(super) struct Time {
    origin: Instant,
    /// What the wall clock showed at `origin`, as far as it now claims.
    pub wall: Timestamp,
    pub boot: u64,
    /// Keeps stamps apart while virtual time stands still.
    stamps: i64,
}

#[derive(Default)]
pub(super) struct State {
    pub containers: BTreeMap<ContainerId, Container>,
    /// Every process there has been. A pid is its place here, from 1.
    pub processes: Vec<Process>,
    pub volumes: BTreeMap<String, Labels>,
    pub mounted: Files,
    pub serial: u64,
    pub daemon: Daemon,
    pub instance: u64,
    pub log: HashMap<ContainerId, Vec<RuntimeEvent>>,
    pub stream: Option<broadcast::Sender<RuntimeEvent>>,
    pub images: BTreeMap<String, Files>,
    /// How much longer than [`LAG`] the runtime takes to notice a death.
    pub overload: Duration,
    pub requests: Vec<TrueRequest>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Daemon {
    #[default]
    Up,
    /// It refuses new connections, and still sends events.
    Closing,
    Down,
    /// Connections hang.
    Opening,
}

pub(super) struct Container {
    pub config: ContainerConfig,
    pub files: Files,
    /// What the runtime says of it.
    pub belief: Snapshot,
    pub pid: Option<u32>,
}

pub(super) struct Process {
    pub truth: TrueTask,
    pub forked: Moment,
    pub program: Program,
    pub namespaces: BTreeMap<Namespace, u32>,
    pub ports: BTreeSet<u16>,
    pub end: Option<End>,
    pub monitor_end: Option<(Moment, bool)>,
    pub survived_ooms: u64,
    /// The signals that were queued for it, which leaves out those that it ignores.
    pub signals: Vec<Sent>,
    /// Whether a stop request is waiting for it.
    pub stopping: bool,
    /// A SIGTERM that it will act on once it is thawed.
    pub frozen: Option<Option<Option<Cause>>>,
    /// The other processes in its pid namespace.
    pub guests: Vec<u32>,
    /// Wakes its witnesses whenever it may have changed.
    pub touched: watch::Sender<()>,
}

#[derive(Clone, Copy)]
pub(super) struct End {
    pub at: Moment,
    pub status: WaitStatus,
    pub oom: bool,
}

impl Clock for World {
    fn now(&self) -> Moment {
        let time = lock(&self.time);
        let elapsed = time.origin.elapsed();
        Moment { wall: time.wall + elapsed, tick: elapsed.as_micros() as i64, boot: time.boot }
    }
}

impl State {
    pub(super) fn process(&mut self, pid: u32) -> &mut Process {
        let process = &mut self.processes[pid as usize - 1];
        process.touched.send_replace(());
        process
    }

    /// The pid of the container's task, if it really is alive.
    pub(super) fn live_pid(&self, id: &ContainerId) -> Option<u32> {
        self.containers.get(id)?.pid.filter(|pid| self.processes[*pid as usize - 1].end.is_none())
    }

    pub(super) fn live_pids(&self) -> Vec<u32> {
        self.processes
            .iter()
            .filter(|process| process.end.is_none())
            .map(|process| process.truth.pid)
            .collect()
    }
}

impl World {
    pub(super) fn new(flavor: Flavor, workloads: Box<dyn Workloads>) -> Self {
        let time = Time { origin: Instant::now(), wall: Timestamp::now(), boot: 1, stamps: 0 };
        Self {
            flavor,
            workloads,
            time: Mutex::new(time),
            state: Mutex::default(),
            changed: watch::Sender::new(()),
        }
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&lock(&self.state))
    }

    pub(super) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let value = change(&mut lock(&self.state));
        self.changed.send_replace(());
        value
    }

    pub(super) async fn until(&self, holds: impl Fn(&State) -> bool) {
        let mut changed = self.changed.subscribe();
        while !self.read(&holds) && changed.changed().await.is_ok() {}
    }

    pub(super) fn after(
        self: &Arc<Self>,
        delay: Duration,
        act: impl FnOnce(&Arc<Self>, &mut State) + Send + 'static,
    ) {
        let world = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            world.change(|state| act(&world, state));
        });
    }

    fn stamp(&self) -> Timestamp {
        let wall = self.now().wall;
        let mut time = lock(&self.time);
        time.stamps += 1;
        wall + SignedDuration::from_nanos(time.stamps)
    }

    pub(super) fn emit(&self, state: &mut State, id: &ContainerId, kind: EventKind) {
        // Podman's log is a file that is written with or without its service.
        if state.daemon == Daemon::Down && self.flavor != Flavor::Podman {
            return;
        }
        let mut event = RuntimeEvent::new(id.clone(), kind, self.stamp());
        if self.flavor == Flavor::Containerd
            && matches!(kind, EventKind::Started | EventKind::Died(_))
        {
            event.life = state
                .containers
                .get(id)
                .and_then(|container| container.pid)
                .map(|pid| pid.to_string());
        }
        state.log.entry(id.clone()).or_default().push(event.clone());
        if let Some(stream) = &state.stream {
            // Having no listener is no error.
            let _ = stream.send(event);
        }
    }

    pub(super) fn start(self: &Arc<Self>, state: &mut State, id: &ContainerId) -> Result<()> {
        let failed = |why: String| Err(Error::new(ErrorKind::StartFailed, why));
        let Some(container) = state.containers.get(id) else {
            return failed(format!("{id} is gone"));
        };
        if container.belief.task.is_alive() {
            return Ok(());
        }
        let (config, pid) = (&container.config, state.processes.len() as u32 + 1);
        let Some(program) = self.workloads.program(&config.spec) else {
            return failed(format!("cannot run {:?}", config.spec.command));
        };
        let mut namespaces = BTreeMap::new();
        for kind in Namespace::ALL {
            match config.joins(*kind).map(|anchor| state.live_pid(anchor)) {
                Some(None) => return failed("its anchor is not running".to_owned()),
                holder => namespaces.insert(*kind, holder.flatten().unwrap_or(pid)),
            };
        }
        let mut belief = Snapshot::new(Task::Running, config.labels.clone());
        belief.pid = Some(pid);
        belief.started_at = (self.flavor != Flavor::Containerd).then(|| self.stamp());
        belief.life = Some(belief.started_at.map_or(pid.to_string(), |at| at.to_string()));
        if let Some((code, delay)) = program.exits {
            self.after(delay, move |world, state| {
                world.end(state, pid, WaitStatus::Exited(code), Some(Cause::Exited))
            });
        }
        if let Some(host) = Some(namespaces[&Namespace::Pid]).filter(|host| *host != pid) {
            state.process(host).guests.push(pid);
        }
        state.processes.push(Process {
            truth: TrueTask {
                container: id.clone(),
                pid,
                started: Instant::now(),
                incidents: Vec::new(),
                end: None,
                code: None,
                sender: None,
            },
            forked: self.now(),
            ports: program.ports.clone(),
            program,
            namespaces,
            end: None,
            monitor_end: None,
            survived_ooms: 0,
            signals: Vec::new(),
            stopping: false,
            frozen: None,
            guests: Vec::new(),
            touched: watch::Sender::new(()),
        });
        state
            .containers
            .entry(id.clone())
            .and_modify(|container| (container.belief, container.pid) = (belief, Some(pid)));
        self.emit(state, id, EventKind::Started);
        Ok(())
    }

    /// Sends a signal through the runtime, on behalf of `by`. Returns whether there was a task.
    pub(super) fn signal(
        self: &Arc<Self>,
        state: &mut State,
        id: &ContainerId,
        signal: Signal,
        by: Option<Cause>,
    ) -> bool {
        let Some(pid) = state.live_pid(id) else { return false };
        let in_a_stop = state.process(pid).stopping;
        if self.flavor == Flavor::Docker {
            self.emit(state, id, EventKind::Kill(Some(signal)));
        }
        let is_logged = self.flavor == Flavor::Podman && (!in_a_stop || by.is_none());
        self.deliver(state, pid, signal, by);
        // Podman logs a kill after it has sent it, and the classifier counts on that order.
        if is_logged {
            self.emit(state, id, EventKind::Kill(None));
        }
        true
    }

    pub(super) fn deliver(
        self: &Arc<Self>,
        state: &mut State,
        pid: u32,
        signal: Signal,
        by: Option<Cause>,
    ) {
        let process = state.process(pid);
        process.truth.incidents.push(Incident::now(by.clone(), Some(signal)));
        let handled = signal == Signal::TERM && process.program.on_term.is_some();
        if process.end.is_none() && (handled || matches!(signal, Signal::KILL | Signal::SEGV)) {
            process.signals.push(senders::of(by.as_ref(), signal, self.now(), pid, self.flavor));
        }
        match (signal, &mut process.frozen, process.program.on_term) {
            (Signal::KILL | Signal::SEGV, ..) => {
                self.end(state, pid, WaitStatus::Signaled(signal), by)
            }
            (Signal::TERM, Some(pending), _) => *pending = Some(by),
            (Signal::TERM, None, Some((code, delay))) => {
                self.after(delay, move |world, state| {
                    world.end(state, pid, WaitStatus::Exited(code), by)
                });
            }
            _ => {}
        }
    }

    /// Ends a process, and those in its pid namespace before it.
    pub(super) fn end(
        self: &Arc<Self>,
        state: &mut State,
        pid: u32,
        status: WaitStatus,
        by: Option<Cause>,
    ) {
        let process = state.process(pid);
        if process.end.is_some() {
            return;
        }
        process.end = Some(End { at: self.now(), status, oom: by == Some(Cause::OomKilled) });
        let fatal = process.signals.last().filter(|sent| Some(sent.signal) == status.signal());
        (process.truth.code, process.truth.sender) =
            (Some(status.code()), fatal.and_then(Sent::sender));
        process.truth.end = Some(Incident::now(by, status.signal()));
        for guest in process.guests.clone() {
            let (cause, process) = (Some(Cause::AnchorDied), state.process(guest));
            process.truth.incidents.push(Incident::now(cause.clone(), Some(Signal::KILL)));
            let sent = senders::from_the_kernel(Signal::KILL, self.now(), pid);
            process.signals.extend(process.end.is_none().then_some(sent));
            self.end(state, guest, WaitStatus::Signaled(Signal::KILL), cause);
        }
        self.after(LAG + state.overload, move |world, state| world.notice(state, pid));
    }

    /// The runtime learns of a death, if it can.
    pub(super) fn notice(&self, state: &mut State, pid: u32) {
        let (daemon, process) = (state.daemon, state.process(pid));
        let (id, orphaned, stopping) =
            (process.truth.container.clone(), process.monitor_end.is_some(), process.stopping);
        let Some(end) = process.end else { return };
        let blind = if self.flavor == Flavor::Podman { orphaned } else { daemon == Daemon::Down };
        let Some(container) = state
            .containers
            .get_mut(&id)
            .filter(|c| c.pid == Some(pid) && c.belief.task.is_alive() && !blind)
        else {
            return;
        };
        let code = end.status.code();
        let belief = &mut container.belief;
        (belief.task, belief.stopping) = (Task::Exited, false);
        (belief.code, belief.finished_at) =
            (Some(code).filter(|_| !orphaned), Some(end.at.wall).filter(|_| !orphaned));
        if self.flavor != Flavor::Containerd {
            belief.pid = None;
        } else if orphaned {
            *belief = Snapshot::new(Task::Missing, belief.labels.clone());
        }
        if daemon != Daemon::Opening || stopping {
            let announced = if orphaned {
                (self.flavor == Flavor::Containerd).then_some(137)
            } else {
                Some(code)
            };
            self.emit(state, &id, EventKind::Died(announced));
        }
        if stopping && self.flavor == Flavor::Docker {
            self.emit(state, &id, EventKind::Stopped);
        }
        if self.flavor != Flavor::Containerd {
            state.process(pid).monitor_end.get_or_insert((self.now(), false));
        }
    }

    pub(super) fn set_paused(
        self: &Arc<Self>,
        state: &mut State,
        id: &ContainerId,
        paused: bool,
    ) -> Result<()> {
        let pid =
            state.live_pid(id).ok_or_else(|| Error::runtime(format!("{id} is not running")))?;
        let frozen = &mut state.process(pid).frozen;
        if paused {
            frozen.get_or_insert(None);
        } else if let Some(Some(by)) = frozen.take() {
            self.deliver(state, pid, Signal::TERM, by);
        }
        let task = if paused { Task::Paused } else { Task::Running };
        state.containers.entry(id.clone()).and_modify(|container| container.belief.task = task);
        self.emit(state, id, EventKind::Changed);
        Ok(())
    }

    pub(super) fn remove(self: &Arc<Self>, state: &mut State, id: &ContainerId, by: Option<Cause>) {
        if let Some(pid) = state.containers.get(id).and_then(|container| container.pid) {
            state.process(pid).stopping |= self.flavor == Flavor::Podman;
            self.signal(state, id, Signal::KILL, by);
            self.notice(state, pid);
        }
        self.emit(state, id, EventKind::Changed);
        state.containers.remove(id);
    }
}
