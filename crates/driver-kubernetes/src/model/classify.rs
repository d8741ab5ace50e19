//! Why a Pod is ending, and why one of its tasks has.
//!
//! The API never names a signal, so a code above 128 proves nothing. Its times are whole seconds,
//! from the clocks of the node and of the API server.

use jiff::{SignedDuration, Timestamp};
use sandbox_driver_api::{Cause, Evidence, Exit, Operation, Signal, Source};

use super::attempt::{Attempt, Ending, Onset, Stage};
use super::pod::{PodFacts, State, Words};

const fn seconds(count: i64) -> SignedDuration {
    SignedDuration::from_secs(count)
}

/// By how much rounding can put an end before what caused it.
const ROUNDING: SignedDuration = seconds(1);
/// An end this long before something is not explained by it, on any clocks that are in working order.
const SKEW: SignedDuration = seconds(10);
/// The kubelet deletes a Pod for good within this time of its last task's end.
const CLEANUP: SignedDuration = seconds(5);
/// For how long after its delivery a signal explains an end, and then leaves one in doubt.
const SIGNAL_EFFECT: SignedDuration = seconds(2);
const SIGNAL_DOUBT: SignedDuration = seconds(60);

const KILLED: i32 = Signal::KILL.exit_code();
/// The runtime gives it to a task whose shim or node it has lost.
const MADE_UP: i32 = 255;
/// The reason of a deletion for a node's taint, which it also gets for falling silent.
const TAINTED: &str = "DeletionByTaintManager";

/// What is ending a Pod, if anything is.
pub(super) fn ending(attempt: &Attempt, pod: &PodFacts) -> Option<Ending> {
    let found = |cause, fact: String, onset| {
        Some(Ending { cause, fact, onset, is_heard: onset == Onset::Reported })
    };
    let anchor = "the Pod's pause process died while a workload ran";
    if let Some(at) = pod.outlived_sandbox {
        return found(Cause::AnchorDied, anchor.to_owned(), Onset::At(at));
    }
    match &pod.verdict {
        Some(why) if why.reason == "DeadlineExceeded" => {
            return found(
                Cause::ExternalRequest,
                format!("the Pod was given a deadline: {why}"),
                Onset::Reported,
            );
        }
        Some(why)
            if ["Evicted", "Preempting", "NodeShutdown", "Terminated"].contains(&&*why.reason) =>
        {
            return found(
                Cause::Evicted,
                format!("the kubelet ended the Pod: {why}"),
                Onset::Reported,
            );
        }
        _ => {}
    }
    let Some(deletion) = pod.deletion else {
        let runs =
            |container: &super::pod::ContainerFacts| matches!(container.state, State::Running(_));
        // As a Pod starts, the kubelet may list its sandbox before it is there and its containers after.
        let had_sandbox = attempt.has(Stage::Running) || attempt.run.is_none() && is_settled(pod);
        let is_lost = pod.lacks_sandbox && had_sandbox && pod.containers.iter().any(runs);
        return found(Cause::AnchorDied, anchor.to_owned(), Onset::Reported).filter(|_| is_lost);
    };
    let onset = match (deletion.has_grace, deletion.is_acknowledged) {
        (true, _) => Onset::At(deletion.at),
        // The kubelet has written nothing since, so what it shows as ended had ended before.
        (_, Some(false)) if pod.is_terminal && !is_given_up(pod) => return None,
        _ if !pod.is_terminal => Onset::At(deletion.at),
        (_, Some(_)) => Onset::Before(deletion.at),
        (_, None) => Onset::Unordered(deletion.at),
    };
    match (&attempt.intent, &pod.disruption) {
        (Some(_), Some(why)) => found(
            Cause::Unknown,
            format!("a request was stored, and the Pod was also evicted: {why}"),
            onset,
        ),
        (Some(intent), None) => {
            let onset =
                if deletion.has_grace { onset } else { Onset::At(intent.at.min(deletion.at)) };
            found(Cause::Requested(intent.request.clone()), "the Pod was deleted".to_owned(), onset)
        }
        (None, Some(why)) => {
            let cause = match &*why.reason {
                "DeletionByPodGC" => Cause::NodeLost,
                TAINTED if attempt.silence.is_some() || pod.is_node_silent => Cause::NodeLost,
                // The taint is not named, and a kubelet that is back leaves no trace of its silence.
                TAINTED if pod.is_terminal || deletion.is_acknowledged == Some(true) => {
                    Cause::Unknown
                }
                _ => Cause::Evicted,
            };
            found(
                cause,
                format!("the cluster deleted the Pod: {why}"),
                why.at.map_or(onset, Onset::At),
            )
        }
        (None, None) => found(
            Cause::ExternalRequest,
            "the Pod was deleted, with no request on record".to_owned(),
            onset,
        ),
    }
}

