//! What runtimes this host has, what is wrong, and the fix for each problem.

#[cfg(feature = "kubernetes")]
mod cluster;
mod problems;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use problems::{Problem, Severity};
use sandbox_driver::{
    Capabilities, Capability, Detected, DriverConfig, DriverInfo, Error, ErrorKind, Finding,
    OwnerId, WitnessSource,
};
use serde::Serialize;

use crate::output::{Output, Result, exit_status};
use crate::tables::{headed, listed, table};
use crate::target::Target;

#[derive(Serialize)]
struct Report {
    /// Whether other commands can work.
    ok: bool,
    /// The runtime that they use.
    runtime: Option<Runtime>,
    candidates: Vec<Candidate>,
    /// `None` for a server or a cluster, which keep their own.
    state: Option<PathBuf>,
    /// `None` until a command has used the state folder.
    owner: Option<OwnerId>,
    problems: Vec<Problem>,
}

#[derive(Serialize)]
struct Candidate {
    url: String,
    variable: Option<String>,
    runtime: Option<Runtime>,
    error: Option<Error>,
}

#[derive(Serialize)]
struct Runtime {
    url: String,
    backend: String,
    version: String,
    capabilities: Capabilities,
    witness_sources: Vec<WitnessSource>,
    witness_limit: Option<String>,
}

impl From<Detected> for Runtime {
    fn from(detected: Detected) -> Self {
        let Detected {
            url, backend, version, capabilities, witness_sources, witness_limit, ..
        } = detected;
        Self { url, backend, version, capabilities, witness_sources, witness_limit }
    }
}

pub(crate) async fn run(
    target: &Target,
    required: Vec<Capability>,
    output: Output,
) -> Result<ExitCode> {
    let (config, findings) =
        (target.local_config()?, target.detector().require(required).survey().await);
    // A malformed URL may hold a password, so it is not shown as a candidate.
    if let (Some(_), [Finding { runtime: Err(error), .. }]) = (&target.runtime, &findings[..])
        && error.kind() == ErrorKind::InvalidInput
    {
        return Err(error.clone().into());
    }
    let (mut chosen, mut problems) = choose(&findings, target.runtime.is_some());
    let (state, mut owner) = (config.as_ref().map(|config| config.state_dir.clone()), None);
    if let Some(runtime) = &mut chosen {
        match visit_state(&runtime.url, config).await {
            Ok(Some(info)) => {
                (runtime.capabilities, runtime.witness_limit) =
                    (info.capabilities, info.witness_limit);
                (runtime.witness_sources, owner) = (info.witness_sources, Some(info.owner));
            }
            Ok(None) => {}
            Err(error) => problems.push(problems::with_state(&error)),
        }
        problems.extend(problems::with_runtime(runtime, !target.no_witness));
        #[cfg(feature = "kubernetes")]
        problems.extend(cluster::check(&runtime.url).await?);
    }
    problems.sort_by_key(|problem| problem.severity);
    let status = problems.iter().find_map(|problem| problem.failure).map_or(0, exit_status);
    let candidates = findings.into_iter().map(|Finding { candidate, runtime, .. }| Candidate {
        url: candidate.url,
        variable: candidate.variable,
        error: runtime.as_ref().err().cloned(),
        runtime: runtime.ok().map(Runtime::from),
    });
    let (runtime, candidates) = (chosen.map(Runtime::from), candidates.collect());
    let report = Report { ok: status == 0, runtime, candidates, state, owner, problems };
    match output.print(&report, Report::tell) {
        // A closed pipe is quiet, and does not turn a failure into a success.
        Err(_) if status != 0 => Ok(status.into()),
        printed => printed.map(|()| status.into()),
    }
}

