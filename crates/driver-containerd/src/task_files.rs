//! The files in the data folder that a task needs before it starts.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use sandbox_driver_api::{ContainerId, Result};
use tokio::fs;

use crate::data::{Data, file_error, private_folder};
use crate::logs;
use crate::network::names;
use crate::settings::Settings;

/// Makes the files that a container's spec mounts, as they are at each start.
pub(crate) async fn write(
    data: &Data,
    id: &ContainerId,
    settings: &Settings,
    hostname: &str,
    daemon: Option<u32>,
) -> Result<()> {
    let folder = data.container(id);
    let written = async {
        private_folder(&data.log(id)).await?;
        logs::prepare(&data.log(id))?;
        for (name, text) in [
            ("hostname", format!("{hostname}\n")),
            ("hosts", names::hosts(settings, hostname, &[]).await),
            ("resolv.conf", names::resolver(settings, daemon).await),
        ] {
            fs::write(folder.join(name), text).await?;
            fs::set_permissions(folder.join(name), Permissions::from_mode(0o644)).await?;
        }
        // The log helper mounts a tmpfs there.
        if settings.is_anchor { private_folder(&folder.join("shm")).await } else { Ok(()) }
    };
    written.await.map_err(|error| file_error(&folder, &error))
}
