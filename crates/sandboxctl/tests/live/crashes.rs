//! SIGKILL to the driver at random moments of create, stop, replace and delete.

use std::collections::HashMap;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sandbox_driver::{Leftover, Status};
use sandbox_driver_conformance::Harness;
use sandbox_driver_testbed::Testbed;

use crate::ctl::{Ctl, DEADLINE};

const KILLS: usize = 100;
const RUN: &str = "run --name web -v work:/work IMAGE";
const CALLS: [&str; 4] = ["stop --grace 2s web", "replace --grace 2s web", "rm web", RUN];

pub(crate) async fn sigkills(testbed: &Testbed) -> Result<()> {
    let (ctl, mut dice) = (Ctl::new(testbed), fastrand::Rng::with_seed(1));
    ctl.status(RUN).await?;
    ctl.text("exec web -- echo kept >/work/mark").await?;
    // A whole run of each call shows how wide its window is.
    let mut windows = HashMap::new();
    for call in CALLS {
        let began = Instant::now();
        ctl.text(call).await?;
        windows.insert(call, began.elapsed());
    }

    let (mut kills, mut web) = (0, ctl.status("status web").await?);
    while kills < KILLS {
        let call = CALLS[kills % CALLS.len()];
        if call == RUN {
            ctl.text("rm web").await?;
        }
        let mut victim = ctl.command(call).stdout(Stdio::null()).spawn()?;
        let moment = windows[call].mul_f64(dice.f64());
        if tokio::time::timeout(moment, victim.wait()).await.is_err() {
            victim.kill().await?;
            kills += 1;
        }
        let case = || format!("after SIGKILL {kills}, {moment:?} into `{call}`");
        web = mend(testbed, &ctl, call, &web).await.with_context(case)?;
    }
    ctl.text("rm --all").await?;
    ensure!(testbed.containers().await?.is_empty(), "containers are left");
    // The reset fails if the bystander was touched.
    testbed.reset().await
}

/// Does what a gateway does after a crash, and checks that one whole sandbox comes of it.
async fn mend(testbed: &Testbed, ctl: &Ctl, call: &str, before: &Status) -> Result<Status> {
    let recovered = ctl.command("recover web").output().await?;
    if recovered.status.code() == Some(3) && matches!(call, RUN | "rm web") {
        ctl.status(RUN).await?;
    } else {
        ensure!(recovered.status.success(), "{recovered:?}");
    }
    let listed: Vec<Status> = ctl.json("list").await?;
    let [web] = &listed[..] else { anyhow::bail!("the sandbox is lost or doubled: {listed:#?}") };
    ensure!(web.ready && (web.id == before.id || matches!(call, RUN | "rm web")), "{web:#?}");
    ensure!(
        ctl.text("exec web -- ls /work; cat /work/mark").await? == "mark\nkept\n",
        "the volume changed"
    );

    // A create that the dead driver had sent may land at any time, even between gc and the count.
    let began = Instant::now();
    while testbed.containers().await?.len() > 1 {
        ensure!(began.elapsed() < DEADLINE, "gc does not clear {:#?}", testbed.containers().await?);
        ctl.json::<Vec<Leftover>>("gc").await?;
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(web.clone())
}
