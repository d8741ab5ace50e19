//! The conformance suite on a daemon that has other work to do.

use anyhow::{Result, ensure};
use sandbox_driver_conformance::{Harness, Outcome, Report};
use sandbox_driver_testbed::Testbed;

use crate::ctl::Ctl;

pub(crate) async fn safe_mode(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    let before = ctl.status("run --name web -v work:/work IMAGE").await?;
    ctl.text("exec web -- echo mine >/work/mark").await?;
    let (daemons, containers) = (testbed.daemon_pids(), testbed.containers().await?);

    let filters = "impostor,recover-gone,pause-death-shared,events-cut,runtime-crash,ports-taken";
    let filters = filters.replace(',', " --filter ");
    let report: Report = ctl.json(&format!("conformance --filter {filters}")).await?;
    let named = |outcome| report.with(outcome).map(|r| &*r.scenario).collect::<Vec<_>>().join(" ");
    ensure!(named(Outcome::Pass) == "pause-death-shared-pid events-cut impostor recover-gone");
    ensure!(named(Outcome::NotApplicable) == "runtime-crash ports-taken");
    ensure!(
        report.with(Outcome::NotApplicable).all(|result| result.detail.starts_with("left out"))
    );
    ensure!(report.subjects.len() == 1 && report.subjects[0].kernel.is_some(), "{report:?}");

    ensure!((testbed.daemon_pids(), testbed.containers().await?) == (daemons, containers));
    ensure!(ctl.status("status web").await? == before, "the other sandbox was touched");
    ensure!(ctl.text("exec web -- cat /work/mark").await? == "mine\n");
    Ok(())
}
