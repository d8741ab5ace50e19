//! The records: in SQLite, which several processes share, and mirrored in memory for reading.
//!
//! A writer reads a record from the mirror, changes a copy, and commits it only if nobody else has
//! written that record since. Watchers hear of a change as it enters the mirror.
//!
//! The mirror starts empty, so that a call about one sandbox costs the same among thousands. A caller
//! first brings in what it reads, with [`Store::sync_named`] or [`Store::sync_all`].

mod cache;
mod db;
pub(crate) mod json;
mod notifier;
mod peers;
#[cfg(test)]
mod tests;
mod unreadable;

use std::path::Path;
use std::sync::{Arc, Mutex};

use cache::{Cache, Row};
pub(crate) use db::Durability;
use db::{Db, Wanted};
use peers::Peers;
#[cfg(feature = "memory")]
pub(crate) use peers::Volatile;
use sandbox_driver_api::{
    ContainerId, Error, ErrorKind, Exit, OwnerId, Result, SandboxId, WatchStream,
};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinError;
use unreadable::Unreadable;

use crate::lock;
use crate::model::Record;

/// How many threads may be at the database, or next in line for it.
const THREADS: usize = 4;

#[derive(Clone)]
pub(crate) struct Store(Arc<Shared>);

struct Shared {
    /// Always locked before `cache`, so that the mirror changes in the order of the commits.
    db: Arc<Mutex<Db>>,
    cache: Mutex<Cache>,
    turns: Arc<Semaphore>,
    peers: Peers,
    owner: OwnerId,
}

impl Store {
    /// Opens the store in a state folder. A new one gets `owner`, or a fresh one.
    pub(crate) async fn open(folder: &Path, owner: Option<OwnerId>) -> Result<Self> {
        let folder = folder.to_owned();
        off_thread(move || {
            let db = Db::open(&folder, owner.as_ref())?;
            Self::over(Arc::new(Mutex::new(db)), Peers::in_folder(folder)?)
        })
        .await
    }

    /// Opens a store that lives in memory and never blocks, as virtual time needs.
    #[cfg(feature = "memory")]
    pub(crate) fn open_volatile(state: &Arc<Volatile>) -> Result<Self> {
        Self::over(state.db.clone(), Peers::in_memory(state.clone()))
    }

    fn over(db: Arc<Mutex<Db>>, peers: Peers) -> Result<Self> {
        let owner = lock(&db).owner()?;
        let shared = Shared {
            db,
            cache: Mutex::default(),
            turns: Arc::new(Semaphore::new(THREADS)),
            peers,
            owner,
        };
        lock(&shared.cache).seq = lock(&shared.db).seq()?;
        Ok(Self(Arc::new(shared)))
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if self.0.peers.is_volatile() {
            return work(&self.0);
        }
        let shared = self.0.clone();
        off_thread(move || work(&shared)).await
    }

