//! Hostile and broken archives.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType};
use tokio::io::AsyncReadExt;

use super::*;

/// Entries of a kind, a name and a link's target, with names that the builder would refuse.
fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut archive = Builder::new(Vec::new());
    for (kind, name, target) in entries {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(*kind);
        header.set_mode(0o4755);
        header.set_size(0);
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_cksum();
        archive.append(&header, io::empty()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn to_host(archive: &[u8], top: &Path) -> io::Result<()> {
    unpack(archive, Tree::new(None, top), Side::Host)
}

fn read_all(archive: impl Read) -> io::Result<Vec<(Entry, Vec<u8>)>> {
    let (mut entries, mut all) = (Entries::new(archive), Vec::new());
    while let Some(entry) = entries.next_entry()? {
        let mut content = Vec::new();
        (&mut entries).take(1 << 21).read_to_end(&mut content)?;
        all.push((entry, content));
    }
    Ok(all)
}

#[test]
fn no_entry_leaves_its_destination() {
    use EntryType::{Directory, Link, Regular, Symlink};
    let top = (Directory, "top", "");
    for entries in [
        &[top, (Regular, "top/../../outside/file", "")][..],
        &[top, (Symlink, "top/link", "../outside"), (Regular, "top/link/file", "")],
        &[top, (Symlink, "top/link", "../outside"), (Directory, "top/link", "")],
        &[top, (Symlink, "top/link", "../outside"), (Link, "top/hard", "top/link/kept")],
        &[top, (Link, "top/hard", "../outside/kept")],
        &[(Symlink, "top", "outside"), (Regular, "top/file", "")],
    ] {
        let (folder, bytes) = (tempfile::tempdir().unwrap(), archive(entries));
        let outside = folder.path().join("outside");
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("kept"), "").unwrap();
        let error = to_host(&bytes, &folder.path().join("copy")).unwrap_err().to_string();
        assert!(error.contains("would leave") || error.contains("a link"), "{entries:?}");
        assert_eq!(fs::read_dir(outside).unwrap().count(), 1, "{entries:?}");
    }
    let absolute = read_all(&archive(&[(Regular, "/etc/./passwd", "")])[..]).unwrap();
    assert_eq!(absolute[0].0.name, Path::new("etc/passwd"));
}

#[test]
fn a_link_that_an_earlier_copy_left_is_followed_only_with_a_slash() {
    let (folder, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    std::os::unix::fs::symlink(outside.path(), folder.path().join("link")).unwrap();
    let bytes = archive(&[(EntryType::Directory, "top", ""), (EntryType::Regular, "top/file", "")]);
    assert!(to_host(&bytes, &folder.path().join("link")).is_err());
    assert!(!outside.path().join("file").exists());
    to_host(&bytes, &folder.path().join("link/")).unwrap();
    assert!(outside.path().join("file").exists());
}

#[test]
fn a_copy_has_no_setuid_bit_and_no_device() {
    let folder = tempfile::tempdir().unwrap();
    let entries = [(EntryType::Regular, "top/su", ""), (EntryType::Block, "top/disk", "")];
    to_host(&archive(&entries), folder.path()).unwrap();
    let mode = folder.path().join("su").metadata().unwrap().permissions().mode();
    assert_eq!((mode & 0o7777, folder.path().join("disk").exists()), (0o755, false));
}

#[test]
fn an_archive_that_stops_before_its_end_block_is_refused_and_leaves_no_half_file() {
    let (mut bytes, folder) = (Vec::new(), tempfile::tempdir().unwrap());
    Entry::new("file", Kind::File(4), 0o644).write(&b"text"[..], &mut bytes).unwrap();
    for length in [0, 100, 514, 1024] {
        let error = to_host(&bytes[..length], &folder.path().join("copy")).unwrap_err();
        assert!(error.to_string().contains("cut short"), "{length}");
        assert_eq!(folder.path().join("copy").exists(), length == 1024);
    }
}

#[test]
fn what_does_not_fit_a_header_is_written_so_that_another_reader_agrees() {
    for length in 90..1100 {
        let entry = Entry {
            name: "n".repeat(length).into(),
            kind: Kind::Symlink("t".repeat(length).into()),
            mode: 0o777,
            owner: (u32::MAX - 1, 7),
            modified: -5,
            xattrs: vec![("user.a".to_owned(), b"=\0".to_vec())],
        };
        let mut bytes = Vec::new();
        entry.write(io::empty(), &mut bytes).and(write_end(&mut bytes)).unwrap();
        let mut theirs = tar::Archive::new(&bytes[..]);
        let theirs = theirs.entries().unwrap().next().unwrap().unwrap();
        assert_eq!(theirs.path().unwrap(), entry.name);
        assert_eq!(theirs.link_name_bytes().unwrap().len(), length);
        assert_eq!(read_all(&bytes[..]).unwrap(), [(entry, Vec::new())]);
    }
}

#[test]
fn a_name_or_a_header_past_its_limit_is_refused_unread() {
    for (kind, size) in [
        (EntryType::GNULongName, 4098),
        (EntryType::XHeader, 2 << 20),
        (EntryType::GNULongLink, 1 << 40),
    ] {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_cksum();
        let error = read_all(&header.as_bytes()[..]).unwrap_err().to_string();
        assert!(error.contains("limit"), "{error}");
    }
}

#[test]
fn a_sparse_file_arrives_whole_and_a_damaged_one_never_panics() {
    use std::os::unix::fs::FileExt;
    let mut file = tempfile::tempfile().unwrap();
    (0..9).for_each(|part| file.write_all_at(b"end", part << 17).unwrap());
    let mut sparse = Builder::new(Vec::new());
    sparse.append_file("holes", &mut file).unwrap();
    let long = Entry::new("n".repeat(200), Kind::File(1), 0o644);
    long.write(&b"x"[..], sparse.get_mut()).unwrap();
    let sparse = sparse.into_inner().unwrap();
    let content = &read_all(&sparse[..]).unwrap()[0].1;
    assert!(content.len() == (1 << 20) + 3 && content.ends_with(b"\0end"));

    let (mut rng, mut refused) = (fastrand::Rng::with_seed(1), 0);
    let headers = [0, 512, sparse.len() - 3072, sparse.len() - 2560];
    for _ in 0..500 {
        let (mut bytes, at) = (sparse.clone(), headers[rng.usize(..headers.len())]);
        bytes[at + rng.usize(..512)] = [b'7', b'9', 0xff, 0x80, 0][rng.usize(..5)];
        if bytes[at + 257..].starts_with(b"ustar") {
            let mut header = tar::Header::from_byte_slice(&bytes[at..at + 512]).clone();
            header.set_cksum();
            bytes[at..at + 512].copy_from_slice(header.as_bytes());
        }
        refused += usize::from(read_all(&bytes[..]).is_err());
    }
    assert!(refused > 50, "{refused}");
}

#[test]
fn a_file_that_vanishes_while_its_folder_is_packed_is_left_out() {
    /// Removes the file as the folder's own header is written, which is after its listing.
    struct Remover(PathBuf, Vec<u8>);
    impl Write for Remover {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            let _ = fs::remove_file(&self.0);
            self.1.write(bytes)
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let mut out = Remover(folder.path().join("brief"), Vec::new());
    fs::write(&out.0, "").unwrap();
    pack(folder.path(), "top".as_ref(), Owners::Root, &mut out).unwrap();
    assert_eq!(read_all(&out.1[..]).unwrap().len(), 1);
}

#[tokio::test]
async fn a_writer_that_panics_breaks_its_stream() {
    let mut reader = produce(|_| panic!("a bug"));
    assert!(reader.read_to_end(&mut Vec::new()).await.is_err());
}
