//! What a copy means, written once above the backends.
//!
//! The runtimes differ in how they follow links, which mounts they see, and what they check. So the
//! driver resolves each path itself, finds the mount that it is in, and hands a backend only paths
//! with no link in them and archives that stay within one mount.
//!
//! A backend uses a [`Copier`] itself to read a container's files, as [`User::find`] does.

mod accounts;
mod copier;
mod inward;
mod outward;
mod paths;
mod view;

pub use accounts::User;
pub use copier::Copier;
pub use paths::{checked_path, names_folder};
