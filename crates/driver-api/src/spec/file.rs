//! Specs as people write them: flat for one container, with `[[containers]]` for several.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::container::with_container_fields;
use super::written::{is_default, span};
use super::{
    AnchorSpec, ByteSize, ContainerSpec, Cpus, Device, Env, File, Mount, MountSource, Network,
    Port, Probe, RestartPolicy, SandboxSpec, Seccomp, Tmpfs, limits,
};
use crate::{Error, PullPolicy, Result, Signal};

macro_rules! define {
    ($($(#[$meta:meta])* $field:ident: $type:ty,)+) => {
        #[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        #[schemars(inline)]
        pub(super) struct SpecFile {
            /// Letters, digits, `_`, `.` and `-`, starting with a letter or digit.
            name: String,
            /// Labels for the status and for every container.
            #[serde(default)]
            labels: BTreeMap<String, String>,
            /// `none`, `host`, `bridge`, or the name of a network.
            #[serde(default)]
            network: Network,
            /// Ports to publish on the host. They need a bridged network.
            #[serde(default)]
            ports: Vec<Port>,
            /// The host name. The default is the sandbox's name, or on the network `host` the host's.
            #[serde(default)]
            hostname: Option<String>,
            /// Names and their addresses, for `/etc/hosts`.
            #[serde(default)]
            extra_hosts: BTreeMap<String, IpAddr>,
            /// Name servers, in place of the host's.
            #[serde(default)]
            dns: Vec<IpAddr>,
            /// Search domains, in place of the host's.
            #[serde(default)]
            dns_search: Vec<String>,
            /// Another OCI runtime, such as `runsc`, by the name that the daemon knows.
            #[serde(default)]
            runtime: Option<String>,
            /// Whether to pull its images. The default is only those that are missing.
            #[serde(default)]
            pull: PullPolicy,
            /// When a supervisor brings it back.
            #[serde(default)]
            restart: RestartPolicy,
            /// Settings for the anchor.
            anchor: Option<AnchorSpec>,
            /// The workloads. A single one may stand here without a list, from `image` on.
            containers: Option<Vec<ContainerSpec>>,
            /// The image of the only workload.
            image: Option<String>,
            $($(#[$meta])* #[serde(default, skip_serializing_if = "is_default")] $field: $type,)+
        }

        impl TryFrom<SpecFile> for SandboxSpec {
            type Error = Error;

            fn try_from(file: SpecFile) -> Result<Self> {
                let flat = ContainerSpec {
                    $($field: file.$field,)+
                    ..ContainerSpec::new(file.image.unwrap_or_default())
                };
                Ok(Self {
                    containers: containers(flat, file.containers)?,
                    name: file.name,
                    labels: file.labels,
                    network: file.network,
                    ports: file.ports,
                    hostname: file.hostname,
                    extra_hosts: file.extra_hosts,
                    dns: file.dns,
                    dns_search: file.dns_search,
                    runtime: file.runtime,
                    pull: file.pull,
                    restart: file.restart,
                    anchor: file.anchor,
                })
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

/// Drops the value from serde's `invalid type: string "…", expected …`.
fn without_value(message: &str) -> String {
    let found =
        message.strip_prefix("invalid type: ").and_then(|rest| rest.rsplit_once(", expected "));
    found.map_or(message.to_owned(), |(value, expected)| {
        format!(
            "found {}, expected {expected}",
            value.split(['"', '`']).next().unwrap_or_default().trim_end()
        )
    })
}

impl SandboxSpec {
    /// Reads and validates a spec file. An error names the key and the line.
    ///
    /// ```
    /// let spec = sandbox_driver_api::SandboxSpec::from_toml(r#"
    ///     name = "web"
    ///     image = "busybox"
    ///     command = ["httpd", "-f"]
    ///     memory = "64Mi"
    /// "#)?;
    /// assert_eq!(spec.containers[0].name, "main");
    /// # Ok::<(), sandbox_driver_api::Error>(())
    /// ```
    pub fn from_toml(text: &str) -> Result<Self> {
        Self::from_toml_in(text, Path::new(""))
    }

    /// The same for a file that lies in `folder`: its relative paths start there.
    pub fn from_toml_in(text: &str, folder: &Path) -> Result<Self> {
        if text.len() > limits::SPEC_BYTES {
            let limit = ByteSize::new(limits::SPEC_BYTES as u64);
            return Err(Error::invalid(format!("the spec is larger than the limit of {limit}")));
        }
        // The parser would keep the CR inside a multi-line string.
        let text = text.trim_end_matches('\r').replace("\r\n", "\n");
        let at = |offset: usize, message: String| {
            let line = text.get(..offset).unwrap_or_default().split('\n').count();
            Error::invalid(format!("line {line}: {message}"))
        };
        // The parser's own rendering quotes the line, which may hold a secret.
        let refused = |error: toml::de::Error| {
            at(error.span().map_or(0, |span| span.start), without_value(error.message()))
        };
        let table = toml::de::DeTable::parse(&text).map_err(refused)?;
        if let Some((offset, digits)) = super::modes::meant_as_octal(table.get_ref()) {
            let fix = format!("write 0o{digits} or \"{digits}\"");
            return Err(at(offset, format!("the mode {digits} is a decimal number: {fix}")));
        }
        let file = SpecFile::deserialize(toml::de::Deserializer::from(table)).map_err(refused)?;
        let mut spec = Self::try_from(file)?;
        spec.resolve_paths(folder);
        spec.validate()?;
        Ok(spec)
    }

    /// Makes each relative path of the host start in `folder`.
    pub fn resolve_paths(&mut self, folder: &Path) {
        for container in &mut self.containers {
            let binds = container.volumes.iter_mut().filter_map(|mount| match &mut mount.source {
                MountSource::Bind(path) => Some(path),
                MountSource::Volume(_) => None,
            });
            let profile = match &mut container.seccomp {
                Some(Seccomp::Profile(path)) => Some(path),
                _ => None,
            };
            let sources = container.files.iter_mut().flat_map(|file| &mut file.source);
            for path in binds.chain(profile).chain(sources).chain(&mut container.env_files) {
                *path = folder.join(&path).components().collect();
            }
        }
    }
}
