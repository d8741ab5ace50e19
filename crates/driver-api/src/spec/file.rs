//! Specs as people write them: flat for one container, with `[[containers]]` for several.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::container::with_container_fields;
use super::{
    AnchorSpec, ByteSize, ContainerSpec, Cpus, Device, Env, File, Mount, Network, Port, Probe,
    RestartPolicy, Seccomp, Tmpfs,
};
use crate::written::{is_default, span};
use crate::{Error, PullPolicy, Result, Signal};

macro_rules! define {
    ($($(#[$meta:meta])* $field:ident: $type:ty,)+) => {
        #[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        #[schemars(inline)]
        pub(super) struct SpecFile {
            /// Letters, digits, `_`, `.` and `-`, starting with a letter or digit.
            pub name: String,
            /// Labels for the status and for every container.
            #[serde(default)]
            pub labels: BTreeMap<String, String>,
            /// `none`, `host`, `bridge`, or the name of a network.
            #[serde(default)]
            pub network: Network,
            /// Ports to publish on the host. They need a bridged network.
            #[serde(default)]
            pub ports: Vec<Port>,
            /// The host name. The default is the sandbox's name, or on the network `host` the host's.
            #[serde(default)]
            pub hostname: Option<String>,
            /// Names and their addresses, for `/etc/hosts`.
            #[serde(default)]
            pub extra_hosts: BTreeMap<String, IpAddr>,
            /// Name servers, in place of the host's.
            #[serde(default)]
            pub dns: Vec<IpAddr>,
            /// Search domains, in place of the host's.
            #[serde(default)]
            pub dns_search: Vec<String>,
            /// Another OCI runtime, such as `runsc`, by the name that the daemon knows.
            #[serde(default)]
            pub runtime: Option<String>,
            /// Whether to pull its images. The default is only those that are missing.
            #[serde(default)]
            pub pull: PullPolicy,
            /// Whether its workloads get the guest. The default is yes, where the driver has one.
            #[serde(default)]
            pub guest: Option<bool>,
            /// When a supervisor brings it back.
            #[serde(default)]
            pub restart: RestartPolicy,
            /// Settings for the anchor.
            pub anchor: Option<AnchorSpec>,
            /// The workloads. A single one may stand here without a list, from `image` on.
            containers: Option<Vec<ContainerSpec>>,
            /// The image of the only workload.
            image: Option<String>,
            $($(#[$meta])* #[serde(default, skip_serializing_if = "is_default")] $field: $type,)+
        }

        impl SpecFile {
            /// The workloads: those of the list, or else the one that stands without it.
            pub(super) fn take_containers(&mut self) -> Result<Vec<ContainerSpec>> {
                let flat = ContainerSpec {
                    $($field: std::mem::take(&mut self.$field),)+
                    ..ContainerSpec::new(self.image.take().unwrap_or_default())
                };
                containers(flat, self.containers.take())
            }
        }
    };
}
with_container_fields!(define);

fn containers(
    flat: ContainerSpec,
    listed: Option<Vec<ContainerSpec>>,
) -> Result<Vec<ContainerSpec>> {
    let Some(listed) = listed else {
        require!(!flat.image.is_empty(), "the spec needs an image, or [[containers]]");
        return Ok(vec![flat]);
    };
    match (!flat.image.is_empty()).then_some("image").or(flat.fields_in_use().next()) {
        Some(key) => Err(Error::invalid(format!(
            "with [[containers]], the key {key} belongs inside each container"
        ))),
        None => Ok(listed),
    }
}
