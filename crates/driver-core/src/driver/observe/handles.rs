//! The kernel's handles on the tasks that this driver witnesses.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZero;
use std::sync::{Arc, Mutex, Weak};

use sandbox_driver_api::{ContainerId, SandboxId};
use tokio::sync::Semaphore;

use crate::clock::Moment;
use crate::driver::link::{Doubts, Link};
use crate::model::windows::{STALE_PID, UNCLAIMED_HANDLE};
use crate::model::{KernelState, Member, Proof, Record};
use crate::parts::Spawner;
use crate::witness::{Candidate, Refusal, TaskHandle};
use crate::{lock, telemetry};

/// Threads that attach share the kernel's one lock on cgroups, so their number is kept small.
const MOST_THREADS: usize = 4;

/// Who is told what the kernel shows.
pub(super) trait Listener: Send + Sync {
    /// A task has just died. The rest of the evidence is read after this, so it must not wait.
    fn died(&self, id: &SandboxId, proof: &Proof);

    /// There is more to read of a death or an OOM kill in a sandbox.
    fn has_news(self: Arc<Self>, id: &SandboxId);
}

pub(crate) struct Handles {
    link: Arc<Link>,
    spawner: Spawner,
    listener: Weak<dyn Listener>,
    /// Evidence perishes, so of many deaths at once only one is told before its evidence is read.
    ahead: Arc<Semaphore>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    attached: HashMap<SandboxId, Vec<Attached>>,
    /// Whether a pid from this runtime has ever been shown to be its container's.
    proven: bool,
    /// The last pid that could not be, and since when.
    unproven: Option<(u32, Moment)>,
    distrust: Option<String>,
    /// The live tasks that have no handle: their sandbox's name, and why.
    unwitnessed: BTreeMap<SandboxId, HashMap<ContainerId, (String, String)>>,
}

struct Attached {
    container: ContainerId,
    pid: u32,
    handle: Arc<dyn TaskHandle>,
    /// Whether the record has had its task.
    recorded: bool,
}

impl Drop for State {
    fn drop(&mut self) {
        self.unwitnessed.keys().for_each(|_| telemetry::unwitnessed(-1));
    }
}

impl State {
    /// Forgets those of a sandbox's containers that are not `still` unwitnessed.
    fn review_unwitnessed(&mut self, id: &SandboxId, still: impl Fn(&ContainerId) -> bool) {
        let Some(tasks) = self.unwitnessed.get_mut(id) else { return };
        tasks.retain(|container, _| still(container));
        if tasks.is_empty() {
            self.unwitnessed.remove(id);
            telemetry::unwitnessed(-1);
        }
    }

    fn of<'a>(&'a self, id: &SandboxId, member: &'a Member) -> impl Iterator<Item = &'a Attached> {
        let attached = self.attached.get(id).into_iter().flatten();
        attached.filter(|own| member.container.as_ref() == Some(&own.container))
    }
}

fn live_proof(member: &Member) -> Option<Proof> {
    Some(member.alive()?.kernel?.proof)
}

impl Handles {
    pub(super) fn new(link: Arc<Link>, spawner: Spawner, listener: Weak<dyn Listener>) -> Self {
        Self {
            link,
            spawner,
            listener,
            ahead: Arc::new(Semaphore::new(1)),
            state: Mutex::default(),
        }
    }

    pub(crate) fn doubts(&self) -> Doubts {
        let state = lock(&self.state);
        let mut sandboxes = state.unwitnessed.values().filter_map(|tasks| tasks.values().next());
        let unwitnessed = sandboxes.next().map(|(name, why)| match sandboxes.count() {
            0 => format!("{name} is not witnessed: {why}"),
            more => format!("{name} and {more} more sandboxes are not witnessed: {why}"),
        });
        Doubts { distrust: state.distrust.clone().filter(|_| !state.proven), unwitnessed }
    }

