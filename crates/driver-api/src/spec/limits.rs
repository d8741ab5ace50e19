//! The limits past which input is refused.

use std::time::Duration;

/// The length of a sandbox's, container's or volume's name.
pub const NAME_CHARS: usize = 63;

/// The workloads in one sandbox.
pub const CONTAINERS: usize = 64;

/// The items in one list of a spec, such as its ports or a container's volumes.
pub const LIST_ITEMS: usize = 1024;

/// The smallest `log_size`.
pub const MIN_LOG_BYTES: u64 = 1 << 20;

/// The size of a spec file, and of all the text and files in a spec.
pub const SPEC_BYTES: usize = 4 << 20;

/// The size of one argument or one `KEY=value` pair. Linux cannot pass a longer one.
pub const ARGUMENT_BYTES: usize = (128 << 10) - 1;

/// The size of one label, key and value together. containerd stores no longer one.
pub const LABEL_BYTES: usize = 4096;

/// The smallest memory limit. A runtime cannot start a process in less.
pub const MIN_MEMORY_BYTES: u64 = 6 << 20;

/// The size of the reason given for a request.
pub const REASON_BYTES: usize = 4096;

/// The longest grace period, timeout or probe period.
pub const LONGEST_WAIT: Duration = Duration::from_secs(7 * 24 * 3600);

/// How much of each output stream `exec` captures.
pub const EXEC_OUTPUT_BYTES: usize = 16 << 20;

/// The size of a file that `read_file` reads, unless its options say otherwise.
pub const READ_FILE_BYTES: u64 = 16 << 20;

/// The entries in a folder that `list_dir` lists.
pub const FOLDER_ENTRIES: usize = 100_000;

/// Label keys that start with this belong to the driver.
pub const RESERVED_LABEL_PREFIX: &str = "sandbox-driver.";

/// The size of a name or a link's target in an archive. Linux takes no longer path.
pub const ARCHIVE_NAME_BYTES: usize = 4096;

/// The size of one entry's extended headers in an archive, or of its map of holes.
pub const ARCHIVE_HEADER_BYTES: usize = 1 << 20;

/// The entries in an archive that is copied.
pub const ARCHIVE_ENTRIES: u64 = 10_000_000;

/// The entries in an archive of images, not counting what is inside its layers.
pub const IMAGE_ARCHIVE_ENTRIES: usize = 20_000;

/// The size of an image's index, manifest or config.
pub const MANIFEST_BYTES: u64 = 16 << 20;

/// The size of a seccomp profile, of Docker's config file, or of a credential helper's answer.
pub const SETTINGS_BYTES: u64 = 4 << 20;
/// The shortest `ttl` or `idle_timeout`.
pub const SHORTEST_LIFETIME: Duration = Duration::from_millis(100);
/// The longest one.
pub const LONGEST_LIFETIME: Duration = Duration::from_secs(3650 * 24 * 3600);
/// The size of a selector.
pub const SELECTOR_BYTES: usize = 64 << 10;
