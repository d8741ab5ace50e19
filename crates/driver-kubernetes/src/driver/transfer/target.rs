//! The container that a call is about.

use sandbox_driver_api::{Error, ErrorKind, Result, SandboxId};

use crate::driver::observer::Observer;
use crate::driver::records::{Handle, Records};
use crate::model::{Attempt, Record, Stage};
use crate::objects::Stored;

/// One container of one Pod.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub(in crate::driver) sandbox: Handle,
    pub pod: String,
    pub container: String,
    pub place: usize,
    pub has_guest: bool,
    pub needs_guest: bool,
}

/// The error of a call that needs a node which has fallen silent.
pub(crate) fn silent_node(name: &str, attempt: &Attempt) -> Error {
    let node = attempt.node.as_deref().unwrap_or_default();
    Error::new(ErrorKind::Unreachable, format!("the node {node} of {name} has stopped reporting"))
}

impl Target {
    pub(crate) fn at(stored: &Stored, place: usize) -> Option<Self> {
        let Attempt { pod, generation, .. } =
            stored.record.attempt.as_ref().filter(|own| !own.is_lookup)?;
        Some(Self {
            sandbox: stored.into(),
            pod: pod.clone(),
            container: generation.workloads.get(place)?.container.clone(),
            place,
            has_guest: generation.has_guest,
            needs_guest: generation.needs_guest,
        })
    }

    /// The container that a call names, which must run. `doing` is for the error.
    pub(in crate::driver) async fn running(
        observer: &Observer,
        (name, if_id): (&str, Option<&SandboxId>),
        container: Option<&str>,
        doing: &str,
    ) -> Result<(Stored, Self)> {
        let runs = |record: &Record| {
            let attempt = record.attempt.as_ref().filter(|attempt| attempt.silence.is_none());
            attempt
                .zip(record.place_of(container).ok())
                .is_some_and(|(own, place)| own.tasks[place].stage == Stage::Running)
        };
        let stored = observer.current(name, if_id, runs).await?;
        let (record, place) = (&stored.record, stored.record.place_of(container)?);
        if let Some(attempt) = record.attempt.as_ref().filter(|attempt| attempt.silence.is_some()) {
            return Err(silent_node(name, attempt));
        }
        let target = Self::at(&stored, place).filter(|_| runs(record)).ok_or_else(|| {
            let (phase, workload) = (record.status().phase, &record.shown().workloads[place].name);
            Error::new(
                ErrorKind::WrongPhase,
                format!("cannot {doing} in {name}: it is {phase}, and {workload} is not running"),
            )
        })?;
        Ok((stored, target))
    }

    /// Its attempt, while its task runs.
    pub(crate) fn alive_in<'a>(&self, record: &'a Record) -> Option<&'a Attempt> {
        record
            .attempt
            .as_ref()
            .filter(|own| own.pod == self.pod && own.tasks[self.place].stage == Stage::Running)
    }

    /// Completes once its task is known to have ended. It asks nothing of the cluster.
    pub(in crate::driver) fn end(
        &self,
        records: &Records,
    ) -> impl Future<Output = ()> + Send + use<> {
        let (target, records) = (self.clone(), records.clone());
        async move {
            let mut changes = records.cache.changes(&target.sandbox.key);
            let is_alive = || {
                records
                    .get(&target.sandbox)
                    .is_ok_and(|stored| target.alive_in(&stored.record).is_some())
            };
            while is_alive() && changes.changed().await.is_ok() {}
        }
    }
}
