//! Who makes a call, and what that one can see.
//!
//! A tenant's sandboxes and volumes have its name in front of theirs, which it never sees. So whose
//! a thing is needs no lookup that could be out of date, and outlasts a lost state folder.

use sandbox_driver_api::{
    Deleted, Error, ErrorKind, Event, MountSource, Result, SandboxSpec, Status, VolumeInfo,
    excerpt, limits,
};

const SEPARATOR: &str = "--";
/// With the separator, this fits in the part of a sandbox's name that its images' volumes get.
const TENANT_CHARS: usize = 24;

/// Who makes a call.
///
/// A server with [tokens](crate::Tokens) knows that from the token. In front of one without, a
/// gateway's own middleware can put a `Caller` in the request's extensions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Caller {
    /// Empty for the operator.
    prefix: String,
}

impl Caller {
    /// One who sees every sandbox.
    pub const fn operator() -> Self {
        Self { prefix: String::new() }
    }

    /// One who sees only the sandboxes and volumes that were made under this name. The operator
    /// sees its `web` as `NAME--web`.
    pub fn tenant(name: &str) -> Result<Self> {
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        if name.len() > TENANT_CHARS || !name.split('-').all(is_word) {
            return Err(Error::invalid(format!(
                "a tenant's name is up to {TENANT_CHARS} letters, digits and '_', in words that one '-' joins"
            )));
        }
        Ok(Self { prefix: format!("{name}{SEPARATOR}") })
    }

    pub(crate) fn is_tenant(&self) -> bool {
        !self.prefix.is_empty()
    }

    /// Its name in logs.
    pub(crate) fn name(&self) -> Option<&str> {
        self.prefix.strip_suffix(SEPARATOR)
    }

    pub(crate) fn require_operator(&self, what: &str) -> Result<()> {
        let refusal = || format!("{what} concerns every tenant, and this token is confined to one");
        match self.is_tenant() {
            true => Err(Error::new(ErrorKind::PermissionDenied, refusal())),
            false => Ok(()),
        }
    }

    /// The driver's name for what this caller names so.
    pub(crate) fn qualify(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// The spec as the driver is to get it.
    pub(crate) fn qualify_spec(&self, mut spec: SandboxSpec) -> Result<SandboxSpec> {
        let most = limits::NAME_CHARS - self.prefix.len();
        for name in spec.names() {
            if name.len() > most {
                return Err(Error::invalid(format!(
                    "the name {:?} is longer than the {most} characters that this token has",
                    excerpt(name)
                )));
            }
            name.insert_str(0, &self.prefix);
        }
        Ok(spec)
    }

    pub(crate) fn sees(&self, name: &str) -> bool {
        name.starts_with(&self.prefix)
    }

    /// Something of the driver's, under the names by which this caller knows it.
    pub(crate) fn show<T: Named>(&self, mut value: T) -> T {
        for name in value.names().into_iter().filter(|name| self.sees(name)) {
            name.drain(..self.prefix.len());
        }
        value
    }

    pub(crate) fn show_error(&self, error: Error) -> Error {
        let message = error.message().replace(&self.prefix, "");
        error.with_message(message)
    }
}

/// What has names of sandboxes or volumes in it.
pub(crate) trait Named {
    fn names(&mut self) -> Vec<&mut String>;
}

impl Named for SandboxSpec {
    fn names(&mut self) -> Vec<&mut String> {
        let mounts = self.containers.iter_mut().flat_map(|container| &mut container.volumes);
        let volumes = mounts.filter_map(|mount| match &mut mount.source {
            MountSource::Volume(name) => Some(name),
            _ => None,
        });
        volumes.chain([&mut self.name]).collect()
    }
}

impl Named for Status {
    fn names(&mut self) -> Vec<&mut String> {
        vec![&mut self.name]
    }
}

impl Named for VolumeInfo {
    fn names(&mut self) -> Vec<&mut String> {
        vec![&mut self.name]
    }
}

impl Named for Deleted {
    fn names(&mut self) -> Vec<&mut String> {
        self.kept_volumes.iter_mut().chain([&mut self.name]).collect()
    }
}

impl Named for Event {
    fn names(&mut self) -> Vec<&mut String> {
        match self {
            Self::Status { status, .. } => status.names(),
            Self::Deleted(deleted) => deleted.names(),
            Self::Unselected { name, .. } => vec![name],
            _ => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_tenant_can_have_a_name_that_reaches_into_anothers() {
        for name in ["", "a--b", "a-", "-a", "a.b", "_a", "é", &"a".repeat(25)] {
            assert!(Caller::tenant(name).is_err(), "{name:?}");
        }
        let [short, long] = ["a", "a-b"].map(|name| Caller::tenant(name).unwrap());
        for name in ["web", "-b--web", "b--web", ""] {
            assert!(!long.sees(&short.qualify(name)) && !short.sees(&long.qualify(name)));
        }
    }
}
