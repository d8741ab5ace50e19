//! The reducer: how facts change a record.

use jiff::SignedDuration;
use sandbox_driver_api::ConditionKind;

use super::classify::AT_ONCE;
use super::look::is_of;
use super::{Context, Look, Member, MemberLook, Ping, Record, Sighting};
use crate::backend::RuntimeEvent;
use crate::clock::{Moment, ms};

/// How stale `confirmed` may get, so that looks which find nothing new write nothing.
const CONFIRM_EVERY: SignedDuration = ms(30_000);

impl Record {
    /// Takes in what the kernel shows of the members' tasks. A death counts at once.
    pub(crate) fn witness<'a>(&mut self, sightings: impl Fn(&Member) -> &'a [Sighting]) {
        let of = |member: &Member| {
            let life = member.life.as_ref()?;
            sightings(member).iter().find(|sighting| is_of(sighting, life)).copied()
        };
        let anchor_exiting = self.current.anchor().and_then(of).map(|seen| seen.exiting);
        let anchor = self.current.anchor().and_then(Member::alive).map(|life| life.serial);
        for member in &mut self.current.members {
            let (Some(seen), Some(life)) = (of(member), &mut member.life) else { continue };
            self.witnessed = true;
            life.kernel.get_or_insert(Sighting { exiting: None, ..seen }).merge(&seen);
            if let Some(kernel) = seen.death {
                let life_anchor = life.anchor;
                let death = life.die(&mut self.serial, kernel.at);
                let verdict = match anchor_exiting {
                    // An anchor that is still sound took nothing along, however long ago that was.
                    Some(None) => (life_anchor == anchor).then_some(false),
                    // A later reading may show an end that began after the task's.
                    Some(Some(read)) => {
                        kernel.time().filter(|died| read.since(*died) <= AT_ONCE).map(|_| true)
                    }
                    None => None,
                };
                death.anchor_exiting = death.anchor_exiting.or(verdict);
            }
        }
    }

    /// Takes in an event from the stream.
    pub(crate) fn hear(&mut self, event: &RuntimeEvent, at: Moment, instance: Option<&String>) {
        let concerned = |member: &&mut Member| member.container.as_ref() == Some(&event.container);
        if let Some(member) = self.current.members.iter_mut().find(concerned) {
            member.journal.add(event, at, true, instance);
        }
    }

    /// Takes in the outcome of a ping.
    pub(crate) fn pinged(&mut self, ping: &Ping) {
        for member in &mut self.current.members {
            member.journal.pinged(ping);
        }
    }

    /// Notes that a working event stream ended at `at`, and that the daemon was then gone.
    pub(crate) fn orphan(&mut self, at: Moment) {
        for life in self.current.members.iter_mut().filter_map(|member| member.life.as_mut()) {
            if life.is_alive() {
                life.orphaned.get_or_insert(at);
            }
        }
    }

    /// Takes in a look, and settles what can be settled. Returns false, and changes nothing, if
    /// a newer look got there first.
    pub(crate) fn observe(&mut self, look: &Look, cx: &Context) -> bool {
        let members = self.members();
        let current = |(member, seen): (&Member, &MemberLook)| {
            (&member.tag, member.epoch) == (&seen.tag, seen.epoch)
        };
        if members.len() != look.members.len() || !members.iter().zip(&look.members).all(current) {
            return false;
        }
        let sightings = |member: &Member| {
            let seen = look.members.iter().find(|seen| seen.tag == member.tag);
            seen.map_or(&[][..], |seen| &seen.sightings)
        };
        let before: Vec<_> = members.iter().map(Member::outline).collect();
        let was_continuous = look.continuous && self.outage().is_none();

        self.witness(sightings);
        for (member, seen) in self.current.members.iter_mut().zip(&look.members) {
            member.take_reply(seen, look, &mut self.serial, cx);
        }
        self.settle(cx);
        if self.take_new_lives(look, was_continuous, cx) {
            self.witness(sightings);
            for (member, seen) in self.current.members.iter_mut().zip(&look.members) {
                member.take_reply(seen, look, &mut self.serial, cx);
            }
            self.settle(cx);
        }

        let mut changed = false;
        for (member, before) in self.current.members.iter_mut().zip(before) {
            if member.outline() != before {
                member.epoch += 1;
                changed = true;
            }
        }
        let stale = cx.now.wall.duration_since(self.confirmed).abs() > CONFIRM_EVERY;
        // A watcher would have noticed an earlier outage, so what it knew held until now.
        let answered = self.outage().is_none();
        if answered && (changed || stale) || !answered && was_continuous {
            self.confirmed = cx.now.wall;
        }
        true
    }

    /// The first condition that makes the sandbox degraded, if any does.
    pub(crate) fn fault(&self) -> Option<ConditionKind> {
        let conditions = self.status.iter().flat_map(|status| &status.conditions);
        conditions.map(|condition| condition.kind).find(|kind| kind.degrades())
    }
}
