//! Enums whose variants are single words in JSON, TOML and on the command line.

/// Defines such an enum with `as_str`, `ALL`, `Display` and `FromStr`, from one list of words.
///
/// With `else VARIANT`, an unfamiliar word in JSON reads as that. A new word goes last, so that the
/// others keep their numbers and their order.
macro_rules! words {
    (
        $(#[$meta:meta])*
        $name:ident($what:literal) $(else $fallback:ident)? { $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)+ }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(serde::Serialize, schemars::JsonSchema)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_meta])* #[serde(rename = $word)] $variant,)+
        }

        impl $name {
            /// Every value that this release knows.
            pub const ALL: &'static [Self] = &[$(Self::$variant),+];

            /// The word that stands for this value in JSON.
            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                // serde's own fallback must be the last variant.
                #[derive(serde::Deserialize)]
                enum $name {
                    $(#[serde(rename = $word)] $variant,)+
                    $(#[doc = stringify!($fallback)] #[serde(other)] Unfamiliar,)?
                }
                Ok(match $name::deserialize(from)? {
                    $($name::$variant => Self::$variant,)+
                    $($name::Unfamiliar => Self::$fallback,)?
                })
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(word: &str) -> $crate::Result<Self> {
                match word {
                    $($word => Ok(Self::$variant),)+
                    _ => Err($crate::Error::invalid(format!(
                        "{word:?} is not {}: use one of {}",
                        $what,
                        [$($word),+].join(", ")
                    ))),
                }
            }
        }
    };
}
