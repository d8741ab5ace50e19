//! The conformance suite's view of the in-memory simulation.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail};
use async_trait::async_trait;
use sandbox_driver::memory::{
    Flavor, Inside, Link, LinkState, MemoryBackend, Program, Simulation, Workloads,
};
use sandbox_driver::{
    ContainerId, ContainerSpec, Driver, DriverConfig, SandboxDriver, Signal, WitnessSource,
};
use sandbox_driver_conformance::puppet::{self, Act};
use sandbox_driver_conformance::{Behaviour, Fault, FoundContainer, Harness, LinkFault, Setup};

use crate::sync::lock;
use crate::{IMAGE, drivers};

/// A harness on a **simulated** runtime. It needs no root, and shows nothing about a real one.
#[derive(Debug)]
pub struct Simulated {
    flavor: Flavor,
    simulation: Mutex<Simulation>,
    link: Link,
    drivers: drivers::Drivers,
}

/// The puppet's script, imitated.
struct Puppets;

impl Workloads for Puppets {
    fn has_image(&self, image: &str) -> bool {
        image == IMAGE
    }

    fn program(&self, spec: &ContainerSpec) -> Option<Program> {
        let mut program = Program::default();
        match spec.command.iter().flatten().map(String::as_str).collect::<Vec<_>>()[..] {
            [] | [puppet::PATH, "graceful"] => {}
            [puppet::PATH, "stubborn" | "hang"] => program.on_term = None,
            [puppet::PATH, "server"] => program.ports = [puppet::PORT].into(),
            [puppet::PATH, "exit", code] => {
                program.exits = Some((code.parse().ok()?, Duration::ZERO))
            }
            _ => return None,
        }
        Some(program)
    }

    fn exec(&self, command: &[String], inside: &mut Inside<'_>) -> Option<(i32, Vec<u8>)> {
        let output = match command.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            [puppet::PATH, "write", file, text] => {
                inside.write(file, text.as_bytes()).then(Vec::new)
            }
            [puppet::PATH, "read", file] => inside.read(file),
            [puppet::PATH, "namespace", kind] => {
                kind.parse().ok().map(|kind| inside.namespace(kind).to_string().into())
            }
            [puppet::PATH, "exit", code] => return Some((code.parse().unwrap_or(2), Vec::new())),
            [puppet::PATH, "hang"] => return None,
            _ => return Some((127, Vec::new())),
        };
        Some(output.map_or((1, Vec::new()), |output| (0, output)))
    }
}

impl Simulated {
    /// The harness's name in reports.
    pub const NAME: &'static str = "memory (simulated)";

    /// A harness whose runtime behaves like `flavor`.
    pub fn new(flavor: Flavor) -> Self {
        Self {
            flavor,
            simulation: Mutex::new(Simulation::with_workloads(flavor, Puppets)),
            link: Link::default(),
            drivers: drivers::Drivers::default(),
        }
    }

    /// Has its drivers' witness do without these sources. Without `pidfd_info` it is as on a
    /// kernel before 6.15.
    #[must_use]
    pub fn witness_without(mut self, sources: impl IntoIterator<Item = WitnessSource>) -> Self {
        self.drivers.witness_without.extend(sources);
        self
    }

    /// What [`open`](Harness::open) opens, for a test that wraps the driver or uses its backend.
    pub async fn driver(&self, setup: &Setup) -> Result<Driver<MemoryBackend>> {
        let link = if setup.faulty_link { self.link.clone() } else { Link::default() };
        let config =
            drivers::configure(DriverConfig::new(setup.state.to_string()), &self.drivers, setup);
        Ok(self.simulation().driver_through(&link, config).await?)
    }

    fn simulation(&self) -> Simulation {
        lock(&self.simulation).clone()
    }

    fn tell(&self, id: &ContainerId, act: Act) -> Result<()> {
        let simulation = self.simulation();
        if !simulation.containers().iter().any(|found| found.id == *id && found.running) {
            bail!("the puppet in {id} is not running");
        }
        match act {
            Act::Nothing => {}
            Act::Exit(code) => simulation.exit(id, code),
            Act::Crash => simulation.signal_task(id, Signal::SEGV),
            Act::Hog | Act::ChildHog => simulation.oom(id, act == Act::ChildHog),
            Act::ChildHogThenExit => {
                simulation.oom(id, true);
                simulation.exit(id, 0);
            }
            Act::Listen | Act::Deafen => {
                simulation.set_listening(id, puppet::PORT, act == Act::Listen)
            }
            other => bail!("the simulation cannot imitate {other:?}"),
        }
        Ok(())
    }
}

