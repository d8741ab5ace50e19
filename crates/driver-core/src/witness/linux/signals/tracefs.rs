//! A tracepoint's id and the layout of its record, which differ between kernels.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};

pub(super) struct Tracefs(OwnedFd);

/// The text of a tracepoint's `format` file.
pub(super) struct Format(String);

impl Tracefs {
    /// The host's mount, or else one that is attached nowhere and goes with its descriptor.
    pub(super) fn open() -> io::Result<Self> {
        let (folder, mode) = (OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        if let Ok(events) = rustix::fs::open("/sys/kernel/tracing/events", folder, mode) {
            return Ok(Self(events));
        }
        let context = rustix::mount::fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        rustix::mount::fsconfig_create(&context)?;
        let read_only = MountAttrFlags::MOUNT_ATTR_RDONLY;
        let root = rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, read_only)?;
        Ok(Self(rustix::fs::openat(&root, "events", folder, mode)?))
    }

    pub(super) fn format(&self, tracepoint: &str) -> io::Result<Format> {
        let path = format!("{tracepoint}/format");
        let file = rustix::fs::openat(&self.0, path, OFlags::CLOEXEC, Mode::empty())?;
        io::read_to_string(File::from(file)).map(Format)
    }
}

impl Format {
    pub(super) fn id(&self) -> io::Result<u64> {
        let id = self.0.lines().find_map(|line| line.strip_prefix("ID: ")?.parse().ok());
        id.ok_or_else(|| io::Error::other("a tracepoint has no id"))
    }

    /// The offset of a field of four bytes.
    pub(super) fn offset(&self, field: &str) -> io::Result<i16> {
        let before = format!(" {field};\toffset:");
        let rest = self.0.split_once(&before).and_then(|(_, rest)| rest.split_once(';'));
        let rest = rest.filter(|(_, rest)| rest.starts_with("\tsize:4;"));
        rest.and_then(|(offset, _)| offset.parse().ok())
            .ok_or_else(|| io::Error::other(format!("a tracepoint has no field `{field}`")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_found_by_its_whole_name_and_its_size() {
        let format = Format(
            "name: signal_generate\nID: 232\nformat:\n\
             \tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;\n\
             \tfield:long code;\toffset:16;\tsize:8;\tsigned:1;\n\
             \tfield:pid_t pid;\toffset:36;\tsize:4;\tsigned:1;\n"
                .to_owned(),
        );
        assert_eq!((format.id().unwrap(), format.offset("pid").unwrap()), (232, 36));
        assert!(format.offset("code").is_err());
    }
}
