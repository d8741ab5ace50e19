//! Each problem that the doctor knows, with its fix.

use std::fmt;

use sandbox_driver::{Candidate, Capability, Detected, Endpoint, Error, ErrorKind};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Severity {
    /// Other commands fail.
    Error,
    /// They work, but can do or know less.
    Warning,
}

#[derive(Serialize)]
pub(super) struct Problem {
    pub severity: Severity,
    message: String,
    fix: String,
    /// For an error, the kind that decides the exit status.
    #[serde(skip)]
    pub failure: Option<ErrorKind>,
}

impl Problem {
    pub(super) fn new(
        severity: Severity,
        kind: ErrorKind,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        let failure = (severity == Severity::Error).then_some(kind);
        Self { severity, message: message.into(), fix: fix.into(), failure }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = if self.severity == Severity::Error { "error:" } else { "warning:" };
        write!(f, "{label:<8} {}\n{:<8} {}", self.message, "fix:", self.fix)
    }
}

fn scheme(candidate: &Candidate) -> String {
    candidate.url.parse::<Endpoint>().map(|url| url.scheme().to_owned()).unwrap_or_default()
}

/// Whether this user sees no socket there.
pub(super) fn is_absent(candidate: &Candidate) -> bool {
    candidate
        .url
        .parse::<Endpoint>()
        .is_ok_and(|url| url.socket().is_some_and(|path| !path.exists()))
}

pub(super) fn no_runtime() -> Problem {
    let fix = "install and start Docker, Podman's API socket or containerd, or name a socket with \
               --runtime";
    Problem::new(
        Severity::Error,
        ErrorKind::Unreachable,
        "there is no runtime at a usual socket",
        fix,
    )
}

pub(super) fn with_candidate(candidate: &Candidate, error: &Error, severity: Severity) -> Problem {
    let setting = candidate.variable.as_deref().unwrap_or("--runtime");
    let (kind, scheme) = (error.kind(), scheme(candidate));
    let fix = match (kind, &*scheme) {
        (ErrorKind::PermissionDenied, "kubernetes") => {
            "log in again, until `kubectl get pods` works with the same kubeconfig and context".to_owned()
        }
        (_, "kubernetes") => {
            "check the context's server with `kubectl cluster-info`, or name another as kubernetes://CONTEXT".to_owned()
        }
        (ErrorKind::InvalidInput, _) if error.message().contains("Docker context") => {
            "choose a context on a Unix socket with `docker context use`, or name a socket with --runtime".to_owned()
        }
        (ErrorKind::InvalidInput, _) => {
            format!("set {setting} to a Unix socket. `ssh -L` can forward one from another host")
        }
        (ErrorKind::PermissionDenied, "http" | "https" | "http+unix") => {
            "set SANDBOX_TOKEN to a token of the server's, and for a socket, run as the server's user".to_owned()
        }
        (_, "https") if error.message().contains("certificate") => {
            "set SANDBOX_CA_FILE to the server's certificate or its authority's, and use a name that it has".to_owned()
        }
        (_, "http" | "https" | "http+unix") => {
            format!("start `sandboxctl serve` there, or set {setting} to the URL that it prints")
        }
        (ErrorKind::PermissionDenied, "docker") => {
            "run as root, or join the socket's group (`sudo usermod -aG docker $USER`) and log in again".to_owned()
        }
        (ErrorKind::PermissionDenied, "podman") => {
            "run as root, or start a socket of your own with `systemctl --user enable --now podman.socket`".to_owned()
        }
        (ErrorKind::PermissionDenied, "containerd") => {
            "run as root, since the right to open the socket is not enough, or use Docker or Podman".to_owned()
        }
        (ErrorKind::PermissionDenied, _) => "run as root".to_owned(),
        (ErrorKind::Store, _) => "set TMPDIR to a folder that this user can write".to_owned(),
        (ErrorKind::Unreachable | ErrorKind::Timeout, "podman") => format!(
            "start Podman's API with `systemctl start podman.socket` (rootless: add --user), or set {setting} to its socket"
        ),
        (ErrorKind::Unreachable | ErrorKind::Timeout, _) => {
            format!("start the daemon with `systemctl start {scheme}`, or set {setting} to its socket")
        }
        _ => format!("check that this is the socket of {scheme}, and read that daemon's log"),
    };
    let kind = if kind == ErrorKind::Timeout { ErrorKind::Unreachable } else { kind };
    Problem::new(severity, kind, error.message(), fix)
}