    /// What the kernel shows of a member's tasks at this instant.
    pub(crate) fn read(&self, id: &SandboxId, member: &Member) -> Vec<KernelState> {
        let handles: Vec<_> =
            lock(&self.state).of(id, member).map(|own| own.handle.clone()).collect();
        handles.iter().map(|handle| handle.read()).collect()
    }

    /// The same for each member. The anchor is read last: if it is sound then, it took no task along.
    pub(super) fn read_all(&self, record: &Record) -> Vec<Vec<KernelState>> {
        let members = record.members().iter().rev();
        let mut seen: Vec<_> = members.map(|member| self.read(&record.id, member)).collect();
        seen.reverse();
        seen
    }

    /// The handle on a member's live task.
    pub(crate) fn live(&self, id: &SandboxId, member: &Member) -> Option<Arc<dyn TaskHandle>> {
        let pid = member.alive()?.pid?;
        lock(&self.state).of(id, member).find(|own| own.pid == pid).map(|own| own.handle.clone())
    }

    /// Whether the kernel shows every task of the record alive at this instant.
    pub(crate) fn vouch_for(&self, record: &Record) -> bool {
        self.all_run(record, |handle| handle.is_sound())
    }

    /// The same as of the last news, which takes no system call.
    pub(crate) fn still_vouch_for(&self, record: &Record) -> bool {
        self.all_run(record, |handle| handle.was_sound())
    }

    fn all_run(&self, record: &Record, is_sound: fn(&dyn TaskHandle) -> bool) -> bool {
        record.members().iter().all(|member| {
            member.outage.is_none()
                && member.alive().is_some_and(|task| !task.paused)
                && self.live(&record.id, member).is_some_and(|handle| is_sound(&*handle))
        })
    }

    /// Attaches to the tasks that some driver has proven and this one has no handle on yet.
    pub(crate) fn reattach(&self, record: &Record) {
        let Ok(kernel) = self.link.witness() else { return };
        for member in record.members() {
            let Some(proof) = live_proof(member) else { continue };
            let lacks =
                |state: &State| state.of(&record.id, member).all(|own| own.pid != proof.task.pid);
            let is_wanted = lacks(&lock(&self.state));
            if is_wanted
                && let Some(task) = self.link.candidate(record, member, proof.task.pid)
                && let Some(handle) = kernel.reattach(&proof, &task)
                && let mut state = lock(&self.state)
                && lacks(&state)
            {
                state.proven = true;
                self.keep(&mut state, &record.id, &task, handle);
            }
        }
    }

    /// The same for many sandboxes, on every core.
    pub(crate) async fn reattach_all(self: &Arc<Self>, records: Vec<Arc<Record>>) {
        let Ok(kernel) = self.link.witness() else { return };
        let members = records.iter().flat_map(|record| record.members());
        kernel.expect(&members.filter_map(live_proof).collect::<Vec<_>>());
        // Virtual time does not wait for other threads.
        if self.link.is_simulated() {
            return records.iter().for_each(|record| self.reattach(record));
        }
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
        let shares = records.chunks(records.len().div_ceil(cores).max(1)).map(|share| {
            let (handles, share) = (self.clone(), share.to_vec());
            tokio::task::spawn_blocking(move || share.iter().for_each(|own| handles.reattach(own)))
        });
        futures::future::join_all(shares).await;
    }

