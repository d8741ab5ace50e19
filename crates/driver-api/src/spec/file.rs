//! Specs as people write them: flat for one container, with `[[containers]]` for several.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::container::with_container_fields;
use super::{
    AnchorSpec, ByteSize, ContainerSpec, Cpus, Device, Egress, EgressRule, Env, File, Mount,
    Network, OnExpiry, PodSettings, Port, Probe, Profile, RestartPolicy, Seccomp, Tmpfs,
};
use crate::written::{is_default, span};
use crate::{Error, PullPolicy, Result, Signal};

macro_rules! define {
    (
        switches { $(#[doc = $doc:literal] $switch:ident,)+ }
        $($(#[$meta:meta])* $field:ident: $type:ty,)+
    ) => {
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
            /// A set of defaults. Whatever the spec itself sets wins.
            #[serde(default, skip_serializing_if = "is_default")]
            pub profile: Option<Profile>,
            /// Where it may connect to. The default is `all`, or with an allow list `none`.
            #[serde(default, skip_serializing_if = "is_default")]
            pub egress: Option<Egress>,
            /// Where it may connect to on top of that.
            #[serde(default, skip_serializing_if = "is_default")]
            pub egress_allow: Vec<EgressRule>,
            /// How long after its creation it expires, unless it is renewed.
            #[serde(default, skip_serializing_if = "is_default", with = "span")]
            #[schemars(with = "Option<String>")]
            pub ttl: Option<Duration>,
            /// How long it may go without a command, a connection or a copy before it expires.
            #[serde(default, skip_serializing_if = "is_default", with = "span")]
            #[schemars(with = "Option<String>")]
            pub idle_timeout: Option<Duration>,
            /// What a supervisor does then. The default is to stop it.
            #[serde(default, skip_serializing_if = "is_default")]
            pub on_expiry: OnExpiry,
            /// On Kubernetes, where it runs and as whom.
            #[serde(default, skip_serializing_if = "is_default")]
            pub pod: PodSettings,
            /// Settings for the anchor.
            pub anchor: Option<AnchorSpec>,
            /// The workloads. A single one may stand here without a list, from `image` on.
            containers: Option<Vec<ContainerSpec>>,
            /// The image of the only workload.
            image: Option<String>,
            $($(#[$meta])* #[serde(default, skip_serializing_if = "is_default")] $field: $type,)+
            $(#[doc = $doc] $switch: Option<bool>,)+
        }

        impl SpecFile {
            /// The workloads: those of the list, or else the one that stands without it.
            pub(super) fn take_containers(&mut self) -> Result<Vec<ContainerSpec>> {
                let mut flat = ContainerSpec {
                    $($field: std::mem::take(&mut self.$field),)+
                    ..ContainerSpec::new(self.image.take().unwrap_or_default())
                };
                $(flat = self.$switch.into_iter().fold(flat, ContainerSpec::$switch);)+
                containers(flat, self.containers.take(), self.profile.is_some())
            }
        }
    };
}
with_container_fields!(define);

fn containers(
    flat: ContainerSpec,
    listed: Option<Vec<ContainerSpec>>,
    has_profile: bool,
) -> Result<Vec<ContainerSpec>> {
    let Some(listed) = listed else {
        require!(!flat.image.is_empty(), "the spec needs an image, or [[containers]]");
        return Ok(vec![flat]);
    };
    let set = flat.fields_in_use().next().or(flat.switch_set_off().filter(|_| has_profile));
    match (!flat.image.is_empty()).then_some("image").or(set) {
        Some(key) => Err(Error::invalid(format!(
            "with [[containers]], the key {key} belongs inside each container"
        ))),
        None => Ok(listed),
    }
}
