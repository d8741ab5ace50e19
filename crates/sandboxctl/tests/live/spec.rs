//! Each field's effect, seen from inside the container: clients and runtimes drop fields silently.

use anyhow::{Result, ensure};
use sandbox_driver::Status;
use sandbox_driver_testbed::{CONFIGURED_IMAGE, IMAGE, Testbed};

use crate::ctl::Ctl;

async fn shows(ctl: &Ctl, exec: &str, expected: &str) -> Result<()> {
    let shown = ctl.text(&format!("exec {exec}")).await?;
    ensure!(shown.trim_end() == expected, "{exec} gave {shown:?}, and not {expected:?}");
    Ok(())
}

pub(crate) async fn fields(bed: &Testbed) -> Result<()> {
    let (ctl, shared, file) = (Ctl::new(bed), bed.scratch("a folder"), bed.scratch("spec.toml"));
    std::fs::create_dir(&shared)?;
    std::fs::write(shared.join("given"), "from the host")?;
    let spec = format!(
        r#"
        name = "pod"
        labels = {{ "a key" = "a \"value\"" }}
        anchor = {{ image = "{IMAGE}" }}
        [[containers]]
        image = "{IMAGE}"
        entrypoint = ["sh", "-c"]
        command = ["seq 300000; touch /dev/shm/done; exec sleep 9999"]
        env = {{ TEXT = "a b=$c'\"é" }}
        memory = "32Mi"
        init = true
        volumes = ["{}:/shared:ro", "work:/work"]
        readiness = {{ exec = ["test", "-e", "/dev/shm/done"], timeout = "30s" }}
        [[containers]]
        name = "side"
        image = "{IMAGE}"
        "#,
        shared.display()
    );
    std::fs::write(&file, spec)?;
    let mut watch = ctl.follow("watch").await?;
    ctl.status(&format!("run -f {}", file.display())).await?;
    // It gets ready only if writing its output never blocks.
    let status = watch.until(|status| status.ready).await?;
    drop(watch);
    ensure!(status.labels["a key"] == "a \"value\"");

    let limit = "cat /sys/fs/cgroup/memory.max 2>/dev/null || cat /sys/fs/cgroup/memory/memory.limit_in_bytes";
    for (script, expected) in [
        ("echo \"$TEXT\"", "a b=$c'\"é"),
        (limit, "33554432"),
        ("grep -c init /proc/1/cmdline", "1"),
        (
            "cat /shared/given; touch /shared/new 2>/dev/null || echo , read-only",
            "from the host, read-only",
        ),
        ("touch /work/new && ls /work", "new"),
        ("ip -o link show up | cut -d: -f2", " lo"),
        ("cat /www/index.html", "hello"),
        ("wc -c </proc/timer_list", "0"),
        ("mount -t tmpfs none /tmp 2>/dev/null || echo confined", "confined"),
        (
            "mknod /tmp/disk b 7 0 2>/dev/null && cat /tmp/disk 2>/dev/null || echo confined",
            "confined",
        ),
    ] {
        shows(&ctl, &format!("pod -- {script}"), expected).await?;
    }
    shows(&ctl, "-c side pod -- ls /dev/shm", "done").await?;

    let output =
        ctl.command("exec pod -- printf '\\377\\0'; echo oops >&2; exit 255").output().await?;
    ensure!(
        (output.status.code(), &*output.stdout, &*output.stderr)
            == (Some(255), b"\xff\0", b"oops\n"),
        "{output:?}"
    );
    ensure!(!ctl.command("exec pod /no/such/program").output().await?.status.success());
    ctl.refused("exec --timeout 300ms -c side pod sleep 7777", 1, "did not end").await?;
    ctl.text("exec --timeout 30s -c side pod -- while pidof sleep; do :; done").await?;

    ctl.status("run --name open --network host IMAGE").await?;
    let host = std::fs::read_link(bed.network_namespace())?;
    shows(&ctl, "open readlink /proc/self/ns/net", &host.to_string_lossy()).await?;
    ctl.text("rm --all").await?;
    ensure!(ctl.json::<Vec<Status>>("list").await?.is_empty());
    Ok(())
}

pub(crate) async fn image_config(bed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(bed);
    ctl.status(&format!("run --name web {CONFIGURED_IMAGE}")).await?;
    let script = "until [ -e up ]; do sleep 0.01; done; echo $(id -u) $(id -g) $PWD $FROM_IMAGE $(hostname) $(ls -d /www 2>/dev/null)";
    shows(&ctl, &format!("--timeout 30s web -- {script}"), "1000 100 /tmp yes web").await?;
    let exit = ctl.status("stop --grace 30s web").await?.exit;
    ensure!(
        exit.as_ref().is_some_and(|exit| exit.code == Some(42)),
        "the image's stop signal was not used: {exit:#?}"
    );

    // An entrypoint of the spec's own drops the image's command.
    ctl.status(&format!("run --name bare --entrypoint false {CONFIGURED_IMAGE}")).await?;
    let mut watch = ctl.follow("watch").await?;
    let driver_says = ctl.status("status bare").await?;
    let status = if driver_says.exit.is_some() {
        driver_says
    } else {
        watch.until(|status| status.exit.is_some()).await?
    };
    ensure!(status.exit.is_some_and(|exit| exit.code == Some(1)));
    Ok(())
}
