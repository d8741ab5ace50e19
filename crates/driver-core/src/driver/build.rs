//! Making a sandbox's containers, for the first time or again.

use sandbox_driver_api::{
    AnchorSpec, Capability, ContainerId, ContainerSpec, Error, ErrorKind, Namespace, Network,
    Result, Role,
};

use super::engine::Engine;
use super::lease::Op;
use super::volumes::with_image_volumes;
use crate::backend::{ContainerConfig, Join, Networking};
use crate::labels::{self, Identity};
use crate::model::{FileSource, Generation, Member, OwnVolumes, Record, TaskRecord};
use crate::store::Durability;

impl Engine {
    /// What a member runs, with its image's volumes. An anchor has only an image.
    pub(super) fn member_spec(&self, plan: &Generation, member: &Member) -> ContainerSpec {
        let spec = plan.container_spec(member).cloned().unwrap_or_else(|| {
            let image = plan.image_of(member).unwrap_or(&self.config.anchor_image);
            ContainerSpec::new(image).name(&member.name)
        });
        with_image_volumes(spec, member.image_volumes.as_ref())
    }

    /// Makes a container, and gives its id and its image's. It has the image that the config pins,
    /// or it is removed again: a backend that is older than the field goes by the name.
    pub(super) async fn create_pinned(
        &self,
        config: &ContainerConfig,
    ) -> Result<(ContainerId, Option<String>)> {
        let Some(pinned) = &config.image_id else {
            let container = self.backend.create(config).await?;
            // If the runtime does not say now, the next observation finds the image.
            let made = self.query(self.backend.inspect(&container)).await.ok().flatten();
            return Ok((container, made.and_then(|made| made.image_id)));
        };
        let name = &config.spec.image;
        let missing = |why: &str| {
            let message = format!(
                "it was made from the image {pinned}, {why}: load that image again, or replace the sandbox to use what {name} is now"
            );
            Error::new(ErrorKind::ImageNotFound, message)
        };
        let container = self.backend.create(config).await.map_err(|error| match error.kind() {
            ErrorKind::ImageNotFound => missing("which the runtime no longer has"),
            _ => error,
        })?;
        let made = self.query(self.backend.inspect(&container)).await?;
        if made.is_some_and(|made| made.image_id.as_ref() != Some(pinned)) {
            self.backend.remove(&container).await?;
            return Err(missing("and the runtime gives another"));
        }
        Ok((container, Some(pinned.clone())))
    }
}

impl Op {
    /// Makes a new container for each member whose own is absent, or is stuck in a runtime that
    /// will not admit its death. Nothing may be alive. Files are kept where there are any to keep.
    pub(super) async fn recreate(&self) -> Result<()> {
        let record = self.check().await?;
        let unfit = |member: &Member| {
            member.absent || member.task.as_ref().is_some_and(TaskRecord::awaits_report)
        };
        // A workload is tied to its anchor's id.
        let all = record.current.anchor().is_some_and(unfit);
        for member in record.members().iter().filter(|member| all || unfit(member)).rev() {
            let mut fresh = successor(&record, member);
            fresh.preserved = match &member.container {
                None => member.preserved.clone(),
                Some(_) if member.absent || member.role == Role::Anchor => None,
                Some(container) => self.engine.backend.preserve(container).await?,
            };
            self.change(Durability::Intent, |record| {
                record.tagged_mut(&member.tag).into_iter().for_each(|old| *old = fresh.clone());
            })
            .await?;
            if let Some(gone) = member.container.as_ref().filter(|_| member.absent) {
                self.engine.remove_container(&self.id, gone).await?;
            }
        }
        self.build(|record| Some(&mut record.current)).await?;
        // A replace sweeps at its own end, and until then needs both its generations.
        if record.swap().is_none() {
            self.tidy(&[]).await?;
        }
        self.look().await.map(drop)
    }

    /// Gives a dead member a new container, made from its image. The old one is kept until the
    /// new one has started, since its files must not be lost for nothing.
    pub(super) async fn renew(&self, name: &str) -> Result<()> {
        let record = self.check().await?;
        let Some(member) = record.current.member(name) else { return Ok(()) };
        let mut fresh = successor(&record, member);
        fresh.fallback = member.fallback.clone().or_else(|| Some(Box::new(member.clone())));
        self.change(Durability::Intent, |record| {
            record.tagged_mut(&member.tag).into_iter().for_each(|old| *old = fresh.clone());
        })
        .await
    }

    /// Makes the containers that a generation of the record still lacks.
    pub(super) async fn build(
        &self,
        generation: fn(&mut Record) -> Option<&mut Generation>,
    ) -> Result<()> {
        loop {
            let mut record = Record::clone(&*self.check().await?);
            let Some(plan) = generation(&mut record) else { return Ok(()) };
            let Some(index) = plan.members.iter().position(|member| member.container.is_none())
            else {
                return Ok(());
            };
            let image = self.engine.member_spec(plan, &plan.members[index]).image;
            let mut made = plan.members[index].clone();
            made.image_volumes = self.plan_image_volumes(plan, &made).await?;
            let (container, image_id) = self.create_container(plan, &mut made).await?;
            let on_host = Some(self.engine.runs_on_host_kernel(&plan.spec));
            self.change(Durability::Intent, |record| {
                if let Some(member) =
                    generation(record).and_then(|plan| plan.members.get_mut(index))
                {
                    (member.container, member.absent) = (Some(container.clone()), false);
                    (member.image, member.image_id) = (Some(image.clone()), image_id.clone());
                    member.image_volumes.clone_from(&made.image_volumes);
                    (member.on_host, member.file_source) = (on_host, made.file_source.clone());
                    member.epoch += 1;
                }
            })
            .await?;
        }
    }

