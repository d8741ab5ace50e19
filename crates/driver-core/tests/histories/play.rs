//! One history: random operations, faults and driver restarts, and then calm.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use futures::StreamExt;
use jiff::SignedDuration;
use sandbox_driver_api::*;
use sandbox_driver_core::DriverConfig;
use sandbox_driver_core::memory::{Flavor, Link, LinkState, Program, Simulation, Workloads};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::oracle::{Oracle, Tally};

const NAME: &str = "web";
const GRACE: Duration = Duration::from_secs(3);
/// The time between steps, in milliseconds: from a race to long enough for everything to settle.
const PAUSES: [u64; 8] = [0, 3, 40, 300, 1200, 4000, 4000, 12_000];

/// A command's only word says how it takes SIGTERM.
struct Tempers;

impl Workloads for Tempers {
    fn program(&self, spec: &ContainerSpec) -> Option<Program> {
        let mut program = Program::default();
        match spec.command.as_ref().map(|words| words[0].as_str()) {
            Some("stubborn") => program.on_term = None,
            Some("slow") => program.on_term = Some((0, Duration::from_millis(2500))),
            _ => {}
        }
        Some(program)
    }
}

struct History {
    dice: Rng,
    simulation: Simulation,
    link: Link,
    witness: bool,
    spec: SandboxSpec,
    driver: Option<Arc<dyn SandboxDriver>>,
    /// The recorder and the calls in flight, which all go with the driver.
    calls: JoinSet<()>,
    /// Other clients' calls in flight.
    others: JoinSet<()>,
    daemon_up: bool,
    oracle: Arc<Mutex<Oracle>>,
}

fn random_spec(dice: &mut Rng) -> SandboxSpec {
    let container = |dice: &mut Rng| {
        let mut spec =
            ContainerSpec::new("image").command([["prompt", "slow", "stubborn"][dice.usize(..3)]]);
        spec.memory = dice.bool().then(|| ByteSize::mib(64));
        spec
    };
    let spec = SandboxSpec::new(NAME, container(dice));
    match dice.u8(..6) {
        0 => spec.anchor(AnchorSpec::default()),
        1 => spec.anchor(AnchorSpec::default().share(Namespace::ALL.iter().copied())),
        2 => spec.container(container(dice).name("side")),
        _ => spec,
    }
}

pub(crate) async fn history(flavor: Flavor, seed: u64, tally: &mut Tally) {
    fastrand::seed(seed);
    let mut dice = Rng::with_seed(seed);
    let (spec, witness) = (random_spec(&mut dice), dice.u8(..3) > 0);
    let tempers: Vec<_> = spec.containers.iter().map(|c| (&c.command, c.memory)).collect();
    let title =
        format!("seed {seed}, {flavor:?}, witness {witness}, {tempers:?}, {:?}", spec.anchor);
    let oracle = Oracle::new(title, flavor, witness);
    let mut history = History {
        simulation: Simulation::with_workloads(flavor, Tempers),
        link: Link::default(),
        driver: None,
        calls: JoinSet::new(),
        others: JoinSet::new(),
        daemon_up: true,
        oracle: Arc::new(Mutex::new(oracle)),
        dice,
        witness,
        spec,
    };
    history.open().await.run(history.spec.clone()).await.expect("the first run");
    for _ in 0..history.dice.u8(4..14) {
        sleep(Duration::from_millis(PAUSES[history.dice.usize(..PAUSES.len())])).await;
        history.step(flavor).await;
    }
    history.calm_down(tally).await;
}

