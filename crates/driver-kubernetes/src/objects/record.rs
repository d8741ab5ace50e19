//! A record as a ConfigMap.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use sandbox_driver_api::{Error, SandboxId};

use super::names::{ID_LABEL, Part, record_name};
use crate::model::{Generation, NAME_ANNOTATION, RECORD_ANNOTATION, Record};

/// It rises only with a change that an earlier release must not work on.
const FORMAT: &str = "1";

/// A record, and which version of which object it is.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    /// The ConfigMap's name.
    pub key: String,
    pub uid: String,
    pub version: u64,
    pub record: Arc<Record>,
    /// Whatever others have put in the object's metadata.
    foreign: Option<Arc<ObjectMeta>>,
}

impl Stored {
    /// One that is still to be created.
    pub(crate) fn new(record: Record) -> Self {
        let key = record_name(&record.name);
        Self { key, uid: String::new(), version: 0, record: Arc::new(record), foreign: None }
    }

    pub(crate) fn read(json: &str) -> Option<Self> {
        Self::of(serde_json::from_str(json).ok()?)
    }

    /// `None` if it is not a driver's. A record that cannot be read gets a stand-in.
    pub(crate) fn of(ConfigMap { metadata, data, .. }: ConfigMap) -> Option<Self> {
        let id = SandboxId::new(metadata.labels.as_ref()?.get(ID_LABEL)?);
        let name = metadata.annotations.as_ref()?.get(NAME_ANNOTATION)?;
        let data = data.unwrap_or_default();
        let text = |key| data.get(key).map_or("", String::as_str);
        let read = match text("format") {
            FORMAT => serde_json::from_str::<Record>(text("record"))
                .map_err(|why| Error::malformed(&why.to_string()).to_string()),
            other => Err(format!("its format is {:?}", sandbox_driver_api::excerpt(other))),
        };
        let is_whole = |record: &Record| {
            let mut attempts = record.attempt.iter();
            (&record.name, &record.id) == (name, &id)
                && attempts.all(|own| own.tasks.len() == own.generation.workloads.len())
        };
        let read = read.and_then(|own| {
            is_whole(&own).then_some(own).ok_or("it is at odds with itself".into())
        });
        let key = metadata.name.clone().filter(|key| *key == record_name(name))?;
        let mut record = read.unwrap_or_else(|why| {
            let mut record = Record::new(name, id, Generation::default(), Timestamp::UNIX_EPOCH);
            record.unreadable =
                Some(format!("the ConfigMap {key} is damaged, or from a later release: {why}"));
            record
        });
        record.revision = text("revision").parse().unwrap_or(0).min(u64::MAX / 2);
        let (uid, version) =
            (metadata.uid.clone()?, metadata.resource_version.as_ref()?.parse().ok()?);
        let ObjectMeta { labels, annotations, finalizers, owner_references, .. } = metadata;
        let foreign = ObjectMeta {
            labels,
            annotations,
            finalizers,
            owner_references,
            ..ObjectMeta::default()
        };
        let own = own_metadata(&record);
        let foreign = (foreign != own).then(|| Arc::new(foreign));
        Some(Self { key, uid, version, record: Arc::new(record), foreign })
    }

    /// The object that takes this version's place.
    pub(crate) fn successor(&self, record: &Record) -> ConfigMap {
        let mut metadata = self.foreign.as_deref().cloned().unwrap_or_else(|| own_metadata(record));
        metadata.name = Some(self.key.clone());
        if self.version > 0 {
            (metadata.uid, metadata.resource_version) =
                (Some(self.uid.clone()), Some(self.version.to_string()));
        }
        let data = [
            ("format", FORMAT.to_owned()),
            ("revision", record.revision.to_string()),
            // Only a map with keys that are not text could fail.
            ("record", serde_json::to_string(record).unwrap_or_default()),
        ];
        let data = data.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        ConfigMap { metadata, data: Some(data), ..ConfigMap::default() }
    }

    /// The metadata of one of the sandbox's other objects, which the cluster removes with its record.
    pub(super) fn dependent(&self, part: Part, name: &str) -> ObjectMeta {
        let owner = OwnerReference {
            api_version: "v1".to_owned(),
            kind: "ConfigMap".to_owned(),
            name: self.key.clone(),
            uid: self.uid.clone(),
            // `kubectl drain` refuses a Pod that has no controller.
            controller: Some(true),
            block_owner_deletion: None,
        };
        let annotations = [(NAME_ANNOTATION, &self.record.name), (RECORD_ANNOTATION, &self.key)];
        ObjectMeta {
            name: Some(name.to_owned()),
            labels: Some(part.labels(Some(&self.record.id))),
            annotations: Some(
                annotations.map(|(key, value)| (key.to_owned(), value.clone())).into(),
            ),
            owner_references: Some(vec![owner]),
            ..ObjectMeta::default()
        }
    }
}

fn own_metadata(record: &Record) -> ObjectMeta {
    ObjectMeta {
        labels: Some(Part::Record.labels(Some(&record.id))),
        annotations: Some([(NAME_ANNOTATION.to_owned(), record.name.clone())].into()),
        ..ObjectMeta::default()
    }
}
