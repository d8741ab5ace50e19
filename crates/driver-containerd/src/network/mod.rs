//! Bridged networks: which CNI plugins the helper is to run for a task, and what came of it.

pub(crate) mod names;

use std::path::{Path, PathBuf};

use sandbox_driver_api::{ContainerId, Error, Network, Port, Result};
use sandbox_driver_core::backend::{Endpoints, network_not_found, not_a_bridge};
use serde_json::{Value, json};
use tokio::fs;

use crate::data::{Data, file_error, private_folder};
use crate::settings::Settings;
use crate::{ContainerdBackend, ContainerdOptions, programs};

const PLUGIN_FOLDERS: [&str; 3] = ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"];
const DEFAULT_PLUGINS: [&str; 4] = ["bridge", "host-local", "portmap", "firewall"];

/// The networks of one backend.
pub(crate) struct Networks<'a> {
    pub options: &'a ContainerdOptions,
    pub data: &'a Data,
}

impl ContainerdBackend {
    pub(crate) async fn networks(&self) -> Result<Networks<'_>> {
        Ok(Networks { options: &self.options, data: self.data().await? })
    }
}

fn plugin_folders(options: &ContainerdOptions) -> Vec<PathBuf> {
    options.cni_bin.clone().map_or_else(|| PLUGIN_FOLDERS.map(Into::into).into(), |own| vec![own])
}

fn plugin(options: &ContainerdOptions, name: &str) -> Option<PathBuf> {
    plugin_folders(options).into_iter().map(|folder| folder.join(name)).find(|path| path.is_file())
}

/// Whether the plugins of the default bridge are installed.
pub(crate) fn available(options: &ContainerdOptions) -> bool {
    DEFAULT_PLUGINS.iter().all(|name| plugin(options, name).is_some())
}

