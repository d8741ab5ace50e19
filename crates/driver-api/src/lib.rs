//! The [`SandboxDriver`] trait, and the vocabulary that it speaks.
//!
//! A [`Status`] answers three questions about a sandbox: is it alive ([`Phase`]), why did it end
//! ([`Exit`]), and what brings it back ([`Remedy`]). This crate has no runtime client and does no
//! I/O. Gateways depend on `sandbox-driver`, which re-exports all of it.

#[macro_use]
mod macros;
#[macro_use]
mod words;

mod condition;
mod detached;
mod driver;
mod error;
mod exec;
mod exit;
mod ext;
mod files;
mod id;
mod image;
mod info;
mod kubernetes;
mod lenient;
mod options;
mod restart;
mod selector;
mod signal;
mod spec;
mod status;
mod streams;
mod usage;
mod volume;
mod watch;
mod written;

pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use condition::{Condition, ConditionKind};
pub use detached::DetachedCommand;
pub use driver::{Leftover, SandboxDriver};
pub use error::{Error, ErrorKind, Reason, Result, Subject, excerpt};
pub use exec::{Exec, ExecOutput, ExecProcess, ExecRequest, ExecResult, TerminalSize};
pub use exit::{Cause, Evidence, Exit, Operation, Request, Sender, Source};
pub use ext::SandboxDriverExt;
pub use files::{FileInfo, FileKind, FileOptions};
pub use id::{ContainerId, OwnerId, SandboxId};
pub use image::{Credentials, ImageInfo, ImageSummary, PullOptions, PullProgress};
pub use info::{Capabilities, Capability, DriverInfo, WitnessSource};
pub use jiff::Timestamp;
pub use kubernetes::{KubeCondition, KubeStatus};
pub use options::{
    ContainerOptions, CopyOptions, DeleteOptions, GcOptions, KillOptions, LabelOptions,
    ListOptions, LogOptions, PauseOptions, RecoverOptions, RenewOptions, ReplaceOptions,
    StartOptions, StopOptions, SupervisorOptions, WatchOptions,
};
pub use selector::Selector;
pub use signal::Signal;
pub use spec::{
    AnchorSpec, ByteSize, Check, ContainerSpec, Content, Cpus, Device, Egress, EgressRule, Env,
    File, Mount, MountSource, Namespace, Network, OnExpiry, PodSettings, Port, Probe, Profile,
    Protocol, PullPolicy, Relabel, RestartPolicy, SandboxSpec, Seccomp, Tmpfs, Toleration, limits,
    validate_image_name,
};
pub use status::{
    Backoff, ContainerStatus, Desired, InFlight, LastKnown, Phase, Presence, Remedy, Role,
    Rollback, Status, TaskState,
};
pub use streams::{Connection, Duplex, Output, OutputStream, Reader, StreamKind, Writer};
pub use usage::{Stats, Usage};
pub use volume::VolumeInfo;
pub use watch::{Deleted, Event, EventStream, WatchStream};
