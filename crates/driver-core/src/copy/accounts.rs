//! The ids of a user. A kernel takes numbers, and a spec or an image may give names.

use sandbox_driver_api::{Error, ErrorKind, Reason, Result, Subject};
use sandbox_driver_guest::Account;

use super::Copier;

const MAX_FILE_BYTES: u64 = 4 << 20;

/// The ids with which a process runs.
#[derive(Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct User {
    /// The user.
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// Every group, the primary one first. Without it there, a setgid program could shed it.
    pub groups: Vec<u32>,
}

impl User {
    /// Looks `USER[:GROUP]` up in a container's files, unless it needs none. Empty means root.
    pub async fn find<F: Future<Output = Result<Copier>>>(
        named: &str,
        files: impl Fn() -> F,
    ) -> Result<Self> {
        if let Some(user) = resolve(named, "", "").filter(|_| named.contains(':')) {
            return Ok(user);
        }
        // The workload may have put anything there, and only a file is read.
        let mut texts = Vec::new();
        for path in ["/etc/passwd", "/etc/group"] {
            let bytes = match files().await?.read(path, MAX_FILE_BYTES).await {
                Err(error)
                    if [ErrorKind::Unsupported, ErrorKind::InvalidInput]
                        .contains(&error.kind()) =>
                {
                    None
                }
                read => read?,
            };
            texts.push(String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned());
        }
        resolve(named, &texts[0], &texts[1]).ok_or_else(|| {
            let message =
                format!("the container has no `user` {named:?} in its passwd and group files");
            Error::new(ErrorKind::StartFailed, message).about(Subject::User, Reason::NotFound)
        })
    }
}

fn resolve(named: &str, passwd: &str, group: &str) -> Option<User> {
    let Account { uid, gid, groups, .. } = Account::find(named, passwd, group)?;
    Some(User { uid, gid, groups })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_resolve_by_name_or_number_and_an_unknown_name_never_means_root() {
        let passwd = "root:x:0:0::/:/bin/sh\napp:x:1000:100::/:/bin/sh\n";
        let find =
            |named| resolve(named, passwd, "users:x:100:\naudio:x:29:a,app\nwheel:x:10:root\n");
        let user = |uid, gid, groups: &[u32]| Some(User { uid, gid, groups: groups.to_vec() });
        assert_eq!(find("app"), user(1000, 100, &[100, 29]));
        assert_eq!(find("1000"), user(1000, 100, &[100, 29]));
        assert_eq!(find("app:audio"), user(1000, 29, &[29]));
        assert_eq!(find("7"), user(7, 0, &[0]));
        for root in ["", "0", "root"] {
            assert_eq!(
                (find(root), resolve(root, "", "")),
                (user(0, 0, &[0, 10]), user(0, 0, &[0]))
            );
        }
        assert_eq!((find("nobody"), find("app:staff")), (None, None));
    }
}