    /// Makes a member's container, and notes in the member where its mounted files are.
    async fn create_container(
        &self,
        plan: &Generation,
        member: &mut Member,
    ) -> Result<(ContainerId, Option<String>)> {
        let (engine, sandbox) = (&self.engine, &plan.spec);
        let anchor = sandbox.effective_anchor();
        let mut spec = engine.member_spec(plan, member);
        let identity =
            Identity { owner: engine.store.owner(), sandbox: &self.id, tag: &member.tag };
        let mut labels = identity.labels(sandbox, &member.name, plan.number);
        if member.role == Role::Anchor {
            labels.insert(labels::IMAGE.to_owned(), spec.image.clone());
        }
        if engine.backend.fields().contains(&"env") {
            let probes = labels::probe_env(&spec);
            spec.env.extend(probes);
        }
        if let Some(image) = &member.preserved {
            spec.image.clone_from(image);
        }
        for volume in spec.volumes.iter().filter_map(|mount| mount.volume_name()) {
            let owner = (labels::OWNER, engine.store.owner().as_str());
            engine.backend.create_volume(volume, owner).await?;
        }
        let holder = plan.anchor().and_then(|anchor| anchor.container.clone());
        let join = holder.zip(anchor).filter(|_| member.role == Role::Workload);
        let join = join.map(|(anchor, spec)| Join { anchor, namespaces: spec.share });
        let joins_network = join.is_some() && plan.shares(Namespace::Net);
        // An anchor that shares no network needs none.
        let idle = member.role == Role::Anchor && !plan.shares(Namespace::Net);
        let networking = (!joins_network).then(|| Networking {
            network: if idle { Network::None } else { sandbox.network.clone() },
            ports: if idle { Vec::new() } else { sandbox.ports.clone() },
            extra_hosts: sandbox.extra_hosts.clone(),
            dns: if idle { Vec::new() } else { sandbox.dns.clone() },
            dns_search: if idle { Vec::new() } else { sandbox.dns_search.clone() },
        });
        let named =
            (sandbox.network != Network::Host).then(|| sandbox.name.replace(['_', '.'], "-"));
        let (files, in_volume) = self.stage_files(plan, member, &mut spec).await?;
        if in_volume.is_some() {
            member.file_source = FileSource::Volume;
        }
        let volumes = OwnVolumes { image: member.image_volumes.clone(), files: in_volume };
        labels::add_volumes(&mut labels, &volumes);
        let config = ContainerConfig {
            name: member.tag.clone(),
            hostname: sandbox.hostname.clone().or(named),
            labels,
            spec,
            image_id: member.origin.clone().filter(|_| member.preserved.is_none()),
            networking,
            runtime: sandbox.runtime.clone(),
            join,
            is_anchor: member.role == Role::Anchor,
            is_draft: false,
        };
        let (container, image_id) =
            engine.create_pinned(&config).await.map_err(|error| match member.role {
                Role::Anchor => error.context("cannot make the anchor"),
                _ => error,
            })?;
        // Preserved files hold the spec's already, as the workload left them.
        if member.preserved.is_none() {
            engine.place_files(&container, &config.spec, files).await?;
        }
        if !config.spec.tmpfs.is_empty() && engine.require(Capability::Copy, "").is_ok() {
            engine.copier(&container, config.spec, false, true).await?.shape_mount_points().await?;
        }
        Ok((container, image_id))
    }

    /// Has the runtime make a container that is never started, does `work` on it, and removes it.
    pub(super) async fn with_draft(
        &self,
        mut config: ContainerConfig,
        work: impl AsyncFnOnce(&ContainerId) -> Result<()>,
    ) -> Result<()> {
        let (record, engine) = (self.check().await?, &self.engine);
        let identity =
            Identity { owner: engine.store.owner(), sandbox: &self.id, tag: &config.name };
        config.labels = labels::draft(&identity.labels(&record.current.spec, AnchorSpec::NAME, 0));
        config.is_draft = true;
        let (container, _) = engine.create_pinned(&config).await?;
        work(&container).await.and(engine.remove_container(&self.id, &container).await)
    }
}

/// The member that takes the place of this one, with no container yet.
fn successor(record: &Record, member: &Member) -> Member {
    let mut fresh = Member::plan(record.name(), &member.name, member.role);
    (fresh.image, fresh.origin) = (member.image.clone(), member.pinned_image().cloned());
    (fresh.task, fresh.lost) = (member.task.clone(), member.lost.clone());
    fresh.task.iter_mut().for_each(TaskRecord::detach);
    fresh.image_volumes.clone_from(&member.image_volumes);
    fresh.fallback.clone_from(&member.fallback);
    fresh
}
