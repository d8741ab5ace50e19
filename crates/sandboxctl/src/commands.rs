//! What each command asks of the driver.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;

use futures::StreamExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use sandbox_driver::{
    DeleteOptions, Error, Event, GcOptions, KillOptions, OwnerId, RecoverOptions, ReplaceOptions,
    SandboxDriver, SandboxDriverExt, Status, StopOptions, Supervisor,
};
use tokio::signal::unix::{SignalKind, signal};

use crate::args::{Cli, Command, Halt, Image, Remove, Replace, Target};
use crate::output::{Output, Result};
use crate::{copy, describe, doctor, exec, explain, images, spec, streams, suite, tables};

const LATENCY_BUCKETS: [f64; 10] = [0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0];

pub(crate) async fn run(cli: Cli, output: Output) -> Result<ExitCode> {
    let Cli { target, command, .. } = cli;
    let driver = async || target.open(None).await;
    let status = match command {
        Command::Run(run) => {
            let spec = spec::for_run(*run)?;
            let driver = driver().await?;
            images::pull_ahead(&*driver, &target.config()?, &spec, output).await?;
            driver.status(&driver.run(spec).await?.name).await?
        }
        Command::Status(sandbox) => driver().await?.status(&sandbox.name).await?,
        Command::Start(sandbox) => driver().await?.start(&sandbox.name).await?,
        Command::Stop(halt) => driver().await?.stop(&halt.name, stop_options(&halt)).await?,
        Command::Restart(halt) => driver().await?.restart(&halt.name, stop_options(&halt)).await?,
        Command::Kill { sandbox, signal, reason } => {
            let mut options = KillOptions::default().signal(signal);
            options.reason = reason;
            driver().await?.kill(&sandbox.name, options).await?
        }
        Command::Pause(sandbox) => driver().await?.pause(&sandbox.name).await?,
        Command::Resume(sandbox) => driver().await?.resume(&sandbox.name).await?,
        Command::Recover(halt) => {
            let mut options = RecoverOptions::default();
            (options.grace, options.reason) = (halt.grace, halt.reason);
            driver().await?.recover(&halt.name, options).await?
        }
        Command::Replace(replace) => self::replace(&target, replace, output).await?,
        Command::Exec(arguments) => return exec::run(&target, arguments, output).await,
        Command::Logs(arguments) => return done(streams::logs(&*driver().await?, arguments).await),
        Command::Cp(arguments) => return done(copy::run(&target, arguments).await),
        Command::Pull(pull) => return done(images::run(&target, Image::Pull(pull), output).await),
        Command::Load(load) => return done(images::run(&target, Image::Load(load), output).await),
        Command::Image(command) => return done(images::run(&target, command, output).await),
        Command::Doctor { require } => return doctor::run(&target, require, output).await,
        Command::Completions { shell } => return done(describe::completions(shell)),
        Command::Schema { of } => return done(describe::schema(of)),
        Command::Conformance(arguments) => {
            return suite::conformance(&target, arguments, output).await;
        }
        Command::Soak(arguments) => return suite::soak(&target, arguments, output).await,
        Command::Adopt { owner } => {
            let adopted = target.open(Some(OwnerId::new(owner))).await?.adopt().await?;
            return done(output.print(&adopted[..], tables::list));
        }
        Command::Supervise { metrics } => {
            metrics.map(serve_metrics).transpose()?;
            let driver = driver().await?;
            // On a task of its own, it goes on even if nobody reads the output.
            let supervisor = tokio::spawn(Supervisor::new(driver.clone()).run());
            return done(tokio::select! {
                supervised = supervisor => Ok(supervised.map_err(std::io::Error::from)??),
                watched = watch(&driver, None, output) => watched,
            });
        }
        Command::Watch { name } => return done(watch(&driver().await?, name, output).await),
        Command::List => {
            return done(output.print(&driver().await?.list().await?[..], tables::list));
        }
        Command::History(sandbox) => {
            return done(
                output.print(&driver().await?.history(&sandbox.name).await?[..], tables::history),
            );
        }
        Command::Explain(sandbox) => {
            return done(output.print(
                &explain::Story::of(&*driver().await?, &sandbox.name).await?,
                explain::Story::tell,
            ));
        }
        Command::Rm(remove) => return done(self::remove(&*driver().await?, remove, output).await),
        Command::Gc { dry_run } => {
            let leftovers = driver().await?.gc(GcOptions::default().dry_run(dry_run)).await?;
            return done(output.print(&leftovers[..], tables::leftovers));
        }
        Command::Info => return done(output.print(&driver().await?.info().await?, tables::info)),
    };
    done(output.print(&status, tables::status))
}

