//! Logs, and copying in and out.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use sandbox_driver_api::{
    Capability, ContainerId, ContainerSpec, CopyOptions, Error, ErrorKind, LogOptions,
    OutputStream, Reader, Result,
};
use tokio_util::io::SyncIoBridge;

use super::engine::{Engine, in_time, require_answer};
use super::exec::member_named;
use super::stall::unless_stalled;
use crate::archive;
use crate::backend::path_not_found;

/// A path inside a container, without `.` parts or a trailing `/`.
fn inside(path: &str) -> Result<String> {
    if !path.starts_with('/') || path.contains('\0') || path.split('/').any(|part| part == "..") {
        return Err(Error::invalid(format!("the path {path:?} must be absolute, without '..'")));
    }
    Ok(Path::new(path).components().collect::<PathBuf>().to_string_lossy().into_owned())
}

/// Whether the innermost mount over a path is a tmpfs, and whether the path is read-only.
fn mounted_at(spec: &ContainerSpec, path: &Path) -> (bool, bool) {
    let volumes = spec.volumes.iter().map(|mount| (&mount.target, (false, mount.read_only)));
    let mounts = volumes.chain(spec.tmpfs.iter().map(|tmpfs| (&tmpfs.target, (true, false))));
    let over = mounts.filter(|(target, _)| path.starts_with(target));
    over.max_by_key(|(target, _)| target.len()).map_or((false, spec.read_only), |(_, how)| how)
}

/// Docker would copy to and from the folder beneath a tmpfs, and Podman to a read-only mount.
fn reachable(spec: Option<&ContainerSpec>, path: &Path, writing: bool) -> Result<()> {
    match spec.map(|spec| mounted_at(spec, path)) {
        Some((true, _)) => Err(Error::unsupported(format_args!(
            "copying {path:?}, which is in a tmpfs: run tar through exec"
        ))),
        Some((_, true)) if writing => Err(Error::invalid(format!("{path:?} is read-only"))),
        _ => Ok(()),
    }
}

impl Engine {
    /// The container that a call names, which must exist, and its spec unless it is the anchor.
    async fn target(
        self: &Arc<Self>,
        name: &str,
        container: Option<&str>,
    ) -> Result<(ContainerId, Option<ContainerSpec>)> {
        let record = self.current(name).await?;
        require_answer(&record)?;
        let member = member_named(&record, container)?;
        let gone =
            || Error::new(ErrorKind::WrongPhase, format!("{} of {name} is gone", member.name));
        let container = member.container.clone().filter(|_| !member.absent).ok_or_else(gone)?;
        Ok((container, record.current.container_spec(member).cloned()))
    }

    pub(super) async fn logs(
        self: &Arc<Self>,
        name: &str,
        options: LogOptions,
    ) -> Result<OutputStream> {
        self.require(Capability::Logs, "logs")?;
        let (container, _) = self.target(name, options.container.as_deref()).await?;
        // A daemon may hold back its reply until a log that is followed has something new.
        match options.follow {
            true => self.backend.logs(&container, &options).await,
            false => {
                in_time(self.config.operation_timeout, self.backend.logs(&container, &options))
                    .await
            }
        }
    }

    pub(super) async fn copy_in(
        self: &Arc<Self>,
        name: &str,
        folder: &str,
        given: Reader,
        options: CopyOptions,
    ) -> Result<()> {
        self.require(Capability::Copy, "copying files")?;
        let (folder, (container, spec)) =
            (inside(folder)?, self.target(name, options.container.as_deref()).await?);
        let top = PathBuf::from(&folder);
        reachable(spec.as_ref(), &top, true)?;
        if !in_time(self.config.operation_timeout, self.backend.is_folder(&container, &folder))
            .await?
        {
            return Err(path_not_found(&folder));
        }
        let (given, fault) = (SyncIoBridge::new(given), Arc::new(OnceLock::new()));
        let noted = fault.clone();
        let checked = archive::produce(move |out| {
            let admit = |name: &Path| reachable(spec.as_ref(), &top.join(name), true);
            archive::relay(given, out, |name| admit(name).map_err(io::Error::other)).inspect_err(
                |error| {
                    // A closed pipe is the runtime's doing, and its own error says why.
                    if error.kind() != io::ErrorKind::BrokenPipe {
                        noted.get_or_init(|| error.to_string());
                    }
                },
            )
        });
        let copy = |archive| self.backend.copy_in(&container, &folder, archive);
        let copied = unless_stalled(self.config.operation_timeout, checked, copy).await;
        // A copy that fails may have written some of its files.
        let copied = copied.map_err(Error::with_outcome_unknown);
        fault.get().map_or(copied, |why| {
            Err(Error::invalid(format!("cannot copy: {why}")).with_outcome_unknown())
        })
    }

    pub(super) async fn copy_out(
        self: &Arc<Self>,
        name: &str,
        path: &str,
        options: CopyOptions,
    ) -> Result<Reader> {
        self.require(Capability::Copy, "copying files")?;
        let (path, (container, spec)) =
            (inside(path)?, self.target(name, options.container.as_deref()).await?);
        reachable(spec.as_ref(), Path::new(&path), false)?;
        if path == "/" {
            return Err(Error::invalid("the root cannot be copied: name a path below it"));
        }
        in_time(self.config.operation_timeout, self.backend.copy_out(&container, &path)).await
    }
}
