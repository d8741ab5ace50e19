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

    /// Forgets the ports that only a replace which was rolled back has asked for.
    pub(crate) fn forget_spare_host_ports(&mut self) {
        let own = &self.current.spec.ports;
        self.host_ports.ports.retain(|port| own.iter().any(|own| is_alike(own, port)));
    }

    /// Whether its containers can be made again, with other host ports, and nothing is lost by that.
    pub(crate) fn may_change_host_ports(&self) -> bool {
        self.run == 0 && !self.has_uploads && !self.host_ports.ports.is_empty()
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
