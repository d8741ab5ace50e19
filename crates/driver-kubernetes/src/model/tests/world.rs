//! One Pod, with the kubelet and the controllers that write its status, and the truth behind that.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

/// The length of one step, in milliseconds.
const TICK: i64 = 100;
pub(super) const GRACE: i64 = 5000;
const NODE_GRACE: i64 = 50_000;
const TOLERATION: i64 = 30_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    Exit(i32),
    HostKill,
    Oom,
    ChildOom,
    /// The driver's own deletion.
    Stop,
    Delete,
    ForceDelete,
    Evict,
    /// A node that answers gets a taint that the Pod does not tolerate.
    Taint,
    KubeletEvict,
    KillPause,
    KillShim,
    CutOff,
    Heal,
    /// The node is gone for good, and the cluster gives up on its Pods.
    RemoveNode,
    /// Somebody takes the finalizer away, and deletes the Pod by force.
    Purge,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Death {
    pub at: i64,
    pub code: i32,
    pub cause: &'static str,
}

#[derive(Default)]
pub(super) struct World {
    pub now: i64,
    /// Its exit code on SIGTERM, or `None` if it ignores that.
    on_term: Option<i32>,
    pub death: Option<Death>,
    /// The first thing that set out to end the whole Pod: when, and as what it counts.
    pub doom: Option<(i64, &'static str)>,
    terminated_at: Option<i64>,
    pub had_child_oom: bool,
    had_oom: bool,
    has_lost_pause: bool,
    /// When the kubelet found the pause process gone, and the task. It stamps its conditions with
    /// these, however late the API hears of them.
    found_pause_gone: Option<i64>,
    found_task_gone: Option<i64>,
    cut_off_at: Option<i64>,
    pub is_given_up: bool,
    /// `Null` once it is gone.
    pub pod: Value,
    published: Value,
}

pub(super) fn time(millis: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000).unwrap() + SignedDuration::from_millis(millis)
}

fn stamp(millis: i64) -> String {
    time(millis / 1000 * 1000).to_string()
}

impl World {
    pub(super) fn new(on_term: Option<i32>) -> Self {
        let main = json!({
            "name": "main", "image": "image", "imageID": "image", "containerID": "containerd://1",
            "ready": true, "restartCount": 0, "state": {"running": {"startedAt": stamp(0)}},
        });
        let pod = json!({
            "metadata": {"name": "pod", "uid": "uid", "resourceVersion": "1", "generation": 1},
            "spec": {"nodeName": "n1", "containers": []},
            "status": {
                "phase": "Running", "observedGeneration": 1, "conditions": [],
                "podIPs": [{"ip": "10.0.0.2"}], "containerStatuses": [main],
            },
        });
        let mut world = Self { on_term, pod, ..Self::default() };
        for kind in ["PodReadyToStartContainers", "ContainersReady", "Ready"] {
            world.condition(kind, true, "");
        }
        world
    }

    fn condition(&mut self, kind: &str, holds: bool, reason: &str) {
        self.condition_since(kind, holds, reason, self.now);
    }

    fn kubelets_condition(&mut self, kind: &str, broken_at: Option<i64>) {
        self.condition_since(kind, broken_at.is_none(), "", broken_at.unwrap_or(self.now));
    }

    fn condition_since(&mut self, kind: &str, holds: bool, reason: &str, since: i64) {
        let (at, status) = (stamp(since), if holds { "True" } else { "False" });
        let all = self.pod["status"]["conditions"].as_array_mut().unwrap();
        all.retain(|own| own["type"] != kind || own["status"] == status);
        if all.iter().all(|own| own["type"] != kind) {
            all.push(
                json!({"type": kind, "status": status, "reason": reason, "lastTransitionTime": at}),
            );
        }
    }

    fn is_terminal(&self) -> bool {
        self.pod["status"]["phase"] != "Running"
    }

    fn die(&mut self, code: i32, cause: &'static str) {
        self.death.get_or_insert(Death { at: self.now, code, cause });
    }

    fn condemn(&mut self, cause: &'static str) {
        self.doom.get_or_insert((self.now, cause));
    }

    /// As the API server does it: an ended Pod gets no grace, and a second deletion only a shorter one.
    fn delete(&mut self, grace: i64) {
        let grace = if self.is_terminal() { 0 } else { grace };
        let meta = &mut self.pod["metadata"];
        if meta["deletionGracePeriodSeconds"].as_i64().is_none_or(|before| grace / 1000 < before) {
            meta["generation"] = 2.into();
            meta["deletionGracePeriodSeconds"] = (grace / 1000).into();
            meta["deletionTimestamp"] = stamp(self.now + grace).into();
        }
    }

    fn disrupt(&mut self, reason: &str, cause: &'static str) {
        if !self.is_terminal() {
            self.condition("DisruptionTarget", true, reason);
        }
        self.condemn(cause);
        self.delete(GRACE);
    }

