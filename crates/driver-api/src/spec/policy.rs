//! When a sandbox is restarted, when its images are pulled, what its expiry does, and which
//! defaults it has.

words! {
    /// When a supervisor brings a sandbox back. Each policy includes the one before it.
    #[derive(Default)]
    RestartPolicy("a restart policy") {
        /// Never.
        #[default]
        Never = "never",
        /// After a runtime or host restart, the death of the anchor or a monitor, an eviction or a lost node.
        OnInterruption = "on-interruption",
        /// Also after a non-zero exit, a signal, an OOM kill, an unknown cause or failed liveness.
        OnFailure = "on-failure",
        /// After any end, another client's stop and the container's removal included.
        Always = "always",
    }
}

words! {
    /// Whether `create` and `replace` pull a sandbox's images.
    #[derive(Default)]
    PullPolicy("a pull policy") {
        /// Only one that the runtime lacks.
        #[default]
        Missing = "missing",
        /// Every time.
        Always = "always",
        /// Never.
        Never = "never",
    }
}

words! {
    /// What a supervisor does to a sandbox that has expired.
    #[derive(Default)]
    OnExpiry("an action on expiry") {
        /// Stop it. Its files stay, and `start` gives it a new lifetime.
        #[default]
        Stop = "stop",
        /// Delete it, with the volumes of its images. Named volumes stay.
        Delete = "delete",
    }
}

words! {
    /// A set of defaults. Whatever the spec itself sets wins.
    #[derive(Default)]
    Profile("a profile") {
        /// For code that nobody has vouched for: not root, no privileges, a read-only root, limits,
        /// and no way into private networks.
        #[default]
        Untrusted = "untrusted",
    }
}