    /// The same for work on the database. A thousand deaths at once must not each hold a thread while they wait for it.
    async fn run_in_turn<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.clone();
        let ready = self.0.turns.clone().try_acquire_owned();
        let waits = ready.is_err();
        let run = async move {
            let turn = match ready {
                Ok(turn) => Ok(turn),
                Err(_) => store.0.turns.clone().acquire_owned().await,
            };
            store.run(move |shared| (work(shared), turn).0).await
        };
        // A caller that stopped polling would otherwise sit on the turn that it was given.
        if waits { tokio::spawn(run).await.map_err(broken_off)? } else { run.await }
    }

    pub(crate) fn owner(&self) -> &OwnerId {
        &self.0.owner
    }

    /// Fails with `NotFound`, or with `Store` if the record cannot be read.
    pub(crate) fn get(&self, id: &SandboxId) -> Result<Arc<Record>> {
        lock(&self.0.cache).row(id).map(|row| row.record.clone())
    }

    pub(crate) fn unreadable(&self, id: &SandboxId) -> Option<Unreadable> {
        lock(&self.0.cache).unreadable(id).cloned()
    }

    pub(crate) fn id_of(&self, name: &str) -> Option<SandboxId> {
        lock(&self.0.cache).id_of(name).cloned()
    }

    pub(crate) fn named(&self, name: &str) -> Option<Arc<Record>> {
        self.get(&self.id_of(name)?).ok()
    }

    /// Every sandbox, by name.
    pub(crate) fn ids(&self) -> Vec<SandboxId> {
        lock(&self.0.cache).ids().cloned().collect()
    }

    /// The sandboxes whose records can be read and fit, in any order.
    pub(crate) fn ids_where(&self, fits: impl Fn(&Record) -> bool) -> Vec<SandboxId> {
        lock(&self.0.cache)
            .records()
            .filter(|record| fits(record))
            .map(|record| record.id.clone())
            .collect()
    }

    /// Every record that can be read, by name.
    pub(crate) fn all(&self) -> Vec<Arc<Record>> {
        let cache = lock(&self.0.cache);
        cache.ids().filter_map(|id| Some(cache.row(id).ok()?.record.clone())).collect()
    }

    pub(crate) fn with_container(&self, container: &ContainerId) -> Option<SandboxId> {
        lock(&self.0.cache).with_container(container)
    }

    /// Wakes on any change of the mirror.
    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        lock(&self.0.cache).changes()
    }

    /// The current statuses, `Synced`, and then every change: of every sandbox, or of one name.
    pub(crate) fn subscribe(&self, name: Option<String>) -> WatchStream {
        lock(&self.0.cache).subscribe(name)
    }

    /// Brings in what other processes have written.
    pub(crate) async fn sync(&self) -> Result<()> {
        self.bring_in(None).await
    }

    /// The same, and the record of this name.
    pub(crate) async fn sync_named(&self, name: &str) -> Result<()> {
        self.bring_in(Some(Wanted::Named(name.to_owned()))).await
    }

    /// The same, and every record.
    pub(crate) async fn sync_all(&self) -> Result<()> {
        self.bring_in(Some(Wanted::All)).await
    }

    async fn bring_in(&self, wanted: Option<Wanted>) -> Result<()> {
        // There is seldom anything new, and asking is cheaper than waking a thread.
        if let Ok(db) = self.0.db.try_lock()
            && let Ok(seq) = db.without_waiting(|| db.seq())
            && let cache = lock(&self.0.cache)
            && cache.seq == seq
            && !wanted.iter().any(|wanted| cache.may_lack(wanted))
        {
            return Ok(());
        }
        self.run_in_turn(move |shared| match &wanted {
            Some(wanted) => shared.bring_in(&lock(&shared.db), wanted),
            None => shared.catch_up(&lock(&shared.db)),
        })
        .await
    }

    /// Waits until other processes may have written, and returns the records that they changed.
    pub(crate) async fn foreign_changes(&self) -> Result<Vec<SandboxId>> {
        self.0.peers.pause().await;
        let synced = self.sync().await;
        let mut cache = lock(&self.0.cache);
        cache.set_failure(synced.clone().err());
        synced.map(|()| cache.take_foreign())
    }

    /// Adds a record under a name that must be free.
    pub(crate) async fn insert(&self, record: Record) -> Result<()> {
        self.run_in_turn(move |shared| shared.insert(record)).await
    }

    /// Changes a record. `change` runs again whenever another writer gets in between.
    ///
    /// An observation that cannot be written is still shown to this process, with the error: a
    /// full disk must not hide a death.
    pub(crate) async fn update<T>(
        &self,
        id: &SandboxId,
        durability: Durability,
        mut change: impl FnMut(&mut Record) -> Result<T>,
    ) -> Result<(T, Arc<Record>)> {
        loop {
            let before = lock(&self.0.cache).row(id).cloned()?;
            let mut record = Record::clone(&before.record);
            let value = change(&mut record)?;
            if before.saved && record == *before.record {
                return Ok((value, before.record));
            }
            let record = Arc::new(record);
            let after = record.clone();
            if self.run_in_turn(move |shared| shared.replace(&before, after, durability)).await? {
                return Ok((value, record));
            }
        }
    }

    /// Commits an observation on the caller's own thread, unless that would have to wait for another
    /// writer or fails. Waking a second thread takes as long as the commit.
    pub(crate) fn try_update(&self, id: &SandboxId, change: impl FnOnce(&mut Record)) {
        let Ok(db) = self.0.db.try_lock() else { return };
        let Ok(before) = lock(&self.0.cache).row(id).cloned() else { return };
        let mut record = Record::clone(&before.record);
        change(&mut record);
        if record.status != before.record.status {
            let write = || self.0.write(&db, &before, &Arc::new(record), Durability::Observation);
            if let Err(error) = db.without_waiting(write) {
                tracing::debug!(%error, "an observation is left to the next commit");
            }
        }
    }

    /// Removes a record and its history, if `token` still holds its lease.
    pub(crate) async fn remove(&self, id: &SandboxId, token: u64) -> Result<bool> {
        let id = id.clone();
        self.run_in_turn(move |shared| {
            let removed = shared.commit(&lock(&shared.db), Durability::Intent, |db, seq| {
                let lease =
                    lock(&shared.cache).row(&id).ok().and_then(|row| row.record.lease.clone());
                if lease.is_none_or(|lease| lease.token != token) {
                    return Ok(None);
                }
                db.remove(seq, &id)?;
                Ok(Some(|cache: &mut Cache| cache.remove(&id)))
            })?;
            if removed {
                shared.scrub();
            }
            Ok(removed)
        })
        .await
    }

    /// Whether this store once had the sandbox and deleted it.
    pub(crate) async fn was_deleted(&self, id: &SandboxId) -> Result<bool> {
        let id = id.clone();
        self.run_in_turn(move |shared| lock(&shared.db).was_deleted(&id)).await
    }

    pub(crate) async fn history(&self, id: &SandboxId) -> Result<Vec<Exit>> {
        let id = id.clone();
        self.run_in_turn(move |shared| lock(&shared.db).history(&id)).await
    }

    /// The description of the runtime that the store is bound to, as JSON.
    pub(crate) async fn runtime(&self) -> Result<Option<String>> {
        self.run_in_turn(|shared| lock(&shared.db).runtime()).await
    }

    /// Stores that description, unless another process has changed it from `before`.
    pub(crate) async fn set_runtime(&self, before: Option<String>, after: String) -> Result<bool> {
        self.run_in_turn(move |shared| lock(&shared.db).set_runtime(before.as_deref(), &after))
            .await
    }

    /// The name under which this driver holds leases. Others can tell when it is gone.
    pub(crate) async fn holder(&self) -> Result<String> {
        match self.0.peers.own_holder() {
            Some(own) => Ok(own.to_owned()),
            None => self.run(|shared| shared.peers.enlist()).await,
        }
    }

    pub(crate) async fn is_present(&self, holder: &str) -> Result<bool> {
        if self.0.peers.own_holder() == Some(holder) {
            return Ok(true);
        }
        let holder = holder.to_owned();
        self.run(move |shared| shared.peers.is_present(&holder)).await
    }

    /// Tells other drivers that this one watches. From here on the mirror has every record.
    pub(crate) async fn announce_watcher(&self) -> Result<()> {
        self.sync_all().await?;
        lock(&self.0.cache).take_foreign();
        self.run(|shared| shared.peers.announce_watcher()).await
    }

    pub(crate) async fn has_watcher(&self) -> Result<bool> {
        self.run(|shared| shared.peers.has_watcher()).await
    }

    /// Tells every driver that a supervisor is at work, until the result is dropped.
    pub(crate) async fn announce_supervisor(&self) -> Result<Box<dyn Send + Sync>> {
        self.run(|shared| shared.peers.announce_supervisor()).await
    }

    pub(crate) async fn has_supervisor(&self) -> Result<bool> {
        self.run(|shared| shared.peers.has_supervisor()).await
    }

    /// Gives up every lease and ends every watch.
    pub(crate) fn close(&self) {
        self.0.peers.leave();
        lock(&self.0.cache).close();
    }
}

