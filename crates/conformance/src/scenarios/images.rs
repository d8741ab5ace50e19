//! Pulling images from the harness's own registries.

use std::collections::HashMap;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use sandbox_driver_api::{
    Capability, Credentials, DeleteOptions, ErrorKind, ImageInfo, PullOptions, PullPolicy,
    ReplaceOptions, SandboxSpec, Status, StopOptions,
};

use crate::fixture::{Fixture, refused};
use crate::{Access, PushedImage, puppet};

/// Pushes an image whose own command waits for ever.
async fn push(fixture: &mut Fixture, repository: &str, access: Access) -> Result<PushedImage> {
    fixture.host().await?;
    fixture.require(Capability::Images).await?;
    fixture.harness.push_image(repository, &config(), access).await
}

fn config() -> ImageInfo {
    let mut config = ImageInfo::default();
    (config.user, config.workdir) = (Some("app".to_owned()), Some("/www".to_owned()));
    (config.entrypoint, config.command) = (vec![puppet::PATH.to_owned()], vec!["hang".to_owned()]);
    config.env.extend([("PATH".into(), "/bin".into()), ("FROM_IMAGE".into(), "yes".into())]);
    config.labels.insert("maker".to_owned(), "the suite".to_owned());
    config
}

fn spec(fixture: &Fixture, name: &str, image: &str) -> SandboxSpec {
    let mut main = fixture.idle();
    (main.image, main.command) = (image.to_owned(), None);
    SandboxSpec::new(name, main)
}

/// Checks that a live sandbox has this image's files, and that its status says so.
async fn runs(fixture: &mut Fixture, status: &Status, image: &PushedImage) -> Result<()> {
    let id = &status.containers[0].image_id;
    ensure!(id.as_ref() == Some(&image.id), "{} shows {id:?}, and not {}", status.name, image.id);
    fixture
        .check_inside(&status.name, &[(&format!("cat {}", PushedImage::STAMP), &image.stamp)])
        .await
}

pub(super) async fn pull(fixture: &mut Fixture) -> Result<()> {
    let image = push(fixture, "web", Access::Open).await?;
    let driver = fixture.driver().await?;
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

    let web = fixture.launch(spec(fixture, "web", &image.name).pull(PullPolicy::Never)).await?;
    runs(fixture, &web, &image).await?;
    fixture.check_inside("web", &[("echo $(id -u) $(pwd) $FROM_IMAGE", "1000 /www yes")]).await?;

    let other = push(fixture, "other", Access::Open).await?;
    let exact = fixture.launch(spec(fixture, "exact", &other.by_digest)).await?;
    runs(fixture, &exact, &other).await?;
    let absent = format!("{}-absent", image.name);
    refused(
        driver.pull_image(&absent, PullOptions::default()).await,
        ErrorKind::Registry,
        &absent,
    )?;
    refused(
        fixture.try_create(spec(fixture, "absent", &absent)).await,
        ErrorKind::ImageNotFound,
        &absent,
    )
}

pub(super) async fn policies(fixture: &mut Fixture) -> Result<()> {
    let old = push(fixture, "web", Access::Open).await?;
    let driver = fixture.driver().await?;
    let never = spec(fixture, "never", &old.name).pull(PullPolicy::Never);
    refused(fixture.try_create(never).await, ErrorKind::ImageNotFound, &old.name)?;
    let first = fixture.launch(spec(fixture, "first", &old.name)).await?;
    runs(fixture, &first, &old).await?;

    let new = push(fixture, "web", Access::Open).await?;
    let missing = fixture.launch(spec(fixture, "missing", &old.name)).await?;
    runs(fixture, &missing, &old).await?;
    driver.delete("missing", DeleteOptions::default()).await?;
    let always =
        fixture.launch(spec(fixture, "always", &old.name).pull(PullPolicy::Always)).await?;
    runs(fixture, &always, &new).await?;

    let restarted = fixture.restart("first", StopOptions::default()).await?;
    runs(fixture, &restarted, &old).await.context("after its tag moved")?;
    let newest = push(fixture, "web", Access::Open).await?;
    if fixture.has(Capability::Replace) {
        let next = spec(fixture, "first", &old.name).pull(PullPolicy::Always);
        let replaced = driver.replace(next, ReplaceOptions::default()).await?;
        runs(fixture, &replaced, &newest).await?;
    }
    let restarted = fixture.restart("always", StopOptions::default()).await?;
    runs(fixture, &restarted, &new).await.context("a start must not pull")
}

pub(super) async fn credentials(fixture: &mut Fixture) -> Result<()> {
    let host = fixture.host().await?;
    fixture.assume(Capability::SharedState).await?;
    let image = push(fixture, "given", Access::Password).await?;
    let login = image.credentials.clone().context("the registry asks for no login")?;
    let registry = image.name.split('/').next().unwrap_or_default().to_owned();
    let wrong = Credentials::new(&login.username, "wrong-password");
    let with = |login: &Credentials| PullOptions::default().credentials(login.clone());

    let driver = fixture.driver().await?;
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
        fixture.close().await?;
        fixture.setup.docker_config = Some(docker_config(in_config)?);
        fixture.setup.credentials.extend(own.map(|login| (registry.clone(), login.clone())));
        let image = push(fixture, name, Access::Password).await?;
        let live = fixture.launch(spec(fixture, name, &image.name)).await?;
        runs(fixture, &live, &image).await?;
    }
    Ok(())
}
