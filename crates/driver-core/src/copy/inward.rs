//! Copying an archive into a container.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Cursor, Read};
use std::path::{Path, PathBuf};

use sandbox_driver_api::{Error, Result};
use tokio_util::task::AbortOnDropHandle;

use super::view::{StatCache, Storage, View, not_found};
use crate::archive::{self, Entries, Entry, Kind, PipeWriter};
use crate::backend::{NAME_FILES, Node, Place, Visibility};
use crate::timeout::unless_stalled;

/// This much of an archive is checked before anything is written.
const DRY_RUN_BYTES: usize = 8 << 20;

pub(super) fn copy(
    view: &mut View,
    given: &str,
    source: &mut dyn Read,
    follow: bool,
) -> Result<()> {
    let (folder, node) = view.resolve(Path::new(given), true)?;
    view.require_reach(&folder)?;
    if node != Some(Node::Folder) {
        return Err(not_found(Path::new(given)));
    }
    let (mut plain, compression) = archive::decompress(source).map_err(bad_archive)?;
    let mut run = |source: &mut dyn Read, writes: bool| {
        let mut transfer = Transfer::new(view, &folder, follow, writes);
        let mut sent = transfer.all(Entries::new(&mut *source));
        if compression.is_some() {
            // Its checksum comes last.
            sent = sent
                .and_then(|()| io::copy(source, &mut io::sink()).map(drop).map_err(bad_archive));
        }
        sent.and(transfer.progress.end_upload())
    };

    let mut recorder = Recorder { source: &mut plain, bytes: Vec::new(), is_full: false };
    let dry_run = run(&mut recorder, false);
    let Recorder { bytes, is_full, .. } = recorder;
    if !is_full {
        dry_run?;
    }
    run(&mut Cursor::new(bytes).chain(plain), true).map_err(Error::with_outcome_unknown)
}

pub(super) fn shape_mount_points(view: &View) -> Result<()> {
    for (number, mount) in view.mounts.iter().enumerate() {
        let Storage::Memory(Some(mode)) = mount.storage else { continue };
        let outer = view.mounts[..number].iter().rposition(|outer| mount.at.starts_with(&outer.at));
        // A folder of the host is not the driver's to change, and one in a tmpfs is made anew.
        let is_own = |outer: &usize| match view.mounts[*outer].storage {
            Storage::Volume => !view.mounts[*outer].read_only,
            storage => storage == Storage::Root,
        };
        let Some(outer) = outer.filter(is_own) else { continue };
        // A folder that is in a volume already is somebody's data.
        if outer > 0 && view.call(view.files.stat(&view.place_in(outer, &mount.at)))?.is_some() {
            continue;
        }
        let top = &view.mounts[outer].at;
        let folder = if view.files.unpacks_at_root() {
            view.place("/".as_ref())
        } else {
            view.place_in(outer, top)
        };
        let mut upload = Upload::begin(view, folder);
        let sent = upload.send(&Entry::new(&mount.at, Kind::Folder, mode), io::empty());
        upload.end(sent.is_ok())?;
    }
    Ok(())
}

fn bad_archive(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| Error::invalid(format!("cannot copy: {error}")))
}

/// Keeps what it reads, and fails once that is too much.
struct Recorder<'a> {
    source: &'a mut dyn Read,
    bytes: Vec<u8>,
    is_full: bool,
}

impl Read for Recorder<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.is_full = self.bytes.len() >= DRY_RUN_BYTES;
        if self.is_full {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let read = self.source.read(buffer)?;
        self.bytes.extend(&buffer[..read]);
        Ok(read)
    }
}

/// One archive on its way to the runtime.
struct Upload {
    folder: Place,
    writer: PipeWriter,
    unpacked: AbortOnDropHandle<Result<()>>,
    runtime: tokio::runtime::Handle,
}

impl Upload {
    fn begin(view: &View, folder: Place) -> Self {
        let ((writer, reader), files) = (archive::pipe(), view.files_at(&folder.path).clone());
        let (place, timeout) = (folder.clone(), view.timeout);
        let unpack = async move {
            unless_stalled(timeout, reader, |archive| files.unpack(&place, archive)).await
        };
        let unpacked = AbortOnDropHandle::new(view.runtime.spawn(unpack));
        Self { folder, writer, unpacked, runtime: view.runtime.clone() }
    }

    /// Sends an entry that is named by its path in the container.
    fn send(&mut self, entry: &Entry, content: impl Read) -> io::Result<()> {
        let below = |path: &Path| path.strip_prefix(&self.folder.path).unwrap_or(path).to_owned();
        let kind = match &entry.kind {
            Kind::HardLink(first) => Kind::HardLink(below(first)),
            kind => kind.clone(),
        };
        Entry { name: below(&entry.name), kind, ..entry.clone() }.write(content, self.writer.out())
    }

