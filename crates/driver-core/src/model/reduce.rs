//! The reducer: how facts change a record.

use jiff::SignedDuration;
use sandbox_driver_api::{ConditionKind, Desired, Operation, Role, Signal};

use super::classify::classify;
use super::life::{Checked, Death, MISMATCH_AFTER, ProbeState, Report};
use super::record::Outage;
use super::{Answer, Context, Life, Member, Ping, Record, Sighting};
use crate::backend::{EventKind, RuntimeEvent, Snapshot, Task};
use crate::clock::{Moment, ms, signed};

/// A smaller change of the wall clock is within the slack of every comparison that uses it.
const CLOCK_STEP: SignedDuration = ms(20);
/// How long a signal usually takes from its intent to its task.
const IN_TRANSIT: SignedDuration = ms(100);
/// How stale `confirmed` may get, so that looks which find nothing new write nothing.
const CONFIRM_EVERY: SignedDuration = ms(30_000);

/// One round of questions about every member of a sandbox.
#[derive(Clone, Debug)]
pub(crate) struct Look {
    pub began: Moment,
    pub members: Vec<MemberLook>,
    /// A ping sent after the snapshots were taken and before the replays.
    pub ping: Option<Ping>,
    /// Whether an event stream has been connected since the last look.
    pub continuous: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct MemberLook {
    pub tag: String,
    /// The member's epoch when the look began.
    pub epoch: u64,
    pub reply: Reply,
    pub replay: Option<Vec<RuntimeEvent>>,
    /// What the kernel shows of its tasks, read after the reply came.
    pub sightings: Vec<Sighting>,
}

#[derive(Clone, Debug)]
pub(crate) enum Reply {
    Found(Box<Snapshot>),
    /// The runtime has no such container, or it is not the one that we made.
    Absent,
    /// No usable answer, and why.
    Failed(String),
}

impl MemberLook {
    fn snapshot(&self) -> Option<&Snapshot> {
        match &self.reply {
            Reply::Found(snapshot) => Some(snapshot),
            Reply::Absent | Reply::Failed(_) => None,
        }
    }

    fn sighting_of(&self, life: &Life) -> Option<&Sighting> {
        self.sightings.iter().find(|sighting| is_of(sighting, life))
    }

    /// The snapshot, if it shows a life that the member does not have yet.
    fn new_life(&self, member: &Member) -> Option<&Snapshot> {
        let snapshot = self.snapshot().filter(|snapshot| snapshot.life.is_some())?;
        let Some(life) = &member.life else { return Some(snapshot) };
        // A pid serves as a key, and may come round again after a reboot.
        let same_pid_again = !life.is_alive()
            && life.kernel.is_some()
            && self.sightings.iter().any(|sighting| {
                sighting.death.is_none()
                    && Some(sighting.proof.task.pid) == snapshot.pid
                    && !is_of(sighting, life)
            });
        (life.key != snapshot.life || same_pid_again).then_some(snapshot)
    }

    /// Whether the daemon must be asked more before this member can be judged.
    pub(crate) fn needs_evidence(&self, member: &Member) -> bool {
        let seems_dead = self.snapshot().is_none_or(|snapshot| !snapshot.task.is_alive());
        let life = member.life.as_ref();
        self.new_life(member).is_some()
            || life.is_some_and(|life| match &life.death {
                None => seems_dead || self.sighting_of(life).is_some_and(|s| s.death.is_some()),
                Some(death) => life.is_unsettled() || life.is_open() && death.checked.is_none(),
            })
    }

