//! Clearing what interrupted operations have left behind.

use std::sync::Arc;

use jiff::Timestamp;
use sandbox_driver_api::{ContainerId, ErrorKind, Leftover, Operation, Result};

use super::lease::Op;
use super::parts::Parts;
use crate::cluster::Kind;
use crate::driver::guest_maps;
use crate::model::PodFacts;
use crate::objects::{Part, Stored};

pub(super) async fn gc(parts: &Arc<Parts>, dry_run: bool) -> Result<Vec<Leftover>> {
    // An attempt is recorded before its Pod is made, so the Pods are listed first.
    let (selector, read) = (Part::Pod.selector(), |json: &str| PodFacts::read(json).map(Arc::new));
    let pods = parts.api.list(Kind::Pod, ("labelSelector", &selector), read).await?.items;
    parts.records.read_all().await?;
    let (cache, mut leftovers) = (&parts.records.cache, Vec::new());
    for pod in pods {
        let owner = cache.get(&pod.record);
        let is_needed = |Stored { record, .. }: &Stored| {
            let is_own = |own: &crate::model::Attempt| match &own.uid {
                Some(uid) => *uid == pod.uid,
                None => own.pod == pod.name && own.is_active(),
            };
            record.unreadable.is_some() || record.attempt.as_ref().is_some_and(is_own)
        };
        if pod.record.is_empty() || owner.as_ref().is_some_and(is_needed) {
            continue;
        }
        // The list leaves out a record that has lost its labels.
        match parts.records.read(&pod.record).await {
            Ok(owner) if owner.as_ref().is_some_and(is_needed) => continue,
            Err(error) if error.kind() == ErrorKind::Store => continue,
            read => drop(read?),
        }
        let warn = |error: &_| tracing::warn!(pod = pod.name, %error, "it could not be removed");
        let is_removed = !dry_run && parts.remove_pod(pod.clone()).await.inspect_err(warn).is_ok();
        leftovers.push(Leftover::new(ContainerId::new(&pod.uid), &pod.sandbox, is_removed));
    }
    if dry_run {
        return Ok(leftovers);
    }
    for stored in cache.keys().iter().filter_map(|key| cache.get(key)) {
        let abandoned =
            stored.record.pending.as_ref().filter(|pending| !pending.is_held(Timestamp::now()));
        if abandoned.is_some_and(|own| {
            matches!(
                own.request.operation,
                Operation::Create | Operation::Delete | Operation::Replace
            )
        }) && let Err(error) = Op::finish_abandoned(parts, &(&stored).into()).await
        {
            tracing::warn!(sandbox = stored.record.name, %error, "an abandoned operation has failed");
        }
    }
    guest_maps::remove_unused(&parts.api).await?;
    Ok(leftovers)
}
