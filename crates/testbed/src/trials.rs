//! Tests that need a testbed, under `cargo test`.

use std::process::ExitCode;

use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Trial};

use crate::{Runtime, Testbed};

/// A test that gets a testbed of its own.
pub type LiveTest = for<'a> fn(&'a Testbed) -> LocalBoxFuture<'a, anyhow::Result<()>>;

/// The `main` of a test with `harness = false`: runs each test on each of the three runtimes.
///
/// They need root, so they are ignored unless `--ignored` or `--include-ignored` is given.
pub fn run_live_tests(tests: &[(&str, LiveTest)]) -> ExitCode {
    crate::run_helper_if_asked();
    let mut trials = Vec::new();
    for &(name, test) in tests {
        trials.extend(Runtime::DEFAULTS.iter().map(|&runtime| {
            let run = move || {
                tokio::runtime::Runtime::new()?
                    .block_on(async { test(&Testbed::start(runtime).await?).await })
            };
            Trial::test(format!("{runtime}::{name}"), move || {
                run().map_err(|error| format!("{error:?}").into())
            })
            .with_ignored_flag(true)
        }));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
