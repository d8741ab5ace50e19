//! The simulated runtime's API.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use sandbox_driver_api::{
    Capability, ContainerId, Error, ErrorKind, ExecRequest, Output, Result, Signal, StreamKind,
    TerminalSize, Writer,
};
use tokio::sync::broadcast;

use super::world::{Container, Daemon, State, World};
use super::{Flavor, Inside, Link, LinkState, TrueRequest, kernel};
use crate::backend::{
    self, Backend, ContainerConfig, Delivery, Label, Labels, Launch, Listed, Pong, RuntimeEvent,
    RuntimeInfo, Snapshot, Spawned, SpawnedProcess, Task,
};

/// How long a request, and then its reply, is on its way.
const LATENCY: Duration = Duration::from_millis(1);
/// It takes every field of a profile, so that a gateway's own spec runs here. It enforces none.
static FIELDS: LazyLock<Vec<&str>> =
    LazyLock::new(|| [backend::FIELDS_0_1, &["no_user_namespaces"]].concat());
const STREAM_BUFFER: usize = 1024;

/// The [`Backend`] of a [`Simulation`](super::Simulation).
pub struct MemoryBackend {
    world: Arc<World>,
    link: Link,
}

impl std::fmt::Debug for MemoryBackend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MemoryBackend").field("flavor", &self.world.flavor).finish_non_exhaustive()
    }
}

fn unreachable(why: &str) -> Error {
    Error::new(ErrorKind::Unreachable, format!("the simulated daemon {why}"))
}

impl MemoryBackend {
    pub(super) fn new(world: Arc<World>, link: Link) -> Self {
        Self { world, link }
    }

    async fn connect(&self) -> Result<()> {
        tokio::time::sleep(LATENCY).await;
        let hangs = self.link.state() == LinkState::HangsWhileDown;
        self.world
            .until(|state| state.daemon == Daemon::Up || !hangs && state.daemon != Daemon::Opening)
            .await;
        self.world
            .read(|state| state.daemon == Daemon::Up)
            .then_some(())
            .ok_or_else(|| unreachable("is down"))
    }

    async fn query<T>(&self, query: impl FnOnce(&State) -> T) -> Result<T> {
        self.connect().await?;
        let answer = self.world.read(query);
        tokio::time::sleep(LATENCY + self.link.delay()).await;
        Ok(answer)
    }

    async fn act<T>(&self, act: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let caught = self.link.catches();
        if caught == Some(false) {
            self.link.hold().await;
        }
        self.connect().await?;
        let outcome = self.world.change(act);
        if caught == Some(true) {
            self.link.hold().await;
        }
        tokio::time::sleep(LATENCY + self.link.delay()).await;
        outcome
    }

    async fn events_flow(link: &Link) -> Result<()> {
        link.until(|state| *state != LinkState::EventsStalled).await;
        if link.state() == LinkState::EventsCut {
            Err(unreachable("dropped its events"))
        } else {
            Ok(())
        }
    }
}

#[async_trait]
impl Backend for MemoryBackend {
    fn name(&self) -> &str {
        "memory"
    }

    fn endpoint(&self) -> String {
        "memory (a simulation)".to_owned()
    }

    fn fields(&self) -> &[&str] {
        &FIELDS
    }

    async fn info(&self) -> Result<RuntimeInfo> {
        self.connect().await?;
        let mut info = RuntimeInfo::new(format!("simulated {:?}", self.world.flavor), "simulation");
        (info.traits, info.simulated, info.kernel) =
            (self.world.flavor.traits(), true, Some(kernel::RELEASE.to_owned()));
        info.capabilities.extend([
            Capability::Pause,
            Capability::Exec,
            Capability::Volumes,
            Capability::Networks,
        ]);
        Ok(info)
    }

    async fn ping(&self) -> Result<Pong> {
        self.query(|state| Pong::new(Some(state.instance.to_string()), None)).await
    }

    async fn create(&self, config: &ContainerConfig) -> Result<ContainerId> {
        self.act(|state| {
            let (image, files) =
                (&config.spec.image, state.images.get(&config.spec.image).cloned());
            if files.is_none() && !self.world.workloads.has_image(image) {
                return Err(backend::image_not_found(image));
            }
            state.serial += 1;
            let id = ContainerId::new(format!("simulated-{:06}", state.serial));
            let task = if self.world.flavor == Flavor::Containerd {
                Task::Missing
            } else {
                Task::NotStarted
            };
            let belief = Snapshot::new(task, config.labels.clone());
            // It goes by the name alone, like a backend that is older than `image_id`.
            let image_id = self.world.workloads.image_id(image);
            let config = ContainerConfig { image_id, ..config.clone() };
            let container =
                Container { config, files: files.unwrap_or_default(), belief, pid: None };
            state.containers.insert(id.clone(), container);
            Ok(id)
        })
        .await
    }

