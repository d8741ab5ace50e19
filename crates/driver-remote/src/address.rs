//! A server's URL.

use std::path::PathBuf;

use sandbox_driver_api::{Error, Result};
use url::{Host, Url};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    /// The URL in messages. It has no secret.
    pub shown: String,
    /// What a route's path is added to.
    pub base: String,
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Tcp { host: String, port: u16, is_tls: bool },
    Unix(PathBuf),
}

impl Address {
    /// An error never quotes the text, which may have a login in it.
    pub(crate) fn new(text: &str) -> Result<Self> {
        let malformed = |why: &str| {
            Error::invalid(format!(
                "the server's URL is invalid ({why}): write it like https://HOST:PORT or http+unix:///path"
            ))
        };
        let url = Url::parse(text).map_err(|why| malformed(&why.to_string()))?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(malformed("it has a login, and a token goes in SANDBOX_TOKEN"));
        }
        if url.query().is_some() || url.fragment().is_some() {
            return Err(malformed("it takes no options"));
        }
        let shown = url.as_str().trim_end_matches('/').to_owned();
        match (url.scheme(), url.host(), url.port_or_known_default()) {
            // The parser takes the first folder of `http:///run/x.sock` for a host.
            ("http" | "https", ..) if text.contains(":///") => Err(malformed("it has no host")),
            (scheme @ ("http" | "https"), Some(host), Some(port)) => {
                let host = match host {
                    Host::Ipv6(address) => address.to_string(),
                    host => host.to_string(),
                };
                let place = Place::Tcp { host, port, is_tls: scheme == "https" };
                Ok(Self { base: shown.clone(), shown, place })
            }
            ("http+unix", None, _) if url.path().starts_with('/') => {
                let path = percent_encoding::percent_decode_str(url.path()).decode_utf8();
                let path = path.map_err(|_| malformed("its path is not UTF-8"))?;
                let place = Place::Unix((*path).into());
                Ok(Self { shown, base: "http://localhost".to_owned(), place })
            }
            ("http+unix", ..) => {
                Err(malformed("the socket must be an absolute path, after three slashes"))
            }
            _ => Err(malformed("no server has that scheme")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_its_place_and_its_prefix() {
        let secure = Address::new("HTTPS://[::1]/api/").unwrap();
        let place = Place::Tcp { host: "::1".to_owned(), port: 443, is_tls: true };
        assert_eq!((&*secure.base, secure.place), ("https://[::1]/api", place));
        let local = Address::new("http+unix:///my%20run/s.sock").unwrap();
        assert_eq!(local.place, Place::Unix("/my run/s.sock".into()));
    }

    #[test]
    fn a_bad_one_is_never_quoted() {
        for url in [
            "http://me:hunter2@host",
            "http://host?token=hunter2",
            "http+unix://hunter2/s",
            "hunter2",
            "ftp://hunter2",
            "http:///hunter2.sock",
        ] {
            let error = Address::new(url).unwrap_err().to_string();
            assert!(error.contains("is invalid") && !error.contains("hunter2"), "{error}");
        }
    }
}
