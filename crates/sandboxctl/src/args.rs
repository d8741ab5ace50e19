//! The command line's grammar.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use sandbox_driver::{ByteSize, Mount, Namespace, Network, RestartPolicy, Signal};

/// Runs sandboxes on Docker, Podman or containerd, and says truly whether each is alive, why it
/// ended, and what brings it back.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 done, 1 failed, 2 usage or invalid spec, 3 no such sandbox, 4 runtime unreachable."
)]
pub(crate) struct Cli {
    /// docker, podman or containerd, or a URL like docker:///run/docker.sock [default: the first that answers]
    #[arg(
        long,
        global = true,
        env = "SANDBOX_RUNTIME",
        hide_env_values = true,
        value_name = "URL"
    )]
    pub runtime: Option<String>,
    /// The state folder [default: ~/.local/state/sandbox-driver]
    #[arg(long, global = true, env = "SANDBOX_STATE", value_name = "DIR")]
    pub state: Option<PathBuf>,
    /// Print JSON for programs
    #[arg(long, global = true)]
    pub json: bool,
    /// Work from the runtime's evidence alone, without the kernel witness
    #[arg(long, global = true, env = "SANDBOX_NO_WITNESS", value_parser = clap::builder::FalseyValueParser::new())]
    pub no_witness: bool,
    #[command(subcommand)]
    pub command: Command,
}

impl Cli {
    /// With `--json`, standard error carries only the error object.
    pub(crate) fn default_log(&self) -> &'static str {
        match self.command {
            Command::Supervise { .. } if !self.json => "sandbox_driver_core=info",
            _ => "off",
        }
    }
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Create a sandbox, start it, and print its status
    Run(Box<Run>),
    /// Print a sandbox's status
    Status(Name),
    /// Print every sandbox's status
    #[command(visible_aliases = ["ls", "ps"])]
    List,
    /// Print every status, and then each change
    Watch {
        /// Only this sandbox
        name: Option<String>,
    },
    /// Print how each of a sandbox's runs ended
    History(Name),
    /// Tell a sandbox's story: what was asked, what was seen, and what to do
    Explain(Name),
    /// Start a sandbox's next run
    Start(Name),
    /// Stop a sandbox: its stop signal, then SIGKILL
    Stop(Halt),
    /// Stop a sandbox and start its next run
    Restart(Halt),
    /// Send a signal to a sandbox's workloads
    Kill {
        #[command(flatten)]
        sandbox: Name,
        /// A name or a number
        #[arg(short, long, default_value = "KILL", value_name = "SIG")]
        signal: Signal,
        /// Why, for the history
        #[arg(long)]
        reason: Option<String>,
    },
    /// Freeze a sandbox
    Pause(Name),
    /// Thaw a sandbox
    #[command(visible_alias = "unpause")]
    Resume(Name),
    /// Bring a sandbox back to running, from any phase
    Recover(Halt),
    /// Move a sandbox to new containers, and roll back unless they work
    Replace(Replace),
    /// End a sandbox and remove its containers
    Rm(Remove),
    /// Run a command in a sandbox, and exit with its code
    Exec(Exec),
    /// Remove the containers that interrupted operations left behind
    Gc {
        /// List them and remove nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Take an owner's sandboxes into a new state folder
    Adopt {
        /// The owner, from `info` or from a container's label sandbox-driver.owner
        #[arg(long, value_name = "ID")]
        owner: String,
    },
    /// Apply restart policies and run probes, printing changes as watch does
    Supervise {
        /// Serve Prometheus metrics here, such as 127.0.0.1:9464
        #[arg(long, value_name = "ADDR")]
        metrics: Option<SocketAddr>,
    },
    /// Load the images of a `docker save` archive
    Load {
        /// The archive
        archive: PathBuf,
    },
    /// Print the runtime's version, the owner, and what the driver can do and know
    Info,
    /// Inject real faults into private daemons, and check every status (needs root)
    Conformance(Conformance),
}

#[derive(Args)]
pub(crate) struct Name {
    /// The sandbox
    pub name: String,
}

#[derive(Args)]
pub(crate) struct Halt {
    /// The sandbox
    pub name: String,
    /// How long its workloads get before SIGKILL [default: 10s]
    #[arg(short = 't', long, value_parser = duration, value_name = "TIME")]
    pub grace: Option<Duration>,
    /// Why, for the history
    #[arg(long)]
    pub reason: Option<String>,
}