    async fn start(&self, id: &ContainerId) -> Result<()> {
        self.act(|state| {
            let idle = state.containers.get(id).filter(|c| !c.belief.task.is_alive());
            match idle.and_then(|c| self.world.workloads.start_error(&c.config.spec, &c.files)) {
                Some(why) => Err(Error::new(ErrorKind::StartFailed, why)),
                None => self.world.start(state, id),
            }
        })
        .await
    }

    async fn signal(&self, id: &ContainerId, signal: Signal) -> Result<Delivery> {
        let number = self.world.change(|state| {
            let (container, began) = (id.clone(), tokio::time::Instant::now());
            state.requests.push(TrueRequest { container, signal, began, answered: None });
            state.requests.len() - 1
        });
        let (request, reply) = match self.link.state() {
            LinkState::SignalsDelayed { request, reply } => (request, reply),
            _ => Default::default(),
        };
        let (runtime, id) = (Self::new(self.world.clone(), self.link.clone()), id.clone());
        // A request is on its way whatever becomes of its sender.
        let sent = tokio::spawn(async move {
            tokio::time::sleep(request).await;
            let sent =
                runtime.act(|state| Ok(runtime.world.signal(state, &id, signal, None))).await;
            tokio::time::sleep(reply).await;
            sent
        });
        let sent = sent.await.map_err(|error| Error::runtime(error.to_string()))?;
        let now = tokio::time::Instant::now();
        self.world.change(|state| state.requests[number].answered = Some(now));
        Ok(if sent? { Delivery::Sent } else { Delivery::NotRunning })
    }

    async fn remove(&self, id: &ContainerId) -> Result<()> {
        self.act(|state| {
            self.world.remove(state, id, None);
            Ok(())
        })
        .await
    }

    async fn inspect(&self, id: &ContainerId) -> Result<Option<Snapshot>> {
        self.link.until(|state| !matches!(state, LinkState::RepliesHeld(held) if held == id)).await;
        if matches!(self.link.state(), LinkState::RepliesGarbled(garbled) if garbled == *id) {
            return Err(Error::runtime("the simulated reply makes no sense"));
        }
        let snapshot = |container: &Container| Snapshot {
            image_id: container.config.image_id.clone(),
            ..container.belief.clone()
        };
        self.query(|state| state.containers.get(id).map(snapshot)).await
    }

    async fn list(&self, (key, value): Label<'_>) -> Result<Vec<Listed>> {
        self.query(|state| {
            let beliefs = state.containers.iter().map(|(id, container)| (id, &container.belief));
            let labelled = beliefs
                .filter(|(_, belief)| belief.labels.get(key).is_some_and(|has| has == value));
            labelled
                .map(|(id, c)| Listed::new(id.clone(), c.labels.clone(), c.task == Task::Running))
                .collect()
        })
        .await
    }

