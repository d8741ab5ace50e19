//! Starting a guest with the API's own exec.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use sandbox_driver_api::{
    Error, ErrorKind, Exec, ExecProcess, ExecRequest, Reason, Result, Signal, Subject,
};
use sandbox_driver_core::parts::LAST_OUTPUT;
use sandbox_driver_guest::protocol::tools;
use sandbox_driver_guest::{Container, Guest, Pool, Starter, Timeouts, arguments, no_guest};
use sha2::{Digest, Sha256};

use super::target::Target;
use crate::driver::observer::Observer;
use crate::objects::GUEST_PROGRAM;

/// A container ends, the kernel kills its guest, and the kubelet looks once a second.
const DEATH_AFTER_GUEST: Duration = Duration::from_secs(3);

pub(crate) struct GuestStarter {
    pub(super) observer: Observer,
    pub(super) pool: Pool,
    pub(super) target: Target,
}

/// The name of a container's task among the guests.
pub(super) fn task_name(target: &Target) -> String {
    format!("{}/{}", target.pod, target.container)
}

#[async_trait]
impl Starter for GuestStarter {
    async fn start(&self, user: Option<&str>) -> Result<Guest> {
        let Target { sandbox, pod, container, has_guest, .. } = &self.target;
        if !has_guest {
            return Err(no_guest(
                "its spec has `guest = false`, or the driver that made it had none",
            ));
        }
        let exec =
            self.observer.records.api.exec((pod, container), &self.request(user, None)).await;
        let failure = match async { self.connect(exec?).await }.await {
            Err(error) if !error.is_retryable() && error.kind() != ErrorKind::PermissionDenied => {
                error
            }
            started => return started,
        };
        // The API's exec starts in the container's working directory, which the workload may have removed.
        let Some(workdir) = lost_workdir(failure.message()) else {
            return Err(self.explain(user, failure).await);
        };
        let mut others = self.pool.started(&task_name(&self.target));
        // Root's comes first, since only that can give a user the groups that it has now.
        others.sort_by_key(Guest::uid);
        for earlier in others {
            if let Ok(exec) = earlier.spawn(&self.request(user, Some(workdir))).await {
                match self.connect(exec).await {
                    Err(failure) if failure.message().contains(tools::CANNOT_SWITCH) => {}
                    Err(failure) => return Err(self.explain(user, failure).await),
                    started => return started,
                }
            }
        }
        let message = format!(
            "nothing can be started in {}: its working directory {workdir} is gone",
            sandbox.name
        );
        Err(Error::new(ErrorKind::StartFailed, message).about(Subject::Workdir, Reason::NotFound))
    }
}

/// The folder that runc or crun says it could not enter.
fn lost_workdir(message: &str) -> Option<&str> {
    let rest = message.split_once("chdir to ")?.1;
    rest[rest.find('/')?..].split(['"', '`', '\\']).next()
}

impl GuestStarter {
    /// With a `workdir` for its commands, the guest itself starts in the root.
    fn request(&self, user: Option<&str>, workdir: Option<&str>) -> ExecRequest {
        let scope = hex::encode(&Sha256::digest(task_name(&self.target))[..12]);
        let switch = user.into_iter().flat_map(|user| [tools::AS, user]);
        let mut request = ExecRequest::new([GUEST_PROGRAM].into_iter().chain(switch)).stdin(true);
        request.command.extend(arguments(&scope, workdir));
        request.workdir = workdir.map(|_| "/".to_owned());
        request
    }

    async fn connect(&self, Exec { stdin, output, process, .. }: Exec) -> Result<Guest> {
        let options = &self.observer.records.options;
        let mut timeouts = Timeouts::default();
        (timeouts.step, timeouts.silence) = (options.operation_timeout, options.read_timeout * 3);
        let task = Task {
            observer: self.observer.clone(),
            target: self.target.clone(),
            guest: process.clone(),
        };
        let input = stdin.ok_or_else(|| Error::runtime("it was given no input"))?;
        match Guest::connect(input, output, task, timeouts).await {
            Err(error) => Err(match tokio::time::timeout(Duration::ZERO, process.wait()).await {
                Ok(Err(refusal)) => refusal,
                Ok(Ok(None)) => Error::new(ErrorKind::Unreachable, error.message()),
                _ => error,
            }),
            connected => connected,
        }
    }

    async fn explain(&self, user: Option<&str>, failure: Error) -> Error {
        let (Target { sandbox, .. }, user) = (&self.target, user.unwrap_or_default());
        if failure.message().contains(tools::NO_SUCH_USER) {
            let message =
                format!("the container has no `user` {user:?} in its passwd and group files");
            return Error::new(ErrorKind::StartFailed, message)
                .about(Subject::User, Reason::NotFound);
        } else if failure.message().contains(tools::CANNOT_SWITCH) {
            let what = format_args!(
                "the `user` {user:?} here: on Kubernetes, only a container that runs as root, with SETUID and \
                 SETGID, can act as another user"
            );
            return Error::unsupported(what).about(Subject::User, Reason::PermissionDenied);
        }
        let has_ended = |record: &_| self.target.alive_in(record).is_none().then_some(());
        match self.observer.until(sandbox, DEATH_AFTER_GUEST, has_ended).await {
            Ok(Some(())) => Error::new(
                ErrorKind::WrongPhase,
                format!("cannot exec in {}: it has ended", sandbox.name),
            ),
            Ok(None) => {
                no_guest(format_args!("it cannot run in {}: {failure}", self.target.container))
            }
            Err(error) => error,
        }
    }
}

/// The task that a guest runs beside.
struct Task {
    observer: Observer,
    target: Target,
    guest: Arc<dyn ExecProcess>,
}

#[async_trait]
impl Container for Task {
    async fn ended(&self) {
        self.target.end(&self.observer.records).await;
        tokio::time::sleep(LAST_OUTPUT).await;
    }

    async fn took_guest_with_it(&self) -> bool {
        let code = tokio::time::timeout(Duration::from_secs(1), self.guest.wait()).await;
        if !matches!(code, Ok(Ok(Some(code))) if code == Signal::KILL.exit_code()) {
            return false;
        }
        let has_ended = |record: &_| self.target.alive_in(record).is_none().then_some(());
        let ended = self.observer.until(&self.target.sandbox, DEATH_AFTER_GUEST, has_ended).await;
        ended.map_or_else(|error| error.kind() == ErrorKind::NotFound, |ended| ended.is_some())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_lost_working_directory_is_read_from_either_runtimes_words() {
        let runc =
            r#"exec failed: chdir to cwd (\"/a b\") set in config.json failed: no such file"#;
        let crun = "chdir to `/a b`: No such file or directory";
        assert_eq!(
            [runc, crun, "no such file"].map(super::lost_workdir),
            [Some("/a b"), Some("/a b"), None]
        );
    }
}
