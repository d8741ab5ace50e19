//! What a container needs at each start that its OCI spec cannot hold. It is kept as JSON in an
//! extension of containerd's record, so a later release may only add fields with defaults.
//!
//! It is written once, as the container is made. A key that this release does not know, at any
//! depth, is passed over and stays where it is.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use containerd_client::services::v1::Container;
use prost_types::Any;
use sandbox_driver_api::{AnchorSpec, Error, ImageInfo, Network, Port, Result};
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
    pub ports: Vec<StoredPort>,
    pub extra_hosts: BTreeMap<String, IpAddr>,
    pub dns: Vec<IpAddr>,
    pub dns_search: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mac_address: Option<String>,
}

/// A published port. The spec's own type refuses a key that it does not know.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StoredPort {
    port: u16,
    pub host_ip: IpAddr,
    host_port: u16,
    protocol: String,
}

impl StoredPort {
    fn new(port: &Port) -> Self {
        let &Port { port, host_ip, host_port, protocol, .. } = port;
        Self { port, host_ip, host_port, protocol: protocol.to_string() }
    }

    /// A protocol of a later release refuses a start, and leaves the container readable.
    pub(crate) fn port(&self) -> Result<Port> {
        let unknown =
            |_| Error::unsupported(format_args!("the protocol {:?} in `ports`", self.protocol));
        let protocol = self.protocol.parse().map_err(unknown)?;
        Ok(Port::new(self.port).host_ip(self.host_ip).host_port(self.host_port).protocol(protocol))
    }
}

impl Settings {
    pub(crate) fn new(config: &ContainerConfig, image: ImageInfo) -> Self {
        let mut settings = Self {
            image_id: image.id,
            user: config.spec.user.clone().or(image.user).unwrap_or_default(),
            log_bytes: config.log_bytes(),
            is_anchor: config.is_anchor,
            ..Self::default()
        };
        if let Some(networking) = config.networking.clone() {
            settings.network = Some(networking.network);
            settings.ports = networking.ports.iter().map(StoredPort::new).collect();
            (settings.dns, settings.dns_search) = (networking.dns, networking.dns_search);
            (settings.extra_hosts, settings.mac_address) =
                (networking.extra_hosts, networking.mac_address);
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

#[cfg(test)]
mod tests {
    use sandbox_driver_api::{ContainerSpec, ErrorKind};
    use serde_json::{Value, json};

    use super::*;

    fn release_0_1() -> Value {
        json!({
            "image_id": "", "user": "", "log_bytes": 100 << 20, "is_anchor": false,
            "network": "bridge", "extra_hosts": {}, "dns": [], "dns_search": [],
            "ports": [{"port": 53, "host_ip": "127.0.0.1", "host_port": 5353, "protocol": "udp"}],
        })
    }

    fn read(stored: &Value) -> Settings {
        let stored = Any { type_url: EXTENSION.to_owned(), value: stored.to_string().into_bytes() };
        let extensions = [(EXTENSION.to_owned(), stored)].into();
        Settings::of(&Container { extensions, ..Container::default() }).unwrap()
    }

    #[test]
    fn they_are_written_as_release_0_1_reads_them() {
        let mut config = ContainerConfig::new("c", ContainerSpec::new("i"));
        let networking = config.networking.as_mut().unwrap();
        (networking.network, networking.ports) =
            (Network::Bridge, vec!["5353:53/udp".parse().unwrap()]);
        let written = Settings::new(&config, ImageInfo::default()).extensions();
        assert_eq!(
            serde_json::from_slice::<Value>(&written[EXTENSION].value).unwrap(),
            release_0_1()
        );
    }

    #[test]
    fn an_unknown_key_at_any_depth_is_passed_over() {
        let mut later = release_0_1();
        later["egress"] = json!({"allow": [{"cidr": "10.0.0.0/8"}]});
        later["ports"][0]["limits"] = json!({"rate": 5});
        let settings = read(&later);
        assert_eq!(json!(settings), release_0_1());
        assert_eq!(settings.ports[0].port().unwrap(), "5353:53/udp".parse().unwrap());
    }

    #[test]
    fn an_unknown_protocol_is_readable_and_refused_by_name() {
        let mut later = release_0_1();
        later["ports"][0]["protocol"] = json!("sctp");
        let error = read(&later).ports[0].port().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.message().contains("sctp"),
            "{error}"
        );
    }
}
