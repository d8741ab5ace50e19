//! A probe as it is stored.

use std::collections::BTreeSet;

use sandbox_driver_api::{self as input, Check};
use serde::{Deserialize, Serialize};

use super::form::{Rest, Span, Stored};

#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Probe {
    #[serde(flatten)]
    check: ProbeCheck,
    period: Option<Span>,
    timeout: Option<Span>,
    start_period: Option<Span>,
    success_threshold: Option<u32>,
    failure_threshold: Option<u32>,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ProbeCheck {
    Exec(Vec<String>),
    Tcp(u16),
    Http {
        port: u16,
        path: String,
        #[serde(flatten)]
        rest: Rest,
    },
}

impl Stored<input::Probe> for Probe {
    fn of(input: &input::Probe) -> Self {
        let check = match input.check.clone() {
            Check::Exec(command) => ProbeCheck::Exec(command),
            Check::Tcp(port) => ProbeCheck::Tcp(port),
            Check::Http { port, path, .. } => {
                ProbeCheck::Http { port, path, rest: Rest::default() }
            }
            _ => unreachable!("the API is released with this crate, and each check is stored"),
        };
        Self {
            check,
            period: Some(Span(input.period)),
            timeout: Some(Span(input.timeout)),
            start_period: Some(Span(input.start_period)),
            success_threshold: Some(input.success_threshold),
            failure_threshold: Some(input.failure_threshold),
            rest: Rest::default(),
        }
    }

    fn read(self, unknown: &mut BTreeSet<String>) -> input::Probe {
        let mut probe = match self.check {
            ProbeCheck::Exec(command) => input::Probe::exec(command),
            ProbeCheck::Tcp(port) => input::Probe::tcp(port),
            ProbeCheck::Http { port, path, rest } => {
                rest.report(unknown);
                input::Probe::http(port, path)
            }
        };
        probe.period = self.period.read(unknown).unwrap_or(probe.period);
        probe.timeout = self.timeout.read(unknown).unwrap_or(probe.timeout);
        probe.start_period = self.start_period.read(unknown).unwrap_or(probe.start_period);
        probe.success_threshold = self.success_threshold.unwrap_or(probe.success_threshold);
        probe.failure_threshold = self.failure_threshold.unwrap_or(probe.failure_threshold);
        self.rest.report(unknown);
        probe
    }
}
