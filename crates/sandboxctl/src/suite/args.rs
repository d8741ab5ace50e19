//! The flags of `conformance` and `soak`.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::runtime::TestRuntime;
use crate::values::duration;

#[derive(Args)]
pub(crate) struct Conformance {
    /// docker, podman, containerd, docker-live-restore, docker-containerd-store, kubernetes, or memory (a simulation). remote-NAME is
    /// that runtime through the server, and remote alone is remote-containerd. NAME=FOLDER takes the runtime's programs from that folder
    /// [default: the first three]
    #[arg(long, num_args = 1.., value_delimiter = ',', value_name = "NAME")]
    pub backend: Vec<TestRuntime>,
    /// How many backends run at once
    #[arg(long, default_value = "3", value_name = "N")]
    pub jobs: NonZeroUsize,
    /// With --runtime, also stop that daemon, by running PROGRAM stop, crash, start or log
    #[arg(long, value_name = "PROGRAM")]
    pub daemon_control: Option<PathBuf>,
    /// With a server's URL as --runtime, the program that injects faults behind that server's back
    #[arg(long, value_name = "PROGRAM", conflicts_with = "daemon_control")]
    pub fault_program: Option<PathBuf>,
    /// Only scenarios whose name contains this, or of the group with this name
    #[arg(long, value_name = "TEXT")]
    pub filter: Vec<String>,
    /// Whether drivers may use the kernel witness
    #[arg(long, default_value = "on")]
    pub witness: Witness,
    /// Write the results to a .json, .xml (JUnit) or .md file
    #[arg(long, value_name = "FILE")]
    pub report: Vec<PathBuf>,
    /// Describe the scenarios and run none
    #[arg(long)]
    pub list: bool,
}

#[derive(Args)]
pub(crate) struct Soak {
    /// As for conformance
    #[arg(long, value_name = "NAME")]
    pub backend: TestRuntime,
    /// End after this many faults [default: 1000, unless --for is given]
    #[arg(long, value_name = "N")]
    pub faults: Option<NonZeroU64>,
    /// End after this time
    #[arg(long = "for", value_name = "TIME", value_parser = duration)]
    pub time: Option<Duration>,
    /// The same seed gives the same faults
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// How many sandboxes run
    #[arg(long, default_value = "20", value_name = "N")]
    pub sandboxes: NonZeroUsize,
    /// Oversubscribe every core, slow the daemon's replies, and freeze the driver now and then
    #[arg(long)]
    pub load: bool,
}

#[derive(Args)]
pub(crate) struct Testbed {
    /// As for conformance, but a real runtime and no server
    #[arg(long, default_value = "docker", value_name = "NAME")]
    pub backend: TestRuntime,
    /// The command
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<std::ffi::OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Witness {
    On,
    Off,
    Both,
}
