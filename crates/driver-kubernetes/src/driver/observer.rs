//! Bringing a record up to its Pod, and letting go of a Pod whose end is recorded.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use sandbox_driver_api::{Cause, Error, ErrorKind, Operation, Result, SandboxId};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::guest_maps;
use super::records::{Handle, Records, readable};
use crate::cluster::Kind;
use crate::model::{Attempt, FINALIZER, PodFacts, Record, Seen, Stage, WARNINGS_AFTER, time_until};
use crate::objects::{Stored, record_name};
use crate::quote;

/// How often a call that waits asks the cluster: at first, with no watch, and at the least.
const POLL: [Duration; 2] = [Duration::from_millis(40), Duration::from_secs(1)];
/// How long a cluster usually takes, at most, to detach a volume from the node of an earlier Pod.
const DETACH_TIME: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct Observer {
    pub records: Records,
}

pub(super) fn facts(json: &RawValue) -> Result<Arc<PodFacts>> {
    let nonsense = || Error::new(ErrorKind::Unreachable, "the API server's answer is not a Pod");
    PodFacts::read(json.get()).map(Arc::new).ok_or_else(nonsense)
}

impl Observer {
    /// The sandbox of this name, as the cluster has it now.
    pub(super) async fn fresh(&self, name: &str, if_id: Option<&SandboxId>) -> Result<Stored> {
        let stored =
            self.observe(&record_name(name)).await?.ok_or_else(|| Error::no_such_sandbox(name))?;
        Error::check_id(name, &stored.record.id, if_id)?;
        Ok(stored)
    }

    /// The same, but from the watch if that shows what the caller needs.
    pub(super) async fn current(
        &self,
        name: &str,
        if_id: Option<&SandboxId>,
        will_do: impl Fn(&Record) -> bool,
    ) -> Result<Stored> {
        let fits = |stored: &Stored| {
            if_id.is_none_or(|id| *id == stored.record.id) && will_do(&stored.record)
        };
        let stored = match self.records.cache.get_live(&record_name(name)).filter(fits) {
            Some(stored) => stored,
            None => self.fresh(name, if_id).await?,
        };
        readable(&stored.record).map(|()| stored)
    }

    /// Reads a record and its Pod, and brings the one up to the other.
    pub(super) async fn observe(&self, key: &str) -> Result<Option<Stored>> {
        let read = self.records.read(key).await;
        match read.inspect_err(|error| self.records.cache.set_blind(key, Some(error.message())))? {
            Some(stored) => self.take_in(&stored, None).await,
            None => Ok(None),
        }
    }

    /// The same from what a watch or a list has put in the cache.
    pub(super) async fn reconcile(&self, key: &str) -> Result<Option<Stored>> {
        let cache = &self.records.cache;
        match cache.get(key) {
            Some(_) if cache.is_blind(key) => self.observe(key).await,
            Some(stored) => self.take_in(&stored, cache.pod(key)).await,
            None => Ok(None),
        }
    }

