//! The trailer that says whether an archive is whole.

use percent_encoding::{NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};
use sandbox_driver_api::{Error, Result};

/// Its name.
pub const NAME: &str = "sandbox-error";

/// Its value for an archive that has ended with this error, or with none.
pub fn encode(error: Option<&Error>) -> String {
    utf8_percent_encode(&serde_json::json!(error).to_string(), NON_ALPHANUMERIC).to_string()
}

/// The error in a value, if it has one.
pub fn check(value: &[u8]) -> Result<()> {
    match serde_json::from_slice::<Option<Error>>(&Vec::from_iter(percent_decode(value))) {
        Ok(error) => error.map_or(Ok(()), Err),
        Err(why) => Err(Error::runtime(format!("the archive's trailer makes no sense: {why}"))),
    }
}
