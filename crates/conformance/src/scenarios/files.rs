//! Files through the guest.

use std::io::Cursor;

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    ByteSize, Bytes, Capability, CopyOptions, ErrorKind, FileKind, FileOptions, Reason, Subject,
    Tmpfs,
};
use tokio::io::AsyncReadExt;

use super::copy::{Entry, entries, holds, pack, put, text};
use super::exec::noise;
use crate::fixture::{Fixture, refused, refused_for, shell};

fn path_is<T>(
    result: sandbox_driver_api::Result<T>,
    kind: ErrorKind,
    reason: Reason,
) -> Result<()> {
    refused_for(result, kind, (Subject::Path, reason))
}

pub(super) async fn calls(fixture: &mut Fixture) -> Result<()> {
    use ErrorKind::{InvalidInput, IsADirectory, PathNotFound, PermissionDenied};
    let small = Tmpfs::new("/small").size(ByteSize::mib(1));
    let driver = fixture.with_guest(fixture.idle().tmpfs(small)).await?;
    let (root, app) = (FileOptions::default, || FileOptions::default().user("app"));
    let (odd, content) = ("/tmp/new/deep/a b\n$é", Bytes::from(noise(3 << 20)));
    driver.write_file("web", odd, content.clone(), app().mode(0o640)).await?;
    ensure!(driver.read_file("web", odd, app()).await? == content, "the bytes were changed");
    let info = driver.stat("web", odd, root()).await?;
    let found = (&*info.name, info.kind, info.size, info.mode, info.uid, info.gid);
    ensure!(found == ("a b\n$é", FileKind::File, 3 << 20, 0o640, 1000, 100), "it is {info:?}");

    let setup = "cd /tmp/new; ln -s deep/target link; mkfifo fifo; echo old >kept; chown 7:8 kept; chmod 751 kept; \
                 echo secret >/secret; chmod 600 /secret; echo old >/small/file";
    fixture.sh("web", setup).await?;
    for name in ["link", "kept"] {
        driver.write_file("web", &format!("/tmp/new/{name}"), "new".into(), root()).await?;
    }
    driver.write_file("web", "/tmp/new/empty", Bytes::new(), root()).await?;
    let checks = [(
        "cd /tmp/new; readlink link; cat deep/target kept; stat -c ' %a %u:%g' kept",
        "deep/target\nnewnew 751 7:8",
    )];
    fixture.check_inside("web", &checks).await?;
    let listed = driver.list_dir("web", "/tmp/new", app()).await?;
    let shown: Vec<_> = listed.iter().map(|file| format!("{} {}", file.name, file.kind)).collect();
    let expected = ["deep directory", "empty file", "fifo other", "kept file", "link symlink"];
    ensure!(shown == expected && listed[4].target.as_deref() == Some("deep/target"), "{listed:?}");
    let followed = driver.stat("web", "/tmp/new/link", root().follow_link(true)).await?;
    ensure!(
        (followed.kind, followed.size) == (FileKind::File, 3),
        "the link leads to {followed:?}"
    );
    ensure!(driver.read_file("web", "/proc/1/status", root()).await?.starts_with(b"Name:"));

    let read = async |path, options| driver.read_file("web", path, options).await;
    let write =
        async |path, options| driver.write_file("web", path, content.clone(), options).await;
    path_is(read("/no/such", root()).await, PathNotFound, Reason::NotFound)?;
    path_is(read("/secret", app()).await, PermissionDenied, Reason::PermissionDenied)?;
    path_is(read("/tmp", root()).await, IsADirectory, Reason::IsADirectory)?;
    path_is(read("/tmp/new/fifo", root()).await, InvalidInput, Reason::NotAFile)?;
    path_is(read("/dev/zero", root()).await, InvalidInput, Reason::NotAFile)?;
    path_is(read(odd, root().max_size(ByteSize::mib(1))).await, InvalidInput, Reason::TooLarge)?;
    path_is(write("/etc/new", app()).await, PermissionDenied, Reason::PermissionDenied)?;
    path_is(write("/tmp/new/kept", app()).await, PermissionDenied, Reason::PermissionDenied)?;
    path_is(write("/tmp/new", root()).await, IsADirectory, Reason::IsADirectory)?;
    path_is(write("/secret/below", root()).await, InvalidInput, Reason::NotADirectory)?;
    path_is(write("/small/file", root()).await, ErrorKind::Runtime, Reason::NoSpace)?;
    fixture.check_inside("web", &[("ls -A /small; cat /small/file", "file\nold")]).await?;
    path_is(driver.list_dir("web", "/secret", root()).await, InvalidInput, Reason::NotADirectory)?;
    refused(read("relative", root()).await, InvalidInput, "absolute")?;
    let stranger = read("/secret", root().user("nobody-here")).await;
    refused_for(stranger, ErrorKind::StartFailed, (Subject::User, Reason::NotFound))?;

    // A reader meanwhile must never see a part of either content.
    let same = |byte: u8| Bytes::from(vec![byte; 1 << 20]);
    driver.write_file("web", "/tmp/swapped", same(0), root()).await?;
    for byte in 1..20 {
        let writing = driver.write_file("web", "/tmp/swapped", same(byte), root());
        let (_, seen) = futures::try_join!(writing, read("/tmp/swapped", root()))?;
        ensure!(seen == same(byte) || seen == same(byte - 1), "a read saw a write half done");
    }

    let remove = async |path, options| driver.remove("web", path, options).await;
    path_is(remove("/tmp/new", root()).await, InvalidInput, Reason::NotEmpty)?;
    path_is(remove("/secret", app()).await, PermissionDenied, Reason::PermissionDenied)?;
    fixture.sh("web", "ln -s /www /tmp/www; ln -s /www /tmp/new/www").await?;
    remove("/tmp/www/", root().recursive(true)).await?;
    remove("/tmp/new", root().recursive(true)).await?;
    path_is(remove("/tmp/new", root()).await, PathNotFound, Reason::NotFound)?;
    fixture.check_inside("web", &[("ls /tmp/www /tmp/new 2>&-; ls /www", "index.html")]).await?;
    driver.stop("web", Default::default()).await?;
    refused(read("/secret", root()).await, ErrorKind::WrongPhase, "stopped")
}

