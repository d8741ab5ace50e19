//! Detection and `doctor` on a real daemon. A URL or a variable keeps both from the usual sockets.

use anyhow::{Context, Result, ensure};
use sandbox_driver::{Capability, Detector, DriverInfo, Endpoint};
use sandbox_driver_testbed::{Runtime, Testbed};
use serde_json::{Value, json};

use crate::ctl::Ctl;

/// Checks the doctor's exit status, and that its first problem has this fix.
async fn prescribes(ctl: &Ctl, arguments: &str, status: i32, fix: &str) -> Result<()> {
    let output = ctl.command(arguments).output().await?;
    let report: Value = serde_json::from_slice(&output.stdout)?;
    let given = report["problems"][0]["fix"].as_str().unwrap_or_default();
    ensure!(output.status.code() == Some(status) && given.contains(fix), "{arguments}: {report:#}");
    Ok(())
}

pub(crate) async fn finds(testbed: &Testbed) -> Result<()> {
    let (mut ctl, endpoint) = (Ctl::new(testbed), testbed.url().parse::<Endpoint>()?);
    // No variable stands for this option, so a URL that is detected would lack it.
    if let Some(folder) = endpoint.option("cni-config") {
        ctl.url = ctl.url.replace(&format!("cni-config={folder}&"), "");
    }
    let socket = endpoint.socket().context("no socket")?.display();
    let report: Value = ctl.json("doctor").await?;
    ensure!(report["ok"] == true && !ctl.state.exists(), "{report:#}");

    ctl.status("run --name web IMAGE").await?;
    let (info, report) =
        (ctl.json::<DriverInfo>("info").await?, ctl.json::<Value>("doctor").await?);
    let runtime = &report["runtime"];
    ensure!(
        [
            &runtime["version"],
            &runtime["capabilities"],
            &runtime["witness_limit"],
            &report["owner"]
        ] == [
            &json!(info.version),
            &json!(info.capabilities),
            &json!(info.witness_limit),
            &json!(info.owner)
        ],
        "{report:#}"
    );
    let text = ctl.shell("sandboxctl doctor").await?;
    ensure!(text.contains(&info.version) && text.contains("kernel_liveness"), "{text}");
    prescribes(
        &ctl,
        "doctor --no-witness --require exec,kernel_liveness",
        1,
        "without --no-witness",
    )
    .await?;
    std::fs::write(testbed.scratch("file"), "")?;
    prescribes(&Ctl { url: testbed.url(), state: testbed.scratch("file") }, "doctor", 1, "--state")
        .await?;

    // Podman stands behind Docker's variable, and a variable that leads nowhere is passed over.
    let variables = match testbed.runtime() {
        Runtime::Containerd => format!(
            "DOCKER_HOST=unix://$PWD/no.sock CONTAINERD_ADDRESS={socket} CONTAINERD_NAMESPACE={}",
            endpoint.option("namespace").context("no namespace")?
        ),
        _ => format!("DOCKER_HOST=unix://{socket}"),
    };
    let detected = async |call: &str| {
        let text = ctl
            .shell(&format!("env -u SANDBOX_RUNTIME {variables} sandboxctl --json {call}"))
            .await?;
        anyhow::Ok(serde_json::from_str::<Value>(&text)?)
    };
    ensure!(
        detected("info").await? == json!(info) && detected("doctor").await?["runtime"] == *runtime
    );

    // The same socket under each other scheme comes first, and only a Podman may answer for Docker.
    let others =
        ["containerd", "podman", "docker"].into_iter().filter(|other| *other != endpoint.scheme());
    let candidates = others.map(|scheme| format!("{scheme}://{socket}")).chain([testbed.url()]);
    let chosen = Detector::new(candidates).require([Capability::Exec]).detect().await?;
    ensure!(chosen.parse::<Endpoint>()? == endpoint, "{chosen}");
    if testbed.runtime() == Runtime::Podman {
        let misnamed = Ctl { url: format!("docker://{socket}"), state: ctl.state.clone() };
        prescribes(&misnamed, "doctor", 1, &testbed.url()).await?;
    }
    Ok(())
}