/// `--runtime` is taken at its word, so there a Docker URL for Podman is not put right.
pub(super) fn with_scheme(candidate: &Candidate, runtime: &Detected) -> Option<Problem> {
    let scheme = scheme(candidate);
    (scheme != runtime.backend && !scheme.starts_with("http")).then(|| {
        let message = format!("--runtime names {scheme}, and {} answers there", runtime.backend);
        Problem::new(
            Severity::Error,
            ErrorKind::Runtime,
            message,
            format!("use --runtime {}", runtime.url),
        )
    })
}

pub(super) fn with_state(error: &Error) -> Problem {
    let fix = "give --state a folder that this user can write, and one for each runtime";
    Problem::new(Severity::Error, error.kind(), error.message(), fix)
}

pub(super) fn lacking(runtime: &Detected, capability: Capability, severity: Severity) -> Problem {
    let message = format!("{} lacks {capability}, which is required", runtime.url);
    let fix = gap(runtime, capability).map_or("use another runtime", |(_, fix)| fix);
    Problem::new(severity, ErrorKind::Runtime, message, fix)
}

/// What this runtime could do or know on a host that is set up for it, and does not here.
pub(super) fn with_runtime(runtime: &Detected, witness: bool) -> Vec<Problem> {
    use Capability::{KernelLiveness, KernelOom, KernelSender, KernelWaitStatus};
    let has = |capability| runtime.capabilities.has(capability);
    let matters = |capability: &Capability| match capability {
        KernelLiveness => witness,
        KernelWaitStatus | KernelOom | KernelSender => has(KernelLiveness),
        _ => true,
    };
    let lacked = Capability::ALL.iter().copied().filter(|capability| !has(*capability));
    let problem = |capability| {
        let (effect, fix) = gap(runtime, capability)?;
        let why = runtime.witness_limit.as_ref().filter(|_| capability == KernelLiveness);
        let message = format!("{effect}{}", why.map(|why| format!(" ({why})")).unwrap_or_default());
        Some(Problem::new(Severity::Warning, ErrorKind::Unsupported, message, fix))
    };
    lacked.filter(matters).filter_map(problem).collect()
}

/// What the lack of a capability costs, and its fix. `None` if the runtime never has it.
fn gap(runtime: &Detected, capability: Capability) -> Option<(&'static str, &'static str)> {
    const NO_GUEST: (&str, &str) = (
        "this build has no guest, so commands are slower, and files and ports are out of reach",
        "build on 64-bit Linux, with the static C library (Fedora: glibc-static)",
    );
    const NO_NETWORKS: &str = "there are no bridged networks or published ports";
    Some(match (capability, &*runtime.backend) {
        (Capability::Egress, "kubernetes") => (
            "the network none, which is the default, `egress` and the untrusted profile are refused",
            "if the cluster enforces NetworkPolicy and its kubelets have a podPidsLimit, add \
             policies=enforced to the URL. Otherwise give each sandbox the network bridge",
        ),
        (Capability::Guest, "kubernetes") => NO_GUEST,
        (_, "kubernetes") => return None,
        (Capability::KernelLiveness, _) => (
            "the kernel witness does not work, so more causes are unknown",
            "run on the runtime's own Linux host and in its pid namespace, without --no-witness",
        ),
        (Capability::KernelWaitStatus, _) => (
            "the kernel gives no wait status, so SIGKILL and an own `exit 137` are both unknown",
            "run with the witness, as root in the host's pid namespace, or on Linux 6.15 or later",
        ),
        (Capability::KernelSender, _) => (
            "signals are not traced, so an exit names no sender, and a busy host gives more unknown",
            "run with the witness, as root in the host's pid namespace, where BPF is allowed",
        ),
        (Capability::KernelOom, _) => (
            "the kernel's OOM notices are out of reach, so only the runtime can report an OOM kill",
            "run with the witness, as root, where the memory cgroup is mounted",
        ),
        (Capability::NetworkProbes, _) => (
            "TCP and HTTP probes are refused",
            "run on the runtime's host with CAP_SYS_ADMIN, or use probes that run a command",
        ),
        (Capability::Guest, "docker" | "podman" | "containerd") => NO_GUEST,
        (Capability::Networks, "containerd") => (
            NO_NETWORKS,
            "run as root on containerd's host, with the CNI plugins (Debian: containernetworking-plugins)",
        ),
        (Capability::Networks, _) => (NO_NETWORKS, "turn on the daemon's default bridge"),
        (Capability::Logs, "containerd") => {
            ("there are no logs", "run as root on containerd's host")
        }
        (Capability::Copy, "containerd") => {
            ("files cannot be copied", "run as root on containerd's host")
        }
        (Capability::KillRecords, "podman") => (
            "Podman keeps no events, so another client's kill is not told from a signal",
            "set events_logger to \"file\" or \"journald\" in containers.conf",
        ),
        _ => return None,
    })
}
