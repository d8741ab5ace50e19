//! How each runtime's daemons are configured, started and stopped.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::process::Signal;
use serde_json::json;

use crate::client::{self, ExternalClient};
use crate::host::Host;
use crate::runtime::{CNI_CONFIG, NETWORK, Runtime};
use crate::sync::until;

/// The name of the other OCI runtime, and of its program in the testbed's folder.
const MARKED_RUNC: &str = "marked-runc";
/// The same for gVisor, if the testbed's programs include it.
const GVISOR: &str = "runsc";
/// The folder in which scenarios make files for their containers.
pub(crate) const SHARED: &str = "scratch/shared";
/// The folder with the leases of containerd's named networks.
pub(crate) const CNI_LEASES: &str = "cni-leases";

const STORE_FEATURE: &str = "containerd-snapshotter";

/// Whether an image's id is the digest of what its tag names, and not that of its config.
pub(crate) fn has_containerd_store(host: &Host) -> bool {
    let config = fs::read(host.path("dockerd.json")).unwrap_or_default();
    serde_json::from_slice::<serde_json::Value>(&config)
        .is_ok_and(|config| config["features"][STORE_FEATURE] == true)
}

pub(crate) fn programs(runtime: Runtime) -> &'static [&'static str] {
    match runtime {
        Runtime::Docker | Runtime::DockerLiveRestore | Runtime::DockerContainerdStore => {
            &["dockerd", "containerd", "runc"]
        }
        Runtime::Podman => &["podman", "runc"],
        Runtime::Containerd => &["containerd", "runc"],
    }
}

/// The daemons in the order in which they start. Clients talk to the last.
pub(crate) fn daemons(runtime: Runtime) -> &'static [&'static str] {
    match runtime {
        // A dockerd that manages its own containerd does not start again after a SIGKILL.
        Runtime::Docker | Runtime::DockerLiveRestore | Runtime::DockerContainerdStore => {
            &["containerd", "dockerd"]
        }
        Runtime::Podman => &["podman"],
        Runtime::Containerd => &["containerd"],
    }
}

pub(crate) fn front(runtime: Runtime) -> &'static str {
    daemons(runtime).last().copied().unwrap_or_default()
}

pub(crate) fn socket(host: &Host, runtime: Runtime) -> PathBuf {
    host.path(&format!("{}.sock", front(runtime)))
}

/// What a spec names the other OCI runtime. containerd keeps no list of them, and takes a path.
pub(crate) fn other_runtime(host: &Host, runtime: Runtime) -> String {
    match runtime {
        Runtime::Containerd => host.path(MARKED_RUNC).display().to_string(),
        _ => MARKED_RUNC.to_owned(),
    }
}

/// What a spec names gVisor. Podman's API takes no runtime but its default.
pub(crate) fn gvisor(host: &Host, runtime: Runtime) -> Option<String> {
    let name = match runtime {
        Runtime::Podman => return None,
        Runtime::Containerd => host.path(GVISOR).display().to_string(),
        _ => GVISOR.to_owned(),
    };
    host.path(GVISOR).exists().then_some(name)
}

/// Its own network stack takes a newer kernel's every namespace for the first, and refuses it. Its
/// own overlay would keep what a workload writes from the runtime.
fn install_gvisor(host: &Host, program: &Path) -> Result<()> {
    let script = format!("#!/bin/sh\nexec {program:?} --network=host --overlay2=none \"$@\"\n");
    fs::write(host.path(GVISOR), script)?;
    Ok(fs::set_permissions(host.path(GVISOR), fs::Permissions::from_mode(0o755))?)
}

/// containerd has no networks of its own, so a named one is a file for CNI.
pub(crate) fn write_cni_network(
    host: &Host,
    (name, bridge): (&str, &str),
    subnets: &[&str],
) -> Result<()> {
    let everywhere =
        |subnet: &&str| json!({"dst": if subnet.contains(':') { "::/0" } else { "0.0.0.0/0" }});
    let addresses = json!({
        "type": "host-local",
        "dataDir": host.path(CNI_LEASES),
        "ranges": Vec::from_iter(subnets.iter().map(|subnet| json!([{"subnet": subnet}]))),
        "routes": Vec::from_iter(subnets.iter().map(everywhere)),
    });
    let plugins = json!([
        {"type": "bridge", "bridge": bridge, "isGateway": true, "ipam": addresses},
        {"type": "portmap", "capabilities": {"portMappings": true}},
    ]);
    let list = json!({"cniVersion": "0.4.0", "name": name, "plugins": plugins});
    fs::create_dir_all(host.path(CNI_CONFIG))?;
    Ok(fs::write(host.path(CNI_CONFIG).join(format!("10-{name}.conflist")), list.to_string())?)
}

