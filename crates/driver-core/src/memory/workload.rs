//! What simulated containers do.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sandbox_driver_api::{ContainerSpec, Namespace};

/// The images and commands of a [`Simulation`](super::Simulation). Every method has a default.
pub trait Workloads: Send + Sync + 'static {
    /// Whether the runtime has this image.
    fn has_image(&self, image: &str) -> bool {
        let _ = image;
        true
    }

    /// The id of the image that this name stands for at present, if images have ids.
    fn image_id(&self, image: &str) -> Option<String> {
        let _ = image;
        None
    }

    /// The runtime's words for why a container with these files of its own cannot start, if so.
    fn start_error(
        &self,
        spec: &ContainerSpec,
        files: &BTreeMap<String, Vec<u8>>,
    ) -> Option<String> {
        let _ = (spec, files);
        None
    }

    /// How a container behaves each time it starts. `None` if its command cannot start.
    fn program(&self, spec: &ContainerSpec) -> Option<Program> {
        let _ = spec;
        Some(Program::default())
    }

    /// The exit code and output of a command run through exec. `None` if it never ends.
    fn exec(&self, command: &[String], inside: &mut Inside<'_>) -> Option<(i32, Vec<u8>)> {
        let _ = (command, inside);
        Some((0, Vec::new()))
    }
}

pub(super) struct Idle;

impl Workloads for Idle {}

/// The behaviour of one simulated process. The default exits 143 at once on SIGTERM.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Program {
    /// The code that it exits with on SIGTERM, and how long after. `None` ignores the signal.
    pub on_term: Option<(i32, Duration)>,
    /// The code that it exits with by itself, and how long after its start.
    pub exits: Option<(i32, Duration)>,
    /// The ports on which it answers HTTP from its start.
    pub ports: BTreeSet<u16>,
}

impl Default for Program {
    fn default() -> Self {
        Self { on_term: Some((143, Duration::ZERO)), exits: None, ports: BTreeSet::new() }
    }
}

pub(super) type Files = BTreeMap<String, Vec<u8>>;

/// A container, as a command in it sees it.
#[derive(Debug)]
pub struct Inside<'a> {
    pub(super) spec: &'a ContainerSpec,
    pub(super) own: &'a mut Files,
    /// The files of volumes and bind sources, under the source's name.
    pub(super) mounted: &'a mut Files,
    pub(super) namespaces: &'a BTreeMap<Namespace, u32>,
}

impl Inside<'_> {
    /// Where a path's file is kept, and whether it may be written.
    fn locate(&mut self, path: &str) -> (&mut Files, String, bool) {
        for mount in &self.spec.volumes {
            if let Some(rest) =
                path.strip_prefix(&mount.target).filter(|rest| rest.starts_with('/'))
            {
                return (self.mounted, String::from(mount.source.clone()) + rest, !mount.read_only);
            }
        }
        (self.own, path.to_owned(), true)
    }

    /// The content of a file.
    pub fn read(&mut self, path: &str) -> Option<Vec<u8>> {
        let (files, name, _) = self.locate(path);
        files.get(&name).cloned()
    }

    /// Writes a file. Returns false if it is on a read-only volume.
    pub fn write(&mut self, path: &str, content: &[u8]) -> bool {
        let (files, name, writable) = self.locate(path);
        if writable {
            files.insert(name, content.to_vec());
        }
        writable
    }

    /// A number that is the same for two containers just if they share this namespace.
    pub fn namespace(&self, kind: Namespace) -> u32 {
        self.namespaces.get(&kind).copied().unwrap_or_default()
    }
}
