//! The labels that prove a container to be ours, and that let `adopt` rebuild its spec.
//!
//! Anyone who can list containers can read labels, so they hold no env value, no command line and
//! no probe's command or path: only the names and word counts needed to pick those out of the
//! container's own configuration. Such probes are put in its environment for that.

use std::collections::BTreeSet;

use sandbox_driver_api::{
    Check, ContainerSpec, Env, Error, OwnerId, Probe, Result, SandboxId, SandboxSpec,
};
use serde::{Deserialize, Serialize};

use crate::backend::labels::{CURRENT_FORMAT, FORMAT, GENERATION, join, split};
pub(crate) use crate::backend::labels::{
    IMAGE, MEMBER, NAME, OWNER, SANDBOX, TAG, add_volumes, draft_labels as draft, volumes,
};
use crate::backend::{Labels, Launch, Listed};
use crate::model::{Stored, StoredProbe, StoredSpec};

const BLUEPRINT: &str = "sandbox-driver.spec.";
/// Starts the names of the variables that hold a workload's private probes.
const PROBES: &str = "SANDBOX_DRIVER_PROBES_";

/// Who a container is.
pub(crate) struct Identity<'a> {
    pub owner: &'a OwnerId,
    pub sandbox: &'a SandboxId,
    pub tag: &'a str,
}

impl Identity<'_> {
    /// Whether a container with these labels is the one that was made under this identity.
    pub(crate) fn matches(&self, labels: &Labels) -> bool {
        self.pairs().iter().all(|(key, value)| labels.get(*key).is_some_and(|has| has == value))
    }

    fn pairs(&self) -> [(&'static str, &str); 3] {
        [(OWNER, self.owner.as_str()), (SANDBOX, self.sandbox.as_str()), (TAG, self.tag)]
    }

    /// All the labels of the member of `spec` that has this name.
    pub(crate) fn labels(&self, spec: &SandboxSpec, member: &str, generation: u64) -> Labels {
        let mut labels = spec.labels.clone();
        let own = [(NAME, spec.name.as_str()), (MEMBER, member), (FORMAT, CURRENT_FORMAT)];
        labels.extend(self.pairs().into_iter().chain(own).map(|(k, v)| (k.into(), v.into())));
        labels.insert(GENERATION.into(), generation.to_string());
        if let Some(blueprint) = Blueprint::of(spec, member) {
            labels.extend(split(BLUEPRINT, &blueprint));
        }
        labels
    }
}

pub(crate) fn generation(container: &Listed) -> Option<u64> {
    container.labels.get(GENERATION)?.parse().ok()
}

/// The probes whose command or path may hold a secret.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct PrivateProbes {
    readiness: Option<StoredProbe>,
    liveness: Option<StoredProbe>,
}

impl PrivateProbes {
    fn take(spec: &mut ContainerSpec) -> Self {
        let private = |probe: &mut Probe| !matches!(probe.check, Check::Tcp(_));
        Self {
            readiness: Stored::of(&spec.readiness.take_if(private)),
            liveness: Stored::of(&spec.liveness.take_if(private)),
        }
    }

    fn read(env: &Env) -> Option<Self> {
        serde_json::from_str(&join(PROBES, env)).ok()
    }
}

/// The variables from which `adopt` reads the probes that the labels leave out.
pub(crate) fn probe_env(spec: &ContainerSpec) -> Vec<(String, String)> {
    let probes = PrivateProbes::take(&mut spec.clone());
    if probes == PrivateProbes::default() { Vec::new() } else { split(PROBES, &probes) }
}

/// A workload's share of its sandbox's spec, without anything secret.
#[derive(Serialize, Deserialize)]
pub(crate) struct Blueprint {
    /// The workload's place in the spec.
    pub index: usize,
    /// The spec with this workload alone, its env values and files blank and its command line left out.
    spec: StoredSpec,
    entrypoint_words: Option<usize>,
    command_words: Option<usize>,
    /// Whether it has probes that are left out.
    #[serde(default)]
    private_probes: bool,
}

impl Blueprint {
    fn of(spec: &SandboxSpec, member: &str) -> Option<Self> {
        let index = spec.containers.iter().position(|container| container.name == member)?;
        let mut container = spec.containers[index].clone();
        container.env.values_mut().for_each(String::clear);
        container.files.iter_mut().for_each(|file| file.content = None);
        let entrypoint_words = container.entrypoint.take().map(|words| words.len());
        let command_words = container.command.take().map(|words| words.len());
        let private_probes = PrivateProbes::take(&mut container) != PrivateProbes::default();
        let mut spec = spec.clone();
        spec.containers = vec![container];
        Some(Self { index, spec: spec.into(), entrypoint_words, command_words, private_probes })
    }

    /// Reads a workload's labels.
    pub(crate) fn read(labels: &Labels) -> Result<Self> {
        let format = labels.get(FORMAT).map_or("none", String::as_str);
        if format != CURRENT_FORMAT {
            return Err(Error::unsupported(format_args!("labels of format {format:?}")));
        }
        serde_json::from_str(&join(BLUEPRINT, labels))
            .map_err(|error| Error::runtime(format!("its spec labels are damaged: {error}")))
    }

