//! Networks, names and published ports. A sandbox on the network `host` is the client.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use sandbox_driver_api::{
    Capability, ContainerSpec, DeleteOptions, ErrorKind, Network, Phase, Port, Protocol,
    SandboxSpec, Status, StopOptions,
};

use crate::fixture::{Fixture, Live, Unsupported, provided, refused};
use crate::puppet::{Act, PORT};
use crate::time::eventually;
use crate::{Fault, Host};

pub(super) const CLIENT: &str = "client";
pub(super) const FIXED: u16 = 20_000;
const INTERFACES: &str = "ip -o link show up | cut -d: -f2 | cut -d@ -f1 | xargs";
const OWN_ADDRESS: &str = "ip -o -4 address show eth0 | awk '{ print $4 }' | cut -d/ -f1";
pub(super) const GATEWAY: &str = "ip route | awk '$1 == \"default\" { print $3 }'";
/// The port of busybox's DHCP server, which is its only program that listens for datagrams.
const UDP_PORT: u16 = 67;
const UDP_LISTENER: &str = "printf 'start 192.0.2.1\\nend 192.0.2.2\\nlease_file /leases\\n' >/dhcp
    udhcpd -f /dhcp >/dev/null 2>&1 &
    until netstat -lun | grep -q ':67 '; do sleep 0.02; done";

pub(super) async fn begin(fixture: &mut Fixture) -> Result<Host> {
    let host = fixture.host().await?;
    fixture.require(Capability::Networks).await?;
    let client =
        fixture.launch(SandboxSpec::new(CLIENT, fixture.idle()).network(Network::Host)).await;
    if client.as_ref().is_err_and(|error| error.is::<Unsupported>()) {
        // A driver may refuse the host's network, but that must not excuse it from its bridge.
        fixture.launch(bridged(fixture, "declared").port(Port::new(PORT))).await?;
    }
    client.map(|_| host)
}

/// A graceful puppet that serves `text` on a port. It listens before it can be told things.
pub(super) fn server(fixture: &Fixture, text: &str, port: u16) -> ContainerSpec {
    fixture.script(&format!(
        "echo {text} >/www/index.html; httpd -p {port} -h /www && exec puppet graceful"
    ))
}

/// A sandbox on the default bridge that serves its own name.
pub(super) fn bridged(fixture: &Fixture, name: &str) -> SandboxSpec {
    SandboxSpec::new(name, server(fixture, name, PORT)).network(Network::Bridge)
}

/// A check that prints what is served at an address, or nothing.
pub(super) fn fetch(address: impl Into<SocketAddr>) -> String {
    format!("timeout 10 wget -q -O - http://{}/ 2>&-", address.into())
}

fn on_loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

pub(super) fn address(status: &Status) -> Result<IpAddr> {
    match status.addresses[..] {
        [address] => Ok(address),
        _ => bail!("{} has the addresses {:?}", status.name, status.addresses),
    }
}

pub(super) fn published(status: &Status, port: u16) -> Result<SocketAddr> {
    let found = status.published(port).filter(|at| at.port() != 0);
    found.with_context(|| format!("{} has the ports {:?}", status.name, status.ports))
}

pub(super) async fn modes(fixture: &mut Fixture) -> Result<()> {
    let named = Network::Named(provided(begin(fixture).await?.network, "named network")?);
    let alone = fixture.run(fixture.spec("alone", "graceful")).await?;
    fixture.check_inside("alone", &[(INTERFACES, "lo")]).await?;
    let on_host = SandboxSpec::new("host", server(fixture, "host", FIXED)).network(Network::Host);
    let on_host = fixture.run(on_host).await?;
    for status in [alone, on_host] {
        ensure!(status.addresses.is_empty(), "{} has {:?}", status.name, status.addresses);
    }
    let host_name = fixture.sh(CLIENT, "hostname").await?;
    ensure!(host_name != CLIENT, "a sandbox on the host's network has a host name of its own");
    fixture.check_inside("host", &[("hostname", &host_name)]).await?;

    let usual = address(&*fixture.run(bridged(fixture, "usual")).await?)?;
    let first = address(&*fixture.run(bridged(fixture, "first").network(named.clone())).await?)?;
    let second = address(&*fixture.run(bridged(fixture, "second").network(named)).await?)?;
    fixture
        .check_inside("usual", &[(INTERFACES, "lo eth0"), (OWN_ADDRESS, &usual.to_string())])
        .await?;
    let checks = [(OWN_ADDRESS, &*second.to_string()), (&fetch((first, PORT)), "first")];
    fixture.check_inside("second", &checks).await?;
    let gateways = [fixture.sh("usual", GATEWAY).await?, fixture.sh("first", GATEWAY).await?];
    ensure!(gateways[0] != gateways[1], "both networks have the gateway {}", gateways[0]);
    let checks = [
        (&*fetch(on_loopback(FIXED)), "host"),
        (&fetch((usual, PORT)), "usual"),
        (&fetch((first, PORT)), "first"),
    ];
    fixture.check_inside(CLIENT, &checks).await?;

    let lost = bridged(fixture, "lost").network(Network::Named("no-such-network".to_owned()));
    refused(fixture.try_create(lost).await, ErrorKind::InvalidInput, "no-such-network")
}

