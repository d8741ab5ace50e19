//! What a sandbox is made of.

mod anchor;
mod capabilities;
mod container;
mod cpus;
mod egress;
mod env;
mod file;
mod inline;
pub mod limits;
mod modes;
mod mount;
mod names;
mod network;
mod parse;
mod placed;
mod pod;
mod policy;
mod probe;
mod profile;
mod sandbox;
mod security;
mod size;
mod validate;

pub use anchor::{AnchorSpec, Namespace};
pub use container::ContainerSpec;
pub use cpus::Cpus;
pub use egress::{Egress, EgressRule};
pub use env::Env;
pub use mount::{Mount, MountSource, Relabel, Tmpfs};
pub use network::{Network, Port, Protocol};
pub use placed::{Content, File};
pub use pod::{PodSettings, Toleration};
pub use policy::{OnExpiry, Profile, PullPolicy, RestartPolicy};
pub use probe::{Check, Probe};

pub use sandbox::SandboxSpec;
pub use security::{Device, Seccomp};

pub(crate) use names::name;
pub use size::ByteSize;
pub use validate::validate_image_name;
pub(crate) use validate::{label, process, time_limit, words};
