//! The mistakes. Each keeps its statuses consistent, as a real driver with that belief would.

use std::collections::{HashMap, HashSet};

use sandbox_driver::{
    Capability, Cause, ConditionKind, ContainerId, Exit, Phase, Presence, Remedy, Status,
    TaskState, Timestamp,
};

#[derive(Clone, Copy)]
pub(crate) struct Mistake {
    /// Turns the true status into the one that the wrong driver shows.
    pub distort: fn(&mut Status, &mut Memory),
    /// `delete` removes whichever container has the name that its own had.
    pub deletes_by_name: bool,
    /// A watch of one sandbox gives every one whose name begins alike.
    pub watches_by_prefix: bool,
    /// Which of the true capabilities it declares.
    pub declares: fn(&Capability) -> bool,
    pub expiry: Expiry,
}

/// How it keeps deadlines.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Expiry {
    Right,
    /// Only for the sandboxes that the same driver made.
    InMemory,
    /// It has the runtime kill the task, and stores no intent.
    ByKill,
    /// The first deadline that it sees stands, whatever the sandbox does since.
    Unmoved,
}

/// What a wrong driver knows, beyond the true status.
#[derive(Default)]
pub(crate) struct Memory {
    /// What it last showed of each sandbox. It outlives the driver.
    pub shown: HashMap<String, Status>,
    /// The containers whose death came as an event.
    pub heard: HashSet<ContainerId>,
    /// Those of them that were shown as stopped by then.
    pub heard_late: HashSet<ContainerId>,
    /// The first revision that the present driver saw.
    pub first_revision: Option<u64>,
    /// The sandboxes that the present driver made.
    pub made: HashSet<String>,
    /// The first deadline that it saw of each sandbox.
    pub deadlines: HashMap<String, tokio::time::Instant>,
}

pub(crate) const NONE: Mistake = distorting(|_, _| {});

const fn distorting(distort: fn(&mut Status, &mut Memory)) -> Mistake {
    Mistake {
        distort,
        deletes_by_name: false,
        watches_by_prefix: false,
        declares: |_| true,
        expiry: Expiry::Right,
    }
}

fn show_running(status: &mut Status) {
    (status.phase, status.ready, status.remedy) = (Phase::Running, true, Remedy::None);
    (status.exit, status.conditions) = (None, Vec::new());
    status.containers.iter_mut().for_each(|container| container.task = TaskState::Running);
}

fn show_exited(status: &mut Status, exit: Exit) {
    let remedy = if exit.is_success() { Remedy::None } else { Remedy::Start };
    (status.phase, status.ready, status.remedy) = (Phase::Exited, false, remedy);
    status.exit = Some(exit);
}

/// Changes each exit that the driver did not ask for.
fn rewrite(status: &mut Status, change: impl Fn(&mut Exit)) {
    let exits = status.exit.iter_mut().chain(&mut status.last_exit);
    exits.filter(|exit| !exit.cause.is_requested()).for_each(change);
    if let (Phase::Exited, Some(exit)) = (status.phase, status.exit.clone()) {
        show_exited(status, exit);
    }
}

fn ended_unrequested(status: &Status) -> bool {
    matches!(status.phase, Phase::Stopping | Phase::Exited) && status.operation.is_none()
}

fn among(status: &Status, containers: &HashSet<ContainerId>) -> bool {
    status.containers[0].id.as_ref().is_some_and(|id| containers.contains(id))
}

pub(crate) fn the_container_exists_so_it_runs() -> Mistake {
    distorting(|status, _| {
        if ended_unrequested(status) && status.containers[0].presence == Presence::Present {
            show_running(status);
        }
    })
}

pub(crate) fn codes_137_and_143_mean_a_runtime_restart() -> Mistake {
    distorting(|status, _| {
        rewrite(status, |exit| {
            if matches!(exit.code, Some(137 | 143)) {
                exit.cause = Cause::RuntimeRestart;
            }
        });
    })
}

pub(crate) fn a_failure_is_final() -> Mistake {
    distorting(|status, memory| {
        let before = memory.shown.get(&status.name);
        if let Some(failed) = before.filter(|s| s.exit.as_ref().is_some_and(Exit::is_failure)) {
            let revision = status.revision;
            status.clone_from(failed);
            status.revision = revision;
        }
    })
}

