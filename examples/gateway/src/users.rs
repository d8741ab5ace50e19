//! One sandbox for each user: made on first use, confined, and deleted once forgotten.

use std::fmt::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver::{
    AnchorSpec, ContainerSpec, ErrorKind, ListOptions, Network, OnExpiry, Port, Probe, Profile,
    RenewOptions, RestartPolicy, SandboxDriver, SandboxDriverExt, SandboxSpec, Status,
};

const LABEL: &str = "user";
const PORT: u16 = 8080;
const PATIENCE: Duration = Duration::from_secs(60);
/// From the last request. It also ends a workload that keeps itself busy.
const TTL: Duration = Duration::from_secs(3600);

pub(crate) struct Users {
    pub driver: Arc<dyn SandboxDriver>,
    pub image: String,
    pub anchor_image: Option<String>,
    pub idle_timeout: Duration,
}

impl Users {
    fn spec(&self, name: &str, user: &str) -> SandboxSpec {
        let probe = Probe::http(PORT, "/");
        let httpd = ContainerSpec::new(&self.image)
            .command(["httpd", "-f", "-h", "/www", "-p", &PORT.to_string()])
            .readiness(probe.clone())
            .liveness(probe.start_period(Duration::from_secs(10)));
        let mut spec = SandboxSpec::new(name, httpd)
            .label(LABEL, user)
            // With a network, this also keeps it from the host and from the other users.
            .profile(Profile::Untrusted)
            .network(Network::Bridge)
            .port(Port::new(PORT).host_ip(Ipv4Addr::LOCALHOST))
            .restart(RestartPolicy::OnFailure)
            .ttl(TTL)
            .idle_timeout(self.idle_timeout)
            .on_expiry(OnExpiry::Delete);
        spec.anchor = self.anchor_image.as_ref().map(|image| AnchorSpec::default().image(image));
        spec
    }

    /// Where this user's workload answers, once it does.
    pub(crate) async fn address(&self, user: &str) -> Result<SocketAddr> {
        ensure!(
            user.bytes().all(|byte| byte.is_ascii_alphanumeric()),
            "a user's name has only letters and digits"
        );
        let name = format!("user-{user}");
        // A sandbox outlives the gateway, which picks it up again.
        let mut status = match self.driver.renew(&name, RenewOptions::default()).await {
            Err(error) if error.kind() == ErrorKind::NotFound => self.run(&name, user).await?,
            Ok(status) if status.run == 0 => self.driver.start(&name).await?,
            renewed => renewed?,
        };
        // A status comes from the kernel, so a death in this very instant is not missed.
        if !status.ready {
            status = self.driver.wait_ready(&name, PATIENCE).await?;
        }
        status.published(PORT).context("its port is not published")
    }

    async fn run(&self, name: &str, user: &str) -> sandbox_driver::Result<Status> {
        match self.driver.create(self.spec(name, user)).await {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            // If another request of the same user is still creating it, this waits for that.
            _ => self.driver.start(name).await,
        }
    }

    /// A line for each user, with what their sandbox uses.
    pub(crate) async fn table(&self) -> Result<String> {
        let mut table = String::new();
        for status in self.driver.list_with(ListOptions::default().selector(LABEL.parse()?)).await?
        {
            write!(table, "{} {}", status.labels[LABEL], status.phase)?;
            // One that does not run uses nothing.
            if let Ok(stats) = self.driver.stats(&status.name, Default::default()).await {
                write!(table, " memory={} cpu={:?}", stats.memory, stats.cpu_time)?;
            }
            table.push('\n');
        }
        Ok(table)
    }
}
