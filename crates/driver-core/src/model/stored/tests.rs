//! A spec goes into the store and comes back the same, whatever its keys.

use std::collections::BTreeSet;

use sandbox_driver_api::{RestartPolicy, SandboxSpec};
use serde_json::{Value, json};

use super::StoredSpec;

/// A spec in which every key has another value than its default.
fn full() -> Value {
    let probe = |check: &str, value: Value| {
        json!({
            check: value, "period": "3s", "timeout": "2s", "start_period": "1m 30s",
            "success_threshold": 2, "failure_threshold": 5,
        })
    };
    let main = json!({
        "name": "app", "image": "busybox", "entrypoint": [], "command": ["sleep", "9"],
        "env": { "KEY": "value" }, "env_files": ["/env"], "user": "1:1", "workdir": "/work",
        "tty": true, "init": true, "stop_signal": "SIGINT", "stop_grace": "1500ms",
        "volumes": [{ "source": "/data", "target": "/data", "read_only": true, "relabel": "shared" }],
        "tmpfs": [{ "target": "/t", "size": 4096, "mode": 400, "noexec": true, "uid": 1, "gid": 2 }],
        "files": [{ "target": "/f", "content": [255, 0], "source": "/s", "mode": 256, "uid": 1, "gid": 2 }],
        "read_only": true, "memory": "64m", "cpus": 1.5, "pids": 30, "log_size": "1m",
        "cap_add": ["NET_RAW"], "cap_drop": ["ALL"], "no_new_privileges": true, "privileged": true,
        "no_user_namespaces": true,
        "seccomp": "unconfined", "apparmor": "mine",
        "devices": [{ "source": "/dev/fuse", "target": "/dev/f", "access": "r" }],
        "readiness": probe("http", json!({ "port": 80, "path": "/up" })),
        "liveness": probe("exec", json!(["true"])),
    });
    json!({
        "name": "web", "labels": { "team": "a" }, "network": "mine",
        "ports": [{ "port": 53, "host_ip": "::1", "host_port": 5353, "protocol": "udp" }],
        "hostname": "host", "extra_hosts": { "db": "10.0.0.1" }, "dns": ["10.0.0.2"],
        "dns_search": ["example.com"], "runtime": "runsc", "guest": false, "pull": "never", "restart": "always",
        "profile": "untrusted", "egress": "public", "egress_allow": ["10.0.0.0/8:80/tcp"],
        "ttl": "1h", "idle_timeout": "5m", "on_expiry": "delete",
        "anchor": { "image": "pause", "share": [] },
        "containers": [main, { "image": "sidecar", "readiness": probe("tcp", json!(81)) }],
    })
}

/// Every key in `value`, or with `under` only those in an object of that name.
fn keys(value: &Value, under: Option<&str>, found: &mut BTreeSet<String>) {
    let own = under.map_or(value, |name| &value[name]).as_object();
    found.extend(own.into_iter().flat_map(|object| object.keys().cloned()));
    let objects = value.as_object().into_iter().flat_map(|object| object.values());
    objects.chain(value.as_array().into_iter().flatten()).for_each(|v| keys(v, under, found));
}

#[test]
fn every_key_of_the_spec_is_stored() {
    let schema = concat!(env!("CARGO_MANIFEST_DIR"), "/../../schema/spec.schema.json");
    let mut schema: Value = serde_json::from_slice(&std::fs::read(schema).unwrap()).unwrap();
    // No backend takes a spec with `pod`, so none is stored.
    schema["properties"].as_object_mut().unwrap().remove("pod").unwrap();
    schema["$defs"].as_object_mut().unwrap().remove("PodSettings").unwrap();
    let (mut all, mut tried) = Default::default();
    keys(&schema, Some("properties"), &mut all);
    keys(&full(), None, &mut tried);
    assert!(all.len() > 50 && all.is_subset(&tried), "not tried: {:?}", all.difference(&tried));

    let spec: SandboxSpec = serde_json::from_value(full()).unwrap();
    let text = serde_json::to_string(&StoredSpec::from(spec.clone())).unwrap();
    assert_eq!(serde_json::from_str::<StoredSpec>(&text).unwrap(), spec.clone().into());
    // Release 0.1 reads and writes the input type.
    assert_eq!(serde_json::from_str::<SandboxSpec>(&text).unwrap(), spec);
    assert_eq!(serde_json::from_value::<StoredSpec>(json!(spec)).unwrap(), spec.into());
}

#[test]
fn an_unknown_key_is_passed_over_and_named_if_it_is_set() {
    let spec: SandboxSpec = serde_json::from_value(full()).unwrap();
    let inside = ["volumes/0", "tmpfs/0", "files/0", "devices/0", "liveness", "readiness/http"];
    let inside = inside.map(|place| format!("/containers/0/{place}"));
    for place in
        ["", "/anchor", "/ports/0", "/containers/1"].map(String::from).iter().chain(&inside)
    {
        for (value, is_set) in [(json!("public"), true), (json!(null), false), (json!([]), false)] {
            let mut stored = json!(spec);
            stored.pointer_mut(place).unwrap()["gpus"] = value;
            let read: StoredSpec = serde_json::from_value(stored).unwrap();
            assert_eq!(*read, spec, "{place}");
            assert!(read.unknown_keys().eq(is_set.then_some("gpus")), "{place}");
        }
    }
}

#[test]
fn an_unknown_policy_is_named_and_restarts_nothing() {
    let mut stored = json!(serde_json::from_value::<SandboxSpec>(full()).unwrap());
    stored["restart"] = json!("on-eviction");
    let read: StoredSpec = serde_json::from_value(stored).unwrap();
    assert!(read.restart == RestartPolicy::Never && read.unknown_keys().eq(["on-eviction"]));
}
