//! `cp`, with Docker's rules for names.

use std::io::{self, IsTerminal};

use sandbox_driver::{CopyOptions, Error, ErrorKind, archive};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::args::Cp;
use crate::output::Result;
use crate::streams;
use crate::target::Target;
use crate::values::Place;

pub(crate) async fn run(target: &Target, cp: Cp) -> Result<()> {
    let mut options = CopyOptions::default();
    (options.container, options.user) = (cp.container, cp.user);
    (options.follow_link, options.if_id) = (cp.follow_link, cp.guard.if_id);
    match (cp.from, cp.to) {
        (Place::Host(from), Place::Sandbox { name, path }) => {
            let driver = target.open_for(&name).await?;
            archive::upload(&*driver, &name, &from, &path, options).await?;
        }
        (Place::Sandbox { name, path }, Place::Host(to)) => {
            archive::download(&*target.open_for(&name).await?, &name, &path, &to, options).await?;
        }
        (Place::Stream, Place::Sandbox { name, path }) => {
            refuse_terminal(io::stdin())?;
            target
                .open_for(&name)
                .await?
                .copy_in(&name, &path, Box::pin(streams::stdin()), options)
                .await?;
        }
        (Place::Sandbox { name, path }, Place::Stream) => {
            refuse_terminal(io::stdout())?;
            let driver = target.open_for(&name).await?;
            let mut archive = BufReader::with_capacity(
                streams::BUFFER_BYTES,
                driver.copy_out(&name, &path, options).await?,
            );
            let mut stdout = streams::writer(io::stdout())?;
            loop {
                // A broken pipe on this side is the runtime's, and must not pass for a quiet end.
                let broke = |error: io::Error| {
                    let words = format!("the archive of {path} broke off");
                    match error.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) {
                        Some(own)
                            if own.subject().is_some() || own.kind() == ErrorKind::Unreachable =>
                        {
                            own.clone().context(words)
                        }
                        _ => Error::runtime(format!("{words}: {error}")),
                    }
                };
                let bytes = archive.fill_buf().await.map_err(broke)?;
                let read = bytes.len();
                if read == 0 {
                    break;
                }
                stdout.write_all(bytes).await?;
                archive.consume(read);
            }
            stdout.flush().await?;
        }
        _ => return Err(Error::invalid("exactly one of SRC and DST must be NAME:PATH").into()),
    }
    Ok(())
}

pub(crate) fn refuse_terminal(stream: impl IsTerminal) -> Result<()> {
    if stream.is_terminal() {
        return Err(Error::invalid(
            "- stands for a tar archive: use a pipe or a file, not a terminal",
        )
        .into());
    }
    Ok(())
}
