//! How the runtime's reply about one container changes its member.

use super::life::{Checked, Death, MISMATCH_AFTER, Report, TOO_SOON_TO_RESTART};
use super::record::Outage;
use super::{Answer, Context, Look, Member, MemberLook, Reply};
use crate::backend::{EventKind, Task};
use crate::clock::{Moment, ms};

impl Member {
    /// The part of a member that a stale snapshot could get wrong.
    pub(super) fn outline(&self) -> impl PartialEq + use<> {
        let life = self.life.as_ref().map(|life| {
            (life.serial, life.paused, life.death.as_ref().is_some_and(|d| d.report.is_some()))
        });
        (self.absent, self.task_missing, self.outage.is_some(), life)
    }

    pub(super) fn take_reply(
        &mut self,
        seen: &MemberLook,
        look: &Look,
        serial: &mut u64,
        cx: &Context,
    ) {
        let sighting = self.life.as_ref().and_then(|life| seen.sighting_of(life));
        let kernel_says_alive = sighting.is_some_and(|sighting| sighting.death.is_none());
        let superseded = seen.new_life(self).is_some();
        for event in seen.replay.iter().flatten() {
            self.journal.add(event, cx.now, false, look.instance());
        }
        if let Some(ping) = &look.ping {
            self.journal.pinged(ping);
        }

        if let Reply::Failed(why) = &seen.reply {
            let vouched = kernel_says_alive
                || self
                    .life
                    .as_ref()
                    .is_some_and(|life| life.kernel_death().is_some() && life.awaits_report());
            let outage = self.outage.get_or_insert_with(|| Outage {
                since: look.began,
                why: why.clone(),
                vouched,
            });
            outage.vouched = vouched;
        } else {
            self.outage = None;
            self.absent = seen.snapshot().is_none();
            if let Some(found) = seen.snapshot() {
                self.image_id.clone_from(&found.image_id);
                self.endpoints.clone_from(&found.endpoints);
            }
            self.task_missing = seen.snapshot().is_none_or(|found| found.task == Task::Missing);
        }

        let Some(life) = &mut self.life else { return };
        let own = seen.snapshot().filter(|found| !superseded && found.life.is_some());
        if let Some(found) = own {
            life.oom_flag |= found.oom;
            if found.stopping && life.seen_stopping.is_none() {
                life.seen_stopping = Some(cx.now);
            }
        }
        match (own.filter(|found| found.task.is_alive()), &mut life.death) {
            _ if self.outage.is_some() => {}
            (Some(found), None) => {
                (life.paused, life.denied) = (found.task == Task::Paused, None);
                life.orphaned.take_if(|since| look.began.since(*since).is_positive());
                life.outlive_asks(look.began);
                if !cx.traits.restart_ends_tasks && look.known_instance.is_some() {
                    life.instance.clone_from(&look.known_instance);
                }
            }
            (Some(_), Some(death)) => {
                if death.report.is_none() {
                    death.contradicted = Some(contradiction(death, look.began));
                }
            }
            (None, None) if kernel_says_alive => _ = life.denied.get_or_insert(cx.now),
            (None, _) => {
                let death = life.die(serial, cx.now);
                death.contradicted = None;
                death.report.get_or_insert(Report {
                    code: own.and_then(|found| found.code),
                    finished_at: own.and_then(|found| found.finished_at),
                    overwritten: own.is_none(),
                    superseded,
                });
            }
        }
        if self.task_missing && life.verdict.is_some() && !life.is_open() {
            // Whatever task comes next is new, even if it gets the same key.
            life.key = None;
        }
        self.take_evidence(seen, look, cx.now);
    }

    /// Notes how far the daemon could be questioned about a death.
    fn take_evidence(&mut self, seen: &MemberLook, look: &Look, now: Moment) {
        let (Some(life), Some(ping)) = (&self.life, &look.ping) else { return };
        let replay = seen.replay.as_deref().unwrap_or_default();
        let remembers = self.journal.of(life).iter().any(|note| {
            // A later start may be that of the next life, under the next daemon.
            let in_time = |began| note.at.duration_since(began) < TOO_SOON_TO_RESTART;
            (note.live || note.kind == EventKind::Started && life.started_at.is_none_or(in_time))
                && replay.iter().any(|event| (event.kind, event.at) == (note.kind, note.at))
        });
        let same_daemon = match (&life.instance, look.instance()) {
            (Some(then), Some(now)) => then == now,
            _ => remembers,
        };
        // A request is logged after its signal is sent, but before the runtime admits the death.
        let complete = seen.replay.is_some()
            && (!life.awaits_report() || life.contradicted_for() >= Some(MISMATCH_AFTER));
        let open = life.is_open();
        if let Some(death) =
            self.life.as_mut().and_then(|life| life.death.as_mut()).filter(|_| open)
        {
            let follows = death.report.is_some() || !ping.sent.since(death.seen).is_negative();
            if follows && death.daemon.is_none() {
                death.daemon = Some(ping.answer.clone());
                let at_once = now.since(death.seen) < TOO_SOON_TO_RESTART;
                death.served_at_once = at_once && matches!(ping.answer, Answer::Serving(_));
                death.refused_at_once = at_once && ping.answer == Answer::Refused;
            }
            if complete {
                death.checked.get_or_insert(Checked { same_daemon });
            }
        }
    }
}

/// When to say that the runtime last called a dead task alive. It stops moving once it is past
/// every limit, so that a stuck container causes no more writes.
fn contradiction(death: &Death, began: Moment) -> Moment {
    match death.contradicted {
        Some(earlier) if earlier.since(death.seen) > ms(60_000) => earlier,
        _ => began,
    }
}