/// Whether it has had an address, which it gets with its sandbox.
fn is_settled(pod: &PodFacts) -> bool {
    !pod.addresses.is_empty()
}

/// Whether the cluster has called a Pod ended that its kubelet never did. It does so once the node
/// has been deleted, or marked as out of service.
pub(super) fn is_given_up(pod: &PodFacts) -> bool {
    let is_open = pod.containers.is_empty()
        || pod.containers.iter().any(|container| matches!(container.state, State::Running(_)));
    let is_collected = pod.disruption.as_ref().is_some_and(|why| why.reason == "DeletionByPodGC");
    pod.is_terminal && pod.verdict.is_none() && (is_collected || is_open && pod.deletion.is_some())
}

/// The end of the task at this place, as its kubelet reports it.
pub(super) fn reported(
    attempt: &Attempt,
    task: usize,
    (code, words): (i32, &Words),
    now: Timestamp,
) -> Exit {
    let is_made_up =
        code == MADE_UP || matches!(&*words.reason, "Unknown" | "ContainerStatusUnknown");
    let (at, code) = (words.at.unwrap_or(now), Some(code).filter(|_| !is_made_up));
    let mut exit = blank(attempt, task, at);
    let shown = code.map_or("no true code".to_owned(), |code| format!("code {code}"));
    exit.evidence.push(Evidence::new(
        Source::Runtime,
        format!("the kubelet reports {} with {shown}", words.reason),
    ));
    exit.code = code;
    exit.cause = by_signal(attempt, task, &mut exit)
        .or_else(|| by_ending(attempt, &mut exit, now))
        .unwrap_or_else(|| by_itself(&mut exit, words));
    exit.forced = code == Some(KILLED)
        && exit.cause.request().is_some_and(|request| request.operation != Operation::Kill);
    exit
}

/// The end of a task that no kubelet will report on.
pub(super) fn unreported(
    attempt: &Attempt,
    task: usize,
    pod: Option<&PodFacts>,
    now: Timestamp,
) -> Exit {
    let mut exit = blank(attempt, task, now);
    let (cause, fact) = match (pod, &attempt.ending) {
        (Some(pod), _) if is_given_up(pod) => (Cause::NodeLost, "the cluster gave up on its node"),
        (None, _) if attempt.silence.is_some() => {
            (Cause::Unknown, "its Pod was removed while its node was silent")
        }
        (_, Some(ending)) if pod.is_some() || ending.is_heard => {
            (ending.cause.clone(), &*ending.fact)
        }
        // Its finalizer was taken away, and so was all that could tell whether it had ended before.
        (None, _) => (Cause::Unknown, "its Pod was removed before its end was seen"),
        (Some(_), _) => (Cause::Unknown, "its Pod ended, with no word on this container"),
    };
    exit.cause = cause;
    exit.evidence.push(Evidence::new(Source::Runtime, fact));
    exit
}

