//! What one round of questions to the runtime and the kernel brought back.

use sandbox_driver_api::Signal;

use super::windows::{MISMATCH_AFTER, USUAL_ANSWER};
use super::{Answer, KernelState, Member, Ping, TaskRecord, WatchState};
use crate::backend::{RuntimeEvent, RuntimeTraits, Snapshot};
use crate::clock::{Moment, signed};

/// One round of questions about every member of a sandbox.
#[derive(Clone, Debug)]
pub(crate) struct Observation {
    pub began: Moment,
    pub members: Vec<MemberObservation>,
    /// A ping sent after the snapshots were taken and before the replays.
    pub ping: Option<Ping>,
    /// Whether an event stream has been connected since the last observation.
    pub continuous: bool,
    /// The daemon instance that had last answered as it began.
    pub known_instance: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct MemberObservation {
    pub tag: String,
    /// The member's epoch when the observation began.
    pub epoch: u64,
    pub reply: Reply,
    pub replay: Option<Vec<RuntimeEvent>>,
    /// What the kernel shows of its tasks, read after the reply came.
    pub kernel_states: Vec<KernelState>,
}

#[derive(Clone, Debug)]
pub(crate) enum Reply {
    Found(Box<Snapshot>),
    /// The runtime has no such container, or it is not the one that we made.
    Absent,
    /// No usable answer, and why.
    Failed(String),
}

impl Observation {
    pub(super) fn instance(&self) -> Option<&String> {
        match &self.ping.as_ref()?.answer {
            Answer::Serving(instance) => instance.as_ref(),
            Answer::Refused | Answer::Silent => None,
        }
    }
}

impl MemberObservation {
    pub(super) fn snapshot(&self) -> Option<&Snapshot> {
        match &self.reply {
            Reply::Found(snapshot) => Some(snapshot),
            Reply::Absent | Reply::Failed(_) => None,
        }
    }

    pub(super) fn kernel_state_of(&self, task: &TaskRecord) -> Option<&KernelState> {
        self.kernel_states.iter().find(|kernel_state| is_of(kernel_state, task))
    }

    /// The snapshot, if it shows a task that the member does not have yet.
    pub(super) fn new_task(&self, member: &Member) -> Option<&Snapshot> {
        let snapshot = self.snapshot().filter(|snapshot| snapshot.life.is_some())?;
        let Some(task) = &member.task else { return Some(snapshot) };
        // A pid serves as a key, and may come round again after a reboot.
        let same_pid_again = !task.is_alive()
            && task.kernel.is_some()
            && self.kernel_states.iter().any(|kernel_state| {
                kernel_state.death.is_none()
                    && Some(kernel_state.proof.task.pid) == snapshot.pid
                    && !is_of(kernel_state, task)
            });
        (task.key != snapshot.life || same_pid_again).then_some(snapshot)
    }

    /// Whether the daemon must be asked more before this member can be judged.
    pub(crate) fn needs_evidence(&self, member: &Member) -> bool {
        let seems_dead = self.snapshot().is_none_or(|snapshot| !snapshot.task.is_alive());
        let task = member.task.as_ref();
        self.new_task(member).is_some()
            || task.is_some_and(|task| match &task.death {
                None => seems_dead || self.kernel_state_of(task).is_some_and(|s| s.death.is_some()),
                Some(death) => task.is_unsettled() || task.is_open() && death.checked.is_none(),
            })
    }

    /// Whether the runtime's record of requests is worth reading now.
    pub(crate) fn needs_replay(&self, member: &Member, now: Moment, traits: RuntimeTraits) -> bool {
        let task = member.task.as_ref();
        let superseded = self.new_task(member).is_some();
        let own_doing = task.iter().flat_map(|task| &task.intents).any(|intent| {
            let vouches_for = if intent.sent { signed(intent.window) } else { USUAL_ANSWER };
            let ends = !intent.inherited && (intent.stops || intent.signal == Signal::KILL);
            ends && now.since(intent.at) <= vouches_for
        });
        match &self.reply {
            _ if own_doing && !superseded => false,
            // Docker 20.10 logs a death, and then answers nothing about the container until it has
            // taken down its network. After hundreds of deaths at once that takes a minute.
            Reply::Failed(_) => traits.records_stops && task.is_some_and(TaskRecord::is_open),
            Reply::Found(snapshot) if snapshot.task.is_alive() => task.is_some_and(|task| {
                let dead_for = task.death.as_ref().map(|death| now.since(death.seen));
                let given_up = task.awaits_report() && dead_for >= Some(MISMATCH_AFTER);
                // If a stranger killed it, all that the record can add is a stop that began earlier.
                let fatal = task.kernel_death().and_then(|death| death.fatal);
                let may_decide = traits.records_kills
                    && traits.signals_through_monitor
                    && fatal.is_some_and(|sent| sent.is_strangers())
                    && task.death.as_ref().is_some_and(|death| !death.replayed);
                (superseded || given_up || may_decide) && (task.is_alive() || task.is_open())
            }),
            Reply::Found(_) | Reply::Absent => true,
        }
    }
}

pub(super) fn is_of(kernel_state: &KernelState, task: &TaskRecord) -> bool {
    let seen = kernel_state.proof;
    match task.kernel {
        Some(known) => (known.proof.task, known.proof.boot) == (seen.task, seen.boot),
        None => task.pid == Some(seen.task.pid) && task.born.boot == seen.boot,
    }
}

/// What a decision depends on besides the record.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context {
    pub now: Moment,
    /// When the questions began whose answers are at hand. Nothing later is known to have been
    /// looked for, however late it is by now.
    pub began: Moment,
    pub traits: RuntimeTraits,
    /// Whether the runtime stamps its reports with this host's wall clock.
    pub same_clock: bool,
    /// Whether a watching driver with better evidence is expected to settle causes.
    pub deferring: bool,
    pub watch: WatchState,
    /// Since when the runtime's event stream has been open without a break.
    pub streaming_since: Option<Moment>,
}
