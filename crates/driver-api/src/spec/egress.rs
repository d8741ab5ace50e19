//! Where a sandbox may connect to.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;

use super::Protocol;
use crate::{Error, Result, excerpt};

words! {
    /// Where a sandbox may connect to, apart from its allow list. It can always answer.
    #[derive(Default)]
    Egress("an egress policy") {
        /// Nowhere, not even to a name server.
        #[default]
        None = "none",
        /// To its name servers, and to any address that is not private, link-local, the host's or
        /// another sandbox's.
        Public = "public",
        /// Wherever its network leads.
        All = "all",
    }
}

/// A destination that a sandbox may connect to. As text: `CIDR[:PORT[-PORT][/tcp|/udp]]`.
///
/// One address needs no prefix length. Before a port, a single IPv6 address goes in brackets.
///
/// ```
/// let rule: sandbox_driver_api::EgressRule = "10.1.0.0/16:5432/tcp".parse()?;
/// assert_eq!((rule.prefix_len(), rule.ports()), (16, Some(5432..=5432)));
/// # Ok::<(), sandbox_driver_api::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EgressRule {
    network: IpNet,
    ports: Option<(u16, u16)>,
    protocol: Option<Protocol>,
}

impl EgressRule {
    /// The first address of its network.
    pub fn address(&self) -> IpAddr {
        self.network.addr()
    }

    /// How many leading bits of that address a destination must share.
    pub fn prefix_len(&self) -> u8 {
        self.network.prefix_len()
    }

    /// Its ports. `None` allows every protocol, and not only those that have ports.
    pub fn ports(&self) -> Option<RangeInclusive<u16>> {
        self.ports.map(|(first, last)| first..=last)
    }

    /// The protocol of its ports. `None` is both TCP and UDP.
    pub fn protocol(&self) -> Option<Protocol> {
        self.protocol
    }
}

/// The network, and what follows its colon.
fn split(text: &str) -> (&str, Option<&str>) {
    if let Some((inside, rest)) = text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        return (inside, (!rest.is_empty()).then(|| rest.strip_prefix(':').unwrap_or("")));
    }
    let is_v6 = text.split('/').take(1).any(|address| address.matches(':').count() > 1);
    let from = if is_v6 { text.find('/').unwrap_or(text.len()) } else { 0 };
    match text[from..].find(':') {
        Some(colon) => (&text[..from + colon], Some(&text[from + colon + 1..])),
        None => (text, None),
    }
}

fn network(text: &str) -> Result<IpNet, String> {
    let (address, length) = text.split_once('/').map_or((text, None), |(a, n)| (a, Some(n)));
    let address: IpAddr =
        address.parse().map_err(|_| format!("{:?} is not an IP address", excerpt(address)))?;
    let single = IpNet::from(address);
    let Some(length) = length else { return Ok(single) };
    let network = length.parse().ok().and_then(|length| IpNet::new(address, length).ok());
    let network = network.ok_or_else(|| {
        format!("the prefix length {:?} is not from 0 to {}", excerpt(length), single.prefix_len())
    })?;
    // Either reading might be meant, and the wider one would open too much.
    match network.trunc() {
        whole if whole == network => Ok(network),
        whole => Err(format!("{network} has bits set past its prefix: write {whole} or {address}")),
    }
}

fn port(text: &str) -> Result<u16, String> {
    let port = text.parse().ok().filter(|port| *port > 0);
    port.ok_or_else(|| format!("the port {:?} is not from 1 to 65535", excerpt(text)))
}

fn read(text: &str) -> Result<EgressRule, String> {
    let (cidr, rest) = split(text);
    let mut rule = EgressRule { network: network(cidr)?, ports: None, protocol: None };
    let Some(rest) = rest else { return Ok(rule) };
    let (ports, protocol) = rest.split_once('/').map_or((rest, None), |(a, b)| (a, Some(b)));
    let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
    let (first, last) = (port(first)?, port(last)?);
    if first > last {
        return Err(format!("the ports {first}-{last} are the wrong way round"));
    }
    rule.ports = Some((first, last));
    let protocol = protocol.map(|word| excerpt(word).parse()).transpose();
    rule.protocol = protocol.map_err(|error: Error| error.to_string())?;
    Ok(rule)
}

impl FromStr for EgressRule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        read(text.trim())
            .map_err(|why| Error::invalid(format!("{:?} is not CIDR[:PORT]: {why}", excerpt(text))))
    }
}

impl fmt::Display for EgressRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.network)?;
        match self.ports {
            Some((first, last)) if first == last => write!(f, ":{first}")?,
            Some((first, last)) => write!(f, ":{first}-{last}")?,
            None => {}
        }
        self.protocol.iter().try_for_each(|protocol| write!(f, "/{protocol}"))
    }
}

as_text!(EgressRule);