    async fn events(&self, _: Label<'_>) -> Result<BoxStream<'static, Result<RuntimeEvent>>> {
        self.connect().await?;
        let subscribe = |state: &mut State| {
            state.stream.get_or_insert_with(|| broadcast::Sender::new(STREAM_BUFFER)).subscribe()
        };
        let events = stream::unfold(self.world.change(subscribe), |mut events| async {
            events.recv().await.ok().map(|event| (event, events))
        });
        let (link, cut) = (self.link.clone(), self.link.clone());
        let mut dice = None;
        let deliveries = events.flat_map(move |event| {
            let delays = match link.state() {
                LinkState::EventsShuffled(seed) => {
                    let dice = dice.get_or_insert_with(|| fastrand::Rng::with_seed(seed));
                    (0..dice.u8(0..3)).map(|_| Duration::from_millis(1 << dice.u8(0..13))).collect()
                }
                _ => vec![link.delay()],
            };
            let link = link.clone();
            stream::iter(delays).map(move |delay| {
                let (event, link) = (event.clone(), link.clone());
                async move {
                    if !delay.is_zero() {
                        tokio::time::sleep(delay).await;
                    }
                    Self::events_flow(&link).await.map(|()| event)
                }
                .boxed()
            })
        });
        let is_cut = async move { cut.until(|state| *state == LinkState::EventsCut).await };
        Ok(deliveries.buffer_unordered(STREAM_BUFFER).take_until(is_cut).boxed())
    }

    async fn recent_events(&self, id: &ContainerId) -> Result<Vec<RuntimeEvent>> {
        if self.world.flavor == Flavor::Containerd {
            return Ok(Vec::new());
        }
        Self::events_flow(&self.link).await?;
        if let LinkState::ReplaysSlow(delay) = self.link.state() {
            tokio::time::sleep(delay).await;
        }
        self.query(|state| state.log.get(id).cloned().unwrap_or_default()).await
    }

    async fn set_paused(&self, id: &ContainerId, paused: bool) -> Result<()> {
        self.act(|state| self.world.set_paused(state, id, paused)).await
    }

    async fn spawn(&self, id: &ContainerId, request: &ExecRequest) -> Result<Spawned> {
        self.connect().await?;
        self.world.change(|state| {
            let found = state.live_pid(id).zip(state.containers.get_mut(id));
            let (pid, container) =
                found.ok_or_else(|| Error::runtime(format!("{id} is not running")))?;
            let mut inside = Inside {
                spec: &container.config.spec,
                own: &mut container.files,
                mounted: &mut state.mounted,
                namespaces: &state.processes[pid as usize - 1].namespaces,
            };
            let (code, output) = self.world.workloads.exec(&request.command, &mut inside).unzip();
            let output = match output {
                Some(bytes) => stream::iter([Ok(Output::new(StreamKind::Stdout, bytes))]).boxed(),
                None => stream::pending().boxed(),
            };
            let stdin = request.stdin.then(|| Box::pin(tokio::io::sink()) as Writer);
            Ok(Spawned::new(stdin, output, Finished(code)))
        })
    }

    async fn inspect_volume(&self, name: &str) -> Result<Option<Labels>> {
        self.query(|state| state.volumes.get(name).cloned()).await
    }

    async fn create_volume(&self, name: &str, (key, value): Label<'_>) -> Result<()> {
        self.act(|state| {
            state
                .volumes
                .entry(name.to_owned())
                .or_insert_with(|| Labels::from([(key.to_owned(), value.to_owned())]));
            Ok(())
        })
        .await
    }

    async fn remove_volume(&self, name: &str) -> Result<()> {
        self.act(|state| {
            let mut mounts =
                state.containers.values().flat_map(|container| &container.config.spec.volumes);
            if mounts.any(|mount| mount.volume_name() == Some(name)) {
                return Err(Error::new(
                    ErrorKind::Conflict,
                    format!("the volume {name} is in use"),
                ));
            }
            state.volumes.remove(name);
            state.mounted.retain(|path, _| path.split('/').next() != Some(name));
            Ok(())
        })
        .await
    }

    async fn preserve(&self, id: &ContainerId) -> Result<Option<String>> {
        self.act(|state| {
            let image = format!("{}:{id}", backend::PRESERVED_IMAGES);
            let files = state.containers.get(id).map(|container| container.files.clone());
            Ok(files.map(|files| state.images.insert(image.clone(), files)).map(|_| image))
        })
        .await
    }

    async fn inspect_launch(&self, id: &ContainerId) -> Result<Launch> {
        let spec = self
            .query(|state| state.containers.get(id).map(|container| container.config.spec.clone()))
            .await?;
        let spec = spec.ok_or_else(|| Error::runtime(format!("{id} is gone")))?;
        Ok(Launch {
            argv: spec.entrypoint.into_iter().chain(spec.command).flatten().collect(),
            env: spec.env,
            ..Launch::new(Vec::new(), [])
        })
    }
}

/// A command whose code is known from its start, or that never ends.
struct Finished(Option<i32>);

#[async_trait]
impl SpawnedProcess for Finished {
    async fn wait(&self) -> Result<Option<i32>> {
        if self.0.is_none() {
            std::future::pending::<()>().await;
        }
        Ok(self.0)
    }

    async fn pid(&self) -> Result<Option<u32>> {
        Ok(None)
    }

    async fn resize(&self, _: TerminalSize) -> Result<()> {
        Ok(())
    }
}
