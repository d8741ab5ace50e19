//! Reading the files that a spec names into the spec itself.

use std::io;
use std::path::{Path, PathBuf};

use tokio::io::{AsyncRead, AsyncReadExt};

use super::{Env, SandboxSpec, limits};
use crate::{Error, Result};

impl SandboxSpec {
    /// Reads each of its `env_files` into `env`, and each file's `source` into its `content`. A bare
    /// name in an env file gets its value from `inherit`. For drivers.
    pub async fn inline_files<R: AsyncRead + Unpin, F: Future<Output = io::Result<R>>>(
        &mut self,
        open: impl Fn(PathBuf) -> F,
        inherit: impl Fn(&str) -> Option<String>,
    ) -> Result<()> {
        let mut room = limits::SPEC_BYTES;
        for container in &mut self.containers {
            for path in std::mem::take(&mut container.env_files).iter().rev() {
                let text = String::from_utf8(read(path, open(path.clone()), &mut room).await?);
                let env = text.map_err(|_| Error::invalid("it is not UTF-8 text"));
                let env = env.and_then(|text| Env::from_file_text(&text, &inherit));
                for (key, value) in env.map_err(|error| error.context(path.display()))?.iter() {
                    container.env.entry(key.clone()).or_insert_with(|| value.clone());
                }
            }
            for file in &mut container.files {
                if let Some(path) = file.source.take() {
                    file.content = Some(read(&path, open(path.clone()), &mut room).await?.into());
                }
            }
        }
        Ok(())
    }
}

/// Reads a file, and takes its size out of the room that is left in the spec.
async fn read(
    path: &Path,
    file: impl Future<Output = io::Result<impl AsyncRead + Unpin>>,
    room: &mut usize,
) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = async { file.await?.take(*room as u64 + 1).read_to_end(&mut bytes).await };
    let size = read
        .await
        .map_err(|error| Error::invalid(format!("cannot read {}: {error}", path.display())))?;
    *room = room.checked_sub(size).ok_or_else(|| {
        let limit = limits::SPEC_BYTES >> 20;
        Error::invalid(format!(
            "with {}, the spec is larger than the limit of {limit} MiB",
            path.display()
        ))
    })?;
    Ok(bytes)
}
