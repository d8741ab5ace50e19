//! The JSON of the calls' options.

use std::fmt::Debug;
use std::time::Duration;

use sandbox_driver_api::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

fn is_written<T: Serialize + DeserializeOwned + PartialEq + Debug>(options: T, mut json: Value) {
    assert_eq!(json!(options), json);
    assert_eq!(from_value::<T>(json.clone()).ok(), Some(options));
    json["if_owner"] = json!("me");
    assert!(from_value::<T>(json).is_err_and(|error| error.to_string().contains("if_owner")));
}

#[test]
fn options_have_only_what_is_set_and_refuse_an_unknown_key() {
    let (id, time) = (|| SandboxId::new("1"), Duration::from_secs(90));
    is_written(StopOptions::default(), json!({}));
    is_written(
        StopOptions::default().grace(time).if_id(id()),
        json!({ "grace": "1m 30s", "if_id": "1" }),
    );
    is_written(StartOptions::default().if_id(id()), json!({ "if_id": "1" }));
    is_written(PauseOptions::default().if_id(id()), json!({ "if_id": "1" }));
    is_written(SupervisorOptions::default().if_id(id()), json!({ "if_id": "1" }));
    is_written(KillOptions::default().signal(Signal::HUP), json!({ "signal": "SIGHUP" }));
    is_written(RecoverOptions::default().if_revision(0), json!({ "if_revision": 0 }));
    is_written(ReplaceOptions::default().ready_timeout(time), json!({ "ready_timeout": "1m 30s" }));
    is_written(
        DeleteOptions::default().grace(Duration::ZERO).volumes(true),
        json!({ "grace": "0s", "volumes": true }),
    );
    is_written(GcOptions::default().dry_run(true), json!({ "dry_run": true }));
    is_written(WatchOptions::default().name("web"), json!({ "name": "web" }));
    is_written(CopyOptions::default().follow_link(true), json!({ "follow_link": true }));
    is_written(
        LogOptions::default().since(Timestamp::UNIX_EPOCH).tail(0),
        json!({ "since": "1970-01-01T00:00:00Z", "tail": 0 }),
    );
    is_written(
        ExecRequest::new(["sh"]).timeout(time).tty(TerminalSize::default()).env("A", "b"),
        json!({ "command": ["sh"], "timeout": "1m 30s", "tty": { "columns": 80, "rows": 24 }, "env": { "A": "b" } }),
    );
}

#[test]
fn a_pulls_options_carry_the_login_and_not_the_listener() {
    let login = Credentials::new("me", "secret");
    let options = PullOptions::default().credentials(login.clone()).on_progress(drop);
    let json = json!({ "credentials": { "username": "me", "password": "secret" } });
    assert_eq!(json!(options), json);
    assert_eq!(from_value::<PullOptions>(json).unwrap().credentials, Some(login));
}

#[test]
fn an_error_is_as_retryable_after_a_trip_through_json() {
    let stale =
        Error::check_id("web", &SandboxId::new("2"), Some(&SandboxId::new("1"))).unwrap_err();
    assert!(!from_value::<Error>(json!(stale)).unwrap().is_retryable());
    let busy = json!({ "kind": "conflict", "message": "busy", "outcome_unknown": false });
    let read = from_value::<Error>(busy.clone()).unwrap();
    assert!(read.is_retryable() && json!(read) == busy);
}
