//! Private Docker, Podman and containerd daemons, each with a
//! [`Harness`](sandbox_driver_conformance::Harness) for the conformance suite.
//!
//! A [`Testbed`] needs root. Its daemons run in a temporary folder, in network, mount and cgroup
//! namespaces of their own, and never meet a daemon that the host already runs. A janitor process
//! removes all of it when the program ends, however it ends.
//!
//! A [`Cluster`] is the same for Kubernetes. [`Existing`] is a harness on a daemon that is not private, and [`Simulated`] one on no daemon.
//! [`Served`] puts a server in front of any harness, and [`External`] tests somebody else's server.
//!
//! A program that starts a testbed calls [`run_helper_if_asked`] first thing in `main`.
//! [`run_live_tests`] does that, and gives each of your own tests a testbed.

mod bystander;
mod client;
mod cluster;
mod daemon;
mod drivers;
mod existing;
mod external;
mod faults;
mod host;
mod image;
mod live_tests;
mod outside;
mod process;
mod proxy;
mod realistic;
mod registry;
mod runtime;
mod served;
mod simulated;
mod sync;
mod testbed;

pub use bystander::run_helper_if_asked;
pub use cluster::Cluster;
pub use existing::Existing;
pub use external::External;
pub use image::{CONFIGURED_IMAGE, CustomImage, IMAGE};
pub use live_tests::{LiveTest, run_live_tests};
pub use realistic::REALISTIC_IMAGE;
pub use runtime::Runtime;
pub use served::Served;
pub use simulated::Simulated;
pub use testbed::Testbed;