pub(super) async fn names(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    fixture.require(Capability::Networks).await?;
    let with_hosts = |spec: SandboxSpec| {
        spec.extra_host("db.example", [192, 0, 2, 7])
            .extra_host("six.example", [0x2001, 0xdb8, 0, 0, 0, 0, 0, 7])
    };
    let with_dns = |spec| {
        let spec = with_hosts(spec).dns([192, 0, 2, 53]).dns([192, 0, 2, 54]);
        spec.dns_search("one.example").dns_search("two.example")
    };
    let host = |name| format!("grep -w {name} /etc/hosts | awk '{{ print $1; exit }}'");
    let resolver = |key| format!("sed -n 's/^{key} //p' /etc/resolv.conf | xargs");
    let checks = [
        (&*host("localhost"), "127.0.0.1"),
        (&host("db.example"), "192.0.2.7"),
        (&host("six.example"), "2001:db8::7"),
        (&resolver("nameserver"), "192.0.2.53 192.0.2.54"),
        (&resolver("search"), "one.example two.example"),
    ];
    fixture.launch(with_hosts(SandboxSpec::new("alone", fixture.idle()))).await?;
    fixture.check_inside("alone", &checks[..3]).await?;
    fixture
        .launch(with_dns(SandboxSpec::new("host", fixture.idle()).network(Network::Host)))
        .await?;
    fixture.check_inside("host", &checks).await?;
    let pod =
        fixture.pod("pod", fixture.idle(), fixture.idle().user("app")).network(Network::Bridge);
    let pod = fixture.launch(with_dns(pod)).await?;
    fixture.check_inside("pod", &checks).await?;
    fixture.check_inside_side("pod", &checks).await?;
    fixture.check_inside("pod", &[(&host("pod"), &address(&pod)?.to_string())]).await
}

pub(super) async fn ports(fixture: &mut Fixture) -> Result<()> {
    begin(fixture).await?;
    let (fixed, everywhere) = (Port::new(PORT).host_port(FIXED), FIXED + 1);
    let mut spec = (bridged(fixture, "web").port(fixed.clone()).port(Port::new(PORT + 1)))
        .port(Port::new(PORT).host_ip(Ipv4Addr::UNSPECIFIED).host_port(everywhere))
        .port(Port::new(UDP_PORT).protocol(Protocol::Udp))
        .port(Port::new(UDP_PORT).protocol(Protocol::Udp).host_port(FIXED));
    spec.containers[0].cap_add.push("NET_RAW".to_owned());
    let web = fixture.run(spec.clone()).await?;
    let fits = |asked: &Port, got: &Port| {
        got.host_port != 0 && [got.clone(), got.clone().host_port(0)].contains(asked)
    };
    let all_shown = spec.ports.iter().all(|asked| web.ports.iter().any(|got| fits(asked, got)));
    ensure!(all_shown && web.ports.len() == spec.ports.len(), "its ports are {:?}", web.ports);

    let second = format!("mkdir /two; echo two >/two/index.html; httpd -p {} -h /two", PORT + 1);
    let gateway = fixture.sh("web", &format!("{second}; {UDP_LISTENER}; {GATEWAY}")).await?;
    // The bridge's gateway is an address of the host other than its loopback.
    let (gateway, free) = (gateway.parse::<IpAddr>()?, published(&web, PORT + 1)?);
    let checks = [
        (&*fetch(fixed.host()), "web"),
        (&fetch(free), "two"),
        (&fetch(on_loopback(everywhere)), "web"),
        (&fetch((gateway, everywhere)), "web"),
        (&fetch((gateway, FIXED)), ""),
        (&fetch((gateway, free.port())), ""),
    ];
    fixture.check_inside(CLIENT, &checks).await?;

    let received = "awk '/^Udp: [0-9]/ { print $2 }' /proc/net/snmp";
    for port in web.ports.iter().filter(|port| port.protocol == Protocol::Udp) {
        let before = fixture.sh("web", received).await?;
        // It sends one datagram, and would then wait for an answer that never comes.
        let send = format!("echo hello | timeout 0.5 nslookup example {} >&-; true", port.host());
        fixture.sh(CLIENT, &send).await?;
        let arrived = format!("while [ $({received}) = {before} ]; do sleep 0.02; done");
        fixture
            .sh("web", &arrived)
            .await
            .with_context(|| format!("nothing came through {port}"))?;
    }
    Ok(())
}

