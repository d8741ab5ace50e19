//! A [`Backend`] with no daemon, straight on `runc`. It uses public API only.
//!
//! ```text
//! ROOT/images/NAME/{rootfs/, config.json}    the `config` object of an OCI image, and its files
//! ROOT/containers/ID/                        an OCI bundle, and what became of its task
//! ROOT/runc/                                 runc's own state
//! ```
//!
//! It has no seccomp filter, volumes or bridged network, so it is a lesson and no product.

mod bundle;
mod command;
mod container;
mod exec;
mod record;

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use command::{failed, output_of};
use container::Container;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use record::Record;
use sandbox_driver_api::{Capability, ContainerId, ExecRequest, Result, Signal, Timestamp};
use sandbox_driver_core::backend::{
    Backend, ContainerConfig, Delivery, EventKind, Label, Listed, RuntimeEvent, RuntimeInfo,
    Snapshot, Spawned, Task,
};

/// runc announces nothing, so it is polled this often. A witness sees deaths at once.
const POLL: Duration = Duration::from_millis(100);

/// The containers under one folder.
#[derive(Clone, Debug)]
pub struct Runc {
    root: PathBuf,
}

impl Runc {
    /// A backend on this folder, which must be an absolute path.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Every container, with its state.
    pub async fn containers(&self) -> Result<Vec<(ContainerId, Snapshot)>> {
        let (folder, mut found) = (self.root.join("containers"), Vec::new());
        tokio::fs::create_dir_all(&folder).await.map_err(failed)?;
        let mut entries = tokio::fs::read_dir(folder).await.map_err(failed)?;
        while let Some(entry) = entries.next_entry().await.map_err(failed)? {
            let id = ContainerId::new(entry.file_name().to_string_lossy());
            found.extend(self.inspect(&id).await?.map(|snapshot| (id, snapshot)));
        }
        Ok(found)
    }

    fn container(&self, id: &ContainerId) -> Container {
        let folder = self.root.join("containers").join(id.as_str());
        Container { id: id.clone(), folder, state: self.root.join("runc") }
    }

    async fn outline(&self) -> Result<HashMap<ContainerId, (Option<String>, Task)>> {
        let found = self.containers().await?.into_iter();
        Ok(found.map(|(id, snapshot)| (id, (snapshot.life, snapshot.task))).collect())
    }
}

#[async_trait]
impl Backend for Runc {
    fn name(&self) -> &str {
        "runc"
    }

    fn endpoint(&self) -> String {
        format!("runc://{}", self.root.display())
    }

    fn fields(&self) -> &[&str] {
        &["anchor", "command", "entrypoint", "env", "hostname", "memory", "network"]
    }

    async fn info(&self) -> Result<RuntimeInfo> {
        let about = output_of(tokio::process::Command::new("runc").arg("--version")).await?;
        let version = about.split_whitespace().nth(2).unwrap_or_default();
        let mut info = RuntimeInfo::new(version, self.endpoint()).on_this_kernel();
        info.capabilities.extend([Capability::Exec]);
        Ok(info)
    }

    async fn create(&self, config: &ContainerConfig) -> Result<ContainerId> {
        // The driver never uses a name twice, so the name can be the id.
        let container = self.container(&ContainerId::new(&config.name));
        bundle::create(&self.root.join("images"), &container, config).await?;
        Ok(container.id)
    }

    async fn start(&self, id: &ContainerId) -> Result<()> {
        let container = self.container(id);
        if self.inspect(id).await?.is_some_and(|found| found.task.is_alive()) {
            return Ok(());
        }
        let anchor = match Record::read(&container.folder).await?.anchor {
            Some(anchor) => self.inspect(&anchor).await?.and_then(|anchor| anchor.pid),
            None => None,
        };
        bundle::configure(&container, anchor).await?;
        container.run().await
    }

    async fn signal(&self, id: &ContainerId, signal: Signal) -> Result<Delivery> {
        match self.container(id).runc(&["kill", id.as_str(), &signal.number().to_string()]).await {
            Err(error)
                if ["not running", "not exist"].iter().any(|w| error.message().contains(w)) =>
            {
                Ok(Delivery::NotRunning)
            }
            sent => sent.map(|()| Delivery::Sent),
        }
    }

    async fn remove(&self, id: &ContainerId) -> Result<()> {
        self.container(id).remove().await
    }

    async fn inspect(&self, id: &ContainerId) -> Result<Option<Snapshot>> {
        self.container(id).snapshot().await
    }

    async fn list(&self, (key, value): Label<'_>) -> Result<Vec<Listed>> {
        let mut found = self.containers().await?;
        found.retain(|(_, found)| found.labels.get(key).is_some_and(|has| has == value));
        let listed =
            |(id, found): (_, Snapshot)| Listed::new(id, found.labels, found.task == Task::Running);
        Ok(found.into_iter().map(listed).collect())
    }

    /// An event is only a hint to observe again, so `Changed` is all that it needs to say.
    async fn events(&self, _: Label<'_>) -> Result<BoxStream<'static, Result<RuntimeEvent>>> {
        let rounds = stream::try_unfold(
            (self.clone(), self.outline().await?),
            |(runc, before)| async move {
                tokio::time::sleep(POLL).await;
                let now = runc.outline().await?;
                let changed =
                    before.keys().chain(now.keys()).filter(|id| before.get(id) != now.get(id));
                let event = |id: &ContainerId| {
                    Ok(RuntimeEvent::new(id.clone(), EventKind::Changed, Timestamp::now()))
                };
                let events: Vec<_> = changed.map(event).collect();
                Result::Ok(Some((stream::iter(events), (runc, now))))
            },
        );
        Ok(rounds.try_flatten().boxed())
    }

    async fn spawn(&self, id: &ContainerId, request: &ExecRequest) -> Result<Spawned> {
        exec::start(&self.container(id), request).await
    }
}