impl History {
    fn oracle(&self) -> MutexGuard<'_, Oracle> {
        self.oracle.lock().expect("no panic")
    }

    fn log(&self, step: impl std::fmt::Display) {
        self.oracle().log(step);
    }

    async fn open(&mut self) -> Arc<dyn SandboxDriver> {
        if self.driver.is_none() {
            let mut config = DriverConfig::new("state");
            config.witness = self.witness;
            let driver =
                self.simulation.driver_through(&self.link, config).await.expect("a known runtime");
            let (mut events, oracle) =
                (driver.watch().await.expect("a watch"), self.oracle.clone());
            self.calls.spawn(async move {
                while let Some(event) = events.next().await {
                    oracle.lock().expect("no panic").see(event);
                }
            });
            self.driver = Some(Arc::new(driver));
            self.oracle().driver_opened();
        }
        self.driver.clone().expect("a driver")
    }

    async fn close(&mut self) {
        while self.calls.try_join_next().is_some() {}
        self.oracle().driver_died(self.calls.len() > 1);
        self.calls.shutdown().await;
        self.driver = None;
    }

    async fn step(&mut self, flavor: Flavor) {
        match self.dice.u8(..20) {
            0..5 => self.operate().await,
            5..13 => self.strike(flavor),
            13..15 if self.daemon_up => {
                let crash = self.dice.bool();
                self.log(if crash { "the daemon crashes" } else { "the daemon stops" });
                self.oracle().daemon_lost();
                if crash {
                    self.simulation.crash_daemon()
                } else {
                    self.simulation.stop_daemon().await
                }
                self.daemon_up = false;
            }
            13..15 => self.start_daemon().await,
            15 | 16 if self.driver.is_some() => {
                self.log("the driver dies");
                self.close().await;
            }
            15 | 16 => {
                self.log("a driver opens");
                self.open().await;
            }
            17 => {
                let states = [
                    LinkState::EventsShuffled(self.dice.u64(..)),
                    LinkState::EventsCut,
                    LinkState::EventsStalled,
                ];
                let state =
                    [&states[..1], &states[..], &[LinkState::HangsWhileDown, LinkState::Sound]]
                        .concat();
                let state = state[self.dice.usize(..state.len())].clone();
                self.log(format!("the link is {state:?}"));
                self.link.set(state);
            }
            18 => {
                let step = SignedDuration::from_millis(
                    [-500, -4000, -3_600_000, 90_000][self.dice.usize(..4)],
                );
                self.log(format!("the clock steps by {step:#}"));
                self.simulation.step_clock(step);
            }
            _ => {
                let reboot = self.dice.bool();
                self.log(format!("the power is lost, reboot {reboot}"));
                if reboot {
                    self.close().await;
                }
                self.others.shutdown().await;
                if self.daemon_up {
                    self.oracle().daemon_lost();
                }
                self.simulation.lose_power(reboot);
                self.daemon_up = false;
            }
        }
        if !self.daemon_up && self.dice.u8(..3) == 0 {
            self.start_daemon().await;
        }
    }

    async fn start_daemon(&mut self) {
        self.log("the daemon starts");
        self.simulation.start_daemon().await;
        self.daemon_up = true;
    }

    /// Starts a call of the driver's, and leaves it in flight.
    async fn operate(&mut self) {
        let (driver, spec, oracle) = (self.open().await, self.spec.clone(), self.oracle.clone());
        let names = [
            "start", "start", "recover", "recover", "stop", "restart", "kill", "hangup", "replace",
            "pause",
        ];
        let call = names[self.dice.usize(..names.len())];
        self.log(call);
        self.calls.spawn(async move {
            let stop = StopOptions::default().grace(GRACE);
            let outcome = match call {
                "start" => driver.start(NAME).await,
                "recover" => driver.recover(NAME, RecoverOptions::default().grace(GRACE)).await,
                "stop" => driver.stop(NAME, stop).await,
                "restart" => driver.restart(NAME, stop).await,
                "kill" => driver.kill(NAME, KillOptions::default()).await,
                "hangup" => driver.kill(NAME, KillOptions::default().signal(Signal::HUP)).await,
                "replace" => driver.replace(spec, ReplaceOptions::default().grace(GRACE)).await,
                _ => driver.pause(NAME).await,
            };
            oracle
                .lock()
                .expect("no panic")
                .log(format!("{call} gave {:?}", outcome.map(|status| status.phase)));
        });
    }

    /// Does something to one container behind the driver's back.
    fn strike(&mut self, flavor: Flavor) {
        let containers = self.simulation.containers();
        let Some(target) = self.dice.choice(&containers) else { return };
        let (simulation, id) = (self.simulation.clone(), target.id.clone());
        let limited = self.spec.containers.iter().any(|container| {
            container.memory.is_some()
                && target.labels.get("sandbox-driver.member") == Some(&container.name)
        });
        let faults = ["exit", "exit", "sigkill", "segv", "oom", "child oom", "monitor"];
        let requests = ["stop", "restart", "kill", "hangup", "start", "start", "remove"];
        let choices = if self.daemon_up { [faults, requests].concat() } else { faults.to_vec() };
        let (fault, code) =
            (choices[self.dice.usize(..choices.len())], [0, 7, 137, 143][self.dice.usize(..4)]);
        self.log(format!("{fault} ({code}) on {id}"));
        match fault {
            "exit" => simulation.exit(&id, code),
            "sigkill" => simulation.signal_task(&id, Signal::KILL),
            "segv" => simulation.signal_task(&id, Signal::SEGV),
            "oom" | "child oom" if limited => simulation.oom(&id, fault != "oom"),
            // Without a witness, nothing ever shows a death to such a runtime.
            "monitor" if self.witness || flavor != Flavor::Podman => simulation.kill_monitor(&id),
            "stop" => _ = self.others.spawn(async move { simulation.stop(&id, GRACE).await }),
            "restart" => {
                _ = self.others.spawn(async move { drop(simulation.restart(&id, GRACE).await) })
            }
            "kill" => simulation.kill(&id, Signal::KILL),
            "hangup" => simulation.kill(&id, Signal::HUP),
            "start" => drop(simulation.start(&id)),
            "remove" => simulation.remove(&id),
            _ => {}
        }
    }

    /// Ends the faults, and checks that the driver comes to the truth and can still do its job.
    async fn calm_down(mut self, tally: &mut Tally) {
        self.log("the faults end");
        self.link.set(LinkState::Sound);
        self.start_daemon().await;
        let driver = self.open().await;
        while self.calls.len() > 1 {
            self.calls.join_next().await;
        }
        // Long enough for other clients to finish, and then for a relist.
        sleep(Duration::from_secs(20)).await;
        self.oracle().check_converged(&self.simulation);

        let recovered = driver.recover(NAME, RecoverOptions::default().grace(GRACE)).await;
        let history = driver.history(NAME).await.expect("a history");
        let deleted = driver.delete(NAME, DeleteOptions::default()).await;
        let swept = driver.gc(GcOptions::default()).await;
        let mut oracle = self.oracle();
        oracle.check_causes(&self.simulation, &history, tally);
        let ready = recovered.as_ref().is_ok_and(|status| status.ready);
        oracle.require(ready || oracle.is_blind(), format!("recover gave {recovered:?}"));
        let clean = deleted.is_ok() && swept.is_ok() && self.simulation.containers().is_empty();
        oracle.require(clean || oracle.is_blind(), format!("delete gave {deleted:?}"));
    }
}
