//! Writing a stored value again without losing what a later release put in it.
//!
//! It is a three-way merge of the JSON: what is stored, what this release makes of that, and the new
//! value. Whatever this release has not changed is written as it was read, so unknown keys and
//! words stay, each with the object that it was found in.

use std::collections::HashMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// The keys that tell one object from the next in its place, and that follow it when it moves. They
/// are those of a generation; a member; a task, a death or an intent; a lease; an exit; a logged
/// event; a pending operation; a rollback; and a failed start.
const IDENTITIES: [&[&str]; 9] = [
    &["number"],
    &["tag"],
    &["serial"],
    &["token"],
    &["run", "container"],
    &["kind", "at"],
    &["request", "run"],
    &["at", "reason"],
    &["generation", "why"],
];

pub(crate) struct Rewritten {
    pub text: String,
    /// Whether it has only what this release writes, so that the next write needs no merge.
    pub is_plain: bool,
}

/// Whether a text is just what this release writes for the value that it read from it.
pub(crate) fn is_plain(stored: &str, known: &impl Serialize) -> bool {
    serde_json::to_string(known).is_ok_and(|own| own == stored)
}

/// The text for `new` in the place of `stored`. Nothing is kept of a text that cannot be read.
pub(crate) fn rewrite<T: Serialize + DeserializeOwned>(
    stored: Option<&str>,
    new: &T,
) -> serde_json::Result<Rewritten> {
    let known = stored.and_then(|text| Some((text, serde_json::from_str::<T>(text).ok()?)));
    if let Some((stored, known)) = known
        && !is_plain(stored, &known)
    {
        let (known, stored) = (serde_json::to_value(known)?, serde_json::from_str(stored)?);
        let plain = serde_json::to_value(new)?;
        let before = Before { known: &known, stored: &stored };
        let mut merge = Merge::default();
        merge.index_inside(before);
        let mut merged = plain.clone();
        merge.keep_in(&mut merged, Some(before));
        if merged != plain {
            return Ok(Rewritten { text: merged.to_string(), is_plain: false });
        }
    }
    Ok(Rewritten { text: serde_json::to_string(new)?, is_plain: true })
}

/// One place in the stored value, as this release understands it and as it is.
#[derive(Clone, Copy)]
struct Before<'a> {
    known: &'a Value,
    stored: &'a Value,
}

impl<'a> Before<'a> {
    fn key(self, key: &str) -> Option<Self> {
        Some(Self { known: self.known.get(key)?, stored: self.stored.get(key)? })
    }

    /// A list's items. There are none if reading it left some out, since then they do not pair up.
    fn items(self) -> impl Iterator<Item = Self> {
        let lists = self.known.as_array().zip(self.stored.as_array());
        let lists = lists.filter(|(known, stored)| known.len() == stored.len());
        let pairs = lists.into_iter().flat_map(|(known, stored)| known.iter().zip(stored));
        pairs.map(|(known, stored)| Self { known, stored })
    }
}

fn identity(value: &Value) -> Option<String> {
    IDENTITIES.iter().find_map(|keys| {
        keys.iter().map(|key| Some(format!("{key}={};", value.get(key)?))).collect()
    })
}

/// The stored objects that have an identity.
#[derive(Default)]
struct Merge<'a>(HashMap<String, Before<'a>>);

/// The keys under which users choose the names, so that a `tag` there is no member's.
fn is_users(key: &str) -> bool {
    matches!(key, "spec" | "labels")
}

impl<'a> Merge<'a> {
    fn index(&mut self, before: Before<'a>) {
        if let Some(identity) = identity(before.known) {
            self.0.entry(identity).or_insert(before);
        }
        self.index_inside(before);
    }

    fn index_inside(&mut self, before: Before<'a>) {
        let keys = before.known.as_object().into_iter().flat_map(Map::keys);
        let own = keys.filter(|key| !is_users(key)).filter_map(|key| before.key(key));
        own.chain(before.items()).for_each(|child| self.index(child));
    }

    /// Finds what `new` was before, given what stood in its place, and keeps what is unknown of it.
    fn keep(&self, new: &mut Value, in_place: Option<Before<'a>>) {
        let before = match identity(new) {
            own @ Some(_) if in_place.is_some_and(|before| identity(before.known) == own) => {
                in_place
            }
            Some(own) => self.0.get(&own).copied(),
            None => in_place,
        };
        self.keep_in(new, before);
    }

    fn keep_in(&self, new: &mut Value, before: Option<Before<'a>>) {
        match (new, before) {
            (new, Some(before)) if new == before.known => new.clone_from(before.stored),
            (Value::Object(new), _) => {
                for (key, value) in new.iter_mut() {
                    let in_place = before.and_then(|before| before.key(key));
                    match in_place {
                        _ if !is_users(key) => self.keep(value, in_place),
                        Some(same) if value == same.known => value.clone_from(same.stored),
                        _ => {}
                    }
                }
                let Some(Before { known, stored }) = before else { return };
                let keys = stored.as_object().into_iter().flatten();
                for (key, value) in keys.filter(|(key, _)| known.get(key).is_none()) {
                    new.entry(key).or_insert_with(|| value.clone());
                }
            }
            (Value::Array(new), _) => {
                for item in new {
                    let is_same = |old: &Before<'_>| {
                        old.known == item
                            || item
                                .get("name")
                                .is_some_and(|name| old.known.get("name") == Some(name))
                    };
                    let in_place = before.and_then(|before| before.items().find(is_same));
                    self.keep(item, in_place);
                }
            }
            _ => {}
        }
    }
}
