//! The command line, with good logins and bad ones.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use sandbox_driver::kubernetes::RIGHTS;
use sandbox_driver_testbed::{Cluster, IMAGE};
use serde_json::Value;
use tokio::process::Command;

const INVALID: i32 = 2;
const DENIED: i32 = 4;

/// Checks a command's exit status, and that it says these words.
async fn check(url: &str, login: &Path, arguments: &str, (code, words): (i32, &str)) -> Result<()> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sandboxctl"));
    command.env_clear().env("KUBECONFIG", login).args(["--runtime", url]);
    let output = command.args(arguments.replace("IMAGE", IMAGE).split(' ')).output().await?;
    let said = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(
        output.status.code() == Some(code) && said.contains(words),
        "{arguments}: {}\n{said}",
        output.status
    );
    Ok(())
}

async fn check_role(cluster: &Cluster) -> Result<()> {
    let role = cluster.kubectl(&["get", "role", "sandbox-driver", "-o", "json"]).await?;
    let (role, mut granted): (Value, _) = (serde_json::from_str(&role)?, BTreeSet::new());
    for rule in role["rules"].as_array().context("it has no rules")? {
        let [groups, resources, verbs] = ["apiGroups", "resources", "verbs"].map(|key| {
            Vec::from_iter(rule[key].as_array().into_iter().flatten().filter_map(Value::as_str))
        });
        granted.extend(verbs.iter().map(|verb| (groups.concat(), resources.concat(), *verb)));
    }
    let used = RIGHTS.iter().map(|own| (own.group.to_owned(), own.resource.to_owned(), own.verb));
    ensure!(granted == used.collect(), "the Role and RIGHTS differ: {granted:?}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs root"]
async fn commands_work_and_the_doctor_names_what_is_wrong() -> Result<()> {
    let cluster = Cluster::start(None).await?;
    let (url, login) = (cluster.url(), cluster.kubeconfig());
    check_role(&cluster).await?;
    for (arguments, expected) in [
        ("doctor", (0, "No problem was found.")),
        ("run --name web --init IMAGE", (0, "running")),
        ("exec web -- echo hello", (0, "hello")),
        ("stop web --reason idle", (0, "stopped")),
        ("explain web", (0, "idle")),
        ("run --name nowhere --node-selector no=such IMAGE", (0, "Unschedulable")),
        ("run --name port --network bridge -p 80 IMAGE", (INVALID, "`ports`")),
        ("rm --all", (0, "web")),
    ] {
        check(&url, &login, arguments, expected).await?;
    }
    ensure!(cluster.objects().await?.is_empty(), "{:?} are left", cluster.objects().await?);

    check("kubernetes", &login, "doctor", (0, "policies=enforced")).await?;
    check("kubernetes://other", &login, "doctor", (INVALID, "no context \"other\"")).await?;
    let expired = cluster.scratch("expired");
    std::fs::write(
        &expired,
        std::fs::read_to_string(&login)?.replace("\"token\":\"", "\"token\":\"x"),
    )?;
    let elsewhere = "kubernetes://?namespace=default";
    for arguments in ["doctor", "list"] {
        check(&url, &expired, arguments, (DENIED, &expired.display().to_string())).await?;
        check(elsewhere, &login, arguments, (DENIED, "list configmaps")).await?;
    }
    Ok(())
}
