//! A gateway that keeps one HTTP workload answering, whatever happens to its sandbox.
//!
//! A supervisor brings the sandbox back. Meanwhile the gateway holds each new connection until the
//! sandbox is ready, so a client sees a delay and no error.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use sandbox_driver::{
    AnchorSpec, Capability, ContainerSpec, Detector, DriverConfig, ErrorKind, Network, Probe,
    RestartPolicy, SandboxDriver, SandboxDriverExt, SandboxSpec, Supervisor,
};
use tokio::net::{TcpListener, TcpStream};

const NAME: &str = "site";
const PATIENCE: Duration = Duration::from_secs(60);

/// Serves a busybox image's /www from a sandbox.
#[derive(Parser)]
struct Options {
    /// The runtime's URL [default: the first that answers, and allows HTTP probes]
    #[arg(long)]
    runtime: Option<String>,
    /// The state folder
    #[arg(long)]
    state: PathBuf,
    /// An image with busybox's httpd and /www/index.html
    #[arg(long)]
    image: String,
    /// The anchor's image [default: the Kubernetes pause image]
    #[arg(long)]
    anchor_image: Option<String>,
    /// Where clients connect
    #[arg(long, default_value = "127.0.0.1:8000")]
    listen: SocketAddr,
    /// The loopback port that the workload listens on
    #[arg(long, default_value_t = 8001)]
    workload_port: u16,
}

fn spec(options: &Options) -> SandboxSpec {
    let address = format!("127.0.0.1:{}", options.workload_port);
    let probe = Probe::http(options.workload_port, "/");
    let httpd = ContainerSpec::new(&options.image)
        .command(["httpd", "-f", "-h", "/www", "-p", &address])
        .init(true)
        .readiness(probe.clone())
        .liveness(probe.start_period(Duration::from_secs(10)));
    let mut anchor = AnchorSpec::default();
    anchor.image.clone_from(&options.anchor_image);
    SandboxSpec::new(NAME, httpd)
        .anchor(anchor)
        .network(Network::Host)
        .restart(RestartPolicy::OnFailure)
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let url = match options.runtime.clone() {
        Some(url) => url,
        None => Detector::from_env().require([Capability::NetworkProbes]).detect().await?,
    };
    let driver = sandbox_driver::connect(&url, DriverConfig::new(&options.state)).await?;
    match driver.create(spec(&options)).await {
        // The sandbox outlives the gateway, which picks it up again.
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
        _ => driver.start(NAME).await?,
    };
    tokio::spawn(Supervisor::new(driver.clone()).run());

    let listener = TcpListener::bind(options.listen).await?;
    println!("listening on {}", listener.local_addr()?);
    loop {
        let (client, _) = listener.accept().await?;
        let served = serve(client, driver.clone(), options.workload_port);
        tokio::spawn(async move {
            served.await.inspect_err(|error| eprintln!("a client was dropped: {error}"))
        });
    }
}

async fn serve(mut client: TcpStream, driver: Arc<dyn SandboxDriver>, port: u16) -> Result<()> {
    // `status` asks the kernel, so a death in this very instant is not missed.
    if !driver.status(NAME).await?.ready {
        driver.wait_ready(NAME, PATIENCE).await?;
    }
    let mut workload = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    tokio::io::copy_bidirectional(&mut client, &mut workload).await?;
    Ok(())
}
