//! A command through the runtime's own exec, where there is no guest, and ending it where the runtime
//! cannot.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, stream};
use sandbox_driver_api::{
    ContainerId, Error, ErrorKind, Exec, ExecProcess, ExecRequest, OutputStream, Result,
    TerminalSize,
};
use tokio::sync::watch;

use crate::DriverConfig;
use crate::backend::{Spawned, SpawnedProcess};
use crate::driver::link::Link;
use crate::driver::records::Records;
use crate::driver::spawner::Spawner;
use crate::model::deadlines::{LAST_CHECK, LAST_OUTPUT};
use crate::model::{Member, Record};
use crate::timeout::in_time;
use crate::witness::Candidate;

/// In the environment of each command, so that its processes can be found from inside.
const MARK: &str = "SANDBOX_EXEC_ID";
/// Kills every process whose environment holds `$0`, until none is left.
const KILL_MARKED: &str = r#"command -v grep >/dev/null || exit 127
while found=$(grep -ls "$0" /proc/[0-9]*/environ); [ -n "$found" ]; do
    for file in $found; do file=${file#/proc/}; kill -9 "${file%/*}"; done
done; exit 0"#;

/// A command, and what it takes to kill it.
struct Process {
    link: Arc<Link>,
    container: ContainerId,
    /// Whether its pid is a process of the host's kernel.
    on_host: bool,
    command: Arc<dyn SpawnedProcess>,
    mark: String,
    user: Option<String>,
    /// Set when its time has run out, and then to the outcome of killing it.
    expiry: watch::Sender<Expiry>,
    /// Completes once the container's task has ended.
    orphaned: Shared<BoxFuture<'static, ()>>,
}

#[derive(Clone)]
enum Expiry {
    Pending,
    /// It ended in time.
    Needless,
    Killing,
    Killed(Error),
}

/// Waits for the end of the member's present task.
pub(super) fn end_of(
    records: &Records,
    record: &Record,
    member: &Member,
) -> impl Future<Output = ()> + use<> {
    let (store, id, tag) = (records.store().clone(), record.id.clone(), member.tag.clone());
    let serial = member.alive().map(|task| task.serial);
    async move {
        let mut changes = store.changes();
        let is_alive = |record: Arc<Record>| {
            record.tagged(&tag).and_then(Member::alive).map(|task| task.serial) == serial
        };
        while store.get(&id).is_ok_and(is_alive) && changes.changed().await.is_ok() {}
    }
}

/// Starts commands through the runtime.
#[derive(Clone)]
pub(super) struct RuntimeExec {
    pub link: Arc<Link>,
    pub records: Records,
    pub spawner: Spawner,
    pub config: Arc<DriverConfig>,
}

impl RuntimeExec {
    /// Starts a command. Its time limit runs from when the runtime has taken it on.
    pub(super) async fn start(
        &self,
        record: &Record,
        member: &Member,
        request: ExecRequest,
    ) -> Result<Exec> {
        let container = member.existing()?;
        let mark = uuid::Uuid::new_v4().simple().to_string();
        let request = request.env(MARK, &mark);
        let starting = self.link.backend().spawn(container, &request);
        let Spawned { stdin, output, process } =
            in_time(self.config.operation_timeout, starting).await?;
        let process = Arc::new(Process {
            link: self.link.clone(),
            container: container.clone(),
            on_host: self.link.is_on_host(record, member),
            command: process,
            mark,
            user: request.user,
            expiry: watch::Sender::new(Expiry::Pending),
            orphaned: end_of(&self.records, record, member).boxed().shared(),
        });
        let output = until_orphaned(output, process.clone());
        let Some(limit) = request.timeout else { return Ok(Exec::new(stdin, output, process)) };
        self.spawner.spawn(process.clone().enforce(limit));
        let (cut, last) = (process.clone(), process.clone());
        let output = output.take_until(async move { cut.expired().await });
        let verdict = stream::once(async move { last.in_time().await.err().map(Err) });
        Ok(Exec::new(stdin, output.chain(verdict.filter_map(std::future::ready)).boxed(), process))
    }
}

/// Ends the output with an error if it falls silent for good.
fn until_orphaned(output: OutputStream, process: Arc<Process>) -> OutputStream {
    let next = async |state: Option<(OutputStream, Arc<Process>)>| {
        let (mut output, process) = state?;
        tokio::select! {
            biased;
            piece = output.next() => Some((piece?, Some((output, process)))),
            () = process.given_up() => {
                let error = Error::runtime("the container ended, and the output broke off");
                Some((Err(error.with_outcome_unknown()), None))
            }
        }
    };
    stream::unfold(Some((output, process)), next).fuse().boxed()
}

impl Process {
    async fn given_up(&self) {
        self.orphaned.clone().await;
        tokio::time::sleep(LAST_OUTPUT).await;
    }

    async fn enforce(self: Arc<Self>, limit: Duration) {
        let mut expiry = self.expiry.subscribe();
        if tokio::time::timeout(limit, expiry.changed()).await.is_ok() {
            return;
        }
        // A caller who is still reading has not asked whether it ended.
        if let Ok(Ok(_)) = tokio::time::timeout(LAST_CHECK, self.command.wait()).await {
            return;
        }
        let pending = |expiry: &mut Expiry| {
            matches!(expiry, Expiry::Pending).then(|| *expiry = Expiry::Killing).is_some()
        };
        if self.expiry.send_if_modified(pending) {
            let left = self.kill().await.err().map(|error| format!(", and may still run: {error}"));
            let message =
                format!("the command did not end within {limit:?}{}", left.unwrap_or_default());
            self.expiry.send_replace(Expiry::Killed(
                Error::new(ErrorKind::Timeout, message).with_outcome_unknown(),
            ));
        }
    }

    /// Waits until the command has been killed for taking too long.
    async fn expired(&self) -> Error {
        let mut expiry = self.expiry.subscribe();
        loop {
            if let Expiry::Killed(error) = &*expiry.borrow_and_update() {
                return error.clone();
            }
            // The sender is in `self`, so the wait cannot fail.
            let _ = expiry.changed().await;
        }
    }

    /// Fails if the command's time has run out.
    async fn in_time(&self) -> Result<()> {
        let late = matches!(*self.expiry.borrow(), Expiry::Killing | Expiry::Killed(_));
        if late { Err(self.expired().await) } else { Ok(()) }
    }

    /// For a driver that cannot signal the host's processes. It needs `sh` and `grep` in the image.
    async fn kill_from_inside(&self) -> Result<()> {
        let mut request = ExecRequest::new(["sh", "-c", KILL_MARKED, &self.mark]);
        request.user.clone_from(&self.user);
        let Spawned { output, process, .. } =
            self.link.backend().spawn(&self.container, &request).await?;
        output.count().await;
        match process.wait().await? {
            Some(0) => Ok(()),
            _ => Err(Error::unsupported(
                "killing a command without root, or sh and grep in the image",
            )),
        }
    }
}

#[async_trait]
impl ExecProcess for Process {
    async fn wait(&self) -> Result<Option<i32>> {
        let code = tokio::select! {
            code = self.command.wait() => code,
            error = self.expired() => Err(error),
            () = self.given_up() => Ok(None),
        };
        let pending = |expiry: &mut Expiry| {
            matches!(expiry, Expiry::Pending).then(|| *expiry = Expiry::Needless).is_some()
        };
        if code.is_ok() {
            self.expiry.send_if_modified(pending);
        }
        self.in_time().await.and(code)
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.link.query(self.command.resize(size)).await
    }

    async fn kill(&self) -> Result<()> {
        let pid = self.link.query(self.command.pid()).await?;
        let kernel = self.link.local_kernel().ok().filter(|_| self.on_host);
        let leader = pid.map(|pid| Candidate { container: &self.container, pid, is_init: false });
        if kernel
            .zip(leader)
            .is_some_and(|(kernel, leader)| kernel.kill_command(&leader, &self.mark))
        {
            return Ok(());
        }
        self.link.query(self.kill_from_inside()).await
    }
}
