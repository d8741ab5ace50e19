//! Logs, and copying in and out.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::StreamExt;
use sandbox_driver_api::{
    Capability, ContainerId, ContainerSpec, CopyOptions, Error, ErrorKind, LogOptions,
    OutputStream, Reader, Result,
};

use super::engine::{Engine, require_answer};
use super::exec::member_named;
use super::placed::with_mounted_files;
use super::volumes::with_image_volumes;
use crate::backend::ByPath;
use crate::copy::Copier;
use crate::model::{Generation, Member, Record};
use crate::timeout::in_time;

/// A path inside a container, without `.` parts or a trailing `/`.
fn inside(path: &str) -> Result<String> {
    if !path.starts_with('/') || path.contains('\0') || path.split('/').any(|part| part == "..") {
        return Err(Error::invalid(format!("the path {path:?} must be absolute, without '..'")));
    }
    Ok(Path::new(path).components().collect::<PathBuf>().to_string_lossy().into_owned())
}

/// The member that a call names, whose container must exist.
fn target<'a>(record: &'a Record, container: Option<&'a str>) -> Result<&'a Member> {
    require_answer(record)?;
    let member = member_named(record, container)?;
    if member.container.is_none() || member.absent {
        let message = format!("{} of {} is gone", member.name, record.name());
        return Err(Error::new(ErrorKind::WrongPhase, message));
    }
    Ok(member)
}

impl Engine {
    /// Opens a container's files. `spec` gives its mounts.
    pub(super) async fn copier(
        &self,
        container: &ContainerId,
        spec: ContainerSpec,
        is_running: bool,
        writes: bool,
    ) -> Result<Copier> {
        let patience = self.config.operation_timeout;
        let files = in_time(patience, self.backend.files(container, writes)).await?;
        let (backend, container) = (self.backend.clone(), container.clone());
        let files = files.unwrap_or_else(|| Arc::new(ByPath { backend, container, is_running }));
        Ok(Copier::new(files, spec, Some(patience)))
    }

    async fn copier_of(&self, plan: &Generation, member: &Member, writes: bool) -> Result<Copier> {
        let (container, own) = (member.existing()?, plan.container_spec(member));
        let mut spec = with_mounted_files(self.member_spec(plan, member), own);
        if member.image_volumes.is_none() {
            spec = with_image_volumes(spec, Some(&self.nameless_volumes_of(container).await?));
        }
        self.copier(container, spec, member.alive().is_some(), writes).await
    }

    pub(super) async fn logs(
        self: &Arc<Self>,
        name: &str,
        options: LogOptions,
    ) -> Result<OutputStream> {
        self.require(Capability::Logs, "logs")?;
        let record = self.current(name).await?;
        let log =
            self.backend.logs(target(&record, options.container.as_deref())?.existing()?, &options);
        // A daemon may hold back its reply until a log that is followed has something new.
        let log = match options.follow {
            true => log.await?,
            false => in_time(self.config.operation_timeout, log).await?,
        };
        let stamped = move |piece: Result<sandbox_driver_api::Output>| match piece? {
            piece if options.timestamps && piece.time.is_none() => {
                Err(Error::unsupported("`timestamps` in logs"))
            }
            mut piece => {
                piece.time.take_if(|_| !options.timestamps);
                Ok(piece)
            }
        };
        Ok(log.map(stamped).boxed())
    }

    async fn copier_for(
        self: &Arc<Self>,
        name: &str,
        options: &CopyOptions,
        writes: bool,
    ) -> Result<Copier> {
        self.require(Capability::Copy, "copying files")?;
        let record = self.current(name).await?;
        self.copier_of(&record.current, target(&record, options.container.as_deref())?, writes)
            .await
    }

    pub(super) async fn copy_in(
        self: &Arc<Self>,
        name: &str,
        folder: &str,
        archive: Reader,
        options: CopyOptions,
    ) -> Result<()> {
        let folder = inside(folder)?;
        let copier = self.copier_for(name, &options, true).await?;
        copier.copy_in(&folder, archive, options.follow_link).await
    }

    pub(super) async fn copy_out(
        self: &Arc<Self>,
        name: &str,
        path: &str,
        options: CopyOptions,
    ) -> Result<Reader> {
        // As for `cp`, such an ending means the folder that a link leads to.
        let follow = options.follow_link || path.ends_with('/') || path.ends_with("/.");
        let path = inside(path)?;
        self.copier_for(name, &options, false).await?.copy_out(&path, follow).await
    }
}