    /// What a later release has set in it that this one does not know.
    pub(crate) fn unknown_keys(&self, launch: &Launch) -> BTreeSet<String> {
        let mut unknown = self.spec.unknown_keys().map(String::from).collect();
        if let Some(PrivateProbes { readiness, liveness }) = PrivateProbes::read(&launch.env) {
            vec![readiness, liveness].read(&mut unknown);
        }
        unknown
    }

    /// Whether it has probes that the container does not give back.
    pub(crate) fn loses_probes(&self, launch: &Launch) -> bool {
        self.private_probes && PrivateProbes::read(&launch.env).is_none()
    }

    /// The spec with this workload alone, made whole from what the container really runs.
    pub(crate) fn complete(self, launch: Launch) -> Result<SandboxSpec> {
        let Launch { mut argv, env, .. } = launch;
        let mut last = |words: Option<usize>| match words.map(|n| argv.len().checked_sub(n)) {
            Some(Some(at)) => Ok(Some(argv.split_off(at))),
            Some(None) => Err(Error::runtime("its command line is shorter than its labels say")),
            None => Ok(None),
        };
        let mut spec = SandboxSpec::clone(&self.spec);
        for container in &mut spec.containers {
            container.command = last(self.command_words)?;
            container.entrypoint = last(self.entrypoint_words)?;
            if let Some(probes) = PrivateProbes::read(&env).filter(|_| self.private_probes) {
                container.readiness =
                    container.readiness.take().or(probes.readiness.read(&mut BTreeSet::new()));
                container.liveness =
                    container.liveness.take().or(probes.liveness.read(&mut BTreeSet::new()));
            }
            for (key, value) in container.env.iter_mut() {
                value.clone_from(env.get(key).unwrap_or(&String::new()));
            }
        }
        Ok(spec)
    }
}

#[cfg(test)]
mod tests {
    use sandbox_driver_api::limits;

    use super::*;

    #[test]
    fn labels_of_format_1_rebuild_their_spec() {
        let labels = serde_json::from_str(include_str!("../tests/formats/labels-1.json")).unwrap();
        let spec = Blueprint::read(&labels).unwrap().complete(Launch::new(Vec::new(), [])).unwrap();
        let work = sandbox_driver_api::Mount::volume("work", "/work");
        let main = ContainerSpec::new("localhost/sandbox-driver-test:1").volume(work);
        assert_eq!(spec, SandboxSpec::new("web", main));
    }

    #[test]
    fn labels_rebuild_the_spec_and_hold_no_secret() {
        let main = ContainerSpec::new("busybox")
            .entrypoint(["login"])
            .command(["--password", "hunter2"])
            .readiness(Probe::exec(["check", "--password=hunter2", &"x".repeat(3000)]))
            .liveness(Probe::http(80, "/?token=swordfish"))
            .env("TOKEN", "swordfish");
        let spec = SandboxSpec::new("web", main).label("note", "𝄞".repeat(1000));
        let (owner, sandbox) = (OwnerId::new("o"), SandboxId::new("s"));
        let identity = Identity { owner: &owner, sandbox: &sandbox, tag: "t" };
        let labels = identity.labels(&spec, "main", 1);

        assert!(identity.matches(&labels));
        assert!(!Identity { tag: "other", ..identity }.matches(&labels));
        for (key, value) in &labels {
            assert!(key.len() + value.len() <= limits::LABEL_BYTES);
            assert!(!value.contains("hunter2") && !value.contains("swordfish"));
        }
        let argv = ["/init", "--", "login", "--password", "hunter2"].map(String::from).into();
        let mut launch = Launch::new(argv, ["PATH=/bin".into(), "TOKEN=swordfish".into()]);
        let blueprint = Blueprint::read(&labels).unwrap();
        assert!(blueprint.loses_probes(&launch));
        launch.env.extend(probe_env(&spec.containers[0]));
        assert!(!blueprint.loses_probes(&launch));
        assert_eq!(blueprint.complete(launch).unwrap(), spec);
    }

    #[test]
    fn a_later_releases_key_in_the_labels_is_named() {
        let mut labels: Labels =
            serde_json::from_str(include_str!("../tests/formats/labels-1.json")).unwrap();
        let json = labels.get_mut("sandbox-driver.spec.0").unwrap();
        *json = json.replace(r#""readiness":null"#, r#""gpus":1"#);
        let probes = format!(r#"{PROBES}0={{"liveness":{{"exec":["true"],"jitter":"1s"}}}}"#);
        let unknown =
            Blueprint::read(&labels).unwrap().unknown_keys(&Launch::new(Vec::new(), [probes]));
        assert!(unknown.iter().eq(["gpus", "jitter"]));
    }

    #[test]
    fn a_probe_in_the_labels_of_release_0_1_is_adopted() {
        let mut labels: Labels =
            serde_json::from_str(include_str!("../tests/formats/labels-1.json")).unwrap();
        let json = labels.get_mut("sandbox-driver.spec.0").unwrap();
        *json = json.replace(r#""readiness":null"#, r#""readiness":{"exec":["true"]}"#);
        let (blueprint, launch) = (Blueprint::read(&labels).unwrap(), Launch::new(Vec::new(), []));
        assert!(!blueprint.loses_probes(&launch));
        assert_eq!(
            blueprint.complete(launch).unwrap().containers[0].readiness,
            Some(Probe::exec(["true"]))
        );
    }
}
