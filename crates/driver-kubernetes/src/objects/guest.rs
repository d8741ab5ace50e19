//! The guest as ConfigMaps, which need no registry and no container to fill them.
//!
//! It is larger than the 1 MiB that one holds. But the kernel maps two files for a program: itself,
//! and the interpreter that it names. So the end of the code is moved to an "interpreter" that has
//! the same addresses and the same entry point, and the two run as the whole did.

use std::sync::LazyLock;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::names::{Part, digest};

pub(super) const GUEST_FOLDER: &str = "/dev/.sandbox-guest";
pub(crate) const GUEST_PROGRAM: &str = "/dev/.sandbox-guest/sandbox-guest";
const FILES: [&str; 2] = ["sandbox-guest", "sandbox-guest.rest"];

/// What a ConfigMap holds, less room for its key.
const PART_BYTES: usize = (1 << 20) - 1024;
/// The largest page of the architectures that the guest is built for.
const PAGE: usize = 1 << 16;

pub(crate) struct GuestParts {
    /// The ConfigMaps' names, which differ for each build.
    pub names: [String; 2],
    files: [Vec<u8>; 2],
}

impl GuestParts {
    /// `None` in a build that has no guest.
    pub(crate) fn get() -> Option<&'static Self> {
        static PARTS: LazyLock<Option<GuestParts>> = LazyLock::new(|| {
            let program = sandbox_driver_guest::PROGRAM;
            let files = split(program, &format!("{GUEST_FOLDER}/{}", FILES[1]))?;
            let digest = digest(program, 16);
            Some(GuestParts {
                names: [0, 1].map(|part| format!("sandbox-guest.{digest}-{part}")),
                files,
            })
        });
        PARTS.as_ref()
    }

    pub(crate) fn config_map(&self, part: usize) -> ConfigMap {
        let (name, labels) = (Some(self.names[part].clone()), Some(Part::Guest.labels(None)));
        ConfigMap {
            metadata: ObjectMeta { name, labels, ..ObjectMeta::default() },
            binary_data: Some(
                [(FILES[part].to_owned(), ByteString(self.files[part].clone()))].into(),
            ),
            immutable: Some(true),
            data: None,
        }
    }
}

/// The size of the header of a 64-bit ELF file, and the places in it that change here.
const HEADER_BYTES: usize = 64;
const TABLE_AT: usize = 32;
const SECTIONS_AT: usize = 40;
const COUNT_AT: usize = 56;
const SEGMENT_BYTES: usize = 56;
const PT_LOAD: u32 = 1;
const PT_INTERP: u32 = 3;
const PT_NOTE: u32 = 4;

/// One program header.
#[derive(Clone, Copy, Default)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    file_size: usize,
    memory_size: usize,
    align: usize,
}

fn word(bytes: &[u8], at: usize) -> Option<usize> {
    u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?).try_into().ok()
}

impl Segment {
    fn read(bytes: &[u8]) -> Option<Self> {
        let [kinds, offset, address, _, file_size, memory_size, align] =
            [0, 8, 16, 24, 32, 40, 48].map(|at| word(bytes, at));
        let (kind, flags) = (kinds? as u32, (kinds? as u64 >> 32) as u32);
        Some(Self {
            kind,
            flags,
            offset: offset?,
            address: address?,
            file_size: file_size?,
            memory_size: memory_size?,
            align: align?,
        })
    }

    fn bytes(self) -> impl Iterator<Item = u8> {
        let Self { kind, flags, offset, address, file_size, memory_size, align } = self;
        let words = [offset, address, address, file_size, memory_size, align];
        [kind, flags]
            .into_iter()
            .flat_map(u32::to_le_bytes)
            .chain(words.into_iter().flat_map(|word| (word as u64).to_le_bytes()))
    }
}

/// Splits a static, little-endian program in two. The second file must be at `second_path`.
pub(super) fn split(program: &[u8], second_path: &str) -> Option<[Vec<u8>; 2]> {
    let (table, count) = (word(program, TABLE_AT)?, word(program, COUNT_AT)? & 0xffff);
    let table = table..table + count * SEGMENT_BYTES;
    let segments = program.get(table.clone())?.chunks(SEGMENT_BYTES).map(Segment::read);
    let mut segments: Vec<_> = segments.collect::<Option<_>>()?;
    let loads =
        segments.iter_mut().filter(|own| own.kind == PT_LOAD && own.file_size == own.memory_size);
    let code = loads.max_by_key(|own| own.file_size)?;

    // The cut is at the start of a page in memory, and what follows it moves by whole pages.
    let end = code.offset + code.file_size;
    let address = (code.address + code.file_size / 3).next_multiple_of(PAGE);
    let cut = code.offset + (address - code.address);
    let (size, removed) = (end.checked_sub(cut)?, (end - cut) / PAGE * PAGE);
    let moved = Segment { offset: PAGE, address, file_size: size, memory_size: size, ..*code };
    (code.file_size, code.memory_size) = (cut - code.offset, cut - code.offset);
    segments.iter_mut().filter(|own| own.offset >= end).for_each(|own| own.offset -= removed);
    let mut first = [&program[..cut], program.get(cut + removed..)?].concat();

    // Nothing reads a note as the program runs, so the header of one can name the second file.
    let name = [second_path.as_bytes(), b"\0"].concat();
    *segments.iter_mut().find(|own| own.kind == PT_NOTE)? = Segment {
        kind: PT_INTERP,
        offset: first.len(),
        file_size: name.len(),
        align: 1,
        ..Segment::default()
    };
    first.extend(name);
    first.splice(table, segments.into_iter().flat_map(Segment::bytes));
    first[SECTIONS_AT..][..8].fill(0);
    first[COUNT_AT + 4..HEADER_BYTES].fill(0);

    let mut second = first[..HEADER_BYTES].to_vec();
    second[TABLE_AT..][..8].copy_from_slice(&(HEADER_BYTES as u64).to_le_bytes());
    second[COUNT_AT..][..2].copy_from_slice(&1_u16.to_le_bytes());
    second.extend(moved.bytes());
    second.resize(PAGE, 0);
    second.extend(&program[cut..end]);
    Some([first, second]).filter(|files| files.iter().all(|file| file.len() <= PART_BYTES))
}
