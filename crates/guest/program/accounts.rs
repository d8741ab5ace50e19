//! What a container's account files say of a user. A kernel takes numbers, and a spec may give names.

/// The ids with which a process runs.
#[derive(Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Account {
    /// The user.
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// Every group, the primary one first. Without it there, a setgid program could shed it.
    pub groups: Vec<u32>,
    /// The home folder, if the user is listed with one.
    pub home: Option<String>,
}

impl Account {
    /// Resolves `USER[:GROUP]`. Without a group, the user gets those that the files give them.
    pub fn find(named: &str, passwd: &str, group: &str) -> Option<Self> {
        let rows = |text| {
            str::lines(text)
                .map(|line| line.split(':').collect::<Vec<_>>())
                .filter(|row| row.len() >= 4)
        };
        let (user, wanted_group) =
            named.split_once(':').map_or((named, None), |(user, group)| (user, Some(group)));
        let user = if user.is_empty() { "0" } else { user };
        let account = rows(passwd).find(|row| row[0] == user || row[2] == user);
        let listed = || account.as_ref()?[2].parse().ok();
        let uid = user.parse().ok().or_else(listed).or((user == "root").then_some(0))?;
        let (gid, member) = match (wanted_group, &account) {
            (Some(wanted), _) => {
                let listed = || rows(group).find(|row| row[0] == wanted)?[2].parse().ok();
                (wanted.parse().ok().or_else(listed)?, None)
            }
            (None, Some(account)) => (account[3].parse().ok()?, Some(account[0])),
            (None, None) => (0, None),
        };
        let joined = rows(group).filter(|row| row[3].split(',').any(|name| Some(name) == member));
        let others = joined.filter_map(|row| row[2].parse().ok()).filter(|other| *other != gid);
        let home = account.and_then(|row| Some((*row.get(5)?).to_owned()));
        Some(Self { uid, gid, groups: std::iter::once(gid).chain(others).collect(), home })
    }
}