impl Shared {
    fn catch_up(&self, db: &Db) -> Result<()> {
        let since = lock(&self.cache).seq;
        if let Some(changes) = db.changes_since(since)? {
            lock(&self.cache).apply(changes);
        }
        Ok(())
    }

    fn bring_in(&self, db: &Db, wanted: &Wanted) -> Result<()> {
        let _snapshot = db.snapshot()?;
        self.catch_up(db)?;
        if lock(&self.cache).may_lack(wanted) {
            let records = db.records(wanted)?;
            lock(&self.cache).fill(wanted, records);
        }
        Ok(())
    }

    /// Runs `write` in a transaction with the mirror up to date. It returns how to change the
    /// mirror after the commit, or `None` to roll back.
    fn commit<M: FnOnce(&mut Cache)>(
        &self,
        db: &Db,
        durability: Durability,
        write: impl FnOnce(&Db, i64) -> Result<Option<M>>,
    ) -> Result<bool> {
        let transaction = db.begin(durability)?;
        self.catch_up(db)?;
        let seq = lock(&self.cache).seq + 1;
        let Some(mirror) = write(db, seq)? else { return Ok(false) };
        db.commit(transaction, seq)?;
        let mut cache = lock(&self.cache);
        cache.seq = seq;
        mirror(&mut cache);
        drop(cache);
        self.peers.wrote();
        Ok(true)
    }