    /// Whether the runtime's record of requests is worth reading now.
    pub(crate) fn needs_replay(&self, member: &Member, now: Moment) -> bool {
        let life = member.life.as_ref();
        let superseded = self.new_life(member).is_some();
        let own_doing = life.iter().flat_map(|life| &life.asks).any(|ask| {
            (ask.stops || ask.signal == Signal::KILL) && now.since(ask.at) <= signed(ask.window)
        });
        match &self.reply {
            _ if own_doing && !superseded => false,
            Reply::Failed(_) => false,
            Reply::Found(snapshot) if snapshot.task.is_alive() => life.is_some_and(|life| {
                let given_up = life.contradicted_for() >= Some(MISMATCH_AFTER);
                (superseded || given_up) && (life.is_alive() || life.is_open())
            }),
            Reply::Found(_) | Reply::Absent => true,
        }
    }
}

fn is_of(sighting: &Sighting, life: &Life) -> bool {
    let seen = sighting.proof;
    match life.kernel {
        Some(known) => (known.proof.task, known.proof.boot) == (seen.task, seen.boot),
        None => life.pid == Some(seen.task.pid) && life.born.boot == seen.boot,
    }
}

impl Record {
    /// Notices a wall clock that was set, or a reboot.
    pub(crate) fn check_clock(&mut self, now: Moment) {
        if now.boot != self.clock.boot {
            // A power cut can lose the last observations, but not their published revisions.
            if let Some(status) = &mut self.status {
                std::sync::Arc::make_mut(status).revision += 1000;
            }
            self.clock = now;
        } else if now.step_since(self.clock).abs() > CLOCK_STEP {
            let unsure_for = now.step_since(self.clock).min(SignedDuration::ZERO).abs() + ms(5000);
            self.clock_doubt = self.clock_doubt.max(now.wall.checked_add(unsure_for).ok());
            self.clock = now;
        }
    }

    /// Takes in what the kernel shows of the members' tasks. A death counts at once.
    pub(crate) fn witness<'a>(&mut self, sightings: impl Fn(&Member) -> &'a [Sighting]) {
        let of = |member: &Member| {
            let life = member.life.as_ref()?;
            sightings(member).iter().find(|sighting| is_of(sighting, life)).copied()
        };
        let anchor_exiting =
            self.current.anchor().and_then(of).map(|seen| seen.exiting || seen.death.is_some());
        for member in &mut self.current.members {
            let (Some(seen), Some(life)) = (of(member), &mut member.life) else { continue };
            life.kernel.get_or_insert(Sighting { exiting: false, ..seen }).merge(&seen);
            if let Some(kernel) = seen.death {
                let death = life.die(&mut self.serial, kernel.at);
                if kernel.prompt && death.anchor_exiting.is_none() {
                    death.anchor_exiting = anchor_exiting;
                }
            }
        }
    }

    /// Takes in an event from the stream.
    pub(crate) fn hear(&mut self, event: &RuntimeEvent, at: Moment, instance: Option<&String>) {
        let concerned = |member: &&mut Member| member.container.as_ref() == Some(&event.container);
        if let Some(member) = self.current.members.iter_mut().find(concerned) {
            member.journal.add(event, at, true, instance);
        }
    }

    /// Takes in the outcome of a ping.
    pub(crate) fn pinged(&mut self, ping: &Ping) {
        for member in &mut self.current.members {
            member.journal.pinged(ping);
        }
    }

    /// Notes that a working event stream ended at `at`, and that the daemon was then gone.
    pub(crate) fn orphan(&mut self, at: Moment) {
        for life in self.current.members.iter_mut().filter_map(|member| member.life.as_mut()) {
            if life.is_alive() {
                life.orphaned.get_or_insert(at);
            }
        }
    }

    /// Takes in a look, and settles what can be settled. Returns false, and changes nothing, if
    /// a newer look got there first.
    pub(crate) fn observe(&mut self, look: &Look, cx: &Context) -> bool {
        let members = self.members();
        let current = |(member, seen): (&Member, &MemberLook)| {
            (&member.tag, member.epoch) == (&seen.tag, seen.epoch)
        };
        if members.len() != look.members.len() || !members.iter().zip(&look.members).all(current) {
            return false;
        }
        let sightings = |member: &Member| {
            let seen = look.members.iter().find(|seen| seen.tag == member.tag);
            seen.map_or(&[][..], |seen| &seen.sightings)
        };
        let before: Vec<_> = members.iter().map(Member::outline).collect();
        let was_continuous = look.continuous && self.outage().is_none();

        self.witness(sightings);
        for (member, seen) in self.current.members.iter_mut().zip(&look.members) {
            member.take_reply(seen, look, &mut self.serial, cx);
        }
        self.settle(cx);
        if self.take_new_lives(look, was_continuous, cx) {
            self.witness(sightings);
            for (member, seen) in self.current.members.iter_mut().zip(&look.members) {
                member.take_reply(seen, look, &mut self.serial, cx);
            }
            self.settle(cx);
        }

        let mut changed = false;
        for (member, before) in self.current.members.iter_mut().zip(before) {
            if member.outline() != before {
                member.epoch += 1;
                changed = true;
            }
        }
        let stale = cx.now.wall.duration_since(self.confirmed).abs() > CONFIRM_EVERY;
        // A watcher would have noticed an earlier outage, so what it knew held until now.
        let answered = self.outage().is_none();
        if answered && (changed || stale) || !answered && was_continuous {
            self.confirmed = cx.now.wall;
        }
        true
    }

