//! Copying files into and out of a container.

use std::collections::BTreeMap;
use std::io::{Cursor, Read};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    Capability, CopyOptions, ErrorKind, Mount, SandboxDriver, SandboxSpec, StopOptions, Tmpfs,
};
use tar::{EntryType, Header};
use tokio::io::AsyncReadExt;

use super::exec::noise;
use crate::fixture::{Fixture, refused, shell};

/// What an archive holds under one name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Entry {
    Folder,
    /// Its mode, its owner and its content. Owners count only on the way in.
    File(u32, u64, Vec<u8>),
    Link(String),
}

type Entries = BTreeMap<String, Entry>;

pub(super) fn text(content: &str) -> Entry {
    Entry::File(0o644, 0, content.into())
}

pub(super) fn entries<const N: usize>(list: [(&str, Entry); N]) -> Entries {
    list.into_iter().map(|(name, entry)| (name.to_owned(), entry)).collect()
}

/// Packs the names as they stand, which a builder would refuse for some.
pub(super) fn pack(entries: &Entries) -> std::io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, entry) in entries {
        let mut header = Header::new_gnu();
        let (kind, mode, owner, content) = match entry {
            Entry::Folder => (EntryType::Directory, 0o755, 0, &[][..]),
            Entry::File(mode, owner, content) => (EntryType::Regular, *mode, *owner, &content[..]),
            Entry::Link(target) => {
                header.set_link_name_literal(target)?;
                (EntryType::Symlink, 0o777, 0, &[][..])
            }
        };
        header.as_old_mut().name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte);
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_size(content.len() as u64);
        header.set_cksum();
        archive.append(&header, content)?;
    }
    archive.into_inner()
}

pub(super) async fn put(
    driver: &dyn SandboxDriver,
    folder: &str,
    entries: &Entries,
) -> sandbox_driver_api::Result<()> {
    let archive =
        pack(entries).map_err(|error| sandbox_driver_api::Error::runtime(error.to_string()))?;
    driver.copy_in("web", folder, Box::pin(Cursor::new(archive)), CopyOptions::default()).await
}

async fn get(driver: &dyn SandboxDriver, path: &str) -> Result<Entries> {
    let (mut bytes, mut entries) = (Vec::new(), Entries::new());
    driver.copy_out("web", path, CopyOptions::default()).await?.read_to_end(&mut bytes).await?;
    for entry in tar::Archive::new(&bytes[..]).entries()? {
        let (mut entry, mut content) = (entry?, Vec::new());
        entry.read_to_end(&mut content)?;
        let (name, header) = (entry.path()?.to_string_lossy().into_owned(), entry.header());
        let found = match entry.link_name()? {
            Some(target) => Entry::Link(target.to_string_lossy().into_owned()),
            None if header.entry_type().is_dir() => Entry::Folder,
            None => Entry::File(header.mode()? & 0o7777, 0, content),
        };
        entries.insert(name.trim_end_matches('/').to_owned(), found);
    }
    Ok(entries)
}

pub(super) async fn holds(
    driver: &dyn SandboxDriver,
    path: &str,
    expected: &Entries,
) -> Result<()> {
    let found = get(driver, path).await.with_context(|| format!("cannot copy {path} out"))?;
    let shown = |entries: &Entries| {
        let each = entries.iter().map(|entry| format!("{:.80}", format!("{entry:?}")));
        each.collect::<Vec<_>>().join(", ")
    };
    let mut expected = expected.clone();
    for entry in expected.values_mut() {
        if let Entry::File(_, owner, _) = entry {
            *owner = 0;
        }
    }
    ensure!(found == expected, "{path} holds {}, and not {}", shown(&found), shown(&expected));
    Ok(())
}

