//! The values of flags, as Docker writes them.

use std::ffi::{OsStr, OsString};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use jiff::civil::DateTime;
use jiff::tz::Offset;
use sandbox_driver::{Error, File, Probe, RestartPolicy, Result, SandboxId, Seccomp, Timestamp};

/// A duration like `2s`, or a bare number of seconds as Docker takes it.
pub(crate) fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))
}

/// Seconds since 1970, a time ago like `10m`, or a date and time, in UTC unless it has an offset.
pub(crate) fn moment(text: &str) -> Result<Timestamp> {
    let since_1970 = || {
        let number = text.chars().all(|c| c.is_ascii_digit() || c == '.');
        let seconds = format!("PT{text}S").parse().ok().filter(|_| number)?;
        Timestamp::from_duration(seconds).ok()
    };
    let ago = || Timestamp::now().checked_sub(humantime::parse_duration(text).ok()?).ok();
    let in_utc = || Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    since_1970()
        .or_else(ago)
        .or_else(|| text.parse().ok())
        .or_else(in_utc)
        .ok_or_else(|| Error::invalid("write a time like 10m, 2026-01-01T10:00:00Z or 1767261600"))
}

/// An empty id is what a script passes when its variable is not set.
pub(crate) fn sandbox_id(text: &str) -> Result<SandboxId> {
    match text {
        "" => Err(Error::invalid("write the `id` of the sandbox's status")),
        _ => Ok(SandboxId::new(text)),
    }
}

/// A number of lines, or with `None` all of them.
#[derive(Clone, Copy)]
pub(crate) struct Tail(pub Option<u64>);

impl FromStr for Tail {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lines = (text != "all").then(|| text.parse()).transpose();
        lines.map(Self).map_err(|_| Error::invalid("write a number of lines, or all"))
    }
}

/// `K=V`, or `K-` to remove a label.
#[derive(Clone)]
pub(crate) struct LabelChange(pub String, pub Option<String>);

impl FromStr for LabelChange {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text.split_once('='), text.strip_suffix('-')) {
            (Some((key, value)), _) => Ok(Self(key.to_owned(), Some(value.to_owned()))),
            (None, Some(key)) if !key.is_empty() => Ok(Self(key.to_owned(), None)),
            _ => Err(Error::invalid("write K=V to set a label, or K- to remove one")),
        }
    }
}

/// Also takes Docker's names. No policy here starts a sandbox that was stopped.
pub(crate) fn restart_policy(text: &str) -> Result<RestartPolicy> {
    match text {
        "no" => Ok(RestartPolicy::Never),
        "unless-stopped" => Ok(RestartPolicy::Always),
        _ => text.parse(),
    }
}

/// `HOST:IP` or `HOST=IP`.
pub(crate) fn host_entry(text: &str) -> Result<(String, IpAddr)> {
    let entry = text.split_once([':', '=']).and_then(|(host, address)| {
        Some((host.to_owned(), address.trim_matches(['[', ']']).parse().ok()?))
    });
    entry.ok_or_else(|| Error::invalid("write HOST:IP, like db:10.0.0.2"))
}

/// One `--security-opt`.
#[derive(Clone)]
pub(crate) enum SecurityOption {
    NoNewPrivileges(bool),
    NoUserNamespaces(bool),
    Seccomp(Seccomp),
    AppArmor(String),
}

impl FromStr for SecurityOption {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once(['=', ':']).unwrap_or((text, "")) {
            ("no-new-privileges", "" | "true") => Ok(Self::NoNewPrivileges(true)),
            ("no-new-privileges", "false") => Ok(Self::NoNewPrivileges(false)),
            ("no-user-namespaces", "" | "true") => Ok(Self::NoUserNamespaces(true)),
            ("no-user-namespaces", "false") => Ok(Self::NoUserNamespaces(false)),
            ("seccomp", profile) if !profile.is_empty() => profile.parse().map(Self::Seccomp),
            ("apparmor", profile) if !profile.is_empty() => Ok(Self::AppArmor(profile.to_owned())),
            _ => Err(Error::invalid(
                "use no-new-privileges, no-user-namespaces, seccomp=PROFILE or apparmor=PROFILE",
            )),
        }
    }
}

/// `SRC:DST[:OPTIONS]`.
pub(crate) fn placed_file(text: &str) -> Result<File> {
    let mut parts = text.splitn(3, ':');
    let (source, target) = parts.next().zip(parts.next()).ok_or_else(|| {
        Error::invalid("write SRC:DST, and after another ':' any of mode=644,uid=0,gid=0")
    })?;
    with_file_options(File::from_source(target, source), parts.next())
}

/// `SRC[:DST][:OPTIONS]`: a file that only its owner may read, by default in `/run/secrets`.
pub(crate) fn secret(text: &str) -> Result<File> {
    let mut parts = text.splitn(3, ':').peekable();
    let source = parts.next().unwrap_or_default();
    let name = parts.next_if(|part| part.starts_with('/') || !part.contains('='));
    let name =
        name.map(OsStr::new).or(Path::new(source).file_name()).filter(|name| !name.is_empty());
    let name = name.ok_or_else(|| Error::invalid("write SRC[:DST][:mode=400,uid=0,gid=0]"))?;
    let target = Path::new("/run/secrets").join(name);
    let file = File::from_source(target.to_string_lossy(), source).mode(0o400);
    parts.try_fold(file, |file, options| with_file_options(file, Some(options)))
}

