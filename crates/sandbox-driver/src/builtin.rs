//! The built-in backends, and where each looks for its socket when the URL names none.
#![cfg_attr(not(all(feature = "docker", feature = "podman")), allow(unused))]

use std::path::{Path, PathBuf};

use sandbox_driver_api::{Error, Result};
use sandbox_driver_core::backend::socket;

use crate::context::{self, Context, Variables};
use crate::endpoint::not_local;
use crate::{Candidate, Endpoint, Registry};

/// Where a runtime is usually found.
struct Habits {
    scheme: &'static str,
    variable: &'static str,
    rootful: &'static str,
    /// In the user's runtime folder.
    rootless: Option<&'static str>,
    /// In the user's home folder.
    desktop: &'static [&'static str],
}

const DOCKER: Habits = Habits {
    scheme: "docker",
    variable: "DOCKER_HOST",
    rootful: "/var/run/docker.sock",
    rootless: Some("docker.sock"),
    desktop: &[".docker/run/docker.sock", ".docker/desktop/docker.sock"],
};
const PODMAN: Habits = Habits {
    scheme: "podman",
    variable: "CONTAINER_HOST",
    rootful: "/run/podman/podman.sock",
    rootless: Some("podman/podman.sock"),
    desktop: &[],
};
/// A rootless containerd lives in a mount namespace of its own, where this backend cannot follow.
const CONTAINERD: Habits = Habits {
    scheme: "containerd",
    variable: "CONTAINERD_ADDRESS",
    rootful: "/run/containerd/containerd.sock",
    rootless: None,
    desktop: &[],
};
const NAMESPACE_VARIABLE: &str = "CONTAINERD_NAMESPACE";

fn register(registry: &mut Registry) {
    #[cfg(feature = "docker")]
    registry.register_backend(DOCKER.scheme, |endpoint| {
        endpoint.allow_options(&[])?;
        DOCKER.socket(endpoint, &variable).map(crate::DockerBackend::new)
    });
    #[cfg(feature = "podman")]
    registry.register_backend(PODMAN.scheme, |endpoint| {
        endpoint.allow_options(&[])?;
        PODMAN.socket(endpoint, &variable).map(crate::PodmanBackend::new)
    });
    #[cfg(feature = "containerd")]
    registry.register_backend(CONTAINERD.scheme, |endpoint| {
        let known = [
            "namespace",
            "snapshotter",
            "data",
            "init",
            "cni-config",
            "cni-bin",
            "subnet",
            "hosts-dir",
        ];
        endpoint.allow_options(&known)?;
        let path = CONTAINERD.socket(endpoint, &variable)?;
        let mut options = crate::ContainerdOptions::new(path);
        let option = |key| endpoint.option(key).map(String::from);
        let inherited = || variable(NAMESPACE_VARIABLE).filter(|_| endpoint.socket().is_none());
        options.namespace = option("namespace").or_else(inherited).unwrap_or(options.namespace);
        options.snapshotter = option("snapshotter").unwrap_or(options.snapshotter);
        (options.data_dir, options.init) =
            (option("data").map(Into::into), option("init").map(Into::into));
        options.cni_config = option("cni-config").map_or(options.cni_config, Into::into);
        options.cni_bin = option("cni-bin").map(Into::into);
        options.subnet = option("subnet").unwrap_or(options.subnet);
        options.hosts_dirs = option("hosts-dir").map_or(options.hosts_dirs, |own| vec![own.into()]);
        crate::ContainerdBackend::new(options)
    });
    #[cfg(feature = "kubernetes-unversioned")]
    registry.register_configured(crate::endpoint::KUBERNETES, async |endpoint, config| {
        let options =
            endpoint.kubernetes_options(&config.unwrap_or_else(|| crate::DriverConfig::new("")))?;
        Ok(std::sync::Arc::new(crate::kubernetes::KubernetesDriver::open(options).await?) as _)
    });
    #[cfg(feature = "remote")]
    for scheme in sandbox_driver_remote::SCHEMES {
        registry.register_stateless(scheme, async |endpoint| {
            let driver =
                crate::RemoteDriver::new(endpoint.as_str(), crate::RemoteOptions::from_env())?;
            Ok(std::sync::Arc::new(driver) as _)
        });
    }
}

pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The runtimes that the variables name, else the one in Docker's config and the usual sockets.
pub(crate) fn candidates(registry: &Registry, variable: Variables<'_>) -> Vec<Candidate> {
    let served = |habits: &&Habits| registry.schemes().any(|scheme| scheme == habits.scheme);
    let runtimes = || [&DOCKER, &PODMAN, &CONTAINERD].into_iter().filter(served);
    let named: Vec<_> = runtimes()
        .filter_map(|habits| {
            Some(Candidate::from_variable(habits.scheme, habits.named_by(variable)?))
        })
        .collect();
    if !named.is_empty() {
        return named;
    }
    // A stored context is a habit and no order, so it hides no runtime that would have been found.
    let is_local = |context: Context| context.address().is_ok_and(|at| socket_at(&at, "").is_ok());
    let context = runtimes().find_map(|habits| habits.context(variable)).is_some_and(is_local);
    let context = context.then(|| Candidate::new(DOCKER.scheme));
    let usual = |habits: &'static Habits| {
        let namespace = variable(NAMESPACE_VARIABLE)
            .filter(|_| habits.scheme == CONTAINERD.scheme)
            .map(|name| {
                format!(
                    "?namespace={}",
                    String::from_iter(url::form_urlencoded::byte_serialize(name.as_bytes()))
                )
            });
        habits.sockets(variable).into_iter().map(move |path| {
            Candidate::new(socket::url(habits.scheme, &path) + namespace.as_deref().unwrap_or(""))
        })
    };
    context.into_iter().chain(runtimes().flat_map(usual)).collect()
}

