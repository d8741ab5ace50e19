//! A Pod's volumes: the guest, claims, file systems in memory, and the spec's files.

use k8s_openapi::api::core::v1::{
    ConfigMapProjection, EmptyDirVolumeSource, KeyToPath, PersistentVolumeClaim,
    PersistentVolumeClaimSpec, PersistentVolumeClaimVolumeSource, ProjectedVolumeSource,
    SecretVolumeSource, Volume, VolumeMount, VolumeProjection, VolumeResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use sandbox_driver_api::{ByteSize, ContainerSpec, File, Tmpfs};

use super::guest::{GUEST_FOLDER, GuestParts};
use super::names::{PART_LABEL, Part, claim_name};
use super::secret::file_key;
use super::security::Identity;
use crate::KubernetesOptions;
use crate::model::Generation;

/// The volumes with the spec's files as the Secret has them, and as the init container leaves them.
const SOURCES: &str = "files";
const PLACED: &str = "placed";
const FILE_MODE: u32 = 0o644;
const TMPFS_MODE: u32 = 0o1777;

pub(super) fn quantity(size: ByteSize) -> Quantity {
    Quantity(size.bytes().to_string())
}

pub(crate) fn claim(volume: &str, options: &KubernetesOptions) -> PersistentVolumeClaim {
    let (name, labels) = (Some(claim_name(volume)), Some(Part::Volume.labels(None)));
    let requests = Some([("storage".to_owned(), quantity(options.volume_size))].into());
    let spec = PersistentVolumeClaimSpec {
        access_modes: Some(vec!["ReadWriteOnce".to_owned()]),
        storage_class_name: options.storage_class.clone(),
        resources: Some(VolumeResourceRequirements { requests, limits: None }),
        ..PersistentVolumeClaimSpec::default()
    };
    let metadata = ObjectMeta { name, labels, ..ObjectMeta::default() };
    PersistentVolumeClaim { metadata, spec: Some(spec), status: None }
}

pub(crate) fn is_own_claim(claim: &PersistentVolumeClaim) -> bool {
    let part = claim.metadata.labels.as_ref().and_then(|labels| labels.get(PART_LABEL));
    part.is_some_and(|part| part == Part::Volume.as_str())
}

fn is_shaped(tmpfs: &Tmpfs) -> bool {
    tmpfs.mode.is_some_and(|mode| mode != TMPFS_MODE) || tmpfs.uid > Some(0) || tmpfs.gid > Some(0)
}

/// Whether it has a file or a tmpfs that a volume alone cannot give its owner or mode.
pub(super) fn has_owners(spec: &ContainerSpec) -> bool {
    spec.files.iter().any(|file| (file.uid, file.gid) != (0, 0)) || spec.tmpfs.iter().any(is_shaped)
}

/// Whether an `fsGroup` would let more users read it.
pub(super) fn is_private(file: &File) -> bool {
    file.mode.unwrap_or(FILE_MODE) & 0o004 == 0
}

/// Whether it gives its Pod an `fsGroup`, since a new volume is root's.
pub(super) fn needs_group(spec: &ContainerSpec, user: Identity) -> bool {
    user.uid > Some(0) && spec.volumes.iter().any(|mount| !mount.read_only)
}

/// Gathers a Pod's volumes as its containers are made.
pub(super) struct Mounts<'a> {
    generation: &'a Generation,
    /// Whether the Pod has an `fsGroup`, which would make each file of a Secret its group's to read.
    has_group: bool,
    volumes: Vec<Volume>,
    files: Vec<KeyToPath>,
    /// What the init container mounts, and its arguments.
    pub setup: (Vec<VolumeMount>, Vec<String>),
}

fn mount(volume: &str, target: &str, read_only: bool) -> VolumeMount {
    let (name, mount_path) = (volume.to_owned(), target.to_owned());
    VolumeMount { name, mount_path, read_only: Some(read_only), ..VolumeMount::default() }
}

fn in_memory(size: Option<ByteSize>) -> Volume {
    let mut source = EmptyDirVolumeSource::default();
    (source.medium, source.size_limit) = (Some("Memory".to_owned()), size.map(quantity));
    Volume { empty_dir: Some(source), ..Volume::default() }
}

impl<'a> Mounts<'a> {
    pub(super) fn new(generation: &'a Generation, has_group: bool) -> Self {
        Self {
            generation,
            has_group,
            volumes: Vec::new(),
            files: Vec::new(),
            setup: Default::default(),
        }
    }

