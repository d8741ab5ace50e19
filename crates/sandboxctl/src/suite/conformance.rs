//! Running the conformance suite.

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use futures::{StreamExt, stream};
use sandbox_driver::{Endpoint, Error, WitnessSource};
use sandbox_driver_conformance::{
    Harness, Outcome, Report, Scenario, ScenarioResult, run, scenarios, subject, time_scale,
};
use sandbox_driver_testbed::{Existing, External, Runtime};

use super::args::{Conformance, Witness};
use super::runtime::{TestRuntime, failure};
use crate::output::{Output, Result, note};
use crate::signals::{INTERRUPTED, interrupted};
use crate::tables::table;
use crate::target::Target;

/// What is to be run on each backend.
struct Plan {
    scenarios: Vec<Scenario>,
    witnesses: &'static [bool],
    without: Vec<WitnessSource>,
    output: Output,
}

pub(crate) async fn conformance(
    target: &Target,
    arguments: Conformance,
    output: Output,
) -> Result<ExitCode> {
    let scenarios = choose(&arguments.filter)?;
    if arguments.list {
        return list(&scenarios, output).map(|()| ExitCode::SUCCESS);
    }
    time_scale().map_err(|error| Error::invalid(error.to_string()))?;
    let formats = arguments.report.iter().map(|path| format(path)).collect::<Result<Vec<_>>>()?;
    let witnesses: &[bool] = match arguments.witness {
        Witness::On => &[true],
        Witness::Off => &[false],
        Witness::Both => &[true, false],
    };
    let plan = Plan { scenarios, witnesses, without: target.witness_without.clone(), output };
    let report = match target.runtime.as_ref().filter(|_| !target.inherited) {
        Some(url) if is_server(url)? => plan.on_server(url, &arguments).await?,
        _ if arguments.fault_program.is_some() => {
            return Err(Error::invalid("--fault-program needs a server's URL as --runtime").into());
        }
        Some(_) if !arguments.backend.is_empty() => {
            return Err(Error::invalid("give --runtime or --backend, and not both").into());
        }
        None if arguments.daemon_control.is_some() => {
            return Err(Error::invalid("--daemon-control needs --runtime").into());
        }
        Some(url) => plan.on_existing(url, &arguments).await?,
        None => plan.on_private(&arguments).await?,
    };
    let Some(report) = report else { return Ok(INTERRUPTED.into()) };
    for (path, render) in arguments.report.iter().zip(formats) {
        let written = std::fs::write(path, render(&report));
        written
            .map_err(|error| Error::runtime(format!("cannot write {}: {error}", path.display())))?;
    }
    output.print(&report, summary)?;
    Ok(if report.is_success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn is_server(url: &str) -> Result<bool> {
    Ok(url.parse::<Endpoint>()?.scheme().starts_with("http"))
}

fn list(scenarios: &[Scenario], output: Output) -> Result<()> {
    let rows =
        scenarios.iter().map(|s| [s.name, s.group.as_str(), s.reach.as_str(), s.description]);
    let json = rows.clone().map(|[name, group, reach, description]| {
        serde_json::json!({"name": name, "group": group, "reach": reach, "description": description})
    });
    output.print(&json.collect::<Vec<_>>(), |_| table(rows.collect::<Vec<_>>()))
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

impl Plan {
    /// `None` if it is interrupted.
    async fn on_private(&self, arguments: &Conformance) -> Result<Option<Report>> {
        let runtimes = match &arguments.backend[..] {
            [] => Runtime::DEFAULTS
                .iter()
                .map(|runtime| TestRuntime::Private(*runtime, None))
                .collect(),
            named => named.to_vec(),
        };
        let runs = runtimes.iter().enumerate().map(async |(place, runtime)| {
            match runtime.start(&self.without).await {
                Ok(harness) => (place, self.on(&harness).await),
                Err(error) => (place, self.failed(&runtime.name(), &error)),
            }
        });
        let mut parts: Vec<_> = tokio::select! {
            parts = stream::iter(runs).buffer_unordered(arguments.jobs.get()).collect() => parts,
            () = interrupted()? => return Ok(None),
        };
        parts.sort_by_key(|(place, _)| *place);
        let mut report = Report::default();
        for (_, part) in parts {
            report.subjects.extend(part.subjects);
            report.results.extend(part.results);
        }
        Ok(Some(report))
    }

    async fn on_existing(&self, url: &str, arguments: &Conformance) -> Result<Option<Report>> {
        let existing = Existing::connect(url).await.map_err(failure)?;
        let mut existing = existing.witness_without(self.without.iter().copied());
        if let Some(program) = &arguments.daemon_control {
            existing = existing.daemon_control(program);
        }
        self.on_borrowed(Arc::new(existing)).await
    }

    async fn on_server(&self, url: &str, arguments: &Conformance) -> Result<Option<Report>> {
        if !matches!(arguments.backend[..], [] | [TestRuntime::Remote(_, None)]) {
            return Err(Error::invalid("with a server's URL, --backend can only be remote").into());
        }
        let program = arguments.fault_program.as_ref().ok_or_else(|| {
            Error::invalid("the suite needs a --fault-program to inject faults behind a server")
        })?;
        self.on_borrowed(Arc::new(External::start(url, program).await.map_err(failure)?)).await
    }

    async fn on_borrowed(&self, harness: Arc<dyn Harness>) -> Result<Option<Report>> {
        let mut hangup = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())?;
        let report = tokio::select! {
            report = self.on(&harness) => Some(report),
            _ = hangup.recv() => None,
            () = interrupted()? => None,
        };
        // No janitor clears up on a daemon that is not ours.
        if report.is_none() {
            harness.reset().await.map_err(failure)?;
        }
        Ok(report)
    }

    /// A scenario that does not involve the witness runs once, since it would only repeat itself.
    fn runs(&self) -> impl Iterator<Item = (bool, &Scenario)> {
        let all = self.witnesses.iter().flat_map(|on| self.scenarios.iter().map(move |s| (*on, s)));
        all.filter(|(on, scenario)| scenario.involves_witness || *on == self.witnesses[0])
    }

    fn failed(&self, name: &str, error: &anyhow::Error) -> Report {
        let (mut report, why) = (Report::default(), format!("it cannot start: {error:#}"));
        report.results.extend(self.runs().map(|(witness, scenario)| {
            ScenarioResult::new(name, scenario, witness, Outcome::Fail, why.clone())
        }));
        report
    }

    async fn on(&self, harness: &Arc<dyn Harness>) -> Report {
        let (mut report, total) = (Report::default(), self.runs().count());
        for witness in self.witnesses {
            match subject(&**harness, *witness).await {
                Ok(subject) => report.subjects.push(subject),
                Err(error) => return self.failed(harness.name(), &error),
            }
        }
        for (count, (witness, scenario)) in (1..).zip(self.runs()) {
            let result = run(harness, scenario, witness).await;
            if !self.output.json {
                let (column, outcome) = (result.column(), result.outcome.as_str());
                note(&format!(
                    "{count:>3}/{total} {column:<24} {:<36} {outcome} in {:.1}s",
                    scenario.name, result.seconds
                ));
            }
            report.results.push(result);
        }
        report
    }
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
