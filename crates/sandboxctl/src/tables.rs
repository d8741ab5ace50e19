//! Statuses and exits as text for people.

use comfy_table::{Table, presets};
use sandbox_driver::{
    DetachedCommand, DriverInfo, Event, ExecResult, Exit, ImageInfo, ImageSummary, Leftover, Phase,
    Request, Stats, Status, Timestamp, excerpt,
};

/// Aligned columns with no rules.
pub(crate) fn table<R: Into<comfy_table::Row>>(rows: impl IntoIterator<Item = R>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

pub(crate) fn headed<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    table([header.map(String::from)].into_iter().chain(rows))
}

pub(crate) fn time(at: Timestamp) -> String {
    at.strftime("%Y-%m-%d %H:%M:%SZ").to_string()
}

pub(crate) fn between(earlier: Timestamp, later: Timestamp) -> String {
    let seconds = later.duration_since(earlier).as_secs().try_into().unwrap_or(0);
    let text = humantime::format_duration(std::time::Duration::from_secs(seconds)).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

fn phase(status: &Status) -> String {
    match status.last_known {
        Some(known) => format!(
            "{} ({} {} ago)",
            status.phase,
            known.phase,
            between(known.at, Timestamp::now())
        ),
        None if status.phase == Phase::Running && !status.ready => "running, not ready".to_owned(),
        None => status.phase.to_string(),
    }
}

fn exit(exit: &Exit) -> String {
    let details = [
        exit.cause.request().map(|request| request.operation.to_string()),
        exit.cause
            .request()
            .and_then(|request| request.reason.clone())
            .filter(|why| why == Request::EXPIRED),
        exit.forced.then(|| "forced".to_owned()),
        exit.signal
            .map(|signal| signal.to_string())
            .or(exit.code.map(|code| format!("code {code}"))),
    ];
    let details: Vec<String> = details.into_iter().flatten().collect();
    if details.is_empty() {
        exit.cause.to_string()
    } else {
        format!("{} ({})", exit.cause, details.join(", "))
    }
}

/// The exit, the conditions and the operation, in a few words.
fn detail(status: &Status) -> String {
    let operation = status
        .operation
        .map(|op| format!("{} {}", op.kind, if op.abandoned { "abandoned" } else { "under way" }));
    let due = status.backoff.and_then(|b| {
        Some(format!("restart {} in {}", b.attempt, between(Timestamp::now(), b.next_at?)))
    });
    let conditions = status.conditions.iter().map(|condition| condition.kind.to_string());
    let expiry = status.expires_at.map(|at| match at > Timestamp::now() {
        true => format!("expires in {}", between(Timestamp::now(), at)),
        false => "expiry overdue".to_owned(),
    });
    let parts =
        status.exit.iter().map(exit).chain(conditions).chain(operation).chain(due).chain(expiry);
    parts.collect::<Vec<_>>().join("; ")
}

/// Says so if the restart policy asks for a restart that nobody has scheduled, or that is overdue.
pub(crate) fn unsupervised(status: &Status) -> Option<String> {
    let due = status.backoff.and_then(|backoff| backoff.next_at);
    let scheduled = due.is_some_and(|due| Timestamp::now().duration_since(due).as_secs() < 2);
    (status.restart.applies(status) && status.operation.is_none() && !scheduled).then(|| {
        format!("the restart policy {} applies, and no supervisor has acted on it: keep `sandboxctl supervise` running", status.restart)
    })
}

/// A list in one cell.
pub(crate) fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    or_dash((!items.is_empty()).then(|| items.join(", ")))
}

pub(crate) fn list(statuses: &[Status]) -> String {
    let row = |s: &Status| {
        [
            s.name.clone(),
            phase(s),
            s.run.to_string(),
            s.desired.to_string(),
            s.remedy.to_string(),
            listed(&s.addresses),
            listed(s.ports.iter().map(|p| format!("{}->{}/{}", p.host(), p.port, p.protocol))),
            detail(s),
        ]
    };
    headed(
        ["NAME", "PHASE", "RUN", "DESIRED", "REMEDY", "ADDRESS", "PORTS", "DETAIL"],
        statuses.iter().map(row),
    )
}

pub(crate) fn status(status: &Status) -> String {
    let containers = status.containers.iter().map(|container| {
        let id = container.id.as_ref().map(|id| format!("{id:.12}"));
        let (presence, task) = (container.presence.to_string(), container.task.to_string());
        [
            container.name.clone(),
            or_dash(id),
            presence,
            task,
            or_dash(container.pid),
            or_dash(container.image.as_ref()),
            or_dash(container.exit.as_ref().map(exit)),
        ]
    });
    let containers =
        headed(["CONTAINER", "ID", "PRESENCE", "TASK", "PID", "IMAGE", "EXIT"], containers);
    let conditions = status.conditions.iter().map(|c| format!("{}: {}", c.kind, c.message));
    let conditions: Vec<_> = conditions.chain(unsupervised(status)).collect();
    let parts = [list(std::slice::from_ref(status)), containers, conditions.join("\n")];
    parts.join("\n\n").trim_end().to_owned()
}

