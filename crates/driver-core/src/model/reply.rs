//! How the runtime's reply about one container changes its member.

use super::member::Outage;
use super::task::{Checked, Death, Report};
use super::windows::{MISMATCH_AFTER, MISMATCH_COUNTED, TOO_SOON_TO_RESTART};
use super::{Answer, Context, Member, MemberObservation, Observation, Reply, WaitStatus};
use crate::backend::{EventKind, Task};
use crate::clock::Moment;

impl Member {
    /// The part of a member that a stale snapshot could get wrong.
    pub(super) fn outline(&self) -> impl PartialEq + use<> {
        let task = self.task.as_ref().map(|task| {
            (task.serial, task.paused, task.death.as_ref().is_some_and(|d| d.report.is_some()))
        });
        (self.absent, self.task_missing, self.outage.is_some(), task)
    }

    pub(super) fn take_reply(
        &mut self,
        seen: &MemberObservation,
        observation: &Observation,
        serial: &mut u64,
        cx: &Context,
    ) {
        let kernel_state = self.task.as_ref().and_then(|task| seen.kernel_state_of(task));
        let kernel_says_alive =
            kernel_state.is_some_and(|kernel_state| kernel_state.death.is_none());
        let superseded = seen.new_task(self).is_some();
        let lacks_answer = matches!(seen.reply, Reply::Failed(_))
            || seen.replay.is_none() && seen.needs_replay(self, observation.began, cx.traits);
        for event in seen.replay.iter().flatten() {
            self.event_log.add(event, cx.now, false, observation.instance());
        }
        if let Some(ping) = &observation.ping {
            self.event_log.pinged(ping);
        }

        if let Reply::Failed(why) = &seen.reply {
            let vouched = kernel_says_alive
                || self
                    .task
                    .as_ref()
                    .is_some_and(|task| task.kernel_death().is_some() && task.awaits_report());
            let outage = self.outage.get_or_insert_with(|| Outage {
                since: observation.began,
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

        let Some(task) = &mut self.task else { return };
        let own = seen.snapshot().filter(|found| !superseded && found.life.is_some());
        if let Some(found) = own {
            task.oom_flag |= found.oom;
            if found.stopping && task.seen_stopping.is_none() {
                task.seen_stopping = Some(cx.now);
            }
        }
        match (own.filter(|found| found.task.is_alive()), &mut task.death) {
            _ if self.outage.is_some() => {}
            (Some(found), None) => {
                (task.paused, task.denied) = (found.task == Task::Paused, None);
                task.orphaned.take_if(|since| observation.began.since(*since).is_positive());
                task.outlive_intents(observation.began);
                if !cx.traits.restart_ends_tasks && observation.known_instance.is_some() {
                    task.instance.clone_from(&observation.known_instance);
                }
            }
            (Some(_), Some(death)) => {
                if death.report.is_none() {
                    death.contradicted = Some(contradiction(death, observation.began));
                }
            }
            (None, None) if kernel_says_alive => _ = task.denied.get_or_insert(cx.now),
            (None, _) => {
                let death = task.die(serial, cx.now);
                death.contradicted = None;
                death.report.get_or_insert(Report {
                    code: own.and_then(|found| found.code),
                    finished_at: own.and_then(|found| found.finished_at),
                    overwritten: own.is_none(),
                    superseded,
                });
            }
        }
        if let Some(death) = task.death.as_mut().filter(|_| lacks_answer && task.verdict.is_none())
            && observation.began.since(death.seen).is_positive()
        {
            death.unanswered.get_or_insert(observation.began);
        }
        if self.task_missing && task.verdict.is_some() && !task.is_open() {
            // Whatever task comes next is new, even if it gets the same key.
            task.key = None;
        }
        self.take_evidence(seen, observation, cx.now);
    }

    /// Notes how far the daemon could be questioned about a death.
    fn take_evidence(&mut self, seen: &MemberObservation, observation: &Observation, now: Moment) {
        let (Some(task), Some(ping)) = (&self.task, &observation.ping) else { return };
        let replay = seen.replay.as_deref().unwrap_or_default();
        let entries = self.event_log.of(task);
        let remembers = entries.iter().any(|entry| {
            // A later start may be that of the next task, under the next daemon.
            let in_time = |began| entry.at.duration_since(began) < TOO_SOON_TO_RESTART;
            (entry.live || entry.kind == EventKind::Started && task.started_at.is_none_or(in_time))
                && replay.iter().any(|event| (event.kind, event.at) == (entry.kind, entry.at))
        });
        let same_daemon = match (&task.instance, observation.instance()) {
            (Some(then), Some(now)) => then == now,
            _ => remembers,
        };
        // The death's event stands in for an inspect only where that could add nothing: the end of a stop
        // comes later, and a code other than the kernel's overrules it.
        let code = task.kernel_death().and_then(|death| death.wait).map(WaitStatus::code);
        let is_logged = !entries.iter().any(|entry| entry.is_kill())
            && entries.iter().any(|entry| {
                // One that came only during the replay may have overtaken a request.
                let in_time = !entry.live || !ping.sent.since(entry.received).is_negative();
                code.is_some() && entry.kind == EventKind::Died(code) && in_time
            });
        // A request is logged after its signal is sent, but before the runtime admits the death.
        let complete = seen.replay.is_some()
            && (!task.awaits_report()
                || task.contradicted_for() >= Some(MISMATCH_AFTER)
                || self.outage.is_some() && is_logged);
        let open = task.is_open();
        if let Some(death) =
            self.task.as_mut().and_then(|task| task.death.as_mut()).filter(|_| open)
        {
            let follows = death.report.is_some() || !ping.sent.since(death.seen).is_negative();
            if follows && death.daemon.is_none() {
                death.daemon = Some(ping.answer.clone());
                let at_once = now.since(death.seen) < TOO_SOON_TO_RESTART;
                death.served_at_once = at_once && matches!(ping.answer, Answer::Serving(_));
                death.refused_at_once = at_once && ping.answer == Answer::Refused;
            }
            death.replayed |= follows && same_daemon && seen.replay.is_some();
            if complete {
                death.checked.get_or_insert(Checked { same_daemon });
            }
        }
    }
}

/// When to say that the runtime last called a dead task alive.
fn contradiction(death: &Death, began: Moment) -> Moment {
    match death.contradicted {
        Some(earlier) if earlier.since(death.seen) > MISMATCH_COUNTED => earlier,
        _ => began,
    }
}
