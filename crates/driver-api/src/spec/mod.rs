//! What a sandbox is made of.

mod anchor;
mod capabilities;
mod container;
mod cpus;
mod env;
mod file;
pub mod limits;
mod modes;
mod mount;
mod names;
mod network;
mod parse;
mod placed;
mod policy;
mod probe;
mod sandbox;
mod security;
mod size;
mod validate;

pub use anchor::{AnchorSpec, Namespace};
pub use container::ContainerSpec;
pub use cpus::Cpus;
pub use env::Env;
pub use mount::{Mount, MountSource, Relabel, Tmpfs};
pub use network::{Network, Port, Protocol};
pub use placed::{Content, File};
pub use policy::{PullPolicy, RestartPolicy};
pub use probe::{Check, Probe};
pub use sandbox::SandboxSpec;
pub use security::{Device, Seccomp};

pub use size::ByteSize;
pub use validate::validate_image_name;
pub(crate) use validate::{process, words};
