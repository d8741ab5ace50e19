//! Where on a Kubernetes cluster a sandbox runs, and as whom.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ByteSize, Cpus, limits};
use crate::written::is_default;
use crate::{Error, Result, excerpt};

/// What only a Pod has. Other drivers refuse a spec that sets any of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PodSettings {
    /// The labels that its node must have.
    #[serde(skip_serializing_if = "is_default")]
    pub node_selector: BTreeMap<String, String>,
    /// The taints that its node may have.
    #[serde(skip_serializing_if = "is_default")]
    pub tolerations: Vec<Toleration>,
    /// The CPU time that is set aside for each workload. The default is its `cpus`.
    #[serde(skip_serializing_if = "is_default")]
    pub cpu_request: Option<Cpus>,
    /// The memory that is set aside for each workload. The default is its `memory`.
    #[serde(skip_serializing_if = "is_default")]
    pub memory_request: Option<ByteSize>,
    /// The PriorityClass, which decides whom it preempts and who preempts it.
    #[serde(skip_serializing_if = "is_default")]
    pub priority_class: Option<String>,
    /// The service account. The default is the namespace's.
    #[serde(skip_serializing_if = "is_default")]
    pub service_account: Option<String>,
    /// Give the workloads that account's token.
    #[serde(skip_serializing_if = "is_default")]
    pub mount_token: bool,
    /// The Secrets with the logins for its images.
    #[serde(skip_serializing_if = "is_default")]
    pub pull_secrets: Vec<String>,
}

impl PodSettings {
    /// Adds to [`node_selector`](field@Self::node_selector).
    #[must_use]
    pub fn node_label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.node_selector.insert(key.into(), value.into());
        self
    }

    adder!(toleration => tolerations: Toleration);
    setter!(cpu_request: Option<Cpus>);
    setter!(memory_request: Option<ByteSize>);
    setter!(priority_class: Option<impl Into<String>>);
    setter!(service_account: Option<impl Into<String>>);
    setter!(mount_token: bool);
    adder!(pull_secret => pull_secrets: impl Into<String>);

    /// Checks the settings without a cluster.
    pub fn validate(&self) -> Result<()> {
        let count = self.node_selector.len() + self.tolerations.len() + self.pull_secrets.len();
        require!(count <= limits::LIST_ITEMS, "pod has more than {} items", limits::LIST_ITEMS);
        for (key, value) in &self.node_selector {
            require!(
                is_key(key) && is_value(value),
                "pod.node_selector: {:?} is not a node's label",
                excerpt(&format!("{key}={value}"))
            );
        }
        let secrets = self.pull_secrets.iter().map(|name| ("pull_secrets", name));
        let account = self.service_account.iter().map(|name| ("service_account", name));
        let class = self.priority_class.iter().map(|name| ("priority_class", name));
        for (field, name) in secrets.chain(account).chain(class) {
            let fits = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || ".-".contains(c);
            require!(
                (1..=253).contains(&name.len()) && name.chars().all(fits),
                "pod.{field}: {:?} is not the name of a Kubernetes object",
                excerpt(name)
            );
        }
        Ok(())
    }
}

fn is_value(text: &str) -> bool {
    text.len() <= 63 && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

fn is_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').unwrap_or(("", text));
    !name.is_empty() && is_value(name) && prefix.len() <= 253 && prefix.split('.').all(is_value)
}

/// A taint that a sandbox's node may have. As text: `KEY[=VALUE][:EFFECT[:SECONDS]]`.
///
/// Without a value it matches any, and so without an effect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Toleration {
    /// The taint's key.
    pub key: String,
    /// Its value.
    pub value: Option<String>,
    /// `NoSchedule`, `PreferNoSchedule` or `NoExecute`.
    pub effect: Option<String>,
    /// For `NoExecute`, how long the sandbox stays on a node that has got the taint.
    pub seconds: Option<u32>,
}

impl FromStr for Toleration {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.trim().splitn(3, ':');
        let taint = parts.next().unwrap_or_default();
        let (key, value) = taint.split_once('=').map_or((taint, None), |(k, v)| (k, Some(v)));
        let (effect, seconds) = (parts.next(), parts.next().map(str::parse).transpose());
        let fits = match (effect, &seconds) {
            (None | Some("NoSchedule" | "PreferNoSchedule"), Ok(None)) => true,
            (effect, seconds) => effect == Some("NoExecute") && seconds.is_ok(),
        };
        require!(
            fits && is_key(key) && value.is_none_or(is_value),
            "{:?} is not a toleration: write KEY[=VALUE], and then :NoSchedule, :PreferNoSchedule \
             or :NoExecute[:SECONDS] or nothing",
            excerpt(text)
        );
        Ok(Self {
            key: key.to_owned(),
            value: value.map(String::from),
            effect: effect.map(String::from),
            seconds: seconds.unwrap_or_default(),
        })
    }
}

impl fmt::Display for Toleration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.key)?;
        self.value.iter().try_for_each(|value| write!(f, "={value}"))?;
        self.effect.iter().try_for_each(|effect| write!(f, ":{effect}"))?;
        self.seconds.iter().try_for_each(|seconds| write!(f, ":{seconds}"))
    }
}

as_text!(Toleration);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_toleration_reads_back_and_a_wrong_one_is_refused() {
        for text in
            ["gpu", "a.io/b=c", "gpu:NoSchedule", "node.kubernetes.io/unreachable:NoExecute:30"]
        {
            assert_eq!(text.parse::<Toleration>().unwrap().to_string(), text);
        }
        for text in ["", "=a", "a b", "a:Never", "a:NoSchedule:5", "a:NoExecute:soon"] {
            assert!(text.parse::<Toleration>().is_err(), "{text}");
        }
    }
}
