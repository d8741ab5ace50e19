//! Choosing sandboxes by their labels.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::str::FromStr;

use futures::{StreamExt, future};

use crate::{ConditionKind, Error, Event, Result, Status, WatchStream, excerpt, limits};

/// Requirements on labels, in Kubernetes' syntax. All of them must hold, so the default matches all.
///
/// | Requirement | Holds if the label |
/// |---|---|
/// | `key`, `!key` | is there, or is not |
/// | `key=a`, `key==a`, `key in (a,b)` | has that value, or one of those |
/// | `key!=a`, `key notin (a,b)` | has another value, or is not there |
/// | `key>1`, `key<9` | is a whole number above or below that |
///
/// ```
/// let selector: sandbox_driver_api::Selector = "tenant=acme, tier in (free, trial), !pinned".parse()?;
/// let labels = [("tenant", "acme"), ("tier", "free")].map(|(k, v)| (k.to_owned(), v.to_owned()));
/// assert!(selector.matches(&labels.into()));
/// # Ok::<(), sandbox_driver_api::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(Vec<(String, Test)>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Test {
    Present,
    Absent,
    In(BTreeSet<String>),
    NotIn(BTreeSet<String>),
    Above(i64),
    Below(i64),
}

impl Selector {
    /// Also requires this label to have this value. Use it for a value that comes from a user: one
    /// that would mean something else in a selector's text is refused.
    pub fn and(mut self, key: &str, value: &str) -> Result<Self> {
        let is_word = |text: &str| text.chars().all(is_plain);
        require!(
            !key.is_empty() && is_word(key) && is_word(value),
            "no selector can ask for the label {:?} with the value {:?}",
            excerpt(key),
            excerpt(value)
        );
        self.0.push((key.to_owned(), Test::In([value.to_owned()].into())));
        Ok(self)
    }

    /// Whether it has no requirement.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether these labels meet every requirement.
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|(key, test)| {
            let value = labels.get(key);
            let number = || value.and_then(|value| value.parse::<i64>().ok());
            match test {
                Test::Present => value.is_some(),
                Test::Absent => value.is_none(),
                Test::In(values) => value.is_some_and(|value| values.contains(value)),
                Test::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
                Test::Above(limit) => number().is_some_and(|number| number > *limit),
                Test::Below(limit) => number().is_some_and(|number| number < *limit),
            }
        })
    }

    /// The same for a sandbox. One whose record cannot be read has no known labels, so it meets no
    /// requirement, not even `!key`.
    pub fn selects(&self, status: &Status) -> bool {
        self.is_empty()
            || self.matches(&status.labels) && !status.has(ConditionKind::RecordUnreadable)
    }

    /// Narrows a watch to the sandboxes that it selects. For drivers.
    pub fn narrow(self, events: WatchStream) -> WatchStream {
        if self.is_empty() {
            return events;
        }
        let mut shown = HashSet::new();
        let narrowed = move |event: Result<Event>| {
            future::ready(match event {
                Ok(Event::Status { status }) if self.selects(&status) => {
                    shown.insert(status.id.clone());
                    Some(Ok(Event::Status { status }))
                }
                Ok(Event::Status { status }) => {
                    let Status { name, id, .. } = *status;
                    shown.remove(&id).then_some(Ok(Event::Unselected { name, id }))
                }
                Ok(Event::Deleted(gone)) => {
                    shown.remove(&gone.id).then_some(Ok(Event::Deleted(gone)))
                }
                other => Some(other),
            })
        };
        events.filter_map(narrowed).boxed()
    }
}

/// Whether a character can be part of a key or a value.
fn is_plain(c: char) -> bool {
    !c.is_whitespace() && !c.is_control() && !",()=!<>\"'".contains(c)
}

struct Parser<'a> {
    whole: &'a str,
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn advance(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest.trim_start();
        taken
    }

    fn takes(&mut self, token: &str) -> bool {
        self.rest.starts_with(token) && !self.advance(token.len()).is_empty()
    }

    fn peek_word(&self) -> &'a str {
        self.rest.split(|c| !is_plain(c)).next().unwrap_or_default()
    }

    /// The next key or value, which may be empty.
    fn word(&mut self) -> String {
        self.advance(self.peek_word().len()).to_owned()
    }

    fn expected(&self, what: &str) -> Error {
        let place = self.whole[..self.whole.len() - self.rest.len()].chars().count() + 1;
        let found = match self.rest {
            "" => "it ends".to_owned(),
            rest => format!("it has {:?}", rest.chars().take(20).collect::<String>()),
        };
        let whole = excerpt(self.whole);
        Error::invalid(format!(
            "the selector {whole:?} needs {what} at character {place}, where {found}"
        ))
    }

    fn number(&mut self) -> Result<i64> {
        let number = self.peek_word().parse().map_err(|_| self.expected("a whole number"))?;
        self.word();
        Ok(number)
    }

    fn values(&mut self) -> Result<BTreeSet<String>> {
        self.word();
        if !self.takes("(") {
            return Err(self.expected("'('"));
        }
        let mut values = BTreeSet::from([self.word()]);
        while self.takes(",") {
            values.insert(self.word());
        }
        if self.takes(")") { Ok(values) } else { Err(self.expected("',' or ')'")) }
    }

    fn requirement(&mut self) -> Result<(String, Test)> {
        let negated = self.takes("!");
        if self.peek_word().is_empty() {
            return Err(self.expected("a key"));
        }
        let key = self.word();
        let test = match self.peek_word() {
            _ if negated => Test::Absent,
            "in" => Test::In(self.values()?),
            "notin" => Test::NotIn(self.values()?),
            _ if self.takes("==") || self.takes("=") => Test::In([self.word()].into()),
            _ if self.takes("!=") => Test::NotIn([self.word()].into()),
            _ if self.takes(">") => Test::Above(self.number()?),
            _ if self.takes("<") => Test::Below(self.number()?),
            _ if self.rest.is_empty() || self.rest.starts_with(',') => Test::Present,
            _ => return Err(self.expected("=, !=, in, notin, > or <")),
        };
        Ok((key, test))
    }
}

impl FromStr for Selector {
    type Err = Error;

    fn from_str(whole: &str) -> Result<Self> {
        let most = limits::SELECTOR_BYTES;
        require!(whole.len() <= most, "the selector is longer than {most} bytes");
        let (mut parser, mut all) = (Parser { whole, rest: whole.trim_start() }, Vec::new());
        while !parser.rest.is_empty() {
            if !all.is_empty() && !parser.takes(",") {
                return Err(parser.expected("','"));
            }
            all.push(parser.requirement()?);
        }
        Ok(Self(all))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joined = |values: &BTreeSet<String>| Vec::from_iter(values.iter().cloned()).join(",");
        let each = self.0.iter().map(|(key, test)| match test {
            Test::Present => key.clone(),
            Test::Absent => format!("!{key}"),
            Test::In(values) if values.len() == 1 => format!("{key}={}", joined(values)),
            Test::NotIn(values) if values.len() == 1 => format!("{key}!={}", joined(values)),
            Test::In(values) => format!("{key} in ({})", joined(values)),
            Test::NotIn(values) => format!("{key} notin ({})", joined(values)),
            Test::Above(limit) => format!("{key}>{limit}"),
            Test::Below(limit) => format!("{key}<{limit}"),
        });
        f.pad(&each.collect::<Vec<_>>().join(","))
    }
}

as_text!(Selector);
