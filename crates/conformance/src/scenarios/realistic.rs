//! What an image brings besides its files: a user, groups, a volume and a stop signal.

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    Capability, ContainerSpec, CopyOptions, DeleteOptions, ErrorKind, File, Mount, Phase,
    ReplaceOptions, SandboxSpec, StopOptions, Tmpfs,
};

use super::copy::{entries, holds, put, text};
use crate::fixture::{Fixture, refused};
use crate::{Fault, RealisticImage};

const VOLUME: &str = RealisticImage::VOLUME;

/// A container of the realistic image, as the image's own user.
async fn container(fixture: &mut Fixture) -> Result<ContainerSpec> {
    fixture.host().await?;
    fixture.require(Capability::Volumes).await?;
    let mut main = fixture.idle();
    main.image = fixture.harness.realistic_image().await?.name;
    Ok(main)
}

pub(super) async fn config(fixture: &mut Fixture) -> Result<()> {
    let main = container(fixture).await?;
    let trap = "trap 'exit 42' USR1; touch /tmp/up; while :; do sleep 0.1; done";
    let mut main = main.command(["sh", "-c", trap]);
    main.stop_grace = None;
    fixture.launch(SandboxSpec::new("web", main)).await?;
    let sorted = "id -G | xargs -n1 | sort -n | xargs";
    let checks = [
        ("until [ -e /tmp/up ]; do usleep 9999; done; id -u", "1000"),
        (sorted, "29 100"),
        ("grep -c 'Groups:.*\\b29\\b' /proc/1/status", "1"),
        ("ls /opt /var/cache | xargs", "/opt: /var/cache: fresh"),
        ("stat -c %i /bin/sh /usr/bin/busybox | uniq | wc -l", "1"),
    ];
    fixture.check_inside("web", &checks).await?;
    fixture.check_inside_with("web", |request| request.user("root"), &[(sorted, "0 10")]).await?;
    let stopped = fixture.driver().await?.stop("web", StopOptions::default()).await?;
    ensure!(stopped.exit.as_ref().and_then(|exit| exit.code) == Some(42), "{:#?}", stopped.exit);
    Ok(())
}

pub(super) async fn filled(fixture: &mut Fixture) -> Result<()> {
    let (main, driver) = (container(fixture).await?, fixture.driver().await?);
    let absent =
        Mount::volume(format!("{}-new", String::from(fixture.volume("").source)), "/opt/new");
    let named = main.clone().volume(fixture.volume(VOLUME).read_only(true)).volume(absent);
    let listing = |top: &str| {
        format!(
            "cd {top}; find . | sort | while read -r f; do stat -c '%N %A %u:%g %h %Y' \"$f\"; [ ! -f \"$f\" ] || md5sum \"$f\"; done"
        )
    };
    let compare = format!(
        "cd /dev/shm; ({}) >twin; ({}) >own; diff twin own; wc -l <twin",
        listing(RealisticImage::VOLUME_TWIN),
        listing(VOLUME)
    );
    let capabilities = format!("{VOLUME}/busybox grep CapEff /proc/self/status");
    for (name, main) in [("web", main.read_only(true)), ("named", named)] {
        driver.create(SandboxSpec::new(name, main)).await?;
        if fixture.has(Capability::PersistentRoot) {
            // A volume has its files before the first start.
            driver
                .copy_out(name, &format!("{VOLUME}/table"), CopyOptions::default())
                .await
                .map(drop)?;
        }
        fixture.start(name).await?;
        fixture
            .check_inside_with(name, |request| request.user("root"), &[(&compare, "16")])
            .await?;
        fixture.check_inside(name, &[(&capabilities, "CapEff:\t0000000000000400")]).await?;
    }
    put(&*driver, VOLUME, &entries([("copied", text("in"))])).await?;
    fixture
        .check_inside(
            "web",
            &[(&format!("cd {VOLUME}; echo made >made; cat copied made"), "inmade")],
        )
        .await?;
    fixture
        .check_inside("named", &[("stat -c '%a %u:%g' /opt/new; ls /opt/new", "755 1000:100")])
        .await
}

pub(super) async fn kept(fixture: &mut Fixture) -> Result<()> {
    let (main, driver) = (container(fixture).await?, fixture.driver().await?);
    fixture.assume(Capability::Replace).await?;
    fixture.unless_on_cluster("the volume that an image declares goes with its Pod")?;
    let secret = format!("{VOLUME}/secret");
    let spec = SandboxSpec::new("web", main.clone().file(File::new(&secret, "hunter2")));
    fixture.launch(spec.clone()).await?;
    fixture.sh("web", &format!("cd {VOLUME}; echo kept >mine; rm -f table")).await?;
    let is_kept = [(&*format!("cd {VOLUME}; cat mine secret; ls table 2>&-"), "kept\nhunter2")];

    let restarted = fixture.restart("web", StopOptions::default()).await?;
    fixture.check_inside("web", &is_kept).await.context("after restart")?;
    fixture
        .inject(Fault::Remove(restarted.containers[0].id.clone().context("no container")?))
        .await?;
    fixture.wait_any_exit("web", restarted.run).await?;
    fixture.wait_phase("web", Phase::Gone).await?;
    fixture.recover("web").await?;
    fixture.check_inside("web", &is_kept).await.context("after recover")?;
    driver.replace(spec.clone(), ReplaceOptions::default()).await?;
    fixture.check_inside("web", &is_kept).await.context("after replace")?;
    let broken = SandboxSpec::new("web", main.clone().command(["no-such-program"]));
    refused(driver.replace(broken, ReplaceOptions::default()).await, ErrorKind::StartFailed, "")?;
    fixture.check_inside("web", &is_kept).await.context("after a rollback")?;

    // Without `volumes` the data stays, under a name that no later sandbox gets by itself.
    let deleted = driver.delete("web", DeleteOptions::default()).await?.context("it was absent")?;
    let [volume] = &deleted.kept_volumes[..] else { anyhow::bail!("it kept {deleted:?}") };
    fixture.launch(SandboxSpec::new("web", main.volume(Mount::volume(volume, "/old")))).await?;
    let checks = [
        ("cat /old/mine; find /old/secret -size +0", "kept"),
        (&format!("ls {VOLUME}/mine 2>&-"), ""),
    ];
    fixture.check_inside("web", &checks).await?;
    holds(&*driver, "/old/mine", &entries([("mine", text("kept\n"))])).await
}

