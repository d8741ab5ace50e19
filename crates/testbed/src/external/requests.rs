//! The suite's faults and setups, as a fault program gets them.

use anyhow::Result;
use sandbox_driver::ContainerId;
use sandbox_driver_conformance::{Fault, NotApplicable, Setup};
use serde_json::{Value, json};

pub(super) fn inject(fault: &Fault) -> Result<Value> {
    let on = |call: &str, container: &ContainerId| json!({"call": call, "container": container});
    let with = |mut request: Value, key: &str, value: Value| {
        request[key] = value;
        request
    };
    Ok(match fault {
        Fault::Tell(id, act) => with(on("tell", id), "line", act.to_string().into()),
        Fault::Start(id) => on("start", id),
        Fault::Stop(id, grace) => with(on("stop", id), "grace", grace.as_secs().into()),
        Fault::Restart(id) => on("restart", id),
        Fault::Kill(id) => with(on("kill", id), "signal", "KILL".into()),
        Fault::Hangup(id) => with(on("kill", id), "signal", "HUP".into()),
        Fault::Pause(id, true) => on("pause", id),
        Fault::Pause(id, false) => on("unpause", id),
        Fault::Remove(id) => on("remove", id),
        Fault::Impostor(id) => on("impostor", id),
        Fault::DeleteTask(id) => on("delete_task", id),
        Fault::KillTask(id) => on("kill_task", id),
        Fault::KillUnderInit(id) => on("kill_under_init", id),
        Fault::KillMonitor(id) => on("kill_monitor", id),
        Fault::PowerLoss(id) => on("power_loss", id),
        Fault::StopDaemon => json!({"call": "stop_daemon"}),
        Fault::CrashDaemon => json!({"call": "crash_daemon"}),
        Fault::StartDaemon => json!({"call": "start_daemon"}),
        Fault::NewBoot => json!({"call": "new_boot"}),
        _ => return Err(NotApplicable(format!("a fault program has no word for {fault:?}")).into()),
    })
}

/// What a driver must have beyond the usual, by the keys of the request `open`.
pub(super) fn special(setup: &Setup) -> Result<serde_json::Map<String, Value>> {
    if setup.faulty_link {
        let why = "a fault program has no hold on the link between a server and its runtime";
        return Err(NotApplicable(why.to_owned()).into());
    }
    let keys = [
        ("state", (setup.state != 0).then(|| json!(setup.state))),
        ("witness", (!setup.witness).then_some(Value::Bool(false))),
        ("owner", setup.owner.as_ref().map(|owner| json!(owner))),
        ("credentials", (!setup.credentials.is_empty()).then(|| json!(setup.credentials))),
        ("docker_config", setup.docker_config.as_ref().map(|path| json!(path))),
    ];
    Ok(keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect())
}
