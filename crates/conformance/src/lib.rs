//! The conformance suite: real faults, and the status that a driver must report for each.
//!
//! Each [`Scenario`] is written once and names no backend. A [`Harness`] opens the driver under
//! test, and injects faults behind its back. Where it has a [`Host`] with real containers, other
//! scenarios check each field of a spec from inside the container.
//!
//! [`Suite`] turns a harness into tests for `cargo test` and nextest. [`run`] runs one scenario
//! for a [`Report`], and a [`Soak`] injects random faults for a long time.

mod fixture;
mod harness;
mod host;
mod invariants;
pub mod puppet;
mod reach;
mod recorder;
mod report;
mod runner;
mod scenario;
mod scenarios;
mod soak;
mod suite;
mod time;

pub use harness::{
    Behaviour, ClusterFault, Fault, FoundContainer, Harness, LinkFault, NotApplicable, Setup,
};
pub use host::{Access, Host, Outside, PushedImage, RealisticImage};
pub use reach::Reach;
pub use report::{Outcome, Report, ScenarioResult, Subject};
pub use runner::{run, subject};
pub use scenario::{Group, Scenario};
pub use scenarios::scenarios;
pub use soak::{Soak, SoakReport, Usage};
pub use suite::Suite;
pub use time::{scaled, time_scale};
