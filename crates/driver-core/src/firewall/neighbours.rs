//! The host's ARP cache.

use std::io;
use std::net::Ipv4Addr;
use std::path::Path;

use linux_raw_sys::netlink::{NDA_DST, NLM_F_REQUEST, RTM_DELNEIGH};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, netdevice};

use super::ruleset::Mac;

pub(super) struct Neighbour {
    pub address: Ipv4Addr,
    pub mac: Mac,
    device: String,
}

/// The entries in the network namespace of a process, given its folder in `/proc`.
pub(super) fn list(process: &Path) -> io::Result<Vec<Neighbour>> {
    let entry = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [address, _, _, mac, _, device] => Some(Neighbour {
            address: address.parse().ok()?,
            mac: Mac::read(mac)?,
            device: device.to_owned(),
        }),
        _ => None,
    };
    Ok(std::fs::read_to_string(process.join("net/arp"))?.lines().filter_map(entry).collect())
}

/// Removes these from this thread's network namespace. One that has gone by itself is no error.
pub(super) fn remove(neighbours: &[Neighbour]) -> io::Result<()> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )?;
    for Neighbour { address, device, .. } in neighbours {
        let Ok(device) = netdevice::name_to_index(&socket, device) else { continue };
        // An `nlmsghdr`, an `ndmsg`, and one attribute.
        let message = [
            &36_u32.to_ne_bytes()[..],
            &(RTM_DELNEIGH as u16).to_ne_bytes(),
            &(NLM_F_REQUEST as u16).to_ne_bytes(),
            &[0; 8],
            &[AddressFamily::INET.as_raw() as u8, 0, 0, 0],
            &device.to_ne_bytes(),
            &[0; 4],
            &8_u16.to_ne_bytes(),
            &(NDA_DST as u16).to_ne_bytes(),
            &address.octets(),
        ];
        rustix::net::send(&socket, &message.concat(), SendFlags::empty())?;
    }
    Ok(())
}
