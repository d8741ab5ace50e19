//! Running a command beside a private daemon or cluster.

use std::any::Any;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use sandbox_driver::{DriverConfig, Error};
use sandbox_driver_testbed::{Cluster, CustomImage, IMAGE};
use tokio::process::Command;

use super::args;
use super::runtime::{TestRuntime, failure, start_testbed};
use crate::output::Result;
use crate::signals::{INTERRUPTED, interrupted};
use crate::target::Target;

pub(crate) async fn testbed(target: &Target, arguments: args::Testbed) -> Result<ExitCode> {
    if target.runtime.is_some() && !target.inherited {
        return Err(Error::invalid("a testbed starts a runtime of its own: give --backend").into());
    }
    let run = async {
        let mut command = Command::new(&arguments.command[0]);
        command.args(&arguments.command[1..]).kill_on_drop(true);
        command.env("SANDBOX_TEST_IMAGE", IMAGE).env("SANDBOXCTL", std::env::current_exe()?);
        let _running = start(&arguments.backend, &mut command).await.map_err(failure)?;
        let status = command.status().await;
        let program = arguments.command[0].display();
        let status =
            status.map_err(|why| Error::invalid(format!("cannot run {program}: {why}")))?;
        let code = status.code().or(status.signal().map(|signal| 128 + signal));
        Ok(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1).into())
    };
    tokio::select! {
        () = interrupted()? => Ok(INTERRUPTED.into()),
        code = run => code,
    }
}

/// Starts the runtime, and tells the command of it. It also gets the test image under the names
/// that examples and anchors use, so that nothing is pulled.
async fn start(backend: &TestRuntime, command: &mut Command) -> anyhow::Result<Box<dyn Any>> {
    let names = ["docker.io/library/busybox:latest", &DriverConfig::new("").anchor_image];
    let images = names.map(|name| CustomImage::new(name, "testbed"));
    match backend {
        TestRuntime::Private(runtime, folder) => {
            let testbed = start_testbed(*runtime, folder.as_deref()).await?;
            let archive = testbed.scratch("image.tar");
            for image in images {
                image.write(&archive)?;
                testbed.backend().load_image(&archive).await?;
            }
            command.env("SANDBOX_RUNTIME", testbed.url());
            command.env("SANDBOX_STATE", testbed.scratch("state"));
            command.env("DOCKER_CONFIG", testbed.scratch("no-logins"));
            Ok(Box::new(testbed))
        }
        TestRuntime::Cluster(folder) => {
            let cluster = Cluster::start(folder.as_deref()).await?;
            let archive = cluster.scratch("image.tar");
            for image in images {
                image.write(&archive)?;
                cluster.load_image(&archive).await?;
            }
            command.env("SANDBOX_RUNTIME", cluster.url()).env("KUBECONFIG", cluster.kubeconfig());
            command.env("TESTBED_ADMIN_KUBECONFIG", cluster.admin_kubeconfig());
            Ok(Box::new(cluster))
        }
        _ => Err(Error::invalid("a testbed is a real runtime: the command can start a server"))?,
    }
}
