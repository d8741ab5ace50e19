//! What a driver said, held against what really happened.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use sandbox_driver_api::*;
use sandbox_driver_core::memory::{Flavor, Incident, Simulation, TrueTask};
use tokio::time::Instant;

use crate::blind_spots;
use crate::timeline::{Timeline, ms};
use crate::truth::Death;

/// How many verdicts named each cause, and why the others were `unknown`.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    causes: BTreeMap<&'static str, u64>,
    witnessed: u64,
    blind_spots: BTreeMap<&'static str, u64>,
}

impl Tally {
    /// Even in histories that are full of faults, a blind spot must be the exception.
    pub(crate) fn check(&self) {
        let (unknown, all) = (self.blind_spots.values().sum::<u64>(), self.witnessed);
        assert!(all < 500 || unknown * 6 < all, "{unknown} of {all} witnessed causes are unknown");
        let (unknown, all) =
            (self.causes.get("unknown").copied().unwrap_or(0), self.causes.values().sum::<u64>());
        assert!(all < 500 || unknown * 3 < all, "{unknown} of {all} causes are unknown");
    }
}

pub(crate) struct Oracle {
    pub timeline: Timeline,
    began: Instant,
    log: Vec<String>,
    /// Each revision that any driver showed, and when it was first shown.
    statuses: BTreeMap<u64, (Instant, Status)>,
    /// The last revision that each driver showed.
    revisions: BTreeMap<usize, u64>,
    /// The exits that calls returned, and when. A frozen watcher shows them only later.
    returned: Vec<(Instant, Exit)>,
    faults: Vec<String>,
}

impl Oracle {
    pub(crate) fn new(title: String, timeline: Timeline) -> Self {
        let (statuses, revisions, returned, faults) = Default::default();
        let (began, log) = (Instant::now(), vec![title]);
        Self { timeline, began, log, statuses, revisions, returned, faults }
    }

    fn shown(&self) -> impl Iterator<Item = &Status> {
        self.statuses.values().map(|(_, status)| status)
    }

    pub(crate) fn log(&mut self, line: impl Display) {
        self.log.push(format!("{:9.3} {line}", self.began.elapsed().as_secs_f64()));
    }

    pub(crate) fn require(&self, holds: bool, what: impl Display) {
        assert!(holds, "{what}\n{}", self.log.join("\n"));
    }

    /// Whether the runtime may call a dead task alive for ever, with no witness to say otherwise.
    pub(crate) fn is_blind(&self) -> bool {
        !self.timeline.witness
            && self.timeline.flavor == Flavor::Podman
            && self.log.iter().any(|line| line.contains("power is lost"))
    }

    pub(crate) fn see(&mut self, driver: usize, event: Event) {
        let Event::Status { status, .. } = event else { return };
        for pid in status.containers.iter().filter_map(|container| container.pid) {
            self.timeline.show(driver, pid);
        }
        let revision = status.revision;
        if self.revisions.insert(driver, revision) > Some(revision) {
            self.faults.push(format!("driver {driver} went back to r{revision}"));
        }
        if let Some((_, known)) = self.statuses.get(&revision) {
            self.faults.extend((*known != *status).then(|| format!("there are two r{revision}")));
            return;
        }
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
        self.statuses.insert(revision, (Instant::now(), *status));
    }

    pub(crate) fn returned(&mut self, status: &Status) {
        let exits = status.containers.iter().filter_map(|container| container.exit.clone());
        self.returned.extend(exits.map(|exit| (Instant::now(), exit)));
    }

    /// Logs what ended each task so far, and what else was done to it.
    fn log_truth(&mut self, simulation: &Simulation) {
        let tell = |incident: &Incident| {
            let cause = incident.cause.as_ref().map_or("the driver", Cause::as_str);
            let signal =
                incident.signal.map(|signal| format!(" with {signal}")).unwrap_or_default();
            format!("{cause}{signal} at {:.3}", (incident.at - self.began).as_secs_f64())
        };
        for task in simulation.tasks() {
            let end = task.end.as_ref().map_or("nothing".to_owned(), tell);
            let met: Vec<_> = task.incidents.iter().map(tell).collect();
            let (pid, container) = (task.pid, &task.container);
            self.log.push(format!("pid {pid} of {container}: ended by {end}, met {met:?}"));
        }
        for request in simulation.requests() {
            let [began, answered] =
                [Some(request.began), request.answered].map(|at| at.map(|at| at - self.began));
            let (signal, container) = (request.signal, request.container);
            self.log.push(format!("{signal} for {container}: {began:?}, answered {answered:?}"));
        }
    }

