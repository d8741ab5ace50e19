//! What the option and spec types would otherwise repeat.

/// Defines a chainable setter. `field: T` takes anything that converts into the field's type.
macro_rules! setter {
    ($field:ident: Option<$type:ty>) => {
        setter!(@ $field($field: $type) Some($field.into()));
    };
    ($field:ident: $type:ty) => {
        setter!(@ $field($field: $type) $field.into());
    };
    (@ $field:ident($argument:ident: $type:ty) $value:expr) => {
        #[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $field(mut self, $argument: $type) -> Self {
            self.$field = $value;
            self
        }
    };
}

/// Defines a chainable method that adds one item to a list.
macro_rules! adder {
    ($method:ident => $field:ident: $type:ty) => {
        #[doc = concat!("Adds to [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $method(mut self, $method: $type) -> Self {
            self.$field.push($method.into());
            self
        }
    };
}

/// Makes a type that has `FromStr` and `Display` a string in JSON and TOML.
macro_rules! as_text {
    ($name:ident) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }

        schema!($name, { "type": "string" });
    };
}

/// Gives the JSON Schema of a type whose `Deserialize` is written by hand.
macro_rules! schema {
    ($name:ident, $schema:tt) => {
        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}

/// Returns an `InvalidInput` error unless the condition holds.
macro_rules! require {
    ($holds:expr, $($message:tt)+) => {
        if !$holds {
            return Err($crate::Error::invalid(format!($($message)+)));
        }
    };
}
