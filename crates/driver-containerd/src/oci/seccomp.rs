//! Seccomp profiles in Docker's format as an OCI spec takes them.

use oci_spec::image::Arch;
use sandbox_driver_api::{Error, Result};
use serde_json::{Value, json};

/// Keeps the rules that apply on this host to a container with these capabilities.
pub(super) fn resolve(mut profile: Value, capabilities: &[String]) -> Result<Value> {
    if !profile["defaultAction"].is_string() {
        return Err(Error::invalid("the seccomp profile has no `defaultAction`"));
    }
    let own = format!("SCMP_ARCH_{}", std::env::consts::ARCH.to_uppercase());
    if let Some(family) =
        list(&profile["archMap"]).iter().find(|family| family["architecture"] == own)
    {
        let others = list(&family["subArchitectures"]).to_vec();
        profile["architectures"] = others.into_iter().chain([own.into()]).collect();
    }
    let kernel = release(&rustix::system::uname().release().to_string_lossy());
    let held = |name: &Value| capabilities.iter().any(|held| name == held);
    let here = |name: &Value| *name == Arch::default().to_string();
    let reached = |rule: &Value| rule["minKernel"].as_str().map(|least| kernel >= release(least));
    let applies = |rule: &&Value| {
        let (includes, excludes) = (&rule["includes"], &rule["excludes"]);
        list(&includes["caps"]).iter().all(held)
            && (list(&includes["arches"]).is_empty() || list(&includes["arches"]).iter().any(here))
            && reached(includes) != Some(false)
            && !list(&excludes["caps"]).iter().any(held)
            && !list(&excludes["arches"]).iter().any(here)
            && reached(excludes) != Some(true)
    };
    let rules = list(&profile["syscalls"]).iter().filter(applies).map(|rule| {
        let names: Vec<_> = list(&rule["names"]).iter().chain(rule.get("name")).collect();
        json!({"names": names, "action": rule["action"], "errnoRet": rule["errnoRet"], "args": rule["args"]})
    });
    profile["syscalls"] = rules.collect();
    Ok(profile)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], |items| items)
}

fn release(text: &str) -> Vec<u32> {
    text.split(|c: char| !c.is_ascii_digit()).take(2).filter_map(|part| part.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use oci_spec::runtime::{LinuxSeccomp, LinuxSeccompAction};

    use sandbox_driver_core::backend::default_seccomp_profile as default_profile;

    use super::*;

    const ALLOW: &str = "SCMP_ACT_ALLOW";

    /// The calls that a profile allows whatever their arguments.
    fn allowed(profile: Value, capabilities: &[String]) -> Vec<String> {
        let filter: LinuxSeccomp =
            serde_json::from_value(resolve(profile, capabilities).unwrap()).unwrap();
        let rules = filter.syscalls().iter().flatten();
        let open = rules.filter(|rule| {
            rule.action() == LinuxSeccompAction::ScmpActAllow && rule.args().is_none()
        });
        open.flat_map(|rule| rule.names().clone()).collect()
    }

    #[test]
    fn namespaces_and_mounts_come_only_with_their_capability() {
        let (plain, admin) = (
            allowed(default_profile(), &[]),
            allowed(default_profile(), &["CAP_SYS_ADMIN".into()]),
        );
        for (call, by_default, as_admin) in [
            ("read", true, true),
            ("unshare", false, true),
            ("mount", false, true),
            ("clone", false, true),
            ("clone3", false, true),
            ("statmount", true, true),
            ("getxattrat", true, true),
            ("socket", false, false),
            ("keyctl", false, false),
            ("io_uring_setup", false, false),
        ] {
            let call = call.to_owned();
            assert_eq!(
                (plain.contains(&call), admin.contains(&call)),
                (by_default, as_admin),
                "{call}"
            );
        }
    }

    #[test]
    fn no_spelling_of_a_closed_family_opens_a_socket() {
        let profile = resolve(default_profile(), &[]).unwrap();
        let opens = |family: u64| {
            let rules =
                list(&profile["syscalls"]).iter().filter(|rule| rule["names"][0] == "socket");
            rules.map(|rule| &rule["args"][0]).any(|arg| {
                match (arg["op"].as_str(), arg["value"].as_u64()) {
                    (Some("SCMP_CMP_LT"), Some(value)) => family < value,
                    (Some("SCMP_CMP_EQ"), Some(value)) => family == value,
                    other => panic!("{other:?}"),
                }
            })
        };
        assert!([1, 2, 10, 16, 39, 44].into_iter().all(opens));
        assert!(![38, 40, 1 << 32 | 38, 1 << 32 | 40].into_iter().any(opens));
    }

    #[test]
    fn a_profiles_conditions_are_those_of_this_host() {
        let rule =
            |name, key: &str, condition| json!({"name": name, "action": ALLOW, key: condition});
        let profile = json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [
            rule("old", "includes", json!({"minKernel": "3.10"})),
            rule("new", "includes", json!({"minKernel": "100.0"})),
            rule("elsewhere", "includes", json!({"arches": ["vax"]})),
            rule("not_here", "excludes", json!({"arches": [Arch::default().to_string()]})),
        ]});
        assert_eq!(allowed(profile, &[]), ["old"]);
        assert!(resolve(json!([]), &[]).is_err());
    }
}
