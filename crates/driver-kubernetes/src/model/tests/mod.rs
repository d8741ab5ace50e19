//! The model against a simulated Pod, through the JSON that the API would give.

mod world;

use std::sync::Arc;
use std::time::Duration;

use sandbox_driver_api::{ConditionKind, Desired, Operation, Phase, Request, SandboxId, Status};
use serde_json::{Value, json};
use world::{Fault, GRACE, World, time};

use super::{Attempt, Generation, PodFacts, Record, Seen, Workload};

/// For how long before a Pod's deletion an end can be taken for its effect: the two stamps are
/// whole seconds, and their clocks may differ by one more.
const RESOLUTION: i64 = 2000;

fn record() -> Record {
    let (name, grace) = ("main".to_owned(), Duration::from_millis(GRACE as u64));
    let main = Workload { container: name.clone(), name, grace, ..Workload::default() };
    let generation = Generation { workloads: vec![main], ..Generation::default() };
    let mut record = Record::new("web", SandboxId::new("id"), generation.clone(), time(0));
    let attempt = record.attempt.insert(Attempt::new("pod".to_owned(), generation, time(0)));
    (attempt.uid, record.desired) = (Some("uid".to_owned()), Desired::Running);
    record
}

fn sight(pod: &Value) -> Seen {
    match pod {
        Value::Null => Seen::Absent { uid: "uid".to_owned() },
        pod => Seen::Present(Arc::new(PodFacts::read(&pod.to_string()).unwrap())),
    }
}

/// Plays faults at their times until all is still. The driver gets the changes that `sees` lets
/// through, and the last. At each, what must always hold is checked.
fn play(
    on_term: Option<i32>,
    faults: &[(i64, Fault)],
    mut sees: impl FnMut() -> bool,
) -> (World, Record) {
    let (mut world, mut record, mut sights) = (World::new(on_term), record(), Vec::new());
    let end = faults.iter().map(|(at, _)| at + 10_000).max().unwrap();
    while world.now <= end {
        for (_, fault) in faults.iter().filter(|(at, _)| *at == world.now).collect::<Vec<_>>() {
            if *fault == Fault::Stop {
                // A call looks before it acts.
                record.reduce(Some(&sight(&world.pod)), time(world.now));
                record.want_stopped();
                record.ask_to_end(&Request::new(Operation::Stop), None, time(world.now));
            }
            world.inject(*fault);
        }
        if world.publish() && (world.now == 0 || sees()) || world.now == end {
            let before = record.status();
            sights.push(sight(&world.pod));
            record.reduce(sights.last(), time(world.now));
            check(&world, &before, &record, &sights, faults);
        }
        world.step();
    }
    (world, record)
}

fn check(
    world: &World,
    before: &Status,
    record: &Record,
    sights: &[Seen],
    faults: &[(i64, Fault)],
) {
    let (status, attempt) = (record.status(), record.attempt.as_ref().unwrap());
    let shows_end = world.pod["status"]["containerStatuses"][0]["state"]["running"].is_null();
    assert!(!(status.ready && shows_end), "a dead task is ready: {faults:?}");
    if let Some(earlier) = &before.exit {
        let now = status.exit.as_ref().expect("a dead task has revived");
        assert!(earlier.cause.as_str() == "unknown" || earlier == now, "{faults:?}");
    }
    // Only the finalizer's removal can take a Pod that still runs out of sight.
    let is_clear = attempt.is_over() && !attempt.has_vanished;
    assert!(!is_clear || world.death.is_some(), "the next Pod may start too soon: {faults:?}");

    let mut again = record.clone();
    sights.iter().for_each(|old| again.reduce(Some(old), time(world.now)));
    assert_eq!(again.status(), status, "an old sight has changed it: {faults:?}");
    let stored = serde_json::to_string(record).unwrap();
    assert_eq!(serde_json::from_str::<Record>(&stored).unwrap(), *record);
}