impl Habits {
    /// The usual sockets, the rootful one first.
    fn sockets(&self, variable: Variables<'_>) -> Vec<PathBuf> {
        let folder = |name| variable(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let session = folder("XDG_RUNTIME_DIR").unwrap_or_else(|| {
            Path::new("/run/user").join(rustix::process::getuid().as_raw().to_string())
        });
        let rootless = self.rootless.map(|file| session.join(file));
        let desktop = self.desktop.iter().filter_map(|file| Some(folder("HOME")?.join(file)));
        [self.rootful.into()].into_iter().chain(rootless).chain(desktop).collect()
    }

    fn context(&self, variable: Variables<'_>) -> Option<Context> {
        (self.scheme == DOCKER.scheme).then(|| Context::chosen(variable)).flatten()
    }

    /// The variable that names its socket, if one does.
    fn named_by(&self, variable: Variables<'_>) -> Option<&'static str> {
        let context =
            || variable(context::VARIABLE).and(self.context(variable)).and(Some(context::VARIABLE));
        variable(self.variable).and(Some(self.variable)).or_else(context)
    }

    /// The URL's socket, else the variable's, else the context's, else the first usual one that exists.
    fn socket(&self, endpoint: &Endpoint, variable: Variables<'_>) -> Result<PathBuf> {
        if let Some(path) = endpoint.socket() {
            return Ok(path.to_owned());
        }
        if let Some(address) = variable(self.variable) {
            return socket_at(&address, self.variable);
        }
        if let Some(context) = self.context(variable) {
            return socket_at(
                &context.address()?,
                &format!("the Docker context {:?}", context.name),
            );
        }
        let found = self.sockets(variable).into_iter().find(|path| path.exists());
        Ok(found.unwrap_or_else(|| self.rootful.into()))
    }
}

/// The socket in an address. An error names the setting and not the address, which may hold a login.
fn socket_at(address: &str, setting: &str) -> Result<PathBuf> {
    match address.split_once("://") {
        Some(("unix", path)) if path.starts_with('/') => Ok(path.into()),
        None if address.starts_with('/') => Ok(address.into()),
        Some(("unix", _)) | None => Err(Error::invalid(format!(
            "{setting} must name a Unix socket, like unix:///run/x.sock"
        ))),
        Some((scheme, _)) => Err(not_local(scheme).context(setting)),
    }
}

impl Default for Registry {
    fn default() -> Self {
        let mut registry = Self::empty();
        register(&mut registry);
        registry
    }
}

/// These only list candidates, and reach none.
#[cfg(all(test, feature = "docker", feature = "podman", feature = "containerd"))]
mod tests {
    use super::*;

    fn urls(registry: &Registry, set: &[(&str, &str)]) -> Vec<String> {
        let variable =
            |name: &str| set.iter().find(|(key, _)| *key == name).map(|(_, v)| (*v).to_owned());
        candidates(registry, &variable).into_iter().map(|candidate| candidate.url).collect()
    }

    #[test]
    fn each_runtime_is_sought_rootful_and_then_rootless() {
        let set = [("XDG_RUNTIME_DIR", "/my run"), ("HOME", "/me"), (NAMESPACE_VARIABLE, "a&b")];
        assert_eq!(
            urls(&Registry::default(), &set),
            [
                "docker:///var/run/docker.sock",
                "docker:///my%20run/docker.sock",
                "docker:///me/.docker/run/docker.sock",
                "docker:///me/.docker/desktop/docker.sock",
                "podman:///run/podman/podman.sock",
                "podman:///my%20run/podman/podman.sock",
                "containerd:///run/containerd/containerd.sock?namespace=a%26b",
            ]
        );
    }

    #[test]
    fn a_variable_rules_out_the_usual_sockets() {
        let set = [("CONTAINERD_ADDRESS", "/c.sock"), ("DOCKER_HOST", "unix:///d.sock")];
        assert_eq!(urls(&Registry::default(), &set), ["docker", "containerd"]);
    }

    #[test]
    fn the_variable_of_a_backend_that_is_left_out_counts_for_nothing() {
        let mut registry = Registry::empty();
        registry.register_backend("podman", |_| Ok(crate::PodmanBackend::new("/p.sock")));
        let set = [("DOCKER_HOST", "unix:///d.sock"), ("XDG_RUNTIME_DIR", "/r")];
        assert_eq!(
            urls(&registry, &set),
            ["podman:///run/podman/podman.sock", "podman:///r/podman/podman.sock"]
        );
    }

    #[test]
    fn a_docker_context_comes_after_docker_host_and_before_the_usual_sockets() {
        let home = tempfile::tempdir().unwrap();
        let config = home.path().join(".docker");
        for (name, host) in [("mine", "unix:///mine.sock"), ("far", "ssh://me:hunter2@far.invalid")]
        {
            let folder = config.join("contexts/meta").join(name.repeat(2));
            let meta = serde_json::json!({"Name": name, "Endpoints": {"docker": {"Host": host}}});
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("meta.json"), meta.to_string()).unwrap();
        }
        std::fs::write(config.join("config.json"), r#"{"currentContext": "mine"}"#).unwrap();
        let (home, config) = (("HOME", home.path().to_str().unwrap()), config.to_str().unwrap());
        let socket = |set: &[(&str, &str)]| {
            let variable =
                |name: &str| set.iter().find(|(key, _)| *key == name).map(|(_, v)| (*v).to_owned());
            assert_eq!(urls(&Registry::default(), set)[0], "docker");
            DOCKER.socket(&"docker".parse().unwrap(), &variable)
        };
        assert_eq!(socket(&[home]).unwrap(), Path::new("/mine.sock"));
        let elsewhere = [("HOME", "/nowhere"), ("DOCKER_CONFIG", config)];
        assert_eq!(socket(&elsewhere).unwrap(), Path::new("/mine.sock"));
        let both = [home, ("DOCKER_CONTEXT", "far"), ("DOCKER_HOST", "unix:///d.sock")];
        assert_eq!(socket(&both).unwrap(), Path::new("/d.sock"));
        for name in ["far", "lost"] {
            let error = socket(&[home, ("DOCKER_CONTEXT", name)]).unwrap_err().to_string();
            assert!(error.contains(&format!("context {name:?}")) && !error.contains("hunter2"));
        }
        let usual = urls(&Registry::default(), &[home, ("DOCKER_CONTEXT", "default")]);
        assert_eq!(usual[0], "docker:///var/run/docker.sock");
        assert_eq!(urls(&Registry::default(), &[home, ("CONTAINER_HOST", "/p.sock")]), ["podman"]);

        let without = urls(&Registry::default(), &[home, ("DOCKER_CONFIG", "/nowhere")]);
        assert_eq!(urls(&Registry::default(), &[home])[1..], without);
        std::fs::write(Path::new(config).join("config.json"), r#"{"currentContext": "far"}"#)
            .unwrap();
        assert_eq!(urls(&Registry::default(), &[home]), without);
    }
}
