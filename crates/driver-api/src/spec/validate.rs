//! What makes a spec valid on every backend.

use std::collections::BTreeSet;
use std::time::Duration;

use super::capabilities::capabilities_named;
use super::names::name;
use super::{
    AnchorSpec, ByteSize, Check, ContainerSpec, Egress, Env, Mount, MountSource, Namespace,
    Network, Probe, SandboxSpec, Seccomp, limits,
};
use crate::Result;

impl SandboxSpec {
    /// Checks the spec, as its profile leaves it, without a runtime. The error names the field.
    pub fn validate(&self) -> Result<()> {
        self.check()?;
        match self.profile {
            Some(profile) => (self.clone().with_profile_applied().check())
                .map_err(|error| error.context(format!("with the profile {profile}"))),
            None => Ok(()),
        }
    }

    fn check(&self) -> Result<()> {
        name("sandbox name", &self.name)?;
        let (count, most) = (self.containers.len(), limits::CONTAINERS);
        require!((1..=most).contains(&count), "a sandbox has 1 to {most} containers, not {count}");
        let text: usize = self.containers.iter().map(text_bytes).sum::<usize>()
            + self.labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
        let limit = ByteSize::new(limits::SPEC_BYTES as u64);
        require!(text <= limits::SPEC_BYTES, "the spec is larger than the limit of {limit}");
        self.labels.iter().try_for_each(|(key, value)| label(key, value))?;

        network(self)?;
        egress(self)?;
        self.pod.validate()?;
        for (field, time) in [("ttl", self.ttl), ("idle_timeout", self.idle_timeout)] {
            time.into_iter().try_for_each(|time| time_limit(field, time))?;
        }
        if let Some(runtime) = &self.runtime {
            word("runtime", runtime, "_.-/")?;
        }

        let anchor = self.effective_anchor();
        if let Some(anchor_image) = anchor.as_ref().and_then(|anchor| anchor.image.as_deref()) {
            validate_image_name(anchor_image).map_err(|error| error.context("anchor"))?;
        }
        let shares_pid = anchor.is_some_and(|anchor| anchor.share.contains(&Namespace::Pid));
        let mut names = BTreeSet::new();
        for spec in &self.containers {
            name("container name", &spec.name)?;
            require!(spec.name != AnchorSpec::NAME, "the container name \"anchor\" is reserved");
            require!(names.insert(&spec.name), "two containers are named {:?}", spec.name);
            container(spec, shares_pid)
                .map_err(|error| error.context(format!("container {}", spec.name)))?;
        }
        Ok(())
    }
}

fn network(spec: &SandboxSpec) -> Result<()> {
    if let Network::Named(network) = &spec.network {
        name("network name", network)?;
        let is_named = matches!(network.parse()?, Network::Named(_));
        require!(is_named, "the network name {network:?} is reserved");
    }
    for host in spec.hostname.iter().chain(spec.extra_hosts.keys()).chain(&spec.dns_search) {
        word("host name", host, "_.-")?;
    }
    let short = spec.hostname.as_ref().is_none_or(|name| name.len() <= limits::NAME_CHARS);
    require!(short, "hostname is longer than {} characters", limits::NAME_CHARS);
    let lists = [
        ("ports", spec.ports.len()),
        ("extra_hosts", spec.extra_hosts.len()),
        ("dns", spec.dns.len()),
        ("dns_search", spec.dns_search.len()),
    ];
    lists.into_iter().try_for_each(|(field, count)| list(field, count))?;
    let resolves = !spec.dns.is_empty() || !spec.dns_search.is_empty();
    require!(!resolves || spec.network != Network::None, "dns and dns_search need a network");
    if spec.ports.is_empty() {
        return Ok(());
    }
    require!(spec.network.is_bridged(), "ports need the network bridge, or a named one");
    let shared =
        spec.effective_anchor().is_some_and(|anchor| anchor.share.contains(&Namespace::Net));
    require!(shared || spec.containers.len() == 1, "ports need the containers to share net");
    let mut taken = BTreeSet::new();
    for port in &spec.ports {
        require!(port.port != 0, "a port is 0");
        let free = port.host_port == 0 || taken.insert((port.host(), port.protocol));
        require!(free, "two ports are published at {}", port.host());
    }
    Ok(())
}

