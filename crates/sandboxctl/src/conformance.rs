//! Running the conformance suite on private daemons.

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use futures::future::join_all;
use sandbox_driver::Error;
use sandbox_driver::memory::Flavor;
use sandbox_driver_conformance::{Harness, Outcome, Report, Scenario, ScenarioResult, scenarios};
use sandbox_driver_testbed::{Runtime, Simulated, Testbed};

use crate::args::{Conformance, Witness};
use crate::commands::interrupted;
use crate::output::{Output, Result, note};
use crate::tables::table;

/// The usual exit status after SIGINT.
const INTERRUPTED: u8 = 130;

/// A real runtime, or with `None` the simulation.
type Backend = Option<Runtime>;

pub(crate) async fn run(arguments: Conformance, output: Output) -> Result<ExitCode> {
    let chosen = choose(&arguments.filter)?;
    if arguments.list {
        let rows: Vec<_> =
            chosen.iter().map(|s| [s.name, s.group.as_str(), s.description]).collect();
        let json = rows.iter().map(|[name, group, text]| serde_json::json!({"name": name, "group": group, "description": text}));
        return output
            .print(&json.collect::<Vec<_>>(), |_| table(rows))
            .map(|()| ExitCode::SUCCESS);
    }
    let backends = match &arguments.backend[..] {
        [] => Runtime::DEFAULTS.iter().copied().map(Some).collect(),
        names => names.iter().map(|name| backend(name)).collect::<Result<Vec<_>>>()?,
    };
    let formats = arguments.report.iter().map(|path| format(path)).collect::<Result<Vec<_>>>()?;
    let witnesses: &[bool] = match arguments.witness {
        Witness::On => &[true],
        Witness::Off => &[false],
        Witness::Both => &[true, false],
    };

    let runs =
        join_all(backends.into_iter().map(|backend| run_on(backend, &chosen, witnesses, output)));
    let mut report = Report::default();
    tokio::select! {
        results = runs => report.results = results.concat(),
        () = interrupted()? => return Ok(INTERRUPTED.into()),
    }
    for (path, render) in arguments.report.iter().zip(formats) {
        let written = std::fs::write(path, render(&report));
        written
            .map_err(|error| Error::runtime(format!("cannot write {}: {error}", path.display())))?;
    }
    output.print(&report, summary)?;
    Ok(if report.is_success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn choose(filters: &[String]) -> Result<Vec<Scenario>> {
    let fits = |scenario: &Scenario, filter: &String| {
        scenario.name.contains(filter) || scenario.group.as_str() == filter
    };
    if let Some(idle) =
        filters.iter().find(|filter| !scenarios().iter().any(|scenario| fits(scenario, filter)))
    {
        return Err(Error::invalid(format!("no scenario matches {idle:?}: see --list")).into());
    }
    let wanted = |scenario: &&Scenario| {
        filters.is_empty() || filters.iter().any(|filter| fits(scenario, filter))
    };
    Ok(scenarios().iter().filter(wanted).copied().collect())
}

fn backend(name: &str) -> Result<Backend> {
    let runtime = Runtime::ALL.iter().copied().find(|runtime| runtime.as_str() == name);
    if runtime.is_none() && name != "memory" {
        let known: Vec<_> = Runtime::ALL.iter().map(|runtime| runtime.as_str()).collect();
        return Err(Error::invalid(format!(
            "there is no backend {name:?}: use {} or memory",
            known.join(", ")
        ))
        .into());
    }
    Ok(runtime)
}

/// Checks a report's path before the run, so that no results are lost after it.
fn format(path: &Path) -> Result<fn(&Report) -> String> {
    let invalid = |why| Err(Error::invalid(format!("the report {} {why}", path.display())).into());
    if path.parent().is_some_and(|folder| !folder.as_os_str().is_empty() && !folder.is_dir()) {
        return invalid("is in a folder that does not exist");
    }
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("json") => Ok(|report| format!("{:#}\n", serde_json::json!(report))),
        Some("xml") => Ok(Report::to_junit),
        Some("md") => Ok(Report::to_markdown),
        _ => invalid("must end in .json, .xml or .md"),
    }
}

async fn run_on(
    backend: Backend,
    chosen: &[Scenario],
    witnesses: &[bool],
    output: Output,
) -> Vec<ScenarioResult> {
    let (name, harness): (_, anyhow::Result<Arc<dyn Harness>>) = match backend {
        Some(runtime) => {
            (runtime.as_str(), Testbed::start(runtime).await.map(|testbed| Arc::new(testbed) as _))
        }
        None => (Simulated::NAME, Ok(Arc::new(Simulated::new(Flavor::Docker)))),
    };
    let runs = witnesses.iter().flat_map(|witness| chosen.iter().map(move |s| (*witness, s)));
    // A scenario that does not involve the witness would only repeat itself.
    let runs: Vec<_> = runs
        .filter(|(witness, scenario)| scenario.involves_witness || *witness == witnesses[0])
        .collect();
    let (mut results, total) = (Vec::new(), runs.len());
    for (witness, scenario) in runs {
        let result = match &harness {
            Ok(harness) => sandbox_driver_conformance::run(harness, scenario, witness).await,
            Err(error) => ScenarioResult::new(
                name,
                scenario,
                witness,
                Outcome::Fail,
                format!("it cannot start: {error:#}"),
            ),
        };
        if harness.is_ok() && !output.json {
            let (count, outcome) = (results.len() + 1, result.outcome.as_str());
            note(&format!(
                "{count:>3}/{total} {:<24} {:<36} {outcome} in {:.1}s",
                result.column(),
                scenario.name,
                result.seconds
            ));
        }
        results.push(result);
    }
    results
}

fn summary(report: &Report) -> String {
    let mut text = format!("\n{}\n", table(report.matrix()));
    let mut others: Vec<_> =
        report.results.iter().filter(|result| result.outcome != Outcome::Pass).collect();
    // A backend that cannot start fails every scenario with the same words.
    others.dedup_by(|a, b| {
        a.outcome == Outcome::Fail && (&a.backend, &a.detail) == (&b.backend, &b.detail)
    });
    for result in others {
        text += &format!(
            "\n{} on {}, {}: {}",
            result.scenario,
            result.column(),
            result.outcome.as_str(),
            result.detail
        );
    }
    let outcomes = [Outcome::Pass, Outcome::Fail, Outcome::Unsupported, Outcome::NotApplicable];
    let counts =
        outcomes.map(|outcome| format!("{} {}", report.with(outcome).count(), outcome.as_str()));
    format!("{}\n\n{}", text.trim_end(), counts.join(", "))
}
