//! Data on its way into and out of sandboxes: commands, logs, files and images. None takes a lease.

mod exec;
mod files;
mod guest_calls;
mod guest_start;
mod guests;
mod images;
mod logins;
mod logs;
mod runtime_exec;

pub(super) use exec::Commands;
pub(super) use files::Copies;
pub(super) use guest_calls::GuestCalls;
pub(super) use guests::Guests;
pub(super) use images::Images;
pub(super) use logs::Logs;
