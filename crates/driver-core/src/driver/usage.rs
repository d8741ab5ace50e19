//! Answering `stats`, from the cgroups where they can be read and else from the runtime.

use std::sync::Arc;

use futures::future::try_join_all;
use sandbox_driver_api::{ContainerOptions, Error, ErrorKind, Result, Stats};

use super::link::Link;
use super::observe::Observer;
use super::records::{member_named, published, require_answer};
use crate::model::{Member, Record};

pub(super) struct Meter {
    link: Arc<Link>,
    observer: Arc<Observer>,
}

impl Meter {
    pub(super) fn new(link: Arc<Link>, observer: Arc<Observer>) -> Self {
        Self { link, observer }
    }

    pub(super) async fn stats(&self, name: &str, options: ContainerOptions) -> Result<Stats> {
        let record = self.observer.current(name, options.if_id.as_ref()).await?;
        match self.read(&record, options.container.as_deref()).await {
            // A task that has just ended has no cgroup, which each runtime words in its own way.
            Err(error) if error.kind() == ErrorKind::Runtime => {
                let record = self.observer.observe(&record.id).await?;
                self.read(&record, options.container.as_deref()).await
            }
            read => read,
        }
    }

    async fn read(&self, record: &Record, container: Option<&str>) -> Result<Stats> {
        let mut members: Vec<&Member> = match container {
            Some(_) => vec![member_named(record, container)?],
            None => record.current.workloads().collect(),
        };
        members.retain(|member| member.alive().is_some());
        if members.is_empty() {
            require_answer(record)?;
            let (name, phase) = (record.name(), published(record)?.phase);
            let which =
                container.map(|name| format!(", and {name} is not running")).unwrap_or_default();
            return Err(Error::new(
                ErrorKind::WrongPhase,
                format!("{name} has no stats: it is {phase}{which}"),
            ));
        }
        let each = members.into_iter().map(|member| async move {
            match self.counted(record, member) {
                Some(stats) => Ok(stats),
                None => self.link.query(self.link.backend().stats(member.existing()?)).await,
            }
        });
        Ok(try_join_all(each).await?.into_iter().sum())
    }

    /// What the kernel has counted, whether or not it serves as a witness.
    fn counted(&self, record: &Record, member: &Member) -> Option<Stats> {
        let attach = || {
            let task = self.link.candidate(record, member, member.alive()?.pid?)?;
            self.link.local_kernel().ok()?.attach(&task).ok()
        };
        self.observer.handles().live(&record.id, member).or_else(attach)?.stats()
    }
}