pub(crate) fn configure(host: &Host, runtime: Runtime, programs: Option<&Path>) -> Result<()> {
    if let Some(program) = programs.map(|folder| folder.join(GVISOR)).filter(|file| file.exists()) {
        install_gvisor(host, &program)?;
    }
    let path = |name: &str| host.path(name).display().to_string();
    fs::create_dir_all(host.path(SHARED))?;
    fs::write(host.path(MARKED_RUNC), include_str!("marked-runc.sh"))?;
    fs::set_permissions(host.path(MARKED_RUNC), fs::Permissions::from_mode(0o755))?;
    if runtime == Runtime::Containerd {
        write_cni_network(host, (NETWORK, NETWORK), &["10.90.0.0/24"])?;
    }
    for daemon in daemons(runtime) {
        let (file, config, command) = match *daemon {
            "containerd" => {
                let config = format!(
                    "version = 2\nroot = {:?}\nstate = \"/run/containerd\"\n\
                     disabled_plugins = [\"io.containerd.grpc.v1.cri\", \"io.containerd.internal.v1.opt\"]\n\
                     [grpc]\naddress = {:?}\n",
                    path("containerd"),
                    path("containerd.sock")
                );
                (
                    "containerd.toml",
                    config,
                    format!("containerd --config {}", path("containerd.toml")),
                )
            }
            "dockerd" => {
                let config = json!({
                    "data-root": path("docker"),
                    "pidfile": path("dockerd.own-pid"),
                    "hosts": [format!("unix://{}", path("dockerd.sock"))],
                    "containerd": path("containerd.sock"),
                    "exec-opts": ["native.cgroupdriver=cgroupfs"],
                    "runtimes": {MARKED_RUNC: {"path": path(MARKED_RUNC)}, GVISOR: {"path": path(GVISOR)}},
                    // The rules go in the testbed's own network namespace.
                    "iptables": true,
                    "ip6tables": false,
                    "ip-masq": false,
                    "live-restore": runtime == Runtime::DockerLiveRestore,
                    "features": {STORE_FEATURE: runtime == Runtime::DockerContainerdStore},
                });
                let command = format!(
                    "sh -c 'rm -f dockerd.own-pid; exec dockerd --config-file {}'",
                    path("dockerd.json")
                );
                ("dockerd.json", config.to_string(), command)
            }
            _ => {
                // crun refuses hybrid cgroups, and Podman's default limits exceed some hosts'.
                let config = "[containers]\ndefault_ulimits = [\"nofile=4096:4096\", \"nproc=4096:4096\"]\n\
                              log_driver = \"k8s-file\"\n\
                              [engine]\nruntime = \"runc\"\ncgroup_manager = \"cgroupfs\"\nevents_logger = \"file\"\n";
                let runtimes =
                    format!("[engine.runtimes]\n{MARKED_RUNC} = [{:?}]\n", path(MARKED_RUNC));
                let command = format!(
                    "env CONTAINERS_CONF={} podman --root {} --storage-driver overlay system service --time 0 unix://{}",
                    path("containers.conf"),
                    path("podman"),
                    path("podman.sock")
                );
                ("containers.conf", config.to_owned() + &runtimes, command)
            }
        };
        fs::write(host.path(file), config)?;
        host.define(daemon, &command)?;
    }
    Ok(())
}

/// Makes an OCI runtime whose name no driver knows the default, from the daemon's next start.
pub(crate) fn configure_other_default_runtime(host: &Host, runtime: Runtime) -> Result<()> {
    let (file, before, after) = match runtime {
        Runtime::Containerd => bail!("containerd has no default runtime"),
        Runtime::Podman => {
            ("containers.conf", "runtime = \"runc\"", format!("runtime = {MARKED_RUNC:?}"))
        }
        _ => ("dockerd.json", "{", format!("{{\"default-runtime\": {MARKED_RUNC:?},")),
    };
    let file = host.path(file);
    Ok(fs::write(&file, fs::read_to_string(&file)?.replacen(before, &after, 1))?)
}

/// Starts whichever daemons are not running, and waits until they answer.
pub(crate) async fn start(host: &Host, runtime: Runtime, outer: &dyn ExternalClient) -> Result<()> {
    for daemon in daemons(runtime).iter().filter(|daemon| host.daemon(daemon).is_none()) {
        host.spawn(daemon)?;
        let socket = host.path(&format!("{daemon}.sock"));
        let inner = client::for_url(&Runtime::Containerd.url(&socket))?;
        let client = if *daemon == front(runtime) { outer } else { &*inner };
        let answered = until(daemon, || async {
            let died = host.pid_of(daemon).is_some() && host.daemon(daemon).is_none();
            if died { Some(false) } else { client.backend().ping().await.ok().map(|_| true) }
        });
        if !answered.await.unwrap_or(false) {
            bail!("{daemon} did not start:\n{}", host.log_of(daemon));
        }
    }
    Ok(())
}

/// Ends the daemon that clients talk to.
pub(crate) async fn end(host: &Host, runtime: Runtime, signal: Signal) -> Result<()> {
    host.daemon(front(runtime)).context("the daemon is not running")?.end(signal).await
}

pub(crate) async fn kill_all(host: &Host, runtime: Runtime) -> Result<()> {
    for daemon in daemons(runtime).iter().rev().filter_map(|daemon| host.daemon(daemon)) {
        daemon.end(Signal::KILL).await?;
    }
    Ok(())
}