    pub(super) fn inject(&mut self, fault: Fault) {
        let is_alive = self.death.is_none();
        match fault {
            Fault::Exit(code) => self.die(code, "exited"),
            Fault::HostKill => self.die(137, "signaled"),
            Fault::KillShim => self.die(255, "monitor_died"),
            Fault::Oom => {
                self.had_oom |= is_alive;
                self.die(137, "oom_killed");
            }
            Fault::ChildOom => self.had_child_oom |= is_alive,
            Fault::KillPause if is_alive => {
                self.has_lost_pause = true;
                self.condemn("anchor_died");
            }
            Fault::CutOff => _ = self.cut_off_at.get_or_insert(self.now),
            Fault::Heal if !self.is_given_up => self.cut_off_at = None,
            _ if self.pod.is_null() => {}
            Fault::Stop | Fault::Delete | Fault::ForceDelete => {
                self.condemn(if fault == Fault::Stop { "requested" } else { "external_request" });
                self.delete(if fault == Fault::ForceDelete { 0 } else { GRACE });
            }
            Fault::Evict => self.disrupt("EvictionByEvictionAPI", "evicted"),
            Fault::Taint => self.disrupt("DeletionByTaintManager", "evicted"),
            Fault::KubeletEvict if is_alive && self.cut_off_at.is_none() && self.doom.is_none() => {
                self.condemn("evicted");
                self.pod["status"]["reason"] = "Evicted".into();
            }
            Fault::RemoveNode if !self.is_terminal() => {
                (self.is_given_up, self.cut_off_at) = (true, Some(self.now));
                self.die(137, "node_lost");
                self.disrupt("DeletionByPodGC", "node_lost");
                self.pod["status"]["phase"] = "Failed".into();
                self.delete(0);
            }
            Fault::Purge => {
                self.condemn("external_request");
                self.pod = Value::Null;
            }
            Fault::KillPause | Fault::Heal | Fault::KubeletEvict | Fault::RemoveNode => {}
        }
    }

    /// Whether the API shows something new. Each such Pod gets the next version.
    pub(super) fn publish(&mut self) -> bool {
        let is_new = self.pod != self.published;
        if is_new && !self.pod.is_null() {
            self.pod["metadata"]["resourceVersion"] = (self.now + 1).to_string().into();
        }
        self.published = self.pod.clone();
        is_new
    }

    pub(super) fn step(&mut self) {
        self.now += TICK;
        // A pause process is missed only at the kubelet's next look.
        let is_looking = self.now % 1000 == 700;
        let is_heard = self.cut_off_at.is_none() || self.has_lost_pause;
        if let Some((_, cause)) = self.doom.filter(|_| is_heard) {
            let is_due = cause != "anchor_died" || is_looking;
            self.terminated_at = self.terminated_at.or(is_due.then_some(self.now));
            match (self.terminated_at.map(|at| self.now - at), self.on_term) {
                (Some(TICK..), Some(code)) => self.die(code, cause),
                (Some(GRACE..), None) => self.die(137, cause),
                _ => {}
            }
        }
        if is_looking {
            let has_lost_shim = self.death.is_some_and(|death| death.cause == "monitor_died");
            let found = |known: Option<i64>, is_gone: bool| known.or(is_gone.then_some(self.now));
            (self.found_pause_gone, self.found_task_gone) = (
                found(self.found_pause_gone, self.has_lost_pause || has_lost_shim),
                found(self.found_task_gone, self.death.is_some()),
            );
        }
        match self.cut_off_at.map(|at| self.now - at) {
            _ if self.pod.is_null() || self.is_given_up => {}
            None if is_looking => self.report(),
            Some(NODE_GRACE) => self.condition("Ready", false, ""),
            Some(silence) if silence == NODE_GRACE + TOLERATION => {
                self.disrupt("DeletionByTaintManager", "node_lost")
            }
            _ => {}
        }
    }

    /// What the kubelet writes: first a container's end, then the Pod's phase, and last its own deletion.
    fn report(&mut self) {
        if self.is_terminal() {
            if self.pod["metadata"]["deletionTimestamp"].is_string() {
                self.delete(0);
            }
            return;
        }
        self.pod["status"]["observedGeneration"] = self.pod["metadata"]["generation"].clone();
        self.kubelets_condition("Ready", self.found_task_gone);
        self.kubelets_condition("ContainersReady", self.found_task_gone);
        self.kubelets_condition("PodReadyToStartContainers", self.found_pause_gone);
        let Some(Death { at, code, .. }) = self.death else { return };
        let reason = match code {
            _ if self.had_oom || self.had_child_oom => "OOMKilled",
            0 => "Completed",
            _ => "Error",
        };
        let end = json!({"terminated": {
            "exitCode": code, "reason": reason, "startedAt": stamp(0), "finishedAt": stamp(at),
        }});
        if std::mem::replace(&mut self.pod["status"]["containerStatuses"][0]["state"], end.clone())
            == end
        {
            self.pod["status"]["phase"] = if code == 0 { "Succeeded" } else { "Failed" }.into();
            self.condition("PodReadyToStartContainers", false, "");
        }
    }
}
