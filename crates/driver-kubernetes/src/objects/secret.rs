//! The Secrets of a sandbox: each generation's spec, and the last lines of its log.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use sandbox_driver_api::{Error, ErrorKind, Result, SandboxSpec};

use super::names::{Part, log_name};
use super::record::Stored;

/// What Kubernetes lets a Secret hold.
const SECRET_BYTES: usize = 1 << 20;
const SPEC: &str = "spec";
/// The name of the Pod that a log is from.
const POD: &str = "_pod";

pub(super) fn env_key(container: usize, variable: usize) -> String {
    format!("env-{container}-{variable}")
}

pub(super) fn file_key(container: usize, file: usize) -> String {
    format!("file-{container}-{file}")
}

/// Each variable and each file has a key of its own, for the Pod to refer to, and the rest of the
/// spec is under one more.
pub(super) fn spec_data(spec: &SandboxSpec) -> Result<BTreeMap<String, ByteString>> {
    let (mut rest, mut data) = (spec.clone(), BTreeMap::new());
    for (place, container) in rest.containers.iter_mut().enumerate() {
        for (variable, value) in container.env.values_mut().enumerate() {
            data.insert(env_key(place, variable), ByteString(std::mem::take(value).into()));
        }
        for (file, own) in container.files.iter_mut().enumerate() {
            data.insert(
                file_key(place, file),
                ByteString(own.content.take().unwrap_or_default().bytes().to_vec()),
            );
        }
    }
    let json = serde_json::to_vec(&rest).map_err(|why| Error::invalid(why.to_string()))?;
    data.insert(SPEC.to_owned(), ByteString(json));
    if data.iter().map(|(key, value)| key.len() + value.0.len()).sum::<usize>() > SECRET_BYTES {
        return Err(Error::invalid(
            "with its `env` and `files`, the spec is larger than the 1 MiB that a Secret holds",
        ));
    }
    Ok(data)
}

pub(crate) fn spec_secret(owner: &Stored, key: &str, spec: &SandboxSpec) -> Result<Secret> {
    let (metadata, data) = (owner.dependent(Part::Spec, key), Some(spec_data(spec)?));
    // A kubelet need not watch one that cannot change.
    Ok(Secret { metadata, data, immutable: Some(true), ..Secret::default() })
}

pub(crate) fn read_spec(key: &str, secret: Option<Secret>) -> Result<SandboxSpec> {
    let unusable = |why: &str| {
        let message = format!("its spec in the Secret {key} {why}: `replace` gives it another");
        Error::new(ErrorKind::Store, message)
    };
    let mut data = secret.ok_or_else(|| unusable("is gone"))?.data.unwrap_or_default();
    let mut take =
        |key: &str| data.remove(key).map(|value| value.0).ok_or_else(|| unusable("is damaged"));
    // A key that this release does not know may be a guard, so no Pod is made without it.
    let mut spec: SandboxSpec = serde_json::from_slice(&take(SPEC)?)
        .map_err(|_| unusable("is damaged, or from a later release"))?;
    for (place, container) in spec.containers.iter_mut().enumerate() {
        for (variable, value) in container.env.values_mut().enumerate() {
            *value = String::from_utf8_lossy(&take(&env_key(place, variable))?).into_owned();
        }
        for (file, own) in container.files.iter_mut().enumerate() {
            own.content = Some(take(&file_key(place, file))?.into());
        }
    }
    Ok(spec)
}

/// `logs` has the end of each container's log, by its name in the Pod.
pub(crate) fn log_secret(owner: &Stored, pod: &str, logs: Vec<(String, Vec<u8>)>) -> Secret {
    let all = logs.into_iter().chain([(POD.to_owned(), pod.into())]);
    Secret {
        metadata: owner.dependent(Part::Log, &log_name(&owner.record.id)),
        data: Some(all.map(|(key, log)| (key, ByteString(log))).collect()),
        ..Secret::default()
    }
}

/// It is empty if the Secret is from another Pod.
pub(crate) fn read_log(secret: Option<Secret>, pod: &str, container: &str) -> Vec<u8> {
    let data = secret.and_then(|secret| secret.data);
    let data = data.filter(|data| data.get(POD).is_some_and(|name| name.0 == pod.as_bytes()));
    data.and_then(|mut data| data.remove(container)).unwrap_or_default().0
}
