//! Copies of many small files, beside `docker cp`.

use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use sandbox_driver::{DeleteOptions, Mode, SandboxDriverExt};
use sandbox_driver_testbed::Runtime;
use tokio::process::Command;

use crate::figures::{self, Samples, Target};
use crate::fixture::{Fixture, spec};

const COUNTS: [usize; 2] = [10_000, 100_000];
const FILES_IN_A_FOLDER: usize = 100;
const ROUNDS: usize = 3;

fn make_tree(top: &Path, count: usize) -> Result<()> {
    for number in 0..count {
        let folder = top.join((number / FILES_IN_A_FOLDER).to_string());
        std::fs::create_dir_all(&folder)?;
        std::fs::write(folder.join(number.to_string()), [b'x'; 1024])?;
    }
    Ok(())
}

/// The seconds that a program takes, and its peak memory in MiB.
async fn measured(fixture: &Fixture, program: &[&str], from: &str, to: &str) -> Result<[f64; 2]> {
    // Each copy starts with nothing of the last one left to write.
    rustix::fs::sync();
    let (peak, began) = (fixture.testbed.scratch("peak"), Instant::now());
    let mut command = Command::new("/usr/bin/time");
    command.args(["-f", "%M", "-o"]).arg(&peak).args(program).args(["cp", from, to]);
    let output = command.stdout(Stdio::null()).output().await?;
    ensure!(output.status.success(), "{program:?}: {}", String::from_utf8_lossy(&output.stderr));
    let seconds = began.elapsed().as_secs_f64();
    Ok([seconds, std::fs::read_to_string(peak)?.trim().parse::<f64>()? / 1024.0])
}

/// The samples of a copy in and of a copy out.
async fn both_ways(
    fixture: &Fixture,
    program: &[&str],
    by_id: bool,
    count: usize,
) -> Result<[Vec<[f64; 2]>; 2]> {
    let (driver, mut samples) = (fixture.driver(Mode::OnDemand).await?, [Vec::new(), Vec::new()]);
    let [tree, back] = [&count.to_string(), "back"]
        .map(|name| fixture.testbed.scratch(name).display().to_string());
    for _ in 0..ROUNDS {
        let status = driver.run(spec("web")).await?;
        let id = status.containers[0].id.as_ref().context("no container")?;
        let inside = format!("{}:/tmp/tree", if by_id { id.as_str() } else { "web" });
        samples[0].push(measured(fixture, program, &tree, &inside).await?);
        samples[1].push(measured(fixture, program, &inside, &back).await?);
        std::fs::remove_dir_all(&back)?;
        driver.delete("web", DeleteOptions::default()).await?;
    }
    Ok(samples)
}

pub(crate) async fn measure(fixture: &Fixture) -> Result<()> {
    let sandboxctl = std::env::current_exe()?.with_file_name("sandboxctl").display().to_string();
    let (url, state) =
        (fixture.testbed.url(), fixture.testbed.scratch("state").display().to_string());
    let own = [&sandboxctl, "--runtime", &url, "--state", &state];
    for count in COUNTS {
        make_tree(&fixture.testbed.scratch(&count.to_string()), count)?;
    }
    let (few, many) = (
        both_ways(fixture, &own, false, COUNTS[0]).await?,
        both_ways(fixture, &own, false, COUNTS[1]).await?,
    );
    let host = format!("--host=unix://{}", fixture.testbed.socket().display());
    let dockers = match fixture.testbed.runtime() {
        Runtime::Docker => Some(both_ways(fixture, &["docker", &host], true, COUNTS[1]).await?),
        _ => None,
    };
    let seconds =
        |samples: &[[f64; 2]]| Samples::of("s", samples.iter().map(|[seconds, _]| *seconds));
    for (way, name) in ["in", "out"].into_iter().enumerate() {
        let (figure, times) = (format!("100,000 files {name}"), seconds(&many[way]));
        figures::row(
            fixture.name,
            &format!("{figure}, beside 10,000"),
            &times,
            &seconds(&few[way]),
            Target::AtMostTimes(12.0),
        );
        if let Some(dockers) = &dockers {
            figures::row(
                fixture.name,
                &format!("{figure}, beside `docker cp`"),
                &times,
                &seconds(&dockers[way]),
                Target::AtMostTimes(1.2),
            );
        }
        let peaks = Samples::of("MiB", many[way].iter().map(|[_, peak]| *peak));
        figures::row(
            fixture.name,
            &format!("{figure}, peak memory"),
            &peaks,
            &Samples::of("MiB", [50.0]),
            Target::AtMostTimes(1.0),
        );
    }
    Ok(())
}
