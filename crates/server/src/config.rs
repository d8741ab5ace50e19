//! A server's settings.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sandbox_driver_api::SandboxDriver;

use crate::policy::Allow;
use crate::tokens::Tokens;

/// The limits past which a server refuses. Start from `default()` and set fields.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Open connections, sessions included. The default is 4,096.
    pub connections: usize,
    /// The calls and streams that one tenant has under way, or all other callers together. The
    /// default is 2,048.
    pub calls: usize,
    /// The size of a JSON body. The default is 32 MiB, which holds the largest spec.
    pub json_bytes: u64,
    /// The size of a file that is read or written in one piece. The default is 256 MiB.
    pub file_bytes: u64,
    /// The bodies and files that one caller has in memory at once. Further ones wait their turn. The
    /// default is 1 GiB.
    pub buffered_bytes: u32,
    /// The size of an archive that is copied in or loaded. The default is 32 GiB.
    pub archive_bytes: u64,
    /// How long a connection may take over its handshake or a request's head, and how long it may
    /// be idle or a body may stall. The default is 30 s.
    pub stall: Duration,
    /// How long a shutdown waits for the calls that are under way. The default is 25 s.
    pub shutdown: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 4096,
            calls: 2048,
            json_bytes: 32 << 20,
            file_bytes: 256 << 20,
            buffered_bytes: 1 << 30,
            archive_bytes: 32 << 30,
            stall: sandbox_driver_wire::SILENCE,
            shutdown: Duration::from_secs(25),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Config {
    pub driver: Arc<dyn SandboxDriver>,
    pub tokens: Option<Tokens>,
    pub allowed: BTreeSet<Allow>,
    pub limits: Limits,
    pub metrics: Option<Arc<dyn Fn() -> String + Send + Sync>>,
}
