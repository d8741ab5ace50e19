//! The login at a registry, as Docker's own client finds it.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use sandbox_driver_api::Credentials;
use serde_json::Value;
use tokio::io::AsyncWriteExt;

use crate::settings::{self, field};

/// The key under which `docker login` keeps the login at Docker Hub, and the Hub's other names.
const HUB: &str = "https://index.docker.io/v1/";
const HUB_HOSTS: [&str; 3] = ["docker.io", "index.docker.io", "registry-1.docker.io"];
/// The user name with which a helper gives an identity token.
const TOKEN_USER: &str = "<token>";

/// What was found. A fault does not stop a pull, which may need no login, but explains its failure.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Login {
    pub credentials: Option<Credentials>,
    pub fault: Option<String>,
}

pub(super) fn usual_config() -> Option<PathBuf> {
    let chosen = std::env::var_os("DOCKER_CONFIG").filter(|folder| !folder.is_empty());
    Some(
        chosen
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".docker")))?
            .join("config.json"),
    )
}

/// Looks in a config file, and runs the credential helper that it names.
pub(super) async fn find(path: &Path, registry: &str, patience: Duration) -> Login {
    let failed = |why: String| format!("the login in {} cannot be used: {why}", path.display());
    let config = match settings::read_file(path).await {
        Ok(config) if config.is_object() || config.is_null() => config,
        Ok(_) => {
            return Login {
                credentials: None,
                fault: Some(failed("it is not a JSON object".into())),
            };
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Login::default(),
        Err(error) => return Login { credentials: None, fault: Some(failed(error.to_string())) },
    };
    let server = if HUB_HOSTS.contains(&registry) { HUB } else { registry };
    // An empty name for one registry turns the store off for it.
    let helper =
        entry(field(&config, "credHelpers"), server).unwrap_or(field(&config, "credsStore"));
    let from_helper = match helper.as_str().filter(|name| !name.is_empty()) {
        Some(name) => intent(&format!("docker-credential-{name}"), server, patience).await,
        None => Ok(None),
    };
    let stored = || entry(field(&config, "auths"), server).map_or(Ok(None), decode);
    match from_helper.map(|found| found.map_or_else(stored, |found| Ok(Some(found)))) {
        Ok(Ok(credentials)) => Login { credentials, fault: None },
        Ok(Err(why)) => Login { credentials: None, fault: Some(failed(why)) },
        Err(why) => Login { credentials: stored().unwrap_or_default(), fault: Some(failed(why)) },
    }
}

/// A server's entry: under its very name, or else under a URL of the same host.
fn entry<'a>(entries: &'a Value, server: &str) -> Option<&'a Value> {
    let host = |key: &str| {
        let rest = key.split_once("://").map_or(key, |(_, rest)| rest);
        let host = rest.split('/').next().unwrap_or(rest).to_ascii_lowercase();
        if HUB_HOSTS.contains(&host.as_str()) { HUB.to_owned() } else { host }
    };
    let mut all = entries.as_object()?.iter();
    entries
        .get(server)
        .or_else(|| all.find(|(key, _)| host(key) == host(server)).map(|(_, entry)| entry))
}

fn decode(entry: &Value) -> Result<Option<Credentials>, String> {
    let text = |key| field(entry, key).as_str().filter(|text| !text.is_empty());
    let mut login = Credentials::new(
        text("username").unwrap_or_default(),
        text("password").unwrap_or_default(),
    );
    if let Some(auth) = text("auth") {
        let lenient =
            GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
        let unwrapped: String = auth.split_ascii_whitespace().collect();
        let bytes = GeneralPurpose::new(&base64::alphabet::STANDARD, lenient).decode(unwrapped);
        let pair = bytes.ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let pair = pair.as_deref().and_then(|pair| pair.split_once(':'));
        let (name, password) = pair.ok_or("its `auth` is not USER:PASSWORD in base64")?;
        login = Credentials::new(name, password.trim_matches('\0'));
    }
    login.identity_token = text("identitytoken").map(str::to_owned);
    login.registry_token = text("registrytoken").map(str::to_owned);
    Ok(Some(login).filter(|login| *login != Credentials::new("", "")))
}