/// The runtime that detection picks, and what is wrong with the candidates before it.
fn choose(findings: &[Finding], explicit: bool) -> (Option<Detected>, Vec<Problem>) {
    let decisive = findings.iter().position(|finding| match &finding.runtime {
        Ok(runtime) => runtime.lacks.is_empty(),
        Err(error) => error.kind() == ErrorKind::InvalidInput,
    });
    let tried = &findings[..decisive.map_or(findings.len(), |last| last + 1)];
    let chosen = decisive.and_then(|last| findings[last].runtime.clone().ok());
    let severity = if chosen.is_some() { Severity::Warning } else { Severity::Error };
    let mut problems = Vec::new();
    for Finding { candidate, runtime, .. } in tried {
        let asked_for = explicit || candidate.variable.is_some();
        match runtime {
            Ok(runtime) => {
                problems.extend(
                    runtime
                        .lacks
                        .iter()
                        .map(|lacked| problems::lacking(runtime, *lacked, severity)),
                );
                problems.extend(problems::with_scheme(candidate, runtime).filter(|_| explicit));
            }
            // Nobody has every runtime, so a usual socket that is not there is no problem.
            Err(_) if !asked_for && problems::is_absent(candidate) => {}
            Err(error) => problems.push(problems::with_candidate(candidate, error, severity)),
        }
    }
    if chosen.is_none() && problems.is_empty() {
        problems.push(problems::no_runtime());
    }
    (chosen, problems)
}

/// Opens a state folder that is in use, and looks at its sandboxes, which tries the witness on
/// real tasks. A new folder is left unmade, since opening it would bind it to this runtime.
async fn visit_state(
    url: &str,
    config: Option<DriverConfig>,
) -> sandbox_driver::Result<Option<DriverInfo>> {
    let Some(config) = config else {
        return sandbox_driver::Registry::default().open(url).await?.info().await.map(Some);
    };
    let folder = &config.state_dir;
    if folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        let driver = sandbox_driver::connect(url, config).await?;
        driver.list().await?;
        return driver.info().await.map(Some);
    }
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let writable = rustix::fs::access(nearest.join("."), rustix::fs::Access::WRITE_OK);
    writable.map(|()| None).map_err(|error| {
        let message = format!("the state folder {} cannot be written: {error}", folder.display());
        Error::new(ErrorKind::Store, message)
    })
}

impl Report {
    fn tell(&self) -> String {
        let candidates = self.candidates.iter().map(|candidate| {
            let place = candidate
                .variable
                .as_ref()
                .map_or(candidate.url.clone(), |name| format!("${name}"));
            let runtime = candidate
                .runtime
                .as_ref()
                .map(|found| format!("{} {}", found.backend, found.version));
            [place, runtime.or(candidate.error.as_ref().map(Error::to_string)).unwrap_or_default()]
        });
        let summary = self.runtime.as_ref().map(|runtime| {
            let owner = self.owner.as_ref().map(|owner| format!(", of the owner {owner}"));
            let keeper =
                if runtime.url.starts_with("http") { "the server's" } else { "in the cluster" };
            let state = self.state.as_deref().unwrap_or(Path::new(keeper)).display();
            table([
                ["using", &runtime.url],
                ["version", &format!("{} {}", runtime.backend, runtime.version)],
                ["capabilities", &listed(runtime.capabilities.iter())],
                ["sources", &listed(runtime.witness_sources.iter())],
                ["witness", runtime.witness_limit.as_deref().unwrap_or("complete")],
                ["state", &format!("{state}{}", owner.unwrap_or_default())],
            ])
        });
        let problems = self.problems.iter().map(Problem::to_string);
        let verdict = self.problems.is_empty().then(|| "No problem was found.".to_owned());
        let found = headed(["LOOKED AT", "FOUND"], candidates);
        [found]
            .into_iter()
            .chain(summary)
            .chain(problems)
            .chain(verdict)
            .collect::<Vec<_>>()
            .join("\n\n")
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use sandbox_driver::Detector;

    use super::*;

    #[tokio::test]
    async fn a_usual_socket_is_a_problem_only_if_it_is_there() {
        let folder = tempfile::tempdir().unwrap();
        drop(UnixListener::bind(folder.path().join("dead.sock")).unwrap());
        let url = |file| format!("podman://{}/{file}", folder.path().display());
        for (files, named) in
            [(["a.sock", "b.sock"], "no runtime"), (["a.sock", "dead.sock"], "dead.sock")]
        {
            let (chosen, problems) = choose(&Detector::new(files.map(url)).survey().await, false);
            let problems: Vec<_> = problems.iter().map(Problem::to_string).collect();
            assert!(
                chosen.is_none() && problems.len() == 1 && problems[0].contains(named),
                "{problems:?}"
            );
        }
    }
}
