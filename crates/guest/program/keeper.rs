//! The keeper of one command. It is the subreaper of all the command's descendants, so it finds
//! those that leave their session, and it enforces the timeout whatever becomes of the server.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use crate::context::Context;
use crate::control::Control;
use crate::descendants;
use crate::job::{self, Detached};
use crate::launch::{Streams, launch};
use crate::leaders::Notes;
use crate::protocol::{Exit, Failure, KEPT_SECONDS, Message, Run, Subject};
use crate::sys::{self, POLLIN, Poll, Reaped};

/// How soon to look again for descendants, if no death prompts that.
const SWEEP_PERIOD: Duration = Duration::from_millis(20);

enum Ready {
    Child,
    Control(usize),
    Job(job::Part),
}

struct Keeper<'a> {
    notes: &'a Notes,
    leader: u32,
    children: File,
    /// Those who listen. A detached command may have any number.
    controls: Vec<Option<Control>>,
    /// For each `Kill` that is being carried out, who asked.
    killers: Vec<usize>,
    job: Option<Detached>,
    deadline: Option<Instant>,
    /// The leader's wait status, once it has been reaped.
    status: Option<i32>,
    timed_out: bool,
    /// What has been told of the end, and when.
    exit: Option<(Exit, Instant)>,
    is_forgotten: bool,
}

pub(crate) fn keep(
    context: &Context,
    run: &Run,
    stdio: Option<[OwnedFd; 3]>,
    mut control: Control,
) {
    match Keeper::start(context, run, stdio) {
        Err(failure) => control.send(&Message::Failed { failure }),
        Ok(mut keeper) => {
            control.send(&keeper.introduction());
            keeper.controls.push(Some(control));
            keeper.run();
        }
    }
}

impl<'a> Keeper<'a> {
    fn start(
        context: &'a Context,
        run: &Run,
        stdio: Option<[OwnedFd; 3]>,
    ) -> Result<Self, Failure> {
        let prepare = || {
            let children = sys::become_subreaper()?;
            if let Some(stdio) = stdio {
                return Ok((children, stdio, None));
            }
            let Streams { stdio, outputs, terminal, .. } = Streams::open(run)?;
            Ok((children, stdio, Some(Detached::new(context, run, outputs, terminal)?)))
        };
        let (children, stdio, job) =
            prepare().map_err(|error: io::Error| Failure::of(Subject::Guest, &error, b""))?;
        Ok(Self {
            notes: &context.notes,
            leader: launch(context, run, stdio)?,
            children,
            controls: Vec::new(),
            killers: Vec::new(),
            job,
            deadline: run.timeout_ms.map(|limit| Instant::now() + Duration::from_millis(limit)),
            status: None,
            timed_out: false,
            exit: None,
            is_forgotten: false,
        })
    }

    fn introduction(&self) -> Message {
        match &self.job {
            Some(job) => Message::Found { job: job.describe(self.leader, self.exit.map(|e| e.0)) },
            None => Message::Started { pid: self.leader },
        }
    }

    fn run(mut self) {
        loop {
            let is_childless = self.reap();
            let is_late = self.deadline.is_some_and(|deadline| deadline <= Instant::now());
            self.timed_out |= is_late && self.status.is_none();
            let mut is_killing = self.timed_out && self.exit.is_none() || !self.killers.is_empty();
            let beyond_reach = is_killing && !is_childless && self.kill();
            is_killing &= !is_childless && !beyond_reach;
            if !is_killing {
                self.report(beyond_reach);
            }
            let is_heard = self.controls.iter().any(Option::is_some);
            let kept = Duration::from_secs(KEPT_SECONDS);
            let wake = match (self.exit, &mut self.job) {
                _ if is_killing => Some(Instant::now() + SWEEP_PERIOD),
                (None, _) => self.deadline,
                // What the command has left running can be killed for as long as somebody listens.
                // After that the server inherits it.
                (Some(_), None) if is_childless || !is_heard => return,
                (Some(_), Some(job)) if !job.is_listed() && !is_heard => return,
                (Some((_, at)), Some(job)) if is_childless && job.is_listed() => {
                    job.rest();
                    if at.elapsed() >= kept {
                        job.withdraw();
                    }
                    Some(at + kept)
                }
                (Some(_), _) => None,
            };
            self.wait(wake.map(|at| at.saturating_duration_since(Instant::now())));
        }
    }

