//! The host ports that a sandbox keeps from one container to the next.

use sandbox_driver_api::Port;

use super::Record;

/// Whether two ports differ at most in their host port.
fn is_alike(one: &Port, other: &Port) -> bool {
    one.clone().host_port(other.host_port) == *other
}

impl Record {
    /// Notes the ports of its containers. One that they do not have stays, for a rollback.
    pub(crate) fn keep_host_ports(&mut self, ports: &[Port]) {
        let known = &mut self.host_ports.ports;
        if !ports.iter().all(|port| known.contains(port)) {
            known.retain(|old| !ports.iter().any(|new| is_alike(old, new)));
            known.extend_from_slice(ports);
        }
    }

    /// A spec's ports, where each that asks for any host port has the one that it has had, or still 0.
    pub(crate) fn with_host_ports(&self, wanted: &[Port]) -> Vec<Port> {
        let mut ports = wanted.to_vec();
        for index in (0..wanted.len()).filter(|index| wanted[*index].host_port == 0) {
            let is_free = |old: &Port| {
                ports
                    .iter()
                    .all(|own| (own.host_port, own.protocol) != (old.host_port, old.protocol))
            };
            let had = self
                .host_ports
                .ports
                .iter()
                .find(|old| is_alike(old, &wanted[index]) && is_free(old));
            ports[index].host_port = had.map_or(0, |old| old.host_port);
        }
        ports
    }
}