    /// Attaches to the process that the runtime says is a member's task, if that can be proven.
    pub(crate) fn attach(&self, record: &Record, member: &Member, pid: u32) {
        let (Ok(kernel), Some(task)) =
            (self.link.witness(), self.link.candidate(record, member, pid))
        else {
            return;
        };
        let mut state = lock(&self.state);
        let is_settled = member
            .task
            .as_ref()
            .is_some_and(|task| task.pid == Some(pid) && task.verdict.is_some());
        let known = state.of(&record.id, member).filter(|own| own.pid == pid).last();
        if known.is_some_and(|own| !is_settled || own.handle.read().death.is_none()) {
            return;
        }
        let now = self.link.now();
        let handle = match kernel.attach(&task) {
            Ok(handle) => {
                state.proven = true;
                handle
            }
            Err(Refusal::Failed(why)) => {
                let tasks = state.unwitnessed.entry(record.id.clone()).or_insert_with(|| {
                    tracing::warn!(sandbox = record.name(), why, "a task is not witnessed");
                    telemetry::unwitnessed(1);
                    HashMap::new()
                });
                tasks.insert(task.container.clone(), (record.name().to_owned(), why));
                return;
            }
            Err(_) if is_settled => return,
            Err(Refusal::NoSuchProcess) if state.proven || record.witnessed => kernel.missed(pid),
            Err(refusal) => {
                let since =
                    state.unproven.filter(|(earlier, _)| *earlier == pid).map_or(now, |(_, at)| at);
                state.unproven = Some((pid, since));
                if refusal == Refusal::Stranger || now.since(since) > STALE_PID {
                    state.distrust =
                        Some("the runtime's pids are not in its containers' cgroups here".into());
                }
                return;
            }
        };
        self.keep(&mut state, &record.id, &task, handle);
    }

    /// Keeps a handle, and follows it for as long as it may have news.
    fn keep(
        &self,
        state: &mut State,
        id: &SandboxId,
        task: &Candidate<'_>,
        handle: Arc<dyn TaskHandle>,
    ) {
        let (container, pid) = (task.container.clone(), task.pid);
        let attached = Attached { container, pid, handle: handle.clone(), recorded: false };
        state.attached.entry(id.clone()).or_default().push(attached);
        state.review_unwitnessed(id, |container| container != task.container);
        let (listener, ahead) = (self.listener.clone(), self.ahead.clone());
        self.spawner.spawn(follow(handle, id.clone(), listener, ahead));
    }

    /// Drops the handles on a sandbox that is deleted.
    pub(crate) fn forget(&self, id: &SandboxId) {
        let mut state = lock(&self.state);
        state.review_unwitnessed(id, |_| false);
        state.attached.remove(id);
    }

    /// Drops the handles on dead tasks that have nothing more to tell.
    pub(super) fn prune(&self, record: &Record) {
        let member_with = |container: &ContainerId| {
            record.members().iter().find(|member| member.container.as_ref() == Some(container))
        };
        let mut state = lock(&self.state);
        state.review_unwitnessed(&record.id, |own| {
            member_with(own).and_then(Member::alive).is_some()
        });
        let Some(attached) = state.attached.get_mut(&record.id) else { return };
        attached.retain_mut(|own| {
            let Some(member) = member_with(&own.container) else { return false };
            let task = member.task.as_ref().filter(|task| task.pid == Some(own.pid));
            own.recorded |= task.is_some();
            match task {
                Some(task) if task.is_alive() || task.is_open() => true,
                _ if own.recorded => own.handle.read().death.is_none(),
                _ => {
                    let recent = |at| self.link.now().since(at) < UNCLAIMED_HANDLE;
                    own.handle.read().death.is_none_or(|death| recent(death.at))
                }
            }
        });
    }
}

/// Tells the listener of a handle's news, for as long as there may be any.
async fn follow(
    handle: Arc<dyn TaskHandle>,
    id: SandboxId,
    listener: Weak<dyn Listener>,
    ahead: Arc<Semaphore>,
) {
    let news =
        |seen: &KernelState| (seen.death, seen.monitor_death, seen.survived_ooms.unwrap_or(0));
    let mut seen = handle.read();
    let mut last = news(&KernelState::new(seen.proof));
    loop {
        if std::mem::replace(&mut last, news(&seen)) != last {
            listener.upgrade().into_iter().for_each(|listener| listener.has_news(&id));
        }
        if !handle.changed().await {
            return;
        }
        let turn =
            ahead.try_acquire().ok().filter(|_| seen.death.is_none() && handle.secure_death());
        if turn.is_some() {
            listener.upgrade().into_iter().for_each(|listener| listener.died(&id, &seen.proof));
            // A watch that this has woken runs next on this thread.
            tokio::task::yield_now().await;
        }
        seen = handle.read();
    }
}
