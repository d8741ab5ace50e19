//! Doing work with a container's root as one's own, so that no path or link can lead outside it.
//!
//! The work gets a thread with a root of its own, which ends with it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::chroot;
use std::path::{Path, PathBuf};

use containerd_client::types::Mount;
use nix::mount::{MntFlags, MsFlags};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};
use rustix::process::fchdir;

use super::{Bind, Root};

const NONE: Option<&str> = None;

impl Root {
    /// Does `work` inside. The calling thread is of no use afterwards.
    pub(super) fn enter<T>(self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        unshare(CloneFlags::CLONE_FS)?;
        rustix::process::umask(Mode::from_raw_mode(0o022));
        match self {
            Self::Folder(path) => std::env::set_current_dir(path)?,
            Self::Task { pid, container } => fchdir(task_root(pid, container.as_str())?)?,
            Self::Snapshot { at, layers, binds, read_only } => {
                unshare(CloneFlags::CLONE_NEWNS)?;
                nix::mount::mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
                let host = File::open("/")?;
                fs::create_dir_all(&at)?;
                layers.iter().try_for_each(|layer| mount(layer, &at))?;
                let done = furnish(&at, &binds, read_only).and_then(|()| work());
                // The thread's mounts would outlast it for a moment, and a task may start next.
                fchdir(host)?;
                chroot(".")?;
                nix::mount::umount2(&at, MntFlags::MNT_DETACH)?;
                return done;
            }
        }
        chroot(".").and_then(|()| work())
    }
}

/// The root of a process, once that is shown to be the container's.
fn task_root(pid: u32, container: &str) -> io::Result<std::os::fd::OwnedFd> {
    let process = File::open(format!("/proc/{pid}"))?;
    let open = |name| openat(&process, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    if !io::read_to_string(File::from(open("cgroup")?))?.contains(container) {
        return Err(io::Error::other("its task is not among this host's processes"));
    }
    Ok(open("root")?)
}

fn mount(layer: &Mount, at: &Path) -> io::Result<()> {
    let (mut flags, mut data) = (MsFlags::empty(), Vec::new());
    for option in &layer.options {
        match (option.as_str(), option.strip_prefix("lowerdir=")) {
            ("bind" | "rbind", _) => flags |= MsFlags::MS_BIND,
            (_, Some(folders)) => data.push(format!("lowerdir={}", shortened(folders)?)),
            _ => data.push(option.clone()),
        }
    }
    let (source, kind) = (Some(layer.source.as_str()), Some(layer.r#type.as_str()));
    Ok(nix::mount::mount(source, at, kind, flags, Some(data.join(",").as_str()))?)
}

/// A mount's options must fit in a page, so the layers are named from the folder that holds them.
fn shortened(folders: &str) -> io::Result<String> {
    let folders: Vec<_> = folders.split(':').map(Path::new).collect();
    let holds_all = |parent: &&Path| folders.iter().all(|folder| folder.starts_with(parent));
    let common = folders[0].ancestors().skip(1).find(holds_all).unwrap_or(Path::new("/"));
    std::env::set_current_dir(common)?;
    let short = folders.iter().map(|folder| folder.strip_prefix(common).unwrap_or(folder));
    Ok(short.map(|folder| folder.display().to_string()).collect::<Vec<_>>().join(":"))
}

/// Enters `root`, and mounts the volumes from inside, where a link cannot misplace them.
fn furnish(root: &Path, binds: &[Bind], read_only: bool) -> io::Result<()> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    let present = binds.iter().filter(|bind| bind.source.exists());
    let trees =
        present.map(|bind| Ok((bind, bind.source.is_dir(), open_tree(CWD, &bind.source, flags)?)));
    let trees = trees.collect::<io::Result<Vec<_>>>()?;
    std::env::set_current_dir(root)?;
    chroot(".")?;
    let mut sealed: Vec<PathBuf> = read_only.then(|| "/".into()).into_iter().collect();
    for (Bind { target, read_only, .. }, is_folder, tree) in trees {
        fs::create_dir_all(if is_folder { target } else { target.parent().unwrap_or(target) })?;
        if target.symlink_metadata().is_err() {
            File::create_new(target)?;
        }
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        move_mount(tree, "", CWD, target, flags)?;
        sealed.extend(read_only.then(|| target.clone()));
    }
    let flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
    Ok(sealed.iter().try_for_each(|path| nix::mount::mount(NONE, path, NONE, flags, NONE))?)
}
