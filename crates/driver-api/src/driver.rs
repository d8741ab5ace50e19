//! The trait that a gateway programs against.

use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, future, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Backoff, Connection, ContainerId, ContainerOptions, CopyOptions, DeleteOptions, Deleted,
    DetachedCommand, DriverInfo, Error, Event, EventStream, Exec, ExecRequest, Exit, FileInfo,
    FileOptions, GcOptions, ImageInfo, ImageSummary, KillOptions, LabelOptions, ListOptions,
    LogOptions, OutputStream, PauseOptions, PullOptions, Reader, RecoverOptions, RenewOptions,
    ReplaceOptions, Result, SandboxId, SandboxSpec, StartOptions, Stats, Status, StopOptions,
    SupervisorOptions, VolumeInfo, WatchOptions, WatchStream,
};

/// Runs sandboxes on one container runtime, and tells the truth about them.
///
/// These hold for every method:
///
/// - A name that this owner does not have gives [`NotFound`](crate::ErrorKind::NotFound). A runtime
///   that cannot be asked gives [`Unreachable`](crate::ErrorKind::Unreachable), never `NotFound`.
/// - A call that changes a sandbox has a deadline. It runs to its end even if its future is
///   dropped. Except for `kill`, it first finishes or supersedes any operation that a dead
///   driver left behind.
/// - `status`, `list`, `watch` and `history` never signal, start or remove a container.
///
/// The methods are described for a driver with two capabilities. Without
/// [`SynchronousStart`](crate::Capability::SynchronousStart), a call that starts a run may return
/// before its tasks do. Without [`PersistentRoot`](crate::Capability::PersistentRoot), only volumes
/// keep their files from one run to the next.
///
/// [`SandboxDriverExt`](crate::SandboxDriverExt) adds what can be built from these.
///
/// # Stale callers
///
/// A name is free again once its sandbox is deleted. So a late call can reach a new sandbox of the
/// same name, unless it gives the `if_id` of the one that it means. Then the call fails with
/// [`Conflict`](crate::ErrorKind::Conflict), and changes nothing.
///
/// Only a driver with [`Capability::IfId`](crate::Capability::IfId) promises that. The default
/// methods check the id and then act, which leaves a moment between the two.
#[async_trait]
pub trait SandboxDriver: Send + Sync + std::fmt::Debug {
    /// The runtime's version, and what this driver can do and know there.
    async fn info(&self) -> Result<DriverInfo>;

    /// Pulls images as the spec says, makes the sandbox's containers and starts nothing. A failure
    /// leaves nothing behind but those images.
    ///
    /// Fails with `InvalidInput`, `Unsupported`, `AlreadyExists` or `ImageNotFound`.
    async fn create(&self, spec: SandboxSpec) -> Result<Status>;

    /// Starts the next run. Idempotent: a live sandbox keeps its run, and a paused one resumes.
    ///
    /// Containers that are gone are made again. A command that cannot start gives `StartFailed`;
    /// one that starts and ends at once gives a status that says so.
    async fn start(&self, name: &str) -> Result<Status>;

    /// Ends the run: the stop signal, then SIGKILL after the grace period. Idempotent.
    ///
    /// A run that had already ended keeps its cause. `desired` becomes `stopped` even if the
    /// runtime is unreachable.
    async fn stop(&self, name: &str, options: StopOptions) -> Result<Status>;

    /// Stops the sandbox if it is alive, and starts the next run.
    async fn restart(&self, name: &str, options: StopOptions) -> Result<Status>;

    /// Sends a signal, without waiting for other operations. After SIGKILL it waits for the death.
    ///
    /// A death within 2 s that the signal can explain is `requested`. Does nothing to a sandbox
    /// that has ended.
    async fn kill(&self, name: &str, options: KillOptions) -> Result<Status>;

    /// Freezes the workloads. Idempotent. Fails with `WrongPhase` if none is alive.
    async fn pause(&self, name: &str) -> Result<Status>;

    /// Thaws the workloads. Idempotent. Fails with `WrongPhase` if none is alive.
    async fn resume(&self, name: &str) -> Result<Status>;

    /// Brings the sandbox to `running` from any phase, with its id and volumes. Idempotent.
    ///
    /// From `degraded` it ends the run and starts the next. Files are kept unless a container
    /// is gone. Fails with `Conflict` if `if_revision` is set and out of date.
    async fn recover(&self, name: &str, options: RecoverOptions) -> Result<Status>;

    /// Ends the sandbox and removes its containers, then its record. Idempotent: `None` means
    /// that there was no such sandbox. The record stays until every removal is confirmed.
    async fn delete(&self, name: &str, options: DeleteOptions) -> Result<Option<Deleted>>;

