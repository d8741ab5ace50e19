//! Values as bytes: numbers little-endian, a list after its length, a variant after its tag.

use std::io::{self, Read, Write};

/// The longest record: room for a file's two names and its attributes.
const RECORD_BYTES: usize = 1 << 20;

/// A value that can be sent.
pub trait Wire: Sized {
    /// Appends it.
    fn put(&self, out: &mut Vec<u8>);

    /// Takes one from the front. It allocates in proportion to what is there, whatever that claims.
    fn take(input: &mut &[u8]) -> Option<Self>;
}

/// Any bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blob(pub Vec<u8>);

macro_rules! numbers {
    ($($type:ty)+) => {$(
        impl Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_le_bytes());
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                let (bytes, rest) = input.split_first_chunk()?;
                *input = rest;
                Some(Self::from_le_bytes(*bytes))
            }
        }
    )+};
}
numbers!(u8 u16 u32 u64 i32 i64);

impl Wire for bool {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        u8::take(input).filter(|byte| *byte < 2).map(|byte| byte == 1)
    }
}

pub(super) fn put_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    (bytes.len() as u32).put(out);
    out.extend_from_slice(bytes);
}

impl Wire for Blob {
    fn put(&self, out: &mut Vec<u8>) {
        put_bytes(&self.0, out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let length = u32::take(input)? as usize;
        input.split_off(..length).map(|bytes| Self(bytes.to_vec()))
    }
}

impl Wire for String {
    fn put(&self, out: &mut Vec<u8>) {
        put_bytes(self.as_bytes(), out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        Self::from_utf8(Blob::take(input)?.0).ok()
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        self.iter().for_each(|value| value.put(out));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        if bool::take(input)? { T::take(input).map(Some) } else { Some(None) }
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        (0..u32::take(input)?).map(|_| T::take(input)).collect()
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        Some((A::take(input)?, B::take(input)?))
    }
}

/// Writes a value into a channel's input or output, after its length.
pub fn write_record(value: &impl Wire, out: &mut impl Write) -> io::Result<()> {
    let mut bytes = Vec::new();
    value.put(&mut bytes);
    out.write_all(&(bytes.len() as u32).to_le_bytes())?;
    out.write_all(&bytes)
}

/// Reads such a value. `None` at the end.
pub fn read_record<T: Wire>(input: &mut impl Read) -> io::Result<Option<T>> {
    let invalid = || io::Error::new(io::ErrorKind::InvalidData, "a record makes no sense");
    let mut length = [0; 4];
    if input.read(&mut length[..1])? == 0 {
        return Ok(None);
    }
    input.read_exact(&mut length[1..])?;
    let length = Some(u32::from_le_bytes(length) as usize).filter(|length| *length <= RECORD_BYTES);
    let mut bytes = vec![0; length.ok_or_else(invalid)?];
    input.read_exact(&mut bytes)?;
    T::take(&mut &bytes[..]).ok_or_else(invalid).map(Some)
}

/// Defines a struct that is sent as its fields, in order.
macro_rules! wire_struct {
    ($(#[$meta:meta])* $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)+
        }

        impl Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)+
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Wire::take(input)?,)+ })
            }
        }
    };
}

/// Defines an enum that is sent as a tag and that variant's fields. With `else VARIANT`, an
/// unfamiliar tag reads as that.
macro_rules! wire_enum {
    (
        $(#[$meta:meta])* $name:ident $(else $fallback:ident)? {
            $($(#[$variant_meta:meta])* $tag:literal => $variant:ident $({ $($field:ident: $type:ty),+ })?,)+
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[allow(missing_docs, reason = "a variant's comment has its fields")]
        pub enum $name {
            $($(#[$variant_meta])* $variant $({ $($field: $type),+ })?,)+
        }

        impl Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant $({ $($field),+ })? => {
                        out.push($tag);
                        $($($field.put(out);)+)?
                    })+
                }
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                match u8::take(input)? {
                    $($tag => Some(Self::$variant $({ $($field: Wire::take(input)?),+ })?),)+
                    _ => None$(.or(Some(Self::$fallback)))?,
                }
            }
        }
    };
}
