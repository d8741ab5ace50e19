//! One death, and the questions that the rules ask about it.

use jiff::{SignedDuration, Timestamp};
use sandbox_driver_api::{Cause, ContainerSpec, Evidence, Exit, Signal, Source};

use super::finding::Finding;
use crate::backend::EventKind;
use crate::clock::Moment;
use crate::model::event_log::LoggedEvent;
use crate::model::task::Death;
use crate::model::windows::{
    EVIDENCE_TIMEOUT, NOTABLE_LAG, OUTAGE_TIMEOUT, SLACK, STOP_WINDOW, TOGETHER, TRAILING,
};
use crate::model::{Answer, Context, Member, Order, Origin, Record, Sent, TaskRecord, WaitStatus};

pub(super) struct Case<'a> {
    pub record: &'a Record,
    pub member: &'a Member,
    pub task: &'a TaskRecord,
    pub death: &'a Death,
    /// The runtime's events for this task, oldest first.
    pub entries: Vec<&'a LoggedEvent>,
    pub cx: &'a Context,
}

impl<'a> Case<'a> {
    /// `None` unless the member's task has ended.
    pub(super) fn new(record: &'a Record, member: &'a Member, cx: &'a Context) -> Option<Self> {
        let task = member.task.as_ref()?;
        let death = task.death.as_ref()?;
        let entries =
            member.event_log.of_except(task, |entry| record.went_back() && record.doubts(entry));
        Some(Self { record, member, task, death, entries, cx })
    }

    /// How much longer to wait for evidence that takes up to `limit` after the death. `None` once
    /// the observation began late enough to have it.
    pub(super) fn time_left(&self, limit: SignedDuration) -> Option<SignedDuration> {
        self.time_left_from(self.death.seen, limit)
    }

    fn time_left_from(&self, start: Moment, limit: SignedDuration) -> Option<SignedDuration> {
        let (answered, Context { now, began, .. }) = (self.member.outage.is_none(), self.cx);
        let lag = if answered { now.since(*began) } else { SignedDuration::ZERO };
        let limit = (limit + lag).min(OUTAGE_TIMEOUT);
        (began.since(start) < limit).then(|| limit - now.since(start))
    }

    /// Waits until `limit` after the death, and then answers `otherwise`.
    pub(super) fn wait(&self, limit: SignedDuration, otherwise: Finding) -> Finding {
        self.time_left(limit).map_or(otherwise, Finding::Wait)
    }

    /// How much longer to wait for a better code or signal. A verdict cannot be given one later.
    pub(super) fn wait_for_exit_status(&self) -> Option<SignedDuration> {
        let expected = self.task.kernel_death().is_some_and(|death| death.wait_expected);
        match self.death.report {
            _ if self.wait_status().is_some() => None,
            // gVisor's status has come, and says no more than the runtime's code will.
            Some(_)
                if self.member.is_gvisor
                    && self.task.kernel_death().is_some_and(|d| d.wait.is_some()) =>
            {
                None
            }
            Some(report) if !expected => self
                .time_left(TRAILING)
                .filter(|_| report.overwritten && self.died_event().is_none()),
            _ => self.time_left(EVIDENCE_TIMEOUT),
        }
    }

    /// Waits for the runtime's evidence, and then answers `otherwise`. The time depends on whether it
    /// answers at all, and runs from the first unanswered question, so that no single one decides.
    pub(super) fn wait_for_runtime(&self, otherwise: Finding) -> Finding {
        let limit = if self.member.outage.is_some() { OUTAGE_TIMEOUT } else { EVIDENCE_TIMEOUT };
        let start = self.death.unanswered.unwrap_or(self.death.seen);
        self.time_left_from(start, limit).map_or(otherwise, Finding::Wait)
    }

    fn spec(&self) -> Option<&ContainerSpec> {
        self.record.current.container_spec(self.member)
    }

    pub(super) fn has_init(&self) -> bool {
        self.spec().is_some_and(|spec| spec.init)
    }

    pub(super) fn has_memory_limit(&self) -> bool {
        self.spec().is_some_and(|spec| spec.memory.is_some())
    }

    pub(super) fn is_prompt(&self) -> bool {
        self.task.kernel_death().is_some_and(|death| death.prompt)
    }

