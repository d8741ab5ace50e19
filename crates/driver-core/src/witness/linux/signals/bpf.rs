//! The few calls of `bpf(2)` and `perf_event_open(2)` that the trace needs.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use linux_raw_sys::ioctl::PERF_EVENT_IOC_SET_BPF;
use rustix::ioctl::{IntegerSetter, Opcode, ioctl};
use rustix::process::{Resource, Rlimit};

use crate::witness::linux::syscalls::{bpf, perf_event_open};

const MAP_CREATE: u32 = 0;
const MAP_LOOKUP: u32 = 1;
const MAP_UPDATE: u32 = 2;
const MAP_DELETE: u32 = 3;
const PROGRAM_LOAD: u32 = 5;
const PROGRAM_FOR_TRACEPOINT: u32 = 5;
const PERF_TYPE_SOFTWARE: u32 = 1;
const PERF_TYPE_TRACEPOINT: u32 = 2;
const PERF_DUMMY: u64 = 9;
const PERF_SET_BPF: Opcode = PERF_EVENT_IOC_SET_BPF as Opcode;

#[derive(Clone, Copy)]
pub(super) enum MapKind {
    Hash = 1,
    /// When it is full, the entry that was used longest ago makes room.
    LruHash = 9,
}

pub(super) struct Map {
    fd: OwnedFd,
    key_bytes: usize,
    value_bytes: usize,
}

/// A key or value of two words.
pub(super) fn pair(first: u32, second: u32) -> [u8; 8] {
    let words = [first, second].map(u32::to_ne_bytes);
    std::array::from_fn(|index| words[index / 4][index % 4])
}

/// Two 32-bit fields of an argument, in one 64-bit word.
fn word(first: u32, second: u32) -> u64 {
    u64::from_ne_bytes(pair(first, second))
}

fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

/// Runs `make` with no limit on locked memory, if that is allowed and it fails otherwise. Before
/// Linux 5.11 maps and programs count against that limit, whose default is 64 KiB.
fn unlimited<T>(make: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match make() {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let before = rustix::process::getrlimit(Resource::Memlock);
            let none = Rlimit { current: None, maximum: None };
            rustix::process::setrlimit(Resource::Memlock, none).map_err(|_| error)?;
            let made = make();
            rustix::process::setrlimit(Resource::Memlock, before)?;
            made
        }
        made => made,
    }
}

impl Map {
    pub(super) fn new(kind: MapKind, key: u32, value: u32, entries: u32) -> io::Result<Self> {
        let argument = [word(kind as u32, key), word(value, entries)];
        // SAFETY: the argument has no address, and the result is a new descriptor.
        let fd = unlimited(|| unsafe { Ok(OwnedFd::from_raw_fd(bpf(MAP_CREATE, &argument)?)) })?;
        Ok(Self { fd, key_bytes: key as usize, value_bytes: value as usize })
    }

    pub(super) fn number(&self) -> i32 {
        self.fd.as_raw_fd()
    }

    fn argument(&self, key: &[u8], value: u64) -> [u64; 3] {
        assert_eq!(key.len(), self.key_bytes);
        [word(self.number().cast_unsigned(), 0), address(key.as_ptr()), value]
    }

    pub(super) fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        let mut value = vec![0u8; self.value_bytes];
        let argument = self.argument(key, address(value.as_mut_ptr()));
        // SAFETY: the key and the value have the sizes that the map was made with.
        unsafe { bpf(MAP_LOOKUP, &argument) }.ok().map(|_| value)
    }

    pub(super) fn put(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        assert_eq!(value.len(), self.value_bytes);
        // SAFETY: the key and the value have the sizes that the map was made with.
        unsafe { bpf(MAP_UPDATE, &self.argument(key, address(value.as_ptr()))) }.map(drop)
    }

    pub(super) fn remove(&self, key: &[u8]) {
        // SAFETY: the key has the size that the map was made with. It fails only if it is absent.
        let _ = unsafe { bpf(MAP_DELETE, &self.argument(key, 0)) };
    }
}

/// Has the kernel verify and load a program for a tracepoint.
pub(super) fn load(instructions: &[[u8; 8]]) -> io::Result<OwnedFd> {
    // Older kernels lend their clock only to a program whose licence is compatible with theirs.
    let licence = c"Dual MIT/GPL";
    let head = word(PROGRAM_FOR_TRACEPOINT, instructions.len() as u32);
    let argument = [head, address(instructions.as_ptr()), address(licence.as_ptr())];
    // SAFETY: the addresses are those of that many instructions and of a C string, which are only
    // read. The result is a new descriptor.
    unlimited(|| unsafe { Ok(OwnedFd::from_raw_fd(bpf(PROGRAM_LOAD, &argument)?)) })
}

/// Opens an event for every process, which is disabled and so counts and samples nothing.
fn event(kind: u32, config: u64) -> io::Result<OwnedFd> {
    let disabled = if cfg!(target_endian = "little") { 1 } else { 1 << 63 };
    let attributes: [u64; 8] = [word(kind, 64), config, 0, 0, 0, disabled, 0, 0];
    // SAFETY: the first version of `perf_event_attr` has these 64 bytes and no address.
    unsafe { perf_event_open(&attributes) }
}

pub(super) fn may_attach() -> io::Result<()> {
    event(PERF_TYPE_SOFTWARE, PERF_DUMMY).map(drop)
}

/// Runs a program at a tracepoint, on every CPU, until the result is closed.
pub(super) fn attach(program: &OwnedFd, tracepoint: u64) -> io::Result<OwnedFd> {
    let event = event(PERF_TYPE_TRACEPOINT, tracepoint)?;
    // SAFETY: both descriptors are open, and this request takes a descriptor by value.
    unsafe {
        ioctl(&event, IntegerSetter::<PERF_SET_BPF>::new_usize(program.as_raw_fd() as usize))
    }?;
    Ok(event)
}
