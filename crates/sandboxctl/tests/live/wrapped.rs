//! A gateway's own backend, written for release 0.1, that hands each call to a built-in one.

use std::path::Path;

use anyhow::{Context, ensure};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use sandbox_driver::backend::{
    Backend, ContainerConfig, Delivery, Label, Labels, Launch, Listed, Pong, Reference,
    RuntimeEvent, RuntimeInfo, Snapshot, Spawned,
};
use sandbox_driver::*;
use sandbox_driver_conformance::Harness;
use sandbox_driver_testbed::{CustomImage, Runtime, Testbed};

use crate::archives::TO_LAYOUT;
use crate::ctl::{Ctl, id};

/// A backend, and whether to name an image's volumes.
struct Wrapper(Box<dyn Backend>, bool);

/// Every later method keeps its default.
macro_rules! forward {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $gives:ty;)*) => {
        #[async_trait::async_trait]
        impl Backend for Wrapper {
            fn name(&self) -> &str {
                self.0.name()
            }

            fn endpoint(&self) -> String {
                self.0.endpoint()
            }

            fn fields(&self) -> &[&str] {
                self.0.fields()
            }

            /// Release 0.1 let a backend fail here for a missing path.
            async fn is_folder(&self, id: &ContainerId, path: &str) -> Result<bool> {
                if path.ends_with("/new") {
                    self.0.copy_out(id, path).await.map(drop)?;
                }
                self.0.is_folder(id, path).await
            }

            async fn inspect_image(&self, image: &str) -> Result<Option<ImageInfo>> {
                let mut found = self.0.inspect_image(image).await?;
                found.iter_mut().for_each(|found| found.volumes.retain(|_| self.1));
                Ok(found)
            }

            $(async fn $name(&self, $($argument: $kind),*) -> Result<$gives> {
                self.0.$name($($argument),*).await
            })*
        }
    };
}

