//! A container's log.

use std::sync::Arc;

use futures::StreamExt;
use sandbox_driver_api::{Capability, Error, LogOptions, Output, OutputStream, Result};

use crate::DriverConfig;
use crate::driver::link::Link;
use crate::driver::observe::Observer;
use crate::driver::records::existing_member;
use crate::timeout::in_time;

/// Opens logs.
#[derive(Clone)]
pub(crate) struct Logs {
    link: Arc<Link>,
    observer: Arc<Observer>,
    config: Arc<DriverConfig>,
}

impl Logs {
    pub(crate) fn new(link: Arc<Link>, observer: Arc<Observer>, config: Arc<DriverConfig>) -> Self {
        Self { link, observer, config }
    }

    pub(crate) async fn open(&self, name: &str, options: LogOptions) -> Result<OutputStream> {
        self.link.require(Capability::Logs, "logs")?;
        let record = self.observer.current(name, None).await?;
        let log = self
            .link
            .backend()
            .logs(existing_member(&record, options.container.as_deref())?.existing()?, &options);
        // A daemon may hold back its reply until a log that is followed has something new.
        let log = match options.follow {
            true => log.await?,
            false => in_time(self.config.operation_timeout, log).await?,
        };
        let stamped = move |piece: Result<Output>| match piece? {
            piece if options.timestamps && piece.time.is_none() => {
                Err(Error::unsupported("`timestamps` in logs"))
            }
            mut piece => {
                piece.time.take_if(|_| !options.timestamps);
                Ok(piece)
            }
        };
        Ok(log.map(stamped).boxed())
    }
}
