//! Bearer tokens.

use std::fmt;
use std::io::Read;
use std::path::Path;

use sandbox_driver_api::{Error, Result, limits};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::caller::Caller;

/// The tokens that a server accepts, and whose each is. Only their digests are kept.
#[derive(Clone, Default)]
pub struct Tokens(Vec<([u8; 32], Caller)>);

impl Tokens {
    /// Reads a file with a token on each line. A tenant's name after it confines the token, and a
    /// line that starts with `#` is a comment. An error names the line and never its text.
    pub fn read(path: &Path) -> Result<Self> {
        let (mut text, most) = (String::new(), limits::SETTINGS_BYTES);
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(most + 1).read_to_string(&mut text));
        let tokens = match read {
            Ok(size) if size as u64 > most => {
                Err(Error::invalid(format!("it is larger than {} MiB", most >> 20)))
            }
            Ok(_) => text.parse(),
            Err(error) => Err(Error::invalid(error.to_string())),
        };
        tokens.map_err(|error| error.context(format!("the token file {}", path.display())))
    }

    /// Adds a token, which is ASCII with no spaces. Several may be the same caller's.
    pub fn add(&mut self, token: &str, caller: Caller) -> Result<()> {
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::invalid("a token is printable ASCII with no spaces"));
        }
        if self.find(token.as_bytes()).is_some_and(|other| other != caller) {
            return Err(Error::invalid("the token is already another caller's"));
        }
        self.0.push((Sha256::digest(token).into(), caller));
        Ok(())
    }

    /// Every digest is compared in full, so the time tells nothing of any token.
    pub(crate) fn find(&self, token: &[u8]) -> Option<Caller> {
        let digest = Sha256::digest(token);
        let matches = self.0.iter().filter(|(known, _)| known.ct_eq(&digest).into());
        matches.fold(None, |_, (_, caller)| Some(caller.clone()))
    }
}

/// Reads the text of a [file](Self::read).
impl std::str::FromStr for Tokens {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut tokens = Self::default();
        let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
        for (number, line) in (1..).zip(lines) {
            let added = match line.split_whitespace().collect::<Vec<_>>()[..] {
                [] => Ok(()),
                [first, ..] if first.starts_with('#') => Ok(()),
                [token] => tokens.add(token, Caller::operator()),
                [token, tenant] => Caller::tenant(tenant).and_then(|own| tokens.add(token, own)),
                _ => Err(Error::invalid("expected TOKEN, or TOKEN TENANT")),
            };
            added.map_err(|error| error.context(format!("line {number}")))?;
        }
        if tokens.0.is_empty() { Err(Error::invalid("it has no token")) } else { Ok(tokens) }
    }
}

impl fmt::Debug for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} tokens>", self.0.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_people_save_it() {
        let text = "\u{feff}first\r\n# rotated\r\n\r\n  second\tacme \r\nthird acme\rfourth";
        let tokens: Tokens = text.parse().unwrap();
        let acme = Caller::tenant("acme").ok();
        let found = ["first", "second", "third", "fourth", "firs", "", "acme", "#"]
            .map(|token| tokens.find(token.as_bytes()));
        let operator = Some(Caller::operator());
        assert_eq!(found, [operator.clone(), acme.clone(), acme, operator, None, None, None, None]);
    }

    #[test]
    fn a_fault_is_named_by_its_line_and_never_quoted() {
        for (text, words) in [
            ("# none\n", "no token"),
            ("a\nhunter2 b c", "line 2: expected"),
            ("acme hunter2/x", "line 1: a tenant's name"),
            ("hunter2\nhunter2 acme", "line 2: the token is already"),
            ("hunter2é", "line 1: a token is printable"),
        ] {
            let error = text.parse::<Tokens>().unwrap_err().to_string();
            assert!(error.contains(words) && !error.contains("hunter2"), "{error}");
        }
    }
}
