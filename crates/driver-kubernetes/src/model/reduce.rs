//! Taking what a Pod shows into its sandbox's record.

use std::time::Duration;

use jiff::Timestamp;
use sandbox_driver_api::{Cause, Evidence, Exit, LastKnown, Operation, Source};

use super::attempt::{Attempt, Failure, Stage};
use super::pod::{ContainerFacts, PodFacts, Seen, State};
use super::record::Record;
use super::{after, classify, obstacles, time_until};

/// Each write of a record carries its history to every driver.
const HISTORY: usize = 100;
/// A kubelet that finds a Pod gone gives it its grace period, or 2 s, and takes a moment itself.
const REMOVAL: Duration = Duration::from_secs(5);

impl Record {
    /// Brings the record up to what was seen, and to the time. An old sight changes nothing.
    pub(crate) fn reduce(&mut self, seen: Option<&Seen>, now: Timestamp) {
        if let Some(pending) = self.pending.as_mut().filter(|pending| !pending.is_held(now)) {
            pending.held_until = None;
        }
        let phase = self.status().phase;
        let Some(mut attempt) = self.attempt.take() else { return };
        let before = attempt.clone();
        let is_own = |uid: &String| before.uid.as_ref() == Some(uid) && !before.is_absent;
        match seen {
            Some(Seen::Present(pod))
                if is_own(&pod.uid)
                    && pod.version >= before.version
                    && before.nonsense(pod).is_none() =>
            {
                self.take_in(&mut attempt, pod, now);
                let is_silent = pod.is_node_silent && attempt.has(Stage::Running);
                attempt.silence =
                    is_silent.then(|| before.silence.unwrap_or(LastKnown::new(phase, now)));
                if attempt != before {
                    attempt.version = pod.version;
                }
            }
            Some(Seen::Absent { uid }) if is_own(uid) => attempt.vanish(now),
            _ => {}
        }
        self.end_run(&attempt);
        // A stop that nobody holds has nothing left to do, and a kill is never ended by its caller.
        self.pending.take_if(|pending| match pending.request.operation {
            Operation::Stop => attempt.is_over() && pending.held_until.is_none(),
            operation => attempt.is_over() && operation == Operation::Kill,
        });
        self.attempt = Some(attempt);
    }

    /// How soon `reduce` may change the record with no change to its Pod.
    pub(crate) fn next_look(&self, now: Timestamp) -> Option<Duration> {
        let lease = self.pending.as_ref().and_then(|pending| pending.held_until);
        let start = self.attempt.as_ref().and_then(|attempt| attempt.next_look(now));
        lease.map(|until| time_until(until, now)).into_iter().chain(start).min()
    }

    fn take_in(&mut self, attempt: &mut Attempt, pod: &PodFacts, now: Timestamp) {
        attempt.is_released |= !pod.is_gated;
        attempt.is_deleted |= pod.deletion.is_some();
        attempt.node.clone_from(&pod.node);
        if attempt.has_lost_anchor() && !pod.lacks_sandbox {
            attempt.ending = None;
        }
        if attempt.ending.is_none() && attempt.is_active() {
            attempt.ending = classify::ending(attempt, pod);
        }
        if let Some((ending, deletion)) = attempt.ending.as_mut().zip(pod.deletion) {
            ending.is_heard |= deletion.is_acknowledged == Some(true);
        }
        for place in 0..attempt.tasks.len() {
            let Some(found) = pod.container(&attempt.generation.workloads[place].container) else {
                continue;
            };
            if attempt.is_lookup {
                attempt.look_up(place, found);
                continue;
            }
            if attempt.tasks[place].stage == Stage::Waiting && has_started(found) {
                self.start_task(attempt, place, found, now);
            }
            attempt.end_task(place, found, now);
        }
        if !attempt.is_over() && pod.is_still() {
            attempt.close(Some(pod), now);
            attempt.clear_at = Some(now);
        } else if !attempt.has(Stage::Failed) {
            let is_waiting = attempt.has(Stage::Waiting) && !attempt.is_stopping();
            attempt.failure =
                is_waiting.then(|| obstacles::of_waiting(attempt, pod, now)).flatten();
        }
        let has_addresses = attempt.generation.has_address && attempt.has(Stage::Running);
        attempt.addresses = if has_addresses { pod.addresses.clone() } else { Vec::new() };
    }

