//! Selectors, egress rules and the untrusted profile, as text and as specs.

use std::collections::BTreeMap;

use sandbox_driver_api::{
    ContainerSpec, Egress, EgressRule, Network, Profile, SandboxSpec, Selector,
};

#[test]
fn a_selector_means_what_it_means_to_kubernetes_and_reads_back() {
    let labels = [("user", "ann"), ("size", "3"), ("empty", "")];
    let labels: BTreeMap<_, _> = labels.map(|(key, value)| (key.into(), value.into())).into();
    let hits = [
        "",
        "user",
        "!tier",
        "user==ann",
        " user = ann , size>2",
        "tier!=gold",
        "empty=",
        "user in (bob, ann)",
        "tier notin (a)",
    ];
    let misses =
        ["tier", "!user", "user=an", "user=ann,size<3", "user>1", "user notin (ann)", "tier="];
    for text in hits.into_iter().chain(misses) {
        let selector: Selector = text.parse().unwrap();
        assert_eq!(selector.matches(&labels), hits.contains(&text), "{text}");
        assert_eq!(selector.to_string().parse::<Selector>().unwrap(), selector);
    }
}

#[test]
fn a_bad_selector_is_refused_at_its_place() {
    for (text, named) in [
        ("a=b,", "a key at character 5"),
        ("\u{e9}=b c", "',' at character 5"),
        ("a in b", "'(' at character 6"),
        ("a in (b", "',' or ')' at character 8"),
        ("a>x", "a whole number at character 3"),
    ] {
        let error = text.parse::<Selector>().unwrap_err();
        assert!(error.message().contains(named), "{error}");
    }
    assert!(Selector::default().and("user", "ann,admin").is_err());
}

#[test]
fn an_egress_rule_reads_back_and_a_bad_one_is_named() {
    for text in ["10.0.0.0/8", "192.0.2.1:443", "fd00::/8:80-90/tcp", "::1", "[::1]:53/udp"] {
        let rule: EgressRule = text.parse().unwrap();
        assert_eq!(rule.to_string().parse::<EgressRule>().unwrap(), rule);
    }
    for text in [
        "",
        "db",
        "10.0.0.0/33",
        "10.0.0.0/8:90-80",
        "10.0.0.1:70000",
        "10.0.0.1:1/icmp",
        "10.0.0.1; flush",
    ] {
        let error = text.parse::<EgressRule>().unwrap_err();
        assert!(error.message().starts_with(&format!("{text:?} is not CIDR")), "{error}");
    }
}

fn untrusted(main: ContainerSpec) -> SandboxSpec {
    SandboxSpec::new("job", main).network(Network::Bridge).profile(Profile::Untrusted)
}

#[test]
fn the_profile_opens_nothing_that_an_allow_list_closes() {
    let mut spec = untrusted(ContainerSpec::new("image"));
    assert_eq!(spec.clone().with_profile_applied().effective_egress(), Egress::Public);
    spec.egress_allow.push("192.0.2.1:443".parse().unwrap());
    assert_eq!(spec.with_profile_applied().effective_egress(), Egress::None);
}

#[test]
fn explicit_settings_win_and_stay_when_the_profile_is_applied_again() {
    let main = ContainerSpec::new("image").workdir("/app").user("7");
    for (main, mounted) in
        [(main.clone(), &["/tmp", "/app"][..]), (main.read_only(false), &["/tmp"])]
    {
        let spec = untrusted(main).with_profile_applied();
        let main = &spec.containers[0];
        assert_eq!(main.user.as_deref(), Some("7"));
        assert_eq!(Vec::from_iter(main.tmpfs.iter().map(|tmpfs| &*tmpfs.target)), mounted);
        let stored = serde_json::to_value(&spec).unwrap();
        let again: SandboxSpec = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(serde_json::to_value(again.with_profile_applied()).unwrap(), stored);
    }
}
