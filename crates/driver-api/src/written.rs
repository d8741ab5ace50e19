//! Values as they stand in a spec file, and in JSON.

use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::Error;

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A duration written like `500ms`.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Span(pub Duration);

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        humantime::parse_duration(&text).map(Self).map_err(|why| {
            format!("{:?} is not a time like 90s or 1h30m: {why}", crate::excerpt(&text))
        })
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        humantime::format_duration(span.0).to_string()
    }
}

/// An optional duration as a [`Span`].
pub(crate) mod span {
    use super::{Deserialize, Deserializer, Duration, Serialize, Serializer, Span};

    pub(crate) fn serialize<S: Serializer>(
        value: &Option<Duration>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        value.map(Span).serialize(to)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Option<Duration>, D::Error> {
        Ok(Option::<Span>::deserialize(from)?.map(|span| span.0))
    }
}

/// A duration as a number of seconds. It is exact to the microsecond.
pub(crate) mod seconds {
    use super::{Deserialize, Deserializer, Duration, Serializer};

    pub(crate) fn serialize<S: Serializer>(value: &Duration, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_f64(value.as_micros() as f64 / 1e6)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        Ok(Duration::from_micros((f64::deserialize(from)? * 1e6).round() as u64))
    }
}

/// A number, or text that stands for one.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a number, or text")]
pub(crate) enum Scalar {
    Whole(u64),
    Fraction(f64),
    Text(String),
}

impl Scalar {
    pub(crate) fn read<'de, T: FromStr<Err = Error>, D: Deserializer<'de>>(
        from: D,
    ) -> Result<T, D::Error> {
        let text = match Self::deserialize(from)? {
            Self::Whole(number) => number.to_string(),
            Self::Fraction(number) => number.to_string(),
            Self::Text(text) => text,
        };
        text.parse().map_err(de::Error::custom)
    }
}

/// Permission bits, as a number (`0o600` in TOML) or as octal text (`"600"`).
pub(crate) fn mode<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u32>, D::Error> {
    let bits = match Option::<Scalar>::deserialize(from)? {
        None => return Ok(None),
        Some(Scalar::Whole(bits)) => u32::try_from(bits).ok(),
        Some(Scalar::Text(text)) => u32::from_str_radix(&text, 8).ok(),
        Some(Scalar::Fraction(_)) => None,
    };
    bits.map(Some).ok_or_else(|| de::Error::custom("write a mode like 0o600 or \"600\""))
}

/// The schema of what [`mode`] reads.
#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "only its schema is used")]
pub(crate) enum Mode {
    Bits(u32),
    Octal(String),
}

/// Reads text with `FromStr`, or a table as `Table`. An untagged enum would lose the name and line
/// of an unknown key.
pub(crate) struct TextOrTable<T, Table>(pub PhantomData<(T, Table)>);

impl<'de, T, Table> de::Visitor<'de> for TextOrTable<T, Table>
where
    T: FromStr<Err = Error>,
    Table: Deserialize<'de> + Into<T>,
{
    type Value = T;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("text as Docker's flag takes it, or a table")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        Table::deserialize(de::value::MapAccessDeserializer::new(map)).map(Into::into)
    }
}

/// Defines a struct that is written as a table, and read from a table or through `FromStr`.
macro_rules! text_or_table {
    (
        $(#[doc = $doc:literal])+
        $name:ident { $($(#[doc = $field_doc:literal])+ $(#[serde($($serde:tt)+)])? $(#[schemars($($schemars:tt)+)])? $(#[written($($written:tt)+)])? $field:ident: $type:ty,)+ }
    ) => {
        $(#[doc = $doc])+
        #[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[doc = $field_doc])+ $(#[serde($($written)+)])? pub $field: $type,)+
        }

        const _: () = {
            #[derive(serde::Deserialize, schemars::JsonSchema)]
            #[serde(deny_unknown_fields)]
            #[schemars(inline)]
            struct Table {
                $($(#[doc = $field_doc])+ $(#[serde($($serde)+)])? $(#[schemars($($schemars)+)])? $field: $type,)+
            }

            impl From<Table> for $name {
                fn from(table: Table) -> Self {
                    Self { $($field: table.$field,)+ }
                }
            }

            impl<'de> serde::Deserialize<'de> for $name {
                fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                    from.deserialize_any(crate::written::TextOrTable::<Self, Table>(Default::default()))
                }
            }

            impl schemars::JsonSchema for $name {
                fn schema_name() -> std::borrow::Cow<'static, str> {
                    stringify!($name).into()
                }

                fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                    let table = generator.subschema_for::<Table>();
                    if generator.contract().is_serialize() {
                        let mut table = table;
                        table.insert("description".to_owned(), concat!($($doc),+).trim().into());
                        return table;
                    }
                    schemars::json_schema!({
                        "description": concat!($($doc),+).trim(),
                        "anyOf": [table, { "type": "string" }],
                    })
                }
            }
        };
    };
}
pub(crate) use text_or_table;

/// Stands for a timestamp in the JSON Schema.
pub(crate) struct Time;

schema!(Time, { "type": "string", "format": "date-time" });
