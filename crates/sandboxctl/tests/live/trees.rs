//! Generated trees go into a container and out again, and must come back as `cp -a` leaves them.
//!
//! `TREES` sets how many, and `TREES_FROM` the first seed.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use sandbox_driver::{
    ContainerSpec, CopyOptions, DeleteOptions, Mount, SandboxDriver, SandboxSpec, StopOptions,
    archive,
};
use sandbox_driver_conformance::{Harness, Setup};
use sandbox_driver_testbed::{Runtime, Testbed};

use crate::ctl::Ctl;

/// Where trees go, in turn: in the root, through a link, through a link into a volume, and across a
/// volume that is their folder `data`.
const FOLDERS: [&str; 4] = ["/tmp", "/lib", "/var/run/app", "/opt"];
/// This many trees share a sandbox: a third before it starts, a third while it runs, a third after.
const BATCH: u64 = 12;
const NAMES: [&[u8]; 12] = [
    b"a",
    b"b c",
    b"-rf",
    b"*?[\\",
    b"\xc3\xa9\xe2\x82\xac",
    b"\xff\xfe",
    b"line\nbreak",
    b"dev",
    b"sys",
    b".hidden",
    b"%2F&x=#",
    b"...",
];
const CAPABILITIES: &str = "security.capability";

/// Fills a folder. A name has one kind in every tree, so that two trees can be merged.
fn grow(rng: &mut Rng, folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    fs::create_dir(folder)?;
    for _ in 0..rng.usize(0..7) {
        let is_folder = depth < 4 && rng.u8(0..3) == 0;
        let mut name = NAMES[rng.usize(..NAMES.len())].to_vec();
        name.extend(if is_folder { &b""[..] } else { b".f" });
        name.resize(name.len() + [0, 0, 0, 99, 230][rng.usize(..5)], b'x');
        let path = folder.join(OsStr::from_bytes(&name));
        match rng.u8(0..8) {
            _ if path.symlink_metadata().is_ok() => {}
            _ if is_folder => grow(rng, &path, depth + 1, files)?,
            0 => symlink(
                ["a", "/etc/passwd", "../..", "no/where", &"long/".repeat(60)][rng.usize(..5)],
                &path,
            )?,
            1 => rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RWXU, 0)?,
            2 | 3 if !files.is_empty() => fs::hard_link(&files[rng.usize(..files.len())], &path)?,
            _ => {
                let mut bytes = vec![0; [0, 1, 511, 512, 513, 70_000][rng.usize(..6)]];
                rng.fill(&mut bytes);
                File::create(&path)?.write_all_at(&bytes, [0, 0, 0, 300_000][rng.usize(..4)])?;
                files.push(path);
            }
        }
    }
    Ok(())
}

/// Gives everything an owner, a mode, attributes and a time.
fn adorn(rng: &mut Rng, path: &Path) -> Result<()> {
    let kind = path.symlink_metadata()?.file_type();
    if kind.is_dir() {
        let mut children =
            fs::read_dir(path)?.map(|child| Ok(child?.path())).collect::<Result<Vec<_>>>()?;
        children.sort();
        children.iter().try_for_each(|child| adorn(rng, child))?;
    }
    let mut id = || Some([0, 1000, 65534, 3_000_000][rng.usize(..4)]);
    lchown(path, id(), id())?;
    if !kind.is_symlink() {
        fs::set_permissions(path, Permissions::from_mode(rng.u32(..=0o7777)))?;
    }
    let mut binds_ports = [0; 20];
    binds_ports[..6].copy_from_slice(&[1, 0, 0, 2, 0, 4]);
    match rng.u8(0..6) {
        0 if kind.is_file() => {
            rustix::fs::setxattr(path, CAPABILITIES, &binds_ports, XattrFlags::empty())?
        }
        1 if kind.is_file() => {
            rustix::fs::setxattr(path, "user.note", b"a\n\0=b", XattrFlags::empty())?
        }
        _ => {}
    }
    let at = Timespec { tv_sec: rng.i64(1..2_000_000_000), tv_nsec: rng.i64(0..1_000_000_000) };
    let times = Timestamps { last_access: at, last_modification: at };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn generate(rng: &mut Rng, top: &Path) -> Result<()> {
    grow(rng, top, 0, &mut Vec::new())?;
    // No hard link can lead into a volume, so this folder has files of its own.
    grow(rng, &top.join("data"), 1, &mut Vec::new())?;
    adorn(rng, top)
}

/// What a way in and out is documented to keep.
#[derive(Clone, Copy)]
struct Kept {
    owners: bool,
    privileges: bool,
    notes: bool,
}

/// A line for each path.
fn describe(top: &Path, kept: Kept) -> Result<BTreeMap<PathBuf, String>> {
    let (mut paths, mut pending) = (BTreeMap::new(), vec![top.to_owned()]);
    while let Some(path) = pending.pop() {
        let found = path.symlink_metadata()?;
        if found.is_dir() {
            pending.extend(fs::read_dir(&path)?.flatten().map(|child| child.path()));
        }
        paths.insert(path, found);
    }
    let (mut lines, mut inodes) = (BTreeMap::new(), HashMap::new());
    for (path, found) in paths {
        let (kind, count) = (found.file_type(), inodes.len());
        let content = match kind {
            _ if kind.is_symlink() => format!("{:?}", fs::read_link(&path)?),
            _ if kind.is_dir() || kind.is_fifo() => String::new(),
            _ => format!(
                "{:x}",
                std::hash::BuildHasher::hash_one(
                    &std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::default(),
                    fs::read(&path)?
                )
            ),
        };
        let attribute = |key: &str, is_kept: bool| {
            let mut value = [0; 64];
            let length = rustix::fs::lgetxattr(&path, key, &mut value).ok().filter(|_| is_kept);
            length.map(|length| value[..length].to_vec())
        };
        let dropped = if kept.privileges {
            0
        } else if kind.is_dir() {
            0o4000
        } else {
            0o7000
        };
        let line = format!(
            "{:o} {:?} at {} inode {} {content} {:?} {:?}",
            found.mode() & !dropped,
            kept.owners.then(|| (found.uid(), found.gid())),
            found.mtime(),
            inodes.entry(found.ino()).or_insert(count),
            attribute(CAPABILITIES, kept.privileges),
            attribute("user.note", kept.notes),
        );
        lines.insert(path.strip_prefix(top)?.to_owned(), line);
    }
    Ok(lines)
}

fn same(expected: &Path, found: &Path, kept: Kept) -> Result<()> {
    let (expected, found) = (describe(expected, kept)?, describe(found, kept)?);
    let wrong =
        expected.keys().chain(found.keys()).find(|path| expected.get(*path) != found.get(*path));
    wrong.map_or(Ok(()), |path| {
        anyhow::bail!("{path:?} is {:?}, and not {:?}", found.get(path), expected.get(path))
    })
}

struct Trip<'a> {
    ctl: Ctl,
    testbed: &'a Testbed,
    driver: &'a dyn SandboxDriver,
    /// What the runtime's archives carry out.
    carried: Kept,
}

