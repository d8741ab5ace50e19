//! What confines a container, and the holes that a spec can make in that.

use std::os::unix::fs::MetadataExt;

use anyhow::{Result, bail, ensure};
use sandbox_driver_api::{Device, Error, ErrorKind, SandboxSpec, Seccomp};

use crate::fixture::{Fixture, LateFailure, provided, refused};

/// CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, NET_BIND_SERVICE,
/// SYS_CHROOT and SETFCAP.
const DEFAULT_CAPABILITIES: &str = "00000000800405fb";
const NO_CAPABILITIES: &str = "0000000000000000";
/// Prints 1 if a filter refuses a call that, with SYS_ADMIN, would only fail to find its file.
const FILTERED: &str = "swapoff /no-such-file 2>&1 | grep -vc 'No such file'";
const MOUNTS: &str = "mkdir /mounted; mount -t tmpfs none /mounted 2>&- && echo mounts";
const SYS_IS_READ_ONLY: &str = "grep -c '^[^ ]* /sys sysfs ro' /proc/mounts";

/// Prints a field of the kernel's status, once if the task and a command of exec agree on it.
fn status(field: &str) -> String {
    format!("awk '$1 == \"{field}:\" {{ print $2 }}' /proc/1/status /proc/self/status | uniq")
}

pub(super) async fn defaults(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    fixture.launch(fixture.pod("pod", fixture.idle(), fixture.idle().user("app"))).await?;
    let of_root = [
        (&*status("CapEff"), DEFAULT_CAPABILITIES),
        (&status("CapBnd"), DEFAULT_CAPABILITIES),
        (&status("CapAmb"), NO_CAPABILITIES),
        (&status("NoNewPrivs"), "0"),
        (&status("Seccomp"), "2"),
        (MOUNTS, ""),
        (SYS_IS_READ_ONLY, "1"),
        ("grep -c '^[^ ]* /proc/sys proc ro' /proc/mounts", "1"),
        ("cat /proc/keys /proc/timer_list 2>&- | wc -c; ls /sys/firmware 2>&-", "0"),
        ("find /dev -type b", ""),
    ];
    fixture.check_inside("pod", &of_root).await?;
    let of_user = [
        (&*status("CapEff"), NO_CAPABILITIES),
        (&status("CapBnd"), DEFAULT_CAPABILITIES),
        (&status("Seccomp"), "2"),
    ];
    fixture.check_inside_side("pod", &of_user).await
}

pub(super) async fn capabilities(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    let changed = fixture.idle().cap_add("net_admin").cap_drop("CAP_CHOWN");
    let least = fixture.idle().cap_drop("ALL").cap_add("KILL").no_new_privileges(true);
    fixture.launch(fixture.pod("pod", changed, least)).await?;
    let of_changed = [
        (&*status("CapEff"), "00000000800415fa"),
        (&status("CapBnd"), "00000000800415fa"),
        ("ip link set lo mtu 1400; cat /sys/class/net/lo/mtu", "1400"),
        ("chown 1 /www 2>&1 | grep -c 'not permitted'", "1"),
    ];
    fixture.check_inside("pod", &of_changed).await?;
    let of_least = [
        (&*status("CapEff"), "0000000000000020"),
        (&status("CapBnd"), "0000000000000020"),
        (&status("NoNewPrivs"), "1"),
    ];
    fixture.check_inside_side("pod", &of_least).await?;

    fixture
        .launch(SandboxSpec::new("user", fixture.idle().user("app").cap_add("NET_ADMIN")))
        .await?;
    // A runtime may hand such a user what was added by name, and never the default set.
    let unasked = format!("printf %016x $((0x$({}) & ~0x1000))", status("CapEff"));
    let of_user = [(&*unasked, NO_CAPABILITIES), (&status("CapBnd"), "00000000800415fb")];
    fixture.check_inside("user", &of_user).await
}

pub(super) async fn privileged(fixture: &mut Fixture) -> Result<()> {
    let device = provided(fixture.host().await?.device, "device")?;
    fixture.launch(SandboxSpec::new("web", fixture.idle().privileged(true))).await?;
    // The host may itself lack a few, so this asks for NET_ADMIN, SYS_PTRACE, SYS_ADMIN and MKNOD.
    let has_more = format!("printf %x $((0x$({}) & 0x8281000))", status("CapEff"));
    let checks = [
        (&*has_more, "8281000"),
        (&status("Seccomp"), "0"),
        (MOUNTS, "mounts"),
        (&format!("true <{} && echo opens", device.display()), "opens"),
    ];
    fixture.check_inside("web", &checks).await?;
    fixture.check_inside("web", &[(SYS_IS_READ_ONLY, "0")]).await.or_else(|error| {
        fixture
            .unless_on_cluster("containerd 1 leaves /sys read-only, as the pause process has it")?;
        Err(error)
    })
}

