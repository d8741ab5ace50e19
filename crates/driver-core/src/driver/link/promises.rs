//! What the driver does by itself, on any backend.

use sandbox_driver_api::Capability;

/// The capabilities that the driver always declares. The conformance suite holds it to each.
pub(super) const PROMISES: &[Capability] = &[
    Capability::SynchronousStart,
    Capability::PersistentRoot,
    Capability::SharedState,
    Capability::CompleteWatch,
    Capability::Anchors,
    Capability::Replace,
    Capability::Gc,
    Capability::Adopt,
    Capability::Supervision,
    Capability::IfId,
    Capability::Expiry,
    Capability::Relabel,
    Capability::StablePorts,
];
