//! A plain HTTP port in front of a Kubernetes API server, with one request on each connection.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use sandbox_driver_conformance::LinkFault;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use super::link::{Link, Treatment, pause};

pub(crate) struct ApiProxy {
    pub url: String,
    shared: Arc<Shared>,
    _accepting: JoinSet<()>,
}

struct Shared {
    link: Link,
    /// Writes to records count as changes only from the first change to a Pod on, since on other
    /// runtimes the intent is stored before the link sees any call.
    has_touched_pod: AtomicBool,
}

struct Request {
    method: String,
    target: String,
    /// With all but the request line, as it is to be sent on.
    rest: Vec<u8>,
}

impl ApiProxy {
    pub(crate) async fn start<F>(
        authority: &Path,
        connect: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<Self>
    where
        F: Future<Output = Result<TcpStream>> + Send,
    {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(authority)?)?;
        #[allow(deprecated, reason = "the other provider needs CMake and a long C build")]
        let provider = ring::default_provider();
        let tls = TlsConnector::from(Arc::new(
            ClientConfig::builder_with_provider(provider.into())
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots)
                .with_no_client_auth(),
        ));
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (url, mut accepting) = (format!("http://{}", listener.local_addr()?), JoinSet::new());
        let shared = Arc::new(Shared { link: Link::default(), has_touched_pod: false.into() });
        let (served, connect) = (shared.clone(), Arc::new(connect));
        accepting.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (shared, connect, tls) = (served.clone(), connect.clone(), tls.clone());
                // A connection that breaks has nobody to tell but its client, which sees it close.
                tokio::spawn(async move {
                    client.set_nodelay(true)?;
                    let server = shared.link.connect(&*connect).await?;
                    let server = tls.connect(ServerName::try_from("127.0.0.1")?, server).await?;
                    relay(client, server, &shared).await
                });
            }
        });
        Ok(Self { url, shared, _accepting: accepting })
    }

    /// A fault about a container has its Pod's name in place of the id.
    pub(crate) fn set(&self, fault: LinkFault) {
        self.shared.has_touched_pod.store(false, Ordering::SeqCst);
        self.shared.link.set(fault);
    }

    pub(crate) fn is_holding(&self) -> bool {
        self.shared.link.is_holding()
    }
}

async fn read_request(client: &mut TcpStream) -> Result<Request> {
    let mut bytes = Vec::new();
    loop {
        ensure!(client.read_buf(&mut bytes).await? > 0, "the client sent no request");
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(size) = head.parse(&bytes)? else { continue };
        let header =
            |name: &str| head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
        let length = header("content-length")
            .and_then(|own| std::str::from_utf8(own.value).ok()?.parse().ok());
        if bytes.len() >= size + length.unwrap_or(0) {
            let first_line = bytes.iter().position(|byte| *byte == b'\n').unwrap_or_default();
            let closing: &[u8] =
                if header("upgrade").is_some() { b"" } else { b"Connection: close\r\n" };
            let [method, target] =
                [head.method, head.path].map(|word| word.unwrap_or_default().to_owned());
            return Ok(Request {
                method,
                target,
                rest: [closing, &bytes[first_line + 1..]].concat(),
            });
        }
    }
}

async fn relay(
    mut client: TcpStream,
    mut server: TlsStream<TcpStream>,
    Shared { link, has_touched_pod }: &Shared,
) -> Result<()> {
    let Request { method, target, rest } = read_request(&mut client).await?;
    let (path, is_watch) =
        (target.split('?').next().unwrap_or_default(), target.contains("watch=true"));
    let is_write = method != "GET" && !target.contains("dryRun");
    let touches_pod = is_write && path.contains("/pods");
    let is_change =
        has_touched_pod.fetch_or(touches_pod, Ordering::SeqCst) && is_write || touches_pod;
    let reads_pods =
        method == "GET" && !is_watch && path.rsplit('/').take(2).any(|part| part == "pods");
    let send = async |server: &mut TlsStream<TcpStream>, version| {
        server
            .write_all(
                &[format!("{method} {target} HTTP/{version}\r\n").as_bytes(), &rest].concat(),
            )
            .await?;
        server.flush().await
    };
    if let (true, LinkFault::UnknownState(pod) | LinkFault::NullState(pod)) =
        (reads_pods, &link.fault())
    {
        // In HTTP/1.0 the reply comes whole and without chunks.
        send(&mut server, "1.0").await?;
        return garble(
            client,
            server,
            pod.as_str(),
            matches!(link.fault(), LinkFault::NullState(_)),
        )
        .await;
    }
    let treatment = link.treatment(is_change, false, path);
    if treatment == Treatment::HoldRequest {
        link.hold().await;
    }
    let (on_its_way, answer) = link.delays(touches_pod && method == "DELETE");
    pause(on_its_way).await;
    send(&mut server, "1.1").await?;

    let ((mut from_client, to_client), (from_server, mut to_server)) =
        (client.split(), tokio::io::split(server));
    tokio::select! {
        biased;
        () = link.events_cut(), if is_watch => Ok(()),
        ended = link.relay_reply(from_server, to_client, (treatment, is_watch), answer) => ended,
        // The API server would drop a write whose connection closes, and it is to outlive its sender.
        ended = tokio::io::copy(&mut from_client, &mut to_server), if !is_write => Ok(ended.map(drop)?),
    }
}

async fn garble(
    mut client: TcpStream,
    mut server: TlsStream<TcpStream>,
    pod: &str,
    is_null: bool,
) -> Result<()> {
    let mut reply = Vec::new();
    // The server may close the connection without a word of TLS.
    let _ = server.read_to_end(&mut reply).await;
    let reply = String::from_utf8(reply)?;
    let (head, body) = reply.split_once("\r\n\r\n").context("the reply has no body")?;
    let mut body: Value = serde_json::from_str(body)?;
    let spoil = |object: &mut Value| match object["metadata"]["name"] == pod {
        true if is_null => object["status"] = Value::Null,
        true => object["status"]["containerStatuses"][0]["state"] = json!({"levitating": {}}),
        false => {}
    };
    spoil(&mut body);
    body.get_mut("items").and_then(Value::as_array_mut).into_iter().flatten().for_each(spoil);
    let (status, body) = (head.lines().next().unwrap_or_default(), body.to_string());
    Ok(client
        .write_all(format!("{status}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .await?)
}
