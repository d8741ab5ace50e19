//! Starting a sandbox's containers, and making those that are missing.

use std::sync::atomic::Ordering;

use sandbox_driver_api::{
    ContainerId, ContainerSpec, Namespace, Network, Operation, Request, Result, Role,
};

use super::lease::Op;
use crate::backend::{ContainerConfig, Join, Networking};
use crate::labels::Identity;
use crate::model::{Generation, Launched, Life, Member, Record};
use crate::store::Durability;

impl Op {
    /// Starts every member that is not alive, the anchor first. A failure stops the others again.
    pub(super) async fn launch(&self) -> Result<()> {
        let undo = Request::new(Operation::Start);
        let record = self.check().await?;
        let sound =
            |anchor: &Member| anchor.alive().is_none_or(|life| life.monitor_death().is_none());
        let whole = record.members().iter().all(|member| !member.absent);
        let anchor_may_stay = whole && record.current.anchor().is_none_or(sound);
        if !record.any_workload_alive() && !anchor_may_stay {
            self.halt(&undo, super::AT_ONCE).await?;
        }
        self.engine.settle(&self.id).await?;
        if !self.await_agreement().await? || !whole {
            self.refit().await?;
        }
        self.freeze(false).await?;

        self.amend(Durability::Lease, |pending| {
            (pending.launching, pending.retired) = (true, None)
        })
        .await?;
        let record = self.check().await?;
        let mut started = Vec::new();
        let mut outcome = Ok(());
        for member in record.members().iter().filter(|member| member.alive().is_none()) {
            match self.start_member(&record, member).await {
                Ok(launched) => started.push((&member.tag, launched)),
                Err(error) => {
                    outcome =
                        Err(error.context(format!("cannot start {}", label(&record, member))));
                    break;
                }
            }
        }
        self.change(Durability::Lease, |record| {
            record.pending.iter_mut().for_each(|pending| pending.launching = false);
            for member in &mut record.current.members {
                member.launched =
                    started.iter().find(|(tag, _)| **tag == member.tag).map(|(_, how)| *how);
                member.epoch += 1;
            }
        })
        .await?;
        let looked = self.look().await;
        if outcome.as_ref().is_err_and(|error| !error.is_retryable()) {
            self.halt(&undo, super::AT_ONCE).await?;
        }
        outcome.and(looked)?;
        self.engine.settle(&self.id).await.map(drop)
    }

    async fn start_member(&self, record: &Record, member: &Member) -> Result<Launched> {
        let container = member.existing()?;
        self.check().await?;
        self.effects.started.store(true, Ordering::Relaxed);
        let pid = self.engine.backend.prepare(container).await?;
        if let Some(pid) = pid {
            self.engine.hold(record, member, pid);
        }
        self.engine.backend.start(container).await?;
        Ok(Launched { pid })
    }

    /// Makes a new container for each member whose own is absent, or is stuck in a runtime that
    /// will not admit its death. Nothing may be alive. Files are kept where there are any to keep.
    pub(super) async fn refit(&self) -> Result<()> {
        let record = self.check().await?;
        let unfit = |member: &Member| {
            member.absent || member.life.as_ref().is_some_and(Life::awaits_report)
        };
        // A workload is tied to its anchor's id.
        let all = record.current.anchor().is_some_and(unfit);
        for member in record.members().iter().filter(|member| all || unfit(member)).rev() {
            let mut fresh = Member::plan(record.name(), &member.name, member.role);
            fresh.life = member.life.clone();
            fresh.life.iter_mut().for_each(Life::detach);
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
            let container = self.create_container(plan, &plan.members[index]).await?;
            self.change(Durability::Intent, |record| {
                if let Some(member) =
                    generation(record).and_then(|plan| plan.members.get_mut(index))
                {
                    (member.container, member.absent) = (Some(container.clone()), false);
                    member.epoch += 1;
                }
            })
            .await?;
        }
    }

    async fn create_container(&self, plan: &Generation, member: &Member) -> Result<ContainerId> {
        let (engine, sandbox) = (&self.engine, &plan.spec);
        let anchor = sandbox.effective_anchor();
        let mut spec = plan.container_spec(member).cloned().unwrap_or_else(|| {
            let image = anchor.as_ref().and_then(|anchor| anchor.image.as_ref());
            ContainerSpec::new(image.unwrap_or(&engine.config.anchor_image)).name(&member.name)
        });
        if let Some(image) = &member.preserved {
            spec.image.clone_from(image);
        }
        for volume in spec.volumes.iter().filter_map(|mount| mount.volume_name()) {
            let owner = (crate::labels::OWNER, engine.store.owner().as_str());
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
        let files = engine.stage_files(&self.id, &member.tag, &mut spec).await?;
        let identity =
            Identity { owner: engine.store.owner(), sandbox: &self.id, tag: &member.tag };
        let config = ContainerConfig {
            name: member.tag.clone(),
            hostname: sandbox.hostname.clone().or(named),
            labels: identity.labels(sandbox, &member.name, plan.number),
            spec,
            image_id: None,
            networking,
            runtime: sandbox.runtime.clone(),
            join,
            is_anchor: member.role == Role::Anchor,
        };
        let container =
            engine.backend.create(&config).await.map_err(|error| match member.role {
                Role::Anchor => error.context("cannot make the anchor"),
                _ => error,
            })?;
        // Preserved files hold the spec's already, as the workload left them.
        if member.preserved.is_none() {
            engine.place_files(&container, files).await?;
        }
        Ok(container)
    }
}

fn label(record: &Record, member: &Member) -> String {
    match record.members() {
        [_] => record.name().to_owned(),
        _ => format!("{} of {}", member.name, record.name()),
    }
}
