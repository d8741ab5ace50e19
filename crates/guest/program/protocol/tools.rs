//! The first arguments that make the program a tool, and what the tools say when they fail.

/// `as USER ARGUMENT…`: become that user, and start anew with those arguments.
pub const AS: &str = "as";
/// `user USER FILE`: write that user's `UID:GID` to the file.
pub const USER: &str = "user";
/// `signal NUMBER alone|shared`: signal the container's task.
pub const SIGNAL: &str = "signal";
/// `stop NUMBER alone|shared`: the same, and wait for its end.
pub const STOP: &str = "stop";
/// `place [SOURCE TARGET MODE UID GID]…`: copy each source, unless that is empty, and give its
/// target that mode and owner. The numbers are decimal.
pub const PLACE: &str = "place";

/// The container has a pid namespace of its own.
pub const ALONE: &str = "alone";
/// It shares one.
pub const SHARED: &str = "shared";

/// The account files lack the user or the group.
pub const NO_SUCH_USER: &str = "there is no such user";
/// The container's own user may not become another.
pub const CANNOT_SWITCH: &str = "it may not become another user";
