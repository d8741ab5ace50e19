//! Pulling and loading images.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use sandbox_driver_api::{
    Capability, Error, ErrorKind, ImageInfo, PullOptions, PullPolicy, Result, SandboxSpec,
    validate_image_name,
};

use super::logins::{self, Login};
use crate::DriverConfig;
use crate::backend::{Reference, image_not_found};
use crate::driver::link::Link;
use crate::model::deadlines::LOAD_TIME_PER_MIB;
use crate::timeout::in_time;
use crate::{archive, load};

/// Pulls, loads and describes images.
#[derive(Clone)]
pub(crate) struct Images {
    link: Arc<Link>,
    config: Arc<DriverConfig>,
}

impl Images {
    pub(crate) fn new(link: Arc<Link>, config: Arc<DriverConfig>) -> Self {
        Self { link, config }
    }

    pub(crate) async fn load(&self, given: &Path) -> Result<Vec<String>> {
        self.link.verify().await?;
        let (path, is_checked) = (given.to_owned(), self.link.backend().wants_plain_archives());
        let prepare = move || {
            let prepared = if is_checked { load::prepare(&path) } else { load::as_it_is(&path) };
            prepared.map_err(|error| Error::invalid(error.to_string()))
        };
        let loaded = async { self.load_prepared(archive::on_thread(prepare).await?).await };
        loaded.await.map_err(|error| error.context(format!("cannot load {}", given.display())))
    }

    /// A backend reports no progress of a load. So the deadline grows with the archive, and
    /// meanwhile the runtime must keep answering.
    async fn load_prepared(&self, archive: load::Prepared) -> Result<Vec<String>> {
        let timeout = self.config.operation_timeout;
        // A pipe has no size, and is as slow as its writer.
        let limit = archive.bytes.map_or(crate::config::FOREVER, |bytes| {
            timeout * 2 + LOAD_TIME_PER_MIB * u32::try_from(bytes >> 20).unwrap_or(u32::MAX)
        });
        let silence = async {
            loop {
                tokio::time::sleep(timeout).await;
                if let Err(error) = in_time(timeout, self.link.backend().ping()).await {
                    return error.with_outcome_unknown();
                }
            }
        };
        tokio::select! {
            loaded = tokio::time::timeout(limit, self.link.backend().load_image(&archive.path)) => loaded.unwrap_or_else(|_| {
                let message = format!("the runtime did not load it within {limit:?}");
                Err(Error::new(ErrorKind::Timeout, message).with_outcome_unknown())
            }),
            error = silence => Err(error),
        }
    }

    pub(crate) async fn inspect(&self, image: &str) -> Result<ImageInfo> {
        self.link.require(Capability::Images, "inspecting images")?;
        validate_image_name(image)?;
        self.link
            .query(self.link.backend().inspect_image(image))
            .await?
            .ok_or_else(|| image_not_found(image))
    }

    pub(crate) async fn pull(&self, image: &str, mut options: PullOptions) -> Result<ImageInfo> {
        self.link.require(Capability::Images, "pulling images")?;
        validate_image_name(image)?;
        let name = Reference::new(image);
        let Login { credentials, fault } = match options.credentials.take() {
            None => self.login_at(name.registry()).await,
            credentials => Login { credentials, fault: None },
        };
        options.credentials = credentials;
        fault.iter().for_each(|fault| tracing::info!(image, fault, "the pull may lack its login"));
        let limit = self.config.pull_timeout;
        let pulled =
            tokio::time::timeout(limit, self.link.backend().pull_image(&name, &options)).await;
        let late =
            |_| Err(Error::new(ErrorKind::Timeout, format!("it took longer than {limit:?}")));
        pulled.unwrap_or_else(late).map_err(|error| {
            let fault = fault.map(|fault| format!("; and {fault}")).unwrap_or_default();
            match error.kind() {
                ErrorKind::Runtime => Error::new(ErrorKind::Registry, format!("{error}{fault}")),
                _ => error,
            }
            .context(format!("cannot pull {image}"))
        })?;
        self.inspect(name.as_str()).await
    }

    /// Pulls the images of a spec as its policy says.
    pub(crate) async fn pull_for(&self, spec: &SandboxSpec) -> Result<()> {
        if spec.pull == PullPolicy::Never || !self.link.can(Capability::Images) {
            return Ok(());
        }
        let anchor = spec
            .effective_anchor()
            .map(|anchor| anchor.image.unwrap_or_else(|| self.config.anchor_image.clone()));
        let images: BTreeSet<_> = spec.containers.iter().map(|c| &c.image).chain(&anchor).collect();
        for image in images {
            let present =
                self.link.query(self.link.backend().inspect_image(image)).await?.is_some();
            if present && spec.pull != PullPolicy::Always {
                continue;
            }
            self.pull(image, PullOptions::default()).await.map_err(|error| match error.kind() {
                ErrorKind::Registry if !present => Error::new(
                    ErrorKind::ImageNotFound,
                    format!("the runtime has no image {image:?}, and {error}"),
                ),
                _ => error,
            })?;
        }
        Ok(())
    }

    async fn login_at(&self, registry: &str) -> Login {
        let credentials = self.config.credentials.get(registry).cloned();
        match self.config.docker_config.clone().or_else(logins::usual_config) {
            Some(path) if credentials.is_none() => {
                logins::find(&path, registry, self.config.operation_timeout).await
            }
            _ => Login { credentials, fault: None },
        }
    }
}
