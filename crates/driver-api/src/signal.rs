//! Linux signals, numbered as the container sees them whatever system the driver runs on.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};

use crate::{Error, Result};

const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];
const RTMIN: i32 = 34;
const RTMAX: i32 = 64;

/// A Linux signal. It parses from `9`, `KILL`, `SIGKILL` or `SIGRTMIN+3`, and is a number in JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(into = "i32")]
pub struct Signal(i32);

impl Signal {
    /// SIGHUP.
    pub const HUP: Self = Self(1);
    /// SIGINT.
    pub const INT: Self = Self(2);
    /// SIGKILL.
    pub const KILL: Self = Self(9);
    /// SIGSEGV.
    pub const SEGV: Self = Self(11);
    /// SIGTERM.
    pub const TERM: Self = Self(15);

    /// The signal's number on Linux.
    pub const fn number(self) -> i32 {
        self.0
    }

    /// The code that shells and runtimes show for a death by this signal: 128 plus its number.
    pub const fn exit_code(self) -> i32 {
        128 + self.0
    }
}

impl TryFrom<i32> for Signal {
    type Error = Error;

    fn try_from(number: i32) -> Result<Self> {
        if (1..=RTMAX).contains(&number) {
            Ok(Self(number))
        } else {
            Err(Error::invalid(format!("{number} is not a signal: use 1 to {RTMAX}")))
        }
    }
}

impl From<Signal> for i32 {
    fn from(signal: Signal) -> Self {
        signal.0
    }
}

impl FromStr for Signal {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let upper = text.to_ascii_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let from = |base: i32, offset: &str| match offset {
            "" => Some(base),
            _ => offset.parse::<i8>().ok().map(|offset| base + i32::from(offset)),
        };
        let number = if let Some(offset) = name.strip_prefix("RTMIN") {
            from(RTMIN, offset)
        } else if let Some(offset) = name.strip_prefix("RTMAX") {
            from(RTMAX, offset)
        } else {
            (1..).zip(NAMES).find(|(_, known)| *known == name).map(|(number, _)| number)
        };
        number
            .or_else(|| text.parse().ok())
            .ok_or_else(|| {
                Error::invalid(format!(
                    "{text:?} is not a signal: use a name like TERM, or a number"
                ))
            })?
            .try_into()
    }
}

impl<'de> Deserialize<'de> for Signal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::written::Scalar::read(deserializer)
    }
}

impl schemars::JsonSchema for Signal {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Signal".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let description = "A Linux signal. A status gives its number, and a spec may name it.";
        match generator.contract().is_serialize() {
            true => schemars::json_schema!({ "type": "integer", "description": description }),
            false => {
                schemars::json_schema!({ "type": ["integer", "string"], "description": description })
            }
        }
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (1..).zip(NAMES).find(|(number, _)| *number == self.0) {
            Some((_, name)) => write!(f, "SIG{name}"),
            None => write!(f, "signal {}", self.0),
        }
    }
}