fn egress(spec: &SandboxSpec) -> Result<()> {
    list("egress_allow", spec.egress_allow.len())?;
    let (policy, has_list) = (spec.effective_egress(), !spec.egress_allow.is_empty());
    if policy == Egress::All {
        require!(!has_list, "egress_allow would allow nothing more than egress all");
        return Ok(());
    }
    if spec.network == Network::None {
        let opens = has_list || policy == Egress::Public;
        require!(!opens, "egress opens nothing on the network none: use bridge, or a named one");
        return Ok(());
    }
    require!(
        spec.network.is_bridged(),
        "egress cannot be enforced on the network {}",
        spec.network
    );
    // With these a workload can take another's place on the bridge, or leave its namespace.
    let escapes = ["CAP_NET_ADMIN", "CAP_NET_RAW", "CAP_SYS_ADMIN", "CAP_SYS_MODULE"];
    match spec.containers.iter().find_map(|c| Some((&c.name, c.holds_any(&escapes)?))) {
        Some((name, setting)) => Err(crate::Error::invalid(format!(
            "egress cannot be enforced on the container {name}, which has {setting}"
        ))),
        None => Ok(()),
    }
}

/// A `ttl` or an `idle_timeout`.
pub(crate) fn time_limit(field: &str, time: Duration) -> Result<()> {
    let sane = limits::SHORTEST_LIFETIME..=limits::LONGEST_LIFETIME;
    require!(sane.contains(&time), "{field} must be from 100ms to 3650 days");
    Ok(())
}

fn list(field: &str, count: usize) -> Result<()> {
    require!(count <= limits::LIST_ITEMS, "{field} has more than {} items", limits::LIST_ITEMS);
    Ok(())
}

/// Text that goes into a file or an option of the runtime, where other characters have a meaning.
fn word(what: &str, text: &str, also: &str) -> Result<()> {
    require!(
        (1..=255).contains(&text.len())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || also.contains(c)),
        "the {what} {:?} is invalid: use 1 to 255 letters, digits and any of {also}",
        crate::excerpt(text)
    );
    Ok(())
}

/// A path inside a container.
fn path(what: &str, path: &str) -> Result<()> {
    require!(
        path.starts_with('/')
            && path.len() < 4096
            && !path.contains('\0')
            && !path.split('/').any(|part| part == ".."),
        "the {what} {:?} must be an absolute path of less than 4096 bytes, without '..'",
        crate::excerpt(path)
    );
    Ok(())
}

fn text_bytes(spec: &ContainerSpec) -> usize {
    let words = spec.entrypoint.iter().chain(&spec.command).flatten();
    let env = spec.env.iter().flat_map(|(key, value)| [key, value]);
    let files =
        spec.files.iter().flat_map(|file| &file.content).map(|content| content.bytes().len());
    words.chain(env).map(|text| text.len() + 1).chain(files).sum()
}

pub(crate) fn label(key: &str, value: &str) -> Result<()> {
    let (most, reserved) = (limits::LABEL_BYTES, limits::RESERVED_LABEL_PREFIX);
    require!(!key.is_empty(), "a label has an empty key");
    require!(key.len() + value.len() <= most, "the label {key:.64} is larger than {most} bytes");
    require!(!key.starts_with(reserved), "the label {key:?} has the reserved prefix {reserved:?}");
    Ok(())
}

/// Checks that text can be the name of an image, and so means nothing else in a URL.
pub fn validate_image_name(image: &str) -> Result<()> {
    require!(image.len() <= 512, "the image name is longer than 512 characters");
    require!(
        image.starts_with(|c: char| c.is_ascii_alphanumeric())
            && image.chars().all(|c| c.is_ascii_alphanumeric() || "_.-/:@".contains(c))
            && !image.contains(".."),
        "{image:?} is not an image name"
    );
    Ok(())
}

