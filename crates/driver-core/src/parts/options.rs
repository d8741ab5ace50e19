//! Checks of a call's options.

use std::time::Duration;

use sandbox_driver_api::{Error, Operation, Request, Result, limits};

/// A caller's request, unless its reason is too long to store.
pub fn checked_request(operation: Operation, reason: Option<String>) -> Result<Request> {
    if reason.as_ref().is_some_and(|reason| reason.len() > limits::REASON_BYTES) {
        return Err(Error::invalid(format!(
            "the reason is longer than {} bytes",
            limits::REASON_BYTES
        )));
    }
    Ok(Request::new(operation).with_reason(reason))
}

/// A grace period or a timeout, unless it is too long. `what` names it.
pub fn checked_wait(what: &str, wait: Duration) -> Result<Duration> {
    if wait > limits::LONGEST_WAIT {
        return Err(Error::invalid(format!("the {what} is longer than 7 days")));
    }
    Ok(wait)
}
