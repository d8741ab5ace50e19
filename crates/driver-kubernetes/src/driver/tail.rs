//! Keeping the last lines of a Pod's log, which goes with its containers whatever holds the Pod.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use sandbox_driver_api::{Error, Result};
use sandbox_driver_core::parts::Excerpt;
use serde::de::IgnoredAny;
use tokio_util::task::AbortOnDropHandle;

use crate::cluster::{Api, Kind};
use crate::lock;
use crate::model::{Attempt, Stage};
use crate::objects::{Stored, log_name, log_secret};

const LINES: u32 = 1000;
/// For all of a Pod's containers together.
const BYTES: usize = 256 << 10;
/// The runtime closes a log before it reports the end, so by then the rest is all but there.
const LAST_LINES: Duration = Duration::from_millis(150);
/// How long a stop is put off for a kubelet that is slow to open a log.
const OPENING: Duration = Duration::from_secs(2);
/// How often a write is tried before the Pod is let go without it.
const MOST_TRIES: u8 = 10;

/// The end of the log of a sandbox's latest Pod.
#[derive(Default)]
pub(super) struct Tail {
    pod: String,
    readers: Vec<Reader>,
    is_open: bool,
    tries: u8,
    /// What is left to store, once the logs have been read to their ends.
    unsaved: Option<Vec<(String, Vec<u8>)>>,
}

struct Reader {
    container: String,
    said: Arc<Mutex<Excerpt>>,
    task: AbortOnDropHandle<()>,
}

impl Tail {
    fn of(&mut self, attempt: &Attempt) -> &mut Self {
        if self.pod != attempt.pod {
            *self = Self { pod: attempt.pod.clone(), ..Self::default() };
        }
        self
    }

    /// Whether there are lines to save, or logs open that may give some.
    pub(super) fn has_more(&mut self, attempt: &Attempt) -> bool {
        !self.of(attempt).readers.is_empty() || self.unsaved.iter().any(|logs| !logs.is_empty())
    }

    /// Opens the log of each container that has started. One that is open can still be read after
    /// the kubelet has removed it, which it does as soon as a deleted Pod has ended.
    pub(super) async fn open(&mut self, api: &Api, attempt: &Attempt) {
        if std::mem::replace(&mut self.of(attempt).is_open, true) {
            return;
        }
        let started = attempt.tasks.iter().zip(&attempt.generation.workloads);
        let started: Vec<_> = started
            .filter(|(task, _)| matches!(task.stage, Stage::Running | Stage::Ended))
            .collect();
        let room = BYTES / started.len().max(1);
        let query = [("tailLines", LINES.to_string()), ("follow", attempt.is_active().to_string())];
        let opening = started.iter().map(|(_, own)| {
            tokio::time::timeout(OPENING, api.log((&attempt.pod, &own.container), &query))
        });
        let opened = join_all(Vec::from_iter(opening)).await;
        for ((_, workload), log) in started.iter().zip(opened) {
            let Ok(Ok(mut log)) = log else { continue };
            let said = Arc::new(Mutex::new(Excerpt::new(room)));
            let filled = said.clone();
            let task = tokio::spawn(async move {
                while let Some(Ok(bytes)) = log.next().await {
                    lock(&filled).push(&bytes);
                }
            });
            self.readers.push(Reader {
                container: workload.container.clone(),
                said,
                task: AbortOnDropHandle::new(task),
            });
        }
    }

    /// Stores the end of the log of a Pod whose tasks have ended, once.
    pub(super) async fn save(
        &mut self,
        api: &Api,
        owner: &Stored,
        attempt: &Attempt,
    ) -> Result<()> {
        if self.of(attempt).unsaved.is_none() {
            self.unsaved = Some(self.gather(api, attempt).await);
        }
        let Some(logs) = self.unsaved.clone().filter(|logs| !logs.is_empty()) else {
            return Ok(());
        };
        let secret = log_secret(owner, &attempt.pod, logs);
        let stored = async {
            if !api.ensure(Kind::Secret, &secret).await? {
                api.update::<IgnoredAny>(Kind::Secret, &log_name(&owner.record.id), &secret)
                    .await?;
            }
            Result::<_>::Ok(())
        };
        let stored = stored.await;
        self.tries += 1;
        if self.tries == MOST_TRIES || !stored.as_ref().is_err_and(Error::is_retryable) {
            self.unsaved = Some(Vec::new());
        }
        stored
    }

    /// The last lines of each container.
    async fn gather(&mut self, api: &Api, attempt: &Attempt) -> Vec<(String, Vec<u8>)> {
        let patience = if self.is_open { LAST_LINES } else { OPENING };
        self.open(api, attempt).await;
        let mut readers = std::mem::take(&mut self.readers);
        let _ = tokio::time::timeout(
            patience,
            join_all(readers.iter_mut().map(|reader| &mut reader.task)),
        )
        .await;
        let logs = readers
            .into_iter()
            .map(|reader| (reader.container, lock(&reader.said).whole_lines().to_vec()));
        // For a log that is gone, the kubelet answers 200 and an excuse, with no time before it.
        logs.filter(|(_, log)| log.first().is_some_and(u8::is_ascii_digit)).collect()
    }
}
