//! Images of a sandbox's root file system, and listing and removing images.

use anyhow::{Result, ensure};
use sandbox_driver_api::{
    Capability, ContainerOptions, ContainerSpec, DeleteOptions, ErrorKind, File, Phase,
    SandboxSpec, Tmpfs,
};

use super::common::grace;
use crate::fixture::{Fixture, refused};
use crate::puppet;

const SECRET: &str = "hunter2-of-the-spec";
const CHANGES: &str = "echo kept >/made; chown 7:8 /made; ln /made /twin; rm /bin/wc; rm -r /var/cache; mkdir /var/cache
    echo no >/volume/file; echo no >/memory/file";

pub(super) async fn round_trip(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    fixture.assume(Capability::Snapshots).await?;
    // In this image `/var/run` is a link, so the secret is not where its spec says.
    let (base, driver) = (fixture.harness.realistic_image().await?.name, fixture.driver().await?);
    let main = ContainerSpec::new(&base)
        .user("root")
        .command([puppet::PATH, "graceful", SECRET])
        .env("TOKEN", SECRET);
    let main =
        main.file(File::new("/var/run/secrets/token", SECRET)).volume(fixture.volume("/volume"));
    let spec = SandboxSpec::new("web", main.tmpfs(Tmpfs::new("/memory"))).label("tenant", SECRET);
    let web = fixture.run(spec).await?;
    fixture.sh("web", CHANGES).await?;

    let (name, options) = (format!("localhost/snapshot-{}:1", web.id), ContainerOptions::default);
    let image = driver.snapshot("web", &name, options()).await?;
    let now = fixture.wait_phase("web", Phase::Running).await?;
    ensure!((now.run, &now.containers) == (1, &web.containers), "it left {now:#?}");
    let mut expected = driver.inspect_image(&base).await?;
    expected.id.clone_from(&image.id);
    ensure!(image == expected, "its image is {image:#?}, and not {expected:#?}");

    fixture
        .launch(SandboxSpec::new(
            "copy",
            ContainerSpec::new(&name)
                .user("root")
                .command([puppet::PATH, "hang"])
                .stop_grace(Default::default()),
        ))
        .await?;
    let search =
        format!("cat /run/secrets/* /proc/1/environ /proc/1/cmdline 2>&- | grep -c {SECRET}");
    let checks = [
        ("cat /made; stat -c '%u:%g %h' /twin", "kept\n7:8 2"),
        ("ls /bin/wc /volume/file /memory/file 2>&-; ls /var/cache", ""),
        (&*search, "0"),
        ("find / -xdev -name '*sandbox*'", ""),
    ];
    fixture.check_inside("copy", &checks).await?;
    fixture.check_inside("web", &[("cat /var/run/secrets/token", SECRET)]).await?;

    // A sandbox that has ended, and that is itself made from a snapshot.
    fixture.sh("copy", "rm /made").await?;
    driver.stop("copy", grace(0)).await?;
    let second = format!("{name}-again");
    driver.snapshot("copy", &second, options()).await?;
    fixture
        .launch(SandboxSpec::new(
            "last",
            ContainerSpec::new(&second).command([puppet::PATH, "hang"]),
        ))
        .await?;
    fixture.check_inside("last", &[("ls /made /twin 2>&-", "/twin")]).await?;
    refused(driver.snapshot("web", "Upper", options()).await, ErrorKind::InvalidInput, "Upper")?;

    let listed = driver.list_images().await?;
    let own: Vec<_> = listed
        .iter()
        .filter(|found| found.names.iter().any(|own| own.contains(web.id.as_str())))
        .collect();
    ensure!(own.len() == 2 && own[0].id == image.id && own[0].size > 0, "it lists {listed:#?}");
    refused(driver.remove_image(&name).await, ErrorKind::Conflict, "copy")?;
    for sandbox in ["last", "copy"] {
        driver.delete(sandbox, DeleteOptions::default().volumes(true)).await?;
    }
    driver.remove_image(&second).await?;
    driver.remove_image(&image.id).await?;
    refused(driver.remove_image(&name).await, ErrorKind::ImageNotFound, &name)?;
    let left = driver.list_images().await?;
    ensure!(left.len() + 2 == listed.len(), "of {listed:#?} there is left {left:#?}");
    Ok(())
}
