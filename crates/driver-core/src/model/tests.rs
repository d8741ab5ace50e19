//! Races as tables: facts go in, in a chosen order, and a status comes out.

use std::time::Duration;

use jiff::Timestamp;
use sandbox_driver_api::{
    ByteSize, ContainerId, ContainerSpec, Operation, Phase, Request, Role, SandboxId, SandboxSpec,
    Signal,
};

use super::windows::KILL_WINDOW;
use super::*;
use crate::backend::{EventKind, Labels, RuntimeEvent, RuntimeTraits, Snapshot, Task};
use crate::clock::{Moment, ms};

const KILLED: WaitStatus = WaitStatus::Signaled(Signal::KILL);
const KILL: EventKind = EventKind::Kill(Some(Signal::KILL));
const TERM: EventKind = EventKind::Kill(Some(Signal::TERM));

fn at(milliseconds: i64) -> Moment {
    Moment { wall: Timestamp::UNIX_EPOCH + ms(milliseconds), tick: milliseconds * 1000, boot: 1 }
}

fn snapshot(task: Task, started: i64) -> Snapshot {
    let mut snapshot = Snapshot::new(task, Labels::new());
    (snapshot.life, snapshot.started_at) = (Some(started.to_string()), Some(at(started).wall));
    snapshot.pid = task.is_alive().then_some(7);
    snapshot
}

fn event(kind: EventKind, time: i64) -> RuntimeEvent {
    RuntimeEvent::new(ContainerId::new("c"), kind, at(time).wall)
}

fn ping(time: i64, answer: Answer) -> Ping {
    Ping { sent: at(time), answer, took: Duration::ZERO }
}

/// One container with a memory limit, on a runtime like Docker, started at time 0.
struct Bench {
    record: Record,
    kernel_state: Option<KernelState>,
    log: Vec<RuntimeEvent>,
    daemon: Answer,
    deferring: bool,
    streaming_since: Option<Moment>,
}

impl Bench {
    fn new(witness: bool) -> Self {
        let spec = SandboxSpec::new("web", ContainerSpec::new("image").memory(ByteSize::mib(64)));
        let mut record = Record::new(SandboxId::new("s"), Generation::plan(1, spec), at(0));
        record.current.members[0].container = Some(ContainerId::new("c"));
        let proof = Proof {
            task: Process { pid: 7, started: 1 },
            monitor: Some(Process { pid: 6, started: 1 }),
            boot: 1,
            pid_namespace: 1,
        };
        let (kernel_state, daemon) =
            (witness.then(|| KernelState::new(proof)), Answer::Serving(Some("first".into())));
        let mut bench = Self {
            record,
            kernel_state,
            log: Vec::new(),
            daemon,
            deferring: false,
            streaming_since: Some(at(0)),
        };
        bench.observe(0, Some(snapshot(Task::Running, 0)));
        bench
    }

    fn gather(&self, time: i64, found: Option<Snapshot>) -> Observation {
        let member = &self.record.members()[0];
        let observation = MemberObservation {
            tag: member.tag.clone(),
            epoch: member.epoch,
            replay: found.is_some().then(|| self.log.clone()),
            reply: found.map_or(Reply::Failed("down".into()), |found| Reply::Found(found.into())),
            kernel_states: self.kernel_state.into_iter().collect(),
        };
        let ping = Some(ping(time, self.daemon.clone()));
        Observation {
            began: at(time),
            members: vec![observation],
            ping,
            continuous: true,
            known_instance: None,
        }
    }

    fn context(&self, now: Moment, began: Moment) -> Context {
        let traits = RuntimeTraits {
            restart_ends_tasks: true,
            kills_orphans: true,
            records_kills: true,
            records_stops: true,
            reports_oom: true,
            reaps_monitors: true,
            signals_through_monitor: true,
        };
        let (deferring, watch) = (self.deferring, WatchState::Synced);
        let streaming_since = self.streaming_since;
        Context { now, began, traits, same_clock: true, deferring, watch, streaming_since }
    }

    fn apply(&mut self, time: i64, observation: &Observation) -> Reduced {
        let applied = self.record.reduce(observation, &self.context(at(time), observation.began));
        self.record.publish(at(time));
        applied
    }

    fn observe(&mut self, time: i64, found: Option<Snapshot>) -> Option<Moment> {
        match self.apply(time, &self.gather(time, found)) {
            Reduced::Applied { deadline } => deadline,
            Reduced::Stale => panic!("the observation is stale"),
        }
    }