fn link_state(fault: LinkFault) -> Result<LinkState> {
    Ok(match fault {
        LinkFault::None => LinkState::Sound,
        LinkFault::CutEvents => LinkState::EventsCut,
        LinkFault::StallEvents => LinkState::EventsStalled,
        LinkFault::HoldReplies(id) => LinkState::RepliesHeld(id),
        LinkFault::UnknownState(id) | LinkFault::NullState(id) => LinkState::RepliesGarbled(id),
        LinkFault::HangWhileDown => LinkState::HangsWhileDown,
        LinkFault::HoldChange { skip, applied } => LinkState::ChangeHeld { skip, applied },
        LinkFault::SlowReplies(delay) => LinkState::Slow(delay),
        LinkFault::SlowSignals(delay) => LinkState::SignalsDelayed { request: delay, reply: delay },
        other => bail!("the simulation cannot imitate {other:?}"),
    })
}

#[async_trait]
impl Harness for Simulated {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn behaviour(&self) -> Behaviour {
        let mut behaviour = Behaviour::default();
        behaviour.restart_ends_tasks = self.flavor.traits().restart_ends_tasks;
        behaviour.kills_orphans = self.flavor.traits().kills_orphans;
        behaviour.signals_through_monitor = self.flavor != Flavor::Podman;
        behaviour
    }

    fn image(&self) -> &str {
        IMAGE
    }

    async fn open(&self, setup: &Setup) -> Result<Arc<dyn SandboxDriver>> {
        Ok(Arc::new(self.driver(setup).await?))
    }

    fn supervise(&self, driver: Arc<dyn SandboxDriver>, delay: Duration) -> drivers::Supervising {
        drivers::supervise(driver, delay)
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        let simulation = self.simulation();
        match fault {
            Fault::Tell(id, act) => self.tell(&id, act)?,
            Fault::Start(id) => simulation.start(&id)?,
            Fault::Stop(id, grace) => simulation.stop(&id, grace).await,
            Fault::Restart(id) => simulation.restart(&id, Duration::from_secs(10)).await?,
            Fault::Kill(id) => simulation.kill(&id, Signal::KILL),
            Fault::Hangup(id) => simulation.kill(&id, Signal::HUP),
            Fault::Pause(id, paused) => simulation.set_paused(&id, paused)?,
            Fault::Remove(id) => simulation.remove(&id),
            Fault::Impostor(id) => simulation.impersonate(&id)?,
            Fault::KillTask(id) => simulation.signal_task(&id, Signal::KILL),
            Fault::DeleteTask(id) => simulation.delete_task(&id),
            Fault::KillUnderInit(id) => simulation.kill_under_init(&id),
            Fault::KillMonitor(id) => simulation.kill_monitor(&id),
            Fault::StopDaemon => simulation.stop_daemon().await,
            Fault::CrashDaemon => simulation.crash_daemon(),
            Fault::StartDaemon => simulation.start_daemon().await,
            Fault::PowerLoss(_) => simulation.lose_power(false),
            Fault::NewBoot => simulation.change_boot_id(),
            Fault::FreezeDrivers(frozen) => self.drivers.freezer.set_frozen(frozen),
            Fault::Link(fault) => self.link.set(link_state(fault)?),
            other => bail!("the simulation cannot inject {other:?}"),
        }
        Ok(())
    }

    fn has_load_faults(&self) -> bool {
        true
    }

    fn is_holding(&self) -> bool {
        self.link.is_holding()
    }

    async fn containers(&self) -> Result<Vec<FoundContainer>> {
        let found = self.simulation().containers().into_iter();
        Ok(found.map(|found| FoundContainer::new(found.id, found.labels, found.running)).collect())
    }

    async fn reset(&self) -> Result<()> {
        self.drivers.freezer.set_frozen(false);
        self.link.set(LinkState::Sound);
        *lock(&self.simulation) = Simulation::with_workloads(self.flavor, Puppets);
        Ok(())
    }
}
