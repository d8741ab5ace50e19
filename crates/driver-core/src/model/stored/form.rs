//! How an input type maps to its stored form.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The stored form of the input type `T`.
pub(crate) trait Stored<T> {
    fn of(input: &T) -> Self;

    /// The value, after adding the keys that are set and not known to `unknown`.
    fn read(self, unknown: &mut BTreeSet<String>) -> T;
}

impl<T, S: Stored<T>> Stored<Option<T>> for Option<S> {
    fn of(input: &Option<T>) -> Self {
        input.as_ref().map(S::of)
    }

    fn read(self, unknown: &mut BTreeSet<String>) -> Option<T> {
        self.map(|stored| stored.read(unknown))
    }
}

impl<T, S: Stored<T>> Stored<Vec<T>> for Vec<S> {
    fn of(input: &Vec<T>) -> Self {
        input.iter().map(S::of).collect()
    }

    fn read(self, unknown: &mut BTreeSet<String>) -> Vec<T> {
        self.into_iter().map(|stored| stored.read(unknown)).collect()
    }
}

/// The keys of an object that its type does not have.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Rest(BTreeMap<String, Value>);

impl Rest {
    pub(super) fn report(self, unknown: &mut BTreeSet<String>) {
        let is_set = |value: &Value| match value {
            Value::Null | Value::Bool(false) => false,
            Value::Array(items) => !items.is_empty(),
            Value::Object(keys) => !keys.is_empty(),
            _ => true,
        };
        unknown.extend(self.0.into_iter().filter(|(_, value)| is_set(value)).map(|(key, _)| key));
    }
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Defines the stored form of an input type, which is read into the blank value after `=`.
///
/// `always` are written every time, `if_set` unless they have their default, and `nested` have a
/// stored form of their own. A new key goes in one of the last two.
macro_rules! stored {
    (
        $name:ident: $input:ty = $blank:expr;
        always { $($always:ident: $always_type:ty),* $(,)? }
        if_set { $($if_set:ident: $if_set_type:ty),* $(,)? }
        nested { $($nested:ident: $nested_type:ty),* $(,)? }
    ) => {
        #[derive(PartialEq, Serialize, Deserialize)]
        pub(crate) struct $name {
            $($always: $always_type,)*
            $(#[serde(default, skip_serializing_if = "is_default")] $if_set: $if_set_type,)*
            $(#[serde(default, skip_serializing_if = "is_default")] $nested: $nested_type,)*
            #[serde(flatten)]
            rest: Rest,
        }

        impl Stored<$input> for $name {
            fn of(input: &$input) -> Self {
                Self {
                    $($always: input.$always.clone(),)*
                    $($if_set: input.$if_set.clone(),)*
                    $($nested: Stored::of(&input.$nested),)*
                    rest: Rest::default(),
                }
            }

            #[allow(clippy::field_reassign_with_default, reason = "most are non-exhaustive")]
            fn read(self, unknown: &mut BTreeSet<String>) -> $input {
                let mut input = $blank;
                $(input.$always = self.$always;)*
                $(input.$if_set = self.$if_set;)*
                $(input.$nested = self.$nested.read(unknown);)*
                self.rest.report(unknown);
                input
            }
        }
    };
}

pub(super) use stored;

/// A time, as text like `1m 30s`.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Span(#[serde(with = "span")] pub Duration);

mod span {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub(super) fn serialize<S: Serializer>(time: &Duration, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&humantime::format_duration(*time))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        humantime::parse_duration(&String::deserialize(from)?).map_err(de::Error::custom)
    }
}

impl Stored<Duration> for Span {
    fn of(input: &Duration) -> Self {
        Self(*input)
    }

    fn read(self, _: &mut BTreeSet<String>) -> Duration {
        self.0
    }
}

/// One of an enum's words. A later release's counts as an unknown key, and reads as the default.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Word<T> {
    Known(T),
    Later(String),
    #[default]
    Absent,
}

impl<T: Clone + Default> Stored<T> for Word<T> {
    fn of(input: &T) -> Self {
        Self::Known(input.clone())
    }

    fn read(self, unknown: &mut BTreeSet<String>) -> T {
        match self {
            Self::Known(word) => return word,
            Self::Later(word) => _ = unknown.insert(word),
            Self::Absent => {}
        }
        T::default()
    }
}

/// The same for a key that release 0.1 lacks. It is left out unless it is set, so that such a
/// release still reads every spec that does not use it.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Unless<T>(Word<T>);

impl<T: Clone + Default + PartialEq> Stored<T> for Unless<T> {
    fn of(input: &T) -> Self {
        Self(if is_default(input) { Word::Absent } else { Word::of(input) })
    }

    fn read(self, unknown: &mut BTreeSet<String>) -> T {
        self.0.read(unknown)
    }
}