pub(crate) fn history(exits: &[Exit]) -> String {
    let row = |end: &Exit| {
        let run = format!("{}{}", end.run, if end.gap_before { " (after a gap)" } else { "" });
        let reason = end.cause.request().and_then(|request| request.reason.as_ref());
        [
            run,
            time(end.at),
            end.container.clone(),
            exit(end),
            or_dash(reason.map(|reason| format!("{reason:?}"))),
        ]
    };
    headed(["RUN", "ENDED", "CONTAINER", "CAUSE", "REASON"], exits.iter().map(row))
}

pub(crate) fn event(event: &Event) -> String {
    let line = match event {
        Event::Status { status, .. } => {
            format!(
                "{}  run {}  {}  remedy {}  {}",
                status.name,
                status.run,
                phase(status),
                status.remedy,
                detail(status)
            )
        }
        Event::Deleted(deleted) => format!("{}  deleted", deleted.name),
        Event::Unselected { name, .. } => format!("{name}  no longer selected"),
        _ => "watching".to_owned(),
    };
    format!("{}  {}", Timestamp::now().strftime("%H:%M:%S%.3fZ"), line.trim_end())
}

pub(crate) fn leftovers(leftovers: &[Leftover]) -> String {
    if leftovers.is_empty() {
        return "nothing is left over".to_owned();
    }
    let row = |left: &Leftover| {
        [
            format!("{:.12}", left.id),
            left.sandbox.clone(),
            if left.removed { "removed" } else { "would be removed" }.to_owned(),
        ]
    };
    headed(["CONTAINER", "SANDBOX", "ACTION"], leftovers.iter().map(row))
}

pub(crate) fn commands(commands: &[DetachedCommand]) -> String {
    let row = |command: &DetachedCommand| {
        let state = match command.result {
            None => "running".to_owned(),
            Some(result) if result.timed_out => "timed out".to_owned(),
            Some(ExecResult { signal: Some(signal), .. }) => signal.to_string(),
            Some(result) => format!("exited {}", or_dash(result.code)),
        };
        let words = command.command.join(" ").replace('\n', " ");
        let (pid, uid) = (command.pid.to_string(), command.uid.to_string());
        [command.id.clone(), pid, uid, time(command.started_at), state, excerpt(&words).to_owned()]
    };
    headed(["ID", "PID", "USER", "STARTED", "STATE", "COMMAND"], commands.iter().map(row))
}

pub(crate) fn bytes(count: u64) -> String {
    indicatif::HumanBytes(count).to_string()
}

pub(crate) fn stats(stats: &Stats) -> String {
    let (peak, cpu) = (or_dash(stats.memory_peak.map(bytes)), format!("{:.2?}", stats.cpu_time));
    headed(
        ["MEMORY", "PEAK", "CPU TIME", "PIDS"],
        [[bytes(stats.memory), peak, cpu, stats.pids.to_string()]].into_iter(),
    )
}

pub(crate) fn images(images: &[ImageSummary]) -> String {
    let row = |image: &ImageSummary| {
        [
            listed(&image.names),
            image.id.clone(),
            bytes(image.size),
            or_dash(image.created_at.map(time)),
        ]
    };
    headed(["NAMES", "ID", "SIZE", "CREATED"], images.iter().map(row))
}

pub(crate) fn info(info: &DriverInfo) -> String {
    table([
        ["runtime", &format!("{} {}", info.backend, info.version)],
        ["endpoint", &info.endpoint],
        ["owner", info.owner.as_str()],
        ["capabilities", &listed(info.capabilities.iter())],
        ["sources", &listed(info.witness_sources.iter())],
        ["witness", info.witness_limit.as_deref().unwrap_or("complete")],
    ])
}

pub(crate) fn image(image: &ImageInfo) -> String {
    let words = |words: &[String]| or_dash((!words.is_empty()).then(|| format!("{words:?}")));
    let single = [
        ("id", image.id.clone()),
        ("user", or_dash(image.user.as_ref())),
        ("workdir", or_dash(image.workdir.as_ref())),
        ("entrypoint", words(&image.entrypoint)),
        ("command", words(&image.command)),
    ];
    let env = image.env.entries().into_iter().map(|entry| ("env", entry));
    let labels = image.labels.iter().map(|(key, value)| ("label", format!("{key}={value}")));
    let volumes = image.volumes.iter().map(|target| ("volume", target.clone()));
    table(
        single
            .into_iter()
            .chain(volumes)
            .chain(env)
            .chain(labels)
            .map(|(key, value)| [key.to_owned(), value]),
    )
}
