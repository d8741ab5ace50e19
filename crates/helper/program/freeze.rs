//! Freezing a task for as long as a driver reads its files. If the driver is killed, this thaws it.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

/// A process in an uninterruptible sleep can put a freeze off for ever.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// Freezes a cgroup, prints a line, and thaws it when its input ends.
pub(crate) fn hold(cgroup: &Path) -> io::Result<()> {
    crate::sys::ignore_termination();
    let (control, [on, off], (state, frozen)) = match cgroup.join("freezer.state").exists() {
        true => ("freezer.state", ["FROZEN", "THAWED"], ("freezer.state", "FROZEN")),
        false => ("cgroup.freeze", ["1", "0"], ("cgroup.events", "frozen 1")),
    };
    let is_frozen = || Ok::<_, io::Error>(fs::read_to_string(cgroup.join(state))?.contains(frozen));
    let wait_for_driver = || {
        writeln!(io::stdout(), "frozen")?;
        io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
    };
    // Whoever paused it decides when it goes on.
    if is_frozen()? {
        return wait_for_driver();
    }
    let held = || {
        let began = Instant::now();
        // Under cgroup v1 a freeze that meets a fork completes only if it is asked for again.
        while fs::write(cgroup.join(control), on).and_then(|()| is_frozen()).map(|is| !is)? {
            if began.elapsed() > LONGEST_WAIT {
                return Err(io::ErrorKind::TimedOut.into());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        wait_for_driver()
    };
    held().and(fs::write(cgroup.join(control), off))
}