pub(crate) fn unreachable_means_gone() -> Mistake {
    distorting(|status, _| {
        if status.has(ConditionKind::RuntimeUnreachable) {
            (status.phase, status.ready, status.remedy) = (Phase::Gone, false, Remedy::Recover);
        }
    })
}

pub(crate) fn a_name_is_an_identity() -> Mistake {
    Mistake { deletes_by_name: true, ..NONE }
}

pub(crate) fn a_prefix_is_a_name() -> Mistake {
    Mistake { watches_by_prefix: true, ..NONE }
}

pub(crate) fn the_oom_flag_is_the_cause() -> Mistake {
    distorting(|status, _| {
        if status.has(ConditionKind::OomEvent) {
            rewrite(status, |exit| exit.cause = Cause::OomKilled);
        }
    })
}

pub(crate) fn the_anchor_is_not_watched() -> Mistake {
    distorting(|status, _| {
        if status.phase == Phase::Degraded && status.has(ConditionKind::AnchorDead) {
            show_running(status);
        }
    })
}

pub(crate) fn a_late_snapshot_wins() -> Mistake {
    distorting(|status, memory| {
        if let Some(mut exit) = status.exit.clone().filter(|_| among(status, &memory.heard_late)) {
            exit.cause = Cause::Exited;
            show_exited(status, exit);
        }
    })
}

pub(crate) fn no_relist_after_a_reconnect() -> Mistake {
    distorting(|status, memory| {
        if ended_unrequested(status) && !among(status, &memory.heard) {
            show_running(status);
        }
    })
}

pub(crate) fn always_answer_unknown() -> Mistake {
    distorting(|status, _| rewrite(status, |exit| exit.cause = Cause::Unknown))
}

pub(crate) fn an_old_stop_explains_a_new_crash() -> Mistake {
    distorting(|status, _| {
        if let Some(stop) = status.last_exit.clone().filter(|exit| exit.cause.is_requested()) {
            rewrite(status, |exit| exit.cause = stop.cause.clone());
        }
    })
}

pub(crate) fn a_made_up_code_is_passed_on() -> Mistake {
    distorting(|status, _| rewrite(status, |exit| _ = exit.code.get_or_insert(255)))
}

/// It takes the runtime's word that a task without a monitor still runs.
pub(crate) fn the_runtime_knows_best() -> Mistake {
    distorting(|status, memory| {
        if ended_unrequested(status) && !among(status, &memory.heard) {
            let before = memory.shown.get(&status.name).filter(|s| s.phase == Phase::Degraded);
            let revision = status.revision;
            before.into_iter().for_each(|degraded| status.clone_from(degraded));
            status.revision = revision;
        }
    })
}

pub(crate) fn a_shutdown_is_an_operators_stop() -> Mistake {
    distorting(|status, _| {
        rewrite(status, |exit| {
            if exit.cause == Cause::RuntimeRestart {
                exit.cause = Cause::ExternalRequest;
            }
        });
    })
}

pub(crate) fn revisions_start_over_with_the_driver() -> Mistake {
    distorting(|status, memory| {
        status.revision -= *memory.first_revision.get_or_insert(status.revision) - 1;
    })
}

/// It ends on the right answer, so only a check of the whole stream can catch it.
pub(crate) fn a_guess_is_shown_until_the_evidence_is_in() -> Mistake {
    distorting(|status, _| {
        if status.phase == Phase::Stopping && status.operation.is_none() {
            status.exit = Some(Exit::new(status.run, "main", Cause::Signaled, Timestamp::MIN));
        }
    })
}

pub(crate) fn a_deadline_is_a_timer() -> Mistake {
    Mistake { expiry: Expiry::InMemory, ..NONE }
}

pub(crate) fn an_expiry_is_a_kill() -> Mistake {
    Mistake { expiry: Expiry::ByKill, ..NONE }
}

pub(crate) fn idle_means_old() -> Mistake {
    Mistake { expiry: Expiry::Unmoved, ..NONE }
}

/// No mistake in any status, but nothing that it could be held to.
pub(crate) fn modesty() -> Mistake {
    Mistake { declares: |_| false, ..NONE }
}

/// No mistake, in a driver that knows only the capabilities of release 0.1.
pub(crate) fn first_release() -> Mistake {
    Mistake { declares: |capability| *capability <= Capability::KernelSender, ..NONE }
}
