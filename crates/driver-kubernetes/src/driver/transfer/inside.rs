//! The calls that reach into a running container. Each counts as use of its sandbox.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::join_all;
use sandbox_driver_api::{
    Connection, ContainerOptions, CopyOptions, DetachedCommand, Error, ErrorKind, Exec,
    ExecRequest, FileOptions, Reader, Result, SandboxId, Stats,
};
use sandbox_driver_core::copy::{Copier, checked_path, names_folder};
use sandbox_driver_core::parts::{CGROUP_FILES, Guarded, GuestFiles, Spawner, cgroup_stats};
use sandbox_driver_guest::{Guest, Guests};

use super::activity::{self, InUse};
use super::commands::Commands;
use super::guest_start::GuestStarter;
use super::target::Target;
use crate::driver::observer::Observer;
use crate::model::{Record, Stage};
use crate::objects::Stored;

const CGROUP_FILE_BYTES: u64 = 64 << 10;
const REACH: &str = "reach the guest";

#[derive(Clone)]
pub(crate) struct Inside {
    observer: Observer,
    commands: Commands,
    spawner: Spawner,
}

impl Inside {
    pub(in crate::driver) fn new(observer: Observer, commands: Commands, spawner: Spawner) -> Self {
        Self { observer, commands, spawner }
    }

    async fn enter(
        &self,
        name: &str,
        (if_id, container): (&Option<SandboxId>, &Option<String>),
        doing: &str,
    ) -> Result<(Stored, Target, InUse)> {
        let (stored, target) =
            Target::running(&self.observer, (name, if_id.as_ref()), container.as_deref(), doing)
                .await?;
        let in_use = activity::begin(&self.observer.records, &self.spawner, &stored).await;
        Ok((stored, target, in_use))
    }

    /// The guests of a container. It is in use until the other value is dropped.
    pub(crate) async fn guests(
        &self,
        name: &str,
        options: &ContainerOptions,
    ) -> Result<(Guests<GuestStarter>, InUse)> {
        let (_, target, in_use) =
            self.enter(name, (&options.if_id, &options.container), REACH).await?;
        Ok((self.commands.guests(&target), in_use))
    }

    /// Keeps a use going until the command ends, whatever becomes of the caller's handle on it.
    pub(crate) fn use_until_end_of(&self, exec: &Exec, in_use: InUse) {
        if in_use.is_some() {
            let process = exec.process.clone();
            self.spawner.spawn(async move { drop((process.wait().await, in_use)) });
        }
    }

    pub(crate) async fn spawn(&self, name: &str, request: ExecRequest) -> Result<Exec> {
        request.validate()?;
        let (_, target, in_use) =
            self.enter(name, (&request.if_id, &request.container), "exec").await?;
        let commands = self.commands.clone();
        let exec =
            self.spawner.detached(async move { commands.start(&target, request).await }).await?;
        self.use_until_end_of(&exec, in_use);
        Ok(exec)
    }

    pub(crate) async fn spawn_detached(
        &self,
        name: &str,
        request: ExecRequest,
    ) -> Result<DetachedCommand> {
        request.validate()?;
        let (_, target, in_use) =
            self.enter(name, (&request.if_id, &request.container), "exec").await?;
        if in_use.is_some() {
            let note = |record: &mut Record| {
                record.lifetime.note_detached();
                Ok(())
            };
            self.observer.records.change(&target.sandbox, note).await?;
        }
        let (guests, request) = (self.commands.guests(&target), &request);
        guests
            .call(request.user.as_deref(), |guest| async move {
                guest.spawn_detached(request, None).await
            })
            .await
    }

    pub(crate) async fn about_file<T, F: Future<Output = Result<T>>>(
        &self,
        (name, path): (&str, &str),
        options: &FileOptions,
        call: impl Fn(Guest) -> F,
    ) -> Result<T> {
        options.validate(path)?;
        let (_, target, _in_use) =
            self.enter(name, (&options.if_id, &options.container), REACH).await?;
        self.commands.guests(&target).call(options.user.as_deref(), call).await
    }

    pub(crate) async fn dial(
        &self,
        name: &str,
        port: u16,
        options: ContainerOptions,
    ) -> Result<Connection> {
        if port == 0 {
            return Err(Error::invalid("0 is not a port: use 1 to 65535"));
        }
        let (guests, in_use) = self.guests(name, &options).await?;
        let connection = guests.call(None, |guest| async move { guest.dial(port).await }).await?;
        Ok(Box::pin(Guarded::new(connection, in_use)))
    }

