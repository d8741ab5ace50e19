//! The classifier's times.
//!
//! Load stretches every gap. So a window may name a cause for what falls inside it, but what falls
//! outside is `unknown` unless other evidence rules that cause out. A wait ends only with an observation
//! that began after it, and is longer by the time that the runtime takes to answer.

use std::time::Duration;

use jiff::SignedDuration;

use crate::clock::ms;

/// How soon after a signal the task must end for the signal to explain it. SIGKILL has no limit.
pub(crate) const KILL_WINDOW: Duration = Duration::from_secs(2);
/// For how long after that an end that looks like the signal's doing is `unknown`.
pub(in crate::model) const STOP_WINDOW: SignedDuration = ms(60_000);
/// How soon after its monitor's death a task must be killed for that to explain it.
pub(super) const ORPHAN_WINDOW: SignedDuration = ms(10_000);
/// How far a runtime's stamp may be off the event that it stamps.
pub(super) const SLACK: SignedDuration = ms(25);
/// How close two things must be to have happened together.
pub(super) const TOGETHER: SignedDuration = ms(500);
/// The same, where both times are the kernel's.
pub(in crate::model) const AT_ONCE: SignedDuration = ms(100);

/// How long to wait for an event that follows a death.
pub(super) const TRAILING: SignedDuration = ms(700);
/// How long to wait for evidence from a runtime that answers.
pub(super) const EVIDENCE_TIMEOUT: SignedDuration = ms(3000);
/// How long to wait for a runtime that does not.
pub(super) const OUTAGE_TIMEOUT: SignedDuration = ms(30_000);
