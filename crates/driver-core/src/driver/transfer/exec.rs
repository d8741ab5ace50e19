//! Running a command in a container: through its guest, or else through the runtime.

use std::sync::Arc;

use sandbox_driver_api::{
    Capability, Error, ErrorKind, Exec, ExecRequest, Reason, Result, Subject,
};
use sandbox_driver_guest::{Guest, is_no_guest};

use super::guests::Guests;
use super::runtime_exec::RuntimeExec;
use crate::DriverConfig;
use crate::driver::link::Link;
use crate::driver::observe::Observer;
use crate::driver::records::{Records, running_member};
use crate::model::{Member, Record};
use crate::parts::Spawner;

/// Starts commands.
#[derive(Clone)]
pub(crate) struct Commands {
    observer: Arc<Observer>,
    guests: Guests,
    runtime: RuntimeExec,
}

impl Commands {
    pub(crate) fn new(
        link: Arc<Link>,
        records: Records,
        observer: Arc<Observer>,
        guests: Guests,
        spawner: Spawner,
        config: Arc<DriverConfig>,
    ) -> Self {
        Self { observer, guests, runtime: RuntimeExec { link, records, spawner, config } }
    }

    pub(crate) async fn exec(&self, name: &str, request: ExecRequest) -> Result<Exec> {
        self.runtime.link.require(Capability::Exec, "exec")?;
        request.validate()?;
        let record = self.observer.current(name, request.if_id.as_ref()).await?;
        let member = running_member(&record, request.container.as_deref(), "exec")?.clone();
        let commands = self.clone();
        let start = async move { commands.start(&record, &member, request).await };
        self.runtime.spawner.detached(start).await
    }

    /// Starts a command. It goes to the runtime only if no guest has been told of it.
    pub(crate) async fn start(
        &self,
        record: &Record,
        member: &Member,
        request: ExecRequest,
    ) -> Result<Exec> {
        let (user, wanted) = (request.user.as_deref(), &request);
        let insists = record.current.spec.guest == Some(true) && member.guest.is_some();
        if insists || member.guest.is_some() && self.guests.of(record, member).is_worth_trying(user)
        {
            let spawn = |guest: Guest| async move { guest.spawn(wanted).await };
            match self.guests.call(record, member, user, spawn).await {
                Err(error) if is_no_guest(&error) && insists => {
                    let failed = Error::new(ErrorKind::StartFailed, error.message());
                    return Err(failed.about(Subject::Guest, Reason::Lost));
                }
                Err(error) if is_no_guest(&error) => {
                    tracing::debug!(%error, "the runtime's own exec serves");
                }
                started => return started,
            }
        }
        self.runtime.start(record, member, request).await
    }
}
