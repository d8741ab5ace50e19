//! A WebSocket to a command or a port.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use futures::stream::{self, SplitSink, SplitStream};
use futures::{SinkExt, StreamExt, TryStreamExt};
use hyper::header::{CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use sandbox_driver_api::{
    Connection, DetachedCommand, Error, Exec, ExecRequest, Output, Result, Writer,
};
use sandbox_driver_wire::{
    ClientMessage, INPUT_WINDOW, MESSAGE_BYTES, SILENCE, ServerMessage, unframe,
};
use tokio::io::DuplexStream;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_util::io::{ReaderStream, StreamReader};
use tokio_util::sync::CancellationToken;

use crate::client::{Client, cause};
use crate::process::{End, Order, Process};
use crate::route::Route;

type Socket = WebSocketStream<TokioIo<Upgraded>>;

const PIECE_BYTES: usize = 64 << 10;
/// How much output may wait here for its reader.
const OUTPUT_WINDOW: usize = 512 << 10;

/// Opens a session, and waits until it has started.
pub(crate) async fn open(
    client: &Client,
    route: Route,
    request: Option<&ExecRequest>,
) -> Result<(Option<DetachedCommand>, Exec)> {
    let mut socket = upgrade(client, route).await?;
    let started = async {
        if let Some(request) = request {
            socket.send(text(request)).await.map_err(|error| client.lost(cause(&error)))?;
        }
        loop {
            if let Message::Text(message) = receive(client, &mut socket).await? {
                return decode(client, &message);
            }
        }
    };
    let doubt = |error: Error| if request.is_some() { error.with_outcome_unknown() } else { error };
    match client.patiently(started).await.flatten().map_err(doubt)? {
        ServerMessage::Started { command } => Ok((command, start(client.clone(), socket))),
        ServerMessage::Error { error } => Err(error),
        _ => Err(doubt(client.nonsense("the session did not begin with started"))),
    }
}

/// The streams of a session to a port, as one.
pub(crate) fn into_connection(Exec { stdin, output, .. }: Exec) -> Connection {
    let from = StreamReader::new(output.map_ok(|piece| piece.bytes).map_err(io::Error::other));
    Box::pin(tokio::io::join(from, stdin.unwrap_or_else(|| Box::pin(tokio::io::sink()))))
}

async fn upgrade(client: &Client, route: Route) -> Result<Socket> {
    let mut route = (route.parameter("window", &OUTPUT_WINDOW.to_string()))
        .header(CONNECTION, "upgrade")
        .header(UPGRADE, "websocket")
        .header(SEC_WEBSOCKET_VERSION, "13");
    route.headers.insert(SEC_WEBSOCKET_KEY, generate_key().try_into().expect("a key is base64"));
    let upgraded = hyper::upgrade::on(client.open(route).await?).await;
    let upgraded =
        upgraded.map_err(|error| client.nonsense(format_args!("no WebSocket: {error}")))?;
    let most = Some(MESSAGE_BYTES);
    let config = WebSocketConfig::default().read_buffer_size(PIECE_BYTES);
    let config = config.max_message_size(most).max_frame_size(most);
    Ok(WebSocketStream::from_raw_socket(TokioIo::new(upgraded), Role::Client, Some(config)).await)
}

fn text(message: &impl serde::Serialize) -> Message {
    Message::text(serde_json::json!(message).to_string())
}

fn decode(client: &Client, text: &str) -> Result<ServerMessage> {
    serde_json::from_str(text).map_err(|error| client.nonsense(error))
}

async fn receive<E: std::error::Error + 'static>(
    client: &Client,
    socket: &mut (impl futures::Stream<Item = Result<Message, E>> + Unpin),
) -> Result<Message> {
    match socket.next().await {
        None | Some(Ok(Message::Close(_))) => Err(client.lost("it closed the session")),
        Some(message) => message.map_err(|error| client.lost(cause(&error))),
    }
}

/// Gives the session a task, which lasts until every handle is dropped and the input has been sent.
fn start(client: Client, socket: Socket) -> Exec {
    let (orders, ordered) = mpsc::unbounded_channel();
    let (arrivals, pieces) = mpsc::unbounded_channel();
    let (input, written) = tokio::io::duplex(PIECE_BYTES);
    let (end, ended) = watch::channel(None);
    let unread = Arc::new(AtomicUsize::new(0));
    let lost = client.lost("the session has ended").with_outcome_unknown();
    let session = Session {
        client,
        end,
        room: Semaphore::new(INPUT_WINDOW),
        input_closed: CancellationToken::new(),
        replies: Mutex::default(),
        unread: unread.clone(),
    };
    tokio::spawn(session.run(socket, ordered, written, arrivals));
    let mut inbox = Inbox { pieces, orders: orders.clone(), unread, unacknowledged: 0 };
    let output = stream::poll_fn(move |cx| {
        inbox.pieces.poll_recv(cx).map(|piece| piece.inspect(|piece| inbox.acknowledge(piece)))
    });
    let process = Arc::new(Process { orders, end: ended, lost });
    Exec::new(Some(Box::pin(input) as Writer), output.boxed(), process)
}

/// The reader's end of the output.
struct Inbox {
    pieces: mpsc::UnboundedReceiver<Result<Output>>,
    orders: mpsc::UnboundedSender<Order>,
    unread: Arc<AtomicUsize>,
    unacknowledged: usize,
}

