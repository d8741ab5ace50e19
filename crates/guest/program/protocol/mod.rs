//! What the driver and the guest say to each other, over the guest's standard streams.
//!
//! The guest begins with [`Message::Hello`]. Each [`Request`] then gets a channel of its own, which
//! the driver numbers. A channel carries input one way and output the other, each within a window
//! that its reader renews, so that no channel ever holds up another.
//!
//! A container keeps the guest that it was made with. So within one [`VERSION`] a message only gains
//! fields at its end, which an older reader ignores, and a guest refuses a request that it does not
//! know.

#[macro_use]
mod wire;
mod frame;
mod messages;
pub mod tools;

pub use frame::{Decoder, Frame, Malformed, encode_data};
pub use messages::{Entry, Exit, Failure, Job, Kind, Message, Request, Run, Size, Subject, clip};
pub use wire::{Blob, Wire, read_record, write_record};

/// The version of the protocol.
pub const VERSION: u32 = 1;
/// The most bytes in one [`Message::Data`].
pub const CHUNK_BYTES: usize = 64 << 10;
/// The longest frame that the guest may send.
pub const REPLY_BYTES: usize = CHUNK_BYTES + 64;
/// The longest frame that the driver may send. Linux takes no command line near as long.
pub const REQUEST_BYTES: usize = 8 << 20;
/// How much output of one channel may be unread.
pub const OUTPUT_WINDOW: usize = 768 << 10;
/// How much input of one channel may wait in the guest.
pub const INPUT_WINDOW: usize = 256 << 10;
/// What each piece of output takes from the window besides its bytes, so that many small pieces are
/// bounded as well.
pub const PIECE_COST: usize = 64;
/// How much of each of its output streams a detached command keeps.
pub const KEPT_OUTPUT_BYTES: usize = 1 << 20;
/// For how long a detached command is remembered after its end.
pub const KEPT_SECONDS: u64 = 3600;

/// Linux's numbers for the errors that have a meaning here, whatever system the driver is on.
#[allow(missing_docs)]
pub mod errno {
    pub const EPERM: i32 = 1;
    pub const ENOENT: i32 = 2;
    pub const ESRCH: i32 = 3;
    pub const EIO: i32 = 5;
    pub const E2BIG: i32 = 7;
    pub const ENOEXEC: i32 = 8;
    pub const EAGAIN: i32 = 11;
    pub const ENOMEM: i32 = 12;
    pub const EACCES: i32 = 13;
    pub const EBUSY: i32 = 16;
    pub const EEXIST: i32 = 17;
    pub const ENODEV: i32 = 19;
    pub const ENOTDIR: i32 = 20;
    pub const EISDIR: i32 = 21;
    pub const EINVAL: i32 = 22;
    pub const EMFILE: i32 = 24;
    pub const EFBIG: i32 = 27;
    pub const ENOSPC: i32 = 28;
    pub const EROFS: i32 = 30;
    pub const ENAMETOOLONG: i32 = 36;
    pub const ENOSYS: i32 = 38;
    pub const ENOTEMPTY: i32 = 39;
    pub const ELOOP: i32 = 40;
    pub const ENOTSUP: i32 = 95;
    pub const ECONNRESET: i32 = 104;
    pub const ECONNREFUSED: i32 = 111;
    pub const EINPROGRESS: i32 = 115;
    pub const EDQUOT: i32 = 122;
}
