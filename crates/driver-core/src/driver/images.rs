//! Pulling and loading images, and finding the login for a pull.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};
use sandbox_driver_api::{
    Capability, Credentials, Error, ErrorKind, ImageInfo, PullOptions, PullPolicy, Result,
    SandboxSpec, validate_image_name,
};

use super::engine::{Engine, in_time};
use crate::backend::{Reference, image_not_found};

/// The key under which `docker login` keeps the login at Docker Hub.
const HUB: &str = "https://index.docker.io/v1/";
/// The time that a load gets for each MiB, which is far more than a slow disk needs.
const LOAD_TIME_PER_MIB: Duration = Duration::from_secs(4);

impl Engine {
    /// A backend reports no progress of a load. So the deadline grows with the archive, and
    /// meanwhile the runtime must keep answering.
    pub(super) async fn load_image(&self, archive: &Path) -> Result<Vec<String>> {
        let unreadable =
            |why: String| Error::invalid(format!("cannot read {}: {why}", archive.display()));
        let file =
            tokio::fs::metadata(archive).await.map_err(|error| unreadable(error.to_string()))?;
        if file.is_dir() {
            return Err(unreadable("it is a folder".to_owned()));
        }
        self.verify_runtime().await?;
        let patience = self.config.operation_timeout;
        let mib = u32::try_from(file.len() >> 20).unwrap_or(u32::MAX);
        // A pipe has no size, and is as slow as its writer.
        let limit = if file.is_file() {
            patience * 2 + LOAD_TIME_PER_MIB * mib
        } else {
            crate::config::FOREVER
        };
        let silence = async {
            loop {
                tokio::time::sleep(patience).await;
                if let Err(error) = in_time(patience, self.backend.ping()).await {
                    return error.with_outcome_unknown();
                }
            }
        };
        tokio::select! {
            loaded = tokio::time::timeout(limit, self.backend.load_image(archive)) => loaded.unwrap_or_else(|_| {
                let message = format!("the runtime did not load {} within {limit:?}", archive.display());
                Err(Error::new(ErrorKind::Timeout, message).with_outcome_unknown())
            }),
            error = silence => Err(error),
        }
    }

    pub(super) async fn inspect_image(&self, image: &str) -> Result<ImageInfo> {
        self.require(Capability::Images, "inspecting images")?;
        validate_image_name(image)?;
        self.ask(self.backend.inspect_image(image)).await?.ok_or_else(|| image_not_found(image))
    }

    pub(super) async fn pull_image(
        &self,
        image: &str,
        mut options: PullOptions,
    ) -> Result<ImageInfo> {
        self.require(Capability::Images, "pulling images")?;
        validate_image_name(image)?;
        let name = Reference::new(image);
        if options.credentials.is_none() {
            options.credentials = self.login_at(name.registry()).await?;
        }
        let limit = self.config.pull_timeout;
        let pulled = tokio::time::timeout(limit, self.backend.pull_image(&name, &options)).await;
        let late =
            |_| Err(Error::new(ErrorKind::Timeout, format!("it took longer than {limit:?}")));
        pulled.unwrap_or_else(late).map_err(|error| {
            match error.kind() {
                ErrorKind::Runtime => Error::new(ErrorKind::Registry, error.message()),
                _ => error,
            }
            .context(format!("cannot pull {image}"))
        })?;
        self.inspect_image(name.as_str()).await
    }

    /// Pulls the images of a spec as its policy says.
    pub(super) async fn pull_for(&self, spec: &SandboxSpec) -> Result<()> {
        if spec.pull == PullPolicy::Never || self.require(Capability::Images, "").is_err() {
            return Ok(());
        }
        let anchor = spec
            .effective_anchor()
            .map(|anchor| anchor.image.unwrap_or_else(|| self.config.anchor_image.clone()));
        let images: BTreeSet<_> = spec.containers.iter().map(|c| &c.image).chain(&anchor).collect();
        for image in images {
            let present = self.ask(self.backend.inspect_image(image)).await?.is_some();
            if present && spec.pull != PullPolicy::Always {
                continue;
            }
            self.pull_image(image, PullOptions::default()).await.map_err(|error| {
                match error.kind() {
                    ErrorKind::Registry if !present => Error::new(
                        ErrorKind::ImageNotFound,
                        format!("the runtime has no image {image:?}, and {error}"),
                    ),
                    _ => error,
                }
            })?;
        }
        Ok(())
    }

    async fn login_at(&self, registry: &str) -> Result<Option<Credentials>> {
        if let Some(given) = self.config.credentials.get(registry) {
            return Ok(Some(given.clone()));
        }
        let usual = || {
            let folder = std::env::var_os("DOCKER_CONFIG").map(PathBuf::from);
            Some(
                folder.or_else(|| Some(std::env::home_dir()?.join(".docker")))?.join("config.json"),
            )
        };
        let Some(path) =
            self.config.docker_config.clone().or_else(usual).filter(|path| path.exists())
        else {
            return Ok(None);
        };
        let fault = |why: &str| {
            Error::invalid(format!(
                "cannot get the login at {registry} from {}: {why}",
                path.display()
            ))
        };
        let text =
            tokio::fs::read_to_string(&path).await.map_err(|error| fault(&error.to_string()))?;
        let server = if registry == "docker.io" { HUB } else { registry }.to_owned();
        // It may run a credential helper.
        let find = move || {
            docker_credential::get_credential_from_reader(
                text.trim_start_matches('\u{feff}').as_bytes(),
                &server,
            )
        };
        match tokio::task::spawn_blocking(find).await.map_err(|error| fault(&error.to_string()))? {
            Ok(DockerCredential::UsernamePassword(name, password)) => {
                Ok(Some(Credentials::new(name, password)))
            }
            Ok(DockerCredential::IdentityToken(_)) => {
                Err(fault("it is an identity token; give a password or access token"))
            }
            // A helper fails for a registry that it does not know, and its words may be secret.
            Err(Failure::NoCredentialConfigured | Failure::HelperFailure { .. }) => Ok(None),
            Err(error) => Err(fault(&error.to_string())),
        }
    }
}
