//! An operation's hold on its sandbox, which lapses unless it is renewed.

use std::sync::Arc;

use jiff::Timestamp;
use sandbox_driver_api::{Error, ErrorKind, Result};

use super::parts::Parts;
use crate::driver::records::Handle;
use crate::model::{Pending, Record, after};
use crate::objects::Stored;

/// One holder of one operation.
pub(super) struct Op {
    pub parts: Arc<Parts>,
    pub sandbox: Handle,
    token: String,
}

impl Op {
    /// One that holds nothing yet.
    pub(super) fn new(parts: &Arc<Parts>, sandbox: Handle) -> Self {
        Self { parts: parts.clone(), sandbox, token: uuid::Uuid::new_v4().simple().to_string() }
    }

    /// Makes an operation its own, from now until the lease lapses.
    pub(super) fn claim(&self, pending: &mut Pending) {
        pending.token.clone_from(&self.token);
        pending.held_until = Some(after(Timestamp::now(), self.parts.options.lease_ttl));
    }

    fn own<'a>(&self, record: &'a Record) -> Result<&'a Pending> {
        record.pending.as_ref().filter(|pending| pending.token == self.token).ok_or_else(|| {
            let message = format!("another call has taken {} over", self.sandbox.name);
            Error::new(ErrorKind::Conflict, message).with_outcome_unknown()
        })
    }

    /// The record as it is known here, and its operation, unless that has been taken over.
    pub(super) fn check(&self) -> Result<(Stored, Pending)> {
        let stored = self.parts.records.get(&self.sandbox)?;
        let pending = self.own(&stored.record)?.clone();
        Ok((stored, pending))
    }

    /// Changes the record, unless the operation has been taken over.
    pub(super) async fn change<T>(
        &self,
        change: impl Fn(&mut Record) -> Result<T>,
    ) -> Result<(Stored, T)> {
        let checked = |record: &mut Record| {
            self.own(record)?;
            record.pending.iter_mut().for_each(|pending| self.claim(pending));
            change(record)
        };
        self.parts.records.change(&self.sandbox, checked).await
    }

    /// Renews the lease for as long as `work` takes. If it is lost, the work's next step finds out.
    pub(super) async fn holding<T>(&self, work: impl Future<Output = T>) -> T {
        let renewing = async {
            loop {
                tokio::time::sleep(self.parts.options.lease_ttl / 3).await;
                let _ = self.change(|_| Ok(())).await;
            }
        };
        tokio::select! {
            biased;
            done = work => done,
            never = renewing => never,
        }
    }

    /// Leaves the operation for another call, or a supervisor, to finish.
    pub(super) async fn abandon(&self) -> Result<()> {
        let give_up = |record: &mut Record| {
            record.pending.iter_mut().for_each(|pending| pending.held_until = None);
            Ok(())
        };
        self.change(give_up).await.map(drop)
    }
}
