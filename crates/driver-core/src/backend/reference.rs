//! Image names.
//!
//! This completes a name, and refuses none that a runtime may have. The `oci-spec` crate's parser refuses some that the
//! runtimes take, such as those on an IPv6 registry, and brings about 20 packages with it.

use std::fmt;
use std::net::IpAddr;

use sandbox_driver_api::{Error, Result, validate_image_name};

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

    /// Completes the name that a new image is to have, which every runtime must take as a tag.
    pub(crate) fn for_new_image(name: &str) -> Result<Self> {
        validate_image_name(name)?;
        let full = Self::new(name);
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let joints = |part: &str| {
            part.split(is_plain)
                .all(|joint| matches!(joint, "." | "_" | "__") || joint.chars().all(|c| c == '-'))
        };
        let is_sound =
            |part: &str| part.starts_with(is_plain) && part.ends_with(is_plain) && joints(part);
        let (path, tag) = (full.repository(), full.version());
        let why = match () {
            () if name.contains('@') || name.starts_with("sha256:") => {
                "it takes a tag, and no digest"
            }
            () if !path.split('/').all(is_sound) || full.registry().len() + path.len() > 254 => {
                "use up to 255 lower-case letters and digits, joined by '.', '_', '-' or '/'"
            }
            () if !(1..=128).contains(&tag.len())
                || tag.starts_with(['.', '-'])
                || full.0 != format!("{}/{path}:{tag}", full.registry()) =>
            {
                "a tag is 1 to 128 letters, digits, '_', '.' and '-'"
            }
            () if full.0.starts_with("localhost/sandbox-driver-")
                && (path.ends_with("-draft") || path.ends_with("-preserved")) =>
            {
                "the driver keeps that name for itself"
            }
            () => return Ok(full),
        };
        Err(Error::invalid(format!("a new image cannot be named {name:?}: {why}")))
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
    fn a_new_image_takes_only_a_name_that_every_runtime_can_give_it() {
        for name in ["web", "acme/a--b__c.d:V1.0", "localhost:5000/web:_1"] {
            assert!(Reference::for_new_image(name).is_ok(), "{name}");
        }
        for name in [
            "Web",
            "web:",
            "web:-1",
            "a/",
            "a_.b",
            "a:b:c",
            "web@sha256:ab",
            "localhost/sandbox-driver-draft:1",
        ] {
            assert!(Reference::for_new_image(name).is_err(), "{name}");
        }
    }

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