    fn add(&mut self, name: &str, volume: Volume) {
        if self.volumes.iter().all(|own| own.name != name) {
            self.volumes.push(Volume { name: name.to_owned(), ..volume });
        }
    }

    pub(super) fn guest(&mut self) -> Option<VolumeMount> {
        let parts = GuestParts::get().filter(|_| self.generation.has_guest)?;
        let source = |name: &String| VolumeProjection {
            config_map: Some(ConfigMapProjection {
                name: name.clone(),
                ..ConfigMapProjection::default()
            }),
            ..VolumeProjection::default()
        };
        let mut projected = ProjectedVolumeSource::default();
        (projected.sources, projected.default_mode) =
            (Some(parts.names.iter().map(source).collect()), Some(0o555));
        self.add("guest", Volume { projected: Some(projected), ..Volume::default() });
        Some(mount("guest", GUEST_FOLDER, true))
    }

    /// Has the init container give a path in a volume its mode and owner. Gives where it sees that volume.
    fn in_setup(&mut self, volume: &str) -> String {
        let folder = format!("/dev/.sandbox-{volume}");
        if self.setup.0.iter().all(|own| own.name != volume) {
            self.setup.0.push(mount(volume, &folder, volume == SOURCES));
        }
        folder
    }

    fn place(&mut self, source: String, target: String, numbers: [u32; 3]) {
        self.setup
            .1
            .extend([source, target].into_iter().chain(numbers.map(|number| number.to_string())));
    }

    pub(super) fn of_workload(&mut self, place: usize, spec: &ContainerSpec) -> Vec<VolumeMount> {
        let mut mounts = Vec::from_iter(self.guest());
        for own in &spec.volumes {
            let volume = own.volume_name().unwrap_or_default();
            let number = self.generation.volumes.iter().position(|known| known == volume);
            let name = format!("volume-{}", number.unwrap_or_default());
            let source = PersistentVolumeClaimVolumeSource {
                claim_name: claim_name(volume),
                read_only: Some(true),
            };
            self.add(&name, Volume { persistent_volume_claim: Some(source), ..Volume::default() });
            // A kubelet gives each file of a writable claim to the Pod's `fsGroup`.
            let added = self.volumes.iter_mut().filter(|volume| volume.name == name);
            for source in added.filter_map(|volume| volume.persistent_volume_claim.as_mut()) {
                source.read_only.take_if(|_| !own.read_only);
            }
            mounts.push(mount(&name, &own.target, own.read_only));
        }
        for (number, tmpfs) in spec.tmpfs.iter().enumerate() {
            let name = format!("tmpfs-{place}-{number}");
            self.add(&name, in_memory(tmpfs.size));
            mounts.push(mount(&name, &tmpfs.target, false));
            if is_shaped(tmpfs) {
                let (folder, mode) = (self.in_setup(&name), tmpfs.mode.unwrap_or(TMPFS_MODE));
                self.place(
                    String::new(),
                    folder,
                    [mode, tmpfs.uid.unwrap_or(0), tmpfs.gid.unwrap_or(0)],
                );
            }
        }
        for (number, file) in spec.files.iter().enumerate() {
            let (key, mode) = (file_key(place, number), file.mode.unwrap_or(FILE_MODE));
            let is_placed = self.has_group && is_private(file) || (file.uid, file.gid) != (0, 0);
            let mut item = KeyToPath::default();
            (item.key, item.path, item.mode) = (key.clone(), key.clone(), Some(mode.cast_signed()));
            self.files.push(item);
            if is_placed {
                self.add(PLACED, in_memory(None));
                let [source, target] =
                    [SOURCES, PLACED].map(|volume| format!("{}/{key}", self.in_setup(volume)));
                self.place(source, target, [mode, file.uid, file.gid]);
            }
            let volume = if is_placed { PLACED } else { SOURCES };
            mounts.push(VolumeMount { sub_path: Some(key), ..mount(volume, &file.target, true) });
        }
        mounts
    }

    pub(super) fn into_volumes(mut self) -> Vec<Volume> {
        if !self.files.is_empty() {
            let mut secret = SecretVolumeSource::default();
            (secret.secret_name, secret.items) =
                (Some(self.generation.key.clone()), Some(std::mem::take(&mut self.files)));
            self.add(SOURCES, Volume { secret: Some(secret), ..Volume::default() });
        }
        self.volumes
    }
}
