//! Where runs begin and end: settling each death, and taking on the tasks that follow.

use jiff::SignedDuration;
use sandbox_driver_api::{Desired, Operation, Role, Signal, Usage};

use super::classify::{Verdict, classify, classify_by_kernel};
use super::intent::Start;
use super::probe::ProbeState;
use super::windows::{MISMATCH_AFTER, TOO_SOON_TO_RESTART};
use super::{Context, Observation, Record, TaskRecord};
use crate::backend::{EventKind, Snapshot};

impl Record {
    /// Names the cause of each death whose evidence is in, and ends the run with the last one.
    /// Returns how long the first of the others will wait for more.
    pub(super) fn settle(&mut self, cx: &Context) -> Option<SignedDuration> {
        let mut waits = Vec::new();
        for index in 0..self.members().len() {
            let member = &self.members()[index];
            let Some(task) = member.task.as_ref().filter(|task| task.is_open()) else { continue };
            let mut verdict = match classify(self, member, cx) {
                Some(Verdict::Reached(exit)) => *exit,
                Some(Verdict::Pending(wait)) if task.is_unsettled() => {
                    waits.push(wait);
                    continue;
                }
                _ => continue,
            };
            match &task.verdict {
                Some(unknown) if unknown.cause == verdict.cause => continue,
                Some(unknown) => verdict.at = unknown.at,
                None => {}
            }
            if let Some(task) = &mut self.current.members[index].task {
                task.verdict = Some(verdict);
            }
        }
        self.end_run();
        waits.into_iter().min()
    }

    /// Names the causes that the kernel's evidence decides, before the runtime has been asked.
    pub(crate) fn settle_by_kernel(&mut self, cx: &Context) {
        for index in 0..self.members().len() {
            let member = &self.members()[index];
            if member.task.as_ref().is_some_and(TaskRecord::is_unsettled)
                && let Some(verdict) = classify_by_kernel(self, member, cx)
                && let Some(task) = &mut self.current.members[index].task
            {
                task.verdict = Some(verdict);
                self.end_run();
            }
        }
    }

    /// Whether a death has its cause, and the runtime is likely to be still handling it.
    pub(crate) fn is_ahead_of_runtime(&self) -> bool {
        let mut tasks = self.members().iter().filter_map(|member| member.task.as_ref());
        self.outage().is_none()
            && tasks.any(|task| {
                task.verdict.is_some()
                    && task.awaits_report()
                    && task.contradicted_for() < Some(MISMATCH_AFTER)
            })
    }

    /// Whether questions about it wait for those about other deaths. Not so where a caller may be
    /// waiting for the cause of an end that it asked for.
    pub(crate) fn takes_turns(&self) -> bool {
        let mut tasks = self.members().iter().filter_map(|member| member.task.as_ref());
        (self.is_unsettled() || self.is_ahead_of_runtime())
            && self.lease.is_none()
            && !tasks.any(TaskRecord::died_after_own_signal)
    }

    fn end_run(&mut self) {
        let tasks = self.current.workloads().filter_map(|member| member.task.as_ref());
        let ends = tasks.filter(|task| task.run == self.run);
        let ends = ends.map(|task| Some((task.death.as_ref()?.serial, task.verdict.as_ref()?)));
        let Some(mut ends) = ends.collect::<Option<Vec<_>>>() else { return };
        ends.sort_by_key(|(serial, _)| *serial);
        let Some((_, last)) = ends.last() else { return };
        let mut exits = ends.iter().map(|(_, exit)| *exit);
        let operation = last.cause.request().map(|request| request.operation);

        let chosen = match &self.exit {
            Some(settled) => exits.find(|exit| exit.container == settled.container),
            None if operation == Some(Operation::Recover) => Some(*last),
            None => exits.find(|exit| exit.is_failure()).or(Some(*last)),
        };
        let Some(mut exit) = chosen.cloned() else { return };
        exit.gap_before = self.gap_before;
        exit.usage = total_usage(ends.iter().map(|(_, exit)| exit.usage));
        if self.exit.is_none()
            && operation == Some(Operation::Kill)
            && self.pending.as_ref().is_none_or(|p| p.abandoned)
        {
            self.desired = Desired::Stopped;
        }
        self.acknowledged |= operation.is_some();
        self.exit = Some(exit);
    }

    /// Gives members the tasks that the observation found, once their old ones are accounted for.
    pub(super) fn take_new_tasks(
        &mut self,
        observation: &Observation,
        continuous: bool,
        cx: &Context,
    ) -> bool {
        let held_back = self.pending.as_ref().is_some_and(|pending| {
            !pending.abandoned
                && (pending.launching || pending.retired == Some(self.current.number))
        });
        if held_back || self.is_unsettled() {
            return false;
        }
        let mut taken = false;
        for (index, seen) in observation.members.iter().enumerate() {
            let member = &self.members()[index];
            if member.role == Role::Anchor && member.outage.is_some() && member.alive().is_none() {
                // It may have started again, and a workload would be put down to its last task.
                break;
            }
            let Some(snapshot) = seen.new_task(member) else { continue };
            if member.alive().is_some() {
                // The kernel still shows the old task. Workloads must not get ahead of the anchor.
                break;
            }
            let begins_run =
                member.role == Role::Workload && (self.run == 0 || self.exit.is_some());
            if begins_run {
                self.begin_run();
            }
            let task = self.new_task(index, snapshot, observation, cx);
            let member = &mut self.current.members[index];
            let missed = member.event_log.turn_to(&task, member.task.as_ref());
            let unannounced = !member.event_log.of(&task).iter().any(|entry| entry.live);
            if begins_run {
                let ours = member.launched.is_some();
                self.gap_before =
                    missed || !ours && (!continuous || unannounced && !snapshot.task.is_alive());
            }
            (member.task, member.launched) = (Some(task), None);
            taken = true;
        }
        taken
    }

