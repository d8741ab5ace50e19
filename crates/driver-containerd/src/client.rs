//! The gRPC channel, with the namespace on every request and errors in the driver's terms.

use std::collections::HashMap;
use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::time::Duration;

use containerd_client::services::v1::{CreateRequest, DeleteRequest, KillRequest, PluginsRequest};
use containerd_client::tonic::metadata::AsciiMetadataValue;
use containerd_client::tonic::transport::Endpoint;
use containerd_client::tonic::{Code, Request, Response, Status};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use sandbox_driver_api::{ContainerId, Error, ErrorKind, Result, Signal};
use sandbox_driver_core::backend::{Delivery, socket};
use tokio::net::UnixStream;

/// How long a dead driver's half-made snapshots and blobs are kept from the garbage collector.
const LEASE_EXPIRY: Duration = Duration::from_secs(6 * 3600);

pub(crate) type Reply<T> = Result<Response<T>, Status>;

pub(crate) struct Client {
    pub api: containerd_client::Client,
    socket: PathBuf,
    pub namespace: AsciiMetadataValue,
    lease: Option<AsciiMetadataValue>,
}

impl Clone for Client {
    fn clone(&self) -> Self {
        let Self { api, socket, namespace, lease } = self;
        Self {
            api: api.channel().into(),
            socket: socket.clone(),
            namespace: namespace.clone(),
            lease: lease.clone(),
        }
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").field("socket", &self.socket).finish_non_exhaustive()
    }
}

impl Client {
    pub(crate) fn new(socket: &Path, namespace: &str) -> Result<Self> {
        let well_formed = namespace.len() <= 76
            && namespace
                .split(['.', '_', '-'])
                .all(|part| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric()));
        let name = namespace.parse().ok().filter(|_| well_formed);
        let namespace = name.ok_or_else(|| {
            Error::invalid(format!("{namespace:?} is not a containerd namespace"))
        })?;
        let path = socket.to_owned();
        let connect = tower::service_fn(move |_| {
            let path = path.clone();
            async move { UnixStream::connect(path).await.map(TokioIo::new) }
        });
        // The address is required and never used.
        let channel =
            Endpoint::from_static("http://containerd").connect_with_connector_lazy(connect);
        Ok(Self { api: channel.into(), socket: socket.to_owned(), namespace, lease: None })
    }

    pub(crate) fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("containerd-namespace", self.namespace.clone());
        if let Some(lease) = &self.lease {
            request.metadata_mut().insert("containerd-lease", lease.clone());
        }
        request
    }

    pub(crate) fn error(&self, status: &Status) -> Error {
        match (status.source(), status.code()) {
            (Some(transport), _) => socket::transport_error(&self.socket, transport),
            (None, Code::Unavailable | Code::Cancelled) => {
                Error::new(ErrorKind::Unreachable, format!("containerd says: {}", status.message()))
                    .with_outcome_unknown()
            }
            (None, _) => Error::runtime(format!("containerd says: {}", status.message())),
        }
    }

    pub(crate) fn answer<T>(&self, reply: Reply<T>) -> Result<T> {
        reply.map(Response::into_inner).map_err(|status| self.error(&status))
    }

    /// Treats one status code as an answer, which gives `None`.
    pub(crate) fn unless<T>(&self, code: Code, reply: Reply<T>) -> Result<Option<T>> {
        match reply {
            Err(status) if status.code() == code => Ok(None),
            other => self.answer(other).map(Some),
        }
    }

    /// The folder in which containerd keeps its data, if it says.
    pub(crate) async fn root(&self) -> Result<Option<PathBuf>> {
        let request = PluginsRequest { filters: vec!["type==io.containerd.content.v1".to_owned()] };
        let plugins = self.answer(self.api.introspection().plugins(request).await)?.plugins;
        Ok(plugins.iter().find_map(|p| Some(Path::new(p.exports.get("root")?).parent()?.into())))
    }

    /// A client whose blobs and snapshots are safe from the garbage collector until `unlease`.
    pub(crate) async fn leased(&self) -> Result<Self> {
        let id = format!("sandbox-driver-{}", uuid::Uuid::new_v4().simple());
        let expiry = (Timestamp::now() + LEASE_EXPIRY).to_string();
        self.with_lease(id, [("containerd.io/gc.expire".to_owned(), expiry)].into()).await
    }

    /// Makes a lease, and a client that puts whatever it makes under it.
    pub(crate) async fn with_lease(
        &self,
        id: String,
        labels: HashMap<String, String>,
    ) -> Result<Self> {
        let lease = id.parse().ok();
        self.answer(self.api.leases().create(self.request(CreateRequest { id, labels })).await)?;
        Ok(Self { lease, ..self.clone() })
    }

    pub(crate) async fn unlease(mut self) {
        let Some(id) = self.lease.take().and_then(|id| id.to_str().ok().map(String::from)) else {
            return;
        };
        if let Err(error) =
            self.api.leases().delete(self.request(DeleteRequest { id, sync: false })).await
        {
            tracing::debug!(%error, "a lease is left to `gc`, or to expire");
        }
    }

    /// Signals a task, or with an `exec_id` one command in it.
    pub(crate) async fn kill(
        &self,
        id: &ContainerId,
        exec_id: &str,
        signal: Signal,
    ) -> Result<Delivery> {
        let request = KillRequest {
            container_id: id.to_string(),
            exec_id: exec_id.to_owned(),
            signal: signal.number().cast_unsigned(),
            all: false,
        };
        let sent =
            self.unless(Code::NotFound, self.api.tasks().kill(self.request(request)).await)?;
        Ok(sent.map_or(Delivery::NotRunning, |()| Delivery::Sent))
    }
}

/// A protobuf time. Go's zero time is `None`.
pub(crate) fn time(stamp: Option<prost_types::Timestamp>) -> Option<Timestamp> {
    let stamp = stamp.filter(|stamp| stamp.seconds > 0)?;
    Timestamp::new(stamp.seconds, stamp.nanos).ok()
}

/// An exit status. containerd gives 255 to one that it does not know.
pub(crate) fn exit_code(status: u32) -> Option<i32> {
    i32::try_from(status).ok().filter(|code| *code < 255)
}
