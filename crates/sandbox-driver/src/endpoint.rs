//! Runtime URLs.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use sandbox_driver_api::{Error, Result};
use sandbox_driver_core::backend::socket;
use url::{Url, form_urlencoded};

pub(crate) const KUBERNETES: &str = "kubernetes";

/// A parsed `SCHEME`, `SCHEME:///path/to.sock?option=value`, `kubernetes://CONTEXT?option=value`, or an
/// `http` or `https` URL.
#[derive(Clone, Debug, Eq)]
pub struct Endpoint {
    url: String,
    scheme: String,
    socket: Option<PathBuf>,
    context: Option<String>,
    options: BTreeMap<String, String>,
}

/// Two ways to write the same place are equal.
impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        (&self.scheme, &self.socket, &self.context, &self.options)
            == (&other.scheme, &other.socket, &other.context, &other.options)
            && (!is_web(&self.scheme) || self.url == other.url)
    }
}

fn has_path(rest: &str) -> bool {
    rest.strip_prefix(":///").is_some_and(|path| !path.is_empty() && !path.starts_with('?'))
}

fn is_web(scheme: &str) -> bool {
    matches!(scheme, "http" | "https")
}

impl Endpoint {
    /// The whole URL.
    pub fn as_str(&self) -> &str {
        &self.url
    }

    /// The scheme, which names the backend.
    pub fn scheme(&self) -> &str {
        &self.scheme
    }

    /// The socket's path, unless the URL leaves it to the backend.
    pub fn socket(&self) -> Option<&Path> {
        self.socket.as_deref()
    }

    /// What a `kubernetes` URL and these settings ask for.
    #[cfg(feature = "kubernetes-unversioned")]
    pub fn kubernetes_options(
        &self,
        config: &sandbox_driver_core::DriverConfig,
    ) -> Result<sandbox_driver_kubernetes::KubernetesOptions> {
        use sandbox_driver_kubernetes::KubernetesOptions;
        self.allow_options(KubernetesOptions::URL_OPTIONS)?;
        if self.socket.is_some() {
            return Err(Error::invalid(
                "a cluster's URL has no path: its kubeconfig goes in KUBECONFIG",
            ));
        }
        let mut options = KubernetesOptions::from(config);
        options.context.clone_from(&self.context);
        self.options.iter().try_for_each(|(key, value)| options.set(key, value))?;
        Ok(options)
    }

    /// A context's name is no host name: it may be an ARN, or have an `@` in it.
    fn of_cluster(text: &str, rest: &str) -> Option<Self> {
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let context = if matches!(place, "" | ":") { "" } else { place.strip_prefix("://")? };
        let context = percent_encoding::percent_decode_str(context.trim_end_matches('/'))
            .decode_utf8()
            .ok()?;
        Some(Self {
            url: text.to_owned(),
            scheme: KUBERNETES.to_owned(),
            socket: None,
            context: (!context.is_empty()).then(|| context.into_owned()),
            options: form_urlencoded::parse(query.as_bytes()).into_owned().collect(),
        })
    }

    /// The value of an option.
    pub fn option(&self, key: &str) -> Option<&str> {
        self.options.get(key).map(String::as_str)
    }

    /// Refuses any option but these.
    pub fn allow_options(&self, known: &[&str]) -> Result<()> {
        let Some(key) = self.options.keys().find(|key| !known.contains(&key.as_str())) else {
            return Ok(());
        };
        let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        Err(Error::invalid(format!(
            "a {} URL has no option {key:?}: it takes {known}",
            self.scheme
        )))
    }

    /// The URL that a backend has `resolved` this one to, with the options that it leaves out.
    /// `None` if that URL has another scheme, and so would not lead to the same backend.
    pub(crate) fn complete(&self, resolved: &str) -> Option<String> {
        let Self { scheme, socket, mut options, .. } = resolved.parse().ok()?;
        options.extend(self.options.clone());
        let url = socket::url(&scheme, &socket.filter(|_| scheme == self.scheme)?);
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(options).finish();
        Some(if query.is_empty() { url } else { format!("{url}?{query}") })
    }
}

/// The error for an address that is not a Unix socket. It leaves out all but the scheme, since
/// such addresses carry passwords.
pub(crate) fn not_local(scheme: &str) -> Error {
    Error::invalid(format!(
        "{scheme}:// addresses are not supported: runtimes are reached by Unix socket only, or through `sandboxctl serve`"
    ))
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = |why: &str| {
            Error::invalid(format!(
                "the runtime URL is invalid ({why}): write it like docker:///run/docker.sock"
            ))
        };
        let (name, rest) = text.split_at(text.find([':', '?']).unwrap_or(text.len()));
        // A scheme of that name with a socket's path is left to whoever has registered one.
        if name.eq_ignore_ascii_case(KUBERNETES) && !has_path(rest) {
            let wrong =
                || Error::invalid("a cluster's URL is kubernetes://[CONTEXT][?namespace=NS]");
            return Self::of_cluster(text, rest).ok_or_else(wrong);
        }
        let url = Url::parse(&format!("{name}:{}", rest.strip_prefix(':').unwrap_or(rest)));
        let url = url.map_err(|_| malformed("it has no scheme, or is not a URL"))?;
        if matches!(url.scheme(), "tcp" | "ssh") {
            return Err(not_local(url.scheme()));
        }
        if is_web(url.scheme()) {
            // The parser would take the first folder of `http:///run/x.sock` for a host.
            if rest.strip_prefix("://").is_none_or(|host| host.starts_with('/')) {
                return Err(Error::invalid(
                    "a server's URL is http://HOST:PORT, https://HOST:PORT or http+unix:///path",
                ));
            }
            if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
                return Err(Error::invalid(
                    "a server's URL takes no login and no options: a token goes in SANDBOX_TOKEN",
                ));
            }
            let (scheme, options) = (url.scheme().to_owned(), BTreeMap::new());
            return Ok(Self { url: url.into(), scheme, socket: None, context: None, options });
        }
        if url.host_str().is_some_and(|host| !host.is_empty())
            || !(url.path().is_empty() || url.path().starts_with('/'))
        {
            return Err(malformed("the socket must be an absolute path, after three slashes"));
        }
        if url.fragment().is_some() {
            return Err(malformed("a # in a path is written %23"));
        }
        let path: Vec<u8> = percent_encoding::percent_decode_str(url.path()).collect();
        Ok(Self {
            scheme: url.scheme().to_owned(),
            socket: (!path.is_empty()).then(|| OsString::from_vec(path).into()),
            context: None,
            options: url.query_pairs().into_owned().collect(),
            url: url.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Endpoint;

    #[test]
    fn a_context_is_taken_as_it_is_written() {
        for (url, context) in [
            ("kubernetes", None),
            ("kubernetes://?namespace=a", None),
            ("kubernetes://Admin@prod/?namespace=a", Some("Admin@prod")),
            (
                "kubernetes://arn:aws:eks:eu-west-1:1:cluster/a%3Fb",
                Some("arn:aws:eks:eu-west-1:1:cluster/a?b"),
            ),
        ] {
            assert_eq!(url.parse::<Endpoint>().unwrap().context.as_deref(), context);
        }
    }

    #[test]
    fn a_completed_url_keeps_its_options_and_its_scheme() {
        let complete = |url: &str| {
            url.parse::<Endpoint>().unwrap().complete("containerd:///my%20c.sock?namespace=a")
        };
        let full = "containerd:///my%20c.sock?data=%2Fd&namespace=a";
        assert_eq!(complete("containerd?data=/d").as_deref(), Some(full));
        assert_eq!(complete("k3s"), None);
    }
}