/// Runs a helper. What it prints may be secret, and stays out of every error.
async fn intent(
    helper: &str,
    server: &str,
    patience: Duration,
) -> Result<Option<Credentials>, String> {
    let run = async {
        if helper.contains('/') {
            return Err(io::Error::other("its name has a '/'"));
        }
        let mut command = tokio::process::Command::new(helper);
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.kill_on_drop(true).spawn()?;
        let (mut question, answer) =
            child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        // It may answer without reading.
        let _ = question.write_all(server.as_bytes()).await;
        drop(question);
        let answer = settings::read(answer).await;
        // A helper fails for a registry that it does not know.
        match child.wait().await? {
            status if status.success() => answer,
            status => Err(io::Error::other(format!("it has no login for {server} ({status})"))),
        }
    };
    let answer =
        tokio::time::timeout(patience, run).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()));
    let answer = answer.map_err(|error| format!("the helper {helper:?} failed: {error}"))?;
    Ok(match ["Username", "Secret"].map(|key| field(&answer, key).as_str().unwrap_or_default()) {
        [_, ""] => None,
        [TOKEN_USER, token] => Some(Credentials::new("", "").identity_token(token)),
        [name, password] => Some(Credentials::new(name, password)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn login(config: &str, registry: &str) -> Login {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config).unwrap();
        find(file.path(), registry, Duration::from_secs(60)).await
    }

    #[tokio::test]
    async fn a_login_is_found_however_it_was_saved() {
        for (config, registry) in [
            (r#"{"auths": {"r.io": {"auth": "bWU6YTpi"}}}"#, "r.io"),
            ("\u{feff}{\"Auths\": {\"r.io\": {\"Auth\": \"bWU6\\r\\nYTpi\\n\"}}}\r\n", "r.io"),
            (r#"{"auths": {"r.io/": {"auth": "bWU6YTpi", "identitytoken": ""}}}"#, "r.io"),
            (
                r#"{"auths": {"https://r.io:5/v2/": {"auth": "bWU6YTpi"}, "r.io": {"auth": "!"}}}"#,
                "r.io:5",
            ),
            (
                r#"{"auths": {"r.io": {"auth": "", "username": "me", "password": "a:b"}}, "credsStore": ""}"#,
                "r.io",
            ),
            (
                r#"{"auths": {"r.io": {"auth": "bWU6YTpi"}}, "credsStore": "x", "credHelpers": {"r.io": ""}}"#,
                "r.io",
            ),
            (r#"{"auths": {"https://index.docker.io/v1/": {"auth": "bWU6YTpi"}}}"#, "docker.io"),
        ] {
            let expected = Login { credentials: Some(Credentials::new("me", "a:b")), fault: None };
            assert_eq!(login(config, registry).await, expected, "{config}");
        }
        let token =
            login(r#"{"auths": {"r.io": {"auth": "bWU6", "identitytoken": "t"}}}"#, "r.io").await;
        assert_eq!(token.credentials, Some(Credentials::new("me", "").identity_token("t")));
    }

    #[tokio::test]
    async fn a_fault_is_named_without_the_secret_and_no_other_hosts_login_is_taken() {
        for config in
            ["", "{}", r#"{"auths": {"r.io": {"auth": ""}, "r.io.x": {"auth": "bWU6YTpi"}}}"#]
        {
            assert_eq!(login(config, "r.io").await, Login::default(), "{config}");
        }
        for (config, named) in [
            (r#"{"auths": hunter2"#, "not JSON"),
            ("[]", "not a JSON object"),
            (r#"{"auths": {"r.io": {"auth": "hunter2!"}}}"#, "base64"),
            (r#"{"credsStore": "absent"}"#, "docker-credential-absent"),
        ] {
            let Login { credentials, fault } = login(config, "r.io").await;
            let fault = fault.unwrap();
            assert!(
                credentials.is_none() && fault.contains(named) && !fault.contains("hunter2"),
                "{fault}"
            );
        }
    }
}
