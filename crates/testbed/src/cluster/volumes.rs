//! A provisioner that gives each claim a folder which both nodes see.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::api::{PostParams, WatchEvent, WatchParams};
use kube::{Api, Client};
use serde_json::json;

use super::hosts::NODES;

pub(super) async fn provision(admin: Client, folder: PathBuf) {
    let claims = Api::<PersistentVolumeClaim>::all(admin.clone());
    let follow = async || {
        let mut events = claims.watch(&WatchParams::default(), "0").await?.boxed();
        while let Some(event) = events.try_next().await? {
            if let WatchEvent::Added(claim) = event {
                provide(&admin, &folder, claim).await?;
            }
        }
        anyhow::Ok(())
    };
    // A watch fails whenever a scenario stops the API server.
    loop {
        let _ = follow().await;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

async fn provide(
    admin: &Client,
    folder: &Path,
    PersistentVolumeClaim { metadata, spec, .. }: PersistentVolumeClaim,
) -> Result<()> {
    let (uid, spec) = metadata.uid.zip(spec).context("a claim has no uid")?;
    std::fs::create_dir_all(folder.join(&uid))?;
    let nodes = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": NODES});
    let volume: PersistentVolume = serde_json::from_value(json!({
        "metadata": {"name": uid},
        "spec": {
            "storageClassName": spec.storage_class_name,
            "accessModes": spec.access_modes,
            "capacity": spec.resources.and_then(|resources| resources.requests),
            "claimRef": {"namespace": metadata.namespace, "name": metadata.name, "uid": uid},
            "local": {"path": folder.join(&uid)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [nodes]}]}},
        },
    }))?;
    match Api::all(admin.clone()).create(&PostParams::default(), &volume).await {
        Err(kube::Error::Api(refusal)) if refusal.code == 409 => Ok(()),
        made => Ok(made.map(drop)?),
    }
}
