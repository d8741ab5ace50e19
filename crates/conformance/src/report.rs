//! The results of a run of the suite.

use std::fmt::Write;

use sandbox_driver_api::{Capabilities, DriverInfo, WitnessSource};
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
    /// This runtime has no such fault, its harness lacks what the scenario needs, or the scenario
    /// is about a promise that the driver does not make.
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
    /// For anything but a pass, why. A failure also has the fault, the statuses that were seen, and
    /// the end of the daemon's log.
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
        column(&self.backend, self.witness)
    }
}

fn column(backend: &str, witness: bool) -> String {
    format!("{backend}{}", if witness { "" } else { " (no witness)" })
}

/// What was tested in one column of a report.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Subject {
    /// The harness's name.
    pub backend: String,
    /// Whether the driver was allowed its kernel witness.
    pub witness: bool,
    /// The runtime's version.
    pub version: String,
    /// The release of the runtime's kernel, if it says.
    pub kernel: Option<String>,
    /// What the driver declares.
    pub capabilities: Capabilities,
    /// What its witness reads.
    #[serde(default)]
    pub witness_sources: Vec<WitnessSource>,
    /// Whether the runtime is a simulation.
    pub simulated: bool,
}

impl Subject {
    pub(crate) fn new(backend: &str, witness: bool, info: DriverInfo) -> Self {
        let DriverInfo { version, kernel, capabilities, witness_sources, simulated, .. } = info;
        Self {
            backend: backend.to_owned(),
            witness,
            version,
            kernel,
            capabilities,
            witness_sources,
            simulated,
        }
    }

    fn properties(&self) -> [(&'static str, String); 3] {
        let capabilities: Vec<_> = self.capabilities.iter().map(|able| able.as_str()).collect();
        [
            ("version", self.version.clone()),
            ("kernel", self.kernel.clone().unwrap_or_else(|| "unknown".to_owned())),
            ("capabilities", capabilities.join(", ")),
        ]
    }
}

/// Rows as a Markdown table. The first is its header.
fn markdown_table(mut rows: Vec<Vec<String>>) -> String {
    let escape = |c: char| match c {
        '|' | '\\' | '<' | '[' | '*' | '`' | '&' => vec!['\\', c],
        _ if c.is_control() => vec![' '],
        _ => vec![c],
    };
    rows.iter_mut().flatten().for_each(|cell| *cell = cell.chars().flat_map(escape).collect());
    rows.insert(1, vec!["---".to_owned(); rows[0].len()]);
    rows.iter().map(|row| format!("| {} |\n", row.join(" | "))).collect()
}

/// Every result of a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// What was tested. A runtime that cannot start is missing here, and fails every scenario.
    #[serde(default)]
    pub subjects: Vec<Subject>,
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

    /// Markdown: what was tested, the matrix, and the reason for everything that did not pass.
    pub fn to_markdown(&self) -> String {
        let mut rows =
            vec![["backend", "version", "kernel", "capabilities"].map(String::from).into()];
        rows.extend(self.subjects.iter().map(|subject| {
            let values = subject.properties().map(|(_, value)| value);
            [column(&subject.backend, subject.witness)].into_iter().chain(values).collect()
        }));
        let mut text = format!("{}\n{}", markdown_table(rows), markdown_table(self.matrix()));
        let mut rows = vec![["scenario", "backend", "outcome", "why"].map(String::from).into()];
        let left = self.with(Outcome::Unsupported).chain(self.with(Outcome::NotApplicable));
        rows.extend(left.map(|result| {
            let outcome = result.outcome.as_str().to_owned();
            vec![result.scenario.clone(), result.column(), outcome, result.detail.clone()]
        }));
        if rows.len() > 1 {
            let _ = write!(text, "\n{}", markdown_table(rows));
        }
        for result in self.with(Outcome::Fail) {
            let detail: String =
                result.detail.lines().map(|line| format!("    {line}\n")).collect();
            let _ =
                write!(text, "\n`{}` fails on {}:\n\n{detail}", result.scenario, result.column());
        }
        text
    }

    /// The results as JUnit XML, with one suite for each column of the matrix.
    pub fn to_junit(&self) -> String {
        use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};
        let mut junit = quick_junit::Report::new("conformance");
        for column in self.matrix()[0].iter().skip(1) {
            let mut suite = TestSuite::new(column);
            let tested = |found: &&Subject| self::column(&found.backend, found.witness) == *column;
            for (name, value) in self.subjects.iter().filter(tested).flat_map(Subject::properties) {
                suite.add_property(quick_junit::Property::new(name, value));
            }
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
