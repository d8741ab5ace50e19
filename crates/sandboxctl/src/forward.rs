//! `forward`: a port inside a sandbox, on this host's loopback.

use std::net::Ipv4Addr;
use std::time::Duration;

use sandbox_driver::{Error, ErrorKind, FileOptions};
use serde_json::json;
use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::TcpListener;

use crate::args::Forward;
use crate::output::{Output, Result};
use crate::streams::BUFFER_BYTES;
use crate::target::Target;

/// An accept fails for lack of descriptors, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves until the sandbox is deleted. It outlasts a restart, and a server that is not up yet.
pub(crate) async fn run(target: &Target, arguments: Forward, output: Output) -> Result<()> {
    let Forward { workload, ports: (host_port, port) } = arguments;
    let (driver, name) = (target.open_for(&workload.name).await?, workload.name.clone());
    // A later sandbox of the same name may be somebody else's.
    let mut options = workload.options();
    let id = match options.if_id.take() {
        Some(id) => id,
        None => driver.status(&name).await?.id,
    };
    let options = options.if_id(id);
    // This shows that the guest runs, and leaves the server alone.
    let mut check = FileOptions::default();
    (check.container, check.if_id) = (options.container.clone(), options.if_id.clone());
    driver.stat(&name, "/", check).await?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, host_port)).await.map_err(|error| {
        Error::runtime(format!("cannot listen on 127.0.0.1:{host_port}: {error}"))
    })?;
    let address = listener.local_addr()?;
    output.print(&json!({"address": address}), |_| address.to_string())?;

    let (fatal, mut is_over) = tokio::sync::mpsc::channel(1);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            Some(error) = is_over.recv() => return Err(Error::into(error)),
        };
        let Ok((mut client, _)) = accepted else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let (driver, name, options, fatal) =
            (driver.clone(), name.clone(), options.clone(), fatal.clone());
        tokio::spawn(async move {
            let _ = client.set_nodelay(true);
            let whole = match driver.dial_with(&name, port, options).await {
                Ok(mut inside) => {
                    let size = BUFFER_BYTES / 4;
                    copy_bidirectional_with_sizes(&mut client, &mut inside, size, size)
                        .await
                        .is_ok()
                }
                Err(error) => {
                    let is_gone = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Conflict);
                    match is_gone && !error.is_retryable() {
                        true => drop(fatal.try_send(error)),
                        false => output.hint(error.message()),
                    }
                    false
                }
            };
            // A reset keeps the client from taking what it got for all that there was.
            if !whole {
                let _ = client.set_zero_linger();
            }
        });
    }
}
