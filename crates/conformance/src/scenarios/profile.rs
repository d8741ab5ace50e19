//! The profile `untrusted`, as its workload sees it.

use anyhow::{Result, ensure};
use sandbox_driver_api::{
    ByteSize, Capability, ContainerSpec, Profile, SandboxDriverExt, SandboxSpec,
};

use crate::fixture::{Fixture, shell};

const LIMIT: &str = "cd /sys/fs/cgroup; cat memory.max 2>&- || cat memory/memory.limit_in_bytes";
const PIDS: &str = "cd /sys/fs/cgroup; cat pids.max 2>&- || cat pids/pids.max";
const WRITES: &str = "for at in /etc /tmp .; do touch $at/new 2>&- && echo $at; done | xargs";

fn status_line(key: &str) -> String {
    format!("awk '$1 == \"{key}:\" {{ print $2 }}' /proc/self/status")
}

pub(super) async fn untrusted(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    let mut main = fixture.idle();
    main.user = None;
    let spec = |name, main: ContainerSpec| SandboxSpec::new(name, main).profile(Profile::Untrusted);
    fixture.launch(spec("job", main.clone())).await?;
    let checks = [
        ("id -u; id -g", "1000\n1000"),
        (&*status_line("CapBnd"), "0000000000000000"),
        (&status_line("NoNewPrivs"), "1"),
        ("unshare -U true 2>&- || echo refused", "refused"),
        ("pwd; echo $HOME", "/work\n/work"),
        (WRITES, "/tmp ."),
        (LIMIT, "1073741824"),
        ("grep -c sleep /proc/1/comm", "0"),
    ];
    fixture.check_inside("job", &checks).await?;
    let driver = fixture.driver().await?;
    let shown = driver.spec("job").await?;
    let mut applied = spec("job", main.clone()).with_profile_applied();
    if fixture.has(Capability::Cluster) {
        (applied.containers[0].pids, applied.containers[0].log_size) = (None, None);
        // That limit is its node's, on a cgroup that it cannot see.
        let flood = "exec 2>&-; (for _ in $(seq 600); do sleep 60 >&- & done; echo unlimited)";
        fixture.launch(spec("flood", main.clone())).await?;
        let flooded = driver.exec("flood", shell(flood)).await?;
        ensure!(flooded.stdout.is_empty(), "it has no limit on pids");
    } else {
        fixture.check_inside("job", &[(PIDS, "512")]).await?;
    }
    ensure!(shown == applied, "its spec is {shown:#?}");

    let own =
        main.user("0").read_only(false).init(false).memory(ByteSize::mib(64)).cap_add("CHOWN");
    fixture.launch(spec("own", own)).await?;
    let checks = [
        ("id -u", "0"),
        (&*status_line("CapBnd"), "0000000000000001"),
        (&status_line("NoNewPrivs"), "1"),
        (WRITES, "/etc /tmp ."),
        (LIMIT, "67108864"),
        ("cat /proc/1/comm", "sleep"),
    ];
    fixture.check_inside("own", &checks).await?;
    // A gateway reads a spec back to replace the sandbox, and that must not undo what it had set.
    drop(driver);
    fixture.close_if_shared().await?;
    let shown = fixture.driver().await?.spec("own").await?;
    let mut again = shown.clone().with_profile_applied();
    if fixture.has(Capability::Cluster) {
        (again.containers[0].pids, again.containers[0].log_size) = (None, None);
    }
    ensure!(again == shown, "its profile would change {shown:#?}");
    Ok(())
}
