//! The simulated kernel, as a witness.

use std::io;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use sandbox_driver_api::{Namespace, Signal};
use tokio::io::AsyncWriteExt;

use super::world::{State, World};
use crate::clock::{Clock, ms};
use crate::lock;
use crate::model::{KernelDeath, MonitorDeath, Order, Process, Proof, Sighting};
use crate::witness::{Abilities, Candidate, Connection, Gone, Hold, Kernel, Refusal};

pub(super) const RELEASE: &str = "simulated";
const LINGER: std::time::Duration = std::time::Duration::from_millis(500);

pub(super) struct Simulated {
    world: Arc<World>,
    abilities: Abilities,
}

struct Held {
    world: Arc<World>,
    proof: Proof,
    last: Mutex<Option<Sighting>>,
}

impl Simulated {
    pub(super) fn new(world: Arc<World>) -> Self {
        Self {
            world,
            abilities: Abilities { release: Some(RELEASE.to_owned()), ..Abilities::default() },
        }
    }

    fn proof(&self, pid: u32, monitored: bool) -> Proof {
        let task = Process { pid, started: pid.into() };
        Proof {
            task,
            monitor: monitored.then_some(task),
            boot: self.world.now().boot,
            pid_namespace: 0,
        }
    }

    fn hold(&self, proof: Proof) -> Arc<dyn Hold> {
        Arc::new(Held { world: self.world.clone(), proof, last: Mutex::default() })
    }

    fn gone(&self, proof: Proof) -> Arc<dyn Hold> {
        let at = self.world.now();
        let orphaned =
            self.world.read(|state| process(state, proof.task.pid).monitor_end.is_some());
        Arc::new(Gone(Sighting::found_dead(proof, orphaned, at)))
    }
}

fn process(state: &State, pid: u32) -> &super::world::Process {
    &state.processes[pid as usize - 1]
}

#[async_trait]
impl Kernel for Simulated {
    fn abilities(&self) -> &Abilities {
        &self.abilities
    }

    fn attach(&self, task: &Candidate<'_>) -> Result<Arc<dyn Hold>, Refusal> {
        let monitored = self.world.read(|state| {
            let alive = state.live_pid(task.container) == Some(task.pid);
            alive.then(|| process(state, task.pid).monitor_end.is_none())
        });
        Ok(self.hold(self.proof(task.pid, monitored.ok_or(Refusal::NoSuchProcess)?)))
    }

    fn reattach(&self, proof: &Proof, _: &Candidate<'_>) -> Option<Arc<dyn Hold>> {
        let boot = self.world.now().boot;
        let alive = self.world.read(|state| {
            let found = process(state, proof.task.pid);
            found.end.is_none() && found.boot == boot
        });
        Some(if alive { self.hold(*proof) } else { self.gone(*proof) })
    }

    fn missed(&self, pid: u32) -> Arc<dyn Hold> {
        self.gone(self.proof(pid, false))
    }

    fn kill_command(&self, _: &Candidate<'_>, _: &str) -> bool {
        false
    }

    async fn dial(
        &self,
        task: &Candidate<'_>,
        port: u16,
    ) -> Result<io::Result<Connection>, Refusal> {
        let listening = self.world.read(|state| {
            let network =
                process(state, state.live_pid(task.container)?).namespaces[&Namespace::Net];
            let mut neighbours =
                state.processes.iter().filter(|other| other.namespaces[&Namespace::Net] == network);
            Some(neighbours.any(|other| other.end.is_none() && other.ports.contains(&port)))
        });
        if !listening.ok_or(Refusal::NoSuchProcess)? {
            return Ok(Err(io::ErrorKind::ConnectionRefused.into()));
        }
        let (client, mut server) = tokio::io::duplex(4096);
        tokio::spawn(async move {
            server.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            tokio::io::copy(&mut server, &mut tokio::io::sink()).await
        });
        Ok(Ok(Box::new(client)))
    }
}

impl Held {
    fn sighting(&self, state: &State) -> Sighting {
        let (task, now) = (process(state, self.proof.task.pid), self.world.now());
        let monitor_end = task.monitor_end.filter(|_| self.proof.monitor.is_some());
        let death = task.end.map(|end| KernelDeath {
            at: end.at,
            prompt: true,
            wait: Some(end.status),
            wait_expected: true,
            oom: Some(end.oom),
            monitor_lingered: self.proof.monitor.is_some()
                && monitor_end.map_or(now, |(at, _)| at).since(end.at) >= ms(500),
        });
        let monitor_death = monitor_end.map(|(at, killed)| {
            let order = match task.end.map(|end| at.tick.cmp(&end.at.tick)) {
                None | Some(std::cmp::Ordering::Less) => Order::Before,
                Some(std::cmp::Ordering::Equal) => Order::Unknown,
                Some(std::cmp::Ordering::Greater) => Order::After,
            };
            MonitorDeath { at, order, killed: Some(killed) }
        });
        Sighting {
            death,
            monitor_death,
            survived_ooms: Some(task.survived_ooms),
            ..Sighting::new(self.proof)
        }
    }
}

#[async_trait]
impl Hold for Held {
    fn read(&self) -> Sighting {
        self.world.read(|state| self.sighting(state))
    }

    async fn changed(&self) -> bool {
        let last = lock(&self.last).unwrap_or(Sighting::new(self.proof));
        let pid = self.proof.task.pid;
        let mut touched = self.world.read(|state| process(state, pid).touched.subscribe());
        let differs = async { while self.read() == last && touched.changed().await.is_ok() {} };
        match last.death {
            Some(death)
                if death.monitor_lingered
                    || last.monitor_death.is_some()
                    || self.proof.monitor.is_none() =>
            {
                return false;
            }
            Some(_) => drop(tokio::time::timeout(LINGER, differs).await),
            None => differs.await,
        }
        *lock(&self.last) = Some(self.read());
        true
    }

    fn signal(&self, signal: Signal) -> bool {
        self.world.change(|state| {
            let alive = process(state, self.proof.task.pid).end.is_none();
            if alive {
                self.world.deliver(state, self.proof.task.pid, signal, None);
            }
            alive
        })
    }
}
