//! The network `none` and egress rules as a NetworkPolicy.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use k8s_openapi::api::networking::v1::{
    IPBlock, NetworkPolicy, NetworkPolicyEgressRule, NetworkPolicyPeer, NetworkPolicyPort,
    NetworkPolicySpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use sandbox_driver_api::{Egress, Network, Protocol, SandboxSpec};
use sandbox_driver_core::parts::PRIVATE_V4;

use super::names::{GENERATION_LABEL, Part};
use super::record::Stored;

const DNS: RangeInclusive<u16> = 53..=53;
/// Not `::/0`, which holds the addresses that a NAT64 gateway turns into private IPv4 ones.
const GLOBAL_V6: &str = "2000::/3";
/// Teredo and 6to4, whose addresses carry an IPv4 one.
const TUNNELS_V6: &str = "2001::/32, 2002::/16";

pub(crate) fn policy(owner: &Stored, key: &str, spec: &SandboxSpec) -> NetworkPolicy {
    let mut rules = Vec::new();
    if spec.effective_egress() == Egress::Public {
        let public = vec![
            block("0.0.0.0/0".to_owned(), PRIVATE_V4),
            block(GLOBAL_V6.to_owned(), TUNNELS_V6),
        ];
        rules.push(NetworkPolicyEgressRule { to: Some(public), ports: None });
        let named = spec.dns.iter().map(|at| {
            block(format!("{at}/{}", if matches!(at, IpAddr::V4(_)) { 32 } else { 128 }), "")
        });
        let cluster = spec.dns.is_empty().then(|| NetworkPolicyPeer {
            namespace_selector: Some(having("kubernetes.io/metadata.name", "kube-system")),
            pod_selector: Some(having("k8s-app", "kube-dns")),
            ip_block: None,
        });
        rules.push(NetworkPolicyEgressRule {
            to: Some(named.chain(cluster).collect()),
            ports: Some(ports(&DNS, None)),
        });
    }
    rules.extend(spec.egress_allow.iter().map(|rule| NetworkPolicyEgressRule {
        to: Some(vec![block(format!("{}/{}", rule.address(), rule.prefix_len()), "")]),
        ports: rule.ports().map(|range| ports(&range, rule.protocol())),
    }));
    // A direction that is named and has no rule is closed.
    let directions =
        ["Egress"].into_iter().chain((spec.network == Network::None).then_some("Ingress"));
    let spec = NetworkPolicySpec {
        pod_selector: Some(having(GENERATION_LABEL, key)),
        policy_types: Some(directions.map(String::from).collect()),
        egress: Some(rules),
        ingress: None,
    };
    NetworkPolicy { metadata: owner.dependent(Part::Policy, key), spec: Some(spec) }
}

fn having(key: &str, value: &str) -> LabelSelector {
    LabelSelector {
        match_labels: Some([(key.to_owned(), value.to_owned())].into()),
        match_expressions: None,
    }
}

/// `except` has commas between its networks.
fn block(cidr: String, except: &str) -> NetworkPolicyPeer {
    let except = except.split(',').map(str::trim).filter(|own| !own.is_empty()).map(String::from);
    NetworkPolicyPeer {
        ip_block: Some(IPBlock { cidr, except: Some(except.collect()) }),
        ..NetworkPolicyPeer::default()
    }
}

fn ports(range: &RangeInclusive<u16>, only: Option<Protocol>) -> Vec<NetworkPolicyPort> {
    let wanted = Protocol::ALL.iter().filter(|own| only.is_none_or(|only| only == **own));
    let port = |protocol: &Protocol| NetworkPolicyPort {
        protocol: Some(protocol.as_str().to_ascii_uppercase()),
        port: Some(IntOrString::Int((*range.start()).into())),
        end_port: (range.start() < range.end()).then(|| (*range.end()).into()),
    };
    wanted.map(port).collect()
}
