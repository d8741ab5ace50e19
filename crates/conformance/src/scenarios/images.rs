//! Pulling images from the harness's own registries.

use std::collections::HashMap;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use sandbox_driver_api::{
    Capability, Credentials, DeleteOptions, ErrorKind, ImageInfo, PullOptions, PullPolicy,
    ReplaceOptions, SandboxSpec, Status, StopOptions,
};

use crate::inside::refused;
use crate::stage::Stage;
use crate::{Access, PushedImage, puppet};

/// Pushes an image whose own command waits for ever.
async fn push(stage: &mut Stage, repository: &str, access: Access) -> Result<PushedImage> {
    stage.host().await?;
    stage.require(Capability::Images).await?;
    stage.harness.push_image(repository, &config(), access).await
}

fn config() -> ImageInfo {
    let mut config = ImageInfo::default();
    (config.user, config.workdir) = (Some("app".to_owned()), Some("/www".to_owned()));
    (config.entrypoint, config.command) = (vec![puppet::PATH.to_owned()], vec!["hang".to_owned()]);
    config.env.extend([("PATH".into(), "/bin".into()), ("FROM_IMAGE".into(), "yes".into())]);
    config.labels.insert("maker".to_owned(), "the suite".to_owned());
    config
}

fn spec(stage: &Stage, name: &str, image: &str) -> SandboxSpec {
    let mut main = stage.idle();
    (main.image, main.command) = (image.to_owned(), None);
    SandboxSpec::new(name, main)
}

/// Checks that a live sandbox has this image's files, and that its status says so.
async fn runs(stage: &mut Stage, status: &Status, image: &PushedImage) -> Result<()> {
    let id = &status.containers[0].image_id;
    ensure!(id.as_ref() == Some(&image.id), "{} shows {id:?}, and not {}", status.name, image.id);
    stage.sees(&status.name, &[(&format!("cat {}", PushedImage::STAMP), &image.stamp)]).await
}

pub(super) async fn pull(stage: &mut Stage) -> Result<()> {
    let image = push(stage, "web", Access::Open).await?;
    let driver = stage.driver().await?;
    refused(driver.inspect_image(&image.name).await, ErrorKind::ImageNotFound, &image.name)?;
    let (reports, reported) = mpsc::channel();
    let options = PullOptions::default().on_progress(move |step| drop(reports.send(step)));
    let (pulled, mut expected) = (driver.pull_image(&image.name, options).await?, config());
    expected.id.clone_from(&image.id);
    for info in [pulled, driver.inspect_image(&image.name).await?] {
        ensure!(info == expected, "expected {expected:#?}, and got {info:#?}");
    }

    let (steps, mut layers) = (Vec::from_iter(reported.try_iter()), HashMap::new());
    for step in &steps {
        let before = layers.insert(&step.layer, step).map_or(0, |before| before.done);
        let sane = before <= step.done && step.total.is_none_or(|total| step.done <= total);
        ensure!(sane, "the progress makes no sense: {steps:?}");
    }
    let whole = layers.values().all(|last| last.total.is_none_or(|total| last.done == total));
    ensure!(whole && !layers.is_empty(), "the progress ends early: {steps:?}");

    let web = stage.launch(spec(stage, "web", &image.name).pull(PullPolicy::Never)).await?;
    runs(stage, &web, &image).await?;
    stage.sees("web", &[("echo $(id -u) $(pwd) $FROM_IMAGE", "1000 /www yes")]).await?;

    let other = push(stage, "other", Access::Open).await?;
    let exact = stage.launch(spec(stage, "exact", &other.by_digest)).await?;
    runs(stage, &exact, &other).await?;
    let absent = format!("{}-absent", image.name);
    refused(
        driver.pull_image(&absent, PullOptions::default()).await,
        ErrorKind::Registry,
        &absent,
    )?;
    refused(driver.create(spec(stage, "absent", &absent)).await, ErrorKind::ImageNotFound, &absent)
}

pub(super) async fn policies(stage: &mut Stage) -> Result<()> {
    let old = push(stage, "web", Access::Open).await?;
    let driver = stage.driver().await?;
    let never = spec(stage, "never", &old.name).pull(PullPolicy::Never);
    refused(driver.create(never).await, ErrorKind::ImageNotFound, &old.name)?;
    let first = stage.launch(spec(stage, "first", &old.name)).await?;
    runs(stage, &first, &old).await?;

    let new = push(stage, "web", Access::Open).await?;
    let missing = stage.launch(spec(stage, "missing", &old.name)).await?;
    runs(stage, &missing, &old).await?;
    driver.delete("missing", DeleteOptions::default()).await?;
    let always = stage.launch(spec(stage, "always", &old.name).pull(PullPolicy::Always)).await?;
    runs(stage, &always, &new).await?;

    let restarted = driver.restart("first", StopOptions::default()).await?;
    runs(stage, &restarted, &old).await.context("after its tag moved")?;
    let newest = push(stage, "web", Access::Open).await?;
    let next = spec(stage, "first", &old.name).pull(PullPolicy::Always);
    let replaced = driver.replace(next, ReplaceOptions::default()).await?;
    runs(stage, &replaced, &newest).await?;
    let restarted = driver.restart("always", StopOptions::default()).await?;
    runs(stage, &restarted, &new).await.context("a start must not pull")
}

pub(super) async fn credentials(stage: &mut Stage) -> Result<()> {
    let host = stage.host().await?;
    let image = push(stage, "given", Access::Password).await?;
    let login = image.credentials.clone().context("the registry asks for no login")?;
    let registry = image.name.split('/').next().unwrap_or_default().to_owned();
    let wrong = Credentials::new(&login.username, "wrong-password");
    let with = |login: &Credentials| PullOptions::default().credentials(login.clone());

    let driver = stage.driver().await?;
    for options in [PullOptions::default(), with(&wrong)] {
        let pulled = driver.pull_image(&image.name, options).await;
        ensure!(!format!("{pulled:?}").contains(&wrong.password), "the error has the password");
        refused(pulled, ErrorKind::Registry, &image.name)?;
    }
    ensure!(driver.pull_image(&image.name, with(&login)).await?.id == image.id, "it got another");
    let again = driver.pull_image(&image.name, PullOptions::default()).await;
    refused(again, ErrorKind::Registry, &image.name).context("a login must not be remembered")?;
    drop(driver);

    let docker_config = |login: &Credentials| {
        let auth = BASE64_STANDARD.encode(format!("{}:{}", login.username, login.password));
        host.write("config.json", format!(r#"{{"auths": {{"{registry}": {{"auth": "{auth}"}}}}}}"#))
    };
    // The driver's own login goes before the one in Docker's config.
    for (name, in_config, own) in [("config", &login, None), ("own", &wrong, Some(&login))] {
        stage.close().await?;
        stage.setup.docker_config = Some(docker_config(in_config)?);
        stage.setup.credentials.extend(own.map(|login| (registry.clone(), login.clone())));
        let image = push(stage, name, Access::Password).await?;
        let live = stage.launch(spec(stage, name, &image.name)).await?;
        runs(stage, &live, &image).await?;
    }
    Ok(())
}