    /// Names the cause of each death whose evidence is in, and ends the run with the last one.
    fn settle(&mut self, cx: &Context) {
        for index in 0..self.members().len() {
            let member = &self.members()[index];
            let Some(life) = member.life.as_ref().filter(|life| life.is_open()) else { continue };
            let Some(mut verdict) = classify(self, member, cx) else { continue };
            match &life.verdict {
                Some(unknown) if unknown.cause == verdict.cause => continue,
                Some(unknown) => verdict.at = unknown.at,
                None => {}
            }
            if let Some(life) = &mut self.current.members[index].life {
                life.verdict = Some(verdict);
            }
        }
        self.end_run();
    }

    fn end_run(&mut self) {
        let lives = self.current.workloads().filter_map(|member| member.life.as_ref());
        let ends = lives.filter(|life| life.run == self.run);
        let ends = ends.map(|life| Some((life.death.as_ref()?.serial, life.verdict.as_ref()?)));
        let Some(mut ends) = ends.collect::<Option<Vec<_>>>() else { return };
        ends.sort_by_key(|(serial, _)| *serial);
        let Some((_, last)) = ends.last() else { return };
        let mut exits = ends.iter().map(|(_, exit)| *exit);
        let operation = last.cause.request().map(|request| request.operation);

        let chosen = match &self.exit {
            Some(settled) => exits.find(|exit| exit.container == settled.container),
            None if operation == Some(Operation::Recover) => Some(*last),
            None => exits.find(|exit| exit.is_failure()).or(Some(*last)),
        };
        let Some(mut exit) = chosen.cloned() else { return };
        exit.gap_before = self.gap_before;
        if self.exit.is_none()
            && operation == Some(Operation::Kill)
            && self.pending.as_ref().is_none_or(|p| p.abandoned)
        {
            self.desired = Desired::Stopped;
        }
        self.acknowledged |= operation.is_some();
        self.exit = Some(exit);
    }

    /// Gives members the lives that the look found, once their old ones are accounted for.
    fn take_new_lives(&mut self, look: &Look, continuous: bool, cx: &Context) -> bool {
        let launching = self.pending.as_ref().is_some_and(|p| p.launching && !p.abandoned);
        if launching || self.is_unsettled() {
            return false;
        }
        let mut taken = false;
        for (index, seen) in look.members.iter().enumerate() {
            let member = &self.members()[index];
            let Some(snapshot) = seen.new_life(member) else { continue };
            if member.alive().is_some() {
                // The kernel still shows the old task. Workloads must not get ahead of the anchor.
                break;
            }
            let begins_run =
                member.role == Role::Workload && (self.run == 0 || self.exit.is_some());
            if begins_run {
                self.begin_run();
            }
            let life = self.new_life(index, snapshot, look, cx);
            let member = &mut self.current.members[index];
            let missed = member.journal.turn_to(&life, member.life.as_ref());
            let unannounced = !member.journal.of(&life).iter().any(|note| note.live);
            if begins_run {
                let ours = member.launched.is_some();
                self.gap_before =
                    missed || !ours && (!continuous || unannounced && !snapshot.task.is_alive());
            }
            (member.life, member.launched) = (Some(life), None);
            taken = true;
        }
        taken
    }

