//! Looking at a real container from inside, where no runtime can pretend.

use std::fmt::Debug;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sandbox_driver_api::{
    AnchorSpec, Capability, ContainerSpec, ErrorKind, ExecOutput, ExecRequest, Network,
    SandboxDriverExt, SandboxSpec,
};

use crate::stage::{Live, Stage, Unsupported};
use crate::time::patience;
use crate::{Host, NotApplicable, Reach};

const POLL: Duration = Duration::from_millis(50);
/// Stands between the outputs of two checks.
const SEPARATOR: &str = "\n-- next check --\n";

/// A shell command, and what it must print on either stream, less the space around that.
pub(crate) type Check<'a> = (&'a str, &'a str);

/// A request to run a shell script.
pub(crate) fn shell(script: &str) -> ExecRequest {
    ExecRequest::new(["sh", "-c", script]).timeout(patience())
}

/// Something that the harness may not have.
pub(crate) fn offered<T>(thing: Option<T>, what: &str) -> Result<T> {
    thing.ok_or_else(|| NotApplicable(format!("the harness has no {what}")).into())
}

/// Checks that a call failed with this kind of error, and that the error names its cause.
pub(crate) fn refused<T>(
    result: sandbox_driver_api::Result<T>,
    kind: ErrorKind,
    named: &str,
) -> Result<()> {
    let error = result.err().with_context(|| format!("expected {kind} naming {named}"))?;
    ensure!(
        error.kind() == kind && error.message().contains(named),
        "expected {kind} naming {named}: {error:?}"
    );
    Ok(())
}

/// Waits until `look` finds something that `holds`, where nothing announces the change.
pub(crate) async fn eventually<T: Debug, F: Future<Output = Result<T>>>(
    what: &str,
    look: impl Fn() -> F,
    holds: impl Fn(&T) -> bool,
) -> Result<T> {
    let deadline = tokio::time::Instant::now() + patience();
    loop {
        match look().await? {
            found if holds(&found) => return Ok(found),
            found if tokio::time::Instant::now() >= deadline => {
                bail!("expected {what}, and found {:.2000}", format!("{found:?}"))
            }
            _ => tokio::time::sleep(POLL).await,
        }
    }
}

impl Host {
    /// Writes a file that anybody may read in the folder, and returns its path.
    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.folder.join(name);
        path.parent().into_iter().try_for_each(std::fs::create_dir_all)?;
        std::fs::write(&path, content)?;
        std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o644))?;
        Ok(path)
    }
}

impl Stage {
    /// The host, for a scenario that needs real containers and exec to look into them.
    pub(crate) async fn host(&mut self) -> Result<Host> {
        let host = offered(self.harness.host(), "real containers")?;
        self.require(Capability::Exec).await?;
        Ok(host)
    }

    /// A container that waits for ever as any user, and writes nothing.
    pub(crate) fn idle(&self) -> ContainerSpec {
        self.puppet("hang").stop_grace(Duration::ZERO)
    }

    /// A container that runs a shell script.
    pub(crate) fn script(&self, script: &str) -> ContainerSpec {
        self.idle().command(["sh", "-c", script])
    }

    /// A sandbox of these containers and an anchor.
    pub(crate) fn pod(&self, name: &str, main: ContainerSpec, side: ContainerSpec) -> SandboxSpec {
        let anchor = AnchorSpec::default().image(self.harness.image());
        SandboxSpec::new(name, main).container(side.name("side")).anchor(anchor)
    }

    /// Creates and starts a sandbox, whatever its containers run.
    pub(crate) async fn launch(&mut self, spec: SandboxSpec) -> Result<Live> {
        let name = spec.name.clone();
        let has_devices = |c: &ContainerSpec| c.privileged || !c.devices.is_empty();
        if spec.network != Network::None || spec.containers.iter().any(has_devices) {
            self.may(Reach::Host)?;
        }
        match self.driver().await?.run(spec).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                Err(Unsupported(error.to_string()).into())
            }
            started => Ok(Live(started.with_context(|| format!("cannot run {name}"))?)),
        }
    }

    /// Runs a command that must succeed.
    pub(crate) async fn output(&mut self, name: &str, request: ExecRequest) -> Result<ExecOutput> {
        let command = request.command.join(" ");
        let output = self.driver().await?.exec(name, request).await;
        let output = output.with_context(|| format!("cannot run `{command}` in {name}"))?;
        ensure!(output.is_success(), "`{command}` failed in {name}: {output:?}");
        Ok(output)
    }

    /// Runs a script that must succeed, and returns what it prints, less the space around that.
    pub(crate) async fn sh(&mut self, name: &str, script: &str) -> Result<String> {
        let output = self.output(name, shell(script)).await?;
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    /// Makes checks in the first workload.
    pub(crate) async fn sees(&mut self, name: &str, checks: &[Check<'_>]) -> Result<()> {
        self.sees_with(name, |request| request, checks).await
    }

    /// Makes checks in the second workload of a [`pod`](Self::pod).
    pub(crate) async fn side_sees(&mut self, name: &str, checks: &[Check<'_>]) -> Result<()> {
        let seen = self.sees_with(name, |request| request.container("side"), checks);
        seen.await.context("in the second workload")
    }

    /// Makes checks in order, through one exec, and reports every one that fails.
    pub(crate) async fn sees_with(
        &mut self,
        name: &str,
        adjust: impl FnOnce(ExecRequest) -> ExecRequest,
        checks: &[Check<'_>],
    ) -> Result<()> {
        let steps = checks.iter().map(|(check, _)| format!("({check}) 2>&1; printf %s \"$0\"\n"));
        let mut request = shell(&steps.collect::<String>());
        request.command.push(SEPARATOR.to_owned());
        let output = self.output(name, adjust(request)).await?;
        let text = String::from_utf8_lossy(&output.stdout);
        let printed: Vec<_> = text.split_terminator(SEPARATOR).map(str::trim).collect();
        ensure!(printed.len() == checks.len(), "the checks in {name} gave {output:?}");
        let wrong: String = (checks.iter().zip(printed))
            .filter(|((_, expected), printed)| expected != printed)
            .map(|((check, expected), printed)| {
                format!("\n  `{check}` printed {printed:?}, and not {expected:?}")
            })
            .collect();
        ensure!(wrong.is_empty(), "inside {name}:{wrong}");
        Ok(())
    }
}
