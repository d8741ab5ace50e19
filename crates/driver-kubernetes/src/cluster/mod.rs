//! Talking to the API server. Nothing here knows of sandboxes.

mod api;
mod call;
mod exec;
mod listing;
mod login;
mod rights;

pub(crate) use api::Api;
pub(crate) use call::{Kind, Refusal};
pub(crate) use listing::{Change, Listed};
pub use rights::{RIGHTS, Right};
