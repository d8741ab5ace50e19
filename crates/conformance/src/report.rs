//! The results of a run of the suite.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::Scenario;

/// How a scenario came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// The driver gave the right answer throughout.
    Pass,
    /// It did not, or the runtime could not be started.
    Fail,
    /// The driver declares that it lacks what the scenario needs.
    Unsupported,
    /// This runtime has no such fault, or its harness lacks what the scenario needs.
    NotApplicable,
}

impl Outcome {
    /// The word that stands for it in JSON.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Fail => "fail",
            Self::Unsupported => "unsupported",
            Self::NotApplicable => "not_applicable",
        }
    }
}

/// One scenario on one backend.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ScenarioResult {
    /// The harness's name.
    pub backend: String,
    /// The scenario's name.
    pub scenario: String,
    /// Whether the driver was allowed its kernel witness.
    pub witness: bool,
    /// How it came out.
    pub outcome: Outcome,
    /// For anything but a pass, why. A failure also has the statuses that were seen.
    pub detail: String,
    /// How long it took.
    pub seconds: f64,
}

impl ScenarioResult {
    /// A result that took no time.
    pub fn new(
        backend: &str,
        scenario: &Scenario,
        witness: bool,
        outcome: Outcome,
        detail: String,
    ) -> Self {
        let (backend, scenario) = (backend.to_owned(), scenario.name.to_owned());
        Self { backend, scenario, witness, outcome, detail, seconds: 0.0 }
    }

    /// The backend's name, marked if the witness was off.
    pub fn column(&self) -> String {
        format!("{}{}", self.backend, if self.witness { "" } else { " (no witness)" })
    }
}

/// Every result of a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The results, by backend and then by scenario.
    pub results: Vec<ScenarioResult>,
}

impl Report {
    /// The results with this outcome.
    pub fn with(&self, outcome: Outcome) -> impl Iterator<Item = &ScenarioResult> {
        self.results.iter().filter(move |result| result.outcome == outcome)
    }

    /// Whether nothing failed and something passed.
    pub fn is_success(&self) -> bool {
        self.with(Outcome::Fail).next().is_none() && self.with(Outcome::Pass).next().is_some()
    }

    /// The outcomes as rows of cells: a header, then one row for each scenario.
    pub fn matrix(&self) -> Vec<Vec<String>> {
        let mut rows = vec![vec!["scenario".to_owned()]];
        for result in &self.results {
            let column =
                rows[0].iter().position(|name| *name == result.column()).unwrap_or_else(|| {
                    rows[0].push(result.column());
                    rows[0].len() - 1
                });
            let row = rows.iter().position(|row| row[0] == result.scenario).unwrap_or_else(|| {
                rows.push(vec![result.scenario.clone()]);
                rows.len() - 1
            });
            let width = rows[0].len();
            rows.iter_mut().for_each(|row| row.resize(width, String::new()));
            rows[row][column] = result.outcome.as_str().to_owned();
        }
        rows
    }

    /// The matrix as a Markdown table, followed by the reason for everything that did not pass.
    pub fn to_markdown(&self) -> String {
        let mut rows = self.matrix();
        rows.insert(1, vec!["---".to_owned(); rows[0].len()]);
        let mut text: String =
            rows.iter().map(|row| format!("| {} |\n", row.join(" | "))).collect();
        for result in self.results.iter().filter(|result| result.outcome != Outcome::Pass) {
            let detail: String =
                result.detail.lines().map(|line| format!("    {line}\n")).collect();
            let (scenario, outcome) = (&result.scenario, result.outcome.as_str());
            let _ = write!(text, "\n`{scenario}` on {}: {outcome}\n\n{detail}", result.column());
        }
        text
    }

    /// The results as JUnit XML, with one suite for each column of the matrix.
    pub fn to_junit(&self) -> String {
        use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};
        let mut junit = quick_junit::Report::new("conformance");
        for column in self.matrix()[0].iter().skip(1) {
            let mut suite = TestSuite::new(column);
            for result in self.results.iter().filter(|result| result.column() == *column) {
                let mut status = match result.outcome {
                    Outcome::Pass => TestCaseStatus::success(),
                    Outcome::Fail => TestCaseStatus::non_success(NonSuccessKind::Failure),
                    Outcome::Unsupported | Outcome::NotApplicable => TestCaseStatus::skipped(),
                };
                status
                    .set_message(result.detail.lines().next().unwrap_or_default())
                    .set_description(&result.detail);
                let mut case = TestCase::new(&result.scenario, status);
                case.set_classname(column).set_time(
                    std::time::Duration::try_from_secs_f64(result.seconds).unwrap_or_default(),
                );
                suite.add_test_case(case);
            }
            junit.add_test_suite(suite);
        }
        // Writing to memory cannot fail.
        junit.to_string().unwrap_or_default()
    }
}