impl Networks<'_> {
    fn folder(&self, id: &ContainerId) -> PathBuf {
        self.data.container(id).join("network")
    }

    fn default_bridge(&self) -> Value {
        let ipam = json!({
            "type": "host-local",
            "ranges": [[{"subnet": self.options.subnet}]],
            "routes": [{"dst": "0.0.0.0/0"}],
            "dataDir": self.data.leases(),
        });
        json!({"cniVersion": "0.4.0", "name": "sandbox-driver", "plugins": [
            {"type": "bridge", "bridge": "sandbox0", "isGateway": true, "ipMasq": true, "hairpinMode": true, "ipam": ipam},
            {"type": "portmap", "capabilities": {"portMappings": true}},
            {"type": "firewall"},
        ]})
    }

    /// The first configuration with this name. One that makes no sense may be the one, so it is
    /// named if no other is.
    async fn named(&self, name: &str) -> Result<Value> {
        // nerdctl keeps its networks in a folder for each namespace.
        let top = &self.options.cni_config;
        let folders = [top.clone(), top.join(&self.options.namespace)];
        let files = folders.iter().flat_map(|folder| folder.read_dir()).flatten().flatten();
        let mut files: Vec<_> = files.map(|entry| entry.path()).collect();
        files.retain(|path| {
            path.extension().is_some_and(|end| end == "conflist" || end == "conf" || end == "json")
        });
        files.sort();
        let mut missing = network_not_found(name);
        for path in files {
            let text =
                fs::read_to_string(&path).await.map_err(|error| file_error(&path, &error))?;
            match serde_json::from_str::<Value>(text.trim_start_matches('\u{feff}')) {
                Ok(config) if config["name"] == name => return Ok(config),
                Ok(_) => {}
                Err(error) => {
                    missing = Error::invalid(format!(
                        "{missing}, and {} makes no sense: {error}",
                        path.display()
                    ));
                }
            }
        }
        Err(missing)
    }

    /// The helper's plan for a task. Fails if this host cannot follow it.
    pub(crate) async fn plan(&self, id: &ContainerId, settings: &Settings) -> Result<String> {
        let config = match &settings.network {
            Some(Network::Named(name)) => self.named(name).await?,
            _ if settings.ports.iter().any(|port| port.host_ip.is_ipv6()) => {
                return Err(Error::unsupported("an IPv6 address in `ports` on the default bridge"));
            }
            _ => self.default_bridge(),
        };
        let folders = std::env::join_paths(plugin_folders(self.options));
        let folders = folders.map_err(|error| Error::invalid(error.to_string()))?;
        let mut lines = vec![
            format!("env\tCNI_CONTAINERID\t{id}"),
            "env\tCNI_IFNAME\teth0".to_owned(),
            format!("env\tCNI_PATH\t{}", folders.display()),
            format!("env\tPATH\t{}", programs::USUAL_PATH),
            format!("lock\t{}", self.data.leases().join("lock").display()),
        ];
        let steps = config["plugins"].as_array().map_or(std::slice::from_ref(&config), |all| all);
        if let Some(mac) = &settings.mac_address {
            if steps.first().is_none_or(|first| first["type"] != "bridge") {
                return Err(not_a_bridge(config["name"].as_str().unwrap_or_default()));
            }
            lines.push(format!("env\tCNI_ARGS\tIgnoreUnknown=1;MAC={mac}"));
            lines.push(format!("expect\t{mac}"));
        }
        for stored in &settings.ports {
            let Port { protocol, host_ip, host_port, port, .. } = stored.port()?;
            lines.push(format!("port\t{protocol}\t{host_ip}\t{host_port}\t{port}"));
        }
        let mut publishes = false;
        for step in steps {
            let kind = step["type"].as_str().unwrap_or_default();
            let program = plugin(self.options, kind).ok_or_else(|| {
                Error::unsupported(format_args!("this `network` without the CNI plugin {kind:?}"))
            })?;
            let (mut step, takes_ports) =
                (step.clone(), step["capabilities"]["portMappings"] == true);
            (step["name"], step["cniVersion"]) =
                (config["name"].clone(), config["cniVersion"].clone());
            lines.push(format!("plugin\t{}\t{takes_ports}\t{step}", program.display()));
            publishes |= takes_ports;
        }
        if !publishes && !settings.ports.is_empty() {
            return Err(Error::unsupported(
                "the field `ports` on a network with no portmap plugin",
            ));
        }
        Ok(lines.join("\n"))
    }

    /// Writes the plan, and returns the OCI hooks that follow it, if the task needs any. Of the OCI
    /// runtimes only runc is known to bring the loopback interface up.
    pub(crate) async fn hooks(
        &self,
        id: &ContainerId,
        settings: &Settings,
        is_runc: bool,
    ) -> Result<Option<Value>> {
        let has_own = settings.network.as_ref().is_some_and(|network| *network != Network::Host);
        let (loopback, bridged) = (has_own && !is_runc, settings.is_bridged());
        if !loopback && !bridged {
            return Ok(None);
        }
        let (helper, folder) = (self.data.helper().await?, self.folder(id));
        let hooks = |verbs: &[(&str, bool)]| -> Value {
            let wanted = verbs.iter().filter(|(_, is_wanted)| *is_wanted);
            wanted
                .map(|(verb, _)| json!({"path": helper, "args": [helper, verb, folder]}))
                .collect()
        };
        if bridged {
            self.write_plan(id, settings).await?;
        }
        let first = hooks(&[("loopback", loopback), ("attach", bridged)]);
        Ok(Some(json!({"createRuntime": first, "poststop": hooks(&[("detach", bridged)])})))
    }

    async fn write_plan(&self, id: &ContainerId, settings: &Settings) -> Result<()> {
        let (plan, folder) = (self.plan(id, settings).await?, self.folder(id));
        let written = async {
            private_folder(&self.data.leases()).await?;
            private_folder(&folder).await?;
            fs::write(folder.join("failure"), "").await?;
            fs::write(folder.join("plan"), plan).await
        };
        written.await.map_err(|error| file_error(&folder, &error))
    }

    /// Why the hooks failed in this start. It is empty if they did not.
    pub(crate) async fn failure(&self, id: &ContainerId) -> String {
        fs::read_to_string(self.folder(id).join("failure")).await.unwrap_or_default()
    }

    /// Where a live task can be reached.
    pub(crate) async fn endpoints(&self, id: &ContainerId) -> Endpoints {
        let read =
            async |name| fs::read_to_string(self.folder(id).join(name)).await.unwrap_or_default();
        let result: Value = serde_json::from_str(&read("result").await).unwrap_or_default();
        let address = |ip: &Value| ip["address"].as_str()?.split('/').next()?.parse().ok();
        let port = |line: &str| match line.split('\t').collect::<Vec<_>>()[..] {
            ["port", protocol, ip, host, port] => {
                format!("{ip}:{host}:{port}/{protocol}").parse().ok()
            }
            _ => None,
        };
        let mut endpoints = Endpoints::default();
        endpoints.addresses =
            result["ips"].as_array().into_iter().flatten().filter_map(address).collect();
        endpoints.ports = read("attached").await.lines().filter_map(port).collect();
        endpoints
    }

    /// Releases the addresses of a task that went down with its host, and so ran no hook.
    pub(crate) async fn forget(&self, id: &ContainerId) -> Result<()> {
        let folder = self.folder(id);
        if !folder.join("attached").exists() {
            return Ok(());
        }
        let helper: &Path = &self.data.helper().await?;
        let output = tokio::process::Command::new(helper).arg("forget").arg(folder).output().await;
        let output = output.map_err(|error| file_error(helper, &error))?;
        let words = String::from_utf8_lossy(&output.stderr);
        let failed = || Error::runtime(format!("cannot release its address: {}", words.trim()));
        output.status.success().then_some(()).ok_or_else(failed)
    }
}
