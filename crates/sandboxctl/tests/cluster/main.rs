//! `sandboxctl` and the manifests of `deploy/` on a real cluster. Each test starts its own, as root.

mod commands;
mod replicas;
