//! Running a command in a container: through its guest, or else through the API.

use sandbox_driver_api::{Error, ErrorKind, Exec, ExecRequest, Reason, Result, Signal, Subject};
use sandbox_driver_core::parts::Spawner;
use sandbox_driver_guest::protocol::tools;
use sandbox_driver_guest::{Guest, Guests, Pool, is_no_guest};

use super::guest_start::{GuestStarter, task_name};
use super::plain_exec;
use super::target::Target;
use crate::driver::observer::Observer;
use crate::objects::GUEST_PROGRAM;
use crate::quote;

#[derive(Clone)]
pub(crate) struct Commands {
    observer: Observer,
    pool: Pool,
    spawner: Spawner,
}

impl Commands {
    pub(in crate::driver) fn new(observer: Observer, spawner: Spawner) -> Self {
        Self { observer, pool: Pool::default(), spawner }
    }

    pub(crate) fn guests(&self, target: &Target) -> Guests<GuestStarter> {
        let starter = GuestStarter {
            observer: self.observer.clone(),
            pool: self.pool.clone(),
            target: target.clone(),
        };
        self.pool.of(task_name(target), starter)
    }

    /// Starts a command. It goes to the API only if no guest has been told of it.
    pub(crate) async fn start(&self, target: &Target, request: ExecRequest) -> Result<Exec> {
        let (guests, user, wanted) = (self.guests(target), request.user.as_deref(), &request);
        if target.needs_guest || target.has_guest && guests.is_worth_trying(user) {
            match guests.call(user, |guest: Guest| async move { guest.spawn(wanted).await }).await {
                Err(error) if is_no_guest(&error) && target.needs_guest => {
                    return Err(Error::new(ErrorKind::StartFailed, error.message())
                        .about(Subject::Guest, Reason::Lost));
                }
                Err(error) if is_no_guest(&error) => {
                    tracing::debug!(%error, "the API's own exec serves")
                }
                started => return started,
            }
        }
        plain_exec::start(&self.observer.records, &self.spawner, target, request).await
    }

    /// Signals a container's task from inside, since the API cannot.
    pub(crate) async fn signal(
        &self,
        target: &Target,
        signal: Signal,
        shares_pid: bool,
    ) -> Result<()> {
        let pids = if shares_pid { tools::SHARED } else { tools::ALONE };
        let request =
            ExecRequest::new([GUEST_PROGRAM, tools::SIGNAL, &signal.number().to_string(), pids]);
        let exec =
            self.observer.records.api.exec((&target.pod, &target.container), &request).await?;
        let patience = self.observer.records.options.read_timeout * 3;
        let late = |_| {
            Error::new(ErrorKind::Timeout, format!("{signal} was not confirmed"))
                .with_outcome_unknown()
        };
        let output =
            tokio::time::timeout(patience, exec.communicate(&[])).await.map_err(late)??;
        match output.code {
            // Any other code is from the end of the container, which takes the sender along.
            Some(1) => Err(Error::runtime(format!(
                "cannot send {signal}: {}",
                quote(&String::from_utf8_lossy(&output.stderr))
            ))),
            _ => Ok(()),
        }
    }
}
