//! What the driver asks a backend to make.

use std::collections::BTreeSet;

use sandbox_driver_api::{ContainerId, ContainerSpec, Env, Namespace, Network};

use super::Labels;

/// One container to create.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ContainerConfig {
    /// A name that no other container has.
    pub name: String,
    /// The host name, unless the container joins another's network or uses the host's.
    pub hostname: Option<String>,
    /// The labels to put on it, the driver's own included.
    pub labels: Labels,
    /// Its image, command, limits and volumes. Named volumes exist already. Probes are not the
    /// backend's concern.
    pub spec: ContainerSpec,
    /// Its network, unless it joins another container's.
    pub network: Network,
    /// The anchor whose namespaces it enters at each start.
    pub join: Option<Join>,
    /// Whether other containers are going to join this one.
    pub is_anchor: bool,
}

impl ContainerConfig {
    /// The container whose namespace of this kind is to be entered, if any.
    pub fn joins(&self, namespace: Namespace) -> Option<&ContainerId> {
        let join = self.join.as_ref()?;
        join.namespaces.contains(&namespace).then_some(&join.anchor)
    }
}

/// Namespaces to enter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Join {
    /// The container that holds them.
    pub anchor: ContainerId,
    /// Which ones.
    pub namespaces: BTreeSet<Namespace>,
}

/// What a container runs, as the runtime has it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// The command line. It ends with the entrypoint and the command; an init may come first.
    pub argv: Vec<String>,
    /// The environment, the image's own variables included.
    pub env: Env,
}

impl Launch {
    /// A command line, and an environment of `KEY=value` entries.
    pub fn new(argv: Vec<String>, entries: impl IntoIterator<Item = String>) -> Self {
        let mut env = Env::default();
        for entry in entries {
            if let Some((key, value)) = entry.split_once('=') {
                env.insert(key.to_owned(), value.to_owned());
            }
        }
        Self { argv, env }
    }
}
