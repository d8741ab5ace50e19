//! Rebuilding records from container labels, after the state folder was lost.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandbox_driver_api::{AnchorSpec, Desired, Error, Result, SandboxId, Status};

use super::engine::{Engine, published};
use crate::backend::Listed;
use crate::labels::{self, Blueprint};
use crate::model::{Generation, Record};
use crate::store::Durability;

fn member(container: &Listed) -> String {
    container.labels.get(labels::MEMBER).cloned().unwrap_or_default()
}

impl Engine {
    pub(super) async fn adopt(self: &Arc<Self>) -> Result<Vec<Status>> {
        self.verify_runtime().await?;
        let mut sandboxes: BTreeMap<SandboxId, Vec<Listed>> = BTreeMap::new();
        for container in self.owned((labels::OWNER, self.store.owner().as_str())).await? {
            if let Some(id) = container.labels.get(labels::SANDBOX) {
                sandboxes.entry(SandboxId::new(id)).or_default().push(container);
            }
        }
        self.store.sync().await?;
        let (mut adopted, mut failure) = (Vec::new(), None);
        for (id, containers) in sandboxes {
            if self.store.get(&id).is_ok() || self.store.was_deleted(&id).await? {
                continue;
            }
            // One sandbox that cannot be taken back keeps no other out.
            match self.adopt_one(&id, &containers).await {
                Ok(status) => adopted.extend(status),
                Err(error) => {
                    failure = Some(error.context(format!("cannot adopt the sandbox {id}")))
                }
            }
        }
        adopted.sort_by(|a, b| a.name.cmp(&b.name));
        match failure {
            Some(error) if adopted.is_empty() => Err(error),
            Some(error) => Err(error.with_outcome_unknown()),
            None => Ok(adopted),
        }
    }

    async fn adopt_one(
        self: &Arc<Self>,
        id: &SandboxId,
        containers: &[Listed],
    ) -> Result<Option<Status>> {
        let Some(generation) = self.rebuild(id, containers).await? else { return Ok(None) };
        let mut record = Record::new(id.clone(), generation, self.clock.now());
        record.serial =
            containers.iter().filter_map(labels::generation).max().unwrap_or(record.serial);
        if containers
            .iter()
            .any(|container| container.running && member(container) != AnchorSpec::NAME)
        {
            record.desired = Desired::Running;
        }
        for own in containers.iter().map(|container| labels::volumes(&container.labels)) {
            record.image_volumes.extend(own.image.into_iter().flat_map(|all| all.into_values()));
            record.file_volumes.extend(own.files);
        }
        self.restore_files(id, &record.current).await?;
        self.store.insert(record).await?;
        self.look(id).await?;
        // A list does not count a paused container as running.
        let desired = self.change(id, Durability::Intent, |record| {
            if record.any_workload_alive() {
                record.desired = Desired::Running;
            }
            Ok(())
        });
        desired.await?;
        published(&*self.refresh(id).await?).map(Some)
    }

    /// The generation that is running, or else the oldest: an unfinished replace rolls back.
    /// `None` if only an anchor is left.
    async fn rebuild(&self, id: &SandboxId, containers: &[Listed]) -> Result<Option<Generation>> {
        let workloads =
            || containers.iter().filter(|container| member(container) != AnchorSpec::NAME);
        let Some(chosen) = workloads().min_by_key(|c| (!c.running, labels::generation(c))) else {
            return Ok(None);
        };
        let number = labels::generation(chosen);
        let mut kept: Vec<&Listed> =
            containers.iter().filter(|c| labels::generation(c) == number).collect();
        kept.sort_by_key(|container| (member(container), !container.running));
        kept.dedup_by_key(|container| member(container));

        let (mut parts, mut findings) = (BTreeMap::new(), BTreeMap::new());
        for container in kept.iter().filter(|container| member(container) != AnchorSpec::NAME) {
            let blueprint = Blueprint::read(&container.labels)?;
            let launch = self.query(self.backend.inspect_launch(&container.id)).await?;
            let probes = blueprint.loses_probes(&launch).then(|| "the probes".to_owned());
            let binds = launch.binds.clone();
            let (index, mut part) = (blueprint.index, blueprint.complete(launch)?);
            for spec in &mut part.containers {
                let (source, files) = self.read_back_files(id, container, &binds, spec).await?;
                let files = files.into_iter().map(|target| format!("the file {target}"));
                findings.insert(spec.name.clone(), (source, files.chain(probes.clone()).collect()));
            }
            parts.insert(index, part);
        }
        let spec = parts.into_values().reduce(|mut whole, part| {
            whole.containers.extend(part.containers);
            whole
        });
        let mut spec = spec.ok_or_else(|| Error::runtime("its labels name no workload"))?;
        // The one workload that is left of several still needs their anchor.
        if spec.effective_anchor().is_none()
            && kept.iter().any(|container| member(container) == AnchorSpec::NAME)
        {
            spec.anchor = Some(AnchorSpec::default());
        }
        spec.validate()?;
        let mut generation = Generation::plan(number.unwrap_or(1), spec);
        for planned in &mut generation.members {
            if let Some(found) = kept.iter().find(|container| member(container) == planned.name) {
                planned.tag = found.labels.get(labels::TAG).cloned().unwrap_or_default();
                planned.image = found.labels.get(labels::IMAGE).cloned();
                planned.image_volumes = labels::volumes(&found.labels).image;
                (planned.file_source, planned.lost) =
                    findings.remove(&planned.name).unwrap_or_default();
                (planned.container, planned.absent) = (Some(found.id.clone()), false);
            }
        }
        Ok(Some(generation))
    }
}
