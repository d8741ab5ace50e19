//! The async shell around the model: it asks, stores and acts, and decides nothing itself.
//!
//! Each part keeps its state in private fields, and uses only those above it:
//!
//! | Part | Job | Its state |
//! |---|---|---|
//! | `spawner`, `records` | Background work, and changes to records | |
//! | `link` | The backend, and what the driver can do there | The runtime's identity |
//! | `activity`, `egress` | Storing that a sandbox is in use, and keeping its rules loaded | |
//! | `observe` | Bringing records up to date | Task handles, and the reconcile queue |
//! | `usage` | Answering `stats` | |
//! | `transfer` | Commands, logs, files and images | The connections to guests |
//! | `probes` | Readiness and liveness | Which sandboxes have a worker |
//! | `watch`, `statuses` | What prompts an observation: events, relists and callers | The event stream |
//! | `operations` | Changing a sandbox | Its lease |
//! | `api` | [`Driver`] | |

mod activity;
mod api;
mod egress;
mod link;
mod mounts;
mod observe;
mod operations;
mod probes;
mod records;
mod statuses;
mod transfer;
mod usage;
mod watch;

pub use api::Driver;
#[cfg(feature = "memory")]
pub(crate) use api::Host;
