//! Real image registries on loopback, filled by writing to their storage.
//!
//! Docker and Podman pull from the testbed's network, and the containerd backend from this
//! program's. So a registry listens on a Unix socket, behind the same port in both.

use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use flate2::Compression;
use flate2::write::GzEncoder;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use sandbox_driver::{Credentials, ImageInfo};
use sandbox_driver_conformance::{Access, PushedImage};
use serde_json::{Value, json};
use tokio::net::{TcpListener, UnixStream};
use tokio::task::JoinSet;

use crate::host::{self, Host};
use crate::sync::until;
use crate::{daemon, image};

const USER: &str = "tester";
const PASSWORD: &str = "open sesame";
const PASSWORD_BCRYPT: &str = "$2b$04$bdIs2SEa/EM3w7LYLh9AxOy2mE9BgKWz.ijMksVtXUVJmZ3TuQ45e";
const TAG: &str = "current";
const MEDIA: &str = "application/vnd.docker";

pub(crate) struct Registry {
    address: SocketAddr,
    storage: PathBuf,
    credentials: Option<Credentials>,
    ids_are_lists: bool,
    _forwarding: JoinSet<()>,
}

impl Registry {
    pub(crate) async fn start(host: &Host, access: Access) -> Result<Self> {
        host::require(&["docker-registry"], None)?;
        let credentials = (access != Access::Open).then(|| Credentials::new(USER, PASSWORD));
        let name = if credentials.is_some() { "locked-registry" } else { "open-registry" };
        let (root, socket) = (host.path(name), host.path(&format!("{name}.sock")));
        let mut config = json!({
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": root}},
            "http": {"net": "unix", "addr": socket},
        });
        if credentials.is_some() {
            fs::write(host.path("htpasswd"), format!("{USER}:{PASSWORD_BCRYPT}\n"))?;
            config["auth"] = json!({"htpasswd": {"realm": name, "path": host.path("htpasswd")}});
        }
        fs::write(host.path(&format!("{name}.json")), config.to_string())?;
        host.define(name, &format!("docker-registry serve {name}.json"))?;
        host.spawn(name)?;
        let listening = until(name, || async { UnixStream::connect(&socket).await.ok() }).await;
        listening.with_context(|| host.log_of(name))?;

        let outside = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let (address, mut forwarding) = (outside.local_addr()?, JoinSet::new());
        for listener in [outside, listen_inside(host, address)?] {
            listener.set_nonblocking(true)?;
            forwarding.spawn(forward(TcpListener::from_std(listener)?, socket.clone()));
        }
        let storage = root.join("docker/registry/v2");
        let ids_are_lists = daemon::has_containerd_store(host);
        Ok(Self { address, storage, credentials, ids_are_lists, _forwarding: forwarding })
    }

    /// Makes a new image and moves the repository's tag to it. As with most real images, the tag
    /// names a list, whose first entry is for another architecture.
    pub(crate) fn push(&self, repository: &str, config: &ImageInfo) -> Result<PushedImage> {
        let stamp = format!("{:032x}", fastrand::u128(..));
        let layers = image::stamped_layers(&stamp)?;
        let repository = Repository { storage: self.storage.clone(), name: repository };
        let packed = layers.iter().map(|layer| {
            let mut gzip = GzEncoder::new(Vec::new(), Compression::none());
            gzip.write_all(layer)?;
            repository.store("_layers", "image.rootfs.diff.tar.gzip", &gzip.finish()?)
        });
        let packed = packed.collect::<Result<Vec<_>>>()?;
        let config = json!({
            "User": config.user,
            "WorkingDir": config.workdir,
            "Entrypoint": config.entrypoint,
            "Cmd": config.command,
            "Env": config.env.entries(),
            "Labels": config.labels,
        });

        let (mut pushed, mut manifests) = (PushedImage::default(), Vec::new());
        for architecture in ["mips64le", image::architecture()] {
            let config = image::config_file(architecture, &config, &layers);
            pushed.id = format!("sha256:{}", image::digest(config.as_bytes()));
            let config =
                repository.store("_layers", "container.image.v1+json", config.as_bytes())?;
            let mut entry =
                repository.manifest("manifest", json!({"config": config, "layers": packed}))?;
            entry["platform"] = json!({"os": "linux", "architecture": architecture});
            manifests.push(entry);
        }
        let list = repository.manifest("manifest.list", json!({"manifests": manifests}))?;
        let digest = list["digest"].as_str().unwrap_or_default();
        repository.link(&format!("_manifests/tags/{TAG}/current"), digest)?;

        if self.ids_are_lists {
            digest.clone_into(&mut pushed.id);
        }
        pushed.name = format!("{}/{}:{TAG}", self.address, repository.name);
        pushed.by_digest = format!("{}/{}@{digest}", self.address, repository.name);
        (pushed.stamp, pushed.credentials) = (stamp, self.credentials.clone());
        Ok(pushed)
    }
}

/// One repository in the layout of the registry's storage.
struct Repository<'a> {
    storage: PathBuf,
    name: &'a str,
}

impl Repository<'_> {
    /// Stores a blob, lists it in a section of the repository, and returns its descriptor.
    fn store(&self, section: &str, kind: &str, blob: &[u8]) -> Result<Value> {
        let hex = image::digest(blob);
        let folder = self.storage.join("blobs/sha256").join(&hex[..2]).join(&hex);
        fs::create_dir_all(&folder)?;
        fs::write(folder.join("data"), blob)?;
        let digest = format!("sha256:{hex}");
        self.link(&format!("{section}/sha256/{hex}"), &digest)?;
        Ok(json!({"mediaType": format!("{MEDIA}.{kind}"), "digest": digest, "size": blob.len()}))
    }

    fn manifest(&self, kind: &str, mut body: Value) -> Result<Value> {
        let kind = format!("distribution.{kind}.v2+json");
        body["schemaVersion"] = 2.into();
        body["mediaType"] = format!("{MEDIA}.{kind}").into();
        self.store("_manifests/revisions", &kind, body.to_string().as_bytes())
    }

    fn link(&self, place: &str, digest: &str) -> Result<()> {
        let folder = self.storage.join("repositories").join(self.name).join(place);
        fs::create_dir_all(&folder)?;
        Ok(fs::write(folder.join("link"), digest)?)
    }
}

/// A socket stays in the network where it was made, so a thread goes there to make it.
fn listen_inside(host: &Host, address: SocketAddr) -> Result<std::net::TcpListener> {
    let namespace = fs::File::open(host.network_namespace())?;
    let listen = move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        Ok(std::net::TcpListener::bind(address)?)
    };
    std::thread::spawn(listen).join().map_err(|_| anyhow!("cannot listen at {address}"))?
}

async fn forward(listener: TcpListener, socket: PathBuf) {
    while let Ok((mut client, _)) = listener.accept().await {
        let socket = socket.clone();
        // A connection that breaks has nobody to tell but its client, which sees it close.
        tokio::spawn(async move {
            tokio::io::copy_bidirectional(&mut client, &mut UnixStream::connect(socket).await?)
                .await
        });
    }
}