    fn record_event(&mut self, kind: EventKind, time: i64) {
        self.log.push(event(kind, time));
        self.record.record_event(&event(kind, time), at(time), Some(&"first".into()));
    }

    /// Stores an intent that the runtime has not confirmed.
    fn intend(&mut self, operation: Operation, signal: Signal, time: i64) -> &mut SignalIntent {
        let (request, stops) = (Request::new(operation), operation == Operation::Stop);
        let window = KILL_WINDOW + Duration::from_secs(if stops { 10 } else { 0 });
        let intent = SignalIntent {
            serial: 99,
            request,
            signal,
            at: at(time),
            window,
            stops,
            forced: false,
            sent: false,
            outlived: false,
            caller: None,
            answered: None,
            inherited: false,
        };
        let task = self.record.current.members[0].task.as_mut().unwrap();
        task.add_intent(intent);
        task.intents.last_mut().unwrap()
    }

    fn signal(&mut self, operation: Operation, signal: Signal, time: i64) {
        let serial = self.intend(operation, signal, time).serial;
        let task = self.record.current.members[0].task.as_mut().unwrap();
        task.conclude(serial, Outcome::Reached, at(time));
        self.record_event(EventKind::Kill(Some(signal)), time);
    }

    fn kernel_sees(&mut self, time: i64, wait: WaitStatus, oom: Option<bool>) {
        let death =
            KernelDeath { prompt: true, wait: Some(wait), oom, ..KernelDeath::unwatched(at(time)) };
        self.kernel_state.iter_mut().for_each(|kernel_state| kernel_state.death = Some(death));
    }

    /// The task dies, and the runtime is asked until every wait has run out.
    fn dies(&mut self, time: i64, wait: WaitStatus, oom: impl Into<Option<bool>>) -> &'static str {
        self.kernel_sees(time, wait, oom.into());
        let mut exited = snapshot(Task::Exited, 0);
        exited.finished_at = Some(at(time).wall);
        exited.code = Some(match wait {
            WaitStatus::Exited(code) => code,
            WaitStatus::Signaled(signal) => signal.exit_code(),
        });
        self.observe(time + 10, Some(exited.clone()));
        self.observe(time + 3500, Some(exited));
        self.cause()
    }

    fn cause(&self) -> &'static str {
        self.record.exit.as_ref().map_or("unsettled", |exit| exit.cause.as_str())
    }

    fn phase(&self) -> Phase {
        self.record.status.as_ref().unwrap().phase
    }
}

#[test]
fn an_exit_code_is_never_a_cause() {
    for (wait, with_witness, without) in [
        (WaitStatus::Exited(0), "exited", "exited"),
        (WaitStatus::Exited(128), "exited", "exited"),
        (WaitStatus::Exited(137), "exited", "unknown"),
        (WaitStatus::Exited(143), "exited", "unknown"),
        (KILLED, "signaled", "unknown"),
    ] {
        assert_eq!(Bench::new(true).dies(5000, wait, false), with_witness, "{wait:?}");
        assert_eq!(Bench::new(false).dies(5000, wait, false), without, "{wait:?}");
    }
}

#[test]
fn the_kernel_settles_a_cause_alone_only_if_it_names_a_stranger_and_nobody_had_asked() {
    let sent = |signal, origin, name: &str| Sent {
        signal,
        at: at(4999),
        origin,
        pid: 50,
        uid: 0,
        name: Sent::pad(name.as_bytes()),
    };
    let stranger = Some(sent(Signal::KILL, Origin::Process, "bash"));
    let nothing: fn(&mut Bench) = |_| {};
    for (fatal, relayed, before, cause) in [
        (stranger, None, nothing, "signaled"),
        (None, None, nothing, "unsettled"),
        (Some(sent(Signal::KILL, Origin::Monitor, "bash")), None, nothing, "unsettled"),
        (Some(sent(Signal::KILL, Origin::Process, "dockerd")), None, nothing, "unsettled"),
        (Some(sent(Signal::KILL, Origin::Process, "runc")), None, nothing, "unsettled"),
        (stranger, Some(sent(Signal::TERM, Origin::Monitor, "runc")), nothing, "unsettled"),
        // A stop may have begun before the stream did.
        (stranger, None, |bench| bench.streaming_since = Some(at(1000)), "unsettled"),
        (stranger, None, |bench| bench.streaming_since = None, "unsettled"),
        (stranger, None, |bench| bench.record_event(TERM, 4000), "unsettled"),
        (
            stranger,
            None,
            |bench| _ = bench.intend(Operation::Kill, Signal::KILL, 4000),
            "unsettled",
        ),
    ] {
        let mut bench = Bench::new(true);
        before(&mut bench);
        bench.kernel_sees(5000, KILLED, Some(false));
        let mut seen = [bench.kernel_state.unwrap()];
        seen[0].death.iter_mut().for_each(|death| (death.fatal, death.relayed) = (fatal, relayed));

        bench.record.witness_death(&seen[0].proof, at(5000));
        bench.record.publish(at(5000));
        assert_eq!(bench.phase(), Phase::Stopping);
        bench.record.witness(|_| &seen);
        // However late it is, no wait for the runtime has run out before that was asked.
        bench.record.settle_by_kernel(&bench.context(at(50_000), at(50_000)));
        assert_eq!(bench.cause(), cause, "{fatal:?} {relayed:?}");
        assert_eq!(bench.record.is_ahead_of_runtime(), cause == "signaled");
    }
}

