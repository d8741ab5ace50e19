//! The conformance suite: real faults, and the status that a driver must report for each.
//!
//! Each [`Scenario`] is written once and names no backend. A [`Harness`] opens the driver under
//! test, and injects faults behind its back. Where it has a [`Host`] with real containers, other
//! scenarios check each field of a spec from inside the container.
//!
//! [`Suite`] turns a harness into tests for `cargo test` and nextest. [`run`] plays one scenario
//! for a [`Report`], and a [`Soak`] plays random faults for a long time.

mod harness;
mod host;
mod inside;
mod play;
pub mod puppet;
mod report;
mod scenarios;
mod soak;
mod stage;
mod suite;
mod tape;
mod time;

pub use harness::{Behaviour, Fault, FoundContainer, Harness, LinkFault, NotApplicable, Setup};
pub use host::{Access, Host, PushedImage, RealisticImage};
pub use play::{run, subject};
pub use report::{Outcome, Report, ScenarioResult, Subject};
pub use scenarios::{Group, Reach, Scenario, scenarios};
pub use soak::{Soak, SoakReport, Usage};
pub use suite::Suite;
pub use time::{scaled, time_scale};
