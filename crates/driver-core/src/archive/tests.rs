//! Hostile and broken archives.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use std::io::{Seek, Write};

use tar::{Builder, EntryType};
use tokio::io::AsyncReadExt;

use super::unpack::unpack;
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

#[test]
fn no_entry_leaves_its_destination() {
    use EntryType::{Directory, Link, Regular, Symlink};
    let top = (Directory, "top", "");
    for entries in [
        &[top, (Regular, "top/../../outside/file", "")][..],
        &[top, (Regular, "/absolute", "")],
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
        for error in [
            unpack(&bytes[..], &folder.path().join("copy")),
            relay(&bytes[..], &mut io::sink(), |_| Ok(())),
        ] {
            let error = error.unwrap_err().to_string();
            assert!(error.contains("would leave") || error.contains("a link"), "{entries:?}");
        }
        assert_eq!(fs::read_dir(outside).unwrap().count(), 1, "{entries:?}");
    }
}

#[test]
fn a_link_that_an_earlier_copy_left_is_followed_only_with_a_slash() {
    let (folder, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    std::os::unix::fs::symlink(outside.path(), folder.path().join("link")).unwrap();
    let bytes = archive(&[(EntryType::Directory, "top", ""), (EntryType::Regular, "top/file", "")]);
    assert!(unpack(&bytes[..], &folder.path().join("link")).is_err());
    assert!(!outside.path().join("file").exists());
    unpack(&bytes[..], &folder.path().join("link/")).unwrap();
    assert!(outside.path().join("file").exists());
}

#[test]
fn a_copy_has_no_setuid_bit_and_no_device() {
    let folder = tempfile::tempdir().unwrap();
    let entries = [(EntryType::Regular, "top/su", ""), (EntryType::Block, "top/disk", "")];
    unpack(&archive(&entries)[..], folder.path()).unwrap();
    let mode = folder.path().join("su").metadata().unwrap().permissions().mode();
    assert_eq!((mode & 0o7777, folder.path().join("disk").exists()), (0o755, false));
}

#[test]
fn an_archive_that_stops_before_its_end_block_is_refused() {
    let mut archive = Builder::new(Vec::new());
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o644);
    header.set_size(4);
    archive.append_data(&mut header, "file", &b"text"[..]).unwrap();
    let (bytes, folder) = (archive.into_inner().unwrap(), tempfile::tempdir().unwrap());
    for length in [0, 100, 514, 1024] {
        let cut = &bytes[..length];
        for outcome in
            [unpack(cut, &folder.path().join("copy")), relay(cut, &mut io::sink(), |_| Ok(()))]
        {
            assert!(outcome.unwrap_err().to_string().contains("cut short"), "{length}");
        }
    }
}

#[test]
fn a_sparse_file_arrives_whole() {
    let (mut file, folder) = (tempfile::tempfile().unwrap(), tempfile::tempdir().unwrap());
    file.seek(io::SeekFrom::Start(1 << 20)).unwrap();
    file.write_all(b"end").unwrap();
    file.rewind().unwrap();
    let (mut sparse, mut relayed) = (Builder::new(Vec::new()), Vec::new());
    sparse.append_file("holes", &mut file).unwrap();
    let sparse = sparse.into_inner().unwrap();
    relay(&sparse[..], &mut relayed, |_| Ok(())).unwrap();
    for bytes in [sparse, relayed] {
        unpack(&bytes[..], &folder.path().join("copy")).unwrap();
        let copy = fs::read(folder.path().join("copy")).unwrap();
        assert!(copy.len() == (1 << 20) + 3 && copy.ends_with(b"\0end"));
    }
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
    assert_eq!(tar::Archive::new(&out.1[..]).entries().unwrap().count(), 1);
}

#[tokio::test]
async fn a_writer_that_panics_breaks_its_stream() {
    let mut reader = produce(|_| panic!("a bug"));
    assert!(reader.read_to_end(&mut Vec::new()).await.is_err());
}
