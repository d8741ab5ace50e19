//! How much of a host a scenario may disturb.

/// How much a scenario disturbs, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Reach {
    /// Only its own containers and volumes.
    Containers,
    /// It also stops or kills the daemon.
    Daemon,
    /// It also uses the host's networks, ports or devices, adds images, or kills every daemon.
    Host,
}

impl Reach {
    /// Its name in lists.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Containers => "containers",
            Self::Daemon => "daemon",
            Self::Host => "host",
        }
    }

    pub(crate) const fn verb(self) -> &'static str {
        match self {
            Self::Containers => "runs containers",
            Self::Daemon => "stops the daemon",
            Self::Host => "needs a host of its own",
        }
    }
}