#[test]
fn each_fault_that_is_watched_has_its_cause() {
    use Fault::*;
    use Phase::{Exited, Gone, Stopped};
    for (on_term, faults, cause, code, phase) in [
        (None, &[Exit(0)][..], "exited", Some(0), Exited),
        (None, &[Exit(137)], "unknown", Some(137), Exited),
        (None, &[HostKill], "unknown", Some(137), Exited),
        (None, &[Oom], "oom_killed", Some(137), Exited),
        (None, &[ChildOom, Exit(0)], "exited", Some(0), Exited),
        (None, &[KillShim], "unknown", None, Exited),
        (Some(143), &[KillPause], "anchor_died", Some(143), Exited),
        (Some(0), &[Stop], "requested", Some(0), Stopped),
        (None, &[ChildOom, Stop], "requested", Some(137), Stopped),
        (Some(0), &[Delete], "external_request", Some(0), Gone),
        (None, &[ForceDelete], "external_request", Some(137), Gone),
        (None, &[Purge], "unknown", None, Gone),
        (Some(0), &[Evict], "evicted", Some(0), Exited),
        (Some(143), &[KubeletEvict], "evicted", Some(143), Exited),
        (None, &[Exit(7), Delete], "exited", Some(7), Exited),
        (None, &[CutOff, Exit(7), Heal], "exited", Some(7), Exited),
        (Some(143), &[CutOff, ChildOom, Heal], "node_lost", Some(143), Exited),
        (None, &[CutOff, RemoveNode], "node_lost", None, Exited),
    ] {
        let timed =
            Vec::from_iter((0..).map(|place| 3300 + place * 60_000).zip(faults.iter().copied()));
        let status = play(on_term, &timed, || true).1.status();
        let exit = status.exit.as_ref().unwrap();
        assert_eq!(
            (exit.cause.as_str(), exit.code, status.phase),
            (cause, code, phase),
            "{faults:?}"
        );
        assert_eq!(status.has(ConditionKind::OomEvent), faults.contains(&ChildOom), "{faults:?}");
    }
}

#[test]
fn a_dead_pause_process_is_named_by_a_driver_that_sees_only_the_end() {
    for on_term in [None, Some(0)] {
        let exit = play(on_term, &[(3300, Fault::KillPause)], || false).1.status().exit;
        assert_eq!(exit.unwrap().cause.as_str(), "anchor_died");
    }
}

#[test]
fn what_a_silent_node_hides_is_unknown() {
    use Fault::*;
    for (faults, is_watched, cause) in [
        (&[(1000, CutOff), (70_000, Purge)][..], true, "unknown"),
        (&[(2000, CutOff), (4800, Oom), (45_900, Stop), (48_600, Purge)], true, "unknown"),
        (&[(45_900, Stop), (48_600, Purge)], true, "requested"),
        (&[(1000, CutOff), (85_000, Heal)], true, "node_lost"),
        (&[(1000, CutOff), (85_000, Heal)], false, "unknown"),
        (&[(1000, Taint)], true, "evicted"),
        (&[(1000, CutOff), (3500, KillPause), (20_000, Heal)], false, "anchor_died"),
    ] {
        let exit = play(None, faults, || is_watched).1.status().exit;
        assert_eq!(exit.unwrap().cause.as_str(), cause, "{faults:?}");
    }
}

#[test]
fn a_silent_node_gives_unknown_until_it_speaks() {
    let silent = [(1000, Fault::CutOff), (55_000, Fault::HostKill)];
    let status = play(None, &silent, || true).1.status();
    assert_eq!((status.phase, status.exit), (Phase::Unknown, None));
    assert_eq!(status.last_known.unwrap().phase, Phase::Running);
    assert!(play(None, &[(1000, Fault::CutOff), (55_000, Fault::Heal)], || true).1.status().ready);
}

#[test]
fn no_history_gives_a_wrong_cause() {
    use Fault::*;
    let kinds = [
        Exit(0),
        Exit(1),
        Exit(137),
        Exit(143),
        HostKill,
        Oom,
        ChildOom,
        Stop,
        Delete,
        ForceDelete,
        Evict,
        KubeletEvict,
        KillPause,
        KillShim,
        CutOff,
        Heal,
        RemoveNode,
        Purge,
    ];
    let count = std::env::var("HISTORIES").map_or(1500, |count| count.parse().unwrap());
    let (mut named, mut wrong) = (0, Vec::new());
    for seed in 0..count {
        let (mut random, mut at) = (fastrand::Rng::with_seed(seed), 0);
        let faults = Vec::from_iter((0..random.usize(1..=4)).map(|_| {
            let longest = random.choice([10, 40, 200, 900]).unwrap();
            at += random.i64(1..=longest) * 100;
            (at, random.choice(kinds).unwrap())
        }));
        let (on_term, share) = (
            random.choice([None, Some(0), Some(143)]).unwrap(),
            random.choice([0, 5, 10]).unwrap(),
        );
        let (world, record) = play(on_term, &faults, || random.u8(..10) < share);
        let Some(exit) = record.status().exit else { continue };
        let cause = exit.cause.as_str();
        named += u64::from(cause != "unknown");
        if !true_causes(&world, &faults).contains(&cause) {
            wrong.push(format!(
                "{seed}: {cause} for {faults:?} {on_term:?} {share}: {:?}",
                world.death
            ));
        }
        assert!(exit.code.is_none() || exit.code == world.death.map(|death| death.code), "{seed}");
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(named > count / 3, "only {named} causes were named");
}

/// What ended the task, and whatever else was ending its Pod by then. A 137 after a child's OOM kill
/// gives the very Pod that an OOM kill of the task does.
fn true_causes(world: &World, faults: &[(i64, Fault)]) -> Vec<&'static str> {
    let died_at = world.death.map_or(i64::MAX, |death| death.at);
    let under_way =
        faults.iter().filter(|(at, _)| at - RESOLUTION < died_at).filter_map(|(_, fault)| {
            Some(match fault {
                Fault::Stop => "requested",
                Fault::Delete | Fault::ForceDelete | Fault::Purge => "external_request",
                Fault::Evict | Fault::KubeletEvict => "evicted",
                Fault::KillPause => "anchor_died",
                _ => return None,
            })
        });
    let doom = world.doom.filter(|(at, _)| at - RESOLUTION < died_at).map(|(_, cause)| cause);
    let lost = world.is_given_up.then_some("node_lost");
    let like_oom = world.death.filter(|death| world.had_child_oom && death.code == 137);
    let known = [Some("unknown"), world.death.map(|death| death.cause), doom, lost];
    let known = known.into_iter().chain([like_oom.map(|_| "oom_killed")]);
    known.flatten().chain(under_way).collect()
}

