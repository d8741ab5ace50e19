//! Starting a sandbox's containers, and recording why that failed.

use std::sync::atomic::Ordering;

use sandbox_driver_api::{Error, ErrorKind, Operation, Remedy, Request, Result, Role};

use super::lease::Op;
use super::resources::can_mount;
use crate::model::deadlines::{ANCHOR_REPORT, NO_GRACE};
use crate::model::{Launched, Member, Record, StartFailure};
use crate::store::Durability;

/// How runc and crun word a program, a user or a folder that a container lacks. Every runtime
/// passes their words on, and none has a code for them.
const OWN_FILES: [&str; 6] =
    ["exec: ", "executable file", "exec format", "passwd", "unable to find group", "chdir"];

impl Op {
    /// Starts every member that is not alive, the anchor first. A failure stops the others again.
    pub(super) async fn launch(&self) -> Result<()> {
        let mut culprit = None;
        let mut outcome = self.start_all(&mut culprit).await;
        if let Err(error) = &outcome
            && self.drop_taken_port(error).await?
        {
            self.recreate_with(true).await?;
            outcome = self.start_all(&mut culprit).await;
        }
        let error = match &outcome {
            Err(error) if error.is_retryable() => return outcome,
            other => other.as_ref().err(),
        };
        let recorded = self.change(Durability::Lease, |record| {
            record.start_failure = error.map(|error| failure(record, culprit.as_deref(), error));
            let mut spare = false;
            for member in &mut record.current.members {
                let Some(old) = member.fallback.take() else { continue };
                spare = true;
                // A new container that has never run is no better than the old one.
                if error.is_some() && member.task.as_ref().is_none_or(|task| task.detached) {
                    *member = *old;
                    let failure = record.start_failure.iter_mut();
                    failure
                        .filter(|f| f.remedy == Remedy::Recover)
                        .for_each(|f| f.remedy = Remedy::Start);
                }
            }
            spare && record.swap().is_none()
        });
        let tidied = match recorded.await {
            Ok(true) => self.tidy(&[]).await,
            other => other.map(drop),
        };
        outcome.and(tidied)
    }

    /// Names the member that did not start in `culprit`.
    async fn start_all(&self, culprit: &mut Option<String>) -> Result<()> {
        let undo = Request::new(Operation::Start);
        let record = self.check().await?;
        let sound =
            |anchor: &Member| anchor.alive().is_none_or(|task| task.monitor_death().is_none());
        let whole = record.members().iter().all(|member| !member.absent);
        let anchor_may_stay = whole && record.current.anchor().is_none_or(sound);
        if !record.any_workload_alive() && !anchor_may_stay {
            self.halt(&undo, NO_GRACE).await?;
        }
        self.parts.observer.settle(&self.id).await?;
        if !self.await_agreement().await? || !whole {
            self.recreate().await?;
        }
        self.freeze(false).await?;
        self.parts.files.restore(&self.id, &self.check().await?.current).await?;

        self.amend(Durability::Lease, |pending| {
            (pending.launching, pending.retired) = (true, None)
        })
        .await?;
        let record = self.check().await?;
        let mut started = Vec::new();
        let mut outcome = Ok(());
        for member in record.members().iter().filter(|member| member.alive().is_none()) {
            match self.start_member(&record, member).await {
                Ok(launched) => started.push((&member.tag, launched)),
                Err(error) => {
                    *culprit = Some(member.name.clone());
                    outcome =
                        Err(error.context(format!("cannot start {}", label(&record, member))));
                    break;
                }
            }
        }
        self.change(Durability::Lease, |record| {
            record.pending.iter_mut().for_each(|pending| pending.launching = false);
            for member in &mut record.current.members {
                member.launched =
                    started.iter().find(|(tag, _)| **tag == member.tag).map(|(_, how)| *how);
                member.epoch += 1;
            }
        })
        .await?;
        let observed = self.observe().await;
        if outcome.as_ref().is_err_and(|error| !error.is_retryable()) {
            let anchor = record.current.anchor();
            if anchor.is_some_and(|anchor| started.iter().any(|(tag, _)| **tag == anchor.tag))
                && let Some(why) = self.anchor_exit().await?
            {
                *culprit = anchor.map(|anchor| anchor.name.clone());
                let message = format!("cannot start {}: {why}", record.name());
                outcome = Err(Error::new(ErrorKind::StartFailed, message));
            }
            self.halt(&undo, NO_GRACE).await?;
        }
        let record = outcome.and(observed)?;
        self.parts.firewall.announce(&record).await;
        self.parts.observer.settle(&self.id).await.map(drop)
    }

    async fn start_member(&self, record: &Record, member: &Member) -> Result<Launched> {
        let container = member.existing()?;
        self.parts.firewall.load(&self.id, &record.current, member).await?;
        self.check().await?;
        self.effects.started.store(true, Ordering::Relaxed);
        let at = Some(self.parts.records.now());
        let pid = self.parts.link.backend().prepare(container).await?;
        if let Some(pid) = pid {
            self.parts.observer.handles().attach(record, member, pid);
        }
        self.parts.link.backend().start(container).await?;
        self.effects.changed.store(true, Ordering::Relaxed);
        Ok(Launched { pid, at })
    }

    /// The anchor starts and exits at once, and then a workload's start fails on a namespace that
    /// is gone. The runtime's words for that name neither the anchor nor its image.
    async fn anchor_exit(&self) -> Result<Option<String>> {
        let dead = |record: &Record| record.current.anchor().and_then(Member::alive).is_none();
        self.parts.observer.until(&self.id, ANCHOR_REPORT, dead).await?;
        self.parts.observer.settle(&self.id).await?;
        Ok(self.check().await?.anchor_exit())
    }
}

fn failure(record: &Record, culprit: Option<&str>, error: &Error) -> StartFailure {
    let member = culprit.and_then(|name| record.current.member(name));
    // It has run before, so it had then what it lacks now.
    let damaged = |member: &Member| {
        member.role == Role::Workload
            && member.task.is_some()
            && OWN_FILES.iter().any(|words| error.message().contains(words))
    };
    let remedy = match member {
        _ if error.kind() == ErrorKind::ImageNotFound => Remedy::Replace,
        _ if error.kind() == ErrorKind::Unsupported && record.current.require_known().is_err() => {
            Remedy::Replace
        }
        Some(member) if !can_mount(member) => Remedy::Replace,
        Some(member) if damaged(member) => Remedy::Recover,
        _ => Remedy::Start,
    };
    StartFailure {
        run: record.run,
        generation: record.current.number,
        member: culprit.map(str::to_owned),
        why: error.to_string(),
        remedy,
    }
}

fn label(record: &Record, member: &Member) -> String {
    match record.members() {
        [_] => record.name().to_owned(),
        _ => format!("{} of {}", member.name, record.name()),
    }
}
