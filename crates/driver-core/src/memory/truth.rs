//! What really happened in a simulation, to check a driver's account against.

use sandbox_driver_api::{Cause, ContainerId, Sender, Signal};
use tokio::time::Instant;

/// What really happened to one task.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrueTask {
    /// Its container.
    pub container: ContainerId,
    /// Its pid, which no other task ever has.
    pub pid: u32,
    /// When it started.
    pub started: Instant,
    /// Everything that was done to it, whether it died of it or not.
    pub incidents: Vec<Incident>,
    /// What ended it, with the signal in its wait status.
    pub end: Option<Incident>,
    /// Its exit code, or 128 plus that signal.
    pub code: Option<i32>,
    /// The process that sent that signal.
    pub sender: Option<Sender>,
}

/// Something that could end a task.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Incident {
    /// When it happened.
    pub at: Instant,
    /// The cause that it stands for. `None` is a signal from a driver.
    pub cause: Option<Cause>,
    /// The signal that it came with.
    pub signal: Option<Signal>,
}

impl Incident {
    pub(super) fn now(cause: Option<Cause>, signal: Option<Signal>) -> Self {
        Self { at: Instant::now(), cause, signal }
    }
}

/// A driver's call to have the runtime send a signal.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrueRequest {
    /// The container that it names.
    pub container: ContainerId,
    /// The signal.
    pub signal: Signal,
    /// When the call began.
    pub began: Instant,
    /// When the driver got the runtime's answer. `None` if it died or gave up first.
    pub answered: Option<Instant>,
}