#[derive(Args)]
pub(crate) struct Run {
    /// Read the whole spec from a TOML file, or from standard input with -
    #[arg(short, long, value_name = "SPEC.toml", conflicts_with = "flags")]
    pub file: Option<PathBuf>,
    /// The sandbox's name, in place of the file's if there is one
    #[arg(long, required_unless_present = "file")]
    pub name: Option<String>,
    #[command(flatten)]
    pub flags: SpecFlags,
}

#[derive(Args)]
#[group(id = "flags")]
pub(crate) struct SpecFlags {
    /// none or host [default: none]
    #[arg(long)]
    pub network: Option<Network>,
    /// A memory limit, such as 512m
    #[arg(short, long, value_name = "SIZE")]
    pub memory: Option<ByteSize>,
    /// Run the command under an init process
    #[arg(long)]
    pub init: bool,
    /// Set a variable. A bare name passes on its present value
    #[arg(short, long, value_name = "K=V")]
    pub env: Vec<String>,
    /// Set a label
    #[arg(short, long, value_name = "K=V")]
    pub label: Vec<String>,
    /// Mount a named volume, or a path of the host
    #[arg(short, long, value_name = "SRC:DST[:ro]")]
    pub volume: Vec<Mount>,
    /// never, on-interruption, on-failure or always [default: never]
    #[arg(long, value_name = "POLICY")]
    pub restart: Option<RestartPolicy>,
    /// Run this program in place of the image's entrypoint
    #[arg(long, value_name = "PROGRAM")]
    pub entrypoint: Option<String>,
    /// Give the sandbox an anchor with this image
    #[arg(long, value_name = "IMAGE")]
    pub anchor_image: Option<String>,
    /// Give the sandbox an anchor, and share these of net, ipc and pid with it
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    pub share: Vec<Namespace>,
    /// An image that the runtime has
    #[arg(required_unless_present = "file")]
    pub image: Option<String>,
    /// The command, in place of the image's
    #[arg(trailing_var_arg = true)]
    pub command: Vec<String>,
}

#[derive(Args)]
pub(crate) struct Replace {
    #[command(flatten)]
    pub halt: Halt,
    /// The new image of its only workload
    #[arg(long)]
    pub image: Option<String>,
    /// The new spec [default: the present one]
    #[arg(short, long, value_name = "SPEC.toml")]
    pub file: Option<PathBuf>,
    /// How long the new containers get to become ready [default: 60s]
    #[arg(long, value_parser = duration, value_name = "TIME")]
    pub ready_timeout: Option<Duration>,
}

#[derive(Args)]
pub(crate) struct Remove {
    /// The sandboxes
    #[arg(required_unless_present = "all", conflicts_with = "all", value_name = "NAME")]
    pub names: Vec<String>,
    /// Every sandbox of this state folder
    #[arg(long)]
    pub all: bool,
    /// Also remove its named volumes, unless another container uses them
    #[arg(short, long)]
    pub volumes: bool,
    /// Succeed if there is no such sandbox
    #[arg(short, long)]
    pub force: bool,
    /// How long its workloads get before SIGKILL [default: none]
    #[arg(short = 't', long, value_parser = duration, value_name = "TIME")]
    pub grace: Option<Duration>,
}

#[derive(Args)]
pub(crate) struct Exec {
    /// The container [default: the first workload]
    #[arg(short, long)]
    pub container: Option<String>,
    /// Kill the command after this long
    #[arg(long, value_parser = duration, value_name = "TIME")]
    pub timeout: Option<Duration>,
    /// The sandbox
    pub name: String,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<String>,
}

#[derive(Args)]
pub(crate) struct Conformance {
    /// docker, podman, containerd, docker-live-restore, or memory (a simulation) [default: the first three]
    #[arg(long, num_args = 1.., value_delimiter = ',', value_name = "NAME")]
    pub backend: Vec<String>,
    /// Only scenarios whose name contains this, or the group lifecycle, provenance or recovery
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

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Witness {
    On,
    Off,
    Both,
}

/// A duration like `2s`, or a bare number of seconds as Docker takes it.
fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))
}
