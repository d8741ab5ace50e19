//! Seeded random histories on the simulation, checked against what really happened in it.
//!
//! `HISTORIES` sets how many are run, and `FIRST_SEED` where they start. `SEEDS` runs just the
//! ones that it lists, with commas between. A failure prints its seed and its steps.

mod blind_spots;
mod oracle;
mod play;
mod timeline;
mod truth;

use sandbox_driver_core::memory::Flavor;

/// Histories with a coincidence too rare for the first few thousand. Every run plays them.
const RARE: &[u64] = &[
    5534, 7730, 7770, 11_910, 13_276, 14_535, 16_194, 18_499, 20_929, 29_765, 41_514, 67_758,
    70_980, 80_641, 83_851, 88_399, 95_686,
];

fn number(text: &str) -> u64 {
    text.trim().parse().expect("a number")
}

fn seeds() -> Vec<u64> {
    if let Ok(listed) = std::env::var("SEEDS") {
        return listed.split(',').map(number).collect();
    }
    let setting = |name, default| std::env::var(name).map_or(default, |value| number(&value));
    let first = setting("FIRST_SEED", 0);
    let range = first..first + setting("HISTORIES", 2100);
    range.clone().chain(RARE.iter().copied().filter(|seed| !range.contains(seed))).collect()
}

/// Plays this flavor's third of the seeds.
fn play_all(flavor: Flavor, share: u64) {
    let (mut tally, mut failed) = (oracle::Tally::default(), Vec::new());
    for seed in seeds().into_iter().filter(|seed| seed % 3 == share) {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let play = || runtime.expect("a runtime").block_on(play::history(flavor, seed, &mut tally));
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(play)).is_err() {
            failed.push(seed);
        }
    }
    println!("{flavor:?}: {tally:?}");
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    tally.check();
}

#[test]
fn no_cause_is_wrong_on_a_runtime_like_docker() {
    play_all(Flavor::Docker, 0);
}

#[test]
fn no_cause_is_wrong_on_a_runtime_like_podman() {
    play_all(Flavor::Podman, 1);
}

#[test]
fn no_cause_is_wrong_on_a_runtime_like_containerd() {
    play_all(Flavor::Containerd, 2);
}