/// Those of these phases in which the driver has files to copy.
fn phases(fixture: &Fixture, all: &[&'static str]) -> Vec<&'static str> {
    let has_files = |phase: &&str| *phase == "running" || fixture.has(Capability::PersistentRoot);
    all.iter().copied().filter(has_files).collect()
}

pub(super) async fn round_trip(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    fixture.require(Capability::Copy).await?;
    fixture.require(Capability::Volumes).await?;
    let (driver, big) = (fixture.driver().await?, noise(1 << 20));
    let user = if fixture.has(Capability::Cluster) { "root" } else { "app" };
    let main = fixture.idle().user(user).volume(fixture.volume("/data"));
    driver.create(SandboxSpec::new("web", main)).await?;
    let tree = |top: &str| {
        entries([
            (top, Entry::Folder),
            (&format!("{top}/big"), Entry::File(0o640, 1000, big.clone())),
            (&format!("{top}/deep"), Entry::Folder),
            (&format!("{top}/deep/é y"), Entry::File(0o755, 0, Vec::new())),
            (&format!("{top}/link"), Entry::Link("big".to_owned())),
        ])
    };
    let phases = phases(fixture, &["created", "running", "stopped"]);
    for &phase in &phases {
        match phase {
            "running" => drop(fixture.start("web").await?),
            "stopped" => drop(driver.stop("web", StopOptions::default()).await?),
            _ => {}
        }
        for folder in ["/www", "/data"] {
            put(&*driver, folder, &tree(phase)).await.with_context(|| format!("while {phase}"))?;
            holds(&*driver, &format!("{folder}/{phase}"), &tree(phase)).await?;
        }
    }
    fixture.start("web").await?;
    let each =
        |command| format!("for top in /www/*/ /data/*/; do cd $top; {command}; done | uniq -c");
    let copies = 2 * phases.len();
    let checks = [
        (&*each("stat -c '%a %u:%g %s' big"), &*format!("{copies} 640 1000:1000 1048576")),
        (&each("stat -c '%a %u:%g' 'deep/é y'"), &format!("{copies} 755 0:0")),
        (&each("readlink link"), &format!("{copies} big")),
        ("echo inside >/tmp/made; chmod 600 /tmp/made", ""),
    ];
    fixture.check_inside("web", &checks).await?;
    let last = phases[phases.len() - 1];
    let read = fixture.output("web", shell(&format!("cat /data/{last}/big"))).await?;
    ensure!(read.stdout == big, "the bytes were changed on their way in");
    holds(
        &*driver,
        "/tmp/made",
        &entries([("made", Entry::File(0o600, 1000, b"inside\n".into()))]),
    )
    .await?;

    let out = driver.copy_out("web", "/absent", CopyOptions::default()).await;
    refused(out, ErrorKind::PathNotFound, "/absent")?;
    for no_folder in ["/absent", "/www/index.html"] {
        refused(put(&*driver, no_folder, &tree("x")).await, ErrorKind::PathNotFound, no_folder)?;
    }
    fixture.unless_on_cluster("a container that is not root's takes copies only as its own user")
}

pub(super) async fn mounts(fixture: &mut Fixture) -> Result<()> {
    let host = fixture.host().await?;
    fixture.require(Capability::Copy).await?;
    host.write("fixed/file", "kept")?;
    host.write("open/file", "old")?;
    // The runtime may be another user's.
    std::fs::set_permissions(host.folder.join("open"), PermissionsExt::from_mode(0o777))?;
    let main = (fixture.idle().read_only(true).tmpfs(Tmpfs::new("/memory")))
        .volume(Mount::bind(host.folder.join("fixed"), "/fixed").read_only(true))
        .volume(Mount::bind(host.folder.join("open"), "/open"));
    fixture.launch(SandboxSpec::new("web", main)).await?;
    let (driver, file) = (fixture.driver().await?, entries([("file", text("new"))]));

    // A runtime may not reach a tmpfs, but a copy must never land unseen beneath it.
    match put(&*driver, "/memory", &file).await {
        Ok(()) => fixture.check_inside("web", &[("cat /memory/file", "new")]).await?,
        copied => refused(copied, ErrorKind::Unsupported, "tmpfs")?,
    }
    for phase in phases(fixture, &["running", "stopped"]) {
        put(&*driver, "/open", &file).await?;
        ensure!(std::fs::read(host.folder.join("open/file"))? == b"new", "a bind mount was missed");
        host.write("open/file", "old")?;
        holds(&*driver, "/fixed/file", &entries([("file", text("kept"))])).await?;
        let from_above = entries([("fixed/file", text("new"))]);
        for (folder, entries) in [("/fixed", &file), ("/www", &file), ("/", &from_above)] {
            let copied = put(&*driver, folder, entries).await;
            ensure!(copied.is_err(), "while {phase}, a copy went into the read-only {folder}");
        }
        ensure!(
            std::fs::read(host.folder.join("fixed/file"))? == b"kept",
            "the host's file changed"
        );
        driver.stop("web", StopOptions::default()).await?;
    }
    let copied = put(&*driver, "/memory", &file).await;
    ensure!(copied.is_err(), "a copy went into the tmpfs of a container that is not running");
    Ok(())
}

pub(super) async fn links(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    fixture.require(Capability::Copy).await?;
    let main = fixture.idle().volume(fixture.volume("/app/data")).tmpfs(Tmpfs::new("/hold/memory"));
    fixture.launch(SandboxSpec::new("web", main)).await?;
    let prepare = "cd /app; ln -s /app/data absolute; ln -s ../app/absolute chain; ln -s /hold/memory ram
        mkdir data/sys; printf x >data/sys/x; printf odd >'data/a*['; ln -s sys data/inner; printf m >ram/m";
    fixture.sh("web", prepare).await?;
    let (driver, file) = (fixture.driver().await?, entries([("f", text("new"))]));
    let link = |target: &str| Entry::Link(target.to_owned());

    for (folder, path) in [("/dev/shm", "/dev/shm/f"), ("/app/ram", "/hold/memory/f")] {
        match put(&*driver, folder, &file).await {
            Ok(()) => fixture.check_inside("web", &[(&format!("cat {path}"), "new")]).await?,
            copied => refused(copied, ErrorKind::Unsupported, "tmpfs")?,
        }
    }
    match driver.copy_out("web", "/hold", CopyOptions::default()).await.map(drop) {
        Ok(()) => ensure!(
            get(&*driver, "/hold").await?.contains_key("hold/memory/m"),
            "a tmpfs was left out"
        ),
        copied => refused(copied, ErrorKind::Unsupported, "tmpfs")?,
    }

    let mut expected = entries([
        ("app", Entry::Folder),
        ("app/absolute", link("/app/data")),
        ("app/chain", link("../app/absolute")),
        ("app/ram", link("/hold/memory")),
        ("app/data", Entry::Folder),
        ("app/data/a*[", text("odd")),
        ("app/data/inner", link("sys")),
        ("app/data/sys", Entry::Folder),
        ("app/data/sys/x", text("x")),
    ]);
    for phase in phases(fixture, &["running", "stopped"]) {
        let [first, second, third] = [1, 2, 3].map(|number| format!("{phase}{number}"));
        put(&*driver, "/app/chain/inner", &entries([(&first, text("1"))])).await?;
        let spanning = [(&*format!("absolute/{second}"), text("2")), (&third, text("3"))];
        put(&*driver, "/app", &entries(spanning)).await?;
        expected.extend(entries([
            (&format!("app/data/sys/{first}"), text("1")),
            (&format!("app/data/{second}"), text("2")),
            (&format!("app/{third}"), text("3")),
        ]));
        for (folder, clash) in
            [("/app", ("chain", Entry::Folder)), ("/app/data", ("sys", text("")))]
        {
            let name = clash.0;
            refused(put(&*driver, folder, &entries([clash])).await, ErrorKind::InvalidInput, name)?;
        }
        holds(&*driver, "/app", &expected).await.with_context(|| format!("while {phase}"))?;
        holds(&*driver, "/app/chain", &entries([("chain", link("../app/absolute"))])).await?;
        holds(&*driver, "/app/chain/inner", &entries([("inner", link("sys"))])).await?;
        holds(&*driver, "/app/chain/a*[", &entries([("a*[", text("odd"))])).await?;
        driver.stop("web", StopOptions::default()).await?;
    }
    if !fixture.has(Capability::PersistentRoot) {
        return Ok(());
    }
    holds(&*driver, "/hold", &entries([("hold", Entry::Folder), ("hold/memory", Entry::Folder)]))
        .await
}

pub(super) async fn confined(fixture: &mut Fixture) -> Result<()> {
    let host = fixture.host().await?;
    fixture.require(Capability::Copy).await?;
    host.write("secret", "of the host")?;
    let (driver, outside) = (fixture.driver().await?, host.folder.to_string_lossy());
    fixture.launch(SandboxSpec::new("web", fixture.idle())).await?;
    let up = format!("{}{outside}", ["../"; 16].concat().trim_end_matches('/'));
    let links = format!("mkdir /in; ln -s {outside} /in/absolute; ln -s {up} /in/relative");
    fixture.sh("web", &links).await?;

    let planted = entries([("planted", text("x"))]);
    for phase in phases(fixture, &["running", "stopped"]) {
        for hostile in [
            entries([("../planted", text("x"))]),
            entries([("own", Entry::Link("/".to_owned())), ("own/planted", text("x"))]),
        ] {
            refused(put(&*driver, "/in", &hostile).await, ErrorKind::InvalidInput, "planted")?;
        }
        // An absolute name is refused, or starts in the folder.
        if put(&*driver, "/in", &entries([("/planted", text("x"))])).await.is_ok() {
            holds(&*driver, "/in/planted", &planted).await?;
        }
        refused(put(&*driver, "/in/..", &planted).await, ErrorKind::InvalidInput, "..")?;
        let [absolute, relative] = [&*outside, &up].map(|target| Entry::Link(target.to_owned()));
        let folder = [("in", Entry::Folder), ("in/absolute", absolute), ("in/relative", relative)];
        let mut found = get(&*driver, "/in").await?;
        // A refused archive may have got as far as its own link.
        found.remove("in/own");
        found.remove("in/planted");
        ensure!(found == entries(folder), "/in holds {found:?}");
        for name in ["absolute", "relative"] {
            let link = format!("/in/{name}");
            refused(put(&*driver, &link, &planted).await, ErrorKind::PathNotFound, &link)?;
            let out = driver.copy_out("web", &format!("{link}/secret"), Default::default()).await;
            refused(out, ErrorKind::PathNotFound, "secret")?;
            let found = get(&*driver, &link).await?;
            let is_link = found.len() == 1 && matches!(found.get(name), Some(Entry::Link(_)));
            ensure!(is_link, "{link} came out as {found:?}");
        }
        let out = driver.copy_out("web", "/planted", CopyOptions::default()).await;
        refused(out, ErrorKind::PathNotFound, "planted")
            .with_context(|| format!("while {phase}"))?;
        driver.stop("web", StopOptions::default()).await?;
    }
    if !fixture.has(Capability::PersistentRoot) {
        fixture.start("web").await?;
        fixture.sh("web", &links).await?;
    }
    // Whether these fail or land somewhere in the container, they must not reach the host.
    for through in ["absolute/planted", "relative/planted"] {
        let copied = put(&*driver, "/in", &entries([(through, text("x"))])).await;
        let on_host = std::fs::read_dir(&host.folder)?.count();
        ensure!(on_host == 1, "{through} was written on the host, with {copied:?}");
    }
    Ok(())
}
