//! The scenarios as tests for `cargo test` and nextest.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Completion, Failed, Trial};

use crate::{Group, Harness, Outcome, Scenario, run, scenarios};

type Start = Arc<dyn Fn() -> LocalBoxFuture<'static, Result<Arc<dyn Harness>>> + Send + Sync>;

/// The `main` of a test with `harness = false`: one test for each scenario, named `GROUP::NAME`.
///
/// ```no_run
/// # use sandbox_driver_conformance::{Harness, Suite};
/// # fn with<H: Harness + 'static>(start: fn() -> std::future::Ready<anyhow::Result<H>>) -> std::process::ExitCode {
/// Suite::new(start).main()
/// # }
/// ```
///
/// Each test starts a harness of its own, and several may run at once. A scenario that is
/// unsupported or not applicable shows as ignored, with the reason. nextest has no such outcome,
/// and counts it as passed.
#[must_use]
pub struct Suite {
    start: Start,
    groups: Option<Vec<Group>>,
    witness: bool,
    ignored: bool,
}

impl Suite {
    /// Every scenario, with the kernel witness allowed.
    pub fn new<H: Harness + 'static, F: Future<Output = Result<H>> + 'static>(
        start: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self {
        let shared = |harness: Result<H>| Ok(Arc::new(harness?) as Arc<dyn Harness>);
        let start: Start = Arc::new(move || start().map(shared).boxed_local());
        Self { start, groups: None, witness: true, ignored: false }
    }

    /// Only the scenarios of these groups.
    pub fn groups(self, groups: impl IntoIterator<Item = Group>) -> Self {
        Self { groups: Some(groups.into_iter().collect()), ..self }
    }

    /// Whether the driver may use the kernel witness.
    pub fn witness(self, witness: bool) -> Self {
        Self { witness, ..self }
    }

    /// Runs them only under `--ignored` or `--include-ignored`, as suits a harness that needs root.
    pub fn ignored(self) -> Self {
        Self { ignored: true, ..self }
    }

    /// Reads the command line, and lists or runs the tests.
    pub fn main(self) -> ExitCode {
        let wanted = |scenario: &&Scenario| {
            self.groups.as_ref().is_none_or(|groups| groups.contains(&scenario.group))
        };
        let trials = scenarios().iter().filter(wanted).map(|scenario| {
            let (start, witness) = (self.start.clone(), self.witness);
            let name = format!("{}::{}", scenario.group.as_str(), scenario.name);
            Trial::ignorable_test(name, move || test(&start, scenario, witness))
                .with_ignored_flag(self.ignored)
        });
        libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
    }
}

impl std::fmt::Debug for Suite {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Suite").field("groups", &self.groups).finish_non_exhaustive()
    }
}

fn test(start: &Start, scenario: &Scenario, witness: bool) -> Result<Completion, Failed> {
    tokio::runtime::Runtime::new()?.block_on(async {
        let harness = start().await.map_err(|error| format!("it cannot start: {error:#}"))?;
        let result = run(&harness, scenario, witness).await;
        match result.outcome {
            Outcome::Pass => Ok(Completion::Completed),
            Outcome::Fail => Err(result.detail.into()),
            Outcome::Unsupported | Outcome::NotApplicable => {
                Ok(Completion::ignored_with(result.detail))
            }
        }
    })
}
