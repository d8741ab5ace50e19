//! Running a command beside a private daemon.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use sandbox_driver::{DriverConfig, Error};
use sandbox_driver_testbed::{CustomImage, IMAGE, Testbed};

use super::args;
use super::runtime::{TestRuntime, failure, start_testbed};
use crate::output::Result;
use crate::signals::{INTERRUPTED, interrupted};
use crate::target::Target;

pub(crate) async fn testbed(target: &Target, arguments: args::Testbed) -> Result<ExitCode> {
    let TestRuntime::Private(runtime, folder) = arguments.backend else {
        return Err(
            Error::invalid("a testbed is a real runtime: the command can start a server").into()
        );
    };
    if target.runtime.is_some() && !target.inherited {
        return Err(Error::invalid("a testbed starts a runtime of its own: give --backend").into());
    }
    let run = async {
        let testbed = start_testbed(runtime, folder.as_deref()).await.map_err(failure)?;
        load_usual_names(&testbed).await.map_err(failure)?;
        let mut command = tokio::process::Command::new(&arguments.command[0]);
        command.args(&arguments.command[1..]).kill_on_drop(true);
        command
            .env("SANDBOX_RUNTIME", testbed.url())
            .env("SANDBOX_STATE", testbed.scratch("state"));
        command.env("SANDBOX_TEST_IMAGE", IMAGE).env("SANDBOXCTL", std::env::current_exe()?);
        let status = command.env("DOCKER_CONFIG", testbed.scratch("no-logins")).status().await;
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

/// The test image under the names that examples and anchors use, so that nothing is pulled.
async fn load_usual_names(testbed: &Testbed) -> anyhow::Result<()> {
    let archive = testbed.scratch("image.tar");
    for name in ["docker.io/library/busybox:latest", &DriverConfig::new("").anchor_image] {
        CustomImage::new(name, "testbed").write(&archive)?;
        testbed.backend().load_image(&archive).await?;
    }
    Ok(())
}
