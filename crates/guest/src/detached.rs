//! Detached commands. Each is reached through a guest of its own user, whom its id names.

use std::sync::Arc;
use std::time::Duration;

use sandbox_driver_api::{DetachedCommand, Error, Exec, ExecRequest, Result, Timestamp, limits};

use crate::channel::Channel;
use crate::commands::{Process, beyond_reach, result_of, run_of};
use crate::connection::Guest;
use crate::errors::no_such_command;
use crate::protocol::{Job, Message, Request, clip};

const NONCE_CHARS: usize = 12;
const MOST_ENDED: u32 = 100;

/// The user whose guest can reach the detached command with this id.
pub fn user_of(id: &str) -> Result<u32> {
    let is_nonce =
        |nonce: &str| nonce.len() == NONCE_CHARS && nonce.bytes().all(|b| b.is_ascii_hexdigit());
    let user = id.split_once('-').filter(|(nonce, uid)| is_nonce(nonce) && uid.len() <= 10);
    user.and_then(|(_, uid)| uid.parse().ok()).ok_or_else(|| no_such_command(id))
}

fn describe(id: &str, job: Job) -> Result<DetachedCommand> {
    let started_at = Timestamp::from_millisecond(job.started_ms).unwrap_or_default();
    let mut command = DetachedCommand::new(id, job.pid, clip(&job.command), started_at);
    (command.uid, command.dropped_bytes) = (user_of(id)?, job.dropped);
    command.result = job.exit.map(result_of);
    Ok(command)
}

impl Guest {
    async fn find(&self, request: Request) -> Result<(Arc<Channel>, Job)> {
        let channel = Channel::open(self, request)?;
        let job = self.in_time(channel.until(|slot| slot.job.clone())).await?;
        Ok((channel, job))
    }

    /// Starts a detached command as the guest's own user. Each that has ended holds a pid, so only the
    /// last few are remembered, by the container's limit on `pids`.
    pub async fn spawn_detached(
        &self,
        request: &ExecRequest,
        pids: Option<u32>,
    ) -> Result<DetachedCommand> {
        if request.stdin {
            return Err(Error::invalid("a detached command can have no input"));
        }
        let nonce = uuid::Uuid::new_v4().simple().to_string();
        let id = format!("{}-{}", &nonce[..NONCE_CHARS], self.uid());
        let remembered = pids.map_or(MOST_ENDED, |pids| (pids / 8).clamp(1, MOST_ENDED));
        describe(&id, self.find(run_of(request, Some((id.clone(), remembered)))).await?.1)
    }

    /// The ids of the container's detached commands, of every user.
    pub async fn command_ids(&self) -> Result<Vec<String>> {
        let ids = self.records(Request::Jobs, limits::LIST_ITEMS, |id: String| id).await?;
        Ok(ids.into_iter().filter(|id| user_of(id).is_ok()).collect())
    }

    /// Describes a detached command of the guest's own user.
    pub async fn describe_command(&self, id: &str) -> Result<DetachedCommand> {
        describe(id, self.find(Request::Attach { id: id.to_owned(), follow: false }).await?.1)
    }

    /// Finds one, with its output.
    pub async fn attach_command(&self, id: &str) -> Result<(DetachedCommand, Exec)> {
        let (channel, job) = self.find(Request::Attach { id: id.to_owned(), follow: true }).await?;
        let process = Process::new(channel, job.timeout_ms.map(Duration::from_millis), None);
        Ok((describe(id, job)?, process.into_exec(None)))
    }

    /// Kills one with its children, and forgets it.
    pub async fn remove_command(&self, id: &str) -> Result<()> {
        let (channel, _) = self.find(Request::Attach { id: id.to_owned(), follow: false }).await?;
        if channel.ask(Message::Kill { forget: true }).await? {
            Err(beyond_reach())
        } else {
            Ok(())
        }
    }
}