    fn end(mut self, is_whole: bool) -> Result<()> {
        let ended = match is_whole {
            true => archive::write_end(self.writer.out()),
            false => Err(io::Error::other("the archive broke off")),
        };
        self.writer.close(ended);
        let unpacked = self.runtime.block_on(self.unpacked);
        unpacked.unwrap_or_else(|_| Err(Error::runtime("the copy was cut short")))
    }
}

/// What a transfer has done so far. Paths are kept as hashes, since there may be millions.
struct Progress {
    hasher: RandomState,
    folders: HashSet<u64>,
    /// The folders that the archive implies and the container lacked, which hold nothing else.
    fresh: HashSet<u64>,
    /// The links that it has made or replaced. No later entry may go through one.
    links: HashSet<u64>,
    upload: Option<Upload>,
    /// The name of the entry in hand.
    name: PathBuf,
}

impl Progress {
    fn key(&self, path: &Path) -> u64 {
        self.hasher.hash_one(path)
    }

    fn end_upload(&mut self) -> Result<()> {
        self.upload.take().map_or(Ok(()), |upload| upload.end(true))
    }
}

impl StatCache for Progress {
    fn cached(&mut self, path: &Path) -> Result<Option<Option<Node>>> {
        let key = self.key(path);
        if self.links.contains(&key) {
            return Err(bad_archive(archive::escapes(&self.name)));
        }
        let in_fresh =
            || path.parent().is_some_and(|parent| self.fresh.contains(&self.key(parent)));
        Ok(self.folders.contains(&key).then_some(Some(Node::Folder)).or(in_fresh().then_some(None)))
    }

    /// Docker answers nothing about a container while it unpacks an archive in it.
    fn before_stat(&mut self) -> Result<()> {
        self.end_upload()
    }
}

struct Transfer<'a> {
    view: &'a mut View,
    folder: &'a Path,
    follow_link: bool,
    /// False in a dry run.
    writes: bool,
    progress: Progress,
    /// The last entry's folder, as the archive names it and as the container does.
    last_parent: (PathBuf, PathBuf),
    /// The archive's folders that hold the entry in hand.
    open: Vec<Entry>,
    /// The capabilities of the files that have any.
    capable: HashMap<u64, (String, Vec<u8>)>,
}

impl<'a> Transfer<'a> {
    fn new(view: &'a mut View, folder: &'a Path, follow_link: bool, writes: bool) -> Self {
        let [folders, fresh, links] = Default::default();
        let (hasher, name) = (RandomState::new(), PathBuf::new());
        let progress = Progress { hasher, folders, fresh, links, upload: None, name };
        let last_parent = (PathBuf::new(), folder.to_owned());
        Self {
            view,
            folder,
            follow_link,
            writes,
            progress,
            last_parent,
            open: Vec::new(),
            capable: HashMap::new(),
        }
    }

    fn all(&mut self, mut entries: Entries<impl Read>) -> Result<()> {
        // Their entries may need an upload of their own, which must follow what goes into them.
        let mut mount_points = BTreeMap::new();
        while let Some(entry) = entries.next_entry().map_err(bad_archive)? {
            match self.admit(entry)?.filter(|_| self.writes) {
                Some(entry) if self.view.mounts.iter().any(|mount| mount.at == entry.name) => {
                    mount_points.insert(entry.name.clone(), entry);
                }
                Some(entry) => self.send(entry, &mut entries)?,
                None => {}
            }
        }
        mount_points.into_values().try_for_each(|entry| {
            self.open.clear();
            self.send(entry, io::empty())
        })
    }

    /// Where an entry of this name goes.
    fn locate(&mut self, name: &Path, follow: bool) -> Result<PathBuf> {
        let parent = name.parent().unwrap_or(name);
        if follow {
            return Ok(self.view.walk(self.folder, name, true, &mut self.progress)?.0);
        }
        if parent != self.last_parent.0 {
            let (path, node) = self.view.walk(self.folder, parent, true, &mut self.progress)?;
            match node {
                Some(Node::Folder) => {}
                Some(_) => return Err(bad_archive(archive::clash(parent))),
                None => {
                    self.progress.fresh.insert(self.progress.key(&path));
                    // The runtime is about to make it, and those above it.
                    let keys: Vec<_> = path.ancestors().map(|up| self.progress.key(up)).collect();
                    self.progress.folders.extend(keys);
                }
            }
            self.last_parent = (parent.to_owned(), path);
        }
        Ok(self.last_parent.1.iter().chain(name.file_name()).collect())
    }

