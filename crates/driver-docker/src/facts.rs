//! Docker's replies as facts.

use bollard::models::{
    ContainerInspectResponse, ContainerStateStatusEnum as State, EventMessage, EventMessageTypeEnum,
};
use jiff::Timestamp;
use sandbox_driver_api::{ContainerId, Error, PullProgress, Result};
use sandbox_driver_core::backend::{self, EventKind, RuntimeEvent, Snapshot, Task, http};

/// Docker gives this code to a task whose end it did not see.
const INVENTED_CODE: i32 = 255;

pub(crate) fn snapshot(container: ContainerInspectResponse) -> Result<Snapshot> {
    let lacks = |field| Error::runtime(format!("Docker's reply makes no sense: it has no {field}"));
    let state = container.state.ok_or_else(|| lacks("state"))?;
    let config = container.config.ok_or_else(|| lacks("config"))?;
    let started_at = backend::parse_time(&state.started_at.ok_or_else(|| lacks("start time"))?)?;
    let task = match state
        .status
        .filter(|status| *status != State::EMPTY)
        .ok_or_else(|| lacks("status"))?
    {
        State::PAUSED => Task::Paused,
        State::RUNNING => Task::Running,
        State::REMOVING if state.running == Some(true) => Task::Running,
        _ if started_at.is_none() => Task::NotStarted,
        _ => Task::Exited,
    };
    let labels = config.labels.ok_or_else(|| lacks("labels"))?;
    let mut snapshot = Snapshot::new(task, labels.into_iter().collect());
    snapshot.started_at = started_at;
    snapshot.life = started_at.map(|at| at.to_string());
    snapshot.oom = state.oom_killed == Some(true);
    snapshot.stop_signal = config.stop_signal.and_then(|name| name.parse().ok());
    snapshot.image_id = container.image;
    if task.is_alive() {
        snapshot.endpoints = http::endpoints(&serde_json::json!(container.network_settings));
        snapshot.pid = state.pid.and_then(|pid| pid.try_into().ok()).filter(|pid| *pid > 0);
    } else if task == Task::Exited {
        snapshot.finished_at =
            state.finished_at.as_deref().map(backend::parse_time).transpose()?.flatten();
        // A start that fails overwrites the last task's code with one of Docker's own.
        let failed_since = state.error.is_some_and(|error| !error.is_empty());
        let code = state.exit_code.and_then(|code| code.try_into().ok());
        snapshot.code = code.filter(|code| *code != INVENTED_CODE && !failed_since);
    }
    Ok(snapshot)
}

pub(crate) fn event(message: EventMessage) -> Option<RuntimeEvent> {
    let actor = message.actor.filter(|_| message.typ == Some(EventMessageTypeEnum::CONTAINER))?;
    let attribute = |key| actor.attributes.as_ref()?.get(key);
    let kind = match message.action?.as_str() {
        "start" => EventKind::Started,
        "die" => {
            let code = attribute("exitCode").and_then(|code| code.parse().ok());
            EventKind::Died(code.filter(|code| *code != INVENTED_CODE))
        }
        "oom" => EventKind::Oom,
        "kill" => EventKind::Kill(attribute("signal").and_then(|signal| signal.parse().ok())),
        "stop" => EventKind::Stopped,
        "pause" | "unpause" | "destroy" => EventKind::Changed,
        _ => return None,
    };
    let at = Timestamp::from_nanosecond(message.time_nano?.into()).ok()?;
    Some(RuntimeEvent::new(ContainerId::new(actor.id?), kind, at))
}

/// Reads one line of a pull's reply.
pub(crate) fn progress(line: &serde_json::Value) -> Option<PullProgress> {
    // With containerd's image store, a layer that comes within 100 ms gets no count of its bytes.
    if line["status"] == "Pulling fs layer" {
        return Some(PullProgress::new(line["id"].as_str()?, 0, None));
    }
    let detail = line.get("progressDetail").filter(|_| line["status"] == "Downloading")?;
    let total = detail["total"].as_u64().filter(|total| *total > 0);
    Some(PullProgress::new(line["id"].as_str()?, detail["current"].as_u64()?, total))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(state: serde_json::Value) -> Result<Snapshot> {
        snapshot(serde_json::from_value(json!({"State": state, "Config": {"Labels": {}}})).unwrap())
    }

    #[test]
    fn a_code_that_docker_made_up_is_not_reported() {
        let code = |code: i32, error: &str| {
            let state = json!({"Status": "exited", "StartedAt": "2026-01-01T10:00:00Z", "ExitCode": code, "Error": error});
            read(state).unwrap().code
        };
        assert_eq!(
            (code(7, ""), code(255, ""), code(128, "cannot join network")),
            (Some(7), None, None)
        );
    }

    #[test]
    fn a_failed_first_start_is_no_task_and_a_missing_field_is_an_error() {
        let failed = read(
            json!({"Status": "created", "StartedAt": "0001-01-01T00:00:00Z", "ExitCode": 127}),
        );
        assert_eq!(failed.map(|found| (found.task, found.life)).unwrap(), (Task::NotStarted, None));
        assert!(
            read(json!(null)).is_err()
                && read(json!({"StartedAt": "2026-01-01T10:00:00Z"})).is_err()
        );
    }
}
