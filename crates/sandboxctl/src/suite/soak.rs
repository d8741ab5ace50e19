//! Running a soak.

use std::process::ExitCode;

use sandbox_driver::Error;
use sandbox_driver_conformance::{Soak, SoakReport};

use super::args;
use crate::output::{Output, Result, note};
use crate::signals::{INTERRUPTED, interrupted};
use crate::target::Target;

/// How many faults lie between two lines of progress.
const PROGRESS_EVERY: u64 = 100;

pub(crate) async fn soak(target: &Target, given: args::Soak, output: Output) -> Result<ExitCode> {
    if target.runtime.is_some() && !target.inherited {
        return Err(Error::invalid("a soak runs on a private daemon: give --backend alone").into());
    }
    let mut soak = Soak::default();
    (soak.seed, soak.time, soak.sandboxes) = (given.seed, given.time, given.sandboxes.get());
    soak.faults = given.faults.map_or(given.time.map_or(soak.faults, |_| u64::MAX), Into::into);
    (soak.witness, soak.load) = (!target.no_witness, given.load);
    let mut shown = 0;
    let progress = |report: &SoakReport| {
        if !output.json && report.faults / PROGRESS_EVERY > shown {
            shown = report.faults / PROGRESS_EVERY;
            note(&format!(
                "{}: {} faults in {:.0}s",
                report.backend, report.faults, report.seconds
            ));
        }
    };
    let played = async {
        let harness = given.backend.start(&target.witness_without).await?;
        anyhow::Ok(soak.run(&harness, progress).await)
    };
    let report = tokio::select! {
        played = played => played.map_err(|error| Error::runtime(format!("{error:#}")))?,
        () = interrupted()? => return Ok(INTERRUPTED.into()),
    };
    output.print(&report, summary)?;
    Ok(if report.failure.is_none() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn summary(report: &SoakReport) -> String {
    let SoakReport { backend, seed, faults, operations, seconds, .. } = report;
    let causes: Vec<_> = report.causes.iter().map(|(cause, n)| format!("{n} {cause}")).collect();
    let growth = match report.early.zip(report.late) {
        Some((early, late)) => format!(
            "memory from {} to {} KiB, descriptors from {} to {}",
            early.memory_kib, late.memory_kib, early.descriptors, late.descriptors
        ),
        None => "growth was not measured".to_owned(),
    };
    let verdict = report.failure.as_ref().map_or("pass".to_owned(), |why| format!("fail: {why}"));
    format!(
        "{backend}, seed {seed}: {faults} faults and {operations} operations in {seconds:.0}s\n\
         ends: {}\n{growth}\n{verdict}",
        causes.join(", ")
    )
}
