//! Finding out, before the first signal, that a sandbox could not be started again.
//!
//! Nothing inside a container is checked, or a workload could keep itself from being restarted.

use std::path::Path;

use sandbox_driver_api::{
    ContainerSpec, Error, ErrorKind, Mount, Namespace, Network, Result, Role,
};

use super::lease::Op;
use super::resources::can_mount;
use crate::backend::ContainerConfig;
use crate::driver::mounts::member_spec;
use crate::model::{Generation, Member};

impl Op {
    /// Fails if a live sandbox's next start is bound to.
    pub(super) async fn preflight(&self) -> Result<()> {
        let record = self.check().await?;
        if !record.any_workload_alive() {
            return Ok(());
        }
        let checked = async {
            self.parts.files.restore(&self.id, &record.current).await?;
            self.check_generation(&record.current).await
        };
        checked.await.map_err(|error| {
            error.context(format!(
                "{} is left running, since it could not start again",
                record.name()
            ))
        })
    }

    /// Fails if something is missing that these containers need from outside themselves.
    pub(super) async fn check_generation(&self, plan: &Generation) -> Result<()> {
        // A workload is tied to its anchor's id.
        let all = plan.anchor().is_some_and(|anchor| anchor.absent);
        for member in &plan.members {
            let remade = all || member.absent;
            if remade {
                plan.spec.require_known()?;
            }
            if !remade && !can_mount(member) {
                return Err(Error::new(
                    ErrorKind::StartFailed,
                    format!(
                        "the files that {} mounts were in a state folder that is lost: replace it",
                        member.name
                    ),
                ));
            }
            self.check_member(plan, member, remade).await?;
        }
        Ok(())
    }

    async fn check_member(&self, plan: &Generation, member: &Member, remade: bool) -> Result<()> {
        let spec = member_spec(&self.parts.config, plan, member);
        let binds = spec.volumes.iter().filter(|mount| mount.volume_name().is_none());
        let binds = binds.map(|mount| String::from(mount.source.clone()));
        let mut paths = Vec::new();
        // The runtime may see other files than this process does, so it has the last word.
        for path in binds.chain(spec.devices.iter().map(|device| device.source.clone())) {
            if self.parts.link.local_kernel().is_err() || tokio::fs::metadata(&path).await.is_err()
            {
                paths.push(path);
            }
        }
        let connects = (member.role == Role::Anchor) == plan.shares(Namespace::Net);
        let network =
            Some(&plan.spec.network).filter(|n| connects && matches!(n, Network::Named(_)));
        if !remade && paths.is_empty() && network.is_none() {
            return Ok(());
        }

        let mut trial =
            if remade { spec } else { ContainerSpec::new(spec.image).command(["true"]) };
        let mount =
            |(number, path): (usize, &String)| Mount::bind(path, format!("/trial/{number}"));
        // Docker looks for a bind source as it makes a container, and for a device only at the start.
        trial.volumes = paths.iter().enumerate().map(mount).collect();
        trial.files.clear();
        let mut config =
            ContainerConfig::new(Member::plan(&plan.spec.name, "trial", member.role).tag, trial);
        config.image_id = member.pinned_image().cloned();
        config.runtime.clone_from(&plan.spec.runtime);
        if let Some((networking, network)) = config.networking.as_mut().zip(network) {
            networking.network = network.clone();
        }
        let says_nothing = [ErrorKind::ImageNotFound, ErrorKind::Unsupported];
        match self.with_draft(config, async |_| Ok(())).await {
            // A container that exists needs neither its image nor what only the trial asks for.
            Err(error) if !remade && says_nothing.contains(&error.kind()) => {
                let is_missing =
                    |path: &&String| Path::new(path).try_exists().is_ok_and(|exists| !exists);
                match paths
                    .iter()
                    .find(is_missing)
                    .filter(|_| self.parts.link.local_kernel().is_ok())
                {
                    Some(path) => Err(Error::invalid(format!("{path} does not exist"))),
                    None => Ok(()),
                }
            }
            tried => tried,
        }
    }
}
