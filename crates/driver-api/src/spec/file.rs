//! Specs as people write them: flat for one container, with `[[containers]]` for several.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{
    AnchorSpec, ByteSize, ContainerSpec, Env, Mount, Network, Probe, RestartPolicy, SandboxSpec,
    limits,
};
use crate::{Error, Result};

/// The container's keys are repeated here, since a flattened struct cannot refuse unknown keys.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SpecFile {
    name: String,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    network: Network,
    #[serde(default)]
    restart: RestartPolicy,
    anchor: Option<AnchorSpec>,
    containers: Option<Vec<ContainerSpec>>,
    image: Option<String>,
    entrypoint: Option<Vec<String>>,
    command: Option<Vec<String>>,
    #[serde(default)]
    env: Env,
    memory: Option<ByteSize>,
    #[serde(default)]
    init: bool,
    #[serde(default)]
    volumes: Vec<Mount>,
    readiness: Option<Probe>,
    liveness: Option<Probe>,
}

impl TryFrom<SpecFile> for SandboxSpec {
    type Error = Error;

    fn try_from(file: SpecFile) -> Result<Self> {
        let flat = ContainerSpec {
            name: ContainerSpec::default_name(),
            image: file.image.unwrap_or_default(),
            entrypoint: file.entrypoint,
            command: file.command,
            env: file.env,
            memory: file.memory,
            init: file.init,
            volumes: file.volumes,
            readiness: file.readiness,
            liveness: file.liveness,
        };
        let containers = match file.containers {
            None if flat.image.is_empty() => {
                return Err(Error::invalid("the spec needs an image, or [[containers]]"));
            }
            None => vec![flat],
            Some(containers) if flat == ContainerSpec::new("") => containers,
            Some(_) => {
                return Err(Error::invalid(
                    "with [[containers]], the keys image, entrypoint, command, env, memory, init, \
                     volumes, readiness and liveness belong inside each container",
                ));
            }
        };
        let SpecFile { name, labels, network, restart, anchor, .. } = file;
        Ok(Self { name, labels, network, restart, anchor, containers })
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
        if text.len() > limits::SPEC_BYTES {
            let limit = ByteSize::new(limits::SPEC_BYTES as u64);
            return Err(Error::invalid(format!("the spec is larger than the limit of {limit}")));
        }
        // The parser's own rendering quotes the line, which may hold a secret.
        let file: SpecFile = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            Error::invalid(format!(
                "line {}: {}",
                before.split('\n').count(),
                without_value(error.message())
            ))
        })?;
        let spec = Self::try_from(file)?;
        spec.validate()?;
        Ok(spec)
    }
}