    pub(super) fn wait_status(&self) -> Option<WaitStatus> {
        let kernel = self.task.kernel_death()?;
        let lost = self.task.monitor_death().is_some_and(|monitor| monitor.killed == Some(true));
        let reported = self.reported_code().filter(|_| !lost && !self.ran_unmonitored());
        // A first thread that leaves early gives 0, whatever ends its process later.
        let overruled = |wait: &_| *wait == WaitStatus::Exited(0) && reported > Some(0);
        let sigkilled = kernel.fatal.is_some_and(|sent| sent.signal == Signal::KILL)
            && reported == Some(Signal::KILL.exit_code());
        // gVisor's process exits with such a code for a signal inside, and for the workload's own exit.
        let is_ambiguous =
            |wait: &_| self.member.is_gvisor && matches!(wait, WaitStatus::Exited(129..));
        let wait = kernel.wait.filter(|wait| !overruled(wait) && !is_ambiguous(wait));
        wait.or(sigkilled.then_some(WaitStatus::Signaled(Signal::KILL)))
    }

    /// The sending of the signal that ended it, if that was traced.
    pub(super) fn fatal(&self) -> Option<Sent> {
        let signal = self.wait_status()?.signal()?;
        self.task.kernel_death()?.fatal.filter(|sent| sent.signal == signal)
    }

    /// The same, unless the task sent it to itself, as a handler that raises its signal again does.
    pub(super) fn fatal_from_outside(&self) -> Option<Sent> {
        self.fatal().filter(|sent| sent.origin == Origin::Kernel || Some(sent.pid) != self.task.pid)
    }

    /// Whether the trace shows that a process with no part in the runtime sent the signal that ended
    /// it, and that no request had reached it. Only a name tells the runtime's own last resort from
    /// that, so a name like one of its programs leaves it to the runtime's record.
    pub(super) fn killed_by_a_stranger(&self) -> bool {
        self.cx.traits.signals_through_monitor
            && !self.ran_unmonitored()
            && self.relayed().is_none()
            && (!self.cx.traits.records_kills || self.heard_of_every_stop())
            && self.fatal_from_outside().is_some_and(|sent| sent.is_strangers())
    }

    /// Whether a replay or the event stream covers the time in which a stop could have begun. The trace
    /// lacks a signal that the task ignores, and any from before the witness attached.
    fn heard_of_every_stop(&self) -> bool {
        let forked = self.task.kernel.and_then(|kernel| kernel.proof.forked(self.death.seen));
        self.death.replayed
            || self.cx.streaming_since.is_some_and(|since| {
                self.death.seen.since(since) > STOP_WINDOW
                    || forked.is_some_and(|forked| !forked.since(since).is_negative())
            })
    }

    /// Whether the trace shows that the kernel itself raised the signal that ended it.
    pub(super) fn killed_by_the_kernel(&self) -> bool {
        self.fatal().is_some_and(|sent| sent.origin == Origin::Kernel)
    }

    /// The last signal other than SIGKILL that reached it through its monitor, if that was traced.
    pub(super) fn relayed(&self) -> Option<Sent> {
        self.task.kernel_death()?.relayed
    }

    /// Whether the task was found dead in a later boot than the one that it was shown alive in.
    pub(super) fn rebooted(&self) -> bool {
        self.task.kernel.is_some_and(|kernel| kernel.proof.boot != self.death.seen.boot)
    }

