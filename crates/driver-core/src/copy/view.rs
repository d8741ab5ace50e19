//! A container's files as its task sees them: where links lead, and which mount a path is in.
//!
//! It blocks, so it is used on a thread of the copy's own.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sandbox_driver_api::{ContainerSpec, Error, MountSource, Reason, Result};
use tokio::runtime::Handle;

use crate::backend::{Files, Node, Place, Visibility, path_not_found};
use crate::timeout::in_time;

/// Linux follows no more links in one path.
const MOST_LINKS: usize = 40;
const DEFAULT_TMPFS_MODE: u32 = 0o1777;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Storage {
    Root,
    Volume,
    Bind,
    /// A tmpfs, with its mode if the spec asks for it.
    Memory(Option<u32>),
    /// `/proc` and `/sys`, whose files do not say their true sizes.
    Kernel,
}

#[derive(Clone, Debug)]
pub(super) struct Mount {
    /// Its target as the spec has it.
    declared: String,
    /// Where that leads.
    pub at: PathBuf,
    pub storage: Storage,
    pub read_only: bool,
}

pub(super) struct View {
    pub files: Arc<dyn Files>,
    /// The way to each tmpfs, if `files` has none.
    in_memory: Option<Arc<dyn Files>>,
    pub runtime: Handle,
    pub timeout: Duration,
    pub takes_devices: bool,
    /// The root first, and each mount after those that it is in.
    pub mounts: Vec<Mount>,
    /// What the runtime has said of each path.
    seen: HashMap<PathBuf, Option<Node>>,
}

/// What a walk along a path may know better than the runtime.
pub(super) trait StatCache {
    /// What is at this path, if the runtime need not be asked.
    fn cached(&mut self, path: &Path) -> Result<Option<Option<Node>>> {
        let _ = path;
        Ok(None)
    }

    /// The runtime is about to be asked.
    fn before_stat(&mut self) -> Result<()> {
        Ok(())
    }
}

impl StatCache for () {}

impl View {
    pub(super) fn open(
        (files, in_memory): (Arc<dyn Files>, Option<Arc<dyn Files>>),
        spec: &ContainerSpec,
        timeout: Duration,
        runtime: Handle,
        takes_devices: bool,
    ) -> Result<Self> {
        let mount = |target: &str, storage, read_only| Mount {
            declared: target.to_owned(),
            at: Path::new(target).components().collect(),
            storage,
            read_only,
        };
        let mounts = vec![
            mount("/", Storage::Root, spec.read_only),
            mount("/dev", Storage::Memory(None), false),
            mount("/proc", Storage::Kernel, true),
            mount("/sys", Storage::Kernel, true),
        ];
        let mut view = Self {
            files,
            in_memory: None,
            runtime,
            timeout,
            takes_devices,
            mounts,
            seen: HashMap::new(),
        };

        let volumes = spec.volumes.iter().map(|volume| {
            let is_bind = matches!(volume.source, MountSource::Bind(_));
            let storage = if is_bind { Storage::Bind } else { Storage::Volume };
            mount(&volume.target, storage, volume.read_only)
        });
        let tmpfs = spec.tmpfs.iter().map(|tmpfs| {
            let mode = tmpfs.mode.unwrap_or(DEFAULT_TMPFS_MODE);
            mount(&tmpfs.target, Storage::Memory(Some(mode)), false)
        });
        let mut own: Vec<_> = volumes.chain(tmpfs).collect();
        own.sort_by_key(|mount| mount.at.iter().count());
        // Each step along a target is a request. It is saved where no copy could turn on the answer.
        let limits = |mount: &Mount| mount.read_only || matches!(mount.storage, Storage::Memory(_));
        let matters = match view.files.visibility() {
            Visibility::Unknown => false,
            Visibility::Volumes => spec.read_only || own.iter().any(limits),
            Visibility::OneMount | Visibility::Everything => true,
        };
        for mut mount in own {
            if matters {
                match view.resolve(&mount.at, true) {
                    // A user who may not look there cannot copy there either.
                    Err(error) if error.reason() == Some(Reason::PermissionDenied) => {}
                    resolved => mount.at = resolved?.0,
                }
            }
            // What was seen at and below it may be what it hides.
            view.seen.retain(|path, _| !path.starts_with(&mount.at));
            view.mounts.retain(|earlier| {
                earlier.storage == Storage::Root || !earlier.at.starts_with(&mount.at)
            });
            view.mounts.push(mount);
        }
        // Only now, so that a copy which touches no tmpfs does not depend on it.
        view.in_memory = in_memory;
        let mut seen = std::mem::take(&mut view.seen);
        seen.retain(|path, _| !view.is_apart(view.mount_of(path)));
        view.seen = seen;
        Ok(view)
    }

