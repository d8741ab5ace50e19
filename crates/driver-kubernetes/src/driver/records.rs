//! Reading records, and changing them by compare-and-swap.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use sandbox_driver_api::{Error, ErrorKind, Result, SandboxId, SandboxSpec, Status};
use tokio::time::Instant;

use super::cache::Cache;
use crate::KubernetesOptions;
use crate::cluster::{Api, Kind};
use crate::model::{Generation, REVISION_STEP, Record};
use crate::objects::{Part, Stored, read_spec};

/// One sandbox, and never a later one of its name.
#[derive(Clone, Debug)]
pub(super) struct Handle {
    pub key: String,
    pub name: String,
    pub id: SandboxId,
}

impl From<&Stored> for Handle {
    fn from(Stored { key, record, .. }: &Stored) -> Self {
        Self { key: key.clone(), name: record.name.clone(), id: record.id.clone() }
    }
}

#[derive(Clone)]
pub(super) struct Records {
    pub api: Arc<Api>,
    pub cache: Arc<Cache>,
    pub options: Arc<KubernetesOptions>,
}

/// Fails if the record only stands in for one that cannot be read.
pub(super) fn readable(record: &Record) -> Result<()> {
    record.unreadable.iter().try_for_each(|why| Err(Error::new(ErrorKind::Store, why)))
}

impl Records {
    /// Asks the cluster for the latest record under a key.
    pub(super) async fn read(&self, key: &str) -> Result<Option<Stored>> {
        let known = self.cache.get(key);
        let strange = || {
            let message =
                format!("the ConfigMap {key} lacks the labels and annotations of a record");
            Error::new(ErrorKind::Store, message)
        };
        let found = self.api.get::<ConfigMap>(Kind::ConfigMap, key).await?;
        match (found.map(|found| Stored::of(found).ok_or_else(strange)).transpose()?, known) {
            (Some(stored), _) => self.cache.put(stored),
            (None, Some(known)) => self.cache.remove(key, &known.record.id),
            (None, None) => {}
        }
        Ok(self.cache.get(key))
    }

    /// Lists every record into the cache, and gives the list's version.
    pub(super) async fn read_all(&self) -> Result<String> {
        let selector = Part::Record.selector();
        let listed =
            self.api.list(Kind::ConfigMap, ("labelSelector", &selector), Stored::read).await?;
        let version = listed.version.clone();
        self.cache.put_records(listed);
        Ok(version)
    }

    /// The record as it is known here.
    pub(super) fn get(&self, sandbox: &Handle) -> Result<Stored> {
        let found = self.cache.get(&sandbox.key).filter(|stored| stored.record.id == sandbox.id);
        found.ok_or_else(|| Error::no_such_sandbox(&sandbox.name))
    }

    pub(super) fn status(&self, sandbox: &Handle) -> Result<Status> {
        let shown = self.cache.shown(&sandbox.key).filter(|shown| shown.id == sandbox.id);
        shown.map(Arc::unwrap_or_clone).ok_or_else(|| Error::no_such_sandbox(&sandbox.name))
    }

    /// `None` if its name is taken.
    pub(super) async fn create(&self, mut record: Record) -> Result<Option<Stored>> {
        record.revision = REVISION_STEP;
        let new = Stored::new(record);
        match self.api.create(Kind::ConfigMap, &new.successor(&new.record)).await {
            Err(refusal) if refusal.is_conflict() && refusal.error.message().contains("exists") => {
                Ok(None)
            }
            created => self.keep(created?).map(Some),
        }
    }

    fn keep(&self, written: ConfigMap) -> Result<Stored> {
        let stored = Stored::of(written)
            .ok_or_else(|| Error::runtime("the cluster has changed a record's labels"))?;
        self.cache.put(stored.clone());
        Ok(stored)
    }

    /// Applies `change` to the latest record, as often as another writer is first. A record that
    /// stays the same is not written, and so may be one that is out of date.
    pub(super) async fn change<T>(
        &self,
        sandbox: &Handle,
        change: impl Fn(&mut Record) -> Result<T>,
    ) -> Result<(Stored, T)> {
        let deadline = Instant::now() + self.options.operation_timeout;
        loop {
            let stored = self.get(sandbox)?;
            readable(&stored.record)?;
            let mut record = Record::clone(&stored.record);
            let (value, is_behind) = (change(&mut record)?, self.cache.is_behind(&sandbox.key));
            if record == *stored.record && !is_behind {
                return Ok((stored, value));
            }
            if is_behind || record.status() != stored.record.status() {
                record.revision += REVISION_STEP;
            }
            match self.api.update(Kind::ConfigMap, &sandbox.key, &stored.successor(&record)).await {
                Ok(written) => return Ok((self.keep(written)?, value)),
                Err(lost)
                    if (lost.is_conflict() || lost.is_not_found()) && Instant::now() < deadline =>
                {
                    self.read(&sandbox.key).await?;
                }
                Err(refusal) => return Err(refusal.error),
            }
        }
    }

    /// The spec of one generation, with its secrets.
    pub(super) async fn spec(&self, generation: &Generation) -> Result<SandboxSpec> {
        read_spec(&generation.key, self.api.get(Kind::Secret, &generation.key).await?)
    }
}