    /// With no call made, the watch must have come to show just the tasks that are alive.
    pub(crate) fn check_converged(&mut self, simulation: &Simulation) {
        self.log_truth(simulation);
        let last = self.shown().last().expect("a status");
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
        self.require(self.faults.is_empty(), self.faults.join("\n"));
        for (before, status) in self.shown().zip(self.shown().skip(1)) {
            self.require(status.run >= before.run, format!("r{} goes back", status.revision));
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

        let (tasks, requests) = (simulation.tasks(), simulation.requests());
        let mut pids = BTreeMap::new();
        let mut alive: BTreeMap<(&str, &ContainerId), (u32, u64)> = BTreeMap::new();
        let (mut judged, mut containers) = (Vec::new(), BTreeSet::new());
        let shown = self.statuses.values().flat_map(|(at, status)| {
            status.containers.iter().map(move |container| (*at, status.run, container))
        });
        let members = self.shown().flat_map(|status| &status.containers);
        let workloads = members.filter(|member| member.role == Role::Workload);
        let workloads = workloads.map(|member| &member.name).collect::<BTreeSet<_>>().len();
        for (at, run, container) in shown {
            let (Some(id), name) = (&container.id, container.name.as_str()) else { continue };
            containers.insert((name, id));
            alive.extend(container.pid.map(|pid| ((name, id), (pid, run))));
            let Some(exit) =
                container.exit.as_ref().filter(|exit| !judged.contains(&(&container.name, *exit)))
            else {
                continue;
            };
            judged.push((&container.name, exit));
            let returned = self.returned.iter().filter(|(_, returned)| returned == exit);
            let at = returned.map(|(at, _)| *at).fold(at, Instant::min);
            let shown =
                *pids.entry((name, exit.started_at)).or_insert_with(|| alive.remove(&(name, id)));
            // A container that is made again shows the exit of the one before.
            let earlier = alive.keys().filter(|(member, _)| *member == name && shown.is_none());
            let earlier: Vec<&ContainerId> = earlier.map(|(_, id)| *id).collect();
            let of_member = |task: &&TrueTask| containers.contains(&(name, &task.container));
            let (pid, run) = shown.unzip();
            let own = || tasks.iter().filter(|task| task.container == *id);
            let candidates = tasks.iter().filter(|task| Some(task.pid) == pid);
            let candidates = candidates
                .chain(tasks.iter().filter(of_member).filter(|task| !self.was_shown(task)))
                .chain(tasks.iter().filter(|task| earlier.contains(&&task.container)));
            let deaths = candidates.filter_map(|task| {
                let end = task.end.as_ref().filter(|end| end.at <= at)?;
                let requests = requests.iter();
                let requests = requests.filter(|r| {
                    let done = r.answered.is_some_and(|at| at + ms(100) < task.started);
                    // Without the witness, an end is dated by when the runtime noticed it.
                    let lag = ms(if self.timeline.witness { 0 } else { 25 });
                    r.container == task.container && r.began <= end.at + lag && !done
                });
                Some(Death {
                    task,
                    end,
                    judged: at,
                    requests: requests.collect(),
                    tasks: own().collect(),
                    timeline: &self.timeline,
                })
            });
            let mut deaths: Vec<_> = deaths.collect();
            // Unless a watcher followed the task that was shown, it may be one that never was.
            // So it may if another workload kept the run going while this one started again.
            if container.role == Role::Workload
                && workloads == 1
                && run == Some(exit.run)
                && deaths.first().is_some_and(Death::is_witnessed)
            {
                deaths.truncate(1);
            }
            let verdicts: Vec<_> = deaths.iter().map(|death| judge(exit, death)).collect();
            let facts: Vec<_> = exit.evidence.iter().map(|evidence| &evidence.fact).collect();
            let Some((death, excuse)) = deaths
                .iter()
                .zip(&verdicts)
                .find_map(|(death, verdict)| Some((death, *verdict.as_ref().ok()?)))
            else {
                let (run, flavor) = (exit.run, self.timeline.flavor);
                let why =
                    Vec::from_iter(verdicts.into_iter().filter_map(Result::err)).join(", and ");
                return self.require(
                    false,
                    format!("{why} on {flavor:?}: {facts:?}\n{name} in run {run}"),
                );
            };
            *tally.causes.entry(exit.cause.as_str()).or_default() += 1;
            tally.witnessed += u64::from(death.is_witnessed());
            excuse.into_iter().for_each(|name| *tally.blind_spots.entry(name).or_default() += 1);
        }
    }

    fn was_shown(&self, task: &TrueTask) -> bool {
        self.shown().flat_map(|s| &s.containers).any(|c| c.pid == Some(task.pid))
    }
}

/// What is wrong with an exit as the account of this death, or else the blind spot that it needs.
fn judge(exit: &Exit, death: &Death<'_>) -> Result<Option<&'static str>, String> {
    let truth = death.end.cause.as_ref().map_or("the driver", Cause::as_str);
    let excuse = match &exit.cause {
        Cause::Unknown if !death.is_witnessed() => None,
        Cause::Unknown => {
            Some(blind_spots::of(death).ok_or(format!("nothing excuses unknown for {truth}"))?)
        }
        cause if death.has_cause(cause) => None,
        cause => return Err(format!("{cause} is wrong for {truth}")),
    };
    match death.fault_in_details(exit) {
        Some(detail) => Err(format!("the {detail} of {} is wrong or missing", exit.cause)),
        None => Ok(excuse),
    }
}