impl Trip<'_> {
    async fn make(&self, seed: u64) -> Result<()> {
        let (mut rng, at) =
            (Rng::with_seed(seed), |name: &str| self.testbed.scratch(&format!("trip/{name}")));
        let (folder, top) = (FOLDERS[(seed % 4) as usize], format!("t{seed}"));
        let (by_tar, options) = (rng.bool(), CopyOptions::default);
        self.ctl.shell("rm -rf trip; mkdir -p trip/{0,1,model,unpacked}").await?;
        // The second tree lands on the first.
        for round in 0..2 {
            let tree = at(&format!("{round}/{top}"));
            generate(&mut rng, &tree)?;
            self.ctl
                .shell(&format!("cp -a --remove-destination trip/{round}/{top} trip/model"))
                .await?;
            // `cp` leaves an existing folder its sticky and setgid bits where the source has none.
            let modes = format!(
                "cd trip/{round}; find {top} -type d -exec chmod --reference={{}} ../model/{{}} ';'"
            );
            self.ctl.shell(&modes).await?;
            if by_tar {
                let form =
                    ["--format=posix", "--format=posix -S", "--format=posix -z"][rng.usize(..3)];
                self.ctl
                    .shell(&format!("tar -C trip/{round} {form} --xattrs -cf trip/in.tar {top}"))
                    .await?;
                let file = Box::pin(tokio::fs::File::open(at("in.tar")).await?);
                self.driver.copy_in("web", folder, file, options()).await?;
            } else {
                archive::upload(self.driver, "web", &tree, folder, options()).await?;
            }
        }
        let (inside, model) = (format!("{folder}/{top}"), at(&format!("model/{top}")));
        archive::download(self.driver, "web", &inside, &at("back"), options()).await?;
        same(&model, &at("back"), Kept { owners: false, privileges: false, ..self.carried })
            .context("downloaded")?;

        let mut file = tokio::fs::File::create(at("out.tar")).await?;
        tokio::io::copy(&mut self.driver.copy_out("web", &inside, options()).await?, &mut file)
            .await?;
        self.ctl.shell("tar -C trip/unpacked --xattrs --xattrs-include='*' --numeric-owner --delay-directory-restore -xpf trip/out.tar").await?;
        let kept = Kept { owners: by_tar && self.carried.owners, ..self.carried };
        same(&model, &at(&format!("unpacked/{top}")), kept).context("as an archive")
    }
}

pub(crate) async fn round_trips(testbed: &Testbed) -> Result<()> {
    let number = |name, usual: u64| std::env::var(name).map_or(Ok(usual), |text| text.parse());
    let (first, count) = (number("TREES_FROM", 0)?, number("TREES", 2 * BATCH)?);
    let image = testbed.realistic_image().await?.name;
    for (batch, begin) in (first..first + count).step_by(BATCH as usize).enumerate() {
        let seeds = begin..(begin + BATCH).min(first + count);
        // Behind a proxy the driver has only the runtime's API.
        let mut setup = Setup::default();
        (setup.faulty_link, setup.state) = (batch % 2 == 1, batch as u32);
        let driver = testbed.open(&setup).await?;
        let mut main = ContainerSpec::new(&image).volume(Mount::volume("app", "/run/app"));
        for seed in seeds.clone().filter(|seed| seed % 4 == 3) {
            main.volumes.push(Mount::volume(format!("data{seed}"), format!("/opt/t{seed}/data")));
        }
        driver.create(SandboxSpec::new("web", main.command(["sleep", "86400"]))).await?;
        let carried = Kept {
            owners: testbed.runtime() != Runtime::Podman || !setup.faulty_link,
            privileges: true,
            notes: testbed.runtime() != Runtime::Docker,
        };
        let trip = Trip { ctl: Ctl::new(testbed), testbed, driver: &*driver, carried };
        for seed in seeds {
            match seed - begin {
                4 => drop(driver.start("web").await?),
                8 => drop(driver.stop("web", StopOptions::default().grace(Duration::ZERO)).await?),
                _ => {}
            }
            trip.make(seed).await.with_context(|| format!("the tree {seed}, with {setup:?}"))?;
        }
        ensure!(testbed.containers().await?.len() == 1, "a copy has left a container");
        driver.delete("web", DeleteOptions::default().volumes(true)).await?;
    }
    println!("{}: {count} trees came back unchanged", testbed.runtime());
    Ok(())
}
