//! The JSON contract of a status, and what restart policies make of one.

use sandbox_driver_api::*;
use serde_json::json;

fn ended(cause: Cause, code: i32) -> Status {
    let mut exit = Exit::new(1, "main", cause, Timestamp::UNIX_EPOCH);
    exit.code = Some(code);
    let mut status = Status::new("web", SandboxId::new("1"));
    status.desired = Desired::Running;
    status.phase = Phase::Exited;
    status.exit = Some(exit);
    status
}

#[test]
fn an_exit_is_flat_in_json() {
    let cause = Cause::Requested(Request::new(Operation::Stop).with_reason(Some("idle".into())));
    let status = ended(cause, 143);
    let event = serde_json::to_value(Event::from(status.clone())).unwrap();
    assert_eq!(event["event"], "status");
    assert_eq!(
        event["status"]["exit"],
        json!({
            "run": 1, "container": "main", "cause": "requested", "operation": "stop",
            "reason": "idle", "condition": null, "code": 143, "signal": null, "forced": false,
            "at": "1970-01-01T00:00:00Z", "started_at": null, "gap_before": false, "evidence": []
        })
    );
    assert_eq!(serde_json::from_value::<Event>(event).unwrap(), status.into());
}

#[test]
fn events_and_errors_have_their_published_shape() {
    let deleted = Event::Deleted(Deleted::new("web", SandboxId::new("1")));
    assert_eq!(json!(deleted), json!({"event": "deleted", "name": "web", "id": "1"}));
    assert_eq!(json!(Event::Synced), json!({"event": "synced"}));
    assert_eq!(json!(Error::no_such_sandbox("web"))["kind"], "not_found");
}

#[test]
fn words_from_a_later_release_read_as_unknown() {
    let mut status = json!(ended(Cause::Exited, 0));
    status["phase"] = json!("hibernating");
    status["exit"]["cause"] = json!("abducted");
    (status["desired"], status["restart"]) = (json!("asleep"), json!("on-demand"));
    let port = |protocol| json!({"port": 80, "host_ip": "127.0.0.1", "host_port": 0, "protocol": protocol, "tls": true});
    status["ports"] = json!([port("sctp"), port("tcp")]);
    let status: Status = serde_json::from_value(status).unwrap();
    assert_eq!((status.desired, status.restart), (Desired::Unknown, RestartPolicy::Never));
    assert_eq!(status.ports, [sandbox_driver_api::Port::new(80)]);
    assert_eq!((status.phase, status.exit.unwrap().cause), (Phase::Unknown, Cause::Unknown));
}

#[test]
fn each_policy_restarts_just_the_causes_that_it_names() {
    use RestartPolicy::{Always, OnFailure, OnInterruption};
    for (cause, code, mildest) in [
        (Cause::HostRestart, 0, OnInterruption),
        (Cause::RuntimeRestart, 0, OnInterruption),
        (Cause::AnchorDied, 137, OnInterruption),
        (Cause::MonitorDied, 137, OnInterruption),
        (Cause::OomKilled, 137, OnFailure),
        (Cause::Signaled, 137, OnFailure),
        (Cause::Unknown, 0, OnFailure),
        (Cause::Exited, 7, OnFailure),
        (Cause::Exited, 0, Always),
        (Cause::ExternalRequest, 143, Always),
    ] {
        let mut status = ended(cause.clone(), code);
        for policy in RestartPolicy::ALL {
            assert_eq!(policy.applies(&status), *policy >= mildest, "{policy} after {cause}");
        }
        status.phase = Phase::Unknown;
        assert!(!Always.applies(&status));
        (status.phase, status.desired) = (Phase::Exited, Desired::Stopped);
        assert!(!Always.applies(&status));
    }
}
