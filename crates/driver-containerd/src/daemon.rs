//! What every call needs: the daemon's client, its options and its data folder.

use std::path::Path;

use sandbox_driver_api::Result;
use tokio::sync::OnceCell;

use crate::ContainerdOptions;
use crate::client::Client;
use crate::data::Data;

/// The [`Backend`](sandbox_driver_core::backend::Backend) for a containerd daemon on this host.
#[derive(Debug)]
pub struct ContainerdBackend {
    pub(crate) options: ContainerdOptions,
    pub(crate) client: Client,
    data: OnceCell<Data>,
}

impl ContainerdBackend {
    /// A backend that connects on first use. It must be made inside a Tokio runtime.
    pub fn new(options: ContainerdOptions) -> Result<Self> {
        let client = Client::new(&options.socket, &options.namespace)?;
        Ok(Self { options, client, data: OnceCell::new() })
    }

    /// The folder that has this namespace's logs and volumes. It may have to ask containerd.
    pub async fn data_dir(&self) -> Result<&Path> {
        Ok(&self.data().await?.0)
    }

    pub(crate) async fn data(&self) -> Result<&Data> {
        self.data.get_or_try_init(|| Data::locate(&self.client, &self.options)).await
    }
}