pub(super) async fn port_taken(fixture: &mut Fixture) -> Result<()> {
    begin(fixture).await?;
    let driver = fixture.driver().await?;
    let port = Port::new(PORT).host_port(FIXED);
    let listener = SandboxSpec::new("holder", server(fixture, "holder", FIXED));
    driver.create(bridged(fixture, "late").port(port.clone())).await?;
    for holder in [listener.network(Network::Host), bridged(fixture, "holder").port(port.clone())] {
        fixture.run(holder).await?;
        refused(fixture.start("late").await, ErrorKind::StartFailed, &FIXED.to_string())?;
        let late = driver.status("late").await?;
        let is_idle = match fixture.has(Capability::SynchronousStart) {
            true => late.phase == Phase::Created,
            false => late.phase != Phase::Running,
        };
        ensure!(is_idle && late.ports.is_empty(), "it is left as {late:#?}");
        fixture.check_inside(CLIENT, &[(&fetch(port.host()), "holder")]).await?;
        driver.delete("holder", DeleteOptions::default()).await?;
        all_released(fixture).await.context("after a start that failed")?;
    }
    fixture.start("late").await?;
    fixture.wait_ready("late", 1).await?;
    fixture.check_inside(CLIENT, &[(&fetch(port.host()), "late")]).await
}

pub(super) async fn anchored(fixture: &mut Fixture) -> Result<()> {
    begin(fixture).await?;
    fixture.assume(Capability::Anchors).await?;
    let pod = fixture.pod("pod", server(fixture, "main", PORT), server(fixture, "side", PORT + 1));
    let pod = pod.network(Network::Bridge).port(Port::new(PORT).host_port(FIXED));
    let first = fixture.run(pod.port(Port::new(PORT + 1))).await?;
    reaches_both(fixture, &first).await?;
    fixture.inject(Fault::KillTask(first.anchor()?)).await?;
    fixture.wait_phase("pod", Phase::Degraded).await?;
    let driver = fixture.driver().await?;
    fixture.recover("pod").await?;
    let second = fixture.wait_ready("pod", 2).await?;
    reaches_both(fixture, &second).await.context("after recover")?;
    driver.stop("pod", StopOptions::default()).await?;
    all_released(fixture).await
}

async fn reaches_both(fixture: &mut Fixture, pod: &Live) -> Result<()> {
    ensure!(pod.ports.len() == 2, "its ports are {:?}", pod.ports);
    let checks = [(OWN_ADDRESS, &*address(pod)?.to_string()), (&fetch(on_loopback(PORT)), "main")];
    fixture.check_inside_side("pod", &checks).await?;
    let (main, side) = (fetch(published(pod, PORT)?), fetch(published(pod, PORT + 1)?));
    fixture.check_inside(CLIENT, &[(&main, "main"), (&side, "side")]).await
}

async fn all_released(fixture: &Fixture) -> Result<()> {
    let held = || fixture.harness.network_holdings();
    eventually("no address or port to be held", held, Vec::is_empty).await.map(drop)
}

#[derive(Clone, Copy, Debug)]
enum Death {
    Stop,
    Exit,
    Kill,
    Removal,
    /// The monitor is killed, and then the task.
    Orphaned,
    /// The task is killed with no driver up.
    Unwatched,
    PowerLoss,
    Delete,
}

