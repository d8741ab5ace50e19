//! What operations do to the runtime's objects. Nothing here knows of leases.

mod containers;
mod files;
mod guest_volumes;
mod signals;
mod volumes;

pub(super) use containers::Containers;
pub(super) use files::{PlacedFiles, can_mount, keep, pack};
pub(super) use guest_volumes::{GuestVolumes, HeldVolume, is_guest_volume};
pub(super) use signals::{SignalRequest, Signals, Target};
pub(crate) use volumes::Volumes;
pub(super) use volumes::volumes_of;