forward! {
    info() -> RuntimeInfo;
    ping() -> Pong;
    create(config: &ContainerConfig) -> ContainerId;
    prepare(id: &ContainerId) -> Option<u32>;
    start(id: &ContainerId) -> ();
    signal(id: &ContainerId, signal: Signal) -> Delivery;
    release(id: &ContainerId) -> ();
    remove(id: &ContainerId) -> ();
    inspect(id: &ContainerId) -> Option<Snapshot>;
    list(label: Label<'_>) -> Vec<Listed>;
    events(label: Label<'_>) -> BoxStream<'static, Result<RuntimeEvent>>;
    recent_events(id: &ContainerId) -> Vec<RuntimeEvent>;
    set_paused(id: &ContainerId, paused: bool) -> ();
    spawn(id: &ContainerId, request: &ExecRequest) -> Spawned;
    logs(id: &ContainerId, options: &LogOptions) -> OutputStream;
    copy_in(id: &ContainerId, folder: &str, archive: Reader) -> ();
    copy_out(id: &ContainerId, path: &str) -> Reader;
    pull_image(image: &Reference, options: &PullOptions) -> ();
    inspect_volume(name: &str) -> Option<Labels>;
    create_volume(name: &str, label: Label<'_>) -> ();
    remove_volume(name: &str) -> ();
    load_image(archive: &Path) -> Vec<String>;
    preserve(id: &ContainerId) -> Option<String>;
    inspect_launch(id: &ContainerId) -> Launch;
}

fn namespace(testbed: &Testbed) -> anyhow::Result<String> {
    Ok(testbed.url().parse::<Endpoint>()?.option("namespace").context("no namespace")?.to_owned())
}

fn built_in(testbed: &Testbed) -> anyhow::Result<Box<dyn Backend>> {
    Ok(match testbed.runtime() {
        Runtime::Podman => Box::new(PodmanBackend::new(testbed.socket())),
        Runtime::Containerd => {
            let mut options = ContainerdOptions::new(testbed.socket());
            options.namespace = namespace(testbed)?;
            Box::new(ContainerdBackend::new(options)?)
        }
        _ => Box::new(DockerBackend::new(testbed.socket())),
    })
}

pub(crate) async fn keeps_working(testbed: &Testbed) -> anyhow::Result<()> {
    let (ctl, image) = (Ctl::new(testbed), testbed.realistic_image().await?.name);
    let driver =
        Driver::open(Wrapper(built_in(testbed)?, true), DriverConfig::new(&ctl.state)).await?;
    let main = (ContainerSpec::new(image).command(["sh", "-c", "echo began; exec sleep 9999"]))
        .stop_grace(std::time::Duration::ZERO)
        .tmpfs(Tmpfs::new("/var/memory"))
        .file(File::new("/new/folder/one", "1"))
        .file(File::new("/var/lib/app/two", "2"))
        .file(File::new("/var/memory/three", "3"));
    let spec = SandboxSpec::new("web", main);
    let sh = async |script: &str| {
        let done = driver.exec("web", ExecRequest::new(["sh", "-c", script]).user("root")).await?;
        anyhow::Ok(String::from_utf8([&done.stdout[..], &done.stderr].concat())?)
    };
    driver.run(spec.clone()).await?;
    driver.replace(spec, ReplaceOptions::default()).await?;
    let placed = sh("cat /new/folder/one /var/lib/app/two /var/memory/three").await?;
    ensure!(placed == "123", "the spec's files hold {placed:?}");
    let log = driver.logs("web", LogOptions::default()).await?;
    ensure!(log.map_ok(|piece| piece.bytes.to_vec()).try_concat().await? == b"began\n");

    ctl.shell("printf 4 >four").await?;
    let (four, options) = (testbed.scratch("four"), CopyOptions::default);
    archive::upload(&driver, "web", &four, "/var/lib/app/new", options()).await?;
    archive::download(&driver, "web", "/var/lib", &testbed.scratch("lib"), options()).await?;
    ctl.expect(&[("cat lib/app/two lib/app/new", "24")]).await?;
    // Docker's copies have never reached a tmpfs.
    if testbed.runtime() == Runtime::Containerd {
        archive::upload(&driver, "web", &four, "/dev/shm", options()).await?;
        ensure!(sh("cat /dev/shm/four").await? == "4");
        archive::download(&driver, "web", "/var", &testbed.scratch("var"), options()).await?;
        ctl.expect(&[("cat var/memory/three", "3")]).await?;
    }
    driver.delete("web", DeleteOptions::default().volumes(true)).await?;

    CustomImage::new("localhost/wrapped:1", "1").write(&testbed.scratch("saved"))?;
    ctl.shell(TO_LAYOUT).await?;
    // Only Podman took an OCI archive.
    let pack = match testbed.runtime() {
        Runtime::Podman => "tar -C layout -cz . >packed",
        _ => "gzip <saved >packed",
    };
    ctl.shell(pack).await?;
    let loaded = driver.load_image(&testbed.scratch("packed")).await?;
    ensure!(loaded.len() == 1 && driver.inspect_image(&loaded[0]).await.is_ok(), "{loaded:?}");
    Ok(())
}

/// On containerd, release 0.1 left the data of an image's volume in the container's own files.
pub(crate) async fn data_is_moved(testbed: &Testbed) -> anyhow::Result<()> {
    let (ctl, image) = (Ctl::new(testbed), testbed.realistic_image().await?.name);
    let driver =
        Driver::open(Wrapper(built_in(testbed)?, false), DriverConfig::new(&ctl.state)).await?;
    let main = ContainerSpec::new(image).command(["sleep", "9999"]).cap_add("MKNOD");
    let old = id(&driver.run(SandboxSpec::new("web", main)).await?, "main")?;
    let (owner, socket, namespace) =
        (driver.info().await?.owner, testbed.socket(), namespace(testbed)?);
    drop(driver);
    let adopter = Ctl { url: ctl.url.clone(), state: testbed.scratch("adopted") };
    let make = "set -e; cd /var/lib/app; echo kept >mine; busybox mknod node c 1 3; rm table";
    let look =
        "cd /var/lib/app; cat mine; stat -c %F node table 2>&-; grep -c /var/lib/app /proc/mounts";
    let script = format!(
        "ctr -a {} -n {namespace} containers label {old} sandbox-driver.volumes.0= >&2
         sandboxctl adopt --owner {owner} >&2; sandboxctl exec -u root web sh -c '{make}'
         sandboxctl replace -t 0 web >&2; sandboxctl exec -u root web sh -c '{look}'",
        socket.display()
    );
    adopter.expect(&[(&script, "kept\ncharacter special file\n1")]).await
}
