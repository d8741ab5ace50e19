//! The ConfigMaps with the guest, which all of a namespace's sandboxes share.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::Pod;
use sandbox_driver_api::Result;

use crate::cluster::{Api, Kind};
use crate::objects::{GuestParts, Part};

/// Makes those of this build, unless they are there.
pub(super) async fn ensure(api: &Api) -> Result<()> {
    let Some(parts) = GuestParts::get() else { return Ok(()) };
    let ensure = async |part: usize| {
        let is_there = || api.has(Kind::ConfigMap, &parts.names[part]);
        if !is_there().await? {
            // Or each start of a first burst would send a copy of its own.
            let _turn = api.upload_turn.lock().await;
            if !is_there().await? {
                api.ensure(Kind::ConfigMap, &parts.config_map(part)).await?;
            }
        }
        Ok(())
    };
    tokio::try_join!(ensure(0), ensure(1)).map(drop)
}

async fn remove(api: &Api, is_kept: impl Fn(&String) -> bool) -> Result<()> {
    for name in api.names(Kind::ConfigMap, &Part::Guest.selector()).await? {
        if !is_kept(&name) {
            api.delete(Kind::ConfigMap, (&name, None), None).await?;
        }
    }
    Ok(())
}

/// Removes them all if no sandbox is left.
pub(super) async fn remove_with_last(api: &Api) -> Result<()> {
    let records = Part::Record.selector();
    if api.has_any(Kind::ConfigMap, &records).await? {
        return Ok(());
    }
    remove(api, |_| false).await?;
    // Another driver makes a sandbox, finds them there, and only then do they go.
    if api.has_any(Kind::ConfigMap, &records).await? { ensure(api).await } else { Ok(()) }
}

/// Removes those of other builds that no Pod mounts.
pub(super) async fn remove_unused(api: &Api) -> Result<()> {
    let mounted = |json: &str| {
        let volumes = serde_json::from_str::<Pod>(json).ok()?.spec?.volumes?;
        let sources = volumes.into_iter().filter_map(|volume| volume.projected?.sources).flatten();
        Some(Vec::from_iter(sources.filter_map(|source| Some(source.config_map?.name))))
    };
    let used = api.list(Kind::Pod, ("labelSelector", &Part::Pod.selector()), mounted).await?.items;
    let own = GuestParts::get().into_iter().flat_map(|parts| parts.names.clone());
    let kept: HashSet<_> = used.into_iter().flatten().chain(own).collect();
    remove(api, |name| kept.contains(name)).await?;
    remove_with_last(api).await
}
