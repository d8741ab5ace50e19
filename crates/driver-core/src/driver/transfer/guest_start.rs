//! Starting a guest with the runtime's own exec, as the user whom it is to serve.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use sandbox_driver_api::{Error, ErrorKind, ExecRequest, Result, SandboxId, Signal, Subject};
use sandbox_driver_guest::{Container, Guest, Timeouts, arguments, no_guest};
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::runtime_exec::end_of;
use crate::backend::{GUEST_FILE, GUEST_VOLUME, Spawned, SpawnedProcess};
use crate::copy::{Copier, User};
use crate::driver::link::Link;
use crate::driver::mounts::member_spec;
use crate::driver::observe::Observer;
use crate::driver::records::{Records, running_member};
use crate::model::deadlines::DEATH_AFTER_GUEST;
use crate::model::{Member, Record, TaskRecord};
use crate::parts::LAST_OUTPUT;
use crate::timeout::in_time;
use crate::{DriverConfig, lock};

pub(super) struct Starter {
    pub link: Arc<Link>,
    pub records: Records,
    pub observer: Arc<Observer>,
    pub config: Arc<DriverConfig>,
}

impl Starter {
    pub(super) async fn start(
        &self,
        record: &Record,
        member: &Member,
        user: Option<&str>,
    ) -> Result<Guest> {
        let began = Instant::now();
        let first = match self.attempt(record, member, user, None).await {
            Err(error) if !error.is_retryable() => error,
            started => return started,
        };
        // Each runtime words its refusal in its own way, so the driver looks for the cause itself.
        let now = self.observer.observe(&record.id).await?;
        running_member(&now, Some(&member.name), "exec")?;
        let spec = member_spec(&self.config, &record.current, member);
        let image = member.image_id.as_ref().unwrap_or(&spec.image);
        let image = self.link.query(self.link.backend().inspect_image(image)).await;
        let image = image.ok().flatten();
        let own_user = spec.user.as_deref().or(image.as_ref().and_then(|i| i.user.as_deref()));
        let copier = || async {
            let files = self.link.backend().files(member.existing()?, false).await?;
            Ok(Copier::new(files.ok_or_else(|| first.clone())?, spec.clone(), None))
        };
        let found = User::find(user.or(own_user).unwrap_or("0:0"), copier);
        match in_time(self.config.operation_timeout, found).await {
            Err(error) if error.subject() == Some(Subject::User) => return Err(error),
            _ => {}
        }
        // The workload may have removed its own working directory.
        let workdir = spec.workdir.clone().or(image.map(|image| image.workdir.unwrap_or_default()));
        let was_silent = began.elapsed() >= self.timeouts().silence;
        if let Some(workdir) = workdir.filter(|_| !was_silent) {
            let workdir = format!("/{}", workdir.trim_start_matches('/'));
            match self.attempt(record, member, user, Some(&workdir)).await {
                Err(error) if !error.is_retryable() => {}
                started => return started,
            }
        }
        Err(no_guest(format_args!("it cannot run in {}: {first}", member.name)))
    }

    /// With a `workdir` for its commands, the guest itself starts in the root.
    async fn attempt(
        &self,
        record: &Record,
        member: &Member,
        user: Option<&str>,
        workdir: Option<&str>,
    ) -> Result<Guest> {
        let container = member.existing()?;
        let scope = hex::encode(&Sha256::digest(container.as_str())[..12]);
        let mut request = ExecRequest::new([format!("{GUEST_VOLUME}/{GUEST_FILE}")]).stdin(true);
        request.command.extend(arguments(&scope, workdir));
        (request.user, request.workdir) = (user.map(String::from), workdir.map(|_| "/".to_owned()));
        let starting = self.link.backend().spawn(container, &request);
        let Spawned { stdin, output, process } =
            in_time(self.config.operation_timeout, starting).await?;
        let input = stdin.ok_or_else(|| Error::runtime("the runtime gave it no input"))?;
        let task = Task {
            observer: self.observer.clone(),
            sandbox: record.id.clone(),
            tag: member.tag.clone(),
            serial: member.alive().map(|task| task.serial),
            guest: process,
            ended: Mutex::new(Some(Box::pin(end_of(&self.records, record, member)))),
        };
        Guest::connect(input, output, task, self.timeouts()).await
    }

    fn timeouts(&self) -> Timeouts {
        let mut timeouts = Timeouts::default();
        timeouts.step = self.config.operation_timeout;
        timeouts.silence = self.config.read_timeout * 3;
        timeouts
    }
}

/// The task that a guest runs beside.
struct Task {
    observer: Arc<Observer>,
    sandbox: SandboxId,
    tag: String,
    serial: Option<u64>,
    guest: Arc<dyn SpawnedProcess>,
    ended: Mutex<Option<futures::future::BoxFuture<'static, ()>>>,
}

impl Task {
    fn alive<'a>(&self, record: &'a Record) -> Option<&'a TaskRecord> {
        record.tagged(&self.tag)?.alive().filter(|task| Some(task.serial) == self.serial)
    }
}

#[async_trait]
impl Container for Task {
    async fn ended(&self) {
        let ended = lock(&self.ended).take();
        futures::future::OptionFuture::from(ended).await;
        tokio::time::sleep(LAST_OUTPUT).await;
    }

    async fn is_paused(&self) -> bool {
        let record = self.observer.observe(&self.sandbox).await;
        record.is_ok_and(|record| self.alive(&record).is_some_and(|task| task.paused))
    }

    async fn took_guest_with_it(&self) -> bool {
        let has_ended = |record: &Record| self.alive(record).is_none();
        let ended = self.observer.until(&self.sandbox, DEATH_AFTER_GUEST, has_ended).await;
        let killed = async { in_time(LAST_OUTPUT, self.guest.wait()).await.ok().flatten() };
        ended.unwrap_or_else(|error| error.kind() == ErrorKind::NotFound)
            && killed.await == Some(Signal::KILL.exit_code())
    }
}
