//! Running readiness and liveness probes. Their counts are in the record, so that drivers which
//! share a store share the work, and agree.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use sandbox_driver_api::{Check, ErrorKind, ExecRequest, Probe, Result, SandboxId};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::engine::{Engine, log_failure};
use super::excerpt::Excerpt;
use super::holds::candidate;
use crate::clock::{Moment, signed};
use crate::lock;
use crate::model::{Answer, Member, ProbeKind, Record, TaskRecord};
use crate::store::Durability;
use crate::witness::Connection;

/// Until a sandbox is first ready, it is checked at least this often.
const EAGER_PERIOD: Duration = Duration::from_millis(250);
/// Room for an HTTP status line.
const STATUS_LINE_BYTES: u64 = 1024;
/// How much of a command's output is kept as its answer.
const ANSWER_BYTES: usize = 512;

/// One probe of one live task.
struct Job {
    record: Arc<Record>,
    member: usize,
    kind: ProbeKind,
    probe: Probe,
    /// How long until it is due.
    wait: Duration,
}

fn jobs(record: &Arc<Record>, now: Moment) -> Vec<Job> {
    let mut jobs = Vec::new();
    for (index, member) in record.members().iter().enumerate() {
        let task = member.alive().filter(|task| !task.paused);
        let Some((task, spec)) = task.zip(record.current.container_spec(member)) else { continue };
        for kind in [ProbeKind::Readiness, ProbeKind::Liveness] {
            let (Some(probe), state) = (kind.of(spec), task.probe(kind)) else { continue };
            let young = now.since(task.born) < signed(probe.start_period + probe.period * 10);
            let eager = kind == ProbeKind::Readiness && !state.passed && state.passes == 0 && young;
            let period = if eager { probe.period.min(EAGER_PERIOD) } else { probe.period };
            let since = state.checked.map_or(period, |checked| now.since(checked).unsigned_abs());
            let wait = period.saturating_sub(since);
            jobs.push(Job {
                record: record.clone(),
                member: index,
                kind,
                probe: probe.clone(),
                wait,
            });
        }
    }
    jobs
}

impl Engine {
    /// Runs each probe that is due, once.
    pub(super) async fn run_due_probes(self: &Arc<Self>, id: &SandboxId) -> Result<()> {
        let due = jobs(&self.store.get(id)?, self.clock.now())
            .into_iter()
            .filter(|job| job.wait.is_zero());
        join_all(due.map(|job| self.probe(job))).await.into_iter().try_for_each(|ran| ran.map(drop))
    }

    /// Keeps the record's probes running for as long as it has a live task to probe.
    pub(super) fn start_probing(self: &Arc<Self>, record: &Arc<Record>) {
        if !jobs(record, self.clock.now()).is_empty()
            && lock(&self.probers).insert(record.id.clone())
        {
            self.spawn(self.clone().keep_probing(record.id.clone()));
        }
    }