    /// Checks an entry, and names it by its path in the container. `None` if it is to be skipped.
    fn admit(&mut self, mut entry: Entry) -> Result<Option<Entry>> {
        let name = std::mem::take(&mut entry.name);
        let is_folder = entry.kind == Kind::Folder;
        match entry.kind {
            // The destination keeps its own owner and mode.
            Kind::Folder if name.as_os_str().is_empty() => return Ok(None),
            _ if name.as_os_str().is_empty() => {
                return Err(bad_archive(archive::clash(self.folder)));
            }
            Kind::Device(..) if !self.view.takes_devices => {
                return Err(Error::invalid(format!("cannot copy: the entry {name:?} is a device")));
            }
            _ => self.progress.name.clone_from(&name),
        }
        let is_top_file = matches!(entry.kind, Kind::File(_)) && name.iter().count() == 1;
        let path = self.locate(&name, self.follow_link && is_top_file)?;
        let mount = self.view.mount_of(&path);
        let is_mount_point = self.view.mounts[mount].at == path;
        if is_folder && is_mount_point && !self.view.reaches(mount) {
            return Ok(None);
        }
        self.view.require_reach(&path)?;
        if self.view.mounts[mount].read_only {
            return Err(Error::invalid(format!("cannot copy: {path:?} is read-only")));
        }
        if !is_folder && (is_mount_point || NAME_FILES.iter().any(|file| path == Path::new(file))) {
            let message =
                format!("cannot copy: {path:?} is a mount point: write to it through exec");
            return Err(Error::invalid(message));
        }
        if let Kind::HardLink(first) = &mut entry.kind {
            *first = self.locate(first, false)?;
            if self.view.mount_of(first) != mount {
                let message =
                    format!("cannot copy: {path:?} is a hard link to {first:?}, in another mount");
                return Err(Error::invalid(message));
            }
        }
        self.note(&entry.kind, &path)?;
        entry.keep_portable_xattrs();
        // A daemon gives a file its owner again at each hard link, which clears its capabilities.
        match &entry.kind {
            Kind::HardLink(first) => {
                entry.xattrs = Vec::from_iter(self.capable.get(&self.progress.key(first)).cloned());
            }
            _ => {
                let key = self.progress.key(&path);
                self.capable.remove(&key);
                self.capable.extend(entry.capabilities().map(|held| (key, held.clone())));
            }
        }
        Ok(Some(Entry { name: path, ..entry }))
    }

    fn note(&mut self, kind: &Kind, path: &Path) -> Result<()> {
        let (key, progress) = (self.progress.key(path), &mut self.progress);
        let is_link = match kind {
            Kind::Folder if progress.links.contains(&key) || self.view.has_seen_link(path) => {
                return Err(bad_archive(archive::clash(path)));
            }
            Kind::Folder => return Ok(_ = progress.folders.insert(key)),
            _ if progress.folders.contains(&key) => return Err(bad_archive(archive::clash(path))),
            Kind::HardLink(first) => progress.links.contains(&progress.key(first)),
            kind => matches!(kind, Kind::Symlink(_)),
        };
        if is_link || self.view.has_seen_link(path) {
            progress.links.insert(key);
            self.last_parent = (PathBuf::new(), self.folder.to_owned());
        }
        Ok(())
    }

    /// The folder in which the runtime is to unpack an entry.
    fn folder_for(&self, entry: &Entry) -> Place {
        let (view, path) = (&self.view, &entry.name);
        let mount = view.mount_of(path);
        let top = &view.mounts[mount].at;
        let first = if let Kind::HardLink(first) = &entry.kind { first } else { path };
        let holds = |path: &Path| path.parent().is_some_and(|up| up.starts_with(self.folder));
        match path.parent() {
            _ if view.is_apart(mount) => view.place(top),
            _ if view.files.unpacks_at_root() => view.place("/".as_ref()),
            Some(parent) if path == top && view.files.visibility() != Visibility::OneMount => {
                view.place(parent)
            }
            _ if holds(path) && holds(first) && self.folder.starts_with(top) => {
                view.place(self.folder)
            }
            _ => view.place(top),
        }
    }

    fn send(&mut self, entry: Entry, content: impl Read) -> Result<()> {
        let folder = self.folder_for(&entry);
        self.open.retain(|open| entry.name.starts_with(&open.name));
        let mut sent = Ok(());
        let mut upload = match self.progress.upload.take_if(|upload| upload.folder == folder) {
            Some(upload) => upload,
            None => {
                self.progress.end_upload()?;
                // A folder gets its time at the end of the upload that names it. So each upload
                // names again the folders that it is about to add to.
                let mount = self.view.mount_of(&entry.name);
                let mut again = self.open.iter().filter(|open| {
                    let is_below =
                        open.name.parent().is_some_and(|up| up.starts_with(&folder.path));
                    is_below
                        && (self.view.mount_of(&open.name) == mount
                            || self.view.files.unpacks_at_root())
                });
                let mut upload = Upload::begin(self.view, folder.clone());
                sent = again.try_for_each(|open| upload.send(open, io::empty()));
                upload
            }
        };
        if let Err(error) = sent.and_then(|()| upload.send(&entry, content)) {
            // A closed pipe is the runtime's doing, and its own error says why.
            let theirs =
                upload.end(false).err().filter(|_| error.kind() == io::ErrorKind::BrokenPipe);
            return Err(theirs.unwrap_or_else(|| bad_archive(error)));
        }
        self.progress.upload = Some(upload);
        if entry.kind == Kind::Folder {
            self.open.push(entry);
        }
        Ok(())
    }
}
