//! The tasks that this driver has a kernel hold on.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use sandbox_driver_api::{ContainerId, SandboxId};

use super::engine::Engine;
use crate::clock::{Moment, ms};
use crate::model::{KernelState, Member, Proof, Record, TaskRecord};
use crate::witness::{Candidate, Refusal, TaskHandle};
use crate::{lock, telemetry};

#[derive(Default)]
pub(super) struct Holds {
    held: HashMap<SandboxId, Vec<Held>>,
    /// Whether a pid from this runtime has ever been shown to be its container's.
    proven: bool,
    /// The last pid that could not be, and since when.
    unproven: Option<(u32, Moment)>,
    distrust: Option<String>,
    /// The live tasks that could not be held: their sandbox's name, and why.
    lapses: BTreeMap<SandboxId, HashMap<ContainerId, (String, String)>>,
}

#[derive(Clone)]
struct Held {
    container: ContainerId,
    pid: u32,
    hold: Arc<dyn TaskHandle>,
    /// Whether the record has had its task as a task.
    taken_on: bool,
}

impl Drop for Holds {
    fn drop(&mut self) {
        self.lapses.keys().for_each(|_| telemetry::unwitnessed(-1));
    }
}

impl Holds {
    /// Why the runtime's pids cannot be trusted, and which sandboxes go unwitnessed.
    pub(super) fn doubts(&self) -> (Option<String>, Option<String>) {
        let mut lapses = self.lapses.values().filter_map(|tasks| tasks.values().next());
        let lapse = lapses.next().map(|(name, why)| match lapses.count() {
            0 => format!("{name} is not witnessed: {why}"),
            more => format!("{name} and {more} more sandboxes are not witnessed: {why}"),
        });
        (self.distrust.clone().filter(|_| !self.proven), lapse)
    }

    /// Forgets the lapses of a sandbox's containers that are not `still` unwitnessed.
    fn review_lapses(&mut self, id: &SandboxId, still: impl Fn(&ContainerId) -> bool) {
        let Some(tasks) = self.lapses.get_mut(id) else { return };
        tasks.retain(|container, _| still(container));
        if tasks.is_empty() {
            self.lapses.remove(id);
            telemetry::unwitnessed(-1);
        }
    }

    fn of<'a>(&'a self, id: &SandboxId, member: &'a Member) -> impl Iterator<Item = &'a Held> {
        let held = self.held.get(id).into_iter().flatten();
        held.filter(|held| member.container.as_ref() == Some(&held.container))
    }
}

pub(super) fn candidate<'a>(
    engine: &Engine,
    record: &Record,
    member: &'a Member,
    pid: u32,
) -> Option<Candidate<'a>> {
    let is_init = record.current.container_spec(member).is_some_and(|spec| spec.init);
    let container = member.container.as_ref().filter(|_| engine.is_on_host(record, member))?;
    Some(Candidate { container, pid, is_init })
}

fn live_proof(member: &Member) -> Option<Proof> {
    Some(member.alive()?.kernel?.proof)
}

impl Engine {
    /// What the kernel shows of a member's tasks at this instant.
    pub(super) fn kernel_states(&self, id: &SandboxId, member: &Member) -> Vec<KernelState> {
        let holds: Vec<_> =
            lock(&self.holds).of(id, member).map(|held| held.hold.clone()).collect();
        holds.iter().map(|hold| hold.read()).collect()
    }

    /// The same for each member. The anchor is read last: if it is sound then, it took no task along.
    pub(super) fn all_kernel_states(&self, record: &Record) -> Vec<Vec<KernelState>> {
        let members = record.members().iter().rev();
        let mut seen: Vec<_> =
            members.map(|member| self.kernel_states(&record.id, member)).collect();
        seen.reverse();
        seen
    }

    /// The handle on a member's live task.
    pub(super) fn hold_on(&self, id: &SandboxId, member: &Member) -> Option<Arc<dyn TaskHandle>> {
        let pid = member.alive()?.pid?;
        lock(&self.holds).of(id, member).find(|held| held.pid == pid).map(|held| held.hold.clone())
    }

    /// Attaches to the tasks that some driver has proven and this one does not hold yet.
    pub(super) fn rehold(self: &Arc<Self>, record: &Record) {
        let Ok(kernel) = self.witness() else { return };
        for member in record.members() {
            let Some(proof) = live_proof(member) else { continue };
            let mut holds = lock(&self.holds);
            if holds.of(&record.id, member).all(|held| held.pid != proof.task.pid)
                && let Some(task) = candidate(self, record, member, proof.task.pid)
                && let Some(hold) = kernel.reattach(&proof, &task)
            {
                holds.proven = true;
                self.keep(&mut holds, &record.id, &task, hold);
            }
        }
    }

    /// The same for many sandboxes at once.
    pub(super) fn rehold_all(self: &Arc<Self>, records: &[Arc<Record>]) {
        let Ok(kernel) = self.witness() else { return };
        let members = records.iter().flat_map(|record| record.members());
        kernel.expect(&members.filter_map(live_proof).collect::<Vec<_>>());
        records.iter().for_each(|record| self.rehold(record));
    }

