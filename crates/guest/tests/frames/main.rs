//! The frame decoder, on seeded frames and on seeded damage to them.

mod check;

use check::{any_bytes, decode, encode};
use fastrand::Rng;
use sandbox_driver_guest::protocol::{
    self, Blob, Exit, Failure, Frame, Job, Malformed, Message, Request, Run, Size, Subject,
    encode_data,
};

const SEEDS: u64 = 2000;

fn frame(rng: &mut Rng) -> Frame {
    let bytes = Blob((0..rng.usize(..300)).map(|_| rng.u8(..)).collect());
    let text: String = (0..rng.usize(..20)).map(|_| rng.char(..)).collect();
    let words = vec![text.clone(); rng.usize(..4)];
    let (flag, number) = (rng.bool(), rng.u32(..));
    let exit =
        Exit { status: flag.then(|| rng.i32(..)), timed_out: rng.bool(), beyond_reach: flag };
    let timeout_ms = rng.bool().then(|| rng.u64(..));
    let message = match rng.u8(..9) {
        0 => Message::Hello { version: number, uid: rng.u32(..) },
        1 => Message::Data { is_stderr: flag, bytes },
        2 => Message::Credit { bytes: number },
        3 => Message::Exited { exit },
        4 => Message::Failed { failure: Failure::new(Subject::Path, rng.i32(..), &bytes.0) },
        5 => {
            let (started_ms, dropped, exit) = (rng.i64(..), rng.u64(..), flag.then_some(exit));
            let job = Job { pid: number, command: words, started_ms, timeout_ms, dropped, exit };
            Message::Found { job }
        }
        6 => {
            let run = Run {
                command: words,
                env: vec![(text.clone(), text.clone())],
                workdir: flag.then_some(text),
                stdin: rng.bool(),
                terminal: rng.bool().then(|| Size { columns: rng.u16(..), rows: rng.u16(..) }),
                timeout_ms,
                detach: None,
            };
            Message::Open { request: Request::Run { run }, nonce: timeout_ms }
        }
        7 => Message::Open {
            request: Request::Read { path: bytes, limit: rng.u64(..) },
            nonce: None,
        },
        _ => Message::Close,
    };
    Frame { channel: rng.u32(..), message }
}

fn frames(rng: &mut Rng) -> Vec<Frame> {
    (0..rng.usize(1..8)).map(|_| frame(rng)).collect()
}

#[test]
fn frames_come_back_however_they_are_cut() {
    for mut rng in (0..SEEDS).map(Rng::with_seed) {
        let sent = frames(&mut rng);
        assert_eq!(decode(&encode(&sent), rng.usize(1..100)), (sent, None));
    }
}

#[test]
fn damaged_frames_give_one_answer_in_bounded_memory() {
    for mut rng in (0..SEEDS).map(Rng::with_seed) {
        let mut bytes = encode(&frames(&mut rng));
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            match rng.u8(..3) {
                0 => bytes[at] = rng.u8(..),
                1 => bytes.insert(at, 0xff),
                _ => _ = bytes.remove(at),
            }
        }
        any_bytes(&bytes, rng.usize(1..100));
    }
}

#[test]
fn garbage_and_an_endless_frame_are_refused_at_once() {
    assert_eq!(decode(b"y", 1).1, Some(Malformed::NotAFrame));
    assert_eq!(decode(b"\xf5g\x01\0\0\0\xff\xff\xff\xff", 1).1, Some(Malformed::TooLong(u32::MAX)));
    let huge_list = b"\xf5g\x01\0\0\0\x09\0\0\0\x09\0\0\0\0\xff\xff\xff\xff";
    assert_eq!(decode(huge_list, 1).1, Some(Malformed::NotAMessage));
}

/// A container keeps its guest across releases.
#[test]
fn version_1_keeps_its_bytes_and_tolerates_later_fields_and_requests() {
    let message = Message::Data { is_stderr: true, bytes: Blob(b"hi".to_vec()) };
    let (data, mut borrowed) = (Frame { channel: 2, message }, Vec::new());
    encode_data(2, true, b"hi", &mut borrowed);
    assert_eq!(borrowed, b"\xf5g\x02\0\0\0\x08\0\0\0\x04\x01\x02\0\0\0hi");
    assert_eq!(decode(&borrowed, 1), (vec![data], None));

    let only = |bytes: &[u8]| decode(bytes, 1).0.pop().map(|frame| frame.message);
    let hello = b"\xf5g\0\0\0\0\x0c\0\0\0\0\x01\0\0\0\xe8\x03\0\0new";
    assert_eq!(only(hello), Some(Message::Hello { version: 1, uid: 1000 }));
    let open = b"\xf5g\x01\0\0\0\x06\0\0\0\x03\0\xc8new";
    assert_eq!(only(open), Some(Message::Open { nonce: None, request: Request::Unknown }));
}
