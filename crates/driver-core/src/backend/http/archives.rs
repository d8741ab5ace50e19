//! A container's files through the daemon's archive calls.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use hyper::Method;
use sandbox_driver_api::{ContainerId, Error, ErrorKind, Reader, Result};
use serde_json::Value;

use super::{Api, Call};
use crate::backend::{Node, path_not_found};

/// The bits of Go's `FileMode` that mark a folder and a link.
const FOLDER_MODE: u64 = 1 << 31;
const LINK_MODE: u64 = 1 << 27;
/// Podman's error describes its whole request before these words.
const PODMAN_CAUSE: &str = "copier: put: ";

impl Api {
    fn archive_call(&self, method: Method, id: &ContainerId, path: &Path) -> Call<'_> {
        let call = self.call(method, &format!("/containers/{id}/archive"));
        call.query_bytes("path", path.as_os_str().as_bytes())
    }

    /// What is at a path. A link comes with the absolute path that it leads to.
    pub async fn stat(&self, id: &ContainerId, path: &Path) -> Result<Option<Node>> {
        let reply = self.archive_call(Method::HEAD, id, path).send().await?;
        let Some(stat) = reply.header("X-Docker-Container-Path-Stat") else {
            // A reply to HEAD has no words, so the same is asked again with GET.
            return match reply.status() {
                404 => Ok(None),
                _ => match self.copy_out(id, path).await {
                    Err(error) if error.message().contains("not a directory") => Ok(None),
                    Err(error) if error.message().contains("too many") => {
                        Err(Error::invalid(format!("{path:?} leads through too many links")))
                    }
                    other => other.and(Err(Error::runtime(format!("{path:?} has no description")))),
                },
            };
        };
        // Docker and Podman use different alphabets.
        let stat = BASE64_STANDARD.decode(stat).or_else(|_| BASE64_URL_SAFE.decode(stat));
        let stat = stat.ok().and_then(|json| serde_json::from_slice::<Value>(&json).ok());
        let read =
            |stat: Value| Some((stat["mode"].as_u64()?, stat["linkTarget"].as_str()?.into()));
        let (mode, target) = stat
            .and_then(read)
            .ok_or_else(|| Error::runtime("the description of a path makes no sense"))?;
        Ok(match mode {
            _ if mode & LINK_MODE != 0 => Some(Node::Link(target)),
            _ if reply.status() != 200 => None,
            _ if mode & FOLDER_MODE != 0 => Some(Node::Folder),
            _ => Some(Node::Other),
        })
    }

    /// Whether a path in a container is a folder, or a link to one.
    pub async fn is_folder(&self, id: &ContainerId, path: &str) -> Result<bool> {
        let found = match self.stat(id, path.as_ref()).await? {
            Some(Node::Link(target)) => self.stat(id, &target).await?,
            found => found,
        };
        Ok(found == Some(Node::Folder))
    }

    /// Unpacks an archive in a container.
    pub async fn copy_in(
        &self,
        id: &ContainerId,
        folder: impl AsRef<Path>,
        archive: Reader,
    ) -> Result<()> {
        let call = self.archive_call(Method::PUT, id, folder.as_ref());
        let call = call.query("copyUIDGID", false).query("noOverwriteDirNonDir", true);
        call.archive(archive).accepted().await.map(drop).map_err(|error| {
            let words = error.message();
            let cause = words.split_once(PODMAN_CAUSE).map(|(_, cause)| cause);
            let clashes = words.contains("cannot overwrite") || words.ends_with("file exists");
            match cause.unwrap_or(words).split('"').nth(1) {
                _ if error.kind() != ErrorKind::Runtime => error,
                Some(name) if clashes => {
                    Error::invalid(format!("cannot copy: {}", crate::archive::clash(name.as_ref())))
                }
                _ => cause.map_or_else(|| error.clone(), |cause| self.says(cause)),
            }
        })
    }

    /// Packs a path of a container.
    pub async fn copy_out(&self, id: &ContainerId, path: impl AsRef<Path>) -> Result<Reader> {
        match self.archive_call(Method::GET, id, path.as_ref()).send().await? {
            reply if reply.status() == 404 => Err(path_not_found(&path.as_ref().to_string_lossy())),
            reply => Ok(reply.accepted().await?.reader()),
        }
    }
}
