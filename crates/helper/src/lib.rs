//! The program that runs beside a task while no driver does, and the files that it keeps.
//!
//! It is what the containerd and Podman backends share. Each installs and starts [`PROGRAM`] in its
//! own way, and reads the logs that it keeps through [`segments`]. A task may outlive a release, so
//! the layout of those logs only gains parts.

#[path = "../program/segments.rs"]
pub mod segments;

/// The program, for this crate's target. It is empty unless that is Linux.
pub const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/helper"));

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::segments::{list, prune};

    #[test]
    fn a_segment_that_is_followed_stays_with_those_after_it() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, path) = (folder.path(), |number: u64| folder.path().join(number.to_string()));
        (0..6).for_each(|number| fs::write(path(number), [0; 10]).unwrap());
        let follower = File::open(path(1)).unwrap();
        follower.lock_shared().unwrap();
        prune(folder, 25).unwrap();
        assert_eq!(list(folder).unwrap(), [1, 2, 3, 4, 5]);
        follower.unlock().unwrap();
        prune(folder, 25).unwrap();
        assert_eq!(list(folder).unwrap(), [3, 4, 5]);
    }
}