    fn begin_run(&mut self) {
        self.run += 1;
        self.last_exit = self.exit.take();
        self.acknowledged = false;
        // What was asked of one run is not done to the next.
        self.pending.take_if(|pending| {
            use Operation::{Recover, Restart, Start, Stop};
            let of_one_run = matches!(pending.request.operation, Stop | Restart | Recover | Start);
            of_one_run && pending.abandoned && !pending.launching
        });
    }

    fn new_life(&mut self, index: usize, snapshot: &Snapshot, look: &Look, cx: &Context) -> Life {
        let serial = self.next_serial();
        let member = &self.members()[index];
        let pid = snapshot.pid.or(member.launched.and_then(|launched| launched.pid));
        let started = look.members[index].sightings.iter().map(|seen| seen.proof.task);
        let started = started.filter(|task| Some(task.pid) == pid).map(|task| task.started).max();
        let stamps_trusted = snapshot.started_at > self.clock_doubt;
        let anchor = self.current.anchor().and_then(|anchor| anchor.life.as_ref());
        let anchor = anchor.filter(|anchor| {
            let by_kernel = anchor.kernel.zip(started).map(|(a, own)| a.proof.task.started > own);
            let by_stamps = stamps_trusted && anchor.started_at > snapshot.started_at;
            let came_later =
                by_stamps || by_kernel == Some(true) && anchor.born.boot == cx.now.boot;
            member.role == Role::Workload && (member.launched.is_some() || !came_later)
        });
        let remembered =
            look.members[index].replay.iter().flatten().any(|event| {
                event.kind == EventKind::Started && Some(event.at) >= snapshot.started_at
            });
        let began = snapshot.started_at.unwrap_or(cx.now.wall);
        let mut earlier_asks = member.life.iter().flat_map(|life| &life.asks);
        let crossed = member.launched.is_none()
            && earlier_asks.any(|ask| began.duration_since(ask.at.wall).abs() <= IN_TRANSIT);
        let under_this_daemon = snapshot.task.is_alive() || remembered;
        Life {
            serial,
            run: self.run,
            key: snapshot.life.clone(),
            pid,
            born: cx.now,
            started_at: snapshot.started_at,
            anchor: anchor.map(|anchor| anchor.serial),
            instance: look.instance().filter(|_| under_this_daemon).cloned(),
            stop_signal: snapshot.stop_signal.unwrap_or(Signal::TERM),
            paused: false,
            kernel: None,
            oom_flag: false,
            seen_stopping: None,
            denied: None,
            orphaned: None,
            asks: Vec::new(),
            crossed,
            death: None,
            verdict: None,
            detached: false,
            readiness: ProbeState::default(),
            liveness: ProbeState::default(),
        }
    }

    /// The first condition that makes the sandbox degraded, if any does.
    pub(crate) fn fault(&self) -> Option<ConditionKind> {
        let conditions = self.status.iter().flat_map(|status| &status.conditions);
        conditions.map(|condition| condition.kind).find(|kind| {
            !matches!(kind, ConditionKind::OomEvent | ConditionKind::RuntimeUnreachable)
        })
    }
}

impl Look {
    fn instance(&self) -> Option<&String> {
        match &self.ping.as_ref()?.answer {
            Answer::Serving(instance) => instance.as_ref(),
            Answer::Refused | Answer::Silent => None,
        }
    }
}

impl Life {
    fn die(&mut self, serial: &mut u64, seen: Moment) -> &mut Death {
        (self.paused, self.denied) = (false, None);
        self.death.get_or_insert_with(|| {
            *serial += 1;
            Death {
                serial: *serial,
                seen,
                report: None,
                contradicted: None,
                daemon: None,
                checked: None,
                anchor_exiting: None,
            }
        })
    }
}

impl Member {
    /// The part of a member that a stale snapshot could get wrong.
    fn outline(&self) -> impl PartialEq + use<> {
        let life = self.life.as_ref().map(|life| {
            (life.serial, life.paused, life.death.as_ref().is_some_and(|d| d.report.is_some()))
        });
        (self.absent, self.task_missing, self.outage.is_some(), life)
    }