fn blank(attempt: &Attempt, task: usize, at: Timestamp) -> Exit {
    let (name, started_at) =
        (&attempt.generation.workloads[task].name, attempt.tasks[task].started_at);
    let mut exit =
        Exit::new(attempt.run.unwrap_or_default(), name, Cause::Unknown, refine(at, started_at));
    exit.started_at = started_at;
    exit
}

/// The earliest time within a stamp's second that is not before what is known to have come first.
pub(super) fn refine(stamp: Timestamp, first: Option<Timestamp>) -> Timestamp {
    first
        .filter(|first| first.as_second() == stamp.as_second())
        .map_or(stamp, |first| first.max(stamp))
}

fn by_signal(attempt: &Attempt, task: usize, exit: &mut Exit) -> Option<Cause> {
    let code = exit.code?;
    let mut cause = None;
    for sent in attempt.signals.iter().filter(|sent| sent.task == task) {
        let is_kill = sent.signal == Signal::KILL;
        let fits = code == sent.signal.exit_code() || !is_kill && code <= 128;
        let late = exit.at.duration_since(sent.answered_at.unwrap_or(sent.at));
        if !fits || exit.at.duration_since(sent.at) < -ROUNDING || late > SIGNAL_DOUBT {
            continue;
        }
        exit.evidence.push(Evidence::new(
            Source::Intent,
            format!("{} was sent at {}", sent.signal, sent.at),
        ));
        if is_kill || late <= SIGNAL_EFFECT {
            exit.at = refine(exit.at, Some(sent.at));
            return Some(Cause::Requested(sent.request.clone()));
        }
        cause = Some(Cause::Unknown);
    }
    // A Pod that was deleted afterwards is the likelier reason by far.
    cause.filter(|_| attempt.ending.is_none())
}

fn by_ending(attempt: &Attempt, exit: &mut Exit, now: Timestamp) -> Option<Cause> {
    let Ending { cause, fact, onset, .. } = attempt.ending.as_ref()?;
    let early = |at: &Timestamp| at.duration_since(exit.at);
    let explains = match onset {
        // A shim's death takes the pause process along, and leaves this mark.
        _ if *cause == Cause::AnchorDied && exit.code.is_none() => false,
        Onset::Reported => true,
        Onset::At(at) | Onset::Unordered(at) if early(at) > SKEW => return None,
        Onset::At(at) => early(at) <= ROUNDING,
        Onset::Before(at) => early(at) <= CLEANUP,
        Onset::Unordered(at) => early(at) <= SignedDuration::ZERO,
    };
    // A node that is cut off hears of nothing, so what ended there meanwhile did so for another reason.
    let was_out_of_reach = attempt.silence.is_some() && now.duration_since(exit.at) > SKEW;
    exit.evidence.push(Evidence::new(Source::Runtime, fact));
    if !explains || was_out_of_reach {
        exit.evidence
            .push(Evidence::new(Source::Driver, "it may have ended before that reached it"));
        return Some(Cause::Unknown);
    }
    if let Some(intent) = attempt.intent.as_ref().filter(|_| cause.is_requested()) {
        let fact = format!("{} was asked for at {}", intent.request.operation, intent.at);
        exit.evidence.push(Evidence::new(Source::Intent, fact));
        exit.at = refine(exit.at, Some(intent.at));
    }
    Some(cause.clone())
}

/// `OOMKilled` says that some process of the container was killed at some time.
pub(super) fn is_oom_kill(code: Option<i32>, words: &Words) -> bool {
    words.reason == "OOMKilled" && code == Some(KILLED)
}

fn by_itself(exit: &mut Exit, words: &Words) -> Cause {
    match exit.code {
        code if is_oom_kill(code, words) => Cause::OomKilled,
        Some(0..=128) => Cause::Exited,
        _ => {
            let fact = "the API names no signal, and its code may be one or the workload's own";
            exit.evidence.extend(exit.code.map(|_| Evidence::new(Source::Driver, fact)));
            Cause::Unknown
        }
    }
}