fn with_file_options(file: File, options: Option<&str>) -> Result<File> {
    options.into_iter().flat_map(|options| options.split(',')).try_fold(file, |file, option| {
        let changed = match option.split_once('=') {
            Some(("mode", mode)) => u32::from_str_radix(mode, 8).ok().map(|mode| file.mode(mode)),
            Some(("uid", uid)) => uid.parse().ok().map(|uid| file.uid(uid)),
            Some(("gid", gid)) => gid.parse().ok().map(|gid| file.gid(gid)),
            _ => None,
        };
        changed.ok_or_else(|| {
            Error::invalid(format!(
                "{option:?} is not an option of a file: use mode=644, uid=0 or gid=0"
            ))
        })
    })
}

/// `tcp:PORT`, `http:PORT[/PATH]` or `cmd:SCRIPT`.
pub(crate) fn probe(text: &str) -> Result<Probe> {
    let probe = match text.split_once(':') {
        Some(("tcp", port)) => port.parse().ok().map(Probe::tcp),
        Some(("http", rest)) => {
            let (port, path) = rest.split_once('/').unwrap_or((rest, ""));
            port.parse().ok().map(|port| Probe::http(port, format!("/{path}")))
        }
        Some(("cmd", script)) => Some(shell_probe(script)),
        _ => None,
    };
    probe.ok_or_else(|| Error::invalid("write tcp:PORT, http:PORT/PATH or cmd:SCRIPT"))
}

pub(crate) fn shell_probe(script: &str) -> Probe {
    Probe::exec(["/bin/sh", "-c", script])
}

/// One end of a copy.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Place {
    /// A tar archive on standard input or output.
    Stream,
    Host(PathBuf),
    Sandbox {
        name: String,
        path: String,
    },
}

impl Place {
    pub(crate) fn parser() -> impl TypedValueParser<Value = Self> {
        OsStringValueParser::new().try_map(Self::read)
    }

    /// As in Docker, a path of the host that has a colon needs a `/` or a `.` before it, and a
    /// relative path in a sandbox starts at its root.
    fn read(text: OsString) -> Result<Self> {
        let lossy = text.to_string_lossy();
        match lossy
            .split_once(':')
            .filter(|(name, _)| !name.starts_with('.') && !name.contains('/'))
        {
            None if text == "-" => Ok(Self::Stream),
            None if !text.is_empty() => Ok(Self::Host(text.into())),
            Some((name, path))
                if !name.is_empty() && !path.is_empty() && text.to_str().is_some() =>
            {
                let path = format!("/{}", path.trim_start_matches('/'));
                Ok(Self::Sandbox { name: name.to_owned(), path })
            }
            _ => Err(Error::invalid("write NAME:PATH in UTF-8, a path of this host, or -")),
        }
    }
}

/// `[HOST_PORT:]PORT`. The host's is 0 if any will do.
pub(crate) fn port_pair(text: &str) -> Result<(u16, u16), String> {
    let (host, inside) = text.split_once(':').unwrap_or(("0", text));
    let pair = host.parse().ok().zip(inside.parse().ok().filter(|port| *port > 0));
    pair.ok_or_else(|| "write a port from 1 to 65535, like 80 or 8080:80".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_is_read_in_each_of_dockers_forms() {
        for text in [
            "1767261600.5",
            "2026-01-01T10:00:00.5Z",
            "2026-01-01T12:00:00.5+02:00",
            "2026-01-01T10:00:00.5",
        ] {
            assert_eq!(moment(text).unwrap().as_millisecond(), 1_767_261_600_500, "{text}");
        }
        assert_eq!(moment("2026-01-01").unwrap().as_second(), 1_767_225_600);
        let (before, read, after) = (Timestamp::now(), moment("1h30m").unwrap(), Timestamp::now());
        assert!((before..=after).contains(&(read + Duration::from_secs(5400))));
        for text in ["", "yesterday", "-5", "99999999999999999", "999999y"] {
            assert!(moment(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_colon_names_a_sandbox_unless_a_path_comes_first() {
        let inside = |path: &str| Place::Sandbox { name: "web".into(), path: path.into() };
        for (text, place) in [
            ("-", Place::Stream),
            ("web:/a:b/.", inside("/a:b/.")),
            ("web:tmp/", inside("/tmp/")),
            ("./web:a", Place::Host("./web:a".into())),
            ("logs/10:00", Place::Host("logs/10:00".into())),
        ] {
            assert_eq!(Place::read(text.into()).unwrap(), place);
        }
    }

    #[test]
    fn a_secret_is_private_and_lies_in_run_secrets_unless_told_otherwise() {
        for (text, target, mode, uid) in [
            ("keys/token", "/run/secrets/token", 0o400, 0),
            ("keys/token:api", "/run/secrets/api", 0o400, 0),
            ("keys/token:uid=7", "/run/secrets/token", 0o400, 7),
            ("keys/token:/etc/a=b:mode=440,uid=7", "/etc/a=b", 0o440, 7),
        ] {
            let expected = File::from_source(target, "keys/token").mode(mode).uid(uid);
            assert_eq!(secret(text).unwrap(), expected, "{text}");
        }
    }
}
