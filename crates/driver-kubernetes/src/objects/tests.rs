use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use jiff::Timestamp;
use sandbox_driver_api::{ErrorKind, SandboxId, SandboxSpec};
use serde_json::{Value, json};

use super::*;
use crate::KubernetesOptions;
use crate::model::{Attempt, Record};

const SECRET: &str = "hunter2";

fn spec(keys: &str) -> SandboxSpec {
    SandboxSpec::from_toml(&format!("name = 'web'\nimage = 'busybox'\n{keys}")).unwrap()
}

fn enforcing() -> KubernetesOptions {
    let mut options = KubernetesOptions::default();
    options.set("policies", "enforced").unwrap();
    options
}

/// The record with its first attempt, and the spec as it is stored.
fn admitted(keys: &str, options: &KubernetesOptions) -> (Stored, SandboxSpec) {
    let (spec, generation) = admit(spec(keys), options).unwrap();
    let mut record = Record::new("web", SandboxId::new("id"), generation.clone(), Timestamp::now());
    record.attempt = Some(Attempt::new("pod".to_owned(), generation, Timestamp::now()));
    (Stored::new(record), spec)
}

fn pod_of(keys: &str, options: &KubernetesOptions) -> Value {
    let (owner, spec) = admitted(keys, options);
    json!(pod(&owner, owner.record.attempt.as_ref().unwrap(), &spec, &options.pod))
}

#[test]
fn what_a_pod_cannot_honour_is_refused_by_name() {
    let (plain, enforcing) = (KubernetesOptions::default(), enforcing());
    for (keys, options, words) in [
        ("", &plain, "policies=enforced"),
        ("network = 'bridge'\negress = 'public'", &plain, "`egress`"),
        ("network = 'bridge'\negress = 'all'\nprofile = 'untrusted'", &plain, "`pids`"),
        ("network = 'bridge'\nports = ['80']", &enforcing, "`ports`"),
        ("network = 'lan'", &enforcing, "`network` lan"),
        ("pids = 9", &enforcing, "`pids`"),
        ("log_size = '9m'", &enforcing, "`log_size`"),
        ("devices = ['/dev/fuse']", &enforcing, "`devices`"),
        ("volumes = ['/a:/a']", &enforcing, "bind mount"),
        ("tmpfs = ['/a:noexec']", &enforcing, "`tmpfs.noexec`"),
        ("hostname = 'a.b'", &enforcing, "`hostname`"),
        ("anchor = { image = 'pause' }", &enforcing, "`anchor.image`"),
        ("guest = false\nuser = 'app'", &enforcing, "`user`"),
        ("guest = false\nreadiness = { tcp = 80 }", &enforcing, "probe"),
        (
            "guest = false\nuser = '7'\nvolumes = ['data:/v']
            files = [{ target = '/a', content = 'a', mode = 0o600 }]",
            &enforcing,
            "private `files`",
        ),
        ("privileged = true\nno_new_privileges = true", &enforcing, "`privileged`"),
        ("user = '1:2147483648'", &enforcing, "`user` above"),
        ("env = { 'é' = '1' }", &enforcing, "`env`"),
        ("network = 'bridge'\ndns = ['::1', '::2', '::3', '::4']", &enforcing, "3 `dns`"),
        ("network = 'bridge'\nextra_hosts = { a_b = '::1' }", &enforcing, "`extra_hosts`"),
        ("runtime = 'Kata_2'", &enforcing, "`runtime`"),
    ] {
        let error = admit(spec(keys), options).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.message().contains(words),
            "{error}"
        );
    }
    let large = format!("files = [{{ target = '/a', content = '{}' }}]", "a".repeat(1 << 20));
    assert!(admit(spec(&large), &enforcing).unwrap_err().message().contains("1 MiB"));
}

#[test]
fn secrets_are_only_in_the_secret_which_gives_the_spec_back() {
    let keys =
        format!("env = {{ A = '{SECRET}' }}\nfiles = [{{ target = '/a', content = '{SECRET}' }}]");
    let (owner, spec) = admitted(&keys, &enforcing());
    let open = json!([owner.successor(&owner.record), pod_of(&keys, &enforcing())]);
    assert!(!open.to_string().contains(SECRET), "{open:#}");
    assert_eq!(read_spec("key", spec_secret(&owner, "key", &spec).ok()).unwrap(), spec);
    assert_eq!(read_spec("key", None).unwrap_err().kind(), ErrorKind::Store);
}

#[test]
fn a_pod_has_its_settings_over_the_urls_and_no_token_or_label_of_its_own() {
    let mut options = enforcing();
    for (key, value) in
        [("node-selector", "pool=a, zone=1"), ("priority-class", "low"), ("pull-secrets", "hub")]
    {
        options.set(key, value).unwrap();
    }
    let keys = "labels = { app = 'db' }\nmemory = '8m'\nruntime = 'gvisor'
        pod = { node_selector = { pool = 'b' }, tolerations = ['gpu:NoExecute:9'], memory_request = '9m' }";
    let pod = pod_of(keys, &options);
    for (pointer, expected) in [
        ("/spec/nodeSelector", json!({"pool": "b", "zone": "1"})),
        ("/spec/priorityClassName", json!("low")),
        ("/spec/runtimeClassName", json!("gvisor")),
        ("/spec/imagePullSecrets", json!([{"name": "hub"}])),
        ("/spec/tolerations/0/tolerationSeconds", json!(9)),
        ("/spec/containers/0/resources/requests", json!({"memory": "8388608"})),
        ("/spec/automountServiceAccountToken", json!(false)),
        ("/spec/restartPolicy", json!("Never")),
    ] {
        assert_eq!(pod.pointer(pointer), Some(&expected), "{pointer}");
    }
    assert!(pod["metadata"]["labels"]["app"].is_null());
}

