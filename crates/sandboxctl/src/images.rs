//! The commands about images, with a progress bar for people.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IsTerminal, Read};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use sandbox_driver::{
    Capability, Credentials, Error, ErrorKind, ImageInfo, PullOptions, PullPolicy, PullProgress,
    SandboxDriver, SandboxSpec, validate_image_name,
};

use crate::args::Image;
use crate::output::{Output, Result};
use crate::tables;
use crate::target::Target;

/// Some registries' tokens are a few KiB long.
const PASSWORD_BYTES: usize = 64 << 10;
const TICK: Duration = Duration::from_millis(100);
/// Neither has a colour. The first is for as long as the runtime tells no size.
const SPINNER: &str = "{spinner} pulling {prefix}  {elapsed}";
const BAR: &str = "{spinner} pulling {prefix}  [{wide_bar}] {bytes}/{total_bytes}";

pub(crate) async fn run(target: &Target, command: Image, output: Output) -> Result<()> {
    let driver = async || target.open(None).await;
    match command {
        Image::Ls => output.print(&driver().await?.list_images().await?[..], tables::images),
        Image::Rm { images } => {
            let (driver, mut outcome) = (driver().await?, Ok(()));
            for image in images {
                let removed = driver.remove_image(&image).await.map_err(Into::into);
                outcome = outcome.and(removed.and_then(|()| output.print(&image, String::clone)));
            }
            outcome
        }
        Image::Inspect { image } => {
            output.print(&driver().await?.inspect_image(&image).await?, tables::image)
        }
        Image::Load(mut load) => {
            if load.archive.as_os_str() == "-" {
                crate::copy::refuse_terminal(io::stdin())?;
                load.archive = "/dev/stdin".into();
            }
            output
                .print(&driver().await?.load_image(&load.archive).await?, |names| names.join("\n"))
        }
        Image::Pull(arguments) => {
            validate_image_name(&arguments.image)?;
            let mut options = PullOptions::default();
            if let Some(username) = arguments.username {
                options = options.credentials(Credentials::new(username, password()?));
            }
            let driver = driver().await?;
            let image = match shows_progress(output) && !arguments.quiet {
                true => pull_with_bar(&*driver, &arguments.image, options).await?,
                false => driver.pull_image(&arguments.image, options).await?,
            };
            output.print(&image, |image| image.id.clone())
        }
    }
}

/// Pulls what `create` or `replace` would pull in silence, if somebody is there to see the bar.
pub(crate) async fn pull_ahead(
    driver: &dyn SandboxDriver,
    target: &Target,
    spec: &SandboxSpec,
    output: Output,
) -> Result<()> {
    if !shows_progress(output)
        || spec.pull == PullPolicy::Never
        || !driver.info().await?.capabilities.has(Capability::Images)
    {
        return Ok(());
    }
    let anchor = spec.effective_anchor();
    // A server has an anchor image of its own.
    let usual = target.local_config()?.map(|config| config.anchor_image);
    let anchor = anchor.as_ref().and_then(|anchor| anchor.image.as_ref().or(usual.as_ref()));
    let images: BTreeSet<_> = spec.containers.iter().map(|c| &c.image).chain(anchor).collect();
    for image in images {
        let missing = match driver.inspect_image(image).await {
            Err(error) if error.kind() == ErrorKind::ImageNotFound => true,
            found => found.map(|_| false)?,
        };
        if missing || spec.pull == PullPolicy::Always {
            pull_with_bar(driver, image, PullOptions::default()).await?;
        }
    }
    Ok(())
}

/// With `--json`, standard error carries only the error object.
fn shows_progress(output: Output) -> bool {
    !output.json && io::stderr().is_terminal()
}

async fn pull_with_bar(
    driver: &dyn SandboxDriver,
    image: &str,
    options: PullOptions,
) -> sandbox_driver::Result<ImageInfo> {
    let bar = ProgressBar::new_spinner().with_style(style(SPINNER)).with_prefix(image.to_owned());
    bar.tick();
    bar.enable_steady_tick(TICK);
    let (shown, layers) = (bar.clone(), Mutex::new(BTreeMap::new()));
    let options = options.on_progress(move |PullProgress { layer, done, total, .. }| {
        let mut layers = layers.lock().unwrap_or_else(PoisonError::into_inner);
        let (arrived, size) = layers.entry(layer).or_insert((0, 0));
        (*arrived, *size) = (done.max(*arrived), total.unwrap_or(done).max(*size));
        let (done, total) = layers.values().fold((0, 0), |sum: (u64, u64), (done, size)| {
            (sum.0.saturating_add(*done), sum.1.saturating_add(*size))
        });
        if total > 0 {
            if shown.length().is_none() {
                shown.set_style(style(BAR));
            }
            shown.set_length(total);
            shown.set_position(done);
        }
    });
    let pulled = driver.pull_image(image, options).await;
    bar.finish_and_clear();
    pulled
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ")
}

/// All of standard input but its last line break. Errors never quote it.
fn password() -> sandbox_driver::Result<String> {
    let refused = |why: &str| Error::invalid(format!("--password-stdin: {why}"));
    if io::stdin().is_terminal() {
        return Err(refused("a terminal would show the password: use a pipe or a file"));
    }
    let mut text = String::new();
    let read = io::stdin().take(PASSWORD_BYTES as u64 + 1).read_to_string(&mut text);
    if read.map_err(|error| refused(&error.to_string()))? > PASSWORD_BYTES {
        return Err(refused(&format!("the password is longer than {PASSWORD_BYTES} bytes")));
    }
    match text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
        "" => Err(refused("standard input is empty")),
        password => Ok(password.to_owned()),
    }
}