fn done(result: Result<()>) -> Result<ExitCode> {
    result.map(|()| ExitCode::SUCCESS)
}

fn stop_options(halt: &Halt) -> StopOptions {
    let mut options = StopOptions::default();
    (options.grace, options.reason) = (halt.grace, halt.reason.clone());
    options
}

async fn replace(target: &Target, replace: Replace, output: Output) -> Result<Status> {
    let Replace { halt, image, pull, file, ready_timeout } = replace;
    let given = file.as_deref().map(spec::read).transpose()?;
    let driver = target.open(None).await?;
    let mut spec = match given {
        Some(spec) if spec.name == halt.name => spec,
        Some(spec) => {
            return Err(Error::invalid(format!(
                "the spec is for {:?}, and not {:?}",
                spec.name, halt.name
            ))
            .into());
        }
        None => driver.spec(&halt.name).await?,
    };
    match (image, &mut spec.containers[..]) {
        (Some(image), [only]) => only.image = image,
        (Some(_), _) => {
            return Err(
                Error::invalid("--image needs a sandbox with one workload: use --file").into()
            );
        }
        (None, _) => {}
    }
    spec.pull = pull.unwrap_or(spec.pull);
    spec.validate()?;
    images::pull_ahead(&*driver, &target.config()?, &spec, output).await?;
    let mut options = ReplaceOptions::default();
    (options.grace, options.reason, options.ready_timeout) =
        (halt.grace, halt.reason, ready_timeout);
    Ok(driver.replace(spec, options).await?)
}

/// Removes as many as it can, and then reports the first failure.
async fn remove(driver: &dyn SandboxDriver, remove: Remove, output: Output) -> Result<()> {
    let mut options = DeleteOptions::default().volumes(remove.volumes);
    options.grace = remove.grace;
    let mut names = remove.names;
    if remove.all {
        names.extend(driver.list().await?.into_iter().map(|status| status.name));
    }
    let mut outcome = Ok(());
    for name in names {
        outcome = outcome.and(match driver.delete(&name, options.clone()).await {
            Ok(Some(deleted)) => output.print(&Event::Deleted(deleted), |_| name),
            Ok(None) if remove.force || remove.all => Ok(()),
            Ok(None) => Err(Error::no_such_sandbox(&name).into()),
            Err(error) => Err(error.into()),
        });
    }
    if remove.all && outcome.is_ok() {
        driver.gc(GcOptions::default()).await?;
    }
    outcome
}

/// Prints events until SIGINT or SIGTERM.
async fn watch(
    driver: &Arc<dyn SandboxDriver>,
    only: Option<String>,
    output: Output,
) -> Result<()> {
    // Printing may be blocked on a full pipe, so the signal is handled apart from it.
    let interrupted = interrupted()?;
    tokio::spawn(async {
        interrupted.await;
        std::process::exit(0)
    });
    let mut events = driver.watch().await?;
    while let Some(event) = events.next().await {
        let name = match &event {
            Event::Status { status, .. } => Some(&status.name),
            Event::Deleted(deleted) => Some(&deleted.name),
            _ => None,
        };
        if name.zip(only.as_ref()).is_none_or(|(name, only)| name == only) {
            output.print(&event, tables::event)?;
        }
    }
    Ok(())
}

/// Catches SIGINT and SIGTERM from now on, and waits for either.
pub(crate) fn interrupted() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

fn serve_metrics(address: SocketAddr) -> sandbox_driver::Result<()> {
    let exporter =
        PrometheusBuilder::new().with_http_listener(address).set_buckets(&LATENCY_BUCKETS);
    let installed = exporter.and_then(PrometheusBuilder::install);
    installed.map_err(|error| Error::runtime(format!("cannot serve metrics on {address}: {error}")))
}
