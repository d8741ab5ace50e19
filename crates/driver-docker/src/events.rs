//! Following and replaying events. Their bounds are times on the daemon's clock.

use bollard::query_parameters::EventsOptions;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use jiff::{SignedDuration, Timestamp};
use sandbox_driver_api::{ContainerId, Error, Result};
use sandbox_driver_core::backend::{self, Backend, Label, RuntimeEvent};

use crate::client::filter;
use crate::{DockerBackend, facts};

type Events = BoxStream<'static, Result<RuntimeEvent>>;

impl DockerBackend {
    pub(crate) async fn follow_events(&self, (key, value): Label<'_>) -> Result<Events> {
        // bollard connects on the first poll, so `since` has to cover the time until then.
        let since = unix_time(self.daemon_time().await? - SignedDuration::from_secs(1));
        let filters = filter("label", format!("{key}={value}"));
        self.read_events(EventsOptions { since, until: None, filters }).await
    }

    /// An `until` behind the daemon's clock would cut off the last events, and one ahead of it
    /// would hold the reply open until that time.
    pub(crate) async fn replay_events(&self, id: &ContainerId) -> Result<Vec<RuntimeEvent>> {
        let (since, until) = (Some("1".to_owned()), unix_time(self.daemon_time().await?));
        let options = EventsOptions { since, until, filters: filter("container", id.to_string()) };
        let events: Vec<RuntimeEvent> = self.read_events(options).await?.try_collect().await?;
        Ok(events.into_iter().filter(|event| event.container == *id).collect())
    }

    /// A daemon that is a process of this host has this clock. Any other is asked, which is slower.
    async fn daemon_time(&self) -> Result<Timestamp> {
        if self.serving_process().await.is_some() {
            return Ok(Timestamp::now());
        }
        let system = self.client().await?.info().await.map_err(|e| self.error(e))?;
        let time = system.system_time.as_deref().map(backend::parse_time).transpose()?.flatten();
        time.ok_or_else(|| Error::runtime("Docker's reply makes no sense: it has no time"))
    }

    async fn read_events(&self, options: EventsOptions) -> Result<Events> {
        let backend = self.clone();
        let events = self.client().await?.events(Some(options)).map_err(move |e| backend.error(e));
        Ok(events.try_filter_map(|event| std::future::ready(Ok(facts::event(event)))).boxed())
    }
}

fn unix_time(at: Timestamp) -> Option<String> {
    Some(format!("{}.{:09}", at.as_second(), at.subsec_nanosecond()))
}
