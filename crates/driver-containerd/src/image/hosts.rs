//! Where a registry's images come from: its mirrors and its certificates, as `certs.d` has them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName};
use sandbox_driver_api::{Error, Result};
use sandbox_driver_core::backend::Reference;
use serde::Deserialize;
use toml::Spanned;

use super::tls::{self, Tls};

/// The server behind `docker.io`.
const HUB: &str = "registry-1.docker.io";
/// The folder for each registry that has none of its own.
const DEFAULT: &str = "_default";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a server may send nothing.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// One server to try.
pub(super) struct Host {
    /// The root of its API, without a `/` at the end.
    pub base: String,
    pub client: reqwest::Client,
    /// They may hold a secret, so they are not the client's, which also asks other servers.
    pub headers: HeaderMap,
    /// A server under another name is told which registry is meant.
    pub has_other_name: bool,
    /// A mirror, or a server for all registries, never gets the login of one.
    pub gets_login: bool,
    /// Whether it may say what a tag names, and whether it may give content by digest.
    pub resolves: bool,
    pub pulls: bool,
}

#[derive(Clone, Deserialize)]
#[serde(untagged)]
enum Several<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> Several<T> {
    fn all(&self) -> &[T] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::Many(many) => many,
        }
    }
}

/// A `hosts.toml`, or one of its `host` tables.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Settings {
    server: Option<String>,
    capabilities: Option<Vec<String>>,
    ca: Option<Several<PathBuf>>,
    /// Each is a file with a certificate and its key, or a pair of files.
    client: Option<Several<Several<PathBuf>>>,
    skip_verify: bool,
    override_path: bool,
    header: BTreeMap<String, Several<String>>,
    host: BTreeMap<Spanned<String>, Settings>,
}

/// The servers for an image, in the order in which they are tried.
pub(super) fn of(image: &Reference, folders: &[PathBuf]) -> Result<Vec<Host>> {
    let registry = image.registry();
    let with_port = registry.rsplit_once(':').map(|(host, port)| format!("{host}_{port}_"));
    let names = || with_port.iter().map(String::as_str).chain([registry, DEFAULT]);
    let mut places = folders.iter().flat_map(|folder| names().map(|name| folder.join(name)));
    let folder = places.find(|place| place.is_dir()).unwrap_or_default();
    let faulty = |why: String| {
        Error::invalid(format!("cannot use the settings in {}: {why}", folder.display()))
    };

    let mut own = read(&folder).map_err(faulty)?;
    let mut mirrors = Vec::from_iter(std::mem::take(&mut own.host));
    mirrors.sort_by_key(|(address, _)| address.span().start);
    let mut servers: Vec<_> =
        mirrors.into_iter().map(|(address, mirror)| (address.into_inner(), mirror, true)).collect();
    match own.server.clone() {
        Some(server) => servers.push((server, own, folder.ends_with(DEFAULT))),
        None if registry == "docker.io" => servers.push((HUB.to_owned(), own, false)),
        // As for Docker, one on the loopback address need not prove who it is, or speak TLS.
        None if image.is_local() => {
            servers.push((
                registry.to_owned(),
                Settings { skip_verify: true, ..own.clone() },
                false,
            ));
            servers.push((format!("http://{registry}"), own, false));
        }
        None => servers.push((registry.to_owned(), own, false)),
    }
    let connect = |(address, settings, is_mirror): (String, Settings, bool)| {
        let mut host = settings.host(&address, &folder).map_err(|why| faulty(why.to_string()))?;
        let own = if registry == "docker.io" { HUB } else { registry };
        host.has_other_name = host.base.split('/').nth(2) != Some(own);
        host.gets_login = !is_mirror || !host.has_other_name;
        Ok(host)
    };
    servers.into_iter().map(connect).collect()
}

/// Reads a registry's folder. One without a `hosts.toml` has certificates as Docker lays them out.
fn read(folder: &Path) -> Result<Settings, String> {
    let Ok(files) = folder.read_dir() else { return Ok(Settings::default()) };
    let files: Vec<_> = files.flatten().map(|file| file.path()).collect();
    if let Some(file) = files.iter().find(|file| file.ends_with("hosts.toml")) {
        let text = std::fs::read_to_string(file).map_err(|error| format!("hosts.toml: {error}"))?;
        // The parser quotes the line, and a value of the wrong type. Either may hold a secret.
        return toml::from_str(&text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let message = error.message();
            let cause = &message[message
                .rfind(", expected ")
                .filter(|_| message.starts_with("invalid type"))
                .map_or(0, |at| at + 2)..];
            format!("hosts.toml, line {}: {cause}", before.split('\n').count())
        });
    }
    let ending = |end: &'static str| {
        files.iter().filter(move |file| file.extension().is_some_and(|own| own == end))
    };
    let pairs =
        ending("cert").map(|cert| Several::Many(vec![cert.clone(), cert.with_extension("key")]));
    Ok(Settings {
        ca: Some(Several::Many(ending("crt").cloned().collect())),
        client: Some(Several::Many(pairs.collect())),
        ..Settings::default()
    })
}

impl Settings {
    fn host(&self, address: &str, folder: &Path) -> Result<Host, Box<dyn std::error::Error>> {
        let scheme = if address.contains("://") { "" } else { "https://" };
        let url = Url::parse(&format!("{scheme}{address}"))?;
        // It would show in every error.
        if url.password().is_some() || !url.username().is_empty() {
            return Err("a server's URL has a login: give it as a `header`".into());
        }
        let mut base = url.as_str().trim_end_matches('/').to_owned();
        if !self.override_path && !base.ends_with("/v2") {
            base += "/v2";
        }
        let pem = |file: &PathBuf| {
            std::fs::read(folder.join(file)).map_err(|error| format!("{}: {error}", file.display()))
        };

        let mut tls = Tls { skip_verify: self.skip_verify, ..Tls::default() };
        for file in self.ca.iter().flat_map(Several::all) {
            let found = tls::certificates(&pem(file)?);
            tls.authorities
                .extend(found.ok_or_else(|| format!("{} has no certificate", file.display()))?);
        }
        if let Some(files) = self.client.iter().flat_map(Several::all).next() {
            let files = files.all().iter().filter(|file| !file.as_os_str().is_empty());
            let both = files.map(pem).collect::<Result<Vec<_>, _>>()?.join(&b'\n');
            tls.identity =
                Some(tls::identity(&both).ok_or("the client's certificate or key is not in PEM")?);
        }
        let mut client = reqwest::Client::builder()
            .user_agent(concat!("sandbox-driver/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT)
            .tls_backend_preconfigured(tls.config()?);
        let mut headers = HeaderMap::new();
        for (name, values) in &self.header {
            for value in values.all() {
                headers.append(HeaderName::try_from(name)?, value.parse()?);
            }
        }
        // The environment's proxy must not get the login of a registry on this host.
        if Reference::new(&format!("{}:1/image", url.host_str().unwrap_or_default())).is_local() {
            client = client.no_proxy();
        }
        let can = |what: &str| {
            self.capabilities
                .as_ref()
                .is_none_or(|all| all.iter().any(|own| own.eq_ignore_ascii_case(what)))
        };
        Ok(Host {
            base,
            client: client.build()?,
            headers,
            has_other_name: false,
            gets_login: false,
            resolves: can("resolve"),
            pulls: can("pull"),
        })
    }
}
