//! Image names.
//!
//! This completes a name and refuses none. The `oci-spec` crate's parser refuses some that the
//! runtimes take, such as those on an IPv6 registry, and brings about 20 packages with it.

use std::fmt;
use std::net::IpAddr;

/// An image's name in full, as Docker reads a short one: `busybox` is
/// `docker.io/library/busybox:latest`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference(String);

impl Reference {
    /// Completes a name.
    pub fn new(name: &str) -> Self {
        let mut full = match name.split_once('/') {
            None => format!("docker.io/library/{name}"),
            Some(("docker.io", rest)) if !rest.contains('/') => format!("docker.io/library/{rest}"),
            Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => name.to_owned(),
            Some(_) => format!("docker.io/{name}"),
        };
        if !full.rsplit('/').next().is_some_and(|last| last.contains(':')) {
            full.push_str(":latest");
        }
        Self(full)
    }

    /// The whole name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The registry's host, with its port if it has one.
    pub fn registry(&self) -> &str {
        self.0.split('/').next().unwrap_or_default()
    }

    /// The image's path in its registry, such as `library/busybox`.
    pub fn repository(&self) -> &str {
        let path = self.0.split_once('/').map_or("", |(_, path)| path);
        path.split([':', '@']).next().unwrap_or(path)
    }

    /// Its digest if it has one, and else its tag.
    pub fn version(&self) -> &str {
        self.0.split_once('@').or(self.0.rsplit_once(':')).map_or("", |(_, version)| version)
    }

    /// Whether the registry is on the loopback address, where plain HTTP is in order.
    pub fn is_local(&self) -> bool {
        let host = self.registry().split(':').next().unwrap_or_default();
        host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::Reference;

    #[test]
    fn short_names_mean_what_they_mean_to_docker() {
        for (short, full, local) in [
            ("busybox", "docker.io/library/busybox:latest", false),
            ("docker.io/busybox:1", "docker.io/library/busybox:1", false),
            ("acme/web", "docker.io/acme/web:latest", false),
            ("localhost:5000/web", "localhost:5000/web:latest", true),
            ("127.0.0.1.example.com/web@sha256:ab", "127.0.0.1.example.com/web@sha256:ab", false),
        ] {
            let name = Reference::new(short);
            assert_eq!((name.as_str(), name.is_local()), (full, local));
        }
    }
}