    /// The status now. An unreachable runtime is a phase or a condition here, not an error.
    async fn status(&self, name: &str) -> Result<Status>;

    /// The status of every sandbox, by name.
    async fn list(&self) -> Result<Vec<Status>>;

    /// Every sandbox's status, then [`Event::Synced`], then each change, until the driver is dropped.
    ///
    /// A consumer that falls behind skips to each sandbox's latest status and delays nobody.
    /// `history` has the exits that it skipped. Only [`watch_with`](Self::watch_with) says when
    /// the watch itself fails.
    async fn watch(&self) -> Result<EventStream>;

    /// The ends of the sandbox's runs, oldest first.
    async fn history(&self, name: &str) -> Result<Vec<Exit>>;

    /// The spec that the sandbox runs.
    async fn spec(&self, name: &str) -> Result<SandboxSpec>;

    /// Moves the sandbox named in `spec` to new containers, and keeps its id and volumes.
    ///
    /// The old and the new are never alive together. Unless the new ones become ready, the old
    /// ones come back with their files and the call fails.
    async fn replace(&self, spec: SandboxSpec, options: ReplaceOptions) -> Result<Status> {
        let _ = (spec, options);
        Err(Error::unsupported("replace"))
    }

    /// Starts a command in a live container. Works while `degraded`.
    ///
    /// A command that cannot start gives `StartFailed` with a [subject](Error::subject), or without
    /// the [guest](crate::Capability::Guest) perhaps the code 126 or 127.
    /// [`exec`](crate::SandboxDriverExt::exec) captures the output.
    async fn spawn(&self, name: &str, request: ExecRequest) -> Result<Exec> {
        let _ = (name, request);
        Err(Error::unsupported("exec"))
    }

    /// What a container has written, in all its runs, as far as its `log_size` keeps it.
    async fn logs(&self, name: &str, options: LogOptions) -> Result<OutputStream> {
        let _ = (name, options);
        Err(Error::unsupported("logs"))
    }

    /// Unpacks a tar archive in a folder of a container, running or not, with its owners and modes.
    /// The archive may be compressed with gzip, zstd, xz or bzip2.
    ///
    /// Fails with `PathNotFound` before it reads anything if there is no such folder, and with
    /// `InvalidInput` at the first entry that would leave it.
    async fn copy_in(
        &self,
        name: &str,
        folder: &str,
        archive: Reader,
        options: CopyOptions,
    ) -> Result<()> {
        let _ = (name, folder, archive, options);
        Err(Error::unsupported("copying files"))
    }

    /// A tar archive of a path in a container, running or not, under the path's last name. A link
    /// is packed as a link. The workload decides what is in it, so unpack it with care.
    async fn copy_out(&self, name: &str, path: &str, options: CopyOptions) -> Result<Reader> {
        let _ = (name, path, options);
        Err(Error::unsupported("copying files"))
    }

    /// Pulls an image. Containers that were made under its name keep the image that they have.
    ///
    /// Fails with `Registry` if the registry cannot be reached, lacks it or refuses the login.
    async fn pull_image(&self, image: &str, options: PullOptions) -> Result<ImageInfo> {
        let _ = (image, options);
        Err(Error::unsupported("pulling images"))
    }

    /// Describes an image. Fails with `ImageNotFound` if the runtime does not have it.
    async fn inspect_image(&self, image: &str) -> Result<ImageInfo> {
        let _ = image;
        Err(Error::unsupported("inspecting images"))
    }

    /// Loads the images of a `docker save` archive or an OCI layout, and returns their names.
    /// It may be a folder, a file or a pipe, plain or compressed. Idempotent.
    async fn load_image(&self, archive: &Path) -> Result<Vec<String>> {
        let _ = archive;
        Err(Error::unsupported("loading images"))
    }

    /// Removes this owner's containers that interrupted operations left behind, and lists them.
    ///
    /// It never touches a sandbox's own containers, or those of an operation in flight.
    async fn gc(&self, options: GcOptions) -> Result<Vec<Leftover>> {
        let _ = options;
        Err(Error::unsupported("gc"))
    }

    /// Rebuilds the records of this owner's sandboxes from their containers, after the state
    /// folder was lost. Idempotent. Returns the sandboxes that it took back.
    async fn adopt(&self) -> Result<Vec<Status>> {
        Err(Error::unsupported("adopt"))
    }

    /// Finishes or rolls back an abandoned operation, and does nothing else. For supervisors.
    async fn finish(&self, name: &str) -> Result<()> {
        let _ = name;
        Err(Error::unsupported("finishing abandoned operations"))
    }

