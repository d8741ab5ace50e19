//! What a container needs at each start that its OCI spec cannot hold. It is kept as JSON in an
//! extension of containerd's record, so a later release may only add fields with defaults.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use containerd_client::services::v1::Container;
use prost_types::Any;
use sandbox_driver_api::{AnchorSpec, Error, Network, Port, Result};
use sandbox_driver_core::backend::ContainerConfig;
use serde::{Deserialize, Serialize};

const EXTENSION: &str = "sandbox-driver.settings";

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Settings {
    pub image_id: String,
    /// `USER[:GROUP]`, which the container's own files give numbers.
    pub user: String,
    pub log_bytes: u64,
    pub is_anchor: bool,
    /// `None` if it joins its anchor's.
    pub network: Option<Network>,
    pub ports: Vec<Port>,
    pub extra_hosts: BTreeMap<String, IpAddr>,
    pub dns: Vec<IpAddr>,
    pub dns_search: Vec<String>,
}

impl Settings {
    pub(crate) fn new(config: &ContainerConfig, image: &crate::image::Image) -> Self {
        let image = image.info();
        let mut settings = Self {
            image_id: image.id,
            user: config.spec.user.clone().or(image.user).unwrap_or_default(),
            log_bytes: config.log_bytes(),
            is_anchor: config.is_anchor,
            ..Self::default()
        };
        if let Some(networking) = config.networking.clone() {
            (settings.network, settings.ports) = (Some(networking.network), networking.ports);
            (settings.dns, settings.dns_search) = (networking.dns, networking.dns_search);
            settings.extra_hosts = networking.extra_hosts;
        }
        settings
    }

    /// Another client's container has none, and gets the defaults.
    pub(crate) fn of(container: &Container) -> Result<Self> {
        let Some(stored) = container.extensions.get(EXTENSION) else { return Ok(Self::default()) };
        let mut settings: Self = serde_json::from_slice(&stored.value).map_err(|error| {
            Error::runtime(format!("the settings of {} make no sense: {error}", container.id))
        })?;
        // Release 0.1 said so only in the driver's label.
        let member = container.labels.get("sandbox-driver.member");
        settings.is_anchor |= member.is_some_and(|name| name == AnchorSpec::NAME);
        Ok(settings)
    }

    pub(crate) fn extensions(&self) -> HashMap<String, Any> {
        let value = serde_json::json!(self).to_string().into_bytes();
        [(EXTENSION.to_owned(), Any { type_url: EXTENSION.to_owned(), value })].into()
    }

    pub(crate) fn is_bridged(&self) -> bool {
        self.network.as_ref().is_some_and(Network::is_bridged)
    }
}