impl Death {
    /// Ends the run. Where nobody is left to clean up, the sandbox is stopped as well.
    async fn inject(self, fixture: &mut Fixture, web: &Live) -> Result<()> {
        let main = web.main()?;
        let faults = match self {
            Self::Stop => Vec::new(),
            Self::Exit => vec![Fault::Tell(main, Act::Exit(7))],
            Self::Kill | Self::Unwatched => vec![Fault::KillTask(main)],
            Self::Removal => vec![Fault::Remove(main)],
            Self::Orphaned => vec![Fault::KillMonitor(main.clone()), Fault::KillTask(main)],
            Self::PowerLoss => vec![Fault::PowerLoss(main), Fault::StartDaemon],
            Self::Delete => {
                fixture.driver().await?.delete("web", Default::default()).await?;
                return Ok(());
            }
        };
        if matches!(self, Self::Unwatched | Self::PowerLoss) {
            fixture.close().await?;
        }
        for fault in faults {
            fixture.inject(fault).await?;
        }
        if matches!(self, Self::Stop | Self::Orphaned | Self::PowerLoss) {
            fixture.driver().await?.stop("web", StopOptions::default()).await?;
        }
        let ended = fixture.wait_any_exit("web", web.run).await?;
        ensure!(ended.addresses.is_empty() && ended.ports.is_empty(), "it shows {ended:#?}");
        Ok(())
    }
}

pub(super) async fn release(fixture: &mut Fixture) -> Result<()> {
    use Death::{Delete, Exit, Kill, Orphaned, PowerLoss, Removal, Stop, Unwatched};
    fixture.host().await?;
    fixture.require(Capability::Networks).await?;
    let port = Port::new(PORT).host_port(FIXED);
    fixture.driver().await?.create(bridged(fixture, "web").port(port.clone())).await?;
    let mut deaths = vec![Stop, Exit, Kill, Removal, Orphaned, Unwatched, PowerLoss, Delete];
    if !fixture.has(Capability::SharedState) {
        deaths.retain(|death| !matches!(death, Unwatched | PowerLoss));
    }
    for (run, death) in (1..).zip(deaths) {
        if matches!(death, Orphaned) {
            fixture.require_orphan_detection().await?;
        }
        fixture.start("web").await?;
        let web = fixture.wait_ready("web", run).await?;
        ensure!(web.ports == [port.clone()], "run {run} has the ports {:?}", web.ports);
        let (own, held) = (address(&web)?.to_string(), fixture.harness.network_holdings().await?);
        ensure!(held.iter().any(|held| held.contains(&own)), "{own} is not among {held:?}");
        if matches!(death, Delete) {
            // Nothing that the runs before have left may stand in the way of this one's port.
            begin(fixture).await?;
            fixture.check_inside(CLIENT, &[(&fetch(port.host()), "web")]).await?;
        }
        death.inject(fixture, &web).await.with_context(|| format!("in {death:?}"))?;
        all_released(fixture).await.with_context(|| format!("after {death:?}"))?;
    }
    Ok(())
}

pub(super) async fn stable_ports(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::StablePorts).await?;
    begin(fixture).await?;
    let udp = Port::new(UDP_PORT).protocol(Protocol::Udp);
    let spec = bridged(fixture, "web").port(Port::new(PORT)).port(Port::new(PORT)).port(udp);
    let (first, driver) = (fixture.run(spec.clone()).await?, fixture.driver().await?);
    ensure!(first.ports.len() == 3, "its ports are {:?}", first.ports);
    let steps = ["restart", "the runtime's own restart", "recover", "replace"];
    for (run, step) in (2..).zip(steps) {
        match step {
            "restart" => _ = fixture.restart("web", super::common::grace(0)).await?,
            "recover" => {
                fixture.inject(Fault::Remove(first.main()?)).await?;
                fixture.wait_any_exit("web", run - 1).await?;
                fixture.recover("web").await?;
            }
            "replace" => {
                _ = driver
                    .replace(spec.clone().port(Port::new(PORT + 1)), Default::default())
                    .await?
            }
            _ => {
                fixture.allow_any_exit(&first.id, run - 1);
                fixture.inject(Fault::Restart(first.main()?)).await?;
            }
        }
        let now = fixture.wait_ready("web", run).await?;
        let kept = first.ports.iter().all(|port| now.ports.contains(port));
        ensure!(kept, "after {step} it has {:?}, and had {:?}", now.ports, first.ports);
        let answers = [(&*fetch(published(&first, PORT)?), "web")];
        fixture.check_inside(CLIENT, &answers).await.with_context(|| format!("after {step}"))?;
    }
    Ok(())
}