    fn start_task(
        &mut self,
        attempt: &mut Attempt,
        place: usize,
        found: &ContainerFacts,
        now: Timestamp,
    ) {
        let (State::Running(stamp) | State::Terminated { started_at: stamp, .. }) = found.state
        else {
            return;
        };
        let started_at = classify::refine(stamp.unwrap_or(now), Some(attempt.created_at));
        let task = &mut attempt.tasks[place];
        (task.stage, task.started_at) = (Stage::Running, Some(started_at));
        (task.id, task.image_id) = (found.id.clone(), found.image_id.clone());
        if attempt.run.is_none() {
            (self.run, self.started_at) = (self.run + 1, Some(started_at));
            attempt.run = Some(self.run);
            if attempt.intent.is_none() {
                self.is_stopped = false;
                self.lifetime.begin_run();
            }
        }
    }

    /// Records the run's end once no task is left, or a cause that has come late.
    fn end_run(&mut self, attempt: &Attempt) {
        let Some(exit) = attempt.exit() else { return };
        match self.exits.last_mut().filter(|last| last.run == exit.run) {
            Some(last) if last.cause == Cause::Unknown && last.container == exit.container => {
                *last = exit
            }
            Some(_) => {}
            None => {
                if exit.cause.request().is_some_and(|request| request.operation == Operation::Kill)
                    && self.pending.is_none()
                {
                    self.want_stopped();
                }
                self.exits.push(exit);
                self.exits.drain(..self.exits.len().saturating_sub(HISTORY));
            }
        }
    }
}

fn has_started(found: &ContainerFacts) -> bool {
    match &found.state {
        State::Waiting(_) => false,
        State::Running(_) => true,
        State::Terminated { words, started_at, .. } => {
            started_at.is_some() && !matches!(&*words.reason, "StartError" | "ContainerCannotRun")
        }
    }
}

impl Attempt {
    /// Why this sight of its Pod cannot be believed.
    pub(crate) fn nonsense(&self, pod: &PodFacts) -> Option<String> {
        let mut tasks = self.tasks.iter().zip(&self.generation.workloads);
        let lacks_task = tasks.any(|(task, workload)| {
            task.stage == Stage::Running && pod.container(&workload.container).is_none()
        });
        let is_strange = lacks_task && !pod.is_terminal && pod.version >= self.version;
        pod.nonsense
            .clone()
            .or(is_strange.then(|| "it says nothing of a container that ran".to_owned()))
    }

    /// Whether the Pod shows every task ended, and the record does not yet.
    pub(crate) fn has_died_in(&self, pod: &PodFacts) -> bool {
        let has_ended = |name| {
            matches!(
                pod.container(name),
                Some(ContainerFacts { state: State::Terminated { .. }, .. })
            )
        };
        self.uid.as_ref() == Some(&pod.uid)
            && self.has(Stage::Running)
            && self.generation.workloads.iter().all(|workload| has_ended(&workload.container))
    }

