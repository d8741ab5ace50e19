//! A gateway that gives each user a confined HTTP workload, and keeps it answering.
//!
//! `GET /USER/PATH` goes to that user's sandbox, and `GET /` lists the users. A supervisor brings a
//! sandbox back, and deletes one that is idle. Meanwhile the gateway holds each new connection until
//! the sandbox is ready, so a client sees a delay and no error.
//!
//! It takes the name in the path on trust. A real gateway authenticates its users first.

mod users;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use sandbox_driver::{Capability, Detector, DriverConfig, Supervisor};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::users::Users;

const LINE_BYTES: u64 = 8192;

/// Serves a busybox image's /www from a sandbox for each user.
#[derive(Parser)]
struct Options {
    /// The runtime's URL [default: the first that answers, and allows egress rules]
    #[arg(long)]
    runtime: Option<String>,
    /// The state folder
    #[arg(long)]
    state: PathBuf,
    /// An image with busybox's httpd and /www/index.html
    #[arg(long)]
    image: String,
    /// Give each sandbox an anchor with this image
    #[arg(long)]
    anchor_image: Option<String>,
    /// Where clients connect
    #[arg(long, default_value = "127.0.0.1:8000")]
    listen: SocketAddr,
    /// After how many seconds without use a sandbox is deleted
    #[arg(long, default_value_t = 600)]
    idle_seconds: u64,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Options { runtime, state, image, anchor_image, listen, idle_seconds } = Options::parse();
    let url = match runtime {
        Some(url) => url,
        None => Detector::from_env().require([Capability::Egress]).detect().await?,
    };
    let driver = sandbox_driver::connect(&url, DriverConfig::new(state)).await?;
    tokio::spawn(Supervisor::new(driver.clone()).run());
    let idle_timeout = Duration::from_secs(idle_seconds);
    let users = Arc::new(Users { driver, image, anchor_image, idle_timeout });

    let listener = TcpListener::bind(listen).await?;
    println!("listening on {}", listener.local_addr()?);
    loop {
        let served = serve(listener.accept().await?.0, users.clone());
        tokio::spawn(async move {
            served.await.inspect_err(|error| eprintln!("a request failed: {error}"))
        });
    }
}

/// Busybox's httpd answers one request on a connection, so the first line decides where it all goes.
async fn serve(client: TcpStream, users: Arc<Users>) -> Result<()> {
    let (mut client, mut line) = (BufReader::new(client), String::new());
    (&mut client).take(LINE_BYTES).read_line(&mut line).await?;
    let (method, rest) = line.split_once(" /").context("that is no HTTP request")?;
    let (user, rest) = rest.split_at(rest.find(['/', ' ']).context("that is no HTTP request")?);
    if user.is_empty() {
        return answer(client, "200 OK", &users.table().await?).await;
    }
    let mut workload = match users.address(user).await {
        Ok(address) => TcpStream::connect(address).await?,
        Err(error) => {
            return answer(client, "502 Bad Gateway", "no sandbox\n").await.and(Err(error));
        }
    };
    workload.write_all(format!("{method} /{}", rest.trim_start_matches('/')).as_bytes()).await?;
    tokio::io::copy_bidirectional(&mut client, &mut workload).await?;
    Ok(())
}

async fn answer(mut client: BufReader<TcpStream>, status: &str, text: &str) -> Result<()> {
    let head = format!("HTTP/1.0 {status}\r\nContent-Type: text/plain\r\n\r\n");
    client.write_all((head + text).as_bytes()).await?;
    client.shutdown().await?;
    // Closing with some of the request unread would reset the connection.
    tokio::io::copy(&mut client, &mut tokio::io::sink()).await?;
    Ok(())
}
