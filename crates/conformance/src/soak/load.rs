//! What makes a soak's host busy: spinning threads, slow replies and a frozen driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;

use crate::fixture::Fixture;
use crate::{Fault, LinkFault};

const SPINNERS_PER_CORE: usize = 2;

/// Keeps every core oversubscribed until it is dropped.
pub(super) struct Spinners(Arc<AtomicBool>);

impl Spinners {
    pub(super) fn start() -> Result<Self> {
        let spinners = Self(Arc::new(AtomicBool::new(true)));
        for _ in 0..std::thread::available_parallelism()?.get() * SPINNERS_PER_CORE {
            let wanted = spinners.0.clone();
            let spin = move || {
                while wanted.load(Ordering::Relaxed) {
                    std::hint::black_box(());
                }
            };
            std::thread::Builder::new().name("soak-load".to_owned()).spawn(spin)?;
        }
        Ok(spinners)
    }
}

impl Drop for Spinners {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Relaxed);
    }
}

/// What the driver has to put up with during one round's faults.
pub(super) struct Stress {
    link: LinkFault,
    /// How long after the round's start it is frozen, and for how long.
    freeze: Option<(Duration, Duration)>,
}

impl Stress {
    /// An operation makes dozens of calls, and with seconds for each it would rightly time out.
    pub(super) fn choose(rng: &mut Rng, with_operations: bool) -> Self {
        let ms = Duration::from_millis;
        let link = match rng.u8(..20) {
            0 | 1 if !with_operations => LinkFault::SlowReplies(ms(rng.u64(500..2500))),
            2 | 3 => LinkFault::SlowSignals(ms(rng.u64(1000..4000))),
            _ => LinkFault::SlowReplies(ms(rng.u64(..200))),
        };
        let offset = if rng.bool() { 0 } else { rng.u64(..300) };
        Self { link, freeze: (rng.u8(..3) == 0).then(|| (ms(offset), ms(rng.u64(200..3000)))) }
    }

    /// Slows the link, and returns once the driver has been frozen and thawed.
    pub(super) async fn apply(self, fixture: &Fixture) -> Result<()> {
        fixture.link(self.link).await?;
        let Some((offset, time)) = self.freeze else { return Ok(()) };
        if !offset.is_zero() {
            tokio::time::sleep(offset).await;
        }
        fixture.inject(Fault::FreezeDrivers(true)).await?;
        tokio::time::sleep(time).await;
        fixture.inject(Fault::FreezeDrivers(false)).await
    }
}
