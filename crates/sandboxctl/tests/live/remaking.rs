//! Containers that have to be made again.

use anyhow::{Context, Result, ensure};
use sandbox_driver::backend::{Backend, ContainerConfig};
use sandbox_driver::{
    ContainerSpec, ContainerdBackend, ContainerdOptions, DockerBackend, Endpoint, ErrorKind,
    PodmanBackend,
};
use sandbox_driver_conformance::{Access, Fault, Harness, PushedImage};
use sandbox_driver_testbed::{CustomImage, Runtime, Testbed};

use crate::ctl::{Ctl, id};
use crate::interruptions::clear;

const NAME: &str = "localhost/custom:1";

pub(crate) async fn load(testbed: &Testbed, ctl: &Ctl, image: &CustomImage) -> Result<()> {
    let archive = testbed.scratch("custom.tar");
    image.write(&archive)?;
    ctl.text(&format!("load {}", archive.display())).await.map(drop)
}

/// On Podman, each round saves the files in an image that is made from the last round's.
pub(crate) async fn lost_monitors(testbed: &Testbed) -> Result<()> {
    let (ctl, mut image) = (Ctl::new(testbed), CustomImage::new(NAME, "bare"));
    image.history = false;
    load(testbed, &ctl, &image).await?;
    let mut before = testbed.traces().await?;
    let (mut web, mut written) =
        (ctl.status(&format!("run --name web {NAME}")).await?, String::new());
    for call in ["recover web", "recover web", "stop web", "recover web"] {
        written += &ctl.text(&format!("exec web -- echo {call} | tee -a /kept")).await?;
        let container = id(&web, "main")?;
        testbed.inject(Fault::KillMonitor(container.clone())).await?;
        if call == "recover web" {
            testbed.inject(Fault::KillTask(container)).await?;
        }
        ctl.text(call).await?;
        web = ctl.status("start web").await?;
        let kept = ctl.text("exec web -- cat /kept").await?;
        ensure!(web.ready && kept == written, "after {written:?}, it has {kept:?}: {web:#?}");
    }
    // Podman's API has no call that makes runc forget a container whose conmon has died.
    let of_runc =
        |trace: &String| testbed.runtime() == Runtime::Podman && trace.contains("/run/runc/");
    ctl.text("rm web").await?;
    before.extend(testbed.traces().await?.into_iter().filter(of_runc));
    clear(testbed, &ctl, &before).await
}

fn backend(testbed: &Testbed) -> Result<Box<dyn Backend>> {
    Ok(match testbed.runtime() {
        Runtime::Podman => Box::new(PodmanBackend::new(testbed.socket())),
        Runtime::Containerd => {
            let (url, mut options) =
                (testbed.url().parse::<Endpoint>()?, ContainerdOptions::new(testbed.socket()));
            options.namespace = url.option("namespace").context("no namespace")?.to_owned();
            Box::new(ContainerdBackend::new(options)?)
        }
        _ => Box::new(DockerBackend::new(testbed.socket())),
    })
}

/// The tag moves by a load, and by a pull. Each takes another way through a daemon.
pub(crate) async fn moved_tag(testbed: &Testbed) -> Result<()> {
    let (ctl, backend) = (Ctl::new(testbed), backend(testbed)?);
    for pulls in [false, true] {
        let publish = async |stamp: &str| {
            if !pulls {
                load(testbed, &ctl, &CustomImage::new(NAME, stamp)).await?;
                return anyhow::Ok((NAME.to_owned(), stamp.to_owned()));
            }
            let pushed = testbed.push_image("moving", &Default::default(), Access::Open).await?;
            ctl.text(&format!("pull {}", pushed.name)).await?;
            Ok((pushed.name, pushed.stamp))
        };
        let (name, stamp) = publish("first").await?;
        let web = ctl.status(&format!("run --name web {name} -- sleep 1000")).await?;
        let first = web.containers[0].image_id.clone().context("it has no image id")?;
        publish("second").await?;
        testbed.inject(Fault::Remove(id(&web, "main")?)).await?;
        // Neither the driver's collector nor the runtime's may take the image.
        ctl.text("gc").await?;
        testbed.traces().await?;

        let mut config = ContainerConfig::new("again", ContainerSpec::new(&name));
        (config.spec.command, config.image_id) = (Some(vec!["true".into()]), Some(first.clone()));
        config.labels.insert("maker".to_owned(), "the test".to_owned());
        let again = backend.create(&config).await.with_context(|| format!("from {name}"))?;
        let made_from = backend.inspect(&again).await?.and_then(|found| found.image_id);
        let mut archive = Vec::new();
        tokio::io::copy(&mut backend.copy_out(&again, PushedImage::STAMP).await?, &mut archive)
            .await?;
        let is_first = String::from_utf8_lossy(&archive).contains(&stamp);
        ensure!(made_from == Some(first.clone()) && is_first, "it is made from {made_from:?}");
        backend.remove(&again).await?;

        ctl.text("rm web").await?;
        ctl.text("gc").await?;
        // containerd lets go of the image with the sandbox. The others keep it until it is pruned.
        let is_kept = testbed.traces().await?.iter().any(|trace| trace.contains(&first));
        ensure!(testbed.runtime() != Runtime::Containerd || !is_kept, "{first} is kept for ever");

        let unknown = format!("sha256:{}", "0123456789abcdef".repeat(4));
        config.image_id = Some(unknown.clone());
        let error = backend.create(&config).await.err().context("it took another image")?;
        ensure!(
            error.kind() == ErrorKind::ImageNotFound && error.message().contains(&unknown),
            "{error}"
        );
    }
    Ok(())
}