pub(super) async fn files(fixture: &mut Fixture) -> Result<()> {
    let (main, driver) = (container(fixture).await?, fixture.driver().await?);
    fixture.assume(Capability::Replace).await?;
    fixture.assume(Capability::PersistentRoot).await?;
    let spec = |main: &ContainerSpec, files: &[(&str, &str)]| {
        let file =
            |(name, text): &(&str, &str)| File::new(format!("{VOLUME}/{name}"), text.to_string());
        SandboxSpec::new("web", files.iter().map(file).fold(main.clone(), ContainerSpec::file))
    };
    let show = format!("cd {VOLUME}; grep -s . app key mine | xargs");
    let has = async |fixture: &mut Fixture, files: &str| {
        fixture.check_inside("web", &[(&show, files)]).await
    };
    fixture.launch(spec(&main, &[("app", "one"), ("key", "old")])).await?;
    has(fixture, "app:one key:old").await?;

    // A database's entrypoint gives all that is in its volume to its user.
    let edit = format!("cd {VOLUME}; echo data >mine; echo edit >app && chown -R app .");
    fixture.check_inside_with("web", |request| request.user("root"), &[(&edit, "")]).await?;
    fixture.check_inside("web", &[(&format!("echo again >>{VOLUME}/app"), "")]).await?;
    let copied = put(&*driver, VOLUME, &entries([("app", text("copied"))])).await;
    refused(copied, ErrorKind::InvalidInput, "through exec")?;
    let edited = "app:edit app:again key:old mine:data";
    fixture.restart("web", StopOptions::default()).await?;
    has(fixture, edited).await.context("after restart")?;

    let broken = spec(&main.clone().command(["false"]), &[("app", "bad"), ("mine", "bad")]);
    refused(driver.replace(broken, ReplaceOptions::default()).await, ErrorKind::StartFailed, "")?;
    fixture.wait_exit("web", 3, &["exited"]).await?;
    has(fixture, edited).await.context("after a rollback")?;

    driver
        .replace(spec(&main.read_only(true), &[("app", "two")]), ReplaceOptions::default())
        .await?;
    has(fixture, "app:two mine:data").await.context("after replace")?;
    let write = format!("(echo x >{VOLUME}/app) 2>&- || echo refused");
    fixture.check_inside_with("web", |request| request.user("root"), &[(&write, "refused")]).await
}

pub(super) async fn defaults(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    fixture.launch(fixture.pod("pod", fixture.idle(), fixture.idle().user("app"))).await?;
    fixture.launch(SandboxSpec::new("alone", fixture.idle().user("app"))).await?;
    let checks = [
        (
            "dd if=/dev/zero of=/dev/shm/big bs=1M count=200 2>&-; echo $(($(wc -c </dev/shm/big) / 60000000))",
            "1",
        ),
        ("httpd -p 80 -h /www; wget -qO- http://127.0.0.1/", "hello"),
        ("echo $(($(ulimit -Hn) <= 1048576)) $(($(cat /proc/1/oom_score_adj) >= 0))", "1 1"),
        ("linux32 true && ! linux64 -R true 2>&- && echo randomized", "randomized"),
    ];
    fixture.check_inside_side("pod", &checks).await?;
    fixture.check_inside("pod", &[("ls /dev/shm", "big")]).await?;
    fixture.check_inside("alone", &checks).await
}

pub(super) async fn tmpfs(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    for (name, read_only) in [("writable", false), ("read-only", true)] {
        let main = (fixture.idle().read_only(read_only).tmpfs(Tmpfs::new("/www")))
            .tmpfs(Tmpfs::new("/tmp").mode(0o750).uid(1000).gid(100))
            .tmpfs(Tmpfs::new("/new/deep").mode(0o1770));
        fixture.launch(SandboxSpec::new(name, main)).await?;
        let checks = [(
            "stat -c '%a %u:%g' /www /tmp /new/deep | xargs; ls /www; touch /www/x",
            "1777 0:0 750 1000:100 1770 0:0",
        )];
        fixture.check_inside(name, &checks).await?;
        fixture.restart(name, StopOptions::default()).await?;
        fixture.check_inside(name, &checks).await.context("after a restart")?;
    }
    Ok(())
}
