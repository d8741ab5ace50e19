//! Tests that need a testbed, under `cargo test`.

use std::process::ExitCode;

use anyhow::Context;
use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Trial};

use crate::{Runtime, Testbed};

/// A test that gets a testbed of its own, which is removed when the test ends.
pub type LiveTest = for<'a> fn(&'a Testbed) -> LocalBoxFuture<'a, anyhow::Result<()>>;

/// The `main` of a test with `harness = false`: runs each test on each of the three runtimes, or one
/// that is named `RUNTIME::NAME` on that runtime alone.
///
/// They need root, so they are ignored unless `--ignored` or `--include-ignored` is given.
/// `TESTBED_BACKENDS` names other runtimes, as `sandboxctl conformance --backend` does.
///
/// ```no_run
/// use sandbox_driver_testbed::{Testbed, run_live_tests};
///
/// async fn has_a_socket(testbed: &Testbed) -> anyhow::Result<()> {
///     anyhow::ensure!(testbed.socket().exists());
///     Ok(())
/// }
///
/// fn main() -> std::process::ExitCode {
///     run_live_tests(&[("has_a_socket", |testbed| Box::pin(has_a_socket(testbed)))])
/// }
/// ```
pub fn run_live_tests(tests: &[(&str, LiveTest)]) -> ExitCode {
    crate::run_helper_if_asked();
    let usual = || Vec::from_iter(Runtime::DEFAULTS.iter().map(Runtime::to_string)).join(" ");
    let backends = std::env::var("TESTBED_BACKENDS").unwrap_or_else(|_| usual());
    let mut trials = Vec::new();
    for &(name, test) in tests {
        let (only, name) = name.split_once("::").unwrap_or(("", name));
        let backends = backends.split_whitespace().filter(|backend| backend.starts_with(only));
        trials.extend(backends.map(|backend| {
            let owned = backend.to_owned();
            let run = move || {
                tokio::runtime::Runtime::new()?
                    .block_on(async { test(&start(&owned).await?).await })
            };
            Trial::test(format!("{backend}::{name}"), move || {
                run().map_err(|error| format!("{error:?}").into())
            })
            .with_ignored_flag(true)
        }));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// Starts `RUNTIME`, or `RUNTIME=FOLDER`.
async fn start(backend: &str) -> anyhow::Result<Testbed> {
    let (name, folder) = backend.split_once('=').map_or((backend, None), |(a, b)| (a, Some(b)));
    let runtime = Runtime::ALL.iter().find(|runtime| runtime.as_str() == name);
    let runtime = *runtime.with_context(|| format!("there is no backend {name:?}"))?;
    match folder {
        Some(folder) => Testbed::start_from(runtime, folder.as_ref()).await,
        None => Testbed::start(runtime).await,
    }
}