    fn begin_run(&mut self) {
        self.run += 1;
        self.last_exit = self.exit.take();
        self.acknowledged = false;
        self.lifetime.begin_run();
        // What was asked of one run is not done to the next.
        self.pending.take_if(|pending| {
            use Operation::{Recover, Restart, Start, Stop};
            let of_one_run = matches!(pending.request.operation, Stop | Restart | Recover | Start);
            of_one_run && pending.abandoned && !pending.launching
        });
    }

    fn new_task(
        &mut self,
        index: usize,
        snapshot: &Snapshot,
        observation: &Observation,
        cx: &Context,
    ) -> TaskRecord {
        let serial = self.next_serial();
        let member = &self.members()[index];
        let pid = snapshot.pid.or(member.launched.and_then(|launched| launched.pid));
        // A task that was missed has no start time.
        let start_of = |index: usize, pid| {
            let tasks = observation.members[index].kernel_states.iter().map(|seen| seen.proof.task);
            let own = tasks.filter(|task| Some(task.pid) == pid).map(|task| task.started);
            own.max().filter(|started| *started > 0 || member.launched.is_none())
        };
        let stamps_trusted = snapshot.started_at > self.clock_doubt;
        let anchor = self.current.anchor().and_then(|anchor| anchor.task.as_ref());
        let anchor = anchor.filter(|anchor| {
            let anchors = anchor.kernel.map(|seen| seen.proof.task.started);
            let anchors = anchors.or_else(|| start_of(0, anchor.pid));
            let by_kernel = anchors.zip(start_of(index, pid)).map(|(anchors, own)| anchors > own);
            let by_stamps = stamps_trusted && anchor.started_at > snapshot.started_at;
            let came_later =
                by_stamps || by_kernel == Some(true) && anchor.born.boot == cx.now.boot;
            // The task may have run under a later anchor, which came and went unseen.
            let ended_before = !snapshot.task.is_alive()
                && anchor
                    .death
                    .as_ref()
                    .is_some_and(|death| observation.began.since(death.seen).is_positive())
                && anchor.verdict.is_some();
            member.role == Role::Workload && !came_later && !ended_before
        });
        let began = snapshot.started_at.unwrap_or(cx.now.wall);
        // The replay is younger than the snapshot, so it may hold the start of the next task.
        let remembered = observation.members[index].replay.iter().flatten().any(|event| {
            event.kind == EventKind::Started
                && Some(event.at) >= snapshot.started_at
                && (event.at < observation.began.wall
                    || event.at.duration_since(began) < TOO_SOON_TO_RESTART)
        });
        let announced = member.event_log.entries().iter().find(|entry| {
            entry.kind == EventKind::Started
                && entry.task_key.is_some()
                && entry.task_key == snapshot.life
        });
        let stamp = snapshot.started_at.or(announced.map(|entry| entry.at));
        let start = match (member.launched.and_then(|launched| launched.at), stamp) {
            (Some(at), _) => Start::Ours(at),
            (None, Some(at)) if Some(at) > self.clock_doubt => Start::Stamped(at),
            (None, _) => {
                let mut proofs =
                    observation.members[index].kernel_states.iter().map(|seen| seen.proof);
                let own = proofs.rfind(|proof| Some(proof.task.pid) == pid);
                own.and_then(|proof| proof.forked(cx.now)).map_or(Start::Unknown, Start::Forked)
            }
        };
        let intents = member.task.as_ref().map(|last| last.intents_in_transit(start, cx.now));
        let under_this_daemon = snapshot.task.is_alive() || remembered;
        TaskRecord {
            serial,
            run: self.run,
            key: snapshot.life.clone(),
            pid,
            born: cx.now,
            started_at: snapshot.started_at,
            anchor: anchor.map(|anchor| anchor.serial),
            instance: observation.instance().filter(|_| under_this_daemon).cloned(),
            stop_signal: snapshot.stop_signal.unwrap_or(Signal::TERM),
            paused: false,
            kernel: None,
            oom_flag: false,
            seen_stopping: None,
            denied: None,
            orphaned: None,
            intents: intents.unwrap_or_default(),
            crossed: false,
            death: None,
            verdict: None,
            has_unfamiliar_cause: false,
            detached: false,
            readiness: ProbeState::default(),
            liveness: ProbeState::default(),
        }
    }
}

/// The sum over a run's workloads. It is partial if one of them has no figures.
fn total_usage(each: impl Iterator<Item = Option<Usage>> + Clone) -> Option<Usage> {
    let known = each.clone().flatten().reduce(|all, one| all + one)?;
    Some(known.partial(known.partial || each.into_iter().any(|usage| usage.is_none())))
}