#[test]
fn a_policy_closes_what_the_spec_closes() {
    let of = |keys| {
        let (owner, spec) = admitted(keys, &enforcing());
        assert!(owner.record.current.has_policy);
        json!(policy(&owner, "key", &spec))["spec"].take()
    };
    let closed = of("");
    assert_eq!(
        (&closed["policyTypes"], &closed["egress"]),
        (&json!(["Egress", "Ingress"]), &json!([]))
    );
    let public = of("network = 'bridge'\negress = 'public'\negress_allow = ['10.1.0.0/16:80/tcp']");
    let except = public["egress"][0]["to"][0]["ipBlock"]["except"].as_array().unwrap();
    assert!(["10.0.0.0/8", "169.254.0.0/16"].iter().all(|own| except.contains(&json!(own))));
    let allowed = json!({
        "to": [{"ipBlock": {"cidr": "10.1.0.0/16", "except": []}}],
        "ports": [{"port": 80, "protocol": "TCP"}],
    });
    assert_eq!(public["egress"][2], allowed);
    assert!(!admitted("network = 'bridge'", &enforcing()).0.record.current.has_policy);
}

#[test]
fn names_that_differ_stay_apart_and_fit() {
    let long = "a".repeat(63);
    let names = ["web", "Web", "w_b", "w.b", "w-b", "w_", &long, &format!("{}_", &long[1..])];
    let records = std::collections::BTreeSet::from(names.map(record_name));
    assert_eq!(records.len(), names.len());
    for name in names {
        assert!(
            record_name(name).split('.').all(|part| names::is_label(&part[..part.len().min(63)]))
        );
        assert!(names::is_label(&pod_name(name, &SandboxId::new("id"), u64::MAX)), "{name}");
    }
}

#[test]
fn no_volumes_name_reaches_the_claim_of_another() {
    assert_eq!(claim_name("data.example"), "data.example");
    let taken = claim_name("Data");
    assert!(names::is_domain(&taken) && claim_name(&taken) != taken, "{taken}");
}

#[test]
fn a_claim_that_nobody_writes_keeps_its_owners() {
    let pod = pod_of("user = '7'\nvolumes = ['aa:/a:ro', 'bb:/b:ro', 'bb:/c']", &enforcing());
    let volumes = pod["spec"]["volumes"].as_array().unwrap();
    let claims = Vec::from_iter(volumes.iter().filter_map(|own| own.get("persistentVolumeClaim")));
    assert_eq!(
        claims,
        [&json!({"claimName": "aa", "readOnly": true}), &json!({"claimName": "bb"})]
    );
    assert_eq!(pod["spec"]["securityContext"]["fsGroup"], 7);
}

#[test]
fn a_record_keeps_what_others_wrote_and_a_damaged_one_gets_a_stand_in() {
    let (owner, _) = admitted("", &enforcing());
    let mut map = json!(owner.successor(&owner.record));
    (map["metadata"]["uid"], map["metadata"]["resourceVersion"]) = ("uid".into(), "7".into());
    map["metadata"]["labels"]["backup"] = "daily".into();
    let record = map["data"]["record"].as_str().unwrap().replacen('{', r#"{"later":[1],"#, 1);
    map["data"]["record"] = record.into();
    let read = Stored::read(&map.to_string()).unwrap();
    let written = json!(read.successor(&read.record));
    assert_eq!(written["metadata"], map["metadata"]);
    assert!(written["data"]["record"].as_str().unwrap().contains(r#""later":[1]"#));

    for (key, value) in [("record", "{"), ("format", "2")] {
        let mut map = map.clone();
        map["data"][key] = value.into();
        let status = Stored::read(&map.to_string()).unwrap().record.status();
        assert_eq!((&*status.name, status.phase.as_str()), ("web", "unknown"));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn the_guests_two_halves_run_as_one_program() {
    let folder = tempfile::tempdir().unwrap();
    let paths = ["first", "second"].map(|name| folder.path().join(name));
    let halves = guest::split(sandbox_driver_guest::PROGRAM, paths[1].to_str().unwrap()).unwrap();
    for (path, half) in paths.iter().zip(halves) {
        std::fs::write(path, half).unwrap();
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    let answer = folder.path().join("answer");
    let user = [sandbox_driver_guest::protocol::tools::USER, "root"];
    assert!(Command::new(&paths[0]).args(user).arg(&answer).status().unwrap().success());
    assert_eq!(std::fs::read_to_string(answer).unwrap(), "0:0");
}
