//! The [`SandboxDriver`] trait, and the vocabulary that it speaks.
//!
//! A [`Status`] answers three questions about a sandbox: is it alive ([`Phase`]), why did it end
//! ([`Exit`]), and what brings it back ([`Remedy`]). This crate has no runtime client and does no
//! I/O. Gateways depend on `sandbox-driver`, which re-exports all of it.

#[macro_use]
mod words;

mod driver;
mod error;
mod exec;
mod exit;
mod ext;
mod id;
mod info;
mod options;
mod signal;
mod spec;
mod status;

pub use async_trait::async_trait;
pub use driver::{Deleted, Event, EventStream, Leftover, SandboxDriver};
pub use error::{Error, ErrorKind, Result};
pub use exec::{ExecOutput, ExecRequest};
pub use exit::{Cause, Evidence, Exit, Operation, Request, Source};
pub use ext::SandboxDriverExt;
pub use id::{ContainerId, OwnerId, SandboxId};
pub use info::{Capabilities, Capability, DriverInfo};
pub use jiff::Timestamp;
pub use options::{
    DeleteOptions, GcOptions, KillOptions, RecoverOptions, ReplaceOptions, StopOptions,
};
pub use signal::Signal;
pub use spec::{
    AnchorSpec, ByteSize, Check, ContainerSpec, Env, Mount, MountSource, Namespace, Network, Probe,
    RestartPolicy, SandboxSpec, limits,
};
pub use status::{
    Backoff, Condition, ConditionKind, ContainerStatus, Desired, InFlight, LastKnown, Phase,
    Presence, Remedy, Role, Status, TaskState,
};
