//! Where a server listens, and what it refuses to listen on.

use std::fs::Permissions;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use sandbox_driver_api::{Connection, Error, Result, excerpt};
use tokio::net::{TcpListener, TcpSocket, UnixListener, UnixSocket, UnixStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

const BACKLOG: u32 = 4096;

/// Where and how a server listens.
#[derive(Clone, Debug)]
pub struct Listen {
    address: Address,
    tls: Option<Arc<ServerConfig>>,
    plaintext: bool,
}

#[derive(Clone, Debug)]
enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Listen {
    /// On `HOST:PORT`, where the port 0 is a free one, or on `unix:///path`.
    pub fn new(address: &str) -> Result<Self> {
        let malformed = |why: &dyn std::fmt::Display| {
            let address = excerpt(address);
            Error::invalid(format!(
                "cannot listen on {address:?} ({why}): write HOST:PORT or unix:///path"
            ))
        };
        match address.split_once("://") {
            Some(("unix" | "http+unix", path)) if path.starts_with('/') => {
                let path = percent_decode_str(path).decode_utf8().map_err(|why| malformed(&why))?;
                Ok(Self::unix(&*path))
            }
            Some(_) => Err(malformed(&"it is no address")),
            None => {
                let found = address.to_socket_addrs().map_err(|why| malformed(&why))?;
                let first = found.min_by_key(SocketAddr::is_ipv6);
                Ok(Self::at(Address::Tcp(first.ok_or_else(|| malformed(&"it has no address"))?)))
            }
        }
    }

    /// On a Unix socket, which only this user can open.
    pub fn unix(path: impl Into<PathBuf>) -> Self {
        Self::at(Address::Unix(path.into()))
    }

    const fn at(address: Address) -> Self {
        Self { address, tls: None, plaintext: false }
    }

    /// With TLS, from the PEM files of a certificate chain and of its key.
    pub fn tls(mut self, certificate: &Path, key: &Path) -> Result<Self> {
        let read = |what: &str, path: &Path| {
            let text = std::fs::read_to_string(path).map_err(|error| {
                Error::invalid(format!("cannot read the TLS {what} {}: {error}", path.display()))
            })?;
            Ok::<_, Error>(text.trim_start_matches('\u{feff}').to_owned())
        };
        // The parser's own words may quote a line of the key.
        let lacks =
            |path: &Path, what| Error::invalid(format!("{} has no {what} in PEM", path.display()));
        let chain = read("certificate", certificate)?;
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(chain.as_bytes()).collect();
        let chain = chain.ok().filter(|chain| !chain.is_empty());
        let chain = chain.ok_or_else(|| lacks(certificate, "certificate"))?;
        let secret = PrivateKeyDer::from_pem_slice(read("key", key)?.as_bytes());
        let secret = secret.map_err(|_| lacks(key, "unencrypted private key"))?;
        #[allow(deprecated, reason = "the other provider needs CMake and a long C build")]
        let own = || Arc::new(crypto::ring::default_provider());
        let provider = crypto::CryptoProvider::get_default().cloned().unwrap_or_else(own);
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret));
        let mut config = config.map_err(|error| {
            let (certificate, key) = (certificate.display(), key.display());
            Error::invalid(format!("cannot use {certificate} with the key {key}: {error}"))
        })?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        self.tls = Some(Arc::new(config));
        Ok(self)
    }

    /// Without TLS even on an address other than loopback, as behind a proxy that has it.
    #[must_use]
    pub fn plaintext(self, plaintext: bool) -> Self {
        Self { plaintext, ..self }
    }

    /// Fails if it is not safe for a server with tokens, or for one without.
    pub fn check(&self, has_tokens: bool) -> Result<()> {
        let why = match self.address {
            Address::Unix(_) if self.tls.is_some() => "a Unix socket takes no TLS".to_owned(),
            Address::Tcp(address) if !has_tokens => {
                format!("every user of this host can reach {address}, so it needs a token")
            }
            Address::Tcp(address)
                if !address.ip().is_loopback() && self.tls.is_none() && !self.plaintext =>
            {
                format!("{address} is not loopback, so it needs TLS, unless plaintext is asked for")
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(why))
    }

    pub(crate) async fn bind(self) -> Result<Listener> {
        let (socket, url) = match &self.address {
            Address::Tcp(address) => {
                let scheme = if self.tls.is_some() { "https" } else { "http" };
                let bound = bind_tcp(*address).and_then(|own| Ok((own.local_addr()?, own)));
                let (address, listener) = bound.map_err(|error| unbound(address, &error))?;
                (Socket::Tcp(listener), format!("{scheme}://{address}"))
            }
            Address::Unix(path) => {
                const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'?').add(b'#');
                let bound = async { bind_unix(std::path::absolute(path)?).await };
                let (listener, file) =
                    bound.await.map_err(|error| unbound(&path.display(), &error))?;
                let path = percent_encode(file.path.as_os_str().as_encoded_bytes(), ESCAPED);
                let url = format!("http+unix://{path}");
                (Socket::Unix { listener, _file: file }, url)
            }
        };
        Ok(Listener { socket, url, tls: self.tls.map(TlsAcceptor::from) })
    }
}

fn unbound(place: &dyn std::fmt::Display, error: &io::Error) -> Error {
    Error::runtime(format!("cannot listen on {place}: {error}"))
}

fn bind_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Takes the place of a socket that a dead server left, and of nothing else.
async fn bind_unix(path: PathBuf) -> io::Result<(UnixListener, SocketFile)> {
    if let Ok(found) = path.symlink_metadata() {
        if !found.file_type().is_socket() {
            return Err(io::Error::other("something is there that is not a socket"));
        }
        match UnixStream::connect(&path).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                std::fs::remove_file(&path)?;
            }
            Err(error) => return Err(error),
            Ok(_) => return Err(io::Error::other("another server listens there")),
        }
    }
    let socket = UnixSocket::new_stream()?;
    socket.bind(&path)?;
    let file = SocketFile { inode: path.symlink_metadata()?.ino(), path };
    // Nobody can connect before `listen`, whatever the umask has left open.
    std::fs::set_permissions(&file.path, Permissions::from_mode(0o600))?;
    Ok((socket.listen(BACKLOG)?, file))
}

/// Removes the socket's file, unless that is a later server's by now.
struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.path.symlink_metadata().is_ok_and(|found| found.ino() == self.inode) {
            std::fs::remove_file(&self.path).ok();
        }
    }
}

enum Socket {
    Tcp(TcpListener),
    Unix { _file: SocketFile, listener: UnixListener },
}

pub(crate) struct Listener {
    socket: Socket,
    pub url: String,
    pub tls: Option<TlsAcceptor>,
}

impl Listener {
    pub(crate) async fn accept(&self) -> io::Result<Connection> {
        Ok(match &self.socket {
            Socket::Tcp(listener) => {
                let (stream, _) = listener.accept().await?;
                // It fails only for a client that has already gone.
                stream.set_nodelay(true).ok();
                Box::pin(stream)
            }
            Socket::Unix { listener, .. } => Box::pin(listener.accept().await?.0),
        })
    }
}