#[test]
fn a_death_takes_its_turn_unless_it_follows_a_signal_of_the_drivers() {
    for (signaled, takes_turns) in [(None, true), (Some(1000), true), (Some(89_000), false)] {
        let mut bench = Bench::new(true);
        signaled.into_iter().for_each(|time| bench.signal(Operation::Kill, Signal::HUP, time));
        assert!(!bench.record.takes_turns());
        bench.record.witness_death(&bench.kernel_state.unwrap().proof, at(90_000));
        assert_eq!(bench.record.takes_turns(), takes_turns, "{signaled:?}");
    }
}

#[test]
fn a_request_explains_only_a_death_that_it_could_have_caused() {
    for (operation, signal, died, wait, cause) in [
        (Operation::Kill, Signal::TERM, 1500, WaitStatus::Exited(0), "requested"),
        (Operation::Kill, Signal::TERM, 3500, WaitStatus::Exited(0), "unknown"),
        (Operation::Kill, Signal::TERM, 3500, WaitStatus::Exited(7), "exited"),
        (Operation::Kill, Signal::TERM, 90_000, WaitStatus::Exited(0), "exited"),
        (Operation::Kill, Signal::HUP, 1500, KILLED, "signaled"),
        (Operation::Kill, Signal::KILL, 9000, KILLED, "requested"),
        (Operation::Stop, Signal::TERM, 9000, KILLED, "requested"),
        (Operation::Stop, Signal::TERM, 90_000, KILLED, "signaled"),
    ] {
        let mut bench = Bench::new(true);
        bench.signal(operation, signal, 1000);
        assert_eq!(
            bench.dies(died, wait, false),
            cause,
            "{operation} with {signal}, dead at {died}"
        );
    }
}

#[test]
fn a_request_explains_a_death_for_as_long_as_the_runtime_may_be_at_it() {
    for (caller, logged, cause) in [
        (Some("waiting"), true, "requested"),
        (None, true, "unknown"),
        // The runtime's record is whole, so the request never got there.
        (None, false, "signaled"),
    ] {
        let mut bench = Bench::new(true);
        bench.intend(Operation::Kill, Signal::KILL, 1000).caller = caller.map(str::to_owned);
        if logged {
            bench.record_event(KILL, 9000);
        }
        assert_eq!(bench.dies(9000, KILLED, false), cause, "{caller:?}, logged: {logged}");
    }
}

#[test]
fn a_late_request_is_not_taken_for_a_strangers_in_the_next_run() {
    let mut bench = Bench::new(true);
    bench.intend(Operation::Kill, Signal::KILL, 1000);
    assert_eq!(bench.dies(1100, WaitStatus::Exited(7), false), "exited");
    bench.kernel_state = None;
    bench.observe(6000, Some(snapshot(Task::Running, 5900)));
    bench.record_event(KILL, 9000);
    let mut killed = snapshot(Task::Exited, 5900);
    (killed.code, killed.finished_at) = (Some(137), Some(at(9000).wall));
    bench.observe(9010, Some(killed.clone()));
    bench.observe(13_000, Some(killed));
    assert_eq!((bench.record.run, bench.cause()), (2, "unknown"));
}

