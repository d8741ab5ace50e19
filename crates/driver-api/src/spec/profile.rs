//! Profiles: sets of defaults for a kind of workload.

use std::path::Path;

use super::{ByteSize, ContainerSpec, Egress, Namespace, Network, Profile, SandboxSpec, Tmpfs};

const USER: &str = "1000:1000";
const WORKDIR: &str = "/work";
const MEMORY: ByteSize = ByteSize::mib(1024);
const PIDS: u32 = 512;
const LOG_SIZE: ByteSize = ByteSize::mib(10);
const TMPFS_SIZE: ByteSize = ByteSize::mib(256);

impl SandboxSpec {
    /// The spec with what its [`profile`](field@Self::profile) stands for written out, as a driver
    /// stores it. Doing so again changes nothing.
    ///
    /// ```
    /// use sandbox_driver_api::{ContainerSpec, Profile, SandboxSpec};
    ///
    /// let spec = SandboxSpec::new("job", ContainerSpec::new("python").read_only(false));
    /// let main = &spec.profile(Profile::Untrusted).with_profile_applied().containers[0];
    /// assert!(main.no_new_privileges && !main.read_only);
    /// ```
    #[must_use]
    pub fn with_profile_applied(mut self) -> Self {
        let Some(Profile::Untrusted) = self.profile else { return self };
        // An allow list alone is stricter.
        if self.network != Network::None && self.egress_allow.is_empty() {
            self.egress.get_or_insert(Egress::Public);
        }
        let anchor = self.effective_anchor();
        let shares_pid = anchor.is_some_and(|anchor| anchor.share.contains(&Namespace::Pid));
        self.containers.iter_mut().for_each(|container| confine(container, shares_pid));
        self
    }
}

fn confine(spec: &mut ContainerSpec, shares_pid: bool) {
    spec.user.get_or_insert_with(|| USER.to_owned());
    spec.memory.get_or_insert(MEMORY);
    spec.pids.get_or_insert(PIDS);
    spec.log_size.get_or_insert(LOG_SIZE);
    // A capability that is named in `cap_add` goes before this, and a whole `ALL` there too.
    if !spec.privileged && !spec.cap_drop.iter().any(|name| name.eq_ignore_ascii_case("ALL")) {
        spec.cap_drop.push("ALL".to_owned());
    }
    let off = spec.switched_off;
    spec.init |= !off.init && !shares_pid;
    spec.read_only |= !off.read_only;
    spec.no_new_privileges |= !off.no_new_privileges;
    spec.no_user_namespaces |= !off.no_user_namespaces && spec.opens_user_namespaces().is_none();

    let workdir = spec.workdir.get_or_insert_with(|| WORKDIR.to_owned()).clone();
    if !spec.env.contains_key("HOME") {
        spec.env.insert("HOME".to_owned(), workdir.clone());
    }
    // A tmpfs hides what the image has there, and a snapshot leaves it out.
    let needs_own = spec.read_only || workdir == WORKDIR;
    for folder in ["/tmp"].into_iter().chain(needs_own.then_some(&*workdir)).map(Path::new) {
        let is_mounted = spec.volumes.iter().any(|mount| folder.starts_with(&mount.target))
            || spec.tmpfs.iter().any(|tmpfs| Path::new(&tmpfs.target) == folder);
        if !is_mounted && folder.file_name().is_some() {
            spec.tmpfs.push(Tmpfs::new(folder.to_string_lossy()).size(TMPFS_SIZE));
        }
    }
}
