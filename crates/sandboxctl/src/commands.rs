//! What each command asks of the driver.

use std::process::ExitCode;
use std::time::Duration;

use sandbox_driver::{
    ContainerOptions, DeleteOptions, Error, ErrorKind, Event, GcOptions, KillOptions, LabelOptions,
    ListOptions, OwnerId, PauseOptions, RecoverOptions, RenewOptions, ReplaceOptions,
    RestartPolicy, SandboxDriver, SandboxDriverExt, StartOptions, Status, StopOptions, Supervisor,
    WatchOptions,
};

use crate::args::{Awaited, Cli, Command, Image, Remove, Replace, Stop};
use crate::output::{Output, Result};
use crate::target::Target;
use crate::values::LabelChange;
use crate::{
    copy, describe, detached, doctor, exec, explain, forward, images, metrics, spec, streams,
    tables, watch,
};

pub(crate) async fn run(cli: Cli, output: Output) -> Result<ExitCode> {
    let Cli { target, command, .. } = cli;
    let driver = async || target.open(None).await;
    let status = match command {
        Command::Run(run) => {
            let spec = spec::for_run(*run)?;
            let driver = driver().await?;
            images::pull_ahead(&*driver, &target, &spec, output).await?;
            let status = driver.status(&driver.run(spec).await?.name).await?;
            warn_if_unsupervised(&*driver, &status, output).await;
            status
        }
        Command::Status(sandbox) => {
            target.open_for(&sandbox.name).await?.status(&sandbox.name).await?
        }
        Command::Start(sandbox) => {
            let mut options = StartOptions::default();
            options.if_id = sandbox.guard.if_id;
            target.open_for(&sandbox.name).await?.start_with(&sandbox.name, options).await?
        }
        Command::Stop(stop) => {
            target.open_for(&stop.name).await?.stop(&stop.name, stop_options(&stop)).await?
        }
        Command::Restart(stop) => {
            target.open_for(&stop.name).await?.restart(&stop.name, stop_options(&stop)).await?
        }
        Command::Kill { sandbox, signal, reason } => {
            let mut options = KillOptions::default().signal(signal);
            (options.reason, options.if_id) = (reason, sandbox.guard.if_id);
            target.open_for(&sandbox.name).await?.kill(&sandbox.name, options).await?
        }
        Command::Pause(sandbox) => {
            let mut options = PauseOptions::default();
            options.if_id = sandbox.guard.if_id;
            target.open_for(&sandbox.name).await?.pause_with(&sandbox.name, options).await?
        }
        Command::Resume(sandbox) => {
            let mut options = PauseOptions::default();
            options.if_id = sandbox.guard.if_id;
            target.open_for(&sandbox.name).await?.resume_with(&sandbox.name, options).await?
        }
        Command::Recover(stop) => {
            let mut options = RecoverOptions::default();
            (options.grace, options.reason) = (stop.grace, stop.reason);
            options.if_id = stop.guard.if_id;
            target.open_for(&stop.name).await?.recover(&stop.name, options).await?
        }
        Command::Label { sandbox, changes } => {
            let mut options =
                changes.into_iter().fold(LabelOptions::default(), |options, change| match change {
                    LabelChange(key, Some(value)) => options.set(key, value),
                    LabelChange(key, None) => options.remove(key),
                });
            options.if_id = sandbox.guard.if_id;
            target.open_for(&sandbox.name).await?.label(&sandbox.name, options).await?
        }
        Command::Renew { sandbox, ttl } => {
            let mut options = RenewOptions::default();
            (options.ttl, options.if_id) = (ttl, sandbox.guard.if_id);
            let driver = target.open_for(&sandbox.name).await?;
            let status = driver.renew(&sandbox.name, options).await?;
            warn_if_unsupervised(&*driver, &status, output).await;
            status
        }
        Command::Wait(wait) => {
            let (driver, timeout) =
                (target.open_for(&wait.name).await?, wait.timeout.unwrap_or(Duration::MAX));
            match wait.until {
                Awaited::Ready => driver.wait_ready(&wait.name, timeout).await?,
                Awaited::Exit => {
                    let exit = driver.wait_exit(&wait.name, timeout).await?;
                    return done(
                        output.print(&exit, |exit| tables::history(std::slice::from_ref(exit))),
                    );
                }
            }
        }
        Command::Spec { name, secrets } => {
            return done(spec::print(
                target.open_for(&name).await?.spec(&name).await?,
                secrets,
                output,
            ));
        }
        Command::Stats { container, sandbox } => {
            let mut options = ContainerOptions::default();
            (options.container, options.if_id) = (container, sandbox.guard.if_id);
            let stats = target.open_for(&sandbox.name).await?.stats(&sandbox.name, options).await?;
            return done(output.print(&stats, tables::stats));
        }
        Command::Snapshot { workload, image } => {
            let driver = target.open_for(&workload.name).await?;
            let image = driver.snapshot(&workload.name, &image, workload.options()).await?;
            return done(output.print(&image, |image| image.id.clone()));
        }
        Command::Replace(replace) => self::replace(&target, replace, output).await?,
        Command::Exec(arguments) => return exec::run(&target, arguments, output).await,
        Command::Detached(command) => return detached::run(&target, command, output).await,
        Command::Forward(arguments) => return done(forward::run(&target, arguments, output).await),
        Command::Logs(arguments) => {
            return done(streams::logs(&*target.open_for(&arguments.name).await?, arguments).await);
        }
        Command::Cp(arguments) => return done(copy::run(&target, arguments).await),
        Command::Pull(pull) => return done(images::run(&target, Image::Pull(pull), output).await),
        Command::Load(load) => return done(images::run(&target, Image::Load(load), output).await),
        Command::Image(command) => return done(images::run(&target, command, output).await),
        Command::Doctor { require } => return doctor::run(&target, require, output).await,
        Command::Completions { shell } => return done(describe::completions(shell)),
        Command::Schema { of } => return done(describe::schema(of)),
        #[cfg(feature = "testbed")]
        Command::Conformance(arguments) => {
            return crate::suite::conformance(&target, arguments, output).await;
        }
        #[cfg(feature = "testbed")]
        Command::Soak(arguments) => return crate::suite::soak(&target, arguments, output).await,
        #[cfg(feature = "testbed")]
        Command::Testbed(arguments) => return crate::suite::testbed(&target, arguments).await,
        #[cfg(feature = "server")]
        Command::Serve(arguments) => {
            return done(crate::serve::run(&target, arguments, output).await);
        }
        #[cfg(not(feature = "server"))]
        Command::Serve(_) => return Err(crate::features::lacking("this command", "server").into()),
        #[cfg(not(feature = "testbed"))]
        Command::Conformance(_) | Command::Soak(_) | Command::Testbed(_) => {
            return Err(crate::features::lacking("this command", "testbed").into());
        }
        Command::Adopt { owner } => {
            let adopted = target.open(Some(OwnerId::new(owner))).await?.adopt().await?;
            return done(output.print(&adopted[..], tables::list));
        }
        Command::Supervise { metrics: address } => {
            if let Some(address) = address {
                metrics::serve(address).await?;
            }
            let driver = driver().await?;
            // On a task of its own, it goes on even if nobody reads the output.
            let supervisor = tokio::spawn(Supervisor::new(driver.clone()).run());
            return tokio::select! {
                supervised = supervisor => done(Ok(supervised.map_err(std::io::Error::from)??)),
                watched = watch::run(&*driver, WatchOptions::default(), output) => watched,
            };
        }
        Command::Watch { name, only } => {
            let mut options = WatchOptions::default().selector(only.selector.unwrap_or_default());
            options.name = name;
            is_unused(&target, output).await?;
            return watch::run(&*driver().await?, options, output).await;
        }
        Command::List(only) => {
            let options = ListOptions::default().selector(only.selector.unwrap_or_default());
            let statuses = if is_unused(&target, output).await? {
                Vec::new()
            } else {
                driver().await?.list_with(options).await?
            };
            return done(output.print(&statuses[..], tables::list));
        }
        Command::History(sandbox) => {
            return done(output.print(
                &target.open_for(&sandbox.name).await?.history(&sandbox.name).await?[..],
                tables::history,
            ));
        }
        Command::Explain(sandbox) => {
            return done(output.print(
                &explain::Story::of(&*target.open_for(&sandbox.name).await?, &sandbox.name).await?,
                explain::Story::tell,
            ));
        }
        Command::Rm(remove) => return done(self::remove(&target, remove, output).await),
        Command::Gc { dry_run } => {
            let options = GcOptions::default().dry_run(dry_run);
            let leftovers = if is_unused(&target, output).await? {
                Vec::new()
            } else {
                driver().await?.gc(options).await?
            };
            return done(output.print(&leftovers[..], tables::leftovers));
        }
        Command::Info => return done(output.print(&driver().await?.info().await?, tables::info)),
    };
    done(output.print(&status, tables::status))
}

