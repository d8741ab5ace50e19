//! The profile `untrusted`, as its workload sees it.

use anyhow::{Result, ensure};
use sandbox_driver_api::{ByteSize, ContainerSpec, Profile, SandboxSpec};

use crate::fixture::Fixture;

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
        (PIDS, "512"),
        ("grep -c sleep /proc/1/comm", "0"),
    ];
    fixture.check_inside("job", &checks).await?;
    let driver = fixture.driver().await?;
    let shown = driver.spec("job").await?;
    ensure!(shown == spec("job", main.clone()).with_profile_applied(), "its spec is {shown:#?}");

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
    ensure!(shown.clone().with_profile_applied() == shown, "its profile would change {shown:#?}");
    Ok(())
}
