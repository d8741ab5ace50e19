//! Mounts, and the files that a spec places.

use anyhow::{Result, ensure};
use sandbox_driver_api::{
    ByteSize, Capability, ContainerSpec, ErrorKind, File, Mount, Relabel, SandboxSpec, StopOptions,
    Tmpfs,
};

use crate::fixture::{Fixture, refused};

const SECRET: &str = "hunter2hunter2hunter2";
/// [`SECRET`] in base64, at each of the three offsets that it can have in a longer text.
const ENCODED: [&str; 3] = ["aHVudGVyMmh1bnRlcjJo", "bnRlcjJodW50ZXIyaHVu", "dW50ZXIyaHVudGVyMmh1"];

/// A check that prints 1 if a path is on a read-only file system.
fn read_only(path: &str) -> String {
    format!("touch '{path}' 2>&1 | grep -c 'Read-only file system'")
}

pub(super) async fn binds(fixture: &mut Fixture) -> Result<()> {
    let host = fixture.host().await?;
    fixture.require(Capability::Volumes).await?;
    for file in ["outer/name", "outer/inner/hidden", "inner/name", "a:b, c/name", "label/name"] {
        host.write(file, file)?;
    }
    let bind = |source: &str, target: &str| Mount::bind(host.folder.join(source), target);
    // The inner one comes first, and must not end up beneath the outer.
    let main = (fixture.idle())
        .volume(bind("inner", "/outer/inner"))
        .volume(bind("outer", "/outer").read_only(true))
        .volume(bind("a:b, c", "/odd, name"))
        .volume(bind("inner/name", "/etc/single").read_only(true))
        .volume(bind("label", "/shared").relabel(Relabel::Shared))
        .volume(bind("label/name", "/private").relabel(Relabel::Private).read_only(true));
    fixture.launch(SandboxSpec::new("web", main)).await?;
    let checks = [
        ("cat /outer/name", "outer/name"),
        ("ls /outer/inner", "name"),
        ("cat '/odd, name/name'", "a:b, c/name"),
        ("cat /etc/single", "inner/name"),
        ("cat /shared/name /private", "label/namelabel/name"),
        (&read_only("/outer/new"), "1"),
        (&read_only("/etc/single"), "1"),
        (&read_only("/private"), "1"),
        ("echo in >/outer/inner/new; echo in >/shared/new", ""),
    ];
    fixture.check_inside("web", &checks).await?;
    for written in ["inner/new", "label/new"] {
        ensure!(
            std::fs::read(host.folder.join(written))? == b"in\n",
            "{written} is not on the host"
        );
    }

    for mount in [bind("absent", "/data"), bind("absent", "/data").relabel(Relabel::Shared)] {
        let ran = fixture.try_run(SandboxSpec::new("absent", fixture.idle().volume(mount))).await;
        ensure!(!host.folder.join("absent").exists(), "a missing source was made on the host");
        refused(ran, ErrorKind::InvalidInput, "/absent")?;
    }
    Ok(())
}

pub(super) async fn read_only_root(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    let main = (fixture.idle().read_only(true))
        .tmpfs(Tmpfs::new("/small").size(ByteSize::mib(1)).mode(0o750).noexec(true))
        .tmpfs(Tmpfs::new("/plain"))
        .tmpfs(Tmpfs::new("/www"));
    fixture.launch(SandboxSpec::new("web", main)).await?;
    let program =
        |folder| format!("cd {folder}; echo '#!/bin/sh' >run; chmod +x run; ./run 2>&-; echo $?");
    let checks = [
        (&*read_only("/new"), "1"),
        (&read_only("/tmp/new"), "1"),
        ("stat -f -c %T /small /www | xargs", "tmpfs tmpfs"),
        ("stat -c %a /small /plain | xargs", "750 1777"),
        ("ls /www", ""),
        (&program("/www"), "0"),
        (&program("/small"), "126"),
        ("rm /small/run; cat /dev/zero >/small/full 2>&-; wc -c </small/full", "1048576"),
    ];
    fixture.check_inside("web", &checks).await?;
    fixture.restart("web", StopOptions::default()).await?;
    fixture.check_inside("web", &[("find /small /www -type f", "")]).await
}

fn with_files(container: ContainerSpec, source: &std::path::Path) -> ContainerSpec {
    container
        .user("app")
        .tmpfs(Tmpfs::new("/memory"))
        .file(File::new("/run/secrets/token", SECRET).mode(0o400).uid(1000).gid(100))
        .file(File::new("/memory/token", SECRET).mode(0o440).gid(100))
        .file(File::new("/etc/root-only", SECRET).mode(0o600))
        .file(File::new("/www/index.html", &b"\0\xff\r\n"[..]))
        .file(File::from_source("/new/folder/tool", source).mode(0o755))
}

pub(super) async fn files(fixture: &mut Fixture) -> Result<()> {
    let host = fixture.host().await?;
    fixture.require(Capability::Copy).await?;
    let source = host.write("tool", "#!/bin/sh\necho works\n")?;
    // The task reads its secret as the first thing that it does.
    let reader = fixture.script("cat /run/secrets/token >/dev/shm/seen; exec sleep 86400");
    let driver = fixture.driver().await?;
    for (name, read_only) in [("writable", false), ("read-only", true)] {
        let main = with_files(reader.clone().read_only(read_only), &source);
        let live = fixture.launch(SandboxSpec::new(name, main)).await?;
        let checks = [
            ("until pidof sleep >/dev/null; do usleep 9999; done; cat /dev/shm/seen", SECRET),
            ("stat -c '%a %u:%g' /run/secrets/token", "400 1000:100"),
            ("stat -c '%a %u:%g' /memory/token", "440 0:100"),
            ("stat -c '%a %u:%g' /www/index.html", "644 0:0"),
            ("stat -c '%a %u:%g' /etc /new /new/folder | uniq", "755 0:0"),
            ("cat /memory/token", SECRET),
            ("cat /etc/root-only 2>&1 | grep -c 'Permission denied'", "1"),
            ("xxd -p /www/index.html", "00ff0d0a"),
            ("/new/folder/tool", "works"),
            ("(env; cat /proc/1/environ) | grep -c 'hunter[2]'", "0"),
        ];
        fixture.check_inside(name, &checks).await?;
        let places = [
            ("the runtime's description", fixture.harness.describe(&live.main()?).await?),
            ("the status", format!("{:?}", driver.status(name).await?)),
            ("the spec's debug form", format!("{:?}", driver.spec(name).await?)),
        ];
        for (place, text) in places {
            let shown = ENCODED.iter().chain([&SECRET]).any(|secret| text.contains(secret));
            ensure!(!shown, "the secret is in {place}: {text}");
        }
        fixture.restart(name, StopOptions::default()).await?;
        fixture.check_inside(name, &checks).await?;
    }
    Ok(())
}
