//! Copying in and out.

use std::sync::Arc;

use sandbox_driver_api::{
    Capability, ContainerId, ContainerSpec, CopyOptions, ErrorKind, FileOptions, Reader, Result,
};

use super::guests::Guests;
use crate::DriverConfig;
use crate::backend::ByPath;
use crate::copy::{Copier, checked_path, names_folder};
use crate::driver::egress::Firewall;
use crate::driver::link::Link;
use crate::driver::mounts::{member_spec, with_image_volumes, with_mounted_files};
use crate::driver::observe::Observer;
use crate::driver::records::{existing_member, running_member};
use crate::model::{Generation, ImageVolumes, Member};
use crate::parts::GuestFiles;
use crate::timeout::in_time;

/// Opens the files of containers.
#[derive(Clone)]
pub(crate) struct Copies {
    link: Arc<Link>,
    observer: Arc<Observer>,
    guests: Guests,
    firewall: Firewall,
    config: Arc<DriverConfig>,
}

impl Copies {
    pub(crate) fn new(
        link: Arc<Link>,
        observer: Arc<Observer>,
        guests: Guests,
        firewall: Firewall,
        config: Arc<DriverConfig>,
    ) -> Self {
        Self { link, observer, guests, firewall, config }
    }

    /// The volumes that the runtime made by itself for a container of release 0.1.
    pub(crate) async fn nameless_volumes_of(
        &self,
        container: &ContainerId,
    ) -> Result<ImageVolumes> {
        let mut found = match self.link.query(self.link.backend().inspect_launch(container)).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => ImageVolumes::new(),
            launch => launch?.volumes,
        };
        // A runtime names them with 64 hex digits, which is longer than any name in a spec.
        found.retain(|_, name| name.len() == 64);
        Ok(found)
    }

    /// Opens a container's files. `spec` gives its mounts.
    pub(crate) async fn copier(
        &self,
        container: &ContainerId,
        spec: ContainerSpec,
        is_running: bool,
        writes: bool,
    ) -> Result<Copier> {
        let timeout = self.config.operation_timeout;
        let files = in_time(timeout, self.link.backend().files(container, writes)).await?;
        let (backend, container) = (self.link.backend().clone(), container.clone());
        let files = files.unwrap_or_else(|| Arc::new(ByPath { backend, container, is_running }));
        Ok(Copier::new(files, spec, Some(timeout)))
    }

    /// A member's spec, with every mount that its container has.
    async fn mounts_of(&self, plan: &Generation, member: &Member) -> Result<ContainerSpec> {
        let (container, own) = (member.existing()?, plan.container_spec(member));
        let spec = with_mounted_files(member_spec(&self.config, plan, member), own);
        Ok(match member.image_volumes {
            None => with_image_volumes(spec, Some(&self.nameless_volumes_of(container).await?)),
            Some(_) => spec,
        })
    }

    async fn copier_for(&self, name: &str, options: &CopyOptions, writes: bool) -> Result<Copier> {
        self.link.require(Capability::Copy, "copying files")?;
        let record = self.observer.current(name, options.if_id.as_ref()).await?;
        let member = existing_member(&record, options.container.as_deref())?;
        let spec = self.mounts_of(&record.current, member).await?;
        let guests = self.guests.of(record.clone(), member.clone());
        if let Some(user) = &options.user {
            FileOptions::default().user(user).validate("/")?;
            running_member(&record, options.container.as_deref(), "copy as a user")?;
            let files = Arc::new(GuestFiles::as_user(guests, Some(user)));
            return Ok(Copier::new(files, spec, Some(self.config.operation_timeout)));
        }
        let task = member.alive();
        if task.is_none() {
            // A runtime mounts all that a stopped container has, and a reboot took its rules' marker.
            self.firewall.restore(std::slice::from_ref(&record)).await;
        }
        let copier = self.copier(member.existing()?, spec, task.is_some(), writes).await?;
        let has_guest = member.guest.is_some() && task.is_some_and(|task| !task.paused);
        Ok(if has_guest {
            copier.with_tmpfs_through(Arc::new(GuestFiles::as_root(guests)))
        } else {
            copier
        })
    }

    pub(crate) async fn copy_in(
        &self,
        name: &str,
        folder: &str,
        archive: Reader,
        options: CopyOptions,
    ) -> Result<()> {
        let folder = checked_path(folder)?;
        let copier = self.copier_for(name, &options, true).await?;
        copier.copy_in(&folder, archive, options.follow_link).await
    }

    pub(crate) async fn copy_out(
        &self,
        name: &str,
        path: &str,
        options: CopyOptions,
    ) -> Result<Reader> {
        let follow = options.follow_link || names_folder(path);
        let path = checked_path(path)?;
        self.copier_for(name, &options, false).await?.copy_out(&path, follow).await
    }
}