/// Errors name the argument's place and never its text, which may be a secret.
fn argument(what: &str, text: &str, extra_bytes: usize) -> Result<()> {
    let most = limits::ARGUMENT_BYTES;
    require!(!text.contains('\0'), "{what} contains a NUL byte");
    require!(text.len() + extra_bytes <= most, "{what} is larger than {most} bytes");
    Ok(())
}

pub(crate) fn words(what: &str, words: &[String]) -> Result<()> {
    require!(!words.is_empty(), "{what} is empty");
    words.iter().try_for_each(|word| argument(&format!("a word of {what}"), word, 0))
}

fn container(spec: &ContainerSpec, shares_pid: bool) -> Result<()> {
    validate_image_name(&spec.image)?;
    for (what, given) in [("entrypoint", &spec.entrypoint), ("command", &spec.command)] {
        given.iter().try_for_each(|given| words(what, given))?;
    }
    process(&spec.env, spec.user.as_deref(), spec.workdir.as_deref())?;
    let sane = spec.stop_grace.is_none_or(|grace| grace <= limits::LONGEST_WAIT);
    require!(sane, "stop_grace is longer than 7 days");
    require!(
        !(spec.init && shares_pid),
        "init needs a pid namespace of its own, but pid is shared with the anchor"
    );
    resources(spec)?;
    storage(spec)?;
    security(spec)?;
    for (what, given) in [("readiness", &spec.readiness), ("liveness", &spec.liveness)] {
        given.iter().try_for_each(probe).map_err(|error| error.context(what))?;
    }
    Ok(())
}

pub(crate) fn process(env: &Env, user: Option<&str>, workdir: Option<&str>) -> Result<()> {
    for (key, value) in env.iter() {
        let shown = key.split('=').next().unwrap_or_default();
        require!(
            !key.is_empty() && !key.contains(['=', '\0']),
            "the env name {shown:?} is empty, or contains '=' or NUL"
        );
        argument(&format!("env {key:.64}"), value, key.len() + 1)?;
    }
    user.iter()
        .flat_map(|user| user.splitn(2, ':'))
        .try_for_each(|id| word("user", id, "_.-@$"))?;
    workdir.into_iter().try_for_each(|workdir| path("workdir", workdir))
}

fn resources(spec: &ContainerSpec) -> Result<()> {
    let sizes = [
        ("memory", spec.memory, limits::MIN_MEMORY_BYTES),
        ("log_size", spec.log_size, limits::MIN_LOG_BYTES),
    ];
    for (field, size, least) in sizes {
        let (Some(size), least) = (size, ByteSize::new(least)) else { continue };
        require!(size >= least, "{field} is {size}, below the minimum of {least}");
        require!(i64::try_from(size.bytes()).is_ok(), "{field} is too large");
    }
    require!(spec.cpus.is_none_or(|cpus| cpus.millis() >= 10), "cpus must be at least 0.01");
    require!(spec.pids != Some(0), "pids must be at least 1");
    Ok(())
}

fn storage(spec: &ContainerSpec) -> Result<()> {
    let lists = [
        ("volumes", spec.volumes.len()),
        ("tmpfs", spec.tmpfs.len()),
        ("files", spec.files.len()),
        ("devices", spec.devices.len()),
        ("env_files", spec.env_files.len()),
    ];
    lists.into_iter().try_for_each(|(field, count)| list(field, count))?;
    let volumes = spec.volumes.iter().map(|mount| ("volume target", &mount.target, None));
    let tmpfs = spec.tmpfs.iter().map(|tmpfs| ("tmpfs target", &tmpfs.target, tmpfs.mode));
    let files = spec.files.iter().map(|file| ("file target", &file.target, file.mode));
    let mut targets = BTreeSet::new();
    for (what, target, mode) in volumes.chain(tmpfs).chain(files) {
        path(what, target)?;
        let place = std::path::Path::new(target);
        require!(place.file_name().is_some(), "the {what} {target:?} must be below /");
        require!(targets.insert(place), "two volumes, tmpfs or files are at {target:?}");
        require!(mode <= Some(0o7777), "the mode of {target:?} is not from 0 to 0o7777");
    }
    for file in &spec.files {
        let (target, given) = (&file.target, file.content.is_some() != file.source.is_some());
        require!(given, "the file {target:?} needs exactly one of content and source");
        // A decimal 644 is 0o1204, so this catches the usual slip.
        require!(
            file.mode <= Some(0o777),
            "the mode of {target:?} is above 0o777: write it in octal, like 0o644"
        );
    }
    let has_room = spec.tmpfs.iter().all(|tmpfs| tmpfs.size != Some(ByteSize::new(0)));
    require!(has_room, "the size of a tmpfs is 0");
    spec.volumes.iter().try_for_each(mount)
}

