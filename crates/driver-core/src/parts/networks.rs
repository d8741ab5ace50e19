//! The networks that `egress = "public"` keeps a sandbox from, with commas between them.

/// This network, private, shared, loopback, link-local, the IETF's own, benchmarks, multicast and
/// reserved. The last is Azure's host, which has a public address.
pub const PRIVATE_V4: &str = "0.0.0.0/8, 10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, \
    127.0.0.0/8, 169.254.0.0/16, 192.0.0.0/24, 198.18.0.0/15, 224.0.0.0/3, 168.63.129.16/32";
