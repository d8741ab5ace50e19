//! The keys and values of extended headers.

use std::collections::BTreeMap;
use std::io;

use super::errors::malformed;

/// What extended headers say of the entry that follows them.
#[derive(Clone, Debug, Default)]
pub(super) struct Records(pub BTreeMap<String, Vec<u8>>);

impl Records {
    pub(super) fn add(&mut self, mut bytes: &[u8]) -> Option<()> {
        // A value may hold a newline, so only a record's length tells where it ends.
        while bytes.first().is_some_and(|byte| *byte != 0) {
            let space = bytes.iter().position(|byte| *byte == b' ')?;
            let length = str::from_utf8(&bytes[..space]).ok()?.parse().ok()?;
            let record = bytes.get(space + 1..length)?.strip_suffix(b"\n")?;
            let (key, value) = record.split_at(record.iter().position(|byte| *byte == b'=')?);
            match &*String::from_utf8_lossy(key) {
                // The oldest form of a map repeats these two keys.
                "GNU.sparse.offset" | "GNU.sparse.numbytes" => {
                    let map = self.0.entry("GNU.sparse.map".to_owned()).or_default();
                    map.extend([&value[1..], b","].concat());
                }
                key => drop(self.0.insert(key.to_owned(), value[1..].to_vec())),
            }
            bytes = &bytes[length..];
        }
        Some(())
    }

    pub(super) fn get(&self, key: &str) -> Option<&[u8]> {
        self.0.get(key).map(Vec::as_slice).filter(|value| !value.is_empty())
    }

    /// A whole number. A time's fraction is dropped.
    pub(super) fn number<T: std::str::FromStr>(&self, key: &str) -> io::Result<Option<T>> {
        let parse = |value| str::from_utf8(value).ok()?.split('.').next()?.parse().ok();
        let bad = || malformed(format!("an entry's {key} is not a number in its range"));
        self.get(key).map(|value| parse(value).ok_or_else(bad)).transpose()
    }
}
