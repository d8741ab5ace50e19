//! The calls that only a guest can answer: detached commands, single files, and connections.

use std::sync::Arc;
use std::time::Duration;

use sandbox_driver_api::{
    ByteSize, Bytes, Connection, ContainerOptions, DetachedCommand, Error, Exec, ExecRequest,
    FileInfo, FileOptions, Result, limits,
};
use sandbox_driver_guest::Guest;

use super::guests::Guests;
use crate::driver::observe::Observer;
use crate::driver::records::running_member;

const REACH: &str = "reach the guest";

#[derive(Clone)]
pub(crate) struct GuestCalls {
    observer: Arc<Observer>,
    guests: Guests,
    /// For a call of several steps.
    timeout: Duration,
}

impl GuestCalls {
    pub(crate) fn new(observer: Arc<Observer>, guests: Guests, timeout: Duration) -> Self {
        Self { observer, guests, timeout }
    }

    async fn call<T, F: Future<Output = Result<T>>>(
        &self,
        (name, options): (&str, &ContainerOptions),
        user: Option<&str>,
        call: impl Fn(Guest) -> F,
    ) -> Result<T> {
        let record = self.observer.current(name, options.if_id.as_ref()).await?;
        let member = running_member(&record, options.container.as_deref(), REACH)?;
        self.guests.call(&record, member, user, call).await
    }

    pub(crate) async fn spawn_detached(
        &self,
        name: &str,
        request: ExecRequest,
    ) -> Result<DetachedCommand> {
        request.validate()?;
        let record = self.observer.current(name, request.if_id.as_ref()).await?;
        let member = running_member(&record, request.container.as_deref(), "exec")?;
        let (request, pids) =
            (&request, record.current.container_spec(member).and_then(|spec| spec.pids));
        let spawn = |guest: Guest| async move { guest.spawn_detached(request, pids).await };
        self.guests.call(&record, member, request.user.as_deref(), spawn).await
    }

    /// Makes a call about a detached command, through a guest of that command's user.
    async fn about_command<T, F: Future<Output = Result<T>>>(
        &self,
        (name, options): (&str, &ContainerOptions),
        id: &str,
        call: impl Fn(Guest) -> F,
    ) -> Result<T> {
        let record = self.observer.current(name, options.if_id.as_ref()).await?;
        let member = running_member(&record, options.container.as_deref(), REACH)?;
        self.guests.of(&*record, member).about_command(id, call).await
    }

    pub(crate) async fn list_commands(
        &self,
        name: &str,
        options: ContainerOptions,
    ) -> Result<Vec<DetachedCommand>> {
        let record = self.observer.current(name, options.if_id.as_ref()).await?;
        let member = running_member(&record, options.container.as_deref(), REACH)?;
        self.guests.of(&*record, member).list_commands(self.timeout).await
    }

    pub(crate) async fn attach_command(
        &self,
        name: &str,
        id: &str,
        options: ContainerOptions,
    ) -> Result<(DetachedCommand, Exec)> {
        let attach = |guest: Guest| async move { guest.attach_command(id).await };
        self.about_command((name, &options), id, attach).await
    }

    pub(crate) async fn remove_command(
        &self,
        name: &str,
        id: &str,
        options: ContainerOptions,
    ) -> Result<()> {
        let remove = |guest: Guest| async move { guest.remove_command(id).await };
        self.about_command((name, &options), id, remove).await
    }

    async fn about_file<T, F: Future<Output = Result<T>>>(
        &self,
        (name, path): (&str, &str),
        options: &FileOptions,
        call: impl Fn(Guest) -> F,
    ) -> Result<T> {
        options.validate(path)?;
        let mut place = ContainerOptions::default();
        (place.container, place.if_id) = (options.container.clone(), options.if_id.clone());
        self.call((name, &place), options.user.as_deref(), call).await
    }

    pub(crate) async fn read_file(
        &self,
        name: &str,
        path: &str,
        options: FileOptions,
    ) -> Result<Bytes> {
        let limit = options.max_size.map_or(limits::READ_FILE_BYTES, ByteSize::bytes);
        let read = |guest: Guest| async move { guest.read_file(path, limit).await };
        self.about_file((name, path), &options, read).await
    }

    pub(crate) async fn write_file(
        &self,
        name: &str,
        path: &str,
        content: Bytes,
        options: FileOptions,
    ) -> Result<()> {
        let (content, mode) = (&content, options.mode);
        let write =
            |guest: Guest| async move { guest.write_file(path, content.clone(), mode).await };
        self.about_file((name, path), &options, write).await
    }

    pub(crate) async fn stat(
        &self,
        name: &str,
        path: &str,
        options: FileOptions,
    ) -> Result<FileInfo> {
        let follow = options.follow_link;
        let stat = |guest: Guest| async move { guest.stat(path, follow).await };
        self.about_file((name, path), &options, stat).await
    }

    pub(crate) async fn list_dir(
        &self,
        name: &str,
        path: &str,
        options: FileOptions,
    ) -> Result<Vec<FileInfo>> {
        let list = |guest: Guest| async move { guest.list_dir(path).await };
        self.about_file((name, path), &options, list).await
    }

    pub(crate) async fn remove(&self, name: &str, path: &str, options: FileOptions) -> Result<()> {
        let recursive = options.recursive;
        let remove = |guest: Guest| async move { guest.remove(path, recursive).await };
        self.about_file((name, path), &options, remove).await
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
        self.call((name, &options), None, |guest: Guest| async move { guest.dial(port).await })
            .await
    }
}
