//! The process connector's messages, as `linux/cn_proc.h` lays them out.

use crate::witness::linux::decode::bytes_at;

/// Offsets in a message: a netlink header of 16 bytes, the connector's of 20, and the event.
const ACK: usize = 28;
pub(super) const KIND: usize = 36;
const STAMP: usize = 44;
const ERROR: usize = 52;
pub(super) const THREAD: usize = 52;
pub(super) const PROCESS: usize = 56;
pub(super) const STATUS: usize = 60;

pub(super) const KIND_ACK: u32 = 0;
pub(super) const KIND_EXIT: u32 = 0x8000_0000;

#[derive(Clone, Copy)]
pub(super) struct ThreadExit {
    pub process: u32,
    pub thread: u32,
    pub status: i32,
    pub stamp: u64,
}

pub(super) enum Message {
    Exit(ThreadExit),
    /// The answer to some listener's request: that request's number, and its error or 0.
    Acknowledged((u32, i32)),
    /// Records were dropped.
    Overflow,
    Other,
}

pub(super) fn parse(message: &[u8]) -> Option<Message> {
    let word = |offset| bytes_at(message, offset).map(u32::from_ne_bytes);
    match word(KIND)? {
        KIND_ACK => Some(Message::Acknowledged((word(ACK)?, word(ERROR)?.cast_signed()))),
        KIND_EXIT => Some(Message::Exit(ThreadExit {
            process: word(PROCESS)?,
            thread: word(THREAD)?,
            status: word(STATUS)?.cast_signed(),
            stamp: u64::from_ne_bytes(bytes_at(message, STAMP)?),
        })),
        _ => None,
    }
}