pub(super) async fn copies(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    fixture.require(Capability::Copy).await?;
    // The user cannot see the way to the last of these.
    let main =
        fixture.idle().tmpfs(Tmpfs::new("/hold/memory")).tmpfs(Tmpfs::new("/closed/deep/down"));
    let driver = fixture.with_guest(main.volume(fixture.volume("/hold/memory/disk"))).await?;
    let tree = entries([
        ("top", Entry::Folder),
        ("top/big", Entry::File(0o4750, 7, noise(3 << 20))),
        ("top/link", Entry::Link("big".to_owned())),
    ]);
    for folder in ["/hold/memory", "/dev/shm"] {
        put(&*driver, folder, &tree).await.with_context(|| format!("cannot copy to {folder}"))?;
        let described = format!("stat -c '%a %u %s' {folder}/top/big");
        fixture.check_inside("web", &[(&described, "4750 7 3145728")]).await?;
        holds(&*driver, &format!("{folder}/top"), &tree).await?;
    }
    fixture.sh("web", "rm -r /hold/memory/top").await?;
    let spanning = entries([
        ("hold", Entry::Folder),
        ("hold/a", text("root")),
        ("hold/memory", Entry::Folder),
        ("hold/memory/b", text("memory")),
        ("hold/memory/disk", Entry::Folder),
        ("hold/memory/disk/c", text("volume")),
        ("hold/memory/e", text("again")),
        ("hold/z", text("last")),
    ]);
    put(&*driver, "/", &spanning).await?;
    let all = "cd /hold; cat a memory/b memory/disk/c memory/e z";
    fixture.check_inside("web", &[(all, "rootmemoryvolumeagainlast")]).await?;
    holds(&*driver, "/hold", &spanning).await?;

    let app = || CopyOptions::default().user("app");
    let put_as_app = async |folder| -> Result<_> {
        Ok(driver.copy_in("web", folder, Box::pin(Cursor::new(pack(&tree)?)), app()).await)
    };
    fixture.sh("web", "chmod 700 /closed").await?;
    put_as_app("/tmp").await??;
    let owners = "stat -c '%a %u:%g' /tmp/top /tmp/top/big | xargs";
    fixture.check_inside("web", &[(owners, "755 1000:100 750 1000:100")]).await?;
    path_is(put_as_app("/etc").await?, ErrorKind::PermissionDenied, Reason::PermissionDenied)?;
    path_is(put_as_app("/no/such").await?, ErrorKind::PathNotFound, Reason::NotFound)?;
    fixture.output("web", shell("echo secret >/tmp/top/secret; chmod 600 /tmp/top/secret")).await?;
    let secret = driver.copy_out("web", "/tmp/top/secret", app()).await;
    path_is(secret, ErrorKind::PermissionDenied, Reason::PermissionDenied)?;
    let whole = async {
        let mut archive = driver.copy_out("web", "/tmp/top", app()).await?;
        Ok::<_, anyhow::Error>(archive.read_to_end(&mut Vec::new()).await?)
    };
    ensure!(whole.await.is_err(), "a copy left a file out that its user may not read");
    Ok(())
}
