//! Specs from flags and files.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sandbox_driver::{AnchorSpec, ContainerSpec, Error, MountSource, Result, SandboxSpec, limits};

use crate::args::{Run, SpecFlags};

pub(crate) fn for_run(run: Run) -> Result<SandboxSpec> {
    let mut spec = match &run.file {
        Some(path) => read(path)?,
        None => from_flags(run.flags)?,
    };
    spec.name = run.name.unwrap_or(spec.name);
    spec.validate()?;
    Ok(spec)
}

pub(crate) fn read(path: &Path) -> Result<SandboxSpec> {
    let mut bytes = Vec::new();
    // One byte past the limit is enough to refuse a file of any size.
    let mut fill =
        |source: &mut dyn Read| source.take(limits::SPEC_BYTES as u64 + 1).read_to_end(&mut bytes);
    let read = if path == Path::new("-") {
        fill(&mut io::stdin())
    } else {
        File::open(path).and_then(|mut file| fill(&mut file))
    };
    let parse = || {
        read.map_err(|error| Error::invalid(error.to_string()))?;
        if bytes.len() > limits::SPEC_BYTES {
            return Err(Error::invalid(format!(
                "it is larger than the limit of {} MiB",
                limits::SPEC_BYTES >> 20
            )));
        }
        SandboxSpec::from_toml(
            str::from_utf8(&bytes).map_err(|_| Error::invalid("it is not UTF-8 text"))?,
        )
    };
    parse().map_err(|error| error.context(path.display()))
}

fn from_flags(flags: SpecFlags) -> Result<SandboxSpec> {
    let mut main = ContainerSpec::new(flags.image.unwrap_or_default()).init(flags.init);
    main.memory = flags.memory;
    main.entrypoint = flags.entrypoint.map(|program| vec![program]);
    main.command = Some(flags.command).filter(|words| !words.is_empty());
    for entry in flags.env {
        let (key, value) = match entry.split_once('=') {
            Some((key, value)) => (key, value.to_owned()),
            None => (
                &*entry,
                std::env::var(&entry)
                    .map_err(|_| Error::invalid(format!("--env {entry}: it is not set")))?,
            ),
        };
        main = main.env(key, value);
    }
    for mut mount in flags.volume {
        if let MountSource::Bind(path) = &mut mount.source {
            *path = std::path::absolute(&path)
                .map_err(|error| Error::invalid(format!("{}: {error}", path.display())))?;
        }
        main = main.volume(mount);
    }
    let mut spec = SandboxSpec::new("", main)
        .network(flags.network.unwrap_or_default())
        .restart(flags.restart.unwrap_or_default());
    for label in &flags.label {
        let (key, value) = label.split_once('=').unwrap_or((label, ""));
        spec = spec.label(key, value);
    }
    if flags.anchor_image.is_some() || !flags.share.is_empty() {
        let mut anchor = AnchorSpec::default();
        anchor.image = flags.anchor_image;
        spec = spec.anchor(if flags.share.is_empty() { anchor } else { anchor.share(flags.share) });
    }
    Ok(spec)
}
