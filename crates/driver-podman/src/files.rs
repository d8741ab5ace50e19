//! A container's files.
//!
//! Podman's archive calls lose every owner, take a path for a pattern, and pack what a link leads
//! to. In the volumes of a container that does not run they also hide links, and leave out folders
//! named `dev`, `proc` or `sys`. So a driver that is root on Podman's host reads and writes the
//! files itself. Any other gets round what it can.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use sandbox_driver_api::{ContainerId, ContainerSpec, Error, Mount, Reader, Result};
use sandbox_driver_core::archive::{self, Entries, Kind};
use sandbox_driver_core::backend::{self, Backend, Files, Node, Place, Visibility};
use serde_json::json;
use tokio::sync::OnceCell;

use crate::{PodmanBackend, facts};

/// Where a draft has the container's mounts.
const ASIDE: &str = "/.sandbox-mounts";

pub(crate) struct PodmanFiles {
    backend: PodmanBackend,
    id: ContainerId,
    container: facts::Container,
    /// The files on this host, if the driver can get at them.
    local: Option<Box<dyn Files>>,
    filled: OnceCell<()>,
    /// A running container with the mounts of this one, which does not run.
    draft: OnceCell<ContainerId>,
}

impl PodmanFiles {
    pub(crate) async fn open(backend: &PodmanBackend, id: &ContainerId) -> Result<Self> {
        // An archive call uses a mount that is there without holding it, and the cleanup would take that away.
        let container = backend.describe_after_cleanup(id, |_| true).await?;
        let container = container.ok_or_else(|| backend::container_gone(id))?;
        #[cfg(target_os = "linux")]
        let local = crate::local_files::open(backend, id, &container).await?;
        #[cfg(not(target_os = "linux"))]
        let local = None;
        let (filled, draft) = Default::default();
        Ok(Self { backend: backend.clone(), id: id.clone(), container, local, filled, draft })
    }

    /// The container's mounts, as a spec has them.
    pub(crate) fn mounts(&self) -> ContainerSpec {
        let mounts =
            self.container.mounts().map(|mount| Mount::bind(&mount.source, &mount.destination));
        mounts.fold(ContainerSpec::new(""), ContainerSpec::volume)
    }

    /// The local files, once they are fit for this place.
    async fn local(&self, at: &Place) -> Result<Option<&dyn Files>> {
        if at.mount.is_some() && !self.is_running() {
            self.filled.get_or_try_init(|| self.backend.fill_volumes(&self.container)).await?;
        }
        Ok(self.local.as_deref())
    }

    /// The container to ask about a place, and the place's path in it.
    async fn route(&self, at: &Place) -> Result<(&ContainerId, PathBuf)> {
        let Some((target, below)) = at.mount.as_ref().filter(|_| !self.is_running()) else {
            return Ok((&self.id, at.path.clone()));
        };
        let is_it = |mount: &facts::Mount| Path::new(&mount.destination) == Path::new(target);
        let number = self.container.mounts().position(is_it);
        let number =
            number.ok_or_else(|| Error::runtime(format!("Podman lists no mount at {target}")))?;
        let top = PathBuf::from(format!("{ASIDE}/{number}"));
        let draft = self.draft.get_or_try_init(|| self.start_draft()).await?;
        Ok((draft, top.iter().chain(below).collect()))
    }

    async fn start_draft(&self) -> Result<ContainerId> {
        let (mut volumes, mut binds) = (Vec::new(), Vec::new());
        for (number, mount) in self.container.mounts().enumerate() {
            let (at, access) =
                (format!("{ASIDE}/{number}"), if mount.is_writable { "rw" } else { "ro" });
            match mount.name.as_str() {
                "" => binds.push(json!({"type": "bind", "source": mount.source, "destination": at, "options": ["rbind", access]})),
                name => volumes.push(json!({"Name": name, "Dest": at, "Options": [access]})),
            }
        }
        let own = json!({"volumes": volumes, "mounts": binds, "init": true});
        let draft =
            self.backend.create_draft(&self.container.image, &self.container.labels(), own).await?;
        match self.backend.api.post(&format!("/containers/{draft}/start")).accepted().await {
            Ok(_) => Ok(draft),
            Err(error) => self.backend.remove(&draft).await.and(Err(error)),
        }
    }

