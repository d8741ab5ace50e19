//! Manifests and indexes, in Docker's format or the OCI's, and which entry runs on this host.

use std::collections::BTreeMap;
use std::fmt;

use sandbox_driver_api::{Error, Result};
use serde::Deserialize;

/// How deep indexes may nest before a manifest.
pub const INDEX_DEPTH: usize = 4;

/// A manifest, which has a config, or else an index.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Manifest {
    /// Its own media type, if it says.
    pub media_type: Option<String>,
    /// An index's entries.
    pub manifests: Vec<Descriptor>,
    /// A manifest's config.
    pub config: Option<Descriptor>,
    /// A manifest's layers.
    pub layers: Option<Vec<Descriptor>>,
}

/// What one document says of another, or of a layer.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Descriptor {
    /// Its media type.
    #[serde(default)]
    pub media_type: String,
    /// Its digest, unchecked.
    pub digest: String,
    /// Its size.
    pub size: u64,
    /// Where it runs.
    pub platform: Option<Platform>,
    /// Its annotations.
    pub annotations: Option<BTreeMap<String, String>>,
}

/// A system and a processor.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

impl Descriptor {
    /// The hex digits of its digest, which are safe in a path or a URL.
    pub fn sha256(&self) -> Result<&str> {
        let is_whole =
            |hex: &&str| hex.len() == 64 && hex.bytes().all(|digit| digit.is_ascii_hexdigit());
        let hex = self.digest.strip_prefix("sha256:").filter(is_whole);
        let given = sandbox_driver_api::excerpt(&self.digest);
        hex.ok_or_else(|| Error::runtime(format!("{given:?} is not a SHA-256 digest")))
    }
}

impl Manifest {
    /// The entry of an index that runs best here.
    pub fn for_this_host(&self) -> Option<&Descriptor> {
        self.ranked(&Platform::host())
            .into_iter()
            .next()
            .filter(|(rank, _)| *rank < u8::MAX)
            .map(|(_, entry)| entry)
    }

    /// The entries for this architecture, the best first, and last those of a variant that it lacks.
    pub fn for_this_architecture(&self) -> impl Iterator<Item = &Descriptor> {
        self.ranked(&Platform::host()).into_iter().map(|(_, entry)| entry)
    }

    fn ranked(&self, host: &Platform) -> Vec<(u8, &Descriptor)> {
        let rank = |entry: &Descriptor| {
            entry.platform.as_ref().map_or(Some(u8::MAX - 1), |own| host.rank(own))
        };
        let mut entries: Vec<_> =
            self.manifests.iter().filter_map(|entry| Some((rank(entry)?, entry))).collect();
        entries.sort_by_key(|(rank, _)| *rank);
        entries
    }

    /// Whether it describes an image, and not a signature, a chart or the like.
    pub fn is_image(&self) -> bool {
        let is_layer = |layer: &Descriptor| layer.media_type.contains("tar");
        self.config.as_ref().is_some_and(|config| config.media_type.contains("image"))
            && self.layers.iter().flatten().all(is_layer)
    }
}

impl Platform {
    /// This host, with the highest variant that it runs.
    pub fn host() -> Self {
        let (architecture, variant) = match std::env::consts::ARCH {
            "x86_64" => ("amd64", x86_level()),
            "x86" => ("386", ""),
            "aarch64" => ("arm64", "v8"),
            "arm" if rustix::system::uname().machine().to_bytes().starts_with(b"armv6") => {
                ("arm", "v6")
            }
            "arm" => ("arm", "v7"),
            "powerpc64" => ("ppc64le", ""),
            "loongarch64" => ("loong64", ""),
            other => (other, ""),
        };
        Self {
            os: "linux".to_owned(),
            architecture: architecture.to_owned(),
            variant: variant.to_owned(),
        }
    }

    /// How well an image for `other` suits, with 0 the best, and 255 for a variant that does not run.
    fn rank(&self, other: &Self) -> Option<u8> {
        let architecture = match other.architecture.as_str() {
            "x86_64" | "x86-64" => "amd64",
            "aarch64" => "arm64",
            name => name,
        };
        if other.os != self.os || architecture != self.architecture {
            return None;
        }
        let usual = match architecture {
            "arm64" => 8.0,
            "arm" => 7.0,
            _ => 1.0,
        };
        let level = |variant: &str| match variant {
            "" => Some(usual),
            _ => variant.trim_start_matches('v').parse::<f32>().ok(),
        };
        Some(match (level(&other.variant), level(&self.variant)) {
            // As for Docker, the plain variant comes first, so an image has one id on every such host.
            (Some(theirs), Some(ours)) if theirs <= ours => (theirs - usual).abs().ceil() as u8,
            _ => u8::MAX,
        })
    }
}

#[cfg(target_arch = "x86_64")]
fn x86_level() -> &'static str {
    use std::arch::is_x86_feature_detected as has;
    let v2 = has!("sse4.2") && has!("popcnt") && has!("cmpxchg16b");
    let v3 = v2 && has!("avx2") && has!("bmi2") && has!("fma") && has!("movbe");
    let v4 = v3 && has!("avx512bw") && has!("avx512cd") && has!("avx512dq") && has!("avx512vl");
    ["v1", "v2", "v3", "v4"][usize::from(v2) + usize::from(v3) + usize::from(v4)]
}

#[cfg(not(target_arch = "x86_64"))]
fn x86_level() -> &'static str {
    "v1"
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plain_variant_comes_first_and_one_that_does_not_run_comes_never() {
        let platform = |text: &str| {
            let (architecture, variant) = text.split_once('/').unwrap_or((text, ""));
            Platform {
                os: "linux".into(),
                architecture: architecture.into(),
                variant: variant.into(),
            }
        };
        for (host, offered, best) in [
            ("amd64/v3", "arm64 amd64/v4 amd64/v3 amd64", Some("amd64")),
            ("amd64/v2", "amd64/v3 amd64/v2", Some("amd64/v2")),
            ("amd64/v2", "amd64/v3 unknown", None),
            ("arm64/v8", "arm/v7 arm64/v9 arm64/v8.2 arm64", Some("arm64")),
            ("arm/v7", "arm/v5 arm/v6 arm/v7", Some("arm/v7")),
            ("arm/v6", "arm arm/v5 arm/v6", Some("arm/v6")),
        ] {
            let entry = |text: &str| Descriptor {
                media_type: String::new(),
                digest: text.to_owned(),
                size: 0,
                platform: Some(platform(text)),
                annotations: None,
            };
            let index = Manifest {
                manifests: offered.split(' ').map(entry).collect(),
                ..Default::default()
            };
            let ranked = index.ranked(&platform(host));
            let chosen = ranked.first().filter(|(rank, _)| *rank < u8::MAX);
            assert_eq!(chosen.map(|(_, entry)| entry.digest.as_str()), best, "{host}: {offered}");
        }
    }
}
