//! The connections to guests: one for each task and user, made on first use.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use sandbox_driver_api::{DetachedCommand, Error, ErrorKind, Result};
use tokio::time::Instant;

use crate::connection::Guest;
use crate::detached::user_of;
use crate::errors::{is_no_guest, needs_new_guest};

/// After this many failed starts in a row, commands go straight to the runtime for a while. A
/// container of another architecture would else pay for them each time.
const MOST_FAILURES: u32 = 3;
/// What kept a guest from starting may pass, as a full limit on pids does.
const RETRY: Duration = Duration::from_secs(5);
/// A workload can make the ids of detached commands up, and each user among them costs an exec.
const MOST_USERS: usize = 32;

/// How a driver starts a guest beside one task.
#[async_trait]
pub trait Starter: Send + Sync {
    /// Starts one as this `USER[:GROUP]`, or as the container's own. Where none can run, the error
    /// is that of [`no_guest`](crate::no_guest).
    async fn start(&self, user: Option<&str>) -> Result<Guest>;
}

/// A task, and a user.
type Key = (String, Option<String>);

#[derive(Debug, Default)]
struct Entry {
    guest: Option<Guest>,
    failures: u32,
    last_start: Option<Instant>,
    /// The last start's error, for the callers who waited for that start.
    refusal: Option<Error>,
    /// Rises with each start that is over.
    starts: u64,
}

#[derive(Debug, Default)]
struct Place {
    entry: Mutex<Entry>,
    /// Held by the one caller who starts the guest.
    turn: tokio::sync::Mutex<()>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// All of a driver's guests. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Pool(Arc<Mutex<HashMap<Key, Arc<Place>>>>);

impl Pool {
    /// The guests of one task. No other task, earlier or later, may have the same name.
    pub fn of<S: Starter>(&self, task: String, starter: S) -> Guests<S> {
        Guests { pool: self.clone(), task, starter }
    }

    /// The guests that a task has had most recently, fit for a call or not.
    pub fn started(&self, task: &str) -> Vec<Guest> {
        let places = lock(&self.0);
        let own = places.iter().filter(|((own, _), _)| own == task);
        own.filter_map(|(_, place)| lock(&place.entry).guest.clone()).collect()
    }

    fn place(&self, key: Key) -> Arc<Place> {
        let mut places = lock(&self.0);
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

/// The guests of one task.
#[derive(Clone, Debug)]
pub struct Guests<S> {
    pool: Pool,
    task: String,
    starter: S,
}

impl<S: Starter> Guests<S> {
    fn key(&self, user: Option<&str>) -> Key {
        (self.task.clone(), user.map(String::from))
    }

    fn existing(&self, user: Option<&str>) -> Option<Arc<Place>> {
        lock(&self.pool.0).get(&self.key(user)).cloned()
    }

    /// Whether a command should try the guest before the runtime.
    pub fn is_worth_trying(&self, user: Option<&str>) -> bool {
        let is_hopeless = |entry: &Entry| {
            entry.failures >= MOST_FAILURES
                && entry.last_start.is_some_and(|at| at.elapsed() < RETRY)
        };
        self.existing(user).is_none_or(|place| !is_hopeless(&lock(&place.entry)))
    }

    /// Makes a call as `user`, or as the container's own.
    pub async fn call<T, F: Future<Output = Result<T>>>(
        &self,
        user: Option<&str>,
        call: impl Fn(Guest) -> F,
    ) -> Result<T> {
        let place = self.existing(user);
        let first = match place.and_then(|place| lock(&place.entry).guest.as_ref()?.unchecked()) {
            Some(guest) => guest,
            None => self.guest(user).await?,
        };
        match call(first).await {
            Err(error) if needs_new_guest(&error) => call(self.guest(user).await?).await,
            done => done,
        }
    }

    /// A guest that is fit for one call, and will not decline it.
    pub async fn guest(&self, user: Option<&str>) -> Result<Guest> {
        let place = self.pool.place(self.key(user));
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
        let started = self.starter.start(user).await;
        let mut entry = lock(&place.entry);
        entry.failures =
            if started.as_ref().is_err_and(is_no_guest) { entry.failures + 1 } else { 0 };
        (entry.guest, entry.refusal) = (started.clone().ok(), started.clone().err());
        (entry.starts, entry.last_start) = (entry.starts + 1, Some(Instant::now()));
        started
    }

    /// Makes a call about a detached command, through a guest of that command's user.
    pub async fn about_command<T, F: Future<Output = Result<T>>>(
        &self,
        id: &str,
        call: impl Fn(Guest) -> F,
    ) -> Result<T> {
        let own = self.call(None, async |guest: Guest| Ok(guest.uid())).await?;
        let user = Some(user_of(id)?).filter(|user| *user != own).map(|user| user.to_string());
        self.call(user.as_deref(), call).await
    }

    /// The detached commands of every user, oldest first. Describing them may take this long.
    pub async fn list_commands(&self, timeout: Duration) -> Result<Vec<DetachedCommand>> {
        let ids = self.call(None, |guest| async move { guest.command_ids().await }).await?;
        if ids.iter().flat_map(|id| user_of(id)).collect::<BTreeSet<_>>().len() > MOST_USERS {
            let message = format!("it has detached commands of more than {MOST_USERS} users");
            return Err(Error::runtime(message));
        }
        let mut commands = Vec::new();
        let describe_all = async {
            for id in &ids {
                let describe = |guest: Guest| async move { guest.describe_command(id).await };
                match self.about_command(id, describe).await {
                    // It has been removed meanwhile.
                    Err(error) if error.kind() == ErrorKind::CommandNotFound => {}
                    described => commands.push(described?),
                }
            }
            Ok(())
        };
        tokio::time::timeout(timeout, describe_all).await.unwrap_or_else(|_| {
            let message = format!("its commands could not be listed within {timeout:?}");
            Err(Error::new(ErrorKind::Unreachable, message))
        })?;
        commands.sort_by_key(|command| (command.started_at, command.pid));
        Ok(commands)
    }
}