    /// Attaches to the process that the runtime says is a member's task, if that can be proven.
    pub(super) fn hold(self: &Arc<Self>, record: &Record, member: &Member, pid: u32) {
        let (Ok(kernel), Some(task)) = (self.witness(), candidate(self, record, member, pid))
        else {
            return;
        };
        let mut holds = lock(&self.holds);
        let is_of_a_settled_task = member
            .task
            .as_ref()
            .is_some_and(|task| task.pid == Some(pid) && task.verdict.is_some());
        let known = holds.of(&record.id, member).filter(|held| held.pid == pid).last();
        if known.is_some_and(|held| !is_of_a_settled_task || held.hold.read().death.is_none()) {
            return;
        }
        let now = self.clock.now();
        let hold = match kernel.attach(&task) {
            Ok(hold) => {
                holds.proven = true;
                hold
            }
            Err(Refusal::Failed(why)) => {
                let tasks = holds.lapses.entry(record.id.clone()).or_insert_with(|| {
                    tracing::warn!(sandbox = record.name(), why, "a task is not witnessed");
                    telemetry::unwitnessed(1);
                    HashMap::new()
                });
                tasks.insert(task.container.clone(), (record.name().to_owned(), why));
                return;
            }
            Err(_) if is_of_a_settled_task => return,
            Err(Refusal::NoSuchProcess) if holds.proven || record.witnessed => kernel.missed(pid),
            Err(refusal) => {
                // A task that has just ended looks the same, but the runtime soon stops naming it.
                let since =
                    holds.unproven.filter(|(earlier, _)| *earlier == pid).map_or(now, |(_, at)| at);
                holds.unproven = Some((pid, since));
                if refusal == Refusal::Stranger || now.since(since) > ms(1000) {
                    holds.distrust =
                        Some("the runtime's pids are not in its containers' cgroups here".into());
                }
                return;
            }
        };
        self.keep(&mut holds, &record.id, &task, hold);
    }

    fn keep(
        self: &Arc<Self>,
        holds: &mut Holds,
        id: &SandboxId,
        task: &Candidate<'_>,
        hold: Arc<dyn TaskHandle>,
    ) {
        let held = Held {
            container: task.container.clone(),
            pid: task.pid,
            hold: hold.clone(),
            taken_on: false,
        };
        holds.held.entry(id.clone()).or_default().push(held);
        holds.review_lapses(id, |container| container != task.container);
        let (engine, id) = (self.clone(), id.clone());
        let mut last = KernelState::new(hold.read().proof);
        self.spawn(async move {
            loop {
                let seen = hold.read();
                if (seen.death, seen.monitor_death, seen.survived_ooms.unwrap_or(0))
                    != (last.death, last.monitor_death, last.survived_ooms.unwrap_or(0))
                {
                    last = seen;
                    // Recording must not keep this task from the next thing that the kernel says.
                    let (recorder, id) = (engine.clone(), id.clone());
                    engine.spawn(async move { recorder.record_kernel_states(&id).await });
                }
                if !hold.changed().await {
                    break;
                }
            }
        });
    }

    async fn record_kernel_states(self: &Arc<Self>, id: &SandboxId) {
        let Ok(record) = self.store.get(id) else { return };
        let seen = self.all_kernel_states(&record);
        let tags = record.members().iter().map(|member| member.tag.as_str());
        let seen: HashMap<_, _> = tags.zip(seen).collect();
        let of = |member: &Member| seen.get(member.tag.as_str()).map_or(&[][..], Vec::as_slice);
        self.note(id, |record| record.witness(of)).await;
        self.nudge(id);
    }

    /// Lets go of dead tasks that have nothing more to tell. `None` lets go of a deleted sandbox.
    pub(super) fn prune_holds(&self, id: &SandboxId, record: Option<&Record>) {
        let mut holds = lock(&self.holds);
        holds.review_lapses(id, |container| {
            let mut members = record.into_iter().flat_map(Record::members);
            members.any(|m| m.alive().is_some() && m.container.as_ref() == Some(container))
        });
        let (Some(record), Some(held)) = (record, holds.held.get_mut(id)) else {
            holds.held.remove(id);
            return;
        };
        held.retain_mut(|held| {
            let mut members = record.members().iter();
            let Some(member) = members.find(|m| m.container.as_ref() == Some(&held.container))
            else {
                return false;
            };
            let task = member.task.as_ref().filter(|task| task.pid == Some(held.pid));
            held.taken_on |= task.is_some();
            match task {
                Some(task) if TaskRecord::is_alive(task) || task.is_open() => true,
                _ if held.taken_on => held.hold.read().death.is_none(),
                // It may be the next task, which is taken on once the last one is settled.
                _ => {
                    let recent = |at| self.clock.now().since(at) < ms(60_000);
                    held.hold.read().death.is_none_or(|death| recent(death.at))
                }
            }
        });
    }
}
