//! The time windows by which evidence is weighed, each with the order of events that needs it.
//!
//! Load stretches every gap. So a window may name a cause for what falls inside it, but what falls
//! outside is `unknown` unless other evidence rules that cause out.

use std::time::Duration;

use jiff::SignedDuration;

use crate::clock::ms;

// From a signal to the end that it explains.

/// A kill sends SIGTERM, the handler cleans up, and the task exits. An end this soon is the
/// signal's doing. SIGKILL has no limit.
pub(crate) const KILL_WINDOW: Duration = Duration::from_secs(2);
/// The handler is slower than that, and then exits just as the signal would make it. For this long
/// the end is `unknown`, and only then the task's own. Both are played by
/// `a_request_explains_only_a_death_that_it_could_have_caused`.
pub(super) const STOP_WINDOW: SignedDuration = ms(60_000);
/// Podman logs that a restart began, waits out the default grace period of 10 s, and kills the
/// task with no further event.
pub(super) const USUAL_STOP: SignedDuration = ms(12_000);
/// A shim dies, the daemon notices, and its cleanup kills the task.
pub(super) const ORPHAN_WINDOW: SignedDuration = ms(10_000);
/// The runtime confirms a signal, another client starts the next task, and the signal arrives.
pub(super) const IN_TRANSIT: SignedDuration = ms(100);
/// A slow runtime sends a signal, the task dies, and the confirmation comes last. A caller waits
/// this long for it, and so does the cause.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// The driver sends a signal, and sees the death just before the confirmation. Until this is over,
/// that is no reason to read the runtime's record of requests.
pub(super) const USUAL_ANSWER: SignedDuration = ms(500);

// Between two stamps.

/// A runtime sends a signal, the task dies, and only then does the runtime stamp the request.
pub(super) const SLACK: SignedDuration = ms(25);
/// The kernel stamps a signal on the boot clock, and that is put on the wall clock afterwards.
pub(super) const ROUNDING: SignedDuration = ms(1);
/// One thing ends another, as the OOM killer or an anchor ends a task, and the runtime stamps the
/// two as it gets to them, in either order.
pub(super) const TOGETHER: SignedDuration = ms(500);
/// The same, where both times are the kernel's.
pub(super) const AT_ONCE: SignedDuration = ms(100);
/// The wall clock is set between two stamps. A smaller step is within [`SLACK`].
pub(super) const CLOCK_STEP: SignedDuration = ms(20);
/// The clock is set, and a request from before that ends a task after it. What happens this long
/// after a step is compared only with stamps from after it.
pub(super) const AFTER_A_STEP: SignedDuration = ms(5000);

// Telling a daemon's shutdown from a client's stop.

/// A daemon closes its socket, stops the task, and refuses the driver's ping. Were the ping any
/// later, a client's stop followed by the daemon's end would look the same.
pub(super) const PING_LAG: SignedDuration = ms(100);
/// A task ends, and a daemon answers. No daemon restarts this fast, so it was serving all along.
pub(super) const TOO_SOON_TO_RESTART: SignedDuration = ms(500);

// From a death to the last of its evidence. A wait ends only with an observation that began after
// it, and is longer by the time that the runtime takes to answer.

/// The task dies, the runtime reports that, and the OOM or kill event follows.
pub(super) const TRAILING: SignedDuration = ms(700);
/// The kernel shows the death, and the runtime reaps the task, logs the request and reports.
pub(super) const EVIDENCE_TIMEOUT: SignedDuration = ms(3000);
/// The task dies while the runtime is down, and the runtime comes back with its records.
pub(super) const OUTAGE_TIMEOUT: SignedDuration = ms(30_000);
/// A one-shot driver finds a death that a watcher saw happen. It gives the watcher, whose evidence
/// is better, the [`EVIDENCE_TIMEOUT`] and a second to store the cause.
pub(super) const DEFERRAL: SignedDuration = ms(EVIDENCE_TIMEOUT.as_millis() as i64 + 1000);

// While the runtime and the kernel disagree.

/// The task dies, and the runtime still says "running". From here on the evidence mentions it.
pub(super) const NOTABLE_LAG: SignedDuration = ms(1000);
/// From here on it is a `state_mismatch`, in either direction. With a dead monitor, that is final.
pub(super) const MISMATCH_AFTER: SignedDuration = ms(1500);
/// With a monitor that may be alive, the runtime gets this long before its container is made again.
pub(super) const STUCK_AFTER: SignedDuration = ms(15_000);
/// From here on no limit is left to pass, so that a stuck container causes no more writes.
pub(super) const MISMATCH_COUNTED: SignedDuration = ms(60_000);

// Before a task is on record.

/// The runtime names a pid, the task ends, and the kernel has no such process. A runtime that names
/// it for longer than this is giving pids that mean nothing here.
pub(crate) const STALE_PID: SignedDuration = ms(1000);
/// A task starts and dies while the cause of the one before is open. Its handle is kept this long,
/// until the record can take it on.
pub(crate) const UNCLAIMED_HANDLE: SignedDuration = ms(60_000);
