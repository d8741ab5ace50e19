//! Whether a daemon takes a new connection, and which one does.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::clock::Moment;

/// An attempt to reach the daemon on a new connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ping {
    pub sent: Moment,
    pub answer: Answer,
    /// How long the answer took.
    #[serde(default)]
    pub took: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Answer {
    /// This daemon instance answered.
    Serving(Option<String>),
    /// The connection was refused or dropped.
    Refused,
    /// Nothing came back in time.
    Silent,
}
