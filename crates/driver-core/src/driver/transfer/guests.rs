//! The connections to guests: one for each task and user, made on first use.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use sandbox_driver_api::{Result, Role};
use sandbox_driver_guest::{Guest, needs_new_guest};
use tokio::time::Instant;

use super::guest_start::{Starter, is_no_guest, no_guest};
use crate::driver::link::Link;
use crate::driver::observe::Observer;
use crate::driver::records::Records;
use crate::model::deadlines::GUEST_RETRY;
use crate::model::{Member, Record};
use crate::{DriverConfig, lock};

/// After this many failed starts in a row, commands go straight to the runtime for a while. A
/// container of another architecture would else pay for them each time.
const MOST_FAILURES: u32 = 3;

/// A member's tag, its task's serial number, and a user.
type Key = (String, Option<u64>, Option<String>);

#[derive(Default)]
struct Entry {
    guest: Option<Guest>,
    failures: u32,
    last_start: Option<Instant>,
    /// The last start's error, for the callers who waited for that start.
    refusal: Option<sandbox_driver_api::Error>,
    /// Rises with each start that is over.
    starts: u64,
}

#[derive(Default)]
struct Place {
    entry: Mutex<Entry>,
    /// Held by the one caller who starts the guest.
    turn: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
pub(crate) struct Guests {
    starter: Arc<Starter>,
    places: Arc<Mutex<HashMap<Key, Arc<Place>>>>,
}

fn key(member: &Member, user: Option<&str>) -> Key {
    (member.tag.clone(), member.alive().map(|task| task.serial), user.map(String::from))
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
            places: Arc::default(),
        }
    }

    /// Whether a command should try the guest before the runtime.
    pub(super) fn is_worth_trying(&self, member: &Member, user: Option<&str>) -> bool {
        let place = || lock(&self.places).get(&key(member, user)).cloned();
        let is_hopeless = |entry: &Entry| {
            entry.failures >= MOST_FAILURES
                && entry.last_start.is_some_and(|at| at.elapsed() < GUEST_RETRY)
        };
        member.guest.is_some() && place().is_none_or(|place| !is_hopeless(&lock(&place.entry)))
    }

    /// Makes a call through the guest of a member that runs, as `user` or the container's own.
    pub(crate) async fn call<T, F: Future<Output = Result<T>>>(
        &self,
        record: &Record,
        member: &Member,
        user: Option<&str>,
        call: impl Fn(Guest) -> F,
    ) -> Result<T> {
        let place = lock(&self.places).get(&key(member, user)).cloned();
        let first = match place.and_then(|place| lock(&place.entry).guest.as_ref()?.unchecked()) {
            Some(guest) => guest,
            None => self.guest(record, member, user).await?,
        };
        match call(first).await {
            Err(error) if needs_new_guest(&error) => {
                call(self.guest(record, member, user).await?).await
            }
            done => done,
        }
    }

    /// A guest that is fit for one call, and will not decline it.
    pub(super) async fn guest(
        &self,
        record: &Record,
        member: &Member,
        user: Option<&str>,
    ) -> Result<Guest> {
        if member.guest.is_none() {
            let why = match member.role {
                Role::Anchor => "an anchor has none",
                _ if record.current.spec.guest == Some(false) => "the spec has `guest = false`",
                _ if !self.starter.link.has_guest() => "this driver has none",
                _ => "the container was made without one: `replace` makes a new one",
            };
            return Err(no_guest(why));
        }
        let place = self.place(key(member, user));
        let mut has_waited = false;
        let _turn = loop {
            let (last, starts) = {
                let entry = lock(&place.entry);
                (entry.guest.clone(), entry.starts)
            };
            if let Some(guest) = last
                && guest.is_ready().await
            {
                return Ok(guest);
            }
            let turn = place.turn.lock().await;
            let entry = lock(&place.entry);
            match (&entry.guest, &entry.refusal) {
                _ if entry.starts == starts => break turn,
                (_, Some(error)) => return Err(error.clone()),
                // Its start began after this call did, so it has the accounts that the caller expects.
                (Some(guest), _) if has_waited => return Ok(guest.clone()),
                _ => has_waited = true,
            }
        };
        let started = self.starter.start(record, member, user).await;
        let mut entry = lock(&place.entry);
        entry.failures =
            if started.as_ref().is_err_and(is_no_guest) { entry.failures + 1 } else { 0 };
        (entry.guest, entry.refusal) = (started.clone().ok(), started.clone().err());
        (entry.starts, entry.last_start) = (entry.starts + 1, Some(Instant::now()));
        started
    }

    fn place(&self, key: Key) -> Arc<Place> {
        let mut places = lock(&self.places);
        if let Some(place) = places.get(&key) {
            return place.clone();
        }
        places.retain(|_, place| {
            let is_live = lock(&place.entry).guest.as_ref().is_some_and(|guest| !guest.is_spent());
            is_live || Arc::strong_count(place) > 1
        });
        places.entry(key).or_default().clone()
    }
}