impl Inbox {
    fn acknowledge(&mut self, piece: &Result<Output>) {
        let size = piece.as_ref().map_or(0, |piece| piece.bytes.len());
        self.unread.fetch_sub(size, Ordering::Relaxed);
        self.unacknowledged += size;
        if self.unacknowledged >= OUTPUT_WINDOW / 4 {
            self.orders.send(Order::Ack(std::mem::take(&mut self.unacknowledged) as u64)).ok();
        }
    }
}

/// Output that nobody wants must not block the command.
impl Drop for Inbox {
    fn drop(&mut self) {
        /// The largest number that every JSON parser reads exactly.
        const ALL: u64 = (1 << 53) - 1;
        self.orders.send(Order::Ack(ALL)).ok();
    }
}

struct Session {
    client: Client,
    end: watch::Sender<Option<End>>,
    /// How much more input the server takes.
    room: Semaphore,
    input_closed: CancellationToken,
    replies: Mutex<HashMap<u64, oneshot::Sender<Result<()>>>>,
    unread: Arc<AtomicUsize>,
}

type Arrivals = mpsc::UnboundedSender<Result<Output>>;

impl Session {
    async fn run(
        self,
        socket: Socket,
        orders: mpsc::UnboundedReceiver<Order>,
        input: DuplexStream,
        arrivals: Arrivals,
    ) {
        let ((sink, source), mut arrivals) = (socket.split(), Some(arrivals));
        // Only the reading ends it, since the server's last words come after a write has failed.
        let error = tokio::select! {
            Err(error) = self.read(source, &mut arrivals) => error,
            () = self.write(sink, orders, input) => self.client.silent(),
        };
        let error = error.with_outcome_unknown();
        if let Some(arrivals) = arrivals {
            arrivals.send(Err(error.clone())).ok();
        }
        self.end.send_modify(|end| _ = end.get_or_insert(End { result: None, error: Some(error) }));
    }

    fn replies(&self) -> std::sync::MutexGuard<'_, HashMap<u64, oneshot::Sender<Result<()>>>> {
        self.replies.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn read(
        &self,
        mut source: SplitStream<Socket>,
        arrivals: &mut Option<Arrivals>,
    ) -> Result<std::convert::Infallible> {
        loop {
            let message = timeout(SILENCE, receive(&self.client, &mut source)).await;
            let message = match message.map_err(|_| self.client.silent())?? {
                Message::Text(message) => decode(&self.client, &message)?,
                Message::Binary(message) => {
                    if let Some((piece, arrivals)) = unframe(&message).zip(arrivals.as_ref()) {
                        self.deliver(piece, arrivals)?;
                    }
                    continue;
                }
                _ => continue,
            };
            match message {
                ServerMessage::Error { error } => return Err(error),
                ServerMessage::Eof { error } => {
                    if let Some((arrivals, error)) = arrivals.take().zip(error) {
                        arrivals.send(Err(error)).ok();
                    }
                }
                ServerMessage::Exit { result, error } => {
                    _ = self.end.send_replace(Some(End { result, error }))
                }
                ServerMessage::InputClosed => self.input_closed.cancel(),
                ServerMessage::Ack { bytes } => {
                    let owed = INPUT_WINDOW - self.room.available_permits();
                    self.room.add_permits(usize::try_from(bytes).unwrap_or(owed).min(owed));
                }
                ServerMessage::Reply { id, error } => {
                    if let Some(asker) = self.replies().remove(&id) {
                        asker.send(error.map_or(Ok(()), Err)).ok();
                    }
                }
                ServerMessage::Started { .. } | ServerMessage::Other => {}
            }
        }
    }

    fn deliver(&self, piece: Output, arrivals: &Arrivals) -> Result<()> {
        let unread = self.unread.fetch_add(piece.bytes.len(), Ordering::Relaxed);
        match arrivals.send(Ok(piece)).is_ok() && unread > OUTPUT_WINDOW + MESSAGE_BYTES {
            true => Err(self.client.nonsense("it sends output past the window")),
            false => Ok(()),
        }
    }

    /// Sends all that the handles have to send, closes the socket, and gives the server time to too.
    async fn write(
        &self,
        mut sink: SplitSink<Socket, Message>,
        mut orders: mpsc::UnboundedReceiver<Order>,
        input: DuplexStream,
    ) {
        let ordered = stream::poll_fn(|cx| orders.poll_recv(cx)).zip(stream::iter(1..));
        let ordered = ordered.map(|(order, id)| match order {
            Order::Ack(bytes) => text(&ClientMessage::Ack { bytes }),
            Order::Ask(message, reply) => {
                self.replies().insert(id, reply);
                text(&message(id))
            }
        });
        // Once it is dropped, the writer's next write fails as on a closed pipe.
        let pieces =
            stream::unfold(ReaderStream::with_capacity(input, PIECE_BYTES), |mut pieces| {
                let next = async move {
                    let piece = pieces.next().await?.ok()?;
                    self.room.acquire_many(piece.len().try_into().ok()?).await.ok()?.forget();
                    Some((Message::Binary(piece), pieces))
                };
                async { self.input_closed.run_until_cancelled(next).await.flatten() }
            });
        let pieces = pieces.chain(stream::iter([text(&ClientMessage::Eof)]));
        let messages = stream::select(ordered, pieces).map(Ok).boxed();
        if messages.forward(&mut sink).await.is_err() {
            self.input_closed.cancel();
        }
        tokio::time::sleep(SILENCE).await;
    }
}
