//! The deadline of `load_image`, on a backend that is slow to load.

use std::path::Path;
use std::time::Duration;

use futures::stream::BoxStream;
use sandbox_driver_api::*;
use sandbox_driver_core::backend::{
    Backend, ContainerConfig, Delivery, Label, Listed, Pong, RuntimeEvent, RuntimeInfo, Snapshot,
};
use sandbox_driver_core::{Driver, DriverConfig, Mode};
use tokio::time::{Instant, sleep};

const HOUR: Duration = Duration::from_secs(3600);

/// A runtime with no containers, which takes an hour over any archive.
struct Slow {
    /// When it stops answering.
    freezes: Instant,
}

#[async_trait]
impl Backend for Slow {
    fn name(&self) -> &str {
        "slow"
    }

    fn endpoint(&self) -> String {
        "slow".to_owned()
    }

    fn fields(&self) -> &[&str] {
        &[]
    }

    async fn info(&self) -> Result<RuntimeInfo> {
        Ok(RuntimeInfo::new("1", "slow"))
    }

    async fn ping(&self) -> Result<Pong> {
        if Instant::now() >= self.freezes {
            std::future::pending::<()>().await;
        }
        Ok(Pong::default())
    }

    async fn load_image(&self, _: &Path) -> Result<Vec<String>> {
        sleep(HOUR).await;
        Ok(Vec::new())
    }

    async fn create(&self, _: &ContainerConfig) -> Result<ContainerId> {
        Err(Error::unsupported("containers"))
    }

    async fn start(&self, _: &ContainerId) -> Result<()> {
        Err(Error::unsupported("containers"))
    }

    async fn signal(&self, _: &ContainerId, _: Signal) -> Result<Delivery> {
        Ok(Delivery::NotRunning)
    }

    async fn remove(&self, _: &ContainerId) -> Result<()> {
        Ok(())
    }

    async fn inspect(&self, _: &ContainerId) -> Result<Option<Snapshot>> {
        Ok(None)
    }

    async fn list(&self, _: Label<'_>) -> Result<Vec<Listed>> {
        Ok(Vec::new())
    }

    async fn events(&self, _: Label<'_>) -> Result<BoxStream<'static, Result<RuntimeEvent>>> {
        Ok(Box::pin(futures::stream::pending()))
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_gets_time_for_its_size_while_the_runtime_answers() {
    for (bytes, answers_for, failure) in [
        (1 << 30, HOUR * 2, None),
        (1 << 20, HOUR * 2, Some(ErrorKind::Timeout)),
        (1 << 30, HOUR / 2, Some(ErrorKind::Unreachable)),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let archive = folder.path().join("image.tar");
        std::fs::File::create(&archive).unwrap().set_len(bytes).unwrap();
        let mut config = DriverConfig::new(folder.path().join("state"));
        config.mode = Mode::OnDemand;
        let driver =
            Driver::open(Slow { freezes: Instant::now() + answers_for }, config).await.unwrap();
        let error = driver.load_image(&archive).await.err();
        assert_eq!(error.as_ref().map(Error::kind), failure);
        assert!(error.is_none_or(|error| error.is_outcome_unknown()));
    }
}
