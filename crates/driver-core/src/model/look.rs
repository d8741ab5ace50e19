//! What one round of questions to the runtime and the kernel brought back.

use jiff::SignedDuration;
use sandbox_driver_api::Signal;

use super::life::MISMATCH_AFTER;
use super::{Answer, Life, Member, Ping, Sighting};
use crate::backend::{RuntimeEvent, Snapshot};
use crate::clock::{Moment, ms, signed};

/// Until then, a signal that is not confirmed is no reason to read the runtime's records.
const USUAL_ANSWER: SignedDuration = ms(500);

/// One round of questions about every member of a sandbox.
#[derive(Clone, Debug)]
pub(crate) struct Look {
    pub began: Moment,
    pub members: Vec<MemberLook>,
    /// A ping sent after the snapshots were taken and before the replays.
    pub ping: Option<Ping>,
    /// Whether an event stream has been connected since the last look.
    pub continuous: bool,
    /// The daemon instance that had last answered as it began.
    pub known_instance: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct MemberLook {
    pub tag: String,
    /// The member's epoch when the look began.
    pub epoch: u64,
    pub reply: Reply,
    pub replay: Option<Vec<RuntimeEvent>>,
    /// What the kernel shows of its tasks, read after the reply came.
    pub sightings: Vec<Sighting>,
}

#[derive(Clone, Debug)]
pub(crate) enum Reply {
    Found(Box<Snapshot>),
    /// The runtime has no such container, or it is not the one that we made.
    Absent,
    /// No usable answer, and why.
    Failed(String),
}

impl Look {
    pub(super) fn instance(&self) -> Option<&String> {
        match &self.ping.as_ref()?.answer {
            Answer::Serving(instance) => instance.as_ref(),
            Answer::Refused | Answer::Silent => None,
        }
    }
}

impl MemberLook {
    pub(super) fn snapshot(&self) -> Option<&Snapshot> {
        match &self.reply {
            Reply::Found(snapshot) => Some(snapshot),
            Reply::Absent | Reply::Failed(_) => None,
        }
    }

    pub(super) fn sighting_of(&self, life: &Life) -> Option<&Sighting> {
        self.sightings.iter().find(|sighting| is_of(sighting, life))
    }

    /// The snapshot, if it shows a life that the member does not have yet.
    pub(super) fn new_life(&self, member: &Member) -> Option<&Snapshot> {
        let snapshot = self.snapshot().filter(|snapshot| snapshot.life.is_some())?;
        let Some(life) = &member.life else { return Some(snapshot) };
        // A pid serves as a key, and may come round again after a reboot.
        let same_pid_again = !life.is_alive()
            && life.kernel.is_some()
            && self.sightings.iter().any(|sighting| {
                sighting.death.is_none()
                    && Some(sighting.proof.task.pid) == snapshot.pid
                    && !is_of(sighting, life)
            });
        (life.key != snapshot.life || same_pid_again).then_some(snapshot)
    }

    /// Whether the daemon must be asked more before this member can be judged.
    pub(crate) fn needs_evidence(&self, member: &Member) -> bool {
        let seems_dead = self.snapshot().is_none_or(|snapshot| !snapshot.task.is_alive());
        let life = member.life.as_ref();
        self.new_life(member).is_some()
            || life.is_some_and(|life| match &life.death {
                None => seems_dead || self.sighting_of(life).is_some_and(|s| s.death.is_some()),
                Some(death) => life.is_unsettled() || life.is_open() && death.checked.is_none(),
            })
    }

    /// Whether the runtime's record of requests is worth reading now.
    pub(crate) fn needs_replay(&self, member: &Member, now: Moment) -> bool {
        let life = member.life.as_ref();
        let superseded = self.new_life(member).is_some();
        let own_doing = life.iter().flat_map(|life| &life.asks).any(|ask| {
            let vouches_for = if ask.sent { signed(ask.window) } else { USUAL_ANSWER };
            let ends = !ask.inherited && (ask.stops || ask.signal == Signal::KILL);
            ends && now.since(ask.at) <= vouches_for
        });
        match &self.reply {
            _ if own_doing && !superseded => false,
            Reply::Failed(_) => false,
            Reply::Found(snapshot) if snapshot.task.is_alive() => life.is_some_and(|life| {
                let dead_for = life.death.as_ref().map(|death| now.since(death.seen));
                let given_up = life.awaits_report() && dead_for >= Some(MISMATCH_AFTER);
                (superseded || given_up) && (life.is_alive() || life.is_open())
            }),
            Reply::Found(_) | Reply::Absent => true,
        }
    }
}

pub(super) fn is_of(sighting: &Sighting, life: &Life) -> bool {
    let seen = sighting.proof;
    match life.kernel {
        Some(known) => (known.proof.task, known.proof.boot) == (seen.task, seen.boot),
        None => life.pid == Some(seen.task.pid) && life.born.boot == seen.boot,
    }
}
