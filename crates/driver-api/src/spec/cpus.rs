//! Limits on CPU time.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::written::Scalar;
use crate::{Error, Result};

/// A number of CPUs, to a thousandth. It parses from `1.5` or `1500m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpus(u32);

impl Cpus {
    /// That many thousandths of a CPU.
    pub const fn from_millis(millis: u32) -> Self {
        Self(millis)
    }

    /// The number of thousandths.
    pub const fn millis(self) -> u32 {
        self.0
    }
}

impl FromStr for Cpus {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (number, scale) = text.strip_suffix('m').map_or((text, 1000.0), |number| (number, 1.0));
        let millis = number.trim().parse::<f64>().map(|number| (number * scale).round());
        match millis {
            Ok(millis) if (0.0..=f64::from(u32::MAX)).contains(&millis) => Ok(Self(millis as u32)),
            _ => {
                Err(Error::invalid(format!("{text:?} is not a number of CPUs: write it like 1.5")))
            }
        }
    }
}

impl Serialize for Cpus {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(f64::from(self.0) / 1000.0)
    }
}

impl<'de> Deserialize<'de> for Cpus {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Scalar::read(deserializer)
    }
}

schema!(Cpus, { "type": ["number", "string"], "description": "A number of CPUs, like 1.5 or 500m." });