    /// Picks a path out of the archive of the nearest folder that Podman can be asked for.
    async fn pick(&self, id: &ContainerId, path: &Path) -> Result<Reader> {
        let folder = path.ancestors().skip(1).find(|up| !is_pattern(up)).unwrap_or(path);
        let wanted = path.strip_prefix(folder).unwrap_or(path).to_owned();
        let whole = self.backend.api.copy_out(id, folder).await?;
        let whole = archive::blocking(whole, &tokio::runtime::Handle::current());
        let depth = usize::from(folder.parent().is_some());
        Ok(archive::produce(move |out| select(whole, depth, &wanted, out)))
    }
}

fn is_pattern(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().iter().any(|byte| b"*?[\\".contains(byte))
}

/// Passes on the entries at and below `wanted`, which stand together. Each name starts with `depth`
/// parts that do not count.
fn select(archive: impl Read, depth: usize, wanted: &Path, out: &mut dyn Write) -> io::Result<()> {
    let rename = |name: &Path| {
        let name: PathBuf = name.iter().skip(depth).collect();
        name.strip_prefix(wanted).ok().map(|below| Path::new("top").iter().chain(below).collect())
    };
    let (mut entries, mut has_begun) = (Entries::new(archive), false);
    while let Some(mut entry) = entries.next_entry()? {
        match rename(&entry.name) {
            Some(name) => (entry.name, has_begun) = (name, true),
            None if has_begun => break,
            None => continue,
        }
        if let Kind::HardLink(first) = &mut entry.kind {
            let why = "Podman gives a file with `*`, `?`, `[` or `\\` in its path only as a hard link: copy its folder";
            *first = rename(first).ok_or_else(|| io::Error::other(why))?;
        }
        entry.write(&mut entries, out)?;
    }
    archive::write_end(out)
}

#[async_trait]
impl Files for PodmanFiles {
    fn visibility(&self) -> Visibility {
        if self.is_running() { Visibility::Everything } else { Visibility::OneMount }
    }

    fn is_running(&self) -> bool {
        self.container.is_alive()
    }

    async fn stat(&self, at: &Place) -> Result<Option<Node>> {
        if let Some(local) = self.local(at).await? {
            return local.stat(at).await;
        }
        let (id, path) = self.route(at).await?;
        if !is_pattern(&path) {
            // Where a link leads in a draft is not where it leads in the container.
            match self.backend.api.stat(id, &path).await? {
                Some(Node::Link(_)) if *id != self.id => {}
                found => return Ok(found),
            }
        }
        let first = archive::consume(self.pick(id, &path).await?, |picked| {
            Entries::new(picked).next_entry().map_err(|error| Error::runtime(error.to_string()))
        });
        Ok(first.await?.map(|entry| match entry.kind {
            Kind::Folder => Node::Folder,
            Kind::Symlink(target) => Node::Link(target),
            _ => Node::Other,
        }))
    }

    async fn unpack(&self, folder: &Place, archive: Reader) -> Result<()> {
        if let Some(local) = self.local(folder).await? {
            return local.unpack(folder, archive).await;
        }
        let (id, path) = self.route(folder).await?;
        self.backend.api.copy_in(id, path, archive).await
    }

    async fn pack(&self, at: &Place) -> Result<Reader> {
        if let Some(local) = self.local(at).await? {
            return local.pack(at).await;
        }
        let (id, path) = self.route(at).await?;
        if is_pattern(&path)
            || matches!(self.backend.api.stat(id, &path).await?, Some(Node::Link(_)))
        {
            return self.pick(id, &path).await;
        }
        self.backend.api.copy_out(id, path).await
    }

    async fn close(&self) -> Result<()> {
        let Some(draft) = self.draft.get() else { return Ok(()) };
        self.backend.remove(draft).await
    }
}
