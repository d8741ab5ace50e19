//! What to say when a build was made without a cargo feature that a command needs.

use sandbox_driver::{Endpoint, Error, Result};

/// Each backend's feature, which is a runtime's scheme, and whether this build has it.
const BACKENDS: [(&str, bool); 5] = [
    ("remote", cfg!(feature = "remote")),
    ("docker", cfg!(feature = "docker")),
    ("podman", cfg!(feature = "podman")),
    ("containerd", cfg!(feature = "containerd")),
    ("kubernetes", cfg!(feature = "kubernetes")),
];

/// The arguments of a command that this build lacks. Any will do, so that the error is about that.
#[cfg(not(feature = "testbed"))]
#[derive(clap::Args)]
pub(crate) struct Unread {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    _arguments: Vec<std::ffi::OsString>,
}

pub(crate) fn lacking(what: &str, feature: &str) -> Error {
    Error::invalid(format!(
        "{what} needs the cargo feature `{feature}`, and this sandboxctl was built without it"
    ))
}

/// Fails if the URL names a backend that was left out, or without a URL, if all were.
pub(crate) fn require_backend(url: Option<&str>) -> Result<()> {
    require_among(&BACKENDS, url)
}

fn require_among(backends: &[(&str, bool)], url: Option<&str>) -> Result<()> {
    let endpoint = url.and_then(|url| url.parse::<Endpoint>().ok());
    let feature =
        |scheme| if matches!(scheme, "http" | "https" | "http+unix") { "remote" } else { scheme };
    let lacks_runtimes = backends.iter().all(|(own, is_built)| !is_built || *own == "remote");
    match endpoint.as_ref().map(Endpoint::scheme) {
        Some(scheme) if backends.contains(&(feature(scheme), false)) => {
            Err(lacking(&format!("the scheme {scheme:?}"), feature(scheme)))
        }
        None if url.is_none() && lacks_runtimes && backends.contains(&("remote", true)) => {
            Err(Error::invalid(
                "this sandboxctl reaches only servers: give --runtime or SANDBOX_RUNTIME",
            ))
        }
        None if backends.iter().all(|(_, is_built)| !is_built) => Err(Error::invalid(
            "this sandboxctl has no backend: build it with the cargo feature `docker`, `podman`, \
             `containerd` or `kubernetes`",
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_backend_that_was_left_out_names_its_feature() {
        let docker_alone = [("docker", true), ("podman", false)];
        for url in ["podman", "podman:///run/podman.sock"] {
            let error = require_among(&docker_alone, Some(url)).unwrap_err();
            assert!(error.message().contains("feature `podman`"), "{error}");
        }
        for url in [None, Some("docker"), Some("lxd"), Some("tcp://host")] {
            require_among(&docker_alone, url).unwrap();
        }
        let error = require_among(&[("docker", false)], None).unwrap_err();
        assert!(error.message().contains("no backend"), "{error}");
    }
}