#[test]
fn a_pod_that_cannot_start_says_why_and_begins_no_run() {
    let container = |state| {
        json!({"containerStatuses": [{
            "name": "main", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state,
        }]})
    };
    let waiting =
        |reason| container(json!({"waiting": {"reason": reason, "message": "\u{1b}[2Jwhy"}}));
    let unschedulable =
        json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    let no_program =
        json!({"exitCode": 128, "reason": "StartError", "startedAt": "1970-01-01T00:00:00Z"});
    for (mut shown, phase, words) in [
        (waiting("ContainerCreating"), Phase::Starting, None),
        (waiting("ErrImagePull"), Phase::Starting, Some("ErrImagePull")),
        (waiting("InvalidImageName"), Phase::Starting, Some("InvalidImageName")),
        (json!({"conditions": [unschedulable]}), Phase::Starting, Some("Unschedulable")),
        (container(json!({"terminated": no_program})), Phase::Created, Some("StartError")),
        (json!({"phase": "Failed", "reason": "OutOfcpu"}), Phase::Created, Some("OutOfcpu")),
    ] {
        shown["phase"] = shown["phase"].as_str().unwrap_or("Pending").into();
        let (mut pod, mut record) = (World::new(None).pod, record());
        (pod["status"], pod["spec"]["nodeName"]) = (shown, Value::Null);
        record.reduce(Some(&sight(&pod)), time(100));
        let status = record.status();
        assert_eq!(
            (status.phase, status.run, status.conditions.len()),
            (phase, 0, words.iter().len())
        );
        for (condition, words) in status.conditions.iter().zip(words) {
            assert_eq!(condition.kind, ConditionKind::StartFailed);
            assert!(condition.message.contains(words) && !condition.message.contains('\u{1b}'));
        }
    }
}

#[test]
fn a_pod_that_makes_no_sense_is_not_believed() {
    for (pointer, value) in [
        ("/status", Value::Null),
        ("/status/phase", json!("Unknown")),
        ("/status/containerStatuses", json!([])),
        ("/status/containerStatuses/0/state", json!({"levitating": {}})),
        ("/status/containerStatuses/0/state", json!(7)),
    ] {
        let (mut pod, mut record) = (World::new(None).pod, record());
        record.reduce(Some(&sight(&pod)), time(100));
        *pod.pointer_mut(pointer).unwrap() = value;
        let (before, facts) = (record.clone(), PodFacts::read(&pod.to_string()).unwrap());
        record.reduce(Some(&sight(&pod)), time(200));
        assert!(
            record == before && before.attempt.unwrap().nonsense(&facts).is_some(),
            "{pointer}"
        );
    }
}

#[test]
fn an_intent_that_was_never_sent_outlasts_its_operation() {
    let mut record = record();
    let left = |record: &Record| record.unfinished().map(|own| own.request.operation);
    assert_eq!(left(&record), Some(Operation::Start));
    record.reduce(Some(&sight(&World::new(None).pod)), time(100));
    assert_eq!(left(&record), None);
    record.ask_to_end(&Request::new(Operation::Replace), None, time(200));
    assert_eq!(left(&record), Some(Operation::Start));
    record.want_stopped();
    assert_eq!(left(&record), Some(Operation::Stop));
}
