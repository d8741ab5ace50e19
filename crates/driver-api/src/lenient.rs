//! Parts of a spec as a status repeats them. A spec is read strictly, but a status may come from
//! a later release.

use std::net::IpAddr;

use serde::{Deserialize, Deserializer};

use crate::{Port, RestartPolicy};

/// An unfamiliar policy restarts nothing here.
pub(crate) fn policy<'de, D: Deserializer<'de>>(from: D) -> Result<RestartPolicy, D::Error> {
    Ok(String::deserialize(from)?.parse().unwrap_or_default())
}

/// A port of an unfamiliar protocol is left out.
pub(crate) fn ports<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Port>, D::Error> {
    #[derive(Deserialize)]
    struct Published {
        port: u16,
        host_ip: IpAddr,
        host_port: u16,
        protocol: String,
    }
    let known = |Published { port, host_ip, host_port, protocol }| {
        Some(Port { port, host_ip, host_port, protocol: protocol.parse().ok()? })
    };
    Ok(Vec::deserialize(from)?.into_iter().filter_map(known).collect())
}