    /// Stores a supervisor's backoff. Fails with `Conflict` unless the status still has `revision`.
    async fn set_backoff(&self, name: &str, revision: u64, backoff: Backoff) -> Result<Status> {
        let _ = (name, revision, backoff);
        Err(Error::unsupported("storing a backoff"))
    }

    /// [`watch`](Self::watch), of every sandbox or of some, with its own failures.
    ///
    /// An error means that changes may go unseen. If the stream goes on, it catches up once it
    /// can, and gives [`Event::Synced`] again. It never ends but with an error.
    async fn watch_with(&self, options: WatchOptions) -> Result<WatchStream> {
        let WatchOptions { name, selector, .. } = options;
        let wanted = move |event: &Event| {
            let names = name.as_deref().zip(event.name());
            future::ready(names.is_none_or(|(wanted, found)| wanted == found))
        };
        let ended = stream::iter([Err(Error::watch_ended())]);
        Ok(selector.narrow(self.watch().await?.filter(wanted).map(Ok).chain(ended).boxed()))
    }

    /// [`list`](Self::list), with options.
    async fn list_with(&self, options: ListOptions) -> Result<Vec<Status>> {
        let mut statuses = self.list().await?;
        statuses.retain(|status| options.selector.selects(status));
        Ok(statuses)
    }

    /// [`start`](Self::start), with options.
    async fn start_with(&self, name: &str, options: StartOptions) -> Result<Status> {
        check_id(self, name, options.if_id).await?;
        self.start(name).await
    }

    /// [`pause`](Self::pause), with options.
    async fn pause_with(&self, name: &str, options: PauseOptions) -> Result<Status> {
        check_id(self, name, options.if_id).await?;
        self.pause(name).await
    }

    /// [`resume`](Self::resume), with options.
    async fn resume_with(&self, name: &str, options: PauseOptions) -> Result<Status> {
        check_id(self, name, options.if_id).await?;
        self.resume(name).await
    }

    /// [`finish`](Self::finish), with options.
    async fn finish_with(&self, name: &str, options: SupervisorOptions) -> Result<()> {
        check_id(self, name, options.if_id).await?;
        self.finish(name).await
    }

    /// [`set_backoff`](Self::set_backoff), with options.
    async fn set_backoff_with(
        &self,
        name: &str,
        revision: u64,
        backoff: Backoff,
        options: SupervisorOptions,
    ) -> Result<Status> {
        check_id(self, name, options.if_id).await?;
        self.set_backoff(name, revision, backoff).await
    }

    /// Sets and removes labels in one step, in any phase. Its containers keep those that they have.
    async fn label(&self, name: &str, options: LabelOptions) -> Result<Status> {
        let _ = (name, options);
        Err(Error::unsupported("changing labels"))
    }

    /// Sets the sandbox's deadline to a `ttl` from now, earlier or later, and counts as use of it.
    /// It starts nothing. Fails with `WrongPhase` once an expiry is being carried out.
    async fn renew(&self, name: &str, options: RenewOptions) -> Result<Status> {
        let _ = (name, options);
        Err(Error::unsupported("expiry"))
    }

    /// Carries out the sandbox's expiry if that is due by the driver's clock. Otherwise it says how
    /// long is left, or gives `None` if there is no deadline. For supervisors.
    async fn expire(&self, name: &str, options: SupervisorOptions) -> Result<Option<Duration>> {
        let _ = (name, options);
        Err(Error::unsupported("expiry"))
    }

    /// What the live workloads use, or one container. Fails with `WrongPhase` if none is alive.
    async fn stats(&self, name: &str, options: ContainerOptions) -> Result<Stats> {
        let _ = (name, options);
        Err(Error::unsupported("stats"))
    }

    /// Makes an image of a container's root file system, whether it runs or not, and moves the name
    /// `image` to it. A live container is frozen for as long as its changes are read.
    ///
    /// The image has the config of the one that the container was made from. It has nothing of the
    /// spec, not its `files` either, and nothing that is in a volume or a tmpfs.
    async fn snapshot(
        &self,
        name: &str,
        image: &str,
        options: ContainerOptions,
    ) -> Result<ImageInfo> {
        let _ = (name, image, options);
        Err(Error::unsupported("snapshots"))
    }

    /// The images that the runtime has, whoever brought them, by their first name.
    async fn list_images(&self) -> Result<Vec<ImageSummary>> {
        Err(Error::unsupported("listing images"))
    }

    /// Removes an image's name, and with its last name the image. Fails with `ImageNotFound`, or with
    /// `Conflict` if a sandbox would lose its image.
    async fn remove_image(&self, image: &str) -> Result<()> {
        let _ = image;
        Err(Error::unsupported("removing images"))
    }

