//! The driver's end against imitations of the guest, on a simulated clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::channel::mpsc;
use sandbox_driver_api::{
    Error, ErrorKind, Exec, ExecRequest, Output, Reason, Result, Signal, StreamKind, async_trait,
};
use sandbox_driver_guest::protocol::{
    Blob, CHUNK_BYTES, Decoder, Entry, Exit, Failure, Frame, Kind, Message, OUTPUT_WINDOW, Subject,
    VERSION, write_record,
};
use sandbox_driver_guest::{Container, Guest, Timeouts, needs_new_guest};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::{Instant, sleep, timeout};

/// The guest's side. It reads only when told to.
struct Imitation(mpsc::UnboundedSender<Result<Output>>, DuplexStream);

impl Imitation {
    fn write(&self, bytes: impl Into<Bytes>) {
        let _ = self.0.unbounded_send(Ok(Output::new(StreamKind::Stdout, bytes)));
    }

    fn say(&self, channel: u32, message: Message) {
        let mut frame = Vec::new();
        message.encode(channel, &mut frame);
        self.write(frame);
    }

    fn data(&self, bytes: Vec<u8>) {
        self.say(1, Message::Data { is_stderr: false, bytes: Blob(bytes) });
    }

    /// Reads the first request, and gives its nonce.
    async fn nonce(&mut self) -> Option<u64> {
        let (mut decoder, mut bytes) = (Decoder::new(4096), [0; 4096]);
        let count = self.1.read(&mut bytes).await.expect("no request came");
        decoder.push(&bytes[..count]);
        match decoder.next_frame() {
            Ok(Some(Frame { message: Message::Open { nonce, .. }, .. })) => nonce,
            other => panic!("{other:?}"),
        }
    }

    /// Answers for ever, and does nothing else.
    async fn chatter(&self) -> ! {
        loop {
            self.say(0, Message::Pong);
            sleep(Duration::from_millis(300)).await;
        }
    }
}

async fn connect_saying(
    first: impl FnOnce(&Imitation),
    container: impl Container,
) -> Result<(Guest, Imitation)> {
    let ((input, unread), (sender, output)) = (tokio::io::duplex(4096), mpsc::unbounded());
    let imitation = Imitation(sender, unread);
    first(&imitation);
    let guest = Guest::connect(Box::pin(input), output.boxed(), container, Timeouts::default());
    Ok((guest.await?, imitation))
}

async fn connect(container: impl Container) -> Result<(Guest, Imitation)> {
    connect_saying(|guest| guest.say(0, Message::Hello { version: VERSION, uid: 0 }), container)
        .await
}

async fn started(
    container: impl Container,
    request: ExecRequest,
) -> Result<(Guest, Imitation, Exec)> {
    let (guest, imitation) = connect(container).await?;
    let answer = async { imitation.say(1, Message::Started { pid: 7 }) };
    let (exec, ()) = tokio::join!(biased; guest.spawn(&request), answer);
    Ok((guest, imitation, exec?))
}

fn command() -> ExecRequest {
    ExecRequest::new(["true"])
}

#[track_caller]
fn assert_lost<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("it succeeded");
    let is_lost = error.reason() == Some(Reason::Lost) && error.is_outcome_unknown();
    assert!(is_lost && error.kind() == kind && error.message().contains(words), "{error:?}");
}

