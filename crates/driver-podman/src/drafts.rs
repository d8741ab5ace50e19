//! Containers that are made for a moment, for what Podman does only through one.

use sandbox_driver_api::{ContainerId, Result};
use sandbox_driver_core::archive::{self, Entry, Kind};
use sandbox_driver_core::backend::{self, Backend, ContainerConfig, Labels};
use serde_json::{Value, json};

use crate::create::{self, Created};
use crate::{PodmanBackend, facts};

/// Podman's own init, which it can put in any container. With `-P` it only waits.
const PAUSE: [&str; 2] = ["/run/podman-init", "-P"];

impl PodmanBackend {
    /// Makes a draft on behalf of the container with these labels. `own` adds to the request.
    pub(crate) async fn create_draft(
        &self,
        image: &str,
        of: &Labels,
        own: Value,
    ) -> Result<ContainerId> {
        let mut request = json!({
            "image": image,
            "labels": backend::draft_labels(of),
            "entrypoint": PAUSE,
            "command": [],
            "user": "0:0",
            "work_dir": "/",
            "cap_drop": ["ALL"],
            "no_new_privileges": true,
            // A label of its own would keep it from the other container's volumes.
            "selinux_opts": ["disable"],
            "netns": {"nsmode": "none"},
            "image_volume_mode": "ignore",
            "log_configuration": {"driver": "none"},
            "healthconfig": {"Test": ["NONE"]},
            "systemd": "false",
        });
        for (key, value) in own.as_object().into_iter().flatten() {
            request[key] = value.clone();
        }
        let created = self.api.post("/containers/create").json(&request).accepted().await?;
        Ok(created.json::<Created>().await?.id)
    }

    /// Has Podman fill the volumes of a container that has never started, as it would at the start.
    /// A copy before that would find them empty, or keep them from ever being filled.
    pub(crate) async fn fill_volumes(&self, container: &facts::Container) -> Result<()> {
        let mut volumes = Vec::new();
        for mount in container.mounts().filter(|mount| !mount.name.is_empty()) {
            if self.volume(&mount.name).await?.is_some_and(|volume| volume.needs_copy_up) {
                volumes.push(json!({"Name": mount.name, "Dest": mount.destination}));
            }
        }
        if volumes.is_empty() {
            return Ok(());
        }
        let own = json!({"volumes": volumes, "user": container.user(), "init": true});
        let draft = self.create_draft(&container.image, &container.labels(), own).await?;
        let filled = self.api.post(&format!("/containers/{draft}/init")).accepted().await;
        filled.and(self.remove(&draft).await)
    }

    /// A file without a name, and its path for Podman, if that means the same there as here.
    #[cfg(target_os = "linux")]
    async fn in_own_memory(&self, profile: &Value) -> Option<(std::fs::File, String)> {
        use std::os::fd::AsRawFd;

        let theirs =
            std::fs::read_link(format!("/proc/{}/ns/pid", self.daemon_pid().await?)).ok()?;
        std::fs::read_link("/proc/self/ns/pid").ok().filter(|own| *own == theirs)?;
        let file =
            rustix::fs::memfd_create("seccomp.json", rustix::fs::MemfdFlags::CLOEXEC).ok()?;
        let mut file = std::fs::File::from(file);
        std::io::Write::write_all(&mut file, profile.to_string().as_bytes()).ok()?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        Some((file, path))
    }

    #[cfg(not(target_os = "linux"))]
    async fn in_own_memory(&self, _: &Value) -> Option<(std::fs::File, String)> {
        None
    }

    /// Makes a container with a seccomp profile. Podman takes only a path, and reads the file as it
    /// makes the container. So the profile is put on its host meanwhile: in this process's memory if
    /// Podman can open that, and else in a draft's volume.
    pub(crate) async fn create_with_profile(
        &self,
        config: &ContainerConfig,
        profile: Value,
    ) -> Result<Created> {
        const FOLDER: &str = "/.sandbox-profile";
        if let Some((_open, path)) = self.in_own_memory(&profile).await {
            match create::send(&self.api, config, Some(path.clone())).await {
                Err(error) if error.message().contains(&path) => {}
                created => return created,
            }
        }
        let own = json!({"volumes": [{"Name": "", "Dest": FOLDER}]});
        let draft = self.create_draft(config.image(), &config.labels, own).await;
        let draft = draft.map_err(|error| create::explain(config, error))?;
        let created = async {
            let text = profile.to_string();
            let file = Entry::new("seccomp.json", Kind::File(text.len() as u64), 0o644);
            let archive = archive::produce(move |out| {
                file.write(text.as_bytes(), out).and(archive::write_end(out))
            });
            self.api.copy_in(&draft, FOLDER, archive).await?;
            let made =
                self.describe(&draft).await?.ok_or_else(|| backend::container_gone(&draft))?;
            let path = made.mounts().next().map(|volume| format!("{}/seccomp.json", volume.source));
            create::send(&self.api, config, path).await
        };
        let created = created.await;
        self.remove(&draft).await.and(created)
    }
}
