//! Which answers are right for one death, by the definitions in docs/provenance.md.

use sandbox_driver_api::WitnessSource::{KernelLog, ProcessEvents, SignalTrace};
use sandbox_driver_api::{Cause, Exit, Signal};
use sandbox_driver_core::memory::{Flavor, Incident, TrueRequest, TrueTask};
use tokio::time::Instant;

use crate::play::GRACE;
use crate::timeline::{State, Timeline, ms};

/// One task's end, and the circumstances in which it was judged.
pub(crate) struct Death<'a> {
    pub task: &'a TrueTask,
    pub end: &'a Incident,
    /// When the verdict was first shown.
    pub judged: Instant,
    /// The drivers' calls to signal its container that could have reached it.
    pub requests: Vec<&'a TrueRequest>,
    /// Every task of its container.
    pub tasks: Vec<&'a TrueTask>,
    pub timeline: &'a Timeline,
}

impl Death<'_> {
    /// Whether a watcher held the task as it ended, and was running to give the verdict.
    pub(crate) fn is_witnessed(&self) -> bool {
        let awake = |driver| {
            !self.timeline.held(State::Frozen(driver), self.judged - ms(1), self.judged - ms(1))
        };
        let alone = |driver| {
            let other = |state| matches!(state, State::Open(other) if other != driver);
            !self.timeline.any(other, self.end.at, self.judged)
        };
        let mut witnesses = self.timeline.witnesses(self.task, self.judged).into_iter();
        witnesses.any(|driver| awake(driver) || alone(driver))
    }

    pub(crate) fn is_traced(&self) -> bool {
        self.is_witnessed() && self.timeline.has(SignalTrace)
    }

    pub(crate) fn was_sigkilled(&self) -> bool {
        self.end.signal == Some(Signal::KILL)
    }

    /// What was done to it for this cause, from `before` ms before its end to `after` ms after.
    pub(crate) fn met(&self, cause: &Cause, before: u64, after: u64) -> Option<&Incident> {
        self.task.incidents.iter().rfind(|incident| {
            incident.cause.as_ref() == Some(cause)
                && incident.at + ms(before) >= self.end.at
                && incident.at <= self.end.at + ms(after)
        })
    }

    /// A handler may exit with any code. Without a wait status, so may look any death.
    pub(crate) fn could_come_of(&self, signal: Signal) -> bool {
        match self.end.signal {
            _ if !self.is_witnessed() => signal != Signal::KILL || self.task.code == Some(137),
            Some(fatal) => fatal == signal,
            None => signal != Signal::KILL,
        }
    }

    /// Whether a request of a driver's was on its way, or its time to act had not run out.
    fn was_requested(&self) -> bool {
        let (end, timeline) = (self.end.at, self.timeline);
        let meant =
            |request: &&&TrueRequest| request.answered.is_none_or(|at| at > self.task.started);
        self.requests.iter().filter(meant).any(|request| {
            let stops = request.signal == Signal::TERM;
            let window = ms(2025) + if stops { GRACE } else { ms(0) };
            let waiting = request.answered.is_none()
                && timeline.any(|state| matches!(state, State::Open(_)), end, end);
            let recent = end <= request.answered.unwrap_or(request.began) + window;
            let stopping = timeline.any(|state| matches!(state, State::Stopping(_)), end, end);
            let killed = request.signal == Signal::KILL && request.began >= self.task.started;
            // A stop explains an end of any kind, whether it begins with SIGTERM or with SIGKILL.
            stops && (recent || stopping)
                || killed && recent && stopping
                || (recent || waiting || killed) && self.could_come_of(request.signal)
        })
    }

    /// Whether another client's stop was under way, or its signal had just arrived.
    fn was_asked_for_by(&self, cause: &Cause) -> bool {
        let unnamed = self.timeline.flavor == Flavor::Podman;
        self.task.incidents.iter().any(|incident| {
            let fits = |signal| self.could_come_of(signal) || unnamed && !self.is_traced();
            let window = match incident.signal {
                // Such a runtime records the start of a restart, and not that it was given up.
                Some(Signal::TERM) if unnamed => {
                    return incident.at + ms(12_025) >= self.end.at
                        && incident.cause.as_ref() == Some(cause);
                }
                _ => ms(2025),
            };
            incident.cause.as_ref() == Some(cause)
                && incident.at + window >= self.end.at
                && incident.at <= self.end.at + ms(25)
                && incident.signal.is_none_or(fits)
        })
    }

    /// Whether a client's request left nothing that shows it.
    fn request_left_no_trace(&self) -> bool {
        let relayed = self.timeline.flavor == Flavor::Containerd && self.is_traced();
        let shown = |incident: &Incident| {
            incident.cause == self.end.cause
                && incident.signal.is_some_and(|signal| self.could_come_of(signal))
                && incident.at + ms(2000) >= self.end.at
                && incident.at >= self.task.started + ms(3000)
                && !self.timeline.witnesses_before(self.task, incident.at, self.judged).is_empty()
        };
        self.end.cause == Some(Cause::ExternalRequest)
            && !self.timeline.flavor.traits().records_stops
            && !(relayed && self.task.incidents.iter().any(shown))
    }

    pub(crate) fn has_cause(&self, cause: &Cause) -> bool {
        let (timeline, end) = (self.timeline, self.end.at);
        let looks_sigkilled = self.could_come_of(Signal::KILL);
        match cause {
            _ if self.end.cause.as_ref() == Some(cause) => true,
            Cause::Requested(_) => self.end.cause.is_none() || self.was_requested(),
            Cause::ExternalRequest => self.was_asked_for_by(cause),
            Cause::RuntimeRestart => {
                let stop = self.met(&Cause::ExternalRequest, 60_000, 25).map(|stop| stop.at);
                let daemon_followed = |at| timeline.began(State::DaemonAway, at, at + ms(110));
                let passes_for_a_shutdown = self.task.incidents.iter().any(|incident| {
                    incident.cause == Some(Cause::ExternalRequest) && daemon_followed(incident.at)
                }) && stop.is_some();
                timeline.flavor.traits().restart_ends_tasks
                    && (self.was_asked_for_by(cause) || passes_for_a_shutdown)
            }
            _ if matches!(cause, Cause::OomKilled | Cause::AnchorDied) && self.is_traced() => false,
            Cause::OomKilled if self.is_witnessed() && timeline.has(KernelLog) => false,
            Cause::OomKilled => looks_sigkilled && self.met(cause, 525, 0).is_some(),
            Cause::AnchorDied => {
                let stamped = self.is_witnessed() && timeline.has(ProcessEvents);
                looks_sigkilled && self.met(cause, 0, if stamped { 100 } else { 525 }).is_some()
            }
            // An end that left no record cannot be told from the reboot after it.
            Cause::HostRestart => {
                !self.is_witnessed() && timeline.began(State::Rebooted, end, self.judged)
            }
            Cause::MonitorDied => {
                timeline.flavor.traits().kills_orphans
                    && self.was_sigkilled()
                    && self.met(cause, 10_000, 0).is_some()
            }
            Cause::Signaled => self.end.signal.is_some() && self.request_left_no_trace(),
            Cause::Exited => self.end.signal.is_none() && self.request_left_no_trace(),
            _ => false,
        }
    }

    /// What is wrong with the exit's code, signal or sender. Each may be missing only if no
    /// witness could have had it.
    pub(crate) fn fault_in_details(&self, exit: &Exit) -> Option<&'static str> {
        fn fits<T: PartialEq>(said: &Option<T>, truth: &Option<T>, owed: bool) -> bool {
            said == truth || said.is_none() && !owed
        }
        let owed = self.is_witnessed();
        let checks = [
            ("code", fits(&exit.code, &self.task.code, owed)),
            ("signal", fits(&exit.signal, &self.end.signal, owed)),
            ("sender", fits(&exit.sender, &self.task.sender, self.is_traced())),
        ];
        checks.into_iter().find_map(|(name, fits)| (!fits).then_some(name))
    }
}