#[tokio::test(start_paused = true)]
async fn what_comes_in_place_of_a_hello_is_quoted() {
    let words = connect_saying(|guest| guest.write("exec format error\x1b[2J"), ()).await;
    assert_lost(words, ErrorKind::Runtime, r#""exec format error\u{1b}[2J""#);
    let later = connect_saying(|guest| guest.say(0, Message::Hello { version: 2, uid: 0 }), ());
    assert_lost(later.await, ErrorKind::Runtime, "did not start");
    assert_lost(connect_saying(|_| (), ()).await, ErrorKind::Runtime, "15s");
}

#[tokio::test(start_paused = true)]
async fn output_past_the_window_ends_the_connection_in_large_pieces_or_empty_ones() {
    for (size, count) in [(CHUNK_BYTES, OUTPUT_WINDOW / CHUNK_BYTES + 1), (0, OUTPUT_WINDOW / 32)] {
        let (guest, imitation, exec) = started((), command()).await.unwrap();
        (0..count).for_each(|_| imitation.data(vec![0; size]));
        assert_lost(exec.process.wait().await, ErrorKind::Runtime, "more output");
        assert!(guest.is_spent());
    }
}

#[tokio::test(start_paused = true)]
async fn credit_from_a_guest_that_reads_nothing_buffers_no_more_input() {
    let (_guest, imitation, exec) = started((), command().stdin(true)).await.unwrap();
    let (mut stdin, mut taken) = (exec.stdin.unwrap(), 0);
    while let Ok(count) = timeout(Duration::from_secs(1), stdin.write(&[0; CHUNK_BYTES])).await {
        let count = count.unwrap();
        imitation.say(1, Message::Credit { bytes: count as u32 });
        taken += count;
        assert!(taken < 4 << 20);
    }
    imitation.say(1, Message::Credit { bytes: 1 });
    assert_lost(exec.process.wait().await, ErrorKind::Runtime, "credit");
}

#[tokio::test(start_paused = true)]
async fn silence_and_a_frame_that_never_ends_cost_15_seconds() {
    let (_guest, imitation, exec) = started((), command()).await.unwrap();
    let began = Instant::now();
    let drip = async {
        imitation.write(&b"\xf5g\x01\0\0\0\0\0\x01\0"[..]);
        loop {
            imitation.write("x");
            sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        code = exec.process.wait() => assert_lost(code, ErrorKind::Timeout, "15s"),
        () = drip => {}
    }
    assert_eq!(began.elapsed().as_secs(), 16);
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_only_chatters_holds_no_call_past_its_deadline() {
    let request = command().timeout(Duration::from_secs(3));
    let (guest, imitation, exec) = started((), request).await.unwrap();
    let began = Instant::now();
    let calls = async {
        assert_lost(exec.communicate(&[]).await, ErrorKind::Timeout, "may still run");
        assert_eq!((began.elapsed().as_secs(), guest.is_ready().await), (5, false));
        assert_lost(guest.read_file("/a", 10).await, ErrorKind::Timeout, "60s");
        assert_lost(
            guest.write_file("/a", vec![0; 8 << 20].into(), None).await,
            ErrorKind::Timeout,
            "60s",
        );
        assert_lost(guest.dial(80).await, ErrorKind::Timeout, "60s");
    };
    tokio::select! {
        () = calls => {}
        never = imitation.chatter() => never,
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_past_the_limit_and_a_name_with_a_slash_are_refused() {
    let (guest, imitation) = connect(()).await.unwrap();
    let (read, ()) =
        tokio::join!(biased; guest.read_file("/a", 10), async { imitation.data(vec![0; 11]) });
    assert_eq!(read.err().as_ref().and_then(Error::reason), Some(Reason::TooLarge));

    let (guest, imitation) = connect(()).await.unwrap();
    let answer = async {
        let (name, mut record) = (Blob(b"../../etc/passwd".to_vec()), Vec::new());
        let (owner, modified, xattrs) = Default::default();
        let entry = Entry { name, kind: Kind::File, size: 0, mode: 0, owner, modified, xattrs };
        write_record(&entry, &mut record).unwrap();
        imitation.data(record);
        imitation.say(1, Message::Exited { exit: Exit::default() });
        imitation.say(1, Message::End);
    };
    assert_lost(tokio::join!(biased; guest.list_dir("/"), answer).0, ErrorKind::Runtime, "name");
}

/// Says yes to each question for as long as it is set.
struct Flag(Arc<AtomicBool>);

#[async_trait]
impl Container for Flag {
    async fn is_paused(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    async fn took_guest_with_it(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_is_no_silence() {
    let paused = Arc::new(AtomicBool::new(true));
    let (_guest, _imitation, exec) = started(Flag(paused.clone()), command()).await.unwrap();
    assert!(timeout(Duration::from_secs(3600), exec.process.wait()).await.is_err());
    paused.store(false, Ordering::Relaxed);
    assert_lost(exec.process.wait().await, ErrorKind::Timeout, "15s");
}

#[tokio::test(start_paused = true)]
async fn a_command_dies_of_sigkill_only_if_its_container_took_the_guest() {
    for took in [true, false] {
        let container = Flag(Arc::new(AtomicBool::new(took)));
        let (_guest, imitation, exec) = started(container, command()).await.unwrap();
        drop(imitation);
        match exec.communicate(&[]).await {
            Ok(output) => assert!(took && output.signal == Some(Signal::KILL)),
            lost => assert_lost(lost, ErrorKind::Runtime, if took { "-" } else { "has ended" }),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_guest_that_says_it_is_fit_gets_a_call() {
    for is_stale in [false, true] {
        let (guest, imitation) = connect(()).await.unwrap();
        // It is slow, and not silent.
        let answer = async {
            let _ = timeout(Duration::from_secs(3), imitation.chatter()).await;
            imitation.say(0, Message::Checked { is_stale });
        };
        assert_eq!(tokio::join!(biased; guest.is_ready(), answer).0, !is_stale);
        assert_eq!(guest.is_spent(), is_stale);
    }

    let (began, (guest, _frozen)) = (Instant::now(), connect(()).await.unwrap());
    assert_eq!((guest.is_ready().await, began.elapsed().as_secs()), (false, 1));

    let (began, (guest, imitation)) = (Instant::now(), connect(()).await.unwrap());
    tokio::select! {
        is_ready = guest.is_ready() => assert_eq!((is_ready, began.elapsed().as_secs()), (false, 5)),
        never = imitation.chatter() => never,
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_reader_of_an_unchecked_request_can_decline_it_and_only_at_first() {
    for (is_checked, is_guessed, has_answered) in
        [(false, false, false), (true, false, false), (false, true, false), (false, false, true)]
    {
        let (guest, mut imitation) = connect(()).await.unwrap();
        let guest = if is_checked { guest } else { guest.unchecked().unwrap() };
        let decline = async {
            let nonce = imitation.nonce().await.unwrap_or_default() ^ u64::from(is_guessed);
            if has_answered {
                imitation.data(vec![0]);
            }
            imitation.say(1, Message::Declined { nonce });
        };
        let read = tokio::join!(guest.read_file("/a", 10), decline).0;
        let is_believed = read.as_ref().is_err_and(needs_new_guest);
        assert_eq!(is_believed, !(is_checked || is_guessed || has_answered));
        if !is_believed {
            assert_lost(read, ErrorKind::Runtime, "forged");
        }
    }
    let (guest, _imitation) = connect(()).await.unwrap();
    sleep(Duration::from_secs(1)).await;
    assert!(guest.unchecked().is_none());
}

#[tokio::test(start_paused = true)]
async fn no_failure_gets_a_request_sent_again() {
    use Subject::{Job, Lost, Path, Port, Program, Workdir};
    for subject in [Subject::Guest, Program, Workdir, Path, Port, Job, Lost] {
        for errno in 0..=133 {
            let (guest, imitation) = connect(()).await.unwrap();
            let (request, failure) = (command(), Failure::new(subject, errno, b""));
            let refuse = async { imitation.say(1, Message::Failed { failure }) };
            let error = tokio::join!(biased; guest.spawn(&request), refuse).0.unwrap_err();
            // That is what sends a command to the runtime's own exec.
            let is_absent = error.kind() == ErrorKind::Unsupported && error.subject().is_some();
            assert!(!needs_new_guest(&error) && !error.is_retryable() && !is_absent, "{error:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_command_that_has_started_cannot_be_refused() {
    for exit in [None, Some(Exit::default())] {
        let (_guest, imitation, exec) = started((), command()).await.unwrap();
        exit.into_iter().for_each(|exit| imitation.say(1, Message::Exited { exit }));
        imitation.say(1, Message::Failed { failure: Failure::new(Subject::Program, 2, b"true") });
        assert_lost(exec.communicate(&[]).await, ErrorKind::Runtime, "has started");
    }
}

#[tokio::test(start_paused = true)]
async fn a_command_cannot_have_the_pid_of_a_connection() {
    let ((guest, imitation), request) = (connect(()).await.unwrap(), command());
    let answer = async { imitation.say(1, Message::Started { pid: 0 }) };
    assert_lost(tokio::join!(biased; guest.spawn(&request), answer).0, ErrorKind::Runtime, "pid 0");
}

#[tokio::test(start_paused = true)]
async fn an_idle_guest_is_let_go() {
    let (guest, _imitation) = connect(()).await.unwrap();
    sleep(Duration::from_secs(29)).await;
    assert!(!guest.is_spent());
    sleep(Duration::from_secs(2)).await;
    let error = guest.spawn(&command()).await.unwrap_err();
    assert!(
        guest.is_spent()
            && needs_new_guest(&error)
            && error.is_retryable()
            && !error.is_outcome_unknown()
    );
}

#[tokio::test(start_paused = true)]
async fn output_that_goes_on_after_the_exit_is_given_up() {
    for size in [None, Some(1), Some(CHUNK_BYTES)] {
        let (_guest, imitation, exec) = started((), command()).await.unwrap();
        imitation.say(1, Message::Exited { exit: Exit { status: Some(0), ..Exit::default() } });
        let go_on = async {
            loop {
                size.iter().for_each(|size| imitation.data(vec![0; *size]));
                imitation.say(0, Message::Pong);
                sleep(Duration::from_millis(2)).await;
            }
        };
        tokio::select! {
            output = exec.communicate(&[]) => assert_lost(output, ErrorKind::Timeout, "does not end"),
            () = go_on => {}
        }
    }
}

#[tokio::test]
async fn a_flood_of_frames_keeps_no_request_from_being_sent() {
    let frame = |message: Message| {
        let mut frame = Vec::new();
        message.encode(0, &mut frame);
        Ok(Output::new(StreamKind::Stdout, frame))
    };
    let hello = futures::stream::iter([frame(Message::Hello { version: VERSION, uid: 0 })]);
    let flood = hello.chain(futures::stream::repeat(frame(Message::Pong))).boxed();
    let (input, mut sent) = tokio::io::duplex(4096);
    let guest = Guest::connect(Box::pin(input), flood, (), Timeouts::default()).await.unwrap();
    assert!(guest.answers().await);
    drop(guest);
    assert!(tokio::io::copy(&mut sent, &mut tokio::io::sink()).await.unwrap() > 0);
}
