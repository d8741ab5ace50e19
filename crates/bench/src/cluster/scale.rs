//! Whether the cost of a sandbox grows with their number. The API server is real, and this plays
//! the scheduler and the kubelets.

use std::collections::HashSet;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams, WatchEvent, WatchParams};
use kube::{Api, ResourceExt};
use sandbox_driver::{DriverConfig, Event, Network, SandboxDriverExt, Status, Timestamp};
use sandbox_driver_testbed::{Cluster, IMAGE};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::bare::Bare;
use crate::figures::{Samples, Target, row};
use crate::fixture::{shows, spec, watch};
use crate::process::{cpu_time, peak_kib};

const COUNTS: [usize; 2] = [5000, 500];
const AT_ONCE: usize = 16;

pub(crate) async fn scale() -> Result<()> {
    let (many, few) = (sample(COUNTS[0]).await?, sample(COUNTS[1]).await?);
    let figures = [("Time", "ms"), ("The driver's CPU time", "ms"), ("Memory", "KiB")];
    for (index, (what, unit)) in figures.into_iter().enumerate() {
        let figure = format!("{what} for each of 5,000 sandboxes, against each of 500");
        let [many, few] = [many, few].map(|one| Samples::of(unit, [one[index]]));
        row(Cluster::NAME, &figure, &many, &few, Target::AtMostTimes(1.3));
    }
    Ok(())
}

async fn sample(count: usize) -> Result<[f64; 3]> {
    let bare = Bare::start().await?;
    bare.cluster.stop_controllers().await?;
    let mut child = Command::new(std::env::current_exe()?);
    child.args(["--drive", &count.to_string()]).stdout(Stdio::piped()).kill_on_drop(true);
    child.env("SANDBOX_RUNTIME", bare.cluster.url()).env("KUBECONFIG", bare.cluster.kubeconfig());
    let mut child = child.spawn()?;
    let mut lines = BufReader::new(child.stdout.take().context("no output")?).lines();
    let mut said = async || lines.next_line().await?.context("the driver has ended");
    let (names, _) = tokio::try_join!(start_pods(&bare, count), said())?;
    let end = json!({"terminated": {"exitCode": 7, "reason": "Error", "finishedAt": now()}});
    let ends = stream::iter(&names).map(|name| report(&bare.pods, name, "Failed", end.clone()));
    let ((), figures) = tokio::try_join!(ends.buffer_unordered(AT_ONCE).try_collect(), said())?;
    Ok(serde_json::from_str(&figures)?)
}

fn now() -> String {
    format!("{:.0}", Timestamp::now())
}

async fn report(pods: &Api<Pod>, name: &str, phase: &str, state: Value) -> Result<()> {
    let main = json!({
        "name": "main", "image": IMAGE, "imageID": IMAGE, "containerID": format!("played://{name}"),
        "ready": phase == "Running", "restartCount": 0, "state": state,
    });
    let status = Patch::Merge(json!({"status": {"phase": phase, "containerStatuses": [main]}}));
    Ok(pods.patch_status(name, &PatchParams::default(), &status).await.map(drop)?)
}

/// Binds each Pod that may start to a node that does not exist, and says that it runs.
async fn start_pods(bare: &Bare, count: usize) -> Result<HashSet<String>> {
    let start = async |name: String| {
        let binding =
            json!({"metadata": {"name": name}, "target": {"kind": "Node", "name": "played"}});
        let path = format!("/api/v1/namespaces/{}/pods/{name}/binding", Cluster::NAMESPACE);
        let request = http::Request::post(path).header("content-type", "application/json");
        bare.client.request_text(request.body(binding.to_string().into())?).await?;
        report(&bare.pods, &name, "Running", json!({"running": {"startedAt": now()}})).await
    };
    let (mut started, unbound) = (HashSet::new(), WatchParams::default().fields("spec.nodeName="));
    while started.len() < count {
        let events = bare.pods.watch(&unbound, "0").await?;
        let left = count - started.len();
        let is_free =
            |pod: &Pod| pod.spec.as_ref().is_some_and(|own| own.scheduling_gates.is_none());
        let free = events.filter_map(|event| {
            std::future::ready(match event {
                Ok(WatchEvent::Added(pod) | WatchEvent::Modified(pod)) if is_free(&pod) => {
                    started.insert(pod.name_any()).then(|| pod.name_any())
                }
                _ => None,
            })
        });
        free.take(left).map(start).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
    }
    Ok(started)
}

/// Runs the sandboxes, says so, and sees them all end. Then it prints what each has cost.
pub(crate) async fn drive(count: usize) -> Result<()> {
    let url = std::env::var("SANDBOX_RUNTIME")?;
    let driver = sandbox_driver::connect(&url, DriverConfig::new("")).await?;
    let (mut events, pid) = (watch(&*driver).await?, std::process::id());
    let (began, cpu, memory) = (Instant::now(), cpu_time(&[pid])?, peak_kib(pid)?);
    let run = async |number| {
        let status = driver.run(spec(&format!("s-{number}")).network(Network::Bridge)).await?;
        ensure!(status.ready, "{status:#?}");
        Ok(())
    };
    let running = async {
        stream::iter(0..count).map(run).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        println!("running");
        Ok(())
    };
    let ending = async {
        let mut ended = HashSet::new();
        while ended.len() < count {
            let note = |event: &Event| {
                let is_new = |now: &Status| now.exit.is_some() && ended.insert(now.name.clone());
                shows(event, is_new) || shows(event, |now| now.ready)
            };
            events.until(note).await?;
        }
        anyhow::Ok(())
    };
    tokio::try_join!(running, ending)?;
    let [time, cpu] =
        [began.elapsed(), cpu_time(&[pid])? - cpu].map(|own| own.as_secs_f64() * 1000.0);
    println!("{:?}", [time, cpu, peak_kib(pid)? - memory].map(|total| total / count as f64));
    Ok(())
}
