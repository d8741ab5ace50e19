//! `exec --detach`, and `command` for what that has started.

use std::process::ExitCode;

use sandbox_driver::{DetachedCommand, ErrorKind, Exec, ExecRequest};

use crate::args::{Await, CommandId, Detached};
use crate::outcome::{Outcome, report_failed_start};
use crate::output::{Failure, Output, Result};
use crate::target::Target;
use crate::{streams, tables};

pub(crate) async fn start(
    target: &Target,
    name: &str,
    request: ExecRequest,
    output: Output,
) -> Result<ExitCode> {
    match target.open_for(name).await?.spawn_detached(name, request).await {
        Err(error) if error.kind() == ErrorKind::StartFailed => {
            Ok(report_failed_start(&error, output))
        }
        started => {
            output.print(&started?, |command| command.id.clone()).map(|()| ExitCode::SUCCESS)
        }
    }
}

pub(crate) async fn run(target: &Target, command: Detached, output: Output) -> Result<ExitCode> {
    match command {
        Detached::Wait(arguments) => return wait(target, arguments, false, output).await,
        Detached::Follow(arguments) => return wait(target, arguments, true, output).await,
        Detached::List(workload) => {
            let driver = target.open_for(&workload.name).await?;
            let commands = driver.list_commands(&workload.name, workload.options()).await?;
            output.print(&commands[..], tables::commands)?;
        }
        Detached::Kill { command, signal } => {
            let process = attach(target, &command).await?.1.process;
            match signal {
                Some(signal) => process.signal(signal).await?,
                None => process.kill().await?,
            }
        }
        Detached::Rm(CommandId { workload, id }) => {
            let driver = target.open_for(&workload.name).await?;
            driver.remove_command(&workload.name, &id, workload.options()).await?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn attach(target: &Target, command: &CommandId) -> Result<(DetachedCommand, Exec)> {
    let CommandId { workload, id } = command;
    let driver = target.open_for(&workload.name).await?;
    Ok(driver.attach_command(&workload.name, id, workload.options()).await?)
}

async fn wait(target: &Target, arguments: Await, follow: bool, output: Output) -> Result<ExitCode> {
    let mut outcome = Outcome::new(arguments.result.as_deref())?;
    let code = async {
        let (found, Exec { output: mut pieces, process, .. }) =
            attach(target, &arguments.command).await?;
        let mut relayed = Ok(());
        if follow {
            if found.dropped_bytes > 0 {
                output.hint(&format!("its first {} bytes are no longer kept", found.dropped_bytes));
            }
            relayed = streams::relay(&mut pieces).await;
            if matches!(relayed, Err(Failure::Io(_))) {
                return relayed.map(|()| None);
            }
        }
        drop(pieces);
        outcome.result = Some(process.result().await?);
        relayed.and(Ok(process.wait().await?))
    };
    let code = code.await;
    outcome.finish(code, output)
}