#[test]
fn a_wait_does_not_run_out_while_the_driver_is_frozen() {
    let mut bench = Bench::new(false);
    let mut killed = snapshot(Task::Exited, 0);
    (killed.code, killed.finished_at) = (Some(137), Some(at(1000).wall));
    bench.observe(1010, Some(killed.clone()));
    let before_the_freeze = bench.gather(1020, Some(killed.clone()));
    assert_ne!(bench.apply(20_000, &before_the_freeze), Reduced::Stale);
    assert_eq!(bench.cause(), "unsettled");
    bench.record_event(EventKind::Oom, 1030);
    bench.observe(20_010, Some(killed));
    assert_eq!(bench.cause(), "oom_killed");
}

#[test]
fn a_runtimes_silence_does_not_rule_out_an_oom_kill() {
    let mut bench = Bench::new(true);
    assert_eq!(bench.dies(5000, KILLED, None), "unknown");
}

#[test]
fn a_step_of_the_clock_spoils_only_the_causes_near_it() {
    const WEEK: i64 = 7 * 24 * 3_600_000;
    for (step, died, cause) in [
        (-WEEK, 3000, "unknown"),
        (-WEEK, 60_000, "external_request"),
        (WEEK, 3000, "external_request"),
    ] {
        let stepped = |time| Moment { wall: at(time + step).wall, ..at(time) };
        let mut bench = Bench::new(true);
        bench.record.check_clock(stepped(1000));
        bench.record.record_event(&event(KILL, died + step), stepped(died), Some(&"first".into()));
        bench.kernel_sees(died, KILLED, Some(false));
        let death = bench.kernel_state.as_mut().and_then(|seen| seen.death.as_mut()).unwrap();
        death.at = stepped(died);
        let mut killed = snapshot(Task::Exited, 0);
        (killed.code, killed.finished_at) = (Some(137), Some(stepped(died).wall));
        bench.observe(died + 10, Some(killed.clone()));
        bench.observe(died + 3500, Some(killed));
        assert_eq!(bench.cause(), cause, "a step of {step} ms, dead at {died}");
    }
}

#[test]
fn a_task_that_is_lost_with_its_monitor_and_the_daemon_shows_no_restart() {
    let mut bench = Bench::new(true);
    bench.kernel_sees(1000, KILLED, Some(false));
    let monitor =
        MonitorDeath { at: at(999), order: Order::Before, killed: Some(true), killer: None };
    bench.kernel_state.iter_mut().for_each(|seen| seen.monitor_death = Some(monitor));
    bench.daemon = Answer::Refused;
    bench.observe(1010, None);
    bench.observe(40_000, None);
    assert_eq!(bench.cause(), "unknown");
}

#[test]
fn behind_a_socket_that_hangs_only_the_trace_shows_that_no_daemon_asked() {
    let (signal, origin, name) = (Signal::TERM, Origin::Monitor, Sent::pad(b"runc"));
    let stop = Sent { signal, at: at(4900), origin, pid: 9, uid: 0, name };
    for (code, traced_since, relayed, cause) in [
        (7, Some(500), None, "exited"),
        (0, Some(500), None, "unknown"),
        // A slow daemon starts and stops it, and its handler exits with 7.
        (7, Some(500), Some(stop), "unknown"),
        (7, Some(4950), None, "unknown"),
        (7, None, None, "unknown"),
    ] {
        let mut bench = Bench::new(true);
        bench.record.orphan(at(1000));
        bench.daemon = Answer::Silent;
        bench.kernel_sees(5000, WaitStatus::Exited(code), Some(false));
        let death = bench.kernel_state.as_mut().and_then(|seen| seen.death.as_mut()).unwrap();
        (death.monitor_lingered, death.relayed) = (true, relayed);
        death.traced_since = traced_since.map(at);
        bench.observe(5600, None);
        bench.observe(40_000, None);
        assert_eq!(bench.cause(), cause, "{code}, traced since {traced_since:?}, {relayed:?}");
    }
}

#[test]
fn a_kill_with_no_signal_on_record_counts_only_if_an_oci_runtime_may_have_sent_the_fatal_one() {
    for (name, cause) in [
        ("runc", "external_request"),
        ("memfd:crun_clon", "external_request"),
        ("3", "external_request"),
        ("earlyoom", "unknown"),
    ] {
        let mut bench = Bench::new(true);
        bench.record_event(EventKind::Kill(None), 5000);
        bench.kernel_sees(5000, KILLED, Some(false));
        let (signal, origin, padded) = (Signal::KILL, Origin::Process, Sent::pad(name.as_bytes()));
        let death = bench.kernel_state.as_mut().and_then(|seen| seen.death.as_mut()).unwrap();
        death.fatal = Some(Sent { signal, at: at(5000), origin, pid: 9, uid: 0, name: padded });
        bench.observe(5001, None);
        assert_eq!(bench.dies(5000, KILLED, false), cause, "{name}");
    }
}

