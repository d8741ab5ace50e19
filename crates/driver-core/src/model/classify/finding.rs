//! What a rule makes of a death.

use jiff::SignedDuration;
use sandbox_driver_api::{Cause, Evidence, Source};

/// A rule's answer.
pub(super) enum Finding {
    Yes(Cause, Evidence),
    No,
    /// It can be neither shown nor ruled out, for this reason.
    Unsure(&'static str),
    /// More evidence is on its way, and gets this much longer.
    Wait(SignedDuration),
}

pub(super) fn yes(cause: Cause, source: Source, fact: impl Into<String>) -> Finding {
    Finding::Yes(cause, Evidence::new(source, fact))
}
