//! A command through the API's own exec, where there is no guest.

use std::sync::Arc;

use async_trait::async_trait;
use sandbox_driver_api::{
    Error, Exec, ExecProcess, ExecRequest, Reason, Result, Subject, TerminalSize,
};
use sandbox_driver_core::parts::{EXEC_MARK, KILL_MARKED, Spawner, bound_command};

use super::target::Target;
use crate::cluster::Api;
use crate::driver::records::Records;

/// Enters `$1` unless that is empty, and runs the rest with the variable in `$0`.
const WRAPPER: &str = r#"export "$0"; [ -z "$1" ] || cd "$1" || exit 126; shift; exec "$@""#;

/// A command that can be found from inside by its mark.
struct Marked {
    api: Arc<Api>,
    target: Target,
    command: Arc<dyn ExecProcess>,
    mark: String,
}

pub(super) async fn start(
    records: &Records,
    spawner: &Spawner,
    target: &Target,
    mut request: ExecRequest,
) -> Result<Exec> {
    if request.user.is_some() {
        let error =
            Error::unsupported("a command's `user` without the guest: the API has no such setting");
        return Err(error.about(Subject::User, Reason::PermissionDenied));
    } else if !request.env.is_empty() {
        return Err(Error::unsupported(
            "a command's `env` without the guest: it would be in the cluster's audit log",
        ));
    }
    let is_wrapped = request.timeout.is_some() || request.workdir.is_some();
    let mark = is_wrapped.then(|| format!("{EXEC_MARK}={}", uuid::Uuid::new_v4().simple()));
    if let Some(mark) = &mark {
        let wrapper = ["sh", "-c", WRAPPER, mark, request.workdir.as_deref().unwrap_or_default()];
        request.command.splice(..0, wrapper.map(String::from));
    }
    let mut exec = records.api.exec((&target.pod, &target.container), &request).await?;
    if let Some(mark) = mark {
        exec.process = Arc::new(Marked {
            api: records.api.clone(),
            target: target.clone(),
            command: exec.process,
            mark,
        });
    }
    Ok(bound_command(exec, request.timeout, target.end(records), spawner))
}

#[async_trait]
impl ExecProcess for Marked {
    async fn wait(&self) -> Result<Option<i32>> {
        self.command.wait().await
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.command.resize(size).await
    }

    async fn kill(&self) -> Result<()> {
        // The killer must not find the mark in its own environment, so it is only an argument.
        let request = ExecRequest::new(["sh", "-c", KILL_MARKED, &self.mark]);
        let killer = self.api.exec((&self.target.pod, &self.target.container), &request).await?;
        match killer.communicate(&[]).await?.code {
            Some(0) => Ok(()),
            _ => Err(Error::unsupported(
                "killing a command without the guest, or sh and grep in the image",
            )),
        }
    }
}