    async fn take_in(
        &self,
        stored: &Stored,
        known: Option<(Arc<PodFacts>, bool)>,
    ) -> Result<Option<Stored>> {
        let (sandbox, cache) = (Handle::from(stored), &self.records.cache);
        if stored.record.unreadable.is_some() {
            cache.set_blind(&sandbox.key, None);
            return Ok(Some(stored.clone()));
        }
        let taken = async {
            let Some((attempt, uid)) = stored
                .record
                .attempt
                .as_ref()
                .and_then(|own| Some((own, own.uid.as_ref()?)))
                .filter(|(own, _)| !own.is_absent)
            else {
                return self.apply(&sandbox, None).await;
            };
            match known.filter(|(pod, _)| pod.uid == *uid) {
                Some((pod, false)) => return self.apply(&sandbox, Some(Seen::Present(pod))).await,
                // The event of a Pod's removal is the last word on it.
                Some((pod, true)) if pod.nonsense.is_none() => {
                    _ = self.apply(&sandbox, Some(Seen::Present(pod))).await?
                }
                _ => {}
            }
            let found = self.records.api.get::<Box<RawValue>>(Kind::Pod, &attempt.pod).await?;
            let pod = found.as_deref().map(facts).transpose()?.filter(|pod| pod.uid == *uid);
            self.apply(&sandbox, Some(pod.map_or(Seen::Absent { uid: uid.clone() }, Seen::Present)))
                .await
        };
        match taken.await {
            Ok(stored) => {
                if let Err(error) = self.settle(&stored).await {
                    tracing::warn!(sandbox = sandbox.name, %error, "its Pod could not be let go");
                }
                Ok(Some(stored))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => {
                cache.set_blind(&sandbox.key, Some(error.message()));
                Err(error)
            }
        }
    }

    /// Takes one sight of the Pod into the record.
    pub(super) async fn apply(&self, sandbox: &Handle, seen: Option<Seen>) -> Result<Stored> {
        if let Some(Seen::Present(pod)) = &seen {
            self.records.cache.put_pod(pod, false);
            let record = self.records.get(sandbox)?.record;
            let attempt =
                record.attempt.as_ref().filter(|attempt| attempt.uid.as_ref() == Some(&pod.uid));
            if let Some(why) = attempt.and_then(|attempt| attempt.nonsense(pod)) {
                return Err(Error::new(
                    ErrorKind::Unreachable,
                    format!("its Pod {} makes no sense: {why}", pod.name),
                ));
            }
        }
        self.records.cache.set_blind(&sandbox.key, None);
        let reduce = |record: &mut Record| {
            record.reduce(seen.as_ref(), Timestamp::now());
            Ok(())
        };
        Ok(self.records.change(sandbox, reduce).await?.0)
    }

    /// Keeps the end of the log of a Pod that is going, and then takes the finalizer off it.
    pub(super) async fn settle(&self, stored: &Stored) -> Result<()> {
        let (record, Records { api, cache, .. }) = (&stored.record, &self.records);
        let Some(attempt) =
            record.attempt.as_ref().filter(|own| own.is_deleted || !own.is_active())
        else {
            return Ok(());
        };
        let tail = cache.tail(&stored.key);
        let mut tail = tail.lock().await;
        let held = cache.pod(&stored.key).map(|(pod, _)| pod);
        let held = held.filter(|pod| {
            pod.has_finalizer && Some(&pod.uid) == attempt.uid.as_ref() && !attempt.is_absent
        });
        if is_log_wanted(record, attempt) && (held.is_some() || tail.has_more(attempt)) {
            if attempt.is_active() {
                if cache.is_live() {
                    tail.open(api, attempt).await;
                }
            } else if let Err(error) = tail.save(api, stored, attempt).await {
                tracing::warn!(sandbox = record.name, %error, "the end of its log could not be kept");
                // The finalizer stays, so whoever settles it next tries again.
                if tail.has_more(attempt) {
                    return Ok(());
                }
            }
        }
        match held.filter(|_| attempt.is_over()) {
            Some(pod) => self.let_go(&pod).await,
            None => Ok(()),
        }
    }

    /// Takes the finalizer off a Pod.
    pub(super) async fn let_go(&self, pod: &PodFacts) -> Result<()> {
        let patch = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}});
        let patched = self
            .records
            .api
            .patch::<Box<RawValue>>(Kind::Pod, (&pod.name, &pod.uid), patch)
            .await?;
        if let Some(patched) = patched {
            // The answer to the patch that removes a Pod has the version from before.
            let patched = PodFacts { has_finalizer: false, ..PodFacts::clone(&*facts(&patched)?) };
            self.records.cache.put_pod(&Arc::new(patched), pod.deletion.is_some());
        }
        Ok(())
    }

    /// Lets go of a deleted Pod that no record is waiting for, as when somebody has deleted that.
    pub(super) async fn let_go_of_stray(&self, pod: &PodFacts) -> Result<()> {
        let is_awaited = |stored: Stored| {
            let mut attempts = stored.record.attempt.iter();
            stored.record.unreadable.is_some()
                || attempts.any(|own| own.uid.as_ref() == Some(&pod.uid))
        };
        let is_held = pod.has_finalizer && pod.deletion.is_some() && !pod.record.is_empty();
        if is_held && !self.records.read(&pod.record).await?.is_some_and(is_awaited) {
            self.let_go(pod).await?;
        }
        Ok(())
    }

    /// Records what the cluster's events say of a Pod that its node is slow to set up. A volume
    /// that cannot be mounted, or a network that cannot be joined, shows nowhere else.
    pub(super) async fn look_for_warnings(&self, stored: &Stored) -> Result<()> {
        let is_slow = |own: &&Attempt| {
            own.is_being_set_up() && time_until(Timestamp::now(), own.created_at) >= WARNINGS_AFTER
        };
        let Some(uid) =
            stored.record.attempt.as_ref().filter(is_slow).and_then(|own| own.uid.as_ref())
        else {
            return Ok(());
        };
        let selector = format!("involvedObject.uid={uid},type=Warning");
        let read = |json: &str| serde_json::from_str::<Event>(json).ok();
        let events =
            self.records.api.list(Kind::Event, ("fieldSelector", &selector), read).await?.items;
        let is_older = |event: &Event, age| {
            let first = event
                .first_timestamp
                .as_ref()
                .and_then(|at| Timestamp::from_second(at.0.as_second()).ok());
            first.is_some_and(|first| time_until(Timestamp::now(), first) >= age)
        };
        let persists = |event: &Event| match event.reason.as_deref() {
            // That a volume is attached to another node is said once, and holds for a while after any move.
            Some("FailedAttachVolume") if is_older(event, DETACH_TIME) => true,
            // The first try at a mount often finds the kubelet's cache still empty.
            Some("FailedMount" | "FailedAttachVolume" | "NetworkNotReady") => event.count > Some(2),
            reason => reason == Some("FailedCreatePodSandBox"),
        };
        let latest = events
            .into_iter()
            .filter(persists)
            .max_by_key(|event| event.last_timestamp.as_ref().map(|at| at.0));
        let Some(Event { reason, message, .. }) = latest else { return Ok(()) };
        let warning =
            quote(&format!("{}: {}", reason.unwrap_or_default(), message.unwrap_or_default()));
        if warning.contains("sandbox-guest") {
            return guest_maps::ensure(&self.records.api).await;
        }
        let note = |record: &mut Record| {
            let own = record.attempt.as_mut().filter(|own| own.uid.as_ref() == Some(uid));
            own.into_iter().for_each(|own| _ = own.warning.get_or_insert_with(|| warning.clone()));
            Ok(())
        };
        self.records.change(&stored.into(), note).await.map(drop)
    }

    /// Waits until `verdict` makes something of the record. `None` if the time runs out first. A
    /// watch may have fallen silent, so it also asks.
    pub(super) async fn until<T>(
        &self,
        sandbox: &Handle,
        patience: Duration,
        verdict: impl Fn(&Record) -> Option<T>,
    ) -> Result<Option<T>> {
        let (began, cache) = (Instant::now(), &self.records.cache);
        let (mut asked, mut warned, mut failure) = (began, began, None);
        loop {
            let mut changes = cache.changes(&sandbox.key);
            if let Some(found) = verdict(&self.records.get(sandbox)?.record) {
                return Ok(Some(found));
            }
            let pause = if cache.is_live() {
                POLL[1]
            } else {
                (began.elapsed() / 25).clamp(POLL[0], POLL[1])
            };
            if asked >= began + patience {
                return failure.map_or(Ok(None), |error: Error| Err(error.with_outcome_unknown()));
            }
            tokio::select! {
                biased;
                () = tokio::time::sleep_until((asked + pause).min(began + patience)) => {}
                _ = changes.changed() => continue,
            }
            failure = match self.observe(&sandbox.key).await {
                Err(error) if !error.is_retryable() => return Err(error),
                Ok(Some(stored)) if !cache.is_live() && warned.elapsed() >= WARNINGS_AFTER => {
                    warned = Instant::now();
                    self.look_for_warnings(&stored).await.err()
                }
                observed => observed.err(),
            };
            asked = Instant::now();
        }
    }

    /// Takes in what is left of a Pod after a request to delete it.
    pub(super) async fn apply_deletion(
        &self,
        sandbox: &Handle,
        uid: &str,
        left: Option<Value>,
    ) -> Result<Stored> {
        let pod = left.and_then(|left| PodFacts::read(&left.to_string())).map(Arc::new);
        self.apply(sandbox, Some(pod.map_or(Seen::Absent { uid: uid.to_owned() }, Seen::Present)))
            .await
    }
}

/// Nobody can read the log of a sandbox that is being deleted, or ask a node that is lost.
pub(super) fn is_log_wanted(record: &Record, attempt: &Attempt) -> bool {
    let is_deleting = record
        .pending
        .as_ref()
        .is_some_and(|pending| pending.request.operation == Operation::Delete);
    let mut exits = attempt.tasks.iter().flat_map(|task| &task.exit);
    let is_lost = attempt.silence.is_some()
        || exits.any(|exit| exit.cause == Cause::NodeLost && exit.code.is_none());
    !is_deleting
        && !is_lost
        && !attempt.is_lookup
        && (attempt.has(Stage::Running) || attempt.has(Stage::Ended))
}