fn done(result: Result<()>) -> Result<ExitCode> {
    result.map(|()| ExitCode::SUCCESS)
}

/// Whether the state folder was never used, in which case it says so.
async fn is_unused(target: &Target, output: Output) -> Result<bool> {
    Ok(target.unused().await?.inspect(|hint| output.hint(hint)).is_some())
}

/// Says so if a sandbox counts on a supervisor, and none is known to be at work.
async fn warn_if_unsupervised(driver: &dyn SandboxDriver, status: &Status, output: Output) {
    let (what, effect) = match (status.expires_at, status.restart) {
        (Some(_), _) => ("an expiry", ", so it will not expire"),
        (None, RestartPolicy::Never) => return,
        (None, _) => ("a restart policy", ""),
    };
    if !driver.info().await.is_ok_and(|info| info.supervised == Some(true)) {
        output.hint(&format!(
            "no supervisor is running{effect}: {what} acts only while `sandboxctl supervise` or a gateway's supervisor runs"
        ));
    }
}

fn stop_options(stop: &Stop) -> StopOptions {
    let mut options = StopOptions::default();
    (options.grace, options.reason) = (stop.grace, stop.reason.clone());
    options.if_id.clone_from(&stop.guard.if_id);
    options
}

async fn replace(target: &Target, replace: Replace, output: Output) -> Result<Status> {
    let Replace { stop, image, pull, file, ready_timeout } = replace;
    let given = file.as_deref().map(spec::read).transpose()?;
    let driver = target.open_for(&stop.name).await?;
    // A stale caller must not get as far as a pull, which may move a tag.
    if let Some(wanted) = &stop.guard.if_id {
        Error::check_id(&stop.name, &driver.status(&stop.name).await?.id, Some(wanted))?;
    }
    let mut spec = match given {
        Some(spec) if spec.name == stop.name => spec,
        Some(spec) => {
            return Err(Error::invalid(format!(
                "the spec is for {:?}, and not {:?}",
                spec.name, stop.name
            ))
            .into());
        }
        None => driver.spec(&stop.name).await?,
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
    images::pull_ahead(&*driver, target, &spec, output).await?;
    let mut options = ReplaceOptions::default();
    (options.grace, options.reason, options.ready_timeout) =
        (stop.grace, stop.reason, ready_timeout);
    options.if_id = stop.guard.if_id;
    Ok(driver.replace(spec, options).await?)
}

/// Removes as many as it can, and then reports the first failure.
async fn remove(target: &Target, remove: Remove, output: Output) -> Result<()> {
    if remove.guard.if_id.is_some() && remove.names.len() > 1 {
        return Err(Error::invalid("--if-id goes with one NAME").into());
    }
    // An empty one is what a script passes when its variable is not set.
    if remove.selector.as_ref().is_some_and(|selector| selector.is_empty()) {
        return Err(
            Error::invalid("the selector is empty: use --all to remove every sandbox").into()
        );
    }
    let driver = match remove.names.first().filter(|_| !remove.force && !remove.all) {
        Some(name) => target.open_for(name).await?,
        None if is_unused(target, output).await? => return Ok(()),
        None => target.open(None).await?,
    };
    let mut options = DeleteOptions::default().volumes(remove.volumes);
    (options.grace, options.if_id) = (remove.grace, remove.guard.if_id);
    let mut chosen: Vec<_> = remove.names.into_iter().map(|name| (name, options.clone())).collect();
    let selector = remove.selector.or(remove.all.then(Default::default));
    let is_listed = selector.is_some();
    if let Some(selector) = selector {
        let listed = driver.list_with(ListOptions::default().selector(selector)).await?;
        chosen.extend(listed.into_iter().map(|own| (own.name, options.clone().if_id(own.id))));
    }
    let mut outcome = Ok(());
    for (name, options) in chosen {
        outcome = outcome.and(match driver.delete(&name, options).await {
            Ok(Some(deleted)) => {
                for volume in &deleted.kept_volumes {
                    output.hint(&format!(
                        "its image's volume {volume} is kept: --volumes would have removed it"
                    ));
                }
                output.print(&Event::Deleted(deleted), |_| name)
            }
            Ok(None) if remove.force || is_listed => Ok(()),
            // The name has passed to a sandbox that was not listed.
            Err(error)
                if is_listed && error.kind() == ErrorKind::Conflict && !error.is_retryable() =>
            {
                Ok(())
            }
            Ok(None) => Err(Error::no_such_sandbox(&name).into()),
            Err(error) => Err(error.into()),
        });
    }
    if remove.all && outcome.is_ok() {
        match driver.gc(GcOptions::default()).await {
            // A server leaves that to its operator.
            Err(error)
                if error.kind() == ErrorKind::PermissionDenied
                    && target.local_config()?.is_none() => {}
            cleared => _ = cleared?,
        }
    }
    outcome
}