fn mount(mount: &Mount) -> Result<()> {
    match &mount.source {
        MountSource::Volume(volume) => {
            name("volume name", volume)?;
            require!(volume.len() > 1, "the volume name {volume:?} needs at least 2 characters");
            require!(
                mount.relabel.is_none(),
                "relabel is for bind mounts, and {volume:?} is a volume"
            );
        }
        MountSource::Bind(path) => require!(
            path.to_str().is_some_and(|path| path.starts_with('/') && !path.contains('\0')),
            "the bind source {path:?} must be an absolute path in UTF-8"
        ),
    }
    Ok(())
}

fn security(spec: &ContainerSpec) -> Result<()> {
    for (field, names) in [("cap_add", &spec.cap_add), ("cap_drop", &spec.cap_drop)] {
        list(field, names.len())?;
        names
            .iter()
            .try_for_each(|name| capabilities_named(name).map(drop))
            .map_err(|error| error.context(field))?;
    }
    if let Some(profile) = &spec.apparmor {
        word("apparmor profile", profile, "_.-/")?;
    }
    if let Some(Seccomp::Profile(file)) = &spec.seccomp {
        require!(
            file.is_absolute(),
            "seccomp must be unconfined or an absolute path, not {file:?}"
        );
    }
    for device in &spec.devices {
        for place in [&device.source, device.path_inside()] {
            path("device", place)?;
            require!(!place.contains(':'), "the device {place:?} has a ':' in its path");
        }
        let known = !device.access.is_empty() && device.access.chars().all(|c| "rwm".contains(c));
        require!(known, "the access to {} must be any of r, w and m", device.source);
    }
    if let Some(setting) = spec.opens_user_namespaces().filter(|_| spec.no_user_namespaces) {
        return Err(crate::Error::invalid(format!("{setting} would override no_user_namespaces")));
    }
    let confines = !spec.cap_drop.is_empty() || spec.seccomp.is_some() || spec.apparmor.is_some();
    require!(
        !spec.privileged || !confines && spec.devices.is_empty(),
        "privileged would override cap_drop, seccomp, apparmor and devices"
    );
    Ok(())
}

fn probe(probe: &Probe) -> Result<()> {
    match &probe.check {
        Check::Exec(command) => words("exec", command)?,
        Check::Tcp(port) => require!(*port != 0, "the port is 0"),
        Check::Http { port, path } => {
            require!(*port != 0, "the port is 0");
            require!(
                path.starts_with('/') && path.chars().all(|c| c.is_ascii_graphic()),
                "the path must start with '/', with spaces and other text percent-encoded"
            );
        }
    }
    let sane = Duration::from_millis(10)..=limits::LONGEST_WAIT;
    require!(sane.contains(&probe.period), "period must be from 10ms to 7 days");
    require!(sane.contains(&probe.timeout), "timeout must be from 10ms to 7 days");
    require!(probe.start_period <= *sane.end(), "start_period must be at most 7 days");
    require!(probe.success_threshold > 0, "success_threshold must be at least 1");
    require!(probe.failure_threshold > 0, "failure_threshold must be at least 1");
    Ok(())
}
