//! What a generation has besides its Pods: a Secret, a NetworkPolicy, and claims.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use sandbox_driver_api::{Error, ErrorKind, Result, SandboxSpec, VolumeInfo};
use tokio::time::Instant;

use super::parts::Parts;
use crate::cluster::{Api, Kind};
use crate::model::{Attempt, Generation};
use crate::objects::{
    Stored, admit, claim, claim_name, is_own_claim, pod, pod_name, policy, spec_secret,
};

const POLL: Duration = Duration::from_millis(100);

async fn get_claim(api: &Api, volume: &str) -> Result<Option<PersistentVolumeClaim>> {
    Ok(api.get(Kind::Claim, &claim_name(volume)).await?)
}

pub(in crate::driver) async fn inspect_volume(
    api: &Api,
    volume: &str,
) -> Result<Option<VolumeInfo>> {
    VolumeInfo::validate_name(volume)?;
    Ok(get_claim(api, volume).await?.map(|found| VolumeInfo::new(volume, is_own_claim(&found))))
}

impl Parts {
    /// The spec as it is stored, with no reference left to a file of the driver's, and its generation.
    pub(super) async fn admit(&self, mut spec: SandboxSpec) -> Result<(SandboxSpec, Generation)> {
        spec.validate()?;
        spec.inline_files(tokio::fs::File::open, |key| std::env::var(key).ok()).await?;
        spec.validate()?;
        admit(spec, &self.options)
    }

    /// Makes a generation's objects. Its policy is there before any Pod that it is to hold.
    pub(super) async fn provide(
        &self,
        owner: &Stored,
        generation: &Generation,
        spec: &SandboxSpec,
    ) -> Result<()> {
        self.api.ensure(Kind::Secret, &spec_secret(owner, &generation.key, spec)?).await?;
        self.ensure_policy(owner, generation, spec).await?;
        self.ensure_volumes(generation).await
    }

    pub(super) async fn ensure_policy(
        &self,
        owner: &Stored,
        generation: &Generation,
        spec: &SandboxSpec,
    ) -> Result<()> {
        if generation.has_policy {
            self.api.ensure(Kind::Policy, &policy(owner, &generation.key, spec)).await?;
        }
        Ok(())
    }

    /// Makes each claim that is missing. If one cannot be made, none is.
    pub(super) async fn ensure_volumes(&self, generation: &Generation) -> Result<()> {
        let mut made = Vec::new();
        let ensuring = async {
            for volume in &generation.volumes {
                if self.lasting_claim(volume).await?.is_none()
                    && self.api.ensure(Kind::Claim, &claim(volume, &self.options)).await?
                {
                    made.push(claim_name(volume));
                }
            }
            Ok(())
        };
        let ensured: Result<()> = ensuring.await;
        for name in made.iter().filter(|_| ensured.is_err()) {
            self.api.delete(Kind::Claim, (name, None), None).await?;
        }
        ensured
    }

    /// A volume's claim, once any that is being deleted has gone.
    pub(super) async fn lasting_claim(
        &self,
        volume: &str,
    ) -> Result<Option<PersistentVolumeClaim>> {
        let deadline = Instant::now() + self.options.operation_timeout;
        loop {
            match get_claim(&self.api, volume).await? {
                Some(found)
                    if found.metadata.deletion_timestamp.is_some() && Instant::now() < deadline =>
                {
                    tokio::time::sleep(POLL).await;
                }
                Some(found) if found.metadata.deletion_timestamp.is_some() => {
                    let message = format!(
                        "the volume {volume} is being deleted, and some Pod still holds it"
                    );
                    return Err(Error::new(ErrorKind::Timeout, message));
                }
                found => return Ok(found),
            }
        }
    }

    pub(super) async fn withdraw(&self, generation: &Generation) -> Result<()> {
        self.api.delete(Kind::Secret, (&generation.key, None), None).await?;
        if generation.has_policy {
            self.api.delete(Kind::Policy, (&generation.key, None), None).await?;
        }
        Ok(())
    }

    /// Asks whether the cluster would take a Pod of this generation, and makes none.
    pub(super) async fn rehearse(
        &self,
        owner: &Stored,
        generation: &Generation,
    ) -> Result<Option<crate::cluster::Refusal>> {
        let (record, spec) = (&owner.record, self.records.spec(generation).await?);
        let attempt = Attempt::new(
            pod_name(&record.name, &record.id, 0),
            generation.clone(),
            Timestamp::now(),
        );
        match self.api.rehearse(Kind::Pod, &pod(owner, &attempt, &spec, &self.options.pod)).await {
            Err(refusal) if refusal.is_admission() => Ok(Some(refusal)),
            rehearsed => Ok(rehearsed.map(|()| None)?),
        }
    }

    /// Fails if a live sandbox could not come back as this generation, before anything is ended.
    pub(super) async fn preflight(&self, owner: &Stored, generation: &Generation) -> Result<()> {
        if owner.record.active().is_none() {
            return Ok(());
        }
        // Its own Pod still counts against a quota.
        match self
            .rehearse(owner, generation)
            .await?
            .filter(|why| !why.error.message().contains("exceeded quota"))
        {
            Some(refusal) => Err(Error::new(ErrorKind::StartFailed, refusal.error.message())),
            None => Ok(()),
        }
    }
}
