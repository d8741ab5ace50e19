//! Hosts beyond the testbed's own, in one more network namespace. Neither has a route out.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use sandbox_driver_conformance::Outside;
use tokio::task::JoinSet;

use crate::host::{Host, run_in_network};
use crate::sync::until;

const NAME: &str = "outside";
const PUBLIC_V4: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 10);
const PUBLIC_V6: &str = "2001:db8:ff::10";
const PRIVATE: [&str; 5] =
    ["10.200.0.10", "172.31.200.10", "192.168.200.10", "100.64.200.10", "fd00:200::10"];
/// The one in the daemons' `/etc/resolv.conf`.
const RESOLVER: &str = "10.200.0.53";
/// The link between the two: the host's address, the other end's, and the prefix length.
const LINKS: [(&str, &str, u8); 2] =
    [("198.51.100.1", "198.51.100.2", 24), ("2001:db8:1::1", "2001:db8:1::2", 64)];

pub(crate) struct Hosts {
    pub description: Outside,
    _name_server: JoinSet<()>,
}

impl Hosts {
    pub(crate) async fn start(host: &Host) -> Result<Self> {
        fs::create_dir_all(host.path(NAME))?;
        fs::write(host.path(NAME).join("index.html"), Outside::TEXT)?;
        let [first, second] =
            Outside::PORTS.map(|port| format!("busybox httpd -h {NAME} -p {port}"));
        // Each server leaves the script once it listens.
        host.define(NAME, &format!("unshare --net sh -c '{first} && {second} && touch {NAME}/up && exec sleep infinity'"))?;
        host.spawn(NAME)?;
        let is_up = || async { host.daemon(NAME).filter(|_| host.path(NAME).join("up").exists()) };
        let pid = until("the outside hosts", is_up).await.with_context(|| host.log_of(NAME))?.pid;

        let public = [PUBLIC_V4.to_string(), PUBLIC_V6.to_owned()];
        let all = || public.iter().map(String::as_str).chain(PRIVATE).chain([RESOLVER]);
        // An address that is still being checked for duplicates would answer nothing for a second.
        let ready =
            "for on in all default; do echo 0 >/proc/sys/net/ipv6/conf/$on/accept_dad; done\n";
        let mut near = format!("{ready}echo 1 >/proc/sys/net/ipv6/conf/all/forwarding\n");
        near += &format!(
            "ip link add name {NAME} type veth peer name eth0 netns {pid}\nip link set dev {NAME} up\n"
        );
        // Docker 28 drops what comes for a container's own address, answers too.
        near += &format!(
            "nft 'table ip {NAME} {{ chain out {{ type nat hook postrouting priority 100; oifname {NAME} masquerade; }}; }}'\n"
        );
        let mut far = "ip link set dev lo up\nip link set dev eth0 up\n".to_owned();
        for (own, other, length) in LINKS {
            near += &format!("ip address add {own}/{length} dev {NAME}\n");
            far += &format!(
                "ip address add {other}/{length} dev eth0\nip route add default via {own}\n"
            );
            for address in all().filter(|address| address.contains(':') == own.contains(':')) {
                near += &format!("ip route add {address} via {other}\n");
                far += &format!("ip address add {address} dev lo\n");
            }
        }
        let namespace = format!("/proc/{pid}/ns/net");
        run_in_network(namespace.as_ref(), ready).await?;
        run_in_network(&host.network_namespace(), &near).await?;
        run_in_network(namespace.as_ref(), &far).await?;

        let mut name_server = JoinSet::new();
        name_server.spawn(answer(tokio::net::UdpSocket::from_std(listen_in(namespace.as_ref())?)?));
        let parse =
            |all: &[&str]| all.iter().map(|text| text.parse()).collect::<Result<Vec<IpAddr>, _>>();
        let mut description = Outside::default();
        description.public = vec![PUBLIC_V4.into(), PUBLIC_V6.parse()?];
        (description.private, description.host) =
            (parse(&PRIVATE)?, parse(&LINKS.map(|link| link.0))?);
        Ok(Self { description, _name_server: name_server })
    }
}

/// A socket stays in the namespace of the thread that made it.
fn listen_in(namespace: &Path) -> Result<UdpSocket> {
    let namespace = File::open(namespace)?;
    let bind = move || {
        #[cfg(target_os = "linux")]
        rustix::thread::move_into_link_name_space(namespace.as_fd(), None)?;
        let socket = UdpSocket::bind((RESOLVER, 53))?;
        socket.set_nonblocking(true)?;
        Ok(socket)
    };
    std::thread::spawn(bind).join().map_err(|_| anyhow!("a thread panicked"))?
}

/// Answers every question with the public IPv4 address.
async fn answer(socket: tokio::net::UdpSocket) {
    let mut query = [0; 512];
    while let Ok((length, client)) = socket.recv_from(&mut query).await {
        // The header, the name up to its zero, and the type and the class.
        let end = query[12..].iter().position(|byte| *byte == 0).map(|name| 12 + name + 5);
        let Some(end) = end.filter(|end| *end <= length) else { continue };
        let header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
        let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4];
        let reply = [&header, &query[12..end], &record, &PUBLIC_V4.octets()].concat();
        // A client that has gone is its own concern.
        let _ = socket.send_to(&reply, client).await;
    }
}
