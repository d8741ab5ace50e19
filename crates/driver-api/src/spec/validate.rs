//! What makes a spec valid on every backend.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{
    AnchorSpec, ByteSize, Check, ContainerSpec, Mount, MountSource, Namespace, Probe, SandboxSpec,
    limits,
};
use crate::{Error, Result};

macro_rules! require {
    ($holds:expr, $($message:tt)+) => {
        if !$holds {
            return Err(Error::invalid(format!($($message)+)));
        }
    };
}

impl SandboxSpec {
    /// Checks the spec without a runtime. The error names the field.
    pub fn validate(&self) -> Result<()> {
        name("sandbox name", &self.name)?;
        let (count, most) = (self.containers.len(), limits::CONTAINERS);
        require!((1..=most).contains(&count), "a sandbox has 1 to {most} containers, not {count}");
        let text: usize = self.containers.iter().map(text_bytes).sum::<usize>()
            + self.labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
        let limit = ByteSize::new(limits::SPEC_BYTES as u64);
        require!(text <= limits::SPEC_BYTES, "the spec is larger than the limit of {limit}");
        self.labels.iter().try_for_each(|(key, value)| label(key, value))?;

        let anchor = self.effective_anchor();
        if let Some(anchor_image) = anchor.as_ref().and_then(|anchor| anchor.image.as_deref()) {
            image(anchor_image).map_err(|error| error.context("anchor"))?;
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

fn text_bytes(spec: &ContainerSpec) -> usize {
    let words = spec.entrypoint.iter().chain(&spec.command).flatten();
    let env = spec.env.iter().flat_map(|(key, value)| [key, value]);
    words.chain(env).map(|text| text.len() + 1).sum()
}

fn name(what: &str, name: &str) -> Result<()> {
    let most = limits::NAME_CHARS;
    require!(name.chars().count() <= most, "the {what} is longer than {most} characters");
    require!(
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c)),
        "the {what} {name:?} is invalid: use letters, digits, '_', '.' and '-', and start with a \
         letter or digit"
    );
    Ok(())
}

fn label(key: &str, value: &str) -> Result<()> {
    let (most, reserved) = (limits::LABEL_BYTES, limits::RESERVED_LABEL_PREFIX);
    require!(!key.is_empty(), "a label has an empty key");
    require!(key.len() + value.len() <= most, "the label {key:.64} is larger than {most} bytes");
    require!(!key.starts_with(reserved), "the label {key:?} has the reserved prefix {reserved:?}");
    Ok(())
}

fn image(image: &str) -> Result<()> {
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

fn words(what: &str, words: &[String]) -> Result<()> {
    require!(!words.is_empty(), "{what} is empty");
    words.iter().try_for_each(|word| argument(&format!("a word of {what}"), word, 0))
}

fn container(spec: &ContainerSpec, shares_pid: bool) -> Result<()> {
    image(&spec.image)?;
    for (what, given) in [("entrypoint", &spec.entrypoint), ("command", &spec.command)] {
        given.iter().try_for_each(|given| words(what, given))?;
    }
    for (key, value) in spec.env.iter() {
        let shown = key.split('=').next().unwrap_or_default();
        require!(
            !key.is_empty() && !key.contains(['=', '\0']),
            "the env name {shown:?} is empty, or contains '=' or NUL"
        );
        argument(&format!("env {key:.64}"), value, key.len() + 1)?;
    }
    if let Some(memory) = spec.memory {
        let least = ByteSize::new(limits::MIN_MEMORY_BYTES);
        require!(memory >= least, "memory is {memory}, below the minimum of {least}");
        require!(i64::try_from(memory.bytes()).is_ok(), "memory is too large");
    }
    require!(
        !(spec.init && shares_pid),
        "init needs a pid namespace of its own, but pid is shared with the anchor"
    );
    let mut targets = BTreeSet::new();
    for volume in &spec.volumes {
        mount(volume)?;
        let target = volume.target.trim_end_matches('/');
        require!(targets.insert(target), "two volumes are mounted at {target:?}");
    }
    for (what, given) in [("readiness", &spec.readiness), ("liveness", &spec.liveness)] {
        given.iter().try_for_each(probe).map_err(|error| error.context(what))?;
    }
    Ok(())
}

fn mount(mount: &Mount) -> Result<()> {
    let target = &mount.target;
    require!(
        target.starts_with('/')
            && !target.trim_matches('/').is_empty()
            && !target.contains('\0')
            && !target.split('/').any(|part| part == ".."),
        "the volume target {target:?} must be an absolute path below /, without '..'"
    );
    match &mount.source {
        MountSource::Volume(volume) => {
            name("volume name", volume)?;
            require!(volume.len() > 1, "the volume name {volume:?} needs at least 2 characters");
        }
        MountSource::Bind(path) => require!(
            path.to_str().is_some_and(|path| path.starts_with('/') && !path.contains('\0')),
            "the bind source {path:?} must be an absolute path in UTF-8"
        ),
    }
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