    /// Root copies where the container is root's. In any other, its own user is all there is.
    async fn copier(&self, name: &str, options: &CopyOptions) -> Result<(Copier, InUse)> {
        options.user.iter().try_for_each(|user| FileOptions::default().user(user).validate("/"))?;
        let (stored, target, in_use) =
            self.enter(name, (&options.if_id, &options.container), "copy").await?;
        let records = &self.observer.records;
        let mut spec =
            records.spec(stored.record.shown()).await?.containers.swap_remove(target.place);
        // Each of its files is a mount of its own.
        let files = std::mem::take(&mut spec.files).into_iter();
        spec.volumes.extend(
            files.map(|file| {
                sandbox_driver_api::Mount::volume("files", file.target).read_only(true)
            }),
        );
        let guests = self.commands.guests(&target);
        let may_own = spec
            .linux_capabilities()
            .any(|(capability, is_held)| is_held && capability == "CAP_CHOWN");
        let files = match options.user.as_deref() {
            None if may_own
                && guests.call(None, async |guest: Guest| Ok(guest.uid())).await? == 0 =>
            {
                GuestFiles::as_root(guests)
            }
            user => GuestFiles::as_user(guests, user),
        };
        Ok((Copier::new(Arc::new(files), spec, Some(records.options.operation_timeout)), in_use))
    }

    pub(crate) async fn copy_in(
        &self,
        name: &str,
        folder: &str,
        archive: Reader,
        options: CopyOptions,
    ) -> Result<()> {
        let folder = checked_path(folder)?;
        let (copier, _in_use) = self.copier(name, &options).await?;
        copier.copy_in(&folder, archive, options.follow_link).await
    }

    pub(crate) async fn copy_out(
        &self,
        name: &str,
        path: &str,
        options: CopyOptions,
    ) -> Result<Reader> {
        let (follows, path) = (options.follow_link || names_folder(path), checked_path(path)?);
        let (copier, in_use) = self.copier(name, &options).await?;
        Ok(Box::pin(Guarded::new(copier.copy_out(&path, follows).await?, in_use)))
    }

    /// The API has no figures without a metrics server, so the guest reads the container's cgroups.
    pub(crate) async fn stats(&self, name: &str, options: ContainerOptions) -> Result<Stats> {
        let stored = self
            .observer
            .current(name, options.if_id.as_ref(), |record| record.active().is_some())
            .await?;
        let only = options
            .container
            .as_deref()
            .map(|own| stored.record.place_of(Some(own)))
            .transpose()?;
        let tasks =
            stored.record.attempt.iter().flat_map(|attempt| attempt.tasks.iter().enumerate());
        let live = tasks.filter(|(place, task)| {
            task.stage == Stage::Running && only.is_none_or(|only| only == *place)
        });
        let targets: Vec<_> = live.filter_map(|(place, _)| Target::at(&stored, place)).collect();
        if targets.is_empty() {
            let message = format!(
                "cannot read the stats of {name}: it is {}, and nothing runs",
                stored.record.status().phase
            );
            return Err(Error::new(ErrorKind::WrongPhase, message));
        }
        let mut all = Vec::new();
        for target in targets {
            if stored.record.shown().workloads[target.place].is_privileged {
                return Err(Error::unsupported(
                    "stats of a `privileged` container, which sees its node's cgroups",
                ));
            }
            all.push(figures(&self.commands.guests(&target).guest(None).await?).await?);
        }
        Ok(all.into_iter().sum())
    }
}

async fn figures(guest: &Guest) -> Result<Stats> {
    let read = |file: &'static str| async move {
        let controller = file.split('.').next().unwrap_or_default();
        for path in
            [format!("/sys/fs/cgroup/{file}"), format!("/sys/fs/cgroup/{controller}/{file}")]
        {
            if let Ok(bytes) = guest.read_file(&path, CGROUP_FILE_BYTES).await {
                return Some((file, String::from_utf8_lossy(&bytes).into_owned()));
            }
        }
        None
    };
    let files: HashMap<_, _> =
        join_all(CGROUP_FILES.map(read)).await.into_iter().flatten().collect();
    cgroup_stats(|file| files.get(file).cloned())
        .ok_or_else(|| Error::unsupported("stats of a container that cannot see its cgroups"))
}
