//! A private daemon, and the ways to listen to it.

use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use sandbox_driver::backend::{Backend, EventKind, RuntimeEvent};
use sandbox_driver::{
    ContainerSpec, ContainerdBackend, ContainerdOptions, DockerBackend, DriverConfig, Event, Mode,
    OwnerId, PodmanBackend, SandboxDriver, SandboxDriverExt, SandboxSpec, Status, WitnessSource,
};
use sandbox_driver_testbed::{IMAGE, Runtime, Testbed};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

pub(crate) const OWNER: (&str, &str) = ("sandbox-driver.owner", "bench");
/// The workload, which never wakes.
pub(crate) const COMMAND: [&str; 2] = ["sleep", "86400"];
const DEADLINE: Duration = Duration::from_secs(300);

pub(crate) struct Fixture {
    /// The runtime's client, with no driver above it.
    pub backend: Arc<dyn Backend>,
    pub name: &'static str,
    pub testbed: Testbed,
}

/// A stream whose items are stamped as they arrive, on a task of its own.
pub(crate) struct Stamped<T>(mpsc::UnboundedReceiver<(Instant, T)>);

impl<T: Send + 'static> Stamped<T> {
    pub(crate) fn new(stream: impl Stream<Item = T> + Send + 'static) -> Self {
        let (sender, received) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let mut stream = std::pin::pin!(stream.take_until(sender.closed()));
            while let Some(item) = stream.next().await {
                let _ = sender.send((Instant::now(), item));
            }
        });
        Self(received)
    }

    /// When the next item that is `wanted` arrived.
    pub(crate) async fn until(&mut self, mut wanted: impl FnMut(&T) -> bool) -> Result<Instant> {
        loop {
            let next = tokio::time::timeout(DEADLINE, self.0.recv()).await?;
            let (at, item) = next.context("the stream ended")?;
            if wanted(&item) {
                return Ok(at);
            }
        }
    }
}

/// Whether an event is a status that `holds`.
pub(crate) fn shows(event: &Event, holds: impl FnOnce(&Status) -> bool) -> bool {
    matches!(event, Event::Status { status, .. } if holds(status))
}

pub(crate) fn spec(name: &str) -> SandboxSpec {
    SandboxSpec::new(name, ContainerSpec::new(IMAGE).command(COMMAND))
}

pub(crate) async fn watch(driver: &dyn SandboxDriver) -> Result<Stamped<Event>> {
    let mut events = Stamped::new(driver.watch().await?);
    events.until(|event| *event == Event::Synced).await?;
    Ok(events)
}

impl Fixture {
    pub(crate) async fn start(runtime: Runtime) -> Result<Self> {
        let testbed = Testbed::start(runtime).await?;
        let backend: Arc<dyn Backend> = match runtime {
            Runtime::Podman => Arc::new(PodmanBackend::new(testbed.socket())),
            Runtime::Containerd => {
                let mut options = ContainerdOptions::new(testbed.socket());
                let url: sandbox_driver::Endpoint = testbed.url().parse()?;
                options.namespace = url.option("namespace").context("no namespace")?.to_owned();
                Arc::new(ContainerdBackend::new(options)?)
            }
            _ => Arc::new(DockerBackend::new(testbed.socket())),
        };
        Ok(Self { backend, name: runtime.as_str(), testbed })
    }

    pub(crate) async fn driver(&self, mode: Mode) -> Result<Arc<dyn SandboxDriver>> {
        self.driver_without(mode, &[]).await
    }

    pub(crate) async fn driver_without(
        &self,
        mode: Mode,
        sources: &[WitnessSource],
    ) -> Result<Arc<dyn SandboxDriver>> {
        let mut config = DriverConfig::new(self.testbed.scratch("state"));
        (config.mode, config.owner) = (mode, Some(OwnerId::new(OWNER.1)));
        config.preload = mode == Mode::Watching;
        config.witness_without.extend(sources);
        Ok(sandbox_driver::connect(&self.testbed.url(), config).await?)
    }

    /// `sandboxctl` on this runtime and state folder, under the usual limit on open files.
    pub(crate) fn sandboxctl(&self) -> Result<Command> {
        let mut command = Command::new("sh");
        command.args(["-c", r#"ulimit -Sn 1024; exec "$0" "$@""#]);
        command.arg(std::env::current_exe()?.with_file_name("sandboxctl"));
        command.args(["--json", "--runtime", &self.testbed.url(), "--state"]);
        command.arg(self.testbed.scratch("state")).stdout(Stdio::piped()).kill_on_drop(true);
        Ok(command)
    }

    /// Runs this many sandboxes.
    pub(crate) async fn populate(&self, count: usize) -> Result<Vec<Status>> {
        let driver = self.driver(Mode::OnDemand).await?;
        let runs = stream::iter(0..count).map(|number| driver.run(spec(&format!("idle-{number}"))));
        Ok(runs.buffer_unordered(4).try_collect().await?)
    }

    /// The runtime's own events of deaths.
    pub(crate) async fn deaths(&self) -> Result<Stamped<RuntimeEvent>> {
        // Among hundreds of containers, Podman ends its stream now and then.
        let later = stream::unfold(self.backend.clone(), async |backend| {
            eprintln!("The runtime's event stream has ended, and is opened again.");
            Some((backend.events(OWNER).await.ok()?, backend))
        });
        let events = self.backend.events(OWNER).await?.chain(later.flatten());
        let events = events.filter_map(async |event| {
            event.ok().filter(|event| matches!(event.kind, EventKind::Died(_)))
        });
        Ok(Stamped::new(events))
    }

    /// `sandboxctl watch`, once it is synced.
    pub(crate) async fn watch_elsewhere(&self) -> Result<(Child, Stamped<Event>)> {
        let mut child = self.sandboxctl()?.arg("watch").spawn().context("cannot run sandboxctl")?;
        let lines = BufReader::new(child.stdout.take().context("no output")?).lines();
        let mut events = Stamped::new(stream::unfold(lines, async |mut lines| {
            Some((serde_json::from_str(&lines.next_line().await.ok()??).ok()?, lines))
        }));
        events.until(|event| *event == Event::Synced).await?;
        Ok((child, events))
    }
}
