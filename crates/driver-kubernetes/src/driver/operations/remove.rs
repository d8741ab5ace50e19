//! Removing a sandbox: its Pods, then its other objects, and last its record.

use std::sync::Arc;

use sandbox_driver_api::Result;

use super::lease::Op;
use super::parts::Parts;
use crate::cluster::Kind;
use crate::driver::guest_maps;
use crate::model::{Generation, PodFacts, Record};
use crate::objects::{Part, Stored, claim_name, is_own_claim, log_name};

/// Every generation that may have objects.
fn generations(record: &Record) -> impl Iterator<Item = &Generation> {
    let next = record.pending.iter().flat_map(|pending| &pending.replacement).map(|own| &own.next);
    [&record.current]
        .into_iter()
        .chain(next)
        .chain(&record.retired)
        .filter(|own| !own.key.is_empty())
}

impl Op {
    pub(super) async fn remove(&self) -> Result<()> {
        self.parts.halt(&self.sandbox).await?;
        let (stored, pending) = self.check()?;
        self.parts.remove_objects(&stored, pending.removes_volumes).await
    }

    /// Removes the objects of the generations that are no longer needed.
    pub(super) async fn tidy(&self) -> Result<()> {
        let record = self.check()?.0.record;
        let is_in_use = |own: &Generation| {
            record
                .attempt
                .as_ref()
                .is_some_and(|pod| !pod.is_over() && pod.generation.key == own.key)
        };
        let unused: Vec<_> = record.retired.iter().filter(|own| !is_in_use(own)).collect();
        for generation in &unused {
            self.parts.withdraw(generation).await?;
        }
        if !unused.is_empty() {
            let forget = |record: &mut Record| {
                record.retired.retain(|own| unused.iter().all(|gone| gone.key != own.key));
                Ok(())
            };
            self.change(forget).await?;
        }
        Ok(())
    }
}

impl Parts {
    /// What a damaged record no longer names, the cluster removes along with it.
    pub(super) async fn remove_objects(&self, stored: &Stored, volumes: bool) -> Result<()> {
        let record = &stored.record;
        if let Some(attempt) = &record.attempt {
            self.remove_pod_of(attempt).await?;
        } else if record.unreadable.is_some() {
            // A list by label has the API server read every Pod of the namespace.
            let selector = Part::Pod.selector_of(&record.id);
            let read = |json: &str| PodFacts::read(json).map(Arc::new);
            for pod in self.api.list(Kind::Pod, ("labelSelector", &selector), read).await?.items {
                self.remove_pod(pod).await?;
            }
        }
        if volumes {
            self.remove_volumes(record).await?;
        }
        for generation in generations(record) {
            self.withdraw(generation).await?;
        }
        self.api.delete(Kind::Secret, (&log_name(&record.id), None), None).await?;
        self.api.delete(Kind::ConfigMap, (&stored.key, Some(&stored.uid)), None).await?;
        self.records.cache.remove(&stored.key, &record.id);
        // Only the cluster can say whether it was the last: another driver may be deleting too.
        if let Err(error) = guest_maps::remove_with_last(&self.api).await {
            tracing::warn!(%error, "the guest's ConfigMaps are left for `gc`");
        }
        Ok(())
    }

    /// Removes the claims that a driver made, unless another sandbox uses them or may.
    async fn remove_volumes(&self, record: &Record) -> Result<()> {
        let mut unused: Vec<_> = generations(record).flat_map(|own| &own.volumes).collect();
        if unused.is_empty() {
            return Ok(());
        }
        self.records.read_all().await?;
        for other in self.records.cache.keys().iter().filter_map(|key| self.records.cache.get(key))
        {
            let other = Some(&other.record).filter(|other| other.id != record.id);
            let uses = |other: &Arc<Record>, volume| {
                other.unreadable.is_some()
                    || generations(other).any(|own| own.volumes.contains(volume))
            };
            unused.retain(|volume| !other.is_some_and(|other| uses(other, volume)));
        }
        for volume in unused {
            if let Some(claim) = self.lasting_claim(volume).await?.filter(is_own_claim) {
                self.api
                    .delete(Kind::Claim, (&claim_name(volume), claim.metadata.uid.as_deref()), None)
                    .await?;
                self.lasting_claim(volume).await?;
            }
        }
        Ok(())
    }
}
