//! Data on its way into and out of sandboxes: commands, files, connections and logs. None takes a lease.

mod activity;
mod commands;
mod guest_start;
mod inside;
mod log_lines;
mod logs;
mod plain_exec;
mod target;

pub(super) use commands::Commands;
pub(super) use inside::Inside;
pub(super) use logs::open_log;
pub(super) use target::{Target, silent_node};