    /// Describes a named volume, whoever made it. `None` if the runtime has none of that name.
    async fn inspect_volume(&self, volume: &str) -> Result<Option<VolumeInfo>> {
        let _ = volume;
        Err(Error::unsupported("inspecting volumes"))
    }

    /// Starts a command that goes on apart from this driver, with no input. Any driver can then
    /// find it by its id, until it is removed or its container ends. After its own end it is
    /// remembered for an hour, unless too many others end meanwhile.
    ///
    /// This call and all below need the [guest](crate::Capability::Guest), and a container that runs.
    async fn spawn_detached(&self, name: &str, request: ExecRequest) -> Result<DetachedCommand> {
        let _ = (name, request);
        Err(Error::unsupported("detached commands"))
    }

    /// A container's detached commands, of every user, oldest first.
    async fn list_commands(
        &self,
        name: &str,
        options: ContainerOptions,
    ) -> Result<Vec<DetachedCommand>> {
        let _ = (name, options);
        Err(Error::unsupported("detached commands"))
    }

    /// Finds a detached command, to wait for it, signal it or follow it. Each stream of its output
    /// begins with the last 1 MiB that it wrote before. Fails with `CommandNotFound`.
    async fn attach_command(
        &self,
        name: &str,
        id: &str,
        options: ContainerOptions,
    ) -> Result<(DetachedCommand, Exec)> {
        let _ = (name, id, options);
        Err(Error::unsupported("detached commands"))
    }

    /// Kills a detached command with its children, and forgets it. Fails with `CommandNotFound`.
    async fn remove_command(&self, name: &str, id: &str, options: ContainerOptions) -> Result<()> {
        let _ = (name, id, options);
        Err(Error::unsupported("detached commands"))
    }

    /// The content of a regular file, or of the one that a link leads to.
    ///
    /// The calls about files take absolute paths. They fail with `PathNotFound`, `PermissionDenied`,
    /// `IsADirectory` or `InvalidInput`, and the error's [reason](Error::reason) says more.
    async fn read_file(&self, name: &str, path: &str, options: FileOptions) -> Result<Bytes> {
        let _ = (name, path, options);
        Err(Error::unsupported("read_file"))
    }

    /// Gives a file this content in one step, and makes the folders above it. A file that is there
    /// keeps its mode, and a link stays a link. The user must be able to write in the file's folder.
    async fn write_file(
        &self,
        name: &str,
        path: &str,
        content: Bytes,
        options: FileOptions,
    ) -> Result<()> {
        let _ = (name, path, content, options);
        Err(Error::unsupported("write_file"))
    }

    /// Describes what is at a path.
    async fn stat(&self, name: &str, path: &str, options: FileOptions) -> Result<FileInfo> {
        let _ = (name, path, options);
        Err(Error::unsupported("stat"))
    }

    /// Describes what is in a folder, by name. A link in it is described as a link.
    async fn list_dir(
        &self,
        name: &str,
        path: &str,
        options: FileOptions,
    ) -> Result<Vec<FileInfo>> {
        let _ = (name, path, options);
        Err(Error::unsupported("list_dir"))
    }

    /// Removes a file, a link or a folder. It never follows a link at the path's end, or below it.
    async fn remove(&self, name: &str, path: &str, options: FileOptions) -> Result<()> {
        let _ = (name, path, options);
        Err(Error::unsupported("removing files"))
    }

    /// Connects to a TCP port on the sandbox's loopback, whatever its network. Fails with
    /// `ConnectionRefused` if nothing listens there.
    async fn dial(&self, name: &str, port: u16) -> Result<Connection> {
        self.dial_with(name, port, ContainerOptions::default()).await
    }

    /// [`dial`](Self::dial), with options.
    async fn dial_with(
        &self,
        name: &str,
        port: u16,
        options: ContainerOptions,
    ) -> Result<Connection> {
        let _ = (name, port, options);
        Err(Error::unsupported("dial"))
    }
}

async fn check_id(
    driver: &(impl SandboxDriver + ?Sized),
    name: &str,
    if_id: Option<SandboxId>,
) -> Result<()> {
    match if_id {
        Some(wanted) => Error::check_id(name, &driver.status(name).await?.id, Some(&wanted)),
        None => Ok(()),
    }
}

/// A container that an interrupted operation left behind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Leftover {
    /// The container.
    pub id: ContainerId,
    /// The name of the sandbox that it was made for.
    pub sandbox: String,
    /// Whether it was removed: false in a dry run.
    pub removed: bool,
}

impl Leftover {
    /// Describes a leftover container.
    pub fn new(id: ContainerId, sandbox: impl Into<String>, removed: bool) -> Self {
        Self { id, sandbox: sandbox.into(), removed }
    }
}
