//! A container's `/etc/hosts` and `/etc/resolv.conf`.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use sandbox_driver_api::Network;

use crate::settings::Settings;

const RESOLVER: &str = "/etc/resolv.conf";
/// Where systemd-resolved lists the servers behind its stub on the loopback address.
const UPSTREAM_RESOLVER: &str = "/run/systemd/resolve/resolv.conf";

async fn host_file(path: &str) -> String {
    tokio::fs::read_to_string(path).await.unwrap_or_default()
}

pub(crate) async fn hosts(settings: &Settings, hostname: &str, addresses: &[IpAddr]) -> String {
    let mut text = match settings.network {
        Some(Network::Host) => host_file("/etc/hosts").await + "\n",
        _ => {
            let own = if addresses.is_empty() { &[Ipv4Addr::LOCALHOST.into()] } else { addresses };
            let own: String =
                own.iter().map(|address| format!("{address}\t{hostname}\n")).collect();
            format!("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost\n{own}")
        }
    };
    text.extend(settings.extra_hosts.iter().map(|(name, address)| format!("{address}\t{name}\n")));
    text
}

/// It has the daemon's name servers where those are in sight, since egress rules allow just those.
pub(crate) async fn resolver(settings: &Settings, daemon: Option<u32>) -> String {
    let root = daemon.map(|pid| format!("/proc/{pid}/root"));
    let root =
        root.filter(|root| Path::new(&format!("{root}{RESOLVER}")).exists()).unwrap_or_default();
    let mut host = host_file(&format!("{root}{RESOLVER}")).await;
    let on_host = settings.network == Some(Network::Host);
    if !on_host && host.lines().filter_map(server).all(|server| server.is_loopback()) {
        host = tokio::fs::read_to_string(root + UPSTREAM_RESOLVER).await.unwrap_or(host);
    }
    rewrite(&host, settings, on_host)
}

fn server(line: &str) -> Option<IpAddr> {
    line.trim().strip_prefix("nameserver")?.trim().parse().ok()
}

fn rewrite(host: &str, settings: &Settings, on_host: bool) -> String {
    let Settings { dns, dns_search, .. } = settings;
    let kept = host.lines().filter(|line| match line.split_whitespace().next() {
        Some("nameserver") => {
            dns.is_empty() && (on_host || server(line).is_some_and(|at| !at.is_loopback()))
        }
        Some("search" | "domain") => dns_search.is_empty(),
        first => first == Some("options"),
    });
    let servers = dns.iter().map(|server| format!("nameserver {server}"));
    let search = (!dns_search.is_empty()).then(|| format!("search {}", dns_search.join(" ")));
    servers.chain(search).chain(kept.map(String::from)).map(|line| line + "\n").collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_on_the_hosts_loopback_is_kept_only_on_the_hosts_network() {
        let host = "# x\nnameserver 127.0.0.53\nnameserver 192.0.2.1\nsearch a\noptions edns0\n";
        let mut settings = Settings::default();
        assert_eq!(rewrite(host, &settings, true), host["# x\n".len()..]);
        assert_eq!(
            rewrite(host, &settings, false),
            "nameserver 192.0.2.1\nsearch a\noptions edns0\n"
        );
        (settings.dns, settings.dns_search) = (vec![[192, 0, 2, 9].into()], vec!["b".into()]);
        assert_eq!(
            rewrite(host, &settings, false),
            "nameserver 192.0.2.9\nsearch b\noptions edns0\n"
        );
    }
}