    fn take_reply(&mut self, seen: &MemberLook, look: &Look, serial: &mut u64, cx: &Context) {
        let sighting = self.life.as_ref().and_then(|life| seen.sighting_of(life));
        let kernel_says_alive = sighting.is_some_and(|sighting| sighting.death.is_none());
        let superseded = seen.new_life(self).is_some();
        for event in seen.replay.iter().flatten() {
            self.journal.add(event, cx.now, false, look.instance());
        }
        if let Some(ping) = &look.ping {
            self.journal.pinged(ping);
        }

        if let Reply::Failed(why) = &seen.reply {
            let vouched = kernel_says_alive
                || self
                    .life
                    .as_ref()
                    .is_some_and(|life| life.kernel_death().is_some() && life.awaits_report());
            let outage = self.outage.get_or_insert_with(|| Outage {
                since: look.began,
                why: why.clone(),
                vouched,
            });
            outage.vouched = vouched;
        } else {
            self.outage = None;
            self.absent = seen.snapshot().is_none();
            if let Some(found) = seen.snapshot() {
                self.image_id.clone_from(&found.image_id);
                self.endpoints.clone_from(&found.endpoints);
            }
            self.task_missing = seen.snapshot().is_none_or(|found| found.task == Task::Missing);
        }

        let Some(life) = &mut self.life else { return };
        let own = seen.snapshot().filter(|found| !superseded && found.life.is_some());
        if let Some(found) = own {
            life.oom_flag |= found.oom;
            if found.stopping && life.seen_stopping.is_none() {
                life.seen_stopping = Some(cx.now);
            }
        }
        match (own.filter(|found| found.task.is_alive()), &mut life.death) {
            _ if self.outage.is_some() => {}
            (Some(found), None) => {
                (life.paused, life.denied) = (found.task == Task::Paused, None);
                life.orphaned.take_if(|since| look.began.since(*since).is_positive());
                life.outlive_asks(look.began);
            }
            (Some(_), Some(death)) => {
                if death.report.is_none() {
                    death.contradicted = Some(contradiction(death, look.began));
                }
            }
            (None, None) if kernel_says_alive => _ = life.denied.get_or_insert(cx.now),
            (None, _) => {
                let death = life.die(serial, cx.now);
                death.contradicted = None;
                death.report.get_or_insert(Report {
                    code: own.and_then(|found| found.code),
                    finished_at: own.and_then(|found| found.finished_at),
                    overwritten: own.is_none(),
                });
            }
        }
        if self.task_missing && life.verdict.is_some() && !life.is_open() {
            // Whatever task comes next is new, even if it gets the same key.
            life.key = None;
        }
        self.take_evidence(seen, look);
    }

    /// Notes how far the daemon could be questioned about a death.
    fn take_evidence(&mut self, seen: &MemberLook, look: &Look) {
        let (Some(life), Some(ping)) = (&self.life, &look.ping) else { return };
        let replay = seen.replay.as_deref().unwrap_or_default();
        let remembers = self.journal.of(life).iter().any(|note| {
            (note.live || note.kind == EventKind::Started)
                && replay.iter().any(|event| (event.kind, event.at) == (note.kind, note.at))
        });
        let same_daemon = match (&life.instance, look.instance()) {
            (Some(then), Some(now)) => then == now,
            _ => remembers,
        };
        // A request is logged after its signal is sent, but before the runtime admits the death.
        let complete = seen.replay.is_some()
            && (!life.awaits_report() || life.contradicted_for() >= Some(MISMATCH_AFTER));
        let open = life.is_open();
        if let Some(death) =
            self.life.as_mut().and_then(|life| life.death.as_mut()).filter(|_| open)
        {
            if death.report.is_some() || !ping.sent.since(death.seen).is_negative() {
                death.daemon.get_or_insert_with(|| ping.answer.clone());
            }
            if complete {
                death.checked.get_or_insert(Checked { same_daemon });
            }
        }
    }
}

/// When to say that the runtime last called a dead task alive. It stops moving once it is past
/// every limit, so that a stuck container causes no more writes.
fn contradiction(death: &Death, began: Moment) -> Moment {
    match death.contradicted {
        Some(earlier) if earlier.since(death.seen) > ms(60_000) => earlier,
        _ => began,
    }
}