#[test]
fn an_oom_kill_counts_only_if_it_coincides_with_a_sigkill() {
    for (witness, event_at, wait, cause) in [
        (false, 4990, KILLED, "oom_killed"),
        (false, 1000, KILLED, "unknown"),
        (false, 4990, WaitStatus::Exited(0), "exited"),
        (true, 4990, WaitStatus::Exited(137), "exited"),
    ] {
        let mut bench = Bench::new(witness);
        bench.record_event(EventKind::Oom, event_at);
        assert_eq!(bench.dies(5000, wait, true), cause, "{wait:?} after an OOM at {event_at}");
    }
}

#[test]
fn a_slow_handlers_exit_is_not_its_own_while_the_end_of_a_stop_may_come_or_comes_late() {
    for (stopped, cause) in
        [(None, "exited"), (Some(6020), "external_request"), (Some(16_000), "unknown")]
    {
        let mut bench = Bench::new(true);
        bench.record_event(TERM, 1000);
        bench.record.pinged(&ping(1001, bench.daemon.clone()));
        bench.kernel_sees(6000, WaitStatus::Exited(1), Some(false));
        bench.record_event(EventKind::Died(Some(1)), 6010);
        let mut locked = bench.gather(12_000, None);
        locked.members[0].replay = Some(bench.log.clone());
        bench.apply(12_000, &locked);
        assert_eq!(bench.cause(), "unsettled");

        stopped.into_iter().for_each(|time| bench.record_event(EventKind::Stopped, time));
        let mut exited = snapshot(Task::Exited, 0);
        (exited.code, exited.finished_at) = (Some(1), Some(at(6000).wall));
        bench.observe(16_010, Some(exited.clone()));
        bench.observe(20_000, Some(exited));
        assert_eq!(bench.cause(), cause, "stopped at {stopped:?}");
    }
}

#[test]
fn a_shutdown_is_told_from_a_stop_by_the_first_ping_and_only_if_it_is_prompt() {
    let first = || Answer::Serving(Some("first".into()));
    for (answer, pinged, cause) in [
        (first(), 1001, "external_request"),
        (Answer::Refused, 1001, "runtime_restart"),
        (Answer::Silent, 1001, "runtime_restart"),
        (Answer::Refused, 4000, "unknown"),
    ] {
        let mut bench = Bench::new(false);
        bench.record_event(TERM, 1000);
        bench.record_event(EventKind::Stopped, 1050);
        bench.record.pinged(&ping(pinged, answer.clone()));
        (bench.daemon, bench.log) = (Answer::Serving(Some("second".into())), Vec::new());
        let mut exited = snapshot(Task::Exited, 0);
        (exited.code, exited.finished_at) = (Some(0), Some(at(1040).wall));
        bench.observe(5000, Some(exited.clone()));
        bench.observe(9000, Some(exited));
        assert_eq!(bench.cause(), cause, "{answer:?} at {pinged}");
    }
}

#[test]
fn an_exit_zero_across_an_unwatched_daemon_restart_is_unknown() {
    let mut bench = Bench::new(false);
    bench.daemon = Answer::Serving(Some("second".into()));
    assert_eq!(bench.dies(5000, WaitStatus::Exited(0), false), "unknown");
}

#[test]
fn a_late_snapshot_neither_ends_the_new_run_nor_revives_the_old() {
    let mut bench = Bench::new(false);
    let stale = bench.gather(900, Some(snapshot(Task::Running, 0)));
    bench.dies(1000, WaitStatus::Exited(7), false);
    assert_eq!(bench.apply(5000, &stale), Reduced::Stale);
    let stale = bench.gather(5100, Some(snapshot(Task::Exited, 0)));
    bench.observe(6000, Some(snapshot(Task::Running, 5900)));
    assert_eq!(bench.apply(6100, &stale), Reduced::Stale);
    assert_eq!((bench.phase(), bench.record.run), (Phase::Running, 2));
}

