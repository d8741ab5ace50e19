//! Reading a spec from TOML.

use std::path::Path;

use serde::Deserialize;

use super::file::SpecFile;
use super::{ByteSize, MountSource, SandboxSpec, Seccomp, limits};
use crate::{Error, Result};

impl SandboxSpec {
    /// Reads and validates a spec file. An error names the key and the line.
    ///
    /// ```
    /// let spec = sandbox_driver_api::SandboxSpec::from_toml(r#"
    ///     name = "web"
    ///     image = "busybox"
    ///     command = ["httpd", "-f"]
    ///     memory = "64Mi"
    /// "#)?;
    /// assert_eq!(spec.containers[0].name, "main");
    /// # Ok::<(), sandbox_driver_api::Error>(())
    /// ```
    pub fn from_toml(text: &str) -> Result<Self> {
        Self::from_toml_in(text, Path::new(""))
    }

    /// The same for a file that lies in `folder`: its relative paths start there.
    pub fn from_toml_in(text: &str, folder: &Path) -> Result<Self> {
        if text.len() > limits::SPEC_BYTES {
            let limit = ByteSize::new(limits::SPEC_BYTES as u64);
            return Err(Error::invalid(format!("the spec is larger than the limit of {limit}")));
        }
        // The parser would keep the CR inside a multi-line string.
        let text = text.trim_end_matches('\r').replace("\r\n", "\n");
        let at = |offset: usize, message: String| {
            let line = text.get(..offset).unwrap_or_default().split('\n').count();
            Error::invalid(format!("line {line}: {message}"))
        };
        // The parser's own rendering quotes the line, which may hold a secret.
        let refused = |error: toml::de::Error| {
            let why = Error::malformed(error.message()).to_string();
            at(error.span().map_or(0, |span| span.start), why)
        };
        let table = toml::de::DeTable::parse(&text).map_err(refused)?;
        if let Some((offset, digits)) = super::modes::meant_as_octal(table.get_ref()) {
            let fix = format!("write 0o{digits} or \"{digits}\"");
            return Err(at(offset, format!("the mode {digits} is a decimal number: {fix}")));
        }
        let file = SpecFile::deserialize(toml::de::Deserializer::from(table)).map_err(refused)?;
        let mut spec = Self::try_from(file)?;
        spec.resolve_paths(folder);
        spec.validate()?;
        Ok(spec)
    }

    /// Makes each relative path of the host start in `folder`.
    pub fn resolve_paths(&mut self, folder: &Path) {
        for container in &mut self.containers {
            let binds = container.volumes.iter_mut().filter_map(|mount| match &mut mount.source {
                MountSource::Bind(path) => Some(path),
                MountSource::Volume(_) => None,
            });
            let profile = match &mut container.seccomp {
                Some(Seccomp::Profile(path)) => Some(path),
                _ => None,
            };
            let sources = container.files.iter_mut().flat_map(|file| &mut file.source);
            for path in binds.chain(profile).chain(sources).chain(&mut container.env_files) {
                *path = folder.join(&path).components().collect();
            }
        }
    }
}
