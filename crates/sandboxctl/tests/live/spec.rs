//! Each field's effect, seen from inside the container: clients and runtimes drop fields silently.

use anyhow::{Context, Result, ensure};
use sandbox_driver::{ImageInfo, Status};
use sandbox_driver_testbed::{CONFIGURED_IMAGE, IMAGE, Testbed};

use crate::ctl::Ctl;

async fn shows(ctl: &Ctl, exec: &str, expected: &str) -> Result<()> {
    let shown = ctl.text(&format!("exec {exec}")).await?;
    ensure!(shown.trim_end() == expected, "{exec} gave {shown:?}, and not {expected:?}");
    Ok(())
}

pub(crate) async fn fields(testbed: &Testbed) -> Result<()> {
    let (ctl, shared, file) =
        (Ctl::new(testbed), testbed.scratch("a folder"), testbed.scratch("spec.toml"));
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
    ctl.refused("exec --timeout 300ms -c side pod sleep 7777", 1, "did not end").await?;
    ctl.text("exec --timeout 30s -c side pod -- while pidof sleep; do :; done").await?;

    ctl.status("run --name open --network host IMAGE").await?;
    let host = std::fs::read_link(testbed.network_namespace())?;
    shows(&ctl, "open readlink /proc/self/ns/net", &host.to_string_lossy()).await?;
    ctl.text("rm --all").await?;
    ensure!(ctl.json::<Vec<Status>>("list").await?.is_empty());
    Ok(())
}

pub(crate) async fn image_config(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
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

/// The unit tests show that each flag sets its field. These also need the caller's surroundings.
pub(crate) async fn flags(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    let run = r#"
        printf '\xef\xbb\xbfFILED=a b\r\nGIVEN=loses\r\n' >vars; echo hunter2 >token; mkdir data
        PASSED=on sandboxctl run -d --name web -h box -u app -w /tmp --env-file vars -e GIVEN=wins \
            -e PASSED -e UNSET --secret token:uid=1000 -v ./data:/data --read-only --tmpfs /tmp \
            --add-host db:10.0.0.2 --pids-limit 50 "$IMAGE" sleep 9999 >/dev/null
        mkdir elsewhere; echo NEAR=by >elsewhere/vars
        printf 'name = "filed"\nimage = "%s"\nenv_files = ["vars"]\n' "$IMAGE" >elsewhere/spec.toml
        sandboxctl run -f elsewhere/spec.toml >/dev/null
    "#;
    ctl.shell(run).await?;
    for (script, expected) in [
        ("echo $(hostname) $(id -un) $PWD", "box app /tmp"),
        ("echo $FILED, $GIVEN, $PASSED, ${UNSET-unset}", "a b, wins, on, unset"),
        ("cat /run/secrets/token; stat -c %a /run/secrets/token", "hunter2\n400"),
        ("grep -c '10.0.0.2.*db' /etc/hosts; ls -d /data", "1\n/data"),
    ] {
        shows(&ctl, &format!("web -- {script}"), expected).await?;
    }
    shows(&ctl, "-u 0 web -- touch /new 2>/dev/null || echo read-only", "read-only").await?;
    shows(&ctl, "filed -- echo $NEAR", "by").await?;

    let image: ImageInfo = ctl.json(&format!("image inspect {CONFIGURED_IMAGE}")).await?;
    ensure!(image.user.as_deref() == Some("app") && image.entrypoint == ["sh", "-c"], "{image:?}");
    let table = ctl.shell(&format!("sandboxctl image inspect {CONFIGURED_IMAGE}")).await?;
    ensure!(table.contains(&image.id) && table.contains("FROM_IMAGE=yes"), "{table}");
    ctl.refused("image inspect localhost/absent:1", 1, "localhost/absent:1").await
}

pub(crate) async fn ports(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    let web = ctl.status("run --name web --network bridge -p 80 -p 20053:53/udp IMAGE").await?;
    let (address, published) =
        web.addresses.first().zip(web.published(80)).context("no address")?;
    for table in [ctl.shell("sandboxctl list").await?, ctl.shell("sandboxctl status web").await?] {
        let cells =
            [&address.to_string(), &format!("{published}->80/tcp"), "127.0.0.1:20053->53/udp"];
        ensure!(cells.iter().all(|cell| table.contains(cell)), "{table}");
    }
    Ok(())
}

/// A runtime that cleans up later could take the rules of the next container on that port.
pub(crate) async fn ports_after_stop(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    ctl.status("run --name web --network bridge -p 20080:80 IMAGE").await?;
    let forwarding = async || -> Result<Vec<String>> {
        let rules = testbed.on_its_network("iptables-save -t nat").await?;
        Ok(rules.lines().filter(|rule| rule.contains("20080")).map(String::from).collect())
    };
    ensure!(!forwarding().await?.is_empty(), "no rule forwards the port");
    ctl.status("stop -t 0 web").await?;
    let left = forwarding().await?;
    ensure!(left.is_empty(), "{left:#?}");
    Ok(())
}