    /// Returns whether no child is left.
    fn reap(&mut self) -> bool {
        loop {
            match sys::reap() {
                Reaped::Ended { pid, status } if pid == self.leader => {
                    self.status.get_or_insert(status);
                    self.notes.send(std::process::id(), None);
                }
                Reaped::Ended { .. } | Reaped::Stopped { .. } => {}
                Reaped::Nothing => return false,
                Reaped::Childless => return true,
            }
        }
    }

    /// Returns whether it is hopeless.
    fn kill(&self) -> bool {
        // That is one step for the kernel, so no fork gets past it.
        let _ = self.signal(sys::SIGKILL);
        descendants::kill_all(std::process::id())
    }

    /// Once the leader is reaped, its number may become another's.
    fn signal(&self, number: i32) -> io::Result<()> {
        self.status.map_or_else(|| sys::kill_group(self.leader, number), |_| Ok(()))
    }

    /// Tells of an end, and of the kills that are done.
    fn report(&mut self, beyond_reach: bool) {
        if self.exit.is_none() && (self.status.is_some() || self.timed_out) {
            let exit = Exit { status: self.status, timed_out: self.timed_out, beyond_reach };
            self.exit = Some((exit, Instant::now()));
            self.job.iter_mut().for_each(Detached::seal);
            for control in self.controls.iter_mut().flatten() {
                control.send(&Message::Exited { exit });
            }
        }
        if self.is_forgotten && self.exit.is_some() {
            self.job.iter_mut().for_each(Detached::withdraw);
        }
        for killer in std::mem::take(&mut self.killers) {
            self.send(killer, &Message::Done { beyond_reach });
        }
    }

    fn send(&mut self, to: usize, message: &Message) {
        self.controls[to].iter_mut().for_each(|control| control.send(message));
    }

    fn wait(&mut self, limit: Option<Duration>) {
        let mut poll = Poll::new();
        poll.add(&self.children, POLLIN, Ready::Child);
        for (number, control) in self.controls.iter().enumerate() {
            control.iter().for_each(|control| poll.add(control, POLLIN, Ready::Control(number)));
        }
        if let Some(job) = &mut self.job {
            job.watch(|fd, events, part| poll.add(fd, events, Ready::Job(part)));
        }
        for ready in poll.wait(limit) {
            match ready {
                Ready::Child => drop(self.children.read(&mut [0; 128])),
                Ready::Control(number) => self.listen(number),
                Ready::Job(part) => {
                    if let Some(control) = self.job.as_mut().and_then(|job| job.serve(part)) {
                        self.admit(control);
                    }
                }
            }
        }
    }

    fn admit(&mut self, mut control: Control) {
        control.send(&self.introduction());
        self.exit.iter().for_each(|(exit, _)| control.send(&Message::Exited { exit: *exit }));
        let is_free = |at: &usize| self.controls[*at].is_none() && !self.killers.contains(at);
        match (0..self.controls.len()).find(is_free) {
            Some(free) => self.controls[free] = Some(control),
            None => self.controls.push(Some(control)),
        }
    }

    fn listen(&mut self, from: usize) {
        let Some(messages) = self.controls[from].as_mut().and_then(Control::receive) else {
            self.controls[from] = None;
            return;
        };
        for message in messages {
            match message {
                // The answers keep the order of the requests.
                Message::Signal { .. } if !self.killers.is_empty() => self.killers.push(from),
                Message::Signal { number } => {
                    let refused = self.signal(number).err().map(|error| error.kind());
                    let beyond_reach = refused == Some(io::ErrorKind::PermissionDenied);
                    self.send(from, &Message::Done { beyond_reach });
                }
                Message::Ping => self.send(from, &Message::Pong),
                Message::Kill { forget } => {
                    self.killers.push(from);
                    self.is_forgotten |= forget;
                }
                _ => {}
            }
        }
    }
}
