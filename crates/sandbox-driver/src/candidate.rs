//! A place where a runtime may be.

/// A place where a runtime may be.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Candidate {
    /// A URL as [`connect`](crate::connect) takes it.
    pub url: String,
    /// The environment variable that names its socket, if one does.
    pub variable: Option<String>,
}

impl Candidate {
    /// The runtime at this URL.
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), variable: None }
    }

    pub(crate) fn from_variable(scheme: &str, variable: &str) -> Self {
        Self { url: scheme.to_owned(), variable: Some(variable.to_owned()) }
    }
}

impl<T: Into<String>> From<T> for Candidate {
    fn from(url: T) -> Self {
        Self::new(url)
    }
}