    /// Wipes the secrets of a spec that is gone. The change itself stands, whatever comes of this.
    fn scrub(&self) {
        if let Err(error) = lock(&self.db).scrub() {
            tracing::warn!(%error, "a deleted spec stays on disk until the next deletion");
        }
    }

    /// A record that takes the place of its own unreadable one goes on from that one's last run.
    fn insert(&self, mut record: Record) -> Result<()> {
        let inserted = self.commit(&lock(&self.db), Durability::Intent, |db, seq| {
            self.bring_in(db, &Wanted::Named(record.name().to_owned()))?;
            self.bring_in(db, &Wanted::WithId(record.id.clone()))?;
            let cache = lock(&self.cache);
            let earlier = match (cache.id_of(record.name()), cache.unreadable(&record.id)) {
                (None, None) => None,
                (Some(id), Some(row)) if *id == record.id => Some(row.clone()),
                _ => {
                    let message = format!("there is already a sandbox named {:?}", record.name());
                    return Err(Error::new(ErrorKind::AlreadyExists, message));
                }
            };
            drop(cache);
            if let Some(earlier) = earlier {
                record.status.clone_from(&earlier.placeholder.status);
                if earlier.is_damaged {
                    record.skip_revisions(seq.cast_unsigned());
                }
                // A lease that the writer still holds must not share its token with the next.
                record.serial = record.serial.max(earlier.placeholder.serial);
                (record.run, record.exit) = db.last_run(&record.id)?;
            }
            let is_plain = db.put(seq, &record, true)?;
            db.put_exits(&record)?;
            let row = Row { record: Arc::new(record), saved: true, is_plain };
            Ok(Some(move |cache: &mut Cache| cache.put(row)))
        });
        inserted.map(drop)
    }

    /// Commits a record, unless another writer has changed it since `before`.
    fn write(
        &self,
        db: &Db,
        before: &Row,
        after: &Arc<Record>,
        durability: Durability,
    ) -> Result<bool> {
        self.commit(db, durability, |db, seq| {
            if !lock(&self.cache).still_has(before) {
                return Ok(None);
            }
            let old = &before.record;
            let ended = (&old.exit, &old.last_exit) != (&after.exit, &after.last_exit);
            let is_plain = db.put(seq, after, before.is_plain)?;
            if ended || !before.saved {
                db.put_exits(after)?;
            }
            let row = Row { record: after.clone(), saved: true, is_plain };
            Ok(Some(move |cache: &mut Cache| cache.put(row)))
        })
    }

    fn replace(&self, before: &Row, after: Arc<Record>, durability: Durability) -> Result<bool> {
        let db = lock(&self.db);
        let committed = self.write(&db, before, &after, durability);
        if matches!(committed, Ok(true)) {
            let seq = lock(&self.cache).seq;
            db.checkpoint_if_due(seq);
        }
        drop(db);
        // The end of a replace drops one of two specs.
        if matches!(committed, Ok(true)) && before.record.swap().is_some() && after.swap().is_none()
        {
            self.scrub();
        }
        let mut cache = lock(&self.cache);
        if committed.is_err() && durability == Durability::Observation && cache.still_has(before) {
            cache.put(Row { record: after, saved: false, ..*before });
        }
        committed
    }
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(broken_off)?
}

fn broken_off(error: JoinError) -> Error {
    Error::new(ErrorKind::Store, format!("a store call broke off: {error}"))
}
