//! The driver: each of these uses only those before it.
//!
//! `tail` keeps the end of a log. `cache` has what this driver knows and shows. `records` reads and
//! writes it, and `observer` brings it up to the Pods. `transfer` reaches into a sandbox, and `probes`
//! checks one. `watcher` does all that as things change. `operations` are the calls that change a
//! sandbox, and `api` hands each call to one of those.

mod api;
mod cache;
mod guest_maps;
mod observer;
mod operations;
mod probes;
mod records;
mod tail;
mod transfer;
mod watcher;

pub use api::KubernetesDriver;