#[test]
fn a_death_shows_at_once_and_the_kernel_wins_over_the_runtime() {
    let mut bench = Bench::new(true);
    bench.kernel_sees(1000, KILLED, Some(false));
    bench.observe(1001, Some(snapshot(Task::Running, 0)));
    assert_eq!((bench.phase(), bench.cause()), (Phase::Stopping, "unsettled"));
    bench.observe(3000, Some(snapshot(Task::Running, 0)));
    assert_eq!((bench.phase(), bench.cause()), (Phase::Exited, "signaled"));
    assert!(bench.record.status.unwrap().has(sandbox_driver_api::ConditionKind::StateMismatch));
}

#[test]
fn a_sound_reading_of_a_later_anchor_does_not_clear_the_one_that_a_task_died_with() {
    for (anchor_alive, own_anchor, exiting) in
        [(true, true, Some(false)), (true, false, None), (false, false, None)]
    {
        let mut bench = Bench::new(true);
        let sound = bench.kernel_state;
        let mut anchor = bench.record.members()[0].clone();
        anchor.role = Role::Anchor;
        let task = anchor.task.as_mut().unwrap();
        if !anchor_alive {
            task.die(&mut bench.record.serial, at(200));
        }
        let members = &mut bench.record.current.members;
        members[0].task.as_mut().unwrap().anchor = own_anchor.then_some(task.serial);
        members.insert(0, anchor);

        bench.kernel_sees(100, KILLED, None);
        let dead = bench.kernel_state;
        bench.record.witness(|member| match member.role {
            Role::Anchor => sound.as_slice(),
            _ => dead.as_slice(),
        });
        let death = bench.record.members()[1].task.as_ref().unwrap().death.as_ref().unwrap();
        assert_eq!(death.anchor_exiting, exiting, "alive: {anchor_alive}, own: {own_anchor}");
    }
}

#[test]
fn unreachable_is_not_dead() {
    for (witness, phase) in [(true, Phase::Running), (false, Phase::Unknown)] {
        let mut bench = Bench::new(witness);
        bench.daemon = Answer::Refused;
        bench.observe(100_000, None);
        assert_eq!((bench.phase(), bench.cause()), (phase, "unsettled"));
    }
}

#[test]
fn a_one_shot_call_leaves_the_cause_to_a_watcher() {
    let mut bench = Bench::new(false);
    bench.deferring = true;
    assert_eq!(bench.dies(1000, KILLED, false), "unsettled");
}

#[test]
fn only_a_runtime_of_host_processes_is_witnessed() {
    let spec = sandbox_driver_api::SandboxSpec::new(
        "web",
        sandbox_driver_api::ContainerSpec::new("image"),
    );
    let on_host = |name| Generation::is_host_runtime(&spec.clone().runtime(name));
    assert_eq!(["crun", "/usr/bin/runc", "io.containerd.runc.v2"].map(on_host), [true; 3]);
    assert_eq!(["crun-vm", "io.containerd.urunc.v2", "/opt/runc/kata"].map(on_host), [false; 3]);
}

#[test]
fn following_the_deadlines_settles_a_death_as_its_window_closes_and_then_rests() {
    // Without the witness, code 137 under a memory limit waits for an OOM event that never comes.
    let mut bench = Bench::new(false);
    assert_eq!(bench.observe(4000, Some(snapshot(Task::Running, 0))), None);
    let mut exited = snapshot(Task::Exited, 0);
    (exited.code, exited.finished_at) = (Some(137), Some(at(5000).wall));
    let mut times = vec![5000];
    while let Some(deadline) = bench.observe(times[times.len() - 1], Some(exited.clone())) {
        assert_eq!(bench.cause(), "unsettled");
        times.push((deadline.tick + 999) / 1000);
    }
    assert_eq!(bench.cause(), "unknown");
    let (window, last) = (windows::TRAILING, ms(times[times.len() - 1] - 5000));
    assert!((window..window + deadlines::SOONEST).contains(&last), "{times:?}");
    assert!(times.len() < 20, "{times:?}");
}

#[test]
fn only_a_watcher_has_a_deadline_for_a_lease_or_a_silent_container() {
    let mut bench = Bench::new(true);
    assert_eq!(bench.observe(1000, None), Some(at(2000)));
    assert_eq!(bench.record.next_poll(at(1000), WatchState::Disconnected), None);
    let (holder, ttl) = (String::new(), Duration::from_secs(10));
    bench.record.lease = Some(Lease { holder, token: 1, renewed: at(1000), ttl });
    assert_eq!(bench.record.next_poll(at(1000), WatchState::Disconnected), Some(at(1500)));
    assert_eq!(bench.record.next_poll(at(1000), WatchState::Off), None);
}
