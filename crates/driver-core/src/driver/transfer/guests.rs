//! The guests of each member's task.

use std::borrow::Borrow;
use std::sync::Arc;

use async_trait::async_trait;
use sandbox_driver_api::{Result, Role};
use sandbox_driver_guest::{Guest, Pool, no_guest};

use super::guest_start::Starter;
use crate::DriverConfig;
use crate::driver::link::Link;
use crate::driver::observe::Observer;
use crate::driver::records::Records;
use crate::model::{Member, Record};

#[derive(Clone)]
pub(crate) struct Guests {
    starter: Arc<Starter>,
    pool: Pool,
}

/// Starts the guests of one member. It may own or borrow that and its record.
pub(super) struct MemberStarter<R, M> {
    starter: Arc<Starter>,
    record: R,
    member: M,
}

impl Guests {
    pub(crate) fn new(
        link: Arc<Link>,
        records: Records,
        observer: Arc<Observer>,
        config: Arc<DriverConfig>,
    ) -> Self {
        Self {
            starter: Arc::new(Starter { link, records, observer, config }),
            pool: Pool::default(),
        }
    }

    /// The guests of a member that runs.
    pub(super) fn of<R: Borrow<Record> + Send + Sync, M: Borrow<Member> + Send + Sync>(
        &self,
        record: R,
        member: M,
    ) -> sandbox_driver_guest::Guests<MemberStarter<R, M>> {
        let own: &Member = member.borrow();
        let task = format!("{} {:?}", own.tag, own.alive().map(|task| task.serial));
        self.pool.of(task, MemberStarter { starter: self.starter.clone(), record, member })
    }

    /// Makes a call through the guest of a member that runs, as `user` or the container's own.
    pub(crate) async fn call<T, F: Future<Output = Result<T>>>(
        &self,
        record: &Record,
        member: &Member,
        user: Option<&str>,
        call: impl Fn(Guest) -> F,
    ) -> Result<T> {
        self.of(record, member).call(user, call).await
    }
}

#[async_trait]
impl<R, M> sandbox_driver_guest::Starter for MemberStarter<R, M>
where
    R: Borrow<Record> + Send + Sync,
    M: Borrow<Member> + Send + Sync,
{
    async fn start(&self, user: Option<&str>) -> Result<Guest> {
        let (record, member): (&Record, &Member) = (self.record.borrow(), self.member.borrow());
        if member.guest.is_some() {
            return self.starter.start(record, member, user).await;
        }
        Err(no_guest(match member.role {
            Role::Anchor => "an anchor has none",
            _ if record.current.spec.guest == Some(false) => "the spec has `guest = false`",
            _ if !self.starter.link.has_guest() => "this driver has none",
            _ => "the container was made without one: `replace` makes a new one",
        }))
    }
}