    /// The runtime's event for this death. With the clock in doubt it might be another task's.
    pub(super) fn died_event(&self) -> Option<&'a LoggedEvent> {
        let died = self.entries.iter().find(|entry| matches!(entry.kind, EventKind::Died(_)));
        died.copied().filter(|entry| entry.task_key.is_some() || !self.doubts_clock())
    }

    /// The exit code, unless it is unknown or may be made up.
    pub(super) fn code(&self) -> Option<i32> {
        self.wait_status().map(WaitStatus::code).or_else(|| self.reported_code())
    }

    pub(super) fn reported_code(&self) -> Option<i32> {
        let report = self.death.report?;
        match self.died_event().map(|entry| entry.kind) {
            // A runtime that has lost a task announces a SIGKILL that it never saw.
            Some(EventKind::Died(code)) if report.overwritten => {
                code.filter(|code| *code <= 128 || self.member.absent || !self.member.task_missing)
            }
            Some(EventKind::Died(None)) => None,
            _ => report.code,
        }
    }

    /// Whether the way it ended is compatible with having been sent `signal`.
    pub(super) fn could_be_ended_by(&self, signal: Option<Signal>) -> bool {
        match (signal, self.wait_status(), self.code()) {
            (None, ..) | (_, _, None) => true,
            (Some(signal), Some(WaitStatus::Signaled(fatal)), _) => signal == fatal,
            (Some(Signal::KILL), Some(WaitStatus::Exited(_)), _) => false,
            (Some(Signal::KILL), None, Some(code)) => code == Signal::KILL.exit_code(),
            // A handler may exit with any code, but one that looks like SIGKILL may be SIGKILL.
            (Some(_), ..) => !self.seems_sigkilled(),
        }
    }

    /// Whether it ended just as this signal usually makes a task end.
    pub(super) fn looks_like_the_effect_of(&self, signal: Signal) -> bool {
        let usual =
            |code| code == signal.exit_code() || code == 0 && signal == self.task.stop_signal;
        self.could_be_ended_by(Some(signal)) && self.code().is_none_or(usual)
    }

    /// Whether SIGKILL ended the workload, as far as anything shows.
    pub(super) fn seems_sigkilled(&self) -> bool {
        let own_exit =
            matches!(self.wait_status(), Some(WaitStatus::Exited(_))) && !self.has_init();
        !own_exit && self.code() == Some(Signal::KILL.exit_code())
    }

    /// The time of death, if the kernel shows it.
    pub(super) fn died_at(&self) -> Option<Moment> {
        self.task.kernel_death()?.time()
    }

    /// How long after one of the driver's own moments it died, if that is known.
    pub(super) fn died_after(&self, moment: Moment) -> Option<SignedDuration> {
        let comparable =
            self.record.clock_doubt < Some(moment.wall) || self.record.is_clear(moment);
        let stamp = self.local_end().filter(|_| comparable);
        let kernel = self.died_at().map(|died| died.since(moment));
        [kernel, stamp.map(|end| end.duration_since(moment.wall))].into_iter().flatten().min()
    }

    /// The time of death on the runtime's clock: the earliest that anyone knew of it.
    pub(super) fn end(&self) -> Option<Timestamp> {
        let kernel = self.died_at().filter(|_| self.cx.same_clock);
        let report = self.death.report.and_then(|report| report.finished_at);
        // A runtime stamps an end that it did not see with the time when it noticed.
        let report = report.filter(|_| self.reported_code().is_some());
        let event = self.died_event().map(|entry| entry.at);
        [kernel.map(|died| died.wall), report, event].into_iter().flatten().min()
    }

    /// The time of death, if it can be compared with the driver's own moments.
    pub(super) fn local_end(&self) -> Option<Timestamp> {
        self.end().filter(|_| self.cx.same_clock && !self.doubts_clock())
    }

    /// Whether the wall clock was set so near the death that stamps cannot be compared.
    pub(super) fn doubts_clock(&self) -> bool {
        let finished = self.death.report.and_then(|report| report.finished_at);
        let kernel = self.died_at().map(|died| died.wall);
        let earliest = finished.or(kernel).or(self.task.started_at).unwrap_or(self.task.born.wall);
        let received = |entry: &&LoggedEvent| {
            matches!(entry.kind, EventKind::Died(_)) && entry.live && !self.record.doubts(entry)
        };
        let clear = match self.died_at() {
            Some(died) => self.record.is_clear(died),
            None => self.entries.iter().any(received),
        };
        !clear && self.record.clock_doubt.is_some_and(|until| earliest <= until)
    }

    pub(super) fn oom_event_coincides(&self) -> bool {
        let Some(end) = self.end().filter(|_| !self.doubts_clock()) else { return false };
        let mut ooms = self.entries.iter().filter(|entry| entry.kind == EventKind::Oom);
        ooms.any(|entry| entry.at.duration_since(end).abs() <= TOGETHER)
    }

    /// Whether a daemon is shown to have been serving when the task died.
    pub(super) fn daemon_was_serving(&self) -> bool {
        let own = &self.task.instance;
        self.is_prompt() && self.death.served_at_once
            || matches!(&self.death.daemon, Some(Answer::Serving(first)) if first == own)
            || own.is_some() && self.same_daemon()
    }

    /// Whether the record of requests was read from the daemon that the task ran under.
    pub(super) fn same_daemon(&self) -> bool {
        self.death.checked.is_some_and(|checked| checked.same_daemon)
    }

    /// Whether the kernel showed it alive with no monitor.
    pub(super) fn ran_unmonitored(&self) -> bool {
        self.task.kernel.is_some_and(|kernel| {
            kernel.proof.monitor.is_none()
                || kernel.monitor_death.is_some_and(|monitor| monitor.order == Order::Before)
        })
    }

    /// Whether it ended in a way that a request to stop it does not bring about.
    fn is_unlike_a_stop(&self) -> bool {
        let asked_for = [0, self.task.stop_signal.exit_code(), Signal::KILL.exit_code()];
        self.code().is_some_and(|code| !asked_for.contains(&code))
    }

    /// Whether no daemon handled the exit. A slow one lets the monitor linger too, but it listens.
    fn went_unhandled(&self) -> bool {
        let lingered = self.task.kernel_death().is_some_and(|death| death.monitor_lingered);
        lingered && self.is_prompt() && self.death.refused_at_once
    }

    /// Whether the daemon's event stream had ended before the task did, with no word of a stop.
    fn outlived_the_stream(&self) -> bool {
        self.task.orphaned.and_then(|at| self.died_after(at)) > Some(SLACK)
    }

    /// Whether the trace covers all the time since that stream ended, and has no request.
    fn left_alone_since(&self) -> bool {
        let traced = self.task.kernel_death().and_then(|death| death.traced_since);
        let covered = |(traced, orphaned): (Moment, Moment)| !orphaned.since(traced).is_negative();
        let mut sent = self.fatal().into_iter().chain(self.relayed());
        traced.zip(self.task.orphaned).is_some_and(covered)
            && sent.all(|sent| sent.origin != Origin::Monitor)
    }

    /// Whether it ended after its daemon did, and not at the request of a later one.
    pub(super) fn outlived_its_daemon(&self) -> bool {
        // A later daemon may have stopped it and then been lost too, with its record of that.
        self.outlived_the_stream() && (self.is_unlike_a_stop() || self.went_unhandled())
    }

    /// Whether no daemon can have asked for its end, though none answers.
    pub(super) fn no_daemon_asked(&self) -> bool {
        let outage = self.member.outage.as_ref();
        let long_gone = outage.and_then(|outage| self.died_after(outage.since)) > Some(STOP_WINDOW);
        let from_elsewhere = self.fatal().is_some_and(|sent| sent.origin != Origin::Monitor);
        let unasked = self.is_unlike_a_stop() || from_elsewhere;
        // A daemon's last requests are lost with it, unless its stream was read to the end.
        let was_down =
            self.went_unhandled() && (self.outlived_the_stream() || long_gone || unasked);
        // Under socket activation a connection hangs, whether or not a daemon is starting. Then
        // only the trace shows that none has stopped the task.
        let silent = self.death.daemon == Some(Answer::Silent);
        self.cx.traits.reaps_monitors
            && (was_down
                || silent && self.outlived_the_stream() && unasked && self.left_alone_since())
    }

    /// The exit for this death, with the reason for its cause after what was seen.
    pub(super) fn verdict(&self, cause: Cause, forced: bool, reason: Evidence) -> Exit {
        let at = self.end().unwrap_or(self.death.seen.wall);
        let mut exit = Exit::new(self.task.run, &self.member.name, cause, at);
        exit.code = self.code();
        exit.forced = forced;
        exit.usage = self.task.kernel_death().and_then(|death| death.usage);
        exit.started_at = Some(self.task.started_at.unwrap_or(self.task.born.wall));
        exit.signal = self.wait_status().and_then(WaitStatus::signal);
        exit.sender = self.fatal().and_then(|sent| sent.sender());
        let kernel = self.task.kernel_death().map(|death| match self.wait_status() {
            Some(WaitStatus::Exited(code)) => format!("exited with code {code}"),
            Some(WaitStatus::Signaled(signal)) => format!("killed by {signal}"),
            None if death.prompt => "the process ended".to_owned(),
            None => "the process was found gone".to_owned(),
        });
        let runtime = match (self.death.report, self.reported_code()) {
            (Some(_), Some(code)) => Some(format!("reported exit code {code}")),
            (Some(_), None) if self.member.absent => Some("the container is gone".to_owned()),
            (Some(_), None) => {
                Some("reported the end, with no code that can be trusted".to_owned())
            }
            (None, _) => self
                .task
                .contradicted_for()
                .filter(|lag| *lag > NOTABLE_LAG)
                .map(|_| "still says that it is running".to_owned()),
        };
        let killer = exit.sender.as_ref().map(|sender| format!("killed by {sender}"));
        let kernel = kernel.into_iter().chain(killer);
        exit.evidence.extend(kernel.map(|fact| Evidence::new(Source::Kernel, fact)));
        exit.evidence.extend(runtime.map(|fact| Evidence::new(Source::Runtime, fact)));
        exit.evidence.push(reason);
        exit
    }
}