    fn end_task(&mut self, place: usize, found: &ContainerFacts, now: Timestamp) {
        let State::Terminated { code, words, .. } = &found.state else { return };
        match self.tasks[place].stage {
            Stage::Running => {
                self.tasks[place].exit = Some(classify::reported(self, place, (*code, words), now));
                self.tasks[place].stage = Stage::Ended;
            }
            // The kubelet also gives an end to each container that it never made.
            Stage::Waiting if words.reason != "ContainerStatusUnknown" => {
                self.fail(place, words.to_string())
            }
            _ => {}
        }
        let task = &mut self.tasks[place];
        task.had_oom |= words.reason == "OOMKilled";
        // A runtime that was down for the OOM kill first says `Error`.
        if let Some(exit) = task.exit.as_mut().filter(|exit| exit.cause == Cause::Unknown)
            && classify::is_oom_kill(exit.code, words)
            && self.ending.is_none()
        {
            exit.cause = Cause::OomKilled;
            exit.evidence =
                vec![Evidence::new(Source::Runtime, "the kubelet has since reported OOMKilled")];
        }
    }

    fn fail(&mut self, place: usize, message: String) {
        if !self.has(Stage::Failed) {
            let container = Some(self.generation.workloads[place].name.clone());
            self.failure = Some(Failure { container, ..Failure::new(message) });
        }
        self.tasks[place].stage = Stage::Failed;
    }

    /// Takes a user's ids from the last words of the container that looked them up.
    fn look_up(&mut self, place: usize, found: &ContainerFacts) {
        let (State::Terminated { words, .. }, Stage::Waiting) =
            (&found.state, self.tasks[place].stage)
        else {
            return;
        };
        let workload = &mut self.generation.workloads[place];
        let ids = words
            .message
            .split_once(':')
            .and_then(|(uid, gid)| uid.parse().ok().zip(gid.parse().ok()));
        match (ids, workload.unknown_user.clone()) {
            (Some(ids), _) => {
                (workload.ids, workload.unknown_user) = (Some(ids), None);
                self.tasks[place].stage = Stage::Ended;
            }
            (None, user) => {
                let user = user.unwrap_or_default();
                self.fail(
                    place,
                    format!("the `user` {user:?} was not found in its image: {words}"),
                );
            }
        }
    }

    /// Ends each task that is still open, since no more will be heard of it.
    fn close(&mut self, pod: Option<&PodFacts>, now: Timestamp) {
        let has_answers = self.is_lookup && !self.generation.needs_lookup();
        if self.has(Stage::Waiting) && !self.has(Stage::Failed) {
            let is_failure = self.intent.is_none() && !has_answers;
            self.failure = is_failure.then(|| obstacles::of_ended(self, pod));
        }
        for place in 0..self.tasks.len() {
            match self.tasks[place].stage {
                Stage::Running => {
                    self.tasks[place].exit = Some(classify::unreported(self, place, pod, now));
                    self.tasks[place].stage = Stage::Ended;
                }
                Stage::Waiting => self.tasks[place].stage = Stage::Failed,
                Stage::Ended | Stage::Failed => {}
            }
        }
    }

    fn vanish(&mut self, now: Timestamp) {
        if !self.is_over() {
            self.has_vanished = self.is_active();
            self.close(None, now);
            // Somebody took its finalizer away, and its processes outlive it for a while.
            let may_run = self.is_released || self.node.is_some();
            let wait = if may_run { self.generation.grace() + REMOVAL } else { Duration::ZERO };
            self.clear_at = Some(after(now, wait));
        }
        (self.is_absent, self.is_deleted, self.silence) = (true, true, None);
        self.addresses.clear();
    }

    /// The run's end: a `recover`'s request, or else the first failure, or else the last exit.
    fn exit(&self) -> Option<Exit> {
        let exits = || self.tasks.iter().filter_map(|task| task.exit.as_ref());
        let is_recover = |exit: &&Exit| {
            exit.cause.request().is_some_and(|own| own.operation == Operation::Recover)
        };
        let first_failure = || exits().filter(|exit| exit.is_failure()).min_by_key(|exit| exit.at);
        let last = || exits().max_by_key(|exit| (exit.at, exit.forced));
        let exit = exits().find(is_recover).or_else(first_failure).or_else(last);
        exit.filter(|_| !self.is_active()).cloned()
    }
}