    /// Waits for a call of the runtime's.
    pub(super) fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.runtime.block_on(in_time(self.timeout, call))
    }

    /// The number of the mount that a path is in.
    pub(super) fn mount_of(&self, path: &Path) -> usize {
        self.mounts.iter().rposition(|mount| path.starts_with(&mount.at)).unwrap_or(0)
    }

    pub(super) fn place(&self, path: &Path) -> Place {
        self.place_in(self.mount_of(path), path)
    }

    pub(super) fn place_in(&self, mount: usize, path: &Path) -> Place {
        let Mount { declared, at, storage, .. } = &self.mounts[mount];
        let is_own = matches!(storage, Storage::Volume | Storage::Bind);
        let below = path.strip_prefix(at).unwrap_or(path).to_owned();
        Place { path: path.to_owned(), mount: is_own.then(|| (declared.clone(), below)) }
    }

    /// Whether a mount is reached in that other way.
    pub(super) fn is_apart(&self, mount: usize) -> bool {
        self.in_memory.is_some() && matches!(self.mounts[mount].storage, Storage::Memory(_))
    }

    /// The files to ask about a path.
    pub(super) fn files_at(&self, path: &Path) -> &Arc<dyn Files> {
        self.in_memory
            .as_ref()
            .filter(|_| self.is_apart(self.mount_of(path)))
            .unwrap_or(&self.files)
    }

    pub(super) fn reaches(&self, mount: usize) -> bool {
        self.is_apart(mount) || self.runtime_reaches(mount)
    }

    pub(super) fn runtime_reaches(&self, mount: usize) -> bool {
        match self.mounts[mount].storage {
            Storage::Memory(None) | Storage::Kernel
                if self.files.visibility() == Visibility::Unknown =>
            {
                true
            }
            Storage::Memory(_) => self.files.visibility() == Visibility::Everything,
            storage => storage != Storage::Kernel,
        }
    }

    /// Fails unless there is a way to this path.
    pub(super) fn require_reach(&self, path: &Path) -> Result<()> {
        let mount = self.mount_of(path);
        let why = match self.mounts[mount].storage {
            _ if self.reaches(mount) => return Ok(()),
            Storage::Kernel => "is made up by the kernel: run cat through exec",
            _ if self.files.is_running() => {
                "is in a tmpfs, and no guest runs there: run tar through exec"
            }
            _ => "is in the tmpfs of a container that does not run",
        };
        Err(Error::unsupported(format_args!("copying {path:?}, which {why}")))
    }

    /// Where a path leads, and what is there. A link at its end is followed only if asked.
    pub(super) fn resolve(&mut self, path: &Path, follow: bool) -> Result<(PathBuf, Option<Node>)> {
        self.walk(Path::new("/"), path, follow, &mut ())
    }

    /// The same from a folder with no link in its path. Past something that is not a folder the
    /// rest is taken as it stands, and nothing is there.
    pub(super) fn walk(
        &mut self,
        from: &Path,
        path: &Path,
        follow: bool,
        cache: &mut impl StatCache,
    ) -> Result<(PathBuf, Option<Node>)> {
        let parts = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut at, mut node, mut links) = (from.to_owned(), Some(Node::Folder), 0);
        let mut left = parts(path);
        while let Some(part) = left.pop() {
            let in_folder = node == Some(Node::Folder);
            match part.as_encoded_bytes() {
                b"." => {}
                b".." => _ = at.pop(),
                b"/" => at = "/".into(),
                _ => {
                    at.push(part);
                    node = match cache.cached(&at)? {
                        Some(known) => known,
                        None if in_folder => self.stat(&at, cache)?,
                        None => None,
                    };
                }
            }
            let goes_on = follow || !left.is_empty();
            if let Some(Node::Link(target)) = node.as_ref().filter(|_| goes_on) {
                links += 1;
                if links > MOST_LINKS {
                    return Err(Error::invalid(format!("{path:?} leads through too many links")));
                }
                left.extend(parts(target));
                at.pop();
                node = Some(Node::Folder);
            }
        }
        Ok((at, node))
    }

    fn stat(&mut self, path: &Path, cache: &mut impl StatCache) -> Result<Option<Node>> {
        if let Some(node) = self.seen.get(path) {
            return Ok(node.clone());
        }
        let mut node = None;
        if self.reaches(self.mount_of(path)) {
            cache.before_stat()?;
            node = self.call(self.files_at(path).stat(&self.place(path)))?;
        }
        // The runtime makes the way to a mount only as it starts the container.
        let leads_to_mount = self.mounts.iter().any(|mount| mount.at.starts_with(path));
        node = node.or(leads_to_mount.then_some(Node::Folder));
        self.seen.insert(path.to_owned(), node.clone());
        Ok(node)
    }

    pub(super) fn has_seen_link(&self, path: &Path) -> bool {
        matches!(self.seen.get(path), Some(Some(Node::Link(_))))
    }
}

impl Drop for View {
    fn drop(&mut self) {
        if let Err(error) = self.call(self.files.close()) {
            tracing::warn!(%error, "what a copy needed could not be removed, and is left for gc");
        }
    }
}

pub(super) fn not_found(path: &Path) -> Error {
    path_not_found(&path.to_string_lossy())
}