pub(super) async fn seccomp(fixture: &mut Fixture) -> Result<()> {
    let host = fixture.host().await?;
    let admin = fixture.idle().cap_add("SYS_ADMIN");
    fixture.launch(fixture.pod("pod", admin.clone(), admin.seccomp(Seccomp::Unconfined))).await?;
    fixture.check_inside("pod", &[(&status("Seccomp"), "2"), (FILTERED, "1")]).await?;
    fixture.check_inside_side("pod", &[(&status("Seccomp"), "0"), (FILTERED, "0")]).await?;

    let profile = r#"{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
        {"names": ["symlink", "symlinkat"], "action": "SCMP_ACT_ERRNO"}]}"#;
    let own = Seccomp::Profile(host.write("profile.json", profile)?);
    fixture
        .launch(SandboxSpec::new("own", fixture.idle().cap_add("SYS_ADMIN").seccomp(own)))
        .await?;
    let checks = [
        (&*status("Seccomp"), "2"),
        ("ln -s /www /link 2>&1 | grep -c 'not permitted'", "1"),
        (FILTERED, "0"),
    ];
    fixture.check_inside("own", &checks).await?;

    for path in [host.folder.join("absent.json"), host.write("broken.json", "{")?] {
        let main = fixture.idle().seccomp(Seccomp::Profile(path));
        refused(
            fixture.try_run(SandboxSpec::new("bad", main)).await,
            ErrorKind::InvalidInput,
            ".json",
        )?;
    }
    Ok(())
}

pub(super) async fn seccomp_spelling(fixture: &mut Fixture) -> Result<()> {
    let host = fixture.host().await?;
    let profile = "\u{feff}{\"DefaultAction\": \"SCMP_ACT_ALLOW\", \"Syscalls\": [\r\n\
        {\"Names\": [\"symlink\", \"symlinkat\"], \"Action\": \"SCMP_ACT_ERRNO\"}]}\r\n";
    let own = Seccomp::Profile(host.write("saved.json", profile)?);
    fixture.launch(SandboxSpec::new("web", fixture.idle().seccomp(own))).await?;
    fixture
        .check_inside("web", &[("ln -s /www /link 2>&1 | grep -c 'not permitted'", "1")])
        .await?;
    for (right, wrong) in [("Syscalls", "Syscals"), ("SCMP_ACT_ERRNO", "SCMP_ACT_DENY")] {
        let faulty = Seccomp::Profile(host.write("faulty.json", profile.replace(right, wrong))?);
        let ran = fixture.try_run(SandboxSpec::new("bad", fixture.idle().seccomp(faulty))).await;
        refused(ran, ErrorKind::InvalidInput, wrong)?;
    }
    Ok(())
}

pub(super) async fn apparmor(fixture: &mut Fixture) -> Result<()> {
    let enforced = fixture.host().await?.apparmor;
    let confined = SandboxSpec::new("confined", fixture.idle().apparmor("no-such-profile"));
    let ran = fixture.try_run(confined).await;
    fixture.launch(SandboxSpec::new("free", fixture.idle().apparmor("unconfined"))).await?;
    if !enforced {
        return refused(ran, ErrorKind::Unsupported, "apparmor");
    }
    match ran {
        Ok(_) => bail!("it runs without the profile that it asked for"),
        Err(error) if !error.is::<Error>() && !error.is::<LateFailure>() => return Err(error),
        Err(_) => {}
    }
    fixture.check_inside("free", &[("cat /proc/1/attr/current", "unconfined")]).await
}

pub(super) async fn devices(fixture: &mut Fixture) -> Result<()> {
    let device = provided(fixture.host().await?.device, "device")?;
    let (path, number) = (device.to_string_lossy(), device.metadata()?.rdev());
    let (major, minor) = ((number >> 8) & 0xfff, (number & 0xff) | ((number >> 12) & 0xf_ff00));
    let given = (fixture.idle())
        .device(Device::new(&*path).access("r"))
        .device(Device::new("/dev/zero").target("/dev/other/name"));
    fixture.launch(fixture.pod("pod", given, fixture.idle().cap_add("MKNOD"))).await?;
    let denied = |open: &str| format!("({open}) 2>&1 | grep -c 'not permitted'");
    let checks = [
        (&*format!("[ -c {path} ] && true <{path} && echo opens"), "opens"),
        (&denied(&format!("true >{path}")), "1"),
        ("head -c 2 /dev/other/name | xxd -p; echo text >/dev/other/name", "0000"),
    ];
    fixture.check_inside("pod", &checks).await?;
    let own_node = denied(&format!("mknod /dev/own c {major} {minor} && true </dev/own"));
    fixture.check_inside_side("pod", &[(&format!("ls {path} 2>&-"), ""), (&own_node, "1")]).await?;

    let absent = SandboxSpec::new("absent", fixture.idle().device(Device::new("/dev/no-such")));
    let ran = fixture.try_run(absent).await;
    ensure!(
        ran.as_ref().is_err_and(|error| error.to_string().contains("/dev/no-such")),
        "a device that the host lacks gave {ran:#?}"
    );
    Ok(())
}
