//! The ids of a user. An OCI spec takes numbers, and a spec or an image may give names.

use std::fs::File;
use std::io::{self, Read};

use rustix::fs::{Mode, OFlags};
use sandbox_driver_api::{Error, ErrorKind, Result};

use super::Root;

const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl User {
    /// Looks `USER[:GROUP]` up in the container's files, unless it needs none.
    pub(crate) async fn find(
        named: &str,
        root: impl Future<Output = Result<Root>>,
    ) -> Result<Self> {
        if matches!(named, "" | "0" | "root") {
            return Ok(Self::default());
        }
        if let Some(user) = resolve(named, "", "").filter(|_| named.contains(':')) {
            return Ok(user);
        }
        let read = || Ok((accounts("/etc/passwd")?, accounts("/etc/group")?));
        let (passwd, group) = root.await?.run(read).await?;
        resolve(named, &passwd, &group).ok_or_else(|| {
            let message =
                format!("the container has no `user` {named:?} in its passwd and group files");
            Error::new(ErrorKind::StartFailed, message)
        })
    }
}

/// The workload may have put anything there, and only a file is read.
fn accounts(path: &str) -> io::Result<String> {
    let mut bytes = Vec::new();
    if std::path::Path::new(path).is_file() {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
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
