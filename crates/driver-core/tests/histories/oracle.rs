//! What a driver said, held against what really happened.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use sandbox_driver_api::*;
use sandbox_driver_core::memory::{Flavor, Incident, Simulation, TrueLife};
use tokio::time::Instant;

/// How many verdicts named each cause.
#[derive(Debug, Default)]
pub(crate) struct Tally(BTreeMap<&'static str, u64>);

impl Tally {
    /// A driver that always says `unknown` is never wrong, so that must be the exception.
    pub(crate) fn check(&self) {
        let (unknown, all) =
            (self.0.get("unknown").copied().unwrap_or(0), self.0.values().sum::<u64>());
        assert!(all < 500 || unknown * 3 < all, "{unknown} of {all} causes are unknown");
    }
}

pub(crate) struct Oracle {
    flavor: Flavor,
    witness: bool,
    began: Instant,
    log: Vec<String>,
    statuses: Vec<Status>,
    /// When each driver opened, and when it died.
    drivers: Vec<(Instant, Option<Instant>)>,
    /// When a driver died with a call in flight.
    calls_cut: Vec<Instant>,
    /// When a daemon stopped answering.
    daemons_lost: Vec<Instant>,
}

impl Oracle {
    pub(crate) fn new(title: String, flavor: Flavor, witness: bool) -> Self {
        Self {
            flavor,
            witness,
            began: Instant::now(),
            log: vec![title],
            statuses: Vec::new(),
            drivers: Vec::new(),
            calls_cut: Vec::new(),
            daemons_lost: Vec::new(),
        }
    }

    pub(crate) fn driver_opened(&mut self) {
        self.drivers.push((Instant::now(), None));
    }

    pub(crate) fn driver_died(&mut self, in_a_call: bool) {
        if let Some((_, died)) = self.drivers.last_mut() {
            died.get_or_insert(Instant::now());
        }
        self.calls_cut.extend(in_a_call.then(Instant::now));
    }

    pub(crate) fn daemon_lost(&mut self) {
        self.daemons_lost.push(Instant::now());
    }

    pub(crate) fn log(&mut self, line: impl Display) {
        self.log.push(format!("{:9.3} {line}", self.began.elapsed().as_secs_f64()));
    }

    pub(crate) fn require(&self, holds: bool, what: impl Display) {
        assert!(holds, "{what}\n{}", self.log.join("\n"));
    }

    /// Whether the runtime may call a dead task alive for ever, with no witness to say otherwise.
    pub(crate) fn is_blind(&self) -> bool {
        !self.witness
            && self.flavor == Flavor::Podman
            && self.log.iter().any(|line| line.contains("power is lost"))
    }

    pub(crate) fn see(&mut self, event: Event) {
        let Event::Status { status, .. } = event else { return };
        let members = status.containers.iter().map(|container| {
            let cause = container.exit.as_ref().map(|exit| exit.cause.as_str());
            format!(
                "{} {} {:?} {}",
                container.name,
                container.task,
                container.pid,
                cause.unwrap_or("")
            )
        });
        let members: Vec<_> = members.collect();
        self.log(format!(
            "    r{} run {} {} {members:?}",
            status.revision, status.run, status.phase
        ));
        self.statuses.push(*status);
    }

    /// Logs what ended each task so far, and what else was done to it.
    fn log_truth(&mut self, simulation: &Simulation) {
        let tell = |incident: &Incident| {
            let cause = incident.cause.as_ref().map_or("the driver", Cause::as_str);
            format!("{cause} at {:.3}", (incident.at - self.began).as_secs_f64())
        };
        for life in simulation.lives() {
            let end = life.end.as_ref().map_or("nothing".to_owned(), tell);
            let met: Vec<_> = life.incidents.iter().map(tell).collect();
            let (pid, container) = (life.pid, &life.container);
            self.log.push(format!("pid {pid} of {container}: ended by {end}, met {met:?}"));
        }
    }

    /// With no call made, the watch must have come to show just the tasks that are alive.
    pub(crate) fn check_converged(&mut self, simulation: &Simulation) {
        self.log_truth(simulation);
        let last = self.statuses.last().expect("a status");
        let settled = !matches!(last.phase, Phase::Unknown)
            && (last.phase != Phase::Stopping || last.operation.is_some());
        self.require(settled || self.is_blind(), format!("it is still {}", last.phase));
        let truth = simulation.containers();
        for container in &last.containers {
            let really = truth.iter().find(|found| Some(&found.id) == container.id.as_ref());
            let alive = matches!(container.task, TaskState::Running | TaskState::Paused);
            let agrees = alive == really.is_some_and(|found| found.running)
                && (container.presence == Presence::Present) == really.is_some();
            self.require(agrees || self.is_blind(), format!("{container:?} is really {really:?}"));
        }
    }

    pub(crate) fn check_causes(
        &mut self,
        simulation: &Simulation,
        history: &[Exit],
        tally: &mut Tally,
    ) {
        let mut ends: BTreeMap<u64, &Exit> = BTreeMap::new();
        for (before, status) in self.statuses.iter().zip(&self.statuses[1..]) {
            let rises = status.revision > before.revision || status == before;
            self.require(
                rises && status.run >= before.run,
                format!("r{} follows r{}", status.revision, before.revision),
            );
            for exit in status.last_exit.iter().chain(&status.exit) {
                let once = ends
                    .insert(exit.run, exit)
                    .is_none_or(|first| first == exit || first.cause == Cause::Unknown);
                self.require(once, format!("run {} ended twice", exit.run));
            }
        }
        let runs: Vec<u64> = history.iter().map(|exit| exit.run).collect();
        self.require(
            runs.iter().copied().eq(1..=runs.len() as u64),
            format!("the history has the runs {runs:?}"),
        );

        let lives = simulation.lives();
        let shown = self.statuses.iter().flat_map(|status| &status.containers);
        let mut pids: BTreeMap<(&ContainerId, Option<Timestamp>), Option<u32>> = BTreeMap::new();
        let mut alive: BTreeMap<&ContainerId, u32> = BTreeMap::new();
        let mut judged = Vec::new();
        for container in shown {
            let Some(id) = &container.id else { continue };
            alive.extend(container.pid.map(|pid| (id, pid)));
            let Some(exit) =
                container.exit.as_ref().filter(|exit| !judged.contains(&(&container.name, *exit)))
            else {
                continue;
            };
            judged.push((&container.name, exit));
            // A task that was never shown alive may be any of its container's that never were.
            let pid = *pids.entry((id, exit.started_at)).or_insert_with(|| alive.remove(id));
            let candidates = lives.iter().filter(|life| {
                Some(life.pid) == pid || life.container == *id && !self.was_shown(life)
            });
            let candidates: Vec<_> = candidates.collect();
            let right = exit.cause == Cause::Unknown
                || candidates.iter().any(|life| self.fits(&exit.cause, life));
            let ends: Vec<_> =
                candidates.iter().map(|life| life.end.as_ref().map(|end| &end.cause)).collect();
            let facts: Vec<_> = exit.evidence.iter().map(|evidence| &evidence.fact).collect();
            let (cause, run) = (&exit.cause, exit.run);
            self.require(
                right,
                format!(
                    "{cause} is wrong for {ends:?}\n{} in run {run}: {facts:?}",
                    container.name
                ),
            );
            *tally.0.entry(exit.cause.as_str()).or_default() += 1;
        }
    }

    fn was_shown(&self, life: &TrueLife) -> bool {
        self.statuses.iter().flat_map(|s| &s.containers).any(|c| c.pid == Some(life.pid))
    }

    /// Whether a driver had a kernel hold on the task as it ended, and lived to record that.
    fn was_witnessed(&self, life: &TrueLife, end: Instant) -> bool {
        let watched = |(opened, died): &(Instant, Option<Instant>)| {
            *opened < end && died.is_none_or(|died| end < died)
        };
        self.witness && self.was_shown(life) && self.drivers.iter().any(watched)
    }

    /// Whether a cause is right for this death: it is what ended the task, or it happened within
    /// the time in which the docs say that it counts.
    fn fits(&self, cause: &Cause, life: &TrueLife) -> bool {
        let Some(end) = &life.end else { return false };
        let gap = |incident: &Incident| incident.at.max(end.at) - incident.at.min(end.at);
        let near = |wanted: Option<&Cause>, limit: u64| {
            life.incidents
                .iter()
                .any(|i| i.cause.as_ref() == wanted && gap(i) <= Duration::from_millis(limit))
        };
        let unrecorded =
            !self.flavor.traits().records_stops && end.cause == Some(Cause::ExternalRequest);
        let witnessed = self.was_witnessed(life, end.at);
        let follows = |later: Instant, earlier: Instant, limit: u64| {
            later >= earlier && later - earlier <= Duration::from_millis(limit)
        };
        // Its intent is stored, and nothing says on which side of the signal the driver died.
        let cut_short = self
            .calls_cut
            .iter()
            .any(|cut| follows(end.at, *cut, 5100) || follows(*cut, end.at, 5));
        let passes_for_a_shutdown = self.daemons_lost.iter().any(|lost| {
            let stopped = life.incidents.iter().any(|incident| {
                incident.cause == Some(Cause::ExternalRequest) && follows(*lost, incident.at, 110)
            });
            let lost_together = near(Some(&Cause::MonitorDied), 500)
                && (follows(*lost, end.at, 1000) || follows(end.at, *lost, 1100));
            stopped && self.flavor.traits().restart_ends_tasks || lost_together
        });
        end.cause.as_ref() == Some(cause)
            || match cause {
                // The grace period and the window of a kill, even if the signal never left.
                Cause::Requested(_) => end.cause.is_none() || near(None, 5100) || cut_short,
                // Such a runtime records the start of a restart, and not that it was given up.
                Cause::ExternalRequest if self.flavor == Flavor::Podman => {
                    near(Some(cause), 12_100)
                }
                Cause::ExternalRequest => near(Some(cause), 2100),
                Cause::RuntimeRestart => near(Some(cause), 2100) || passes_for_a_shutdown,
                Cause::AnchorDied if witnessed => near(Some(cause), 0),
                Cause::OomKilled | Cause::AnchorDied => !witnessed && near(Some(cause), 550),
                // An end that left no record cannot be told from the reboot after it.
                Cause::HostRestart => {
                    (end.cause == Some(Cause::RuntimeRestart)
                        || near(Some(&Cause::MonitorDied), u64::MAX))
                        && self.log.iter().any(|line| line.contains("reboot true"))
                }
                Cause::MonitorDied => {
                    self.flavor.traits().kills_orphans && near(Some(cause), 10_000)
                }
                Cause::Signaled | Cause::Exited => unrecorded,
                _ => false,
            }
    }
}
