//! A [`SandboxDriver`](sandbox_driver_api::SandboxDriver) that calls a server. It keeps no state,
//! and needs no Linux.
//!
//! A server that cannot be reached gives `Unreachable`, and never `NotFound`. A call whose reply is
//! lost has [`outcome_unknown`](sandbox_driver_api::Error::is_outcome_unknown). A watch connects
//! again by itself, and catches up.
//!
//! ```no_run
//! use sandbox_driver_api::SandboxDriver;
//! use sandbox_driver_remote::{RemoteDriver, RemoteOptions};
//!
//! # async fn list() -> sandbox_driver_api::Result<()> {
//! let driver = RemoteDriver::new("https://sandboxes.example:7070", RemoteOptions::from_env())?;
//! println!("{} sandboxes", driver.list().await?.len());
//! # Ok(()) }
//! ```

mod address;
mod archives;
mod client;
mod connector;
mod driver;
mod events;
mod options;
mod process;
mod route;
mod session;
mod tls;
mod watch;

pub use driver::RemoteDriver;
pub use options::RemoteOptions;

/// The schemes of a server's URL.
pub const SCHEMES: [&str; 3] = ["http", "https", "http+unix"];
