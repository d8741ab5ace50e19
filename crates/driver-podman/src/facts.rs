//! Podman's replies as facts. Only the fields that are used are decoded.

use jiff::{SignedDuration, Timestamp};
use sandbox_driver_api::{ContainerId, Error, PullProgress, Result, Signal};
use sandbox_driver_core::backend::{
    self, EventKind, Labels, Launch, RuntimeEvent, Snapshot, Task, http,
};
use serde::Deserialize;

#[derive(Deserialize)]
pub(crate) struct System {
    pub host: Host,
    pub store: Storage,
    pub version: Version,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Host {
    pub kernel: String,
    pub event_logger: String,
    pub security: Security,
    pub oci_runtime: Option<OciRuntime>,
}

#[derive(Deserialize)]
pub(crate) struct OciRuntime {
    pub name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Security {
    pub apparmor_enabled: bool,
    #[serde(default)]
    pub rootless: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Storage {
    pub graph_root: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Version {
    pub version: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Container {
    pub id: String,
    pub image_name: String,
    #[serde(default, rename = "OCIRuntime")]
    pub oci_runtime: String,
    pub image: String,
    #[serde(default)]
    pub static_dir: String,
    #[serde(default)]
    created: String,
    #[serde(default)]
    network_settings: serde_json::Value,
    path: String,
    args: Option<Vec<String>>,
    mounts: Option<Vec<Mount>>,
    state: State,
    config: Config,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct State {
    status: String,
    pid: u32,
    #[serde(default)]
    conmon_pid: u32,
    exit_code: i32,
    #[serde(rename = "OOMKilled")]
    oom_killed: bool,
    started_at: String,
    finished_at: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Config {
    labels: Option<Labels>,
    env: Option<Vec<String>>,
    #[serde(default)]
    user: String,
    /// A number in Podman 4 and a name in Podman 5.
    #[serde(default)]
    stop_signal: serde_json::Value,
}

impl Container {
    pub(crate) fn pid(&self) -> Option<u32> {
        (self.state.pid > 0).then_some(self.state.pid)
    }

    /// The names of its networks.
    pub(crate) fn networks(&self) -> impl Iterator<Item = &String> {
        self.network_settings["Networks"].as_object().into_iter().flat_map(|all| all.keys())
    }

    pub(crate) fn conmon_pid(&self) -> u32 {
        self.state.conmon_pid
    }

    pub(crate) fn is_alive(&self) -> bool {
        ["running", "stopping", "paused"].contains(&self.state.status.as_str())
    }

    /// Whether its task has ended, and the program that conmon then starts has yet to unmount its
    /// files and take down its network.
    pub(crate) fn awaits_cleanup(&self) -> bool {
        self.state.status == "stopped"
    }

    pub(crate) fn publishes_ports(&self) -> bool {
        !http::endpoints(&self.network_settings).ports.is_empty()
    }

    pub(crate) fn labels(&self) -> Labels {
        self.config.labels.clone().unwrap_or_default()
    }

    pub(crate) fn user(&self) -> &str {
        &self.config.user
    }

    /// Its volumes and bind mounts.
    pub(crate) fn mounts(&self) -> impl Iterator<Item = &Mount> {
        self.mounts.iter().flatten()
    }

    /// The earliest of its stamps. That is not its creation if the clock was set back since.
    pub(crate) fn first_stamp(&self) -> Option<Timestamp> {
        let stamps = [&self.created, &self.state.started_at, &self.state.finished_at];
        stamps.into_iter().filter_map(|text| backend::parse_time(text).ok()?).min()
    }

    pub(crate) fn snapshot(self) -> Result<Snapshot> {
        let started_at = backend::parse_time(&self.state.started_at)?;
        let task = match self.state.status.as_str() {
            "running" | "stopping" => Task::Running,
            "paused" => Task::Paused,
            "created" | "configured" | "initialized" => Task::NotStarted,
            "stopped" | "exited" | "removing" if started_at.is_none() => Task::NotStarted,
            "stopped" | "exited" | "removing" => Task::Exited,
            other => {
                return Err(Error::runtime(format!("Podman gave the unknown state {other:?}")));
            }
        };
        let pid = self.pid().filter(|_| task.is_alive());
        // Ids are never reused, so a container of ours without labels is a broken reply, not a stranger.
        let labels =
            self.config.labels.ok_or_else(|| Error::runtime("Podman's reply has no labels"))?;
        let mut snapshot = Snapshot::new(task, labels);
        snapshot.image_id = Some(format!("sha256:{}", self.image));
        if task == Task::NotStarted {
            // The times and the code that it shows are left over from an earlier task.
            return Ok(snapshot);
        }
        snapshot.pid = pid;
        if task.is_alive() {
            snapshot.endpoints = http::endpoints(&self.network_settings);
        }
        snapshot.started_at = started_at;
        snapshot.life = started_at.map(|at| at.to_string());
        snapshot.oom = self.state.oom_killed;
        snapshot.stopping = self.state.status == "stopping";
        snapshot.stop_signal = match &self.config.stop_signal {
            serde_json::Value::String(name) => name.parse().ok(),
            number => number.to_string().parse::<Signal>().ok(),
        };
        if task == Task::Exited {
            // A quick exit can be stamped just before its start. One from long before it is an
            // earlier task's, and shows that Podman never saw this one end.
            let earliest = started_at.map(|at| at - SignedDuration::from_secs(1));
            snapshot.finished_at =
                backend::parse_time(&self.state.finished_at)?.filter(|at| Some(*at) >= earliest);
            snapshot.code = snapshot.finished_at.and(real(self.state.exit_code));
        }
        Ok(snapshot)
    }

    pub(crate) fn launch(self) -> Launch {
        let args = self.args.unwrap_or_default();
        // With a command of one word, Podman repeats it in `Args`. Only the tail is ever read.
        let argv = [self.path].into_iter().chain(args).collect();
        let mut launch = Launch::new(argv, self.config.env.unwrap_or_default());
        for Mount { name, source, destination, .. } in self.mounts.into_iter().flatten() {
            launch.volumes.extend((!name.is_empty()).then(|| (destination.clone(), name)));
            launch.binds.insert(destination, source.into());
        }
        launch
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Mount {
    /// Empty for a bind mount.
    pub name: String,
    pub source: String,
    pub destination: String,
    #[serde(rename = "RW")]
    pub is_writable: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Volume {
    pub name: String,
    pub labels: Option<Labels>,
    pub mountpoint: std::path::PathBuf,
    #[serde(default)]
    pub needs_copy_up: bool,
}

/// Podman uses -1 for a code that conmon never wrote down.
fn real(code: i32) -> Option<i32> {
    (code >= 0).then_some(code)
}

/// Reads one line of the event stream. One that makes no sense is skipped: events are hints.
pub(crate) fn event(line: &str) -> Option<RuntimeEvent> {
    let event: serde_json::Value = serde_json::from_str(line).ok()?;
    let actor = event.get("Actor").filter(|_| event["Type"] == "container")?;
    let kind = match event["Action"].as_str()? {
        "start" => EventKind::Started,
        "died" => {
            let code = actor["Attributes"]["containerExitCode"].as_str();
            EventKind::Died(code.and_then(|code| code.parse().ok()).and_then(real))
        }
        "kill" => EventKind::Kill(None),
        "restart" => EventKind::Stopping,
        "stop" => EventKind::Stopped,
        "pause" | "unpause" | "remove" => EventKind::Changed,
        _ => return None,
    };
    let at = Timestamp::from_nanosecond(event["timeNano"].as_i64()?.into()).ok()?;
    Some(RuntimeEvent::new(ContainerId::new(actor["ID"].as_str()?), kind, at))
}

/// Reads one line of a pull's reply. Podman names each layer as it begins, and counts no bytes.
pub(crate) fn progress(line: &serde_json::Value) -> Option<PullProgress> {
    let layer = line["stream"].as_str()?.strip_prefix("Copying blob ")?;
    Some(PullProgress::new(layer.split_whitespace().next()?, 0, None))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(status: &str, code: i32, finished: &str) -> Result<Snapshot> {
        let state = json!({
            "Status": status, "Pid": 0, "ExitCode": code, "OOMKilled": false,
            "StartedAt": "2026-01-01T10:00:00Z", "FinishedAt": finished,
        });
        let config = json!({"Labels": {}, "StopSignal": "SIGINT"});
        let container = json!({"Id": "a", "Image": "i", "ImageName": "b", "Path": "c", "State": state, "Config": config});
        serde_json::from_value::<Container>(container).unwrap().snapshot()
    }

    #[test]
    fn only_a_code_of_this_task_is_reported() {
        let code = |code, finished| read("exited", code, finished).unwrap().code;
        assert_eq!(code(7, "2026-01-01T09:59:59.99Z"), Some(7));
        assert_eq!(code(0, "2025-12-01T10:00:00Z"), None);
        assert_eq!(code(0, "0001-01-01T00:00:00Z"), None);
        assert_eq!(code(-1, "2026-01-01T10:00:05Z"), None);
    }

    #[test]
    fn an_unknown_state_is_an_error_and_not_a_guess() {
        assert!(read("levitating", 0, "0001-01-01T00:00:00Z").is_err());
        assert_eq!(
            read("running", 0, "0001-01-01T00:00:00Z").unwrap().stop_signal,
            Some(Signal::INT)
        );
    }
}
