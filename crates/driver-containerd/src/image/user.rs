//! The ids of an image's user. An OCI spec takes numbers, and an image may give names.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Seek};

use sandbox_driver_api::{Error, Result};

use super::archive::{GZIP_MAGIC, clean};
use super::{Image, content};
use crate::client::Client;

const PASSWD: &str = "etc/passwd";
const GROUP: &str = "etc/group";
const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl Image {
    /// Reads the account files straight from the layers, which needs no mount and follows no link.
    pub(crate) async fn user(&self, client: &Client) -> Result<User> {
        let named = self.config.user().as_deref().unwrap_or_default();
        if matches!(named, "" | "0" | "root") {
            return Ok(User::default());
        }
        let unreadable = |error: io::Error| {
            Error::runtime(format!("cannot read the users of {}: {error}", self.name))
        };
        let numeric = named
            .split_once(':')
            .is_some_and(|ids| ids.0.parse::<u32>().and(ids.1.parse::<u32>()).is_ok());
        let mut files = HashMap::new();
        for layer in self.layers.iter().rev().filter(|_| !numeric) {
            let mut blob = tokio::fs::File::from_std(tempfile::tempfile().map_err(unreadable)?);
            content::read(client, layer.digest().as_ref(), &mut blob).await?;
            let blob = blob.into_std().await;
            let found =
                tokio::task::spawn_blocking(|| account_files(blob)).await.map_err(io::Error::other);
            for (name, text) in found.flatten().map_err(unreadable)? {
                files.entry(name).or_insert(text);
            }
            if files.len() == 2 {
                break;
            }
        }
        let file = |name| files.get(name).map_or("", String::as_str);
        resolve(named, file(PASSWD), file(GROUP)).ok_or_else(|| {
            Error::invalid(format!(
                "the image {} runs as {named:?}, whom it does not define",
                self.name
            ))
        })
    }
}

fn account_files(mut layer: std::fs::File) -> io::Result<Vec<(&'static str, String)>> {
    layer.rewind()?;
    let mut layer = BufReader::new(layer);
    let tar: Box<dyn Read> = match layer.fill_buf()?.starts_with(&GZIP_MAGIC) {
        true => Box::new(flate2::bufread::MultiGzDecoder::new(layer)),
        false => Box::new(layer),
    };
    let mut found = Vec::new();
    for entry in tar::Archive::new(tar).entries()? {
        let entry = entry?;
        let path = clean(&entry.path()?);
        if let Some(name) = [PASSWD, GROUP].into_iter().find(|name| path.as_os_str() == *name) {
            let mut bytes = Vec::new();
            entry.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
            found.push((name, String::from_utf8_lossy(&bytes).into_owned()));
        }
    }
    Ok(found)
}

/// Resolves `USER[:GROUP]`. Without a group, the user gets those that the files give them.
fn resolve(named: &str, passwd: &str, group: &str) -> Option<User> {
    let rows = |text| {
        str::lines(text)
            .map(|line| line.split(':').collect::<Vec<_>>())
            .filter(|row| row.len() >= 4)
    };
    let (user, wanted_group) =
        named.split_once(':').map_or((named, None), |(user, group)| (user, Some(group)));
    let account = rows(passwd).find(|row| row[0] == user || row[2] == user);
    let uid = user.parse().ok().or_else(|| account.as_ref()?[2].parse().ok())?;
    if let Some(wanted) = wanted_group {
        let gid = wanted
            .parse()
            .ok()
            .or_else(|| rows(group).find(|row| row[0] == wanted)?[2].parse().ok())?;
        return Some(User { uid, gid, groups: Vec::new() });
    }
    let Some(account) = account else { return Some(User { uid, ..User::default() }) };
    let groups = rows(group).filter(|row| row[3].split(',').any(|member| member == account[0]));
    Some(User {
        uid,
        gid: account[3].parse().ok()?,
        groups: groups.filter_map(|row| row[2].parse().ok()).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_resolve_by_name_or_number_and_an_unknown_name_never_means_root() {
        let find = |named| {
            resolve(named, "app:x:1000:100::/:/bin/sh\n", "users:x:100:\naudio:x:29:a,app\n")
        };
        let user = |uid, gid, groups: &[u32]| Some(User { uid, gid, groups: groups.to_vec() });
        assert_eq!(find("app"), user(1000, 100, &[29]));
        assert_eq!(find("1000"), user(1000, 100, &[29]));
        assert_eq!(find("app:audio"), user(1000, 29, &[]));
        assert_eq!(find("7"), user(7, 0, &[]));
        assert_eq!((find("nobody"), find("app:wheel")), (None, None));
    }
}