    async fn keep_probing(self: Arc<Self>, id: SandboxId) {
        let mut running = FuturesUnordered::new();
        let mut busy = HashSet::new();
        loop {
            let jobs = {
                // Under the lock, `start_probing` either sees this task go or is seen by it.
                let mut probers = lock(&self.probers);
                let jobs = self.store.get(&id).map(|record| jobs(&record, self.clock.now()));
                let jobs = jobs.unwrap_or_default();
                if jobs.is_empty() && running.is_empty() {
                    probers.remove(&id);
                    return;
                }
                jobs
            };
            let mut pause = EAGER_PERIOD;
            for job in jobs {
                let key = (job.member, job.kind);
                if !job.wait.is_zero() {
                    pause = pause.min(job.wait);
                } else if busy.insert(key) {
                    let (engine, id) = (&self, &id);
                    running.push(async move {
                        let period = job.probe.period;
                        if log_failure(id, engine.probe(job).await) != Some(true) {
                            tokio::time::sleep(period.min(Duration::from_secs(1))).await;
                        }
                        key
                    });
                }
            }
            tokio::select! {
                Some(key) = running.next() => { busy.remove(&key); }
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    /// Runs one check and counts it. Returns false if it could not be run, which is no failure.
    async fn probe(self: &Arc<Self>, job: Job) -> Result<bool> {
        let Job { record, member, kind, probe, .. } = job;
        let member = &record.members()[member];
        let Some(task) = member.alive() else { return Ok(false) };
        let Some(result) = self.check(&record, member, task, &probe).await else {
            return Ok(false);
        };
        if result.is_err() {
            // The task may have died or been frozen, which is not the probe's to report.
            self.look(&record.id).await?;
        }
        let counted = self.change(&record.id, Durability::Observation, |record| {
            let current = record.task_mut(&member.tag, task.serial).filter(|now| {
                now.is_alive() && !now.paused && now.probe(kind).checked == task.probe(kind).checked
            });
            current
                .into_iter()
                .for_each(|task| task.probed(kind, &probe, result.clone(), self.clock.now()));
            Ok(())
        });
        counted.await.map(|_| true)
    }

    async fn check(
        self: &Arc<Self>,
        record: &Record,
        member: &Member,
        task: &TaskRecord,
        probe: &Probe,
    ) -> Option<Result<(), String>> {
        let late = || Err(format!("no answer within {:?}", probe.timeout));
        let (port, path) = match &probe.check {
            Check::Tcp(port) => (*port, None),
            Check::Http { port, path, .. } => (*port, Some(path)),
            Check::Exec(command) => {
                return self.check_command(record, member, command, probe).await;
            }
            _ => return None,
        };
        let (kernel, task) =
            (self.local_kernel().ok()?, candidate(self, record, member, task.pid?)?);
        let exchange = async {
            let answered = match (kernel.dial(&task, port).await.ok()?, path) {
                (Ok(connection), Some(path)) => get(connection, port, path).await,
                (connected, _) => connected.map(drop),
            };
            Some(answered.map_err(|error| format!("port {port}: {error}")))
        };
        tokio::time::timeout(probe.timeout, exchange).await.unwrap_or_else(|_| Some(late()))
    }

    async fn check_command(
        self: &Arc<Self>,
        record: &Record,
        member: &Member,
        command: &[String],
        probe: &Probe,
    ) -> Option<Result<(), String>> {
        let mut said = Excerpt::new(ANSWER_BYTES);
        let ran: Result<_> = async {
            let request = ExecRequest::new(command).timeout(probe.timeout);
            let exec = self.start_command(record, member, request).await?;
            said.read(exec.output).await?;
            exec.process.wait().await
        }
        .await;
        let end = match ran {
            Ok(Some(0)) => return Some(Ok(())),
            Ok(code) => format!("the command exited {}", code?),
            Err(error) if error.kind() == ErrorKind::StartFailed => error.to_string(),
            Err(error) if error.kind() == ErrorKind::Timeout => {
                let serving = matches!(
                    self.ping(super::look::FOLLOW_UP_TIMEOUT).await.answer,
                    Answer::Serving(_)
                );
                serving.then(|| format!("no answer within {:?}", probe.timeout))?
            }
            Err(_) => return None,
        };
        let said = said.lines().join(" | ");
        Some(Err(if said.is_empty() { end } else { format!("{end}: {said}") }))
    }
}

async fn get(mut connection: Connection, port: u16, path: &str) -> io::Result<()> {
    let request = format!(
        "GET {path} HTTP/1.1\r\nHost: localhost:{port}\r\nUser-Agent: sandbox-driver\r\nConnection: close\r\n\r\n"
    );
    connection.write_all(request.as_bytes()).await?;
    let (mut reply, mut head) = (connection.take(STATUS_LINE_BYTES), Vec::new());
    loop {
        let ended = reply.read_buf(&mut head).await? == 0;
        let mut response = httparse::Response::new(&mut []);
        // Only the status matters, and it is filled in whatever becomes of the headers.
        let parsed = response.parse(&head);
        match response.code {
            Some(200..400) => return Ok(()),
            Some(code) => return Err(io::Error::other(format!("HTTP status {code}"))),
            None if ended || parsed.is_err() => {
                return Err(io::Error::other("the reply is not HTTP"));
            }
            None => {}
        }
    }
}
