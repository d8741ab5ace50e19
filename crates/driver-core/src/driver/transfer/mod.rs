//! Data on its way into and out of sandboxes: commands, logs, files and images. None takes a lease.

mod excerpt;
mod exec;
mod files;
mod images;
mod logins;
mod logs;

pub(super) use excerpt::Excerpt;
pub(super) use exec::Commands;
pub(super) use files::Copies;
pub(super) use images::Images;
pub(super) use logs::Logs;
