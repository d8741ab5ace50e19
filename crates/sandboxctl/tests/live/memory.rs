//! Streams take constant memory. GNU time gives the peak of each `sandboxctl`.

use anyhow::{Result, ensure};
use sandbox_driver_testbed::Testbed;

use crate::ctl::Ctl;

const GROWTH_LIMIT_KIB: u64 = 32 << 10;
const SMALL: u64 = 1 << 10;
const GIB: u64 = 1 << 30;
/// A daemon takes far longer over a log than over a plain stream.
const LOG: u64 = 256 << 20;

/// In each script, `measured` is sandboxctl, and what is printed is the number of bytes that came
/// through. The readers start late, so a sandboxctl that did not wait for them would swell.
const CASES: [(&str, u64, &str); 7] = [
    (
        "exec in",
        GIB,
        "head -c $SIZE /dev/zero | measured exec -i web sh -c 'sleep 1; cat >/tmp/big; stat -c %s /tmp/big'",
    ),
    ("exec out", GIB, "measured exec web dd if=/tmp/big bs=64k status=none | late wc -c"),
    ("cp to a pipe", GIB, "measured cp web:/tmp/big - | late tar -xO | wc -c"),
    ("cp to a file", GIB, "measured cp web:/tmp/big big; stat -c %s big"),
    ("cp from a file", GIB, "measured cp big web:/tmp; sandboxctl exec web stat -c %s /tmp/big"),
    (
        "cp from a pipe",
        GIB,
        "sandboxctl exec web rm /tmp/big; tar -c big | measured cp - web:/tmp; rm big
         sandboxctl exec web sh -c 'stat -c %s /tmp/big; rm /tmp/big'",
    ),
    (
        "logs",
        LOG,
        "sandboxctl run --name log$SIZE --log-size 2g $IMAGE \
             sh -c \"yes $(printf %01023d 0) | dd bs=1k count=$((SIZE / 1024)) iflag=fullblock status=none\" >/dev/null
         sandboxctl logs -f --tail 0 log$SIZE >/dev/null; measured logs log$SIZE | late wc -c",
    ),
];

pub(crate) async fn streaming(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    ctl.status("run --name web IMAGE").await?;
    let mut baselines = Vec::new();
    for (_, _, script) in CASES {
        baselines.push(peak_kib(&ctl, script, SMALL).await?);
    }
    for ((name, size, script), baseline) in CASES.into_iter().zip(baselines) {
        let began = std::time::Instant::now();
        let peak = peak_kib(&ctl, script, size).await?;
        let figures = format!(
            "{} {name}: a peak of {baseline} KiB for 1 KiB, and of {peak} KiB for {} MiB in {:.1?}",
            testbed.runtime(),
            size >> 20,
            began.elapsed()
        );
        println!("{figures}");
        ensure!(peak < baseline + GROWTH_LIMIT_KIB, "{figures}");
    }
    Ok(())
}

async fn peak_kib(ctl: &Ctl, script: &str, size: u64) -> Result<u64> {
    let whole = format!(
        r#"SIZE={size}
        measured() {{ command time -f %M -o peak sandboxctl "$@"; }}
        late() {{ [ $SIZE = {SMALL} ] || sleep 1; "$@"; }}
        {script}"#
    );
    ctl.expect(&[(&whole, &size.to_string())]).await?;
    Ok(ctl.shell("cat peak").await?.parse()?)
}
