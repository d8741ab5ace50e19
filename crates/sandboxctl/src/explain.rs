//! A sandbox's runs as a short timeline in plain words.

use sandbox_driver::{
    Cause, Exit, Phase, Remedy, Result, Rollback, SandboxDriver, Source, Status, Timestamp,
};
use serde::Serialize;

use crate::tables::{between, bytes, time, unsupervised};

/// How many runs are told. `history` lists them all.
const RUNS_TOLD: usize = 10;

/// As JSON, it is the status with its `history` added.
#[derive(Serialize)]
pub(crate) struct Story {
    #[serde(flatten)]
    status: Status,
    history: Vec<Exit>,
}

impl Story {
    pub(crate) async fn of(driver: &dyn SandboxDriver, name: &str) -> Result<Self> {
        let status = driver.status(name).await?;
        let mut history = driver.history(name).await?;
        history.retain(|exit| {
            exit.run < status.run || Some(exit.run) == status.exit.as_ref().map(|exit| exit.run)
        });
        Ok(Self { status, history })
    }

    pub(crate) fn tell(&self) -> String {
        let untold = self.history.len().saturating_sub(RUNS_TOLD);
        let preface =
            (untold > 0).then(|| format!("{untold} earlier runs are in `sandboxctl history`."));
        let told = &self.history[untold..];
        let mut parts: Vec<_> =
            told.iter().map(|exit| run(exit, self.status.containers.len() > 1)).collect();
        if let Some(failed) = &self.status.rollback {
            let before = |exit: &Exit| exit.run < failed.run || exit.at <= failed.at;
            parts.insert(told.partition_point(before), rollback(failed));
        }
        preface
            .into_iter()
            .chain(parts)
            .chain([present(&self.status)])
            .collect::<Vec<_>>()
            .join("\n\n")
    }
}

fn rollback(failed: &Rollback) -> String {
    let heading = format!("A replace failed at {}, and was rolled back", time(failed.at));
    let output: String = failed.output.iter().map(|text| line("output", text)).collect();
    heading + &line("reason", &failed.reason) + &output
}

fn line(label: &str, text: &str) -> String {
    format!("\n  {label:<8} {text}")
}

fn run(exit: &Exit, name_container: bool) -> String {
    let gap = if exit.gap_before {
        "Runs may have been missed here, while no driver watched.\n"
    } else {
        ""
    };
    let lasted = exit
        .started_at
        .map(|started| format!(", after {}", between(started, exit.at)))
        .unwrap_or_default();
    let which = if name_container { format!(", with {}", exit.container) } else { String::new() };
    let mut text = format!("{gap}Run {} ended at {}{lasted}{which}", exit.run, time(exit.at));
    text += &line(
        "asked",
        &exit.cause.request().map_or("nothing, of this driver".to_owned(), |request| {
            let condition =
                request.condition.map(|kind| format!(", because of {kind}")).unwrap_or_default();
            let reason =
                request.reason.as_ref().map(|reason| format!(": {reason:?}")).unwrap_or_default();
            format!("{}{condition}{reason}", request.operation)
        }),
    );
    for evidence in &exit.evidence {
        let who = if evidence.source == Source::Intent { Source::Driver } else { evidence.source };
        text += &line("seen", &format!("{who}: {}", evidence.fact));
    }
    if let Some(usage) = exit.usage {
        let least = if usage.partial { "at least " } else { "" };
        let peak = usage.memory_peak.map(|peak| format!(", and {} at its peak", bytes(peak)));
        text += &line(
            "used",
            &format!("{least}{:.2?} of CPU time{}", usage.cpu_time, peak.unwrap_or_default()),
        );
    }
    text + &line("verdict", &format!("{}: {}", exit.cause, meaning(exit)))
}

fn meaning(exit: &Exit) -> &'static str {
    match exit.cause {
        Cause::Requested(_) if exit.forced => "it was asked to end, and killed when it did not",
        Cause::Requested(_) => "it ended as asked",
        Cause::HostRestart => "the host went down under it",
        Cause::OomKilled => "it ran out of memory",
        Cause::AnchorDied => "its anchor died and took it along",
        Cause::MonitorDied => "the runtime killed it on losing its shim or conmon",
        Cause::RuntimeRestart => "the runtime's daemon went down or came up, and ended it",
        Cause::ExternalRequest => "another client of the runtime ended it",
        Cause::Signaled => "a signal ended it",
        Cause::Exited => "it ended by itself",
        Cause::Evicted => "the cluster took it off its node",
        Cause::NodeLost => "the cluster gave up on its node",
        _ => "the evidence proves no cause",
    }
}

fn present(status: &Status) -> String {
    let name = &status.name;
    let mut text = match (status.phase, status.started_at.filter(|_| status.exit.is_none())) {
        (Phase::Created, _) => format!("Now {name} has never been started"),
        (phase, Some(started)) => {
            format!("Now {name} is {phase}, in run {} since {}", status.run, time(started))
        }
        (phase, None) => format!("Now {name} is {phase}"),
    };
    if let Some(known) = status.last_known {
        text += &line(
            "seen",
            &format!("it was {} {} ago", known.phase, between(known.at, Timestamp::now())),
        );
    }
    for condition in &status.conditions {
        text += &line("seen", &format!("{}: {}", condition.kind, condition.message));
    }
    text.extend(unsupervised(status).map(|hint| line("seen", &hint)));
    let remedy = match status.remedy {
        Remedy::None => "none is needed".to_owned(),
        Remedy::Start | Remedy::Recover | Remedy::Replace => {
            format!("sandboxctl {} {name}", status.remedy)
        }
        Remedy::Delete => format!("remove the obstacle, and then sandboxctl rm {name}"),
        _ if status.operation.is_some_and(|operation| operation.abandoned) => {
            "repeat the operation that was cut short, or run sandboxctl supervise".to_owned()
        }
        _ => "wait".to_owned(),
    };
    text + &line("remedy", &remedy)
}
