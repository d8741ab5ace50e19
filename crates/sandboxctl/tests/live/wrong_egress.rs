//! Proof that the egress scenarios can fail: drivers with one mistake each, on a real runtime.

use std::sync::Arc;

use anyhow::{Context, ensure};
use sandbox_driver::*;
use sandbox_driver_conformance::{
    Behaviour, Fault, FoundContainer, Harness, Host, Outcome, Outside, Setup, run, scenarios,
};
use sandbox_driver_testbed::Testbed;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mistake {
    /// Its rules cover IPv4 alone.
    NoIpv6,
    /// An allowed address is open on every port.
    NoPorts,
    /// It puts rules in the sandbox's own namespace once it has started it, where a restart loses them.
    Late,
}

struct WrongHarness(Arc<Testbed>, Mistake);

#[async_trait]
impl Harness for WrongHarness {
    fn name(&self) -> &str {
        "wrong"
    }

    fn behaviour(&self) -> Behaviour {
        self.0.behaviour()
    }

    fn image(&self) -> &str {
        self.0.image()
    }

    async fn open(&self, setup: &Setup) -> anyhow::Result<Arc<dyn SandboxDriver>> {
        Ok(Arc::new(Wrong {
            right: self.0.open(setup).await?,
            mistake: self.1,
            testbed: self.0.clone(),
        }))
    }

    async fn inject(&self, fault: Fault) -> anyhow::Result<()> {
        self.0.inject(fault).await
    }

    async fn containers(&self) -> anyhow::Result<Vec<FoundContainer>> {
        self.0.containers().await
    }

    async fn reset(&self) -> anyhow::Result<()> {
        self.0.reset().await
    }

    fn host(&self) -> Option<Host> {
        self.0.host()
    }

    async fn outside(&self) -> anyhow::Result<Outside> {
        self.0.outside().await
    }
}

#[derive(Debug)]
struct Wrong {
    right: Arc<dyn SandboxDriver>,
    mistake: Mistake,
    testbed: Arc<Testbed>,
}

#[async_trait]
impl SandboxDriver for Wrong {
    async fn create(&self, mut spec: SandboxSpec) -> Result<Status> {
        match self.mistake {
            Mistake::NoIpv6 if spec.egress.is_some() => spec.egress_allow.push("::/0".parse()?),
            Mistake::NoIpv6 => {}
            Mistake::NoPorts => {
                for rule in &mut spec.egress_allow {
                    *rule = rule.address().to_string().parse()?;
                }
            }
            Mistake::Late => {
                spec.labels.extend(spec.egress.take().map(|own| ("egress".into(), own.to_string())))
            }
        }
        self.right.create(spec).await
    }

    async fn start(&self, name: &str) -> Result<Status> {
        let status = self.right.start(name).await?;
        if let Some(pid) = status.containers[0].pid.filter(|_| status.labels.contains_key("egress"))
        {
            let rules = "table ip late { chain out { type filter hook output priority 0; ip daddr 10.200.0.10 reject; }; }";
            let loaded =
                self.testbed.on_its_network(&format!("nsenter -t {pid} -n nft '{rules}'")).await;
            loaded.map_err(|error| Error::runtime(error.to_string()))?;
        }
        Ok(status)
    }

    async fn info(&self) -> Result<DriverInfo> {
        self.right.info().await
    }

    async fn stop(&self, name: &str, options: StopOptions) -> Result<Status> {
        self.right.stop(name, options).await
    }

    async fn restart(&self, name: &str, options: StopOptions) -> Result<Status> {
        self.right.restart(name, options).await
    }

    async fn kill(&self, name: &str, options: KillOptions) -> Result<Status> {
        self.right.kill(name, options).await
    }

    async fn pause(&self, name: &str) -> Result<Status> {
        self.right.pause(name).await
    }

    async fn resume(&self, name: &str) -> Result<Status> {
        self.right.resume(name).await
    }

    async fn recover(&self, name: &str, options: RecoverOptions) -> Result<Status> {
        self.right.recover(name, options).await
    }

    async fn delete(&self, name: &str, options: DeleteOptions) -> Result<Option<Deleted>> {
        self.right.delete(name, options).await
    }

    async fn status(&self, name: &str) -> Result<Status> {
        self.right.status(name).await
    }

    async fn list(&self) -> Result<Vec<Status>> {
        self.right.list().await
    }

    async fn watch(&self) -> Result<EventStream> {
        self.right.watch().await
    }

    async fn history(&self, name: &str) -> Result<Vec<Exit>> {
        self.right.history(name).await
    }

    async fn spec(&self, name: &str) -> Result<SandboxSpec> {
        self.right.spec(name).await
    }

    async fn spawn(&self, name: &str, request: ExecRequest) -> Result<Exec> {
        self.right.spawn(name, request).await
    }
}

/// It starts a testbed of its own, since a scenario needs to share that.
pub(crate) async fn are_caught(like: &Testbed) -> anyhow::Result<()> {
    let testbed = Arc::new(Testbed::start(like.runtime()).await?);
    for (mistake, by, complaint) in [
        (Mistake::NoIpv6, "egress-public", "[fd00:200::10]:20050"),
        (Mistake::NoPorts, "egress-list", "10.200.0.10:20051"),
        (Mistake::Late, "egress-restarts", "in the first instant after"),
    ] {
        let scenario = scenarios().iter().find(|scenario| scenario.name == by).context(by)?;
        let result = run(
            &(Arc::new(WrongHarness(testbed.clone(), mistake)) as Arc<dyn Harness>),
            scenario,
            true,
        )
        .await;
        ensure!(
            result.outcome == Outcome::Fail && result.detail.contains(complaint),
            "{mistake:?}: {result:#?}"
        );
    }
    Ok(())
}
