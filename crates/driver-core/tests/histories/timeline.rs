//! When each driver ran, and when each fault of its surroundings held.

use std::collections::HashMap;
use std::time::Duration;

use sandbox_driver_api::WitnessSource;
use sandbox_driver_core::memory::{Flavor, TrueTask};
use tokio::time::Instant;

/// Something that holds for a time. Drivers are numbered in the order in which they opened.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum State {
    Open(usize),
    Watching(usize),
    Frozen(usize),
    /// A call of this driver's that ends tasks under a lease.
    Stopping(usize),
    DaemonAway,
    /// Events are cut, stalled, or delayed and dropped at random.
    EventsFail,
    /// Replies take long enough to be taken for none.
    DaemonSlow,
    /// Stamps from before and after a step of the wall clock can be mixed up.
    ClockSet,
    Rebooted,
}

pub(crate) struct Timeline {
    pub flavor: Flavor,
    pub witness: bool,
    pub without: Vec<WitnessSource>,
    spans: Vec<(State, Instant, Option<Instant>)>,
    /// When each driver first showed each pid alive.
    shown: HashMap<(usize, u32), Instant>,
}

pub(crate) fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

impl Timeline {
    pub(crate) fn new(flavor: Flavor, witness: bool, without: Vec<WitnessSource>) -> Self {
        Self { flavor, witness, without, spans: Vec::new(), shown: HashMap::new() }
    }

    pub(crate) fn begin(&mut self, state: State) {
        self.spans.push((state, Instant::now(), None));
    }

    pub(crate) fn lasts(&mut self, state: State, time: Duration) {
        self.spans.push((state, Instant::now(), Some(Instant::now() + time)));
    }

    /// Ends the oldest such span that is open, and says whether there was one.
    pub(crate) fn end(&mut self, state: State) -> bool {
        let open = self.spans.iter_mut().find(|span| (span.0, span.2) == (state, None));
        open.map(|span| span.2 = Some(Instant::now())).is_some()
    }

    /// A frozen driver can show what it reads in the store, but takes hold of nothing.
    pub(crate) fn show(&mut self, driver: usize, pid: u32) {
        let soon = Instant::now() + ms(1);
        if !self.held(State::Frozen(driver), soon, soon) {
            self.shown.entry((driver, pid)).or_insert_with(Instant::now);
        }
    }

    /// Whether some such state held at any time from `from` to `to`.
    pub(crate) fn any(&self, wanted: impl Fn(State) -> bool, from: Instant, to: Instant) -> bool {
        let overlaps =
            |began, ended: Option<Instant>| began <= to && ended.is_none_or(|e| e >= from);
        self.spans.iter().any(|&(state, began, ended)| wanted(state) && overlaps(began, ended))
    }

    pub(crate) fn held(&self, state: State, from: Instant, to: Instant) -> bool {
        self.any(|other| other == state, from, to)
    }

    /// Whether it began at any time from `from` to `to`.
    pub(crate) fn began(&self, state: State, from: Instant, to: Instant) -> bool {
        self.spans.iter().any(|span| span.0 == state && (from..=to).contains(&span.1))
    }

    /// When the freeze began that a driver was in at `time`, or else `time`.
    pub(crate) fn awake_before(&self, time: Instant) -> Instant {
        let freezes = self.spans.iter().filter(|(state, _, ended)| {
            matches!(state, State::Frozen(_)) && ended.is_none_or(|ended| ended >= time)
        });
        freezes.map(|(_, began, _)| *began).fold(time, Instant::min)
    }

    /// The watchers that had shown a task alive before its end, and were still there at `judged`.
    pub(crate) fn witnesses(&self, task: &TrueTask, judged: Instant) -> Vec<usize> {
        self.witnesses_before(task, task.end.as_ref().map_or(judged, |end| end.at), judged)
    }

    pub(crate) fn witnesses_before(
        &self,
        task: &TrueTask,
        time: Instant,
        judged: Instant,
    ) -> Vec<usize> {
        let shown = self.shown.iter().filter(|((_, pid), at)| *pid == task.pid && **at < time);
        let stayed = |driver: &usize| self.held(State::Watching(*driver), judged, judged);
        shown.map(|((driver, _), _)| *driver).filter(stayed).filter(|_| self.witness).collect()
    }

    pub(crate) fn has(&self, source: WitnessSource) -> bool {
        self.witness && !self.without.contains(&source)
    }
}
