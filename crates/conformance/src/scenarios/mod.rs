//! The list of scenarios.

mod cluster;
mod commands;
mod common;
mod conditions;
mod confinement;
mod connections;
mod copy;
mod detached;
mod egress;
mod evidence;
mod exec;
mod expiry;
mod failures;
mod files;
mod guest;
mod gvisor;
mod identity;
mod images;
mod lifecycle;
mod link;
mod load;
mod logs;
mod names;
mod network;
mod outages;
mod process;
mod profile;
mod realistic;
mod recovery;
mod replace;
mod selectors;
mod snapshots;
mod storage;
mod usage;

use std::sync::LazyLock;

use crate::Reach;
use crate::scenario::{Group, Scenario, Variant};

macro_rules! list {
    (@reach) => { Reach::Containers };
    (@reach $reach:ident) => { Reach::$reach };
    ($($group:ident(witness: $witness:literal) { $($name:literal $(reaches $reach:ident)? => $body:path: $description:literal,)+ })+) => {
        &[$($(Scenario {
            name: $name,
            group: Group::$group,
            description: $description,
            involves_witness: $witness,
            reach: list!(@reach $($reach)?),
            variant: Variant::Usual,
            body: |fixture| Box::pin($body(fixture)),
        },)+)+]
    };
}

/// Every scenario, in the order in which they run.
pub fn scenarios() -> &'static [Scenario] {
    static ALL: LazyLock<Vec<Scenario>> = LazyLock::new(|| {
        let again = |scenario: &Scenario, variant, suffix| Scenario {
            name: format!("{}-{suffix}", scenario.name).leak(),
            reach: Reach::Host,
            variant,
            ..*scenario
        };
        let is_feature = |scenario: &&Scenario| {
            matches!(scenario.group, Group::Spec | Group::Streams)
                && scenario.reach == Reach::Containers
                && scenario.name != "usage"
        };
        let realistic =
            once().iter().filter(is_feature).map(|s| again(s, Variant::Realistic, "realistic"));
        // conmon empties a log that no driver on its host rotates.
        let streams = |scenario: &&Scenario| {
            ["copy", "logs"].iter().any(|kind| scenario.name.starts_with(kind))
                && scenario.name != "logs-rotated"
        };
        let proxied = once().iter().filter(streams).map(|s| again(s, Variant::Proxied, "proxied"));
        let commands = once().iter().filter(|scenario| scenario.name.starts_with("exec-"));
        let plain =
            commands.map(|s| Scenario { reach: s.reach, ..again(s, Variant::Plain, "no-guest") });
        once().iter().copied().chain(realistic).chain(proxied).chain(plain).collect()
    });
    &ALL
}

/// Every scenario in its usual variant.
fn once() -> &'static [Scenario] {
    list! {
        Lifecycle(witness: true) {
            "exit-zero" => lifecycle::exit_zero: "The workload exits 0, also at once: exited, with that code",
            "exit-nonzero" => lifecycle::exit_nonzero: "The workload exits 7, also at once: exited, with that code",
            "stop-graceful" => lifecycle::stop_graceful: "stop, and the workload exits 143: requested, not forced",
            "stop-forced" => lifecycle::stop_forced: "stop, and the workload ignores it: requested and forced, after the grace",
            "stop-late-snapshot" => link::stop_late_snapshot: "The exit's report comes after stop returned: still requested",
            "stop-then-crash" => lifecycle::stop_then_crash: "stop, start, then a kill from outside: run 2 is not requested",
            "restart-requested" => lifecycle::restart_requested: "restart: the next run, and the last one requested",
            "restart-external" => lifecycle::restart_external: "The runtime's own restart: the next run, with no call made",
            "restart-while-driver-down" => outages::restart_while_driver_down: "A failed sandbox is started with no driver up: the next run",
            "member-death" => lifecycle::member_death: "One of two workloads is killed: degraded, and recover works",
            "kill-requested" => lifecycle::kill_requested: "kill: requested, and a harmless signal changes nothing",
            "kill-external" => lifecycle::kill_external: "The runtime's own kill: external_request",
            "kill-host" => lifecycle::kill_host: "SIGKILL to the task's pid: signaled, with its sender",
            "task-missing" => lifecycle::task_missing: "The task is killed and deleted: not running, and start works",
            "pause-death" => lifecycle::pause_death: "The anchor is killed: degraded, and recover gives new namespaces",
            "pause-death-shared-pid" => lifecycle::pause_death_shared_pid: "The same with pid shared: anchor_died",
            "stop-start-after-failure" => lifecycle::stop_start_after_failure: "stop and start from exited and degraded: files and causes kept",
            "runtime-restart" reaches Daemon => outages::runtime_restart: "SIGTERM to the daemon: runtime_restart, or the same run",
            "bad-input" => lifecycle::bad_input: "A missing image, a taken name, a command that cannot start: typed errors",
            "watch-one" => names::watch_one: "A watch of one name: only that sandbox, then synced, its deletion and its successor",
            "ready-condition" => conditions::ready: "The Kubernetes-style condition follows each phase with a stable reason",
        }
        Provenance(witness: true) {
            "exit-137" => evidence::exit_137: "The workload itself exits 137: exited, with no signal",
            "exit-143" => evidence::exit_143: "The workload itself exits 143: exited, with no signal",
            "crash-segv" => evidence::crash_segv: "A real segmentation fault: signaled, signal 11",
            "kill-under-init" => evidence::kill_under_init: "SIGKILL beneath an init: never exited",
            "harmless-signal" => evidence::harmless_signal: "Signals that the task outlives explain no later death",
            "stop-external" => evidence::stop_external: "The runtime's own stop, graceful and forced: external_request",
            "stop-external-then-runtime-restart" reaches Daemon => outages::stop_then_runtime_restart: "The same just before a shutdown: never runtime_restart",
            "oom-main" => evidence::oom_main: "The task outgrows its memory limit: oom_killed",
            "oom-child" => evidence::oom_child: "A child does: running with oom_event, which explains no later kill",
            "oom-child-exit-zero" => evidence::oom_child_exit_zero: "A child does, and the task exits 0: exited",
            "monitor-death" => evidence::monitor_death: "SIGKILL to the shim or conmon: monitor_died, or degraded",
            "monitor-then-task-death" => evidence::monitor_then_task_death: "Then SIGKILL to the task: never running, and recover works",
            "pause-restarted" => evidence::pause_restarted: "The anchor alone is restarted: degraded, anchor_replaced",
            "freeze" => evidence::freeze: "The runtime's own pause and unpause: paused, then the same run",
            "runtime-restart-slow" reaches Daemon => outages::runtime_restart_slow: "A shutdown that waits on a stubborn task: runtime_restart for all",
            "runtime-restart-hanging-socket" reaches Daemon => outages::runtime_restart_hanging: "A shutdown behind a socket that hangs: the same answer",
            "runtime-crash" reaches Daemon => outages::runtime_crash: "SIGKILL to the daemon: not ended while the task lives",
            "exit-while-runtime-down" reaches Daemon => outages::exit_while_runtime_down: "The workload exits 7 meanwhile: exited",
            "power-loss" reaches Host => outages::power_loss: "Daemon, monitor and task are lost: no code, and host_restart after a reboot",
            "driver-restart" => outages::driver_restart: "The driver is opened again: the same id and run",
            "exit-while-driver-down" => outages::exit_while_driver_down: "Exit 7, or SIGKILL, with no driver up: exited, or unknown",
            "driver-killed-mid-stop" => outages::driver_killed_mid_stop: "The driver dies in the grace period: stopping, then requested",
            "kill-slow" => load::kill_slow: "The driver's kill, and then its reply, take seconds: requested",
            "stop-slow-driver-killed" => load::stop_slow_driver_killed: "A stop arrives long after its driver died: never another's doing",
            "watcher-frozen" => load::watcher_frozen: "Tasks and a monitor die while the driver is frozen: the true cause, or unknown",
            "stop-start-race" => evidence::stop_start_race: "Forced stops and starts back to back: no old exit ends a new run",
            "events-cut" => link::events_cut: "The event stream is dropped: a death is still reported",
            "events-stalled" => link::events_stalled: "The event stream is silently held: a death is still reported",
            "inspect-hangs" => link::inspect_hangs: "Replies about one container are held: the others are unaffected",
            "strange-reply" => link::strange_reply: "One container has an unknown or missing state: list is whole",
            "slow-consumer" => evidence::slow_consumer: "A watcher stops reading: it ends on the truth, and history is whole",
            "removed-external" => identity::removed_external: "The runtime's own forced remove: gone, with the exit kept",
        }
        Recovery(witness: true) {
            "impostor" => identity::impostor: "A stranger's container takes the name: gone, and nothing touches it",
            "stale-id" => names::stale_id: "Each call with a deleted sandbox's id: refused, and its namesake is untouched",
            "delete-unreachable" reaches Daemon => identity::delete_unreachable: "delete with the daemon down: an error, and the record stays",
            "recover-gone" => identity::recover_gone: "recover after a removal: the same id, with its volumes",
            "volumes" => identity::volumes: "Volumes outlive delete unless asked, and may be read-only",
            "adopt" => identity::adopt: "The state is lost: adopt takes the sandboxes back",
            "adopt-probes" => identity::adopt_probes: "A probe's command is in no label, and adopt brings it back",
            "replace-healthy" => replace::healthy: "replace: a new container, never two alive, volumes kept",
            "replace-rollback" => replace::rollback: "The new container cannot work: the old one runs, with its files",
            "replace-interrupted" => replace::interrupted: "The driver dies at each step in turn: exactly one container",
            "replace-contended" => replace::contended: "One of two replacers is frozen past its lease: it commits nothing",
            "readiness" reaches Daemon => recovery::readiness: "ready follows exec, TCP and HTTP probes, and an outage is no failure",
            "liveness" => recovery::liveness: "The port stops answering: degraded, liveness_failed",
            "policy" => recovery::policy: "Each restart policy against each cause: just what it names",
            "backoff" => recovery::backoff: "A crash loop under two supervisors: one restart each time, ever later",
        }
        Recovery(witness: false) {
            "expiry" => expiry::ttl: "A ttl runs out or is renewed: requested and expired, and no policy revives it",
            "expiry-unattended" => expiry::while_away: "Deadlines pass with no driver up: the next supervisor carries them out",
            "expiry-idle" => expiry::idle: "An idle timeout: never under another driver's command, and soon after it",
            "selectors" => selectors::labels: "list, watch and delete by labels, which change on a live sandbox",
        }
        Spec(witness: false) {
            "process" => process::identity: "User, working directory, host name and terminal, and their defaults",
            "stop-settings" => process::stop_settings: "The container's own stop signal and grace period",
            "env-files" => process::env_files: "Env files with a BOM and CRLF: read once, in order, beneath env",
            "binds" => storage::binds: "Bind mounts: read-only, nested, relabelled, and a missing source refused",
            "read-only-root" => storage::read_only_root: "A read-only root, and tmpfs with a size and a mode",
            "tmpfs-owner" => realistic::tmpfs: "A tmpfs has its own mode and owner, over a folder of the image too",
            "files" => storage::files: "Files and secrets: mode and owner, and absent from env, status and inspect",
            "restart-refused" => failures::restart_refused: "A bind source is gone: restart and recover fail, and end nothing",
            "program-removed" => failures::program_removed: "The workload removes its program or its user: start_failed, and recover works",
            "probe-answer" => failures::probe_answer: "A probe prints and exits 7: its condition has the text and the code",
            "replace-output" => failures::replace_output: "The new container prints and exits: the error and the status have both",
            "resources" => process::resources: "Limits on memory, CPU and pids",
            "default-confinement" => confinement::defaults: "The same capabilities, filter and masks by default, for exec too",
            "default-limits" => realistic::defaults: "A bounded /dev/shm and open files, and low ports for any user",
            "capabilities" => confinement::capabilities: "Capabilities added and dropped, and no-new-privileges",
            "privileged" reaches Host => confinement::privileged: "A privileged container has the host's devices and no filter",
            "seccomp" => confinement::seccomp: "The default filter, none, and a profile of one's own",
            "seccomp-spelling" => confinement::seccomp_spelling: "A profile with a BOM and capitals is applied, and one with a fault is refused",
            "apparmor" => confinement::apparmor: "An AppArmor profile that cannot be enforced is refused",
            "devices" reaches Host => confinement::devices: "A device with its access and name, and no other",
            "profile-untrusted" => profile::untrusted: "No root, privileges or user namespaces, a read-only root and limits; its own settings win",
            "usage" => usage::figures: "stats follows memory, CPU time and processes, and each exit has its run's",
            "gvisor-deaths" reaches Host => gvisor::deaths: "Under gVisor: a signal from the host and an OOM kill are named, and a code above 128 is unknown",
            "gvisor-guest" reaches Host => gvisor::guest: "Under gVisor: commands, files, connections, probes and stats, with the untrusted profile",
            "oci-runtime" reaches Host => process::oci_runtime: "Another OCI runtime runs every container, and an unknown one is refused",
        }
        Network(witness: false) {
            "network-modes" reaches Host => network::modes: "None, host, the bridge and a named network, with addresses in the status",
            "network-names" reaches Host => network::names: "Extra hosts, name servers and search domains",
            "ports" reaches Host => network::ports: "Fixed and free ports, TCP and UDP, on loopback unless asked otherwise",
            "ports-taken" reaches Host => network::port_taken: "A port that is taken: start fails, and works once it is free",
            "ports-stable" reaches Host => network::stable_ports: "A free host port stays the same through restart, recover and replace",
            "expiry-connections" reaches Host => expiry::connections: "A detached command or an open connection is not idle, and a probe is",
            "egress-public" reaches Host => egress::public: "No private address, host or neighbour, over IPv4 and IPv6; names and published ports work",
            "egress-list" reaches Host => egress::listed: "Nothing, or just the listed addresses and ports; refused where it cannot hold",
            "egress-restarts" reaches Host => egress::restarts: "The first packet is blocked after each kind of restart, with no driver up too",
            "ports-anchored" reaches Host => network::anchored: "Two workloads behind an anchor's address and ports, after recover too",
        }
        Network(witness: true) {
            "network-release" reaches Host => network::release: "Each kind of death: the address and the port are released",
        }
        Streams(witness: false) {
            "exec-streams" => exec::streams: "Binary input and its end, two streams apart, and the cap on captured output",
            "exec-terminal" => exec::terminal: "A terminal with its size, a resize, and raw bytes",
            "exec-options" => exec::options: "User, env and working directory, and commands that cannot start",
            "exec-timeout" => exec::timeout: "A timeout or a kill ends the command and its children, and nothing else",
            "exec-cut-short" reaches Daemon => exec::cut_short: "The container, monitor or daemon dies under a command: never code 0",
            "guest-results" => commands::results: "The true code or signal, a signal to a command, a gentle interrupt, and no wait for a child",
            "guest-refusals" => commands::refusals: "A program, folder or user that is missing or forbidden: typed errors, and changes count at once",
            "guest-timeouts" => commands::timeouts: "A timeout kills and reaps every descendant, and outlives its driver",
            "guest-many" => commands::many: "Hundreds of commands beside one that nobody reads: none stalls, and nothing is left",
            "guest-detached" => detached::commands: "A detached command is listed, followed, waited for and killed by another driver",
            "guest-files" => files::calls: "Files are read, written whole, described, listed and removed as a user, with typed errors",
            "guest-copies" => files::copies: "Copies with a user's rights, and into and out of a tmpfs",
            "guest-dial" => connections::dial: "Byte streams to a port with no network: large, half closed, many at once, and refused",
            "guest-probes" => connections::probes: "TCP and HTTP probes from a driver that cannot enter the network",
            "guest-anywhere" => guest::anywhere: "No shell, a read-only root, no capabilities, any user; and calls are refused without a guest",
            "guest-attacked" => guest::attacked: "The workload kills, freezes or imitates the guest: an error, no second run, and the next call works",
            "logs" => logs::history: "Two streams across runs and drivers, with tail and since",
            "logs-follow" => logs::follow: "Following a log up to the end of the task",
            "logs-bytes" => logs::bytes: "Binary, long and unfinished lines, a terminal, and a second workload",
            "logs-whole" => logs::whole: "60,000 lines are followed to their end, and a tail counts lines and not records",
            "logs-rotated" => logs::rotated: "A follower gets each line once while the log rotates, and a quarter stays",
            "logs-bounded" reaches Host => logs::bounded: "A flood of output: the end is kept, and the disk is not filled",
            "copy" => copy::round_trip: "Files, folders and links in and out, whether it runs or not",
            "copy-mounts" => copy::mounts: "Copies reach bind mounts, and never what is read-only or hidden",
            "copy-links" => copy::links: "Copies go through links and across volumes, and never miss a tmpfs in silence",
            "copy-confined" => copy::confined: "No path or link leads a copy out of its folder or to the host",
        }
        Images(witness: false) {
            "image-pull" reaches Host => images::pull: "A pull by tag and by digest, with progress, and inspect",
            "image-policy" reaches Host => images::policies: "Each pull policy, and a container keeps its image when the tag moves",
            "image-pinned" reaches Host => failures::image_pinned: "The tag moves and the container is removed: recover keeps the image",
            "image-anchor-exits" reaches Host => failures::anchor_exits: "An anchor's image exits at once: the words name it",
            "image-config" reaches Host => realistic::config: "An image's user, groups, whiteouts, hard links and stop signal",
            "image-volume" reaches Host => realistic::filled: "Its volume and a named one are filled as by cp -a, and are writable",
            "image-volume-kept" reaches Host => realistic::kept: "Its volume outlasts restart, recover, replace and a rollback",
            "image-volume-files" reaches Host => realistic::files: "A spec's files in its volume are writable, spare its data, and go with their container",
            "image-snapshot" reaches Host => snapshots::round_trip: "A snapshot has the changes and deletions and nothing of the spec; list and remove",
            "image-credentials" reaches Host => images::credentials: "A login that is given, in Docker's config, missing or wrong",
        }
        Cluster(witness: false) {
            "pod-evicted" => cluster::eviction: "The Pod is evicted and exits 0: evicted, with its last lines, with no driver up too",
            "pod-preempted" reaches Host => cluster::preemption: "A Pod of a higher priority takes its place: the same",
            "pod-deleted" => cluster::deletion: "Somebody deletes the Pod, which exits 0: gone, external_request, with its last lines",
            "pod-force-deleted" => cluster::force_deletion: "The same by force: no new run while the old one lives",
            "pod-pause-death" => cluster::pause_process: "The Pod's pause process is killed: degraded, and then anchor_died",
            "pod-child-oom" => cluster::child_oom: "OOMKilled with code 0: exited, with oom_event. With 137: oom_killed",
            "pod-cannot-start" reaches Host => cluster::cannot_start: "No node, no image, a bad name, a refusal or a quota: starting, with the reason",
            "pod-late-start" => cluster::late_start: "A dead driver's request to start a Pod arrives late: never two alive",
            "pod-one-restart" => cluster::one_restart: "Three supervisors and an eviction: one restart, and never two alive",
            "pod-settings" => cluster::settings: "No token unless asked, names and $ as they were written, and a volume for any user",
            "node-cut-off" reaches Host => cluster::cut_off_node: "The node is cut off and its Pod deleted: unknown, and no new run until it is back",
            "node-lost" reaches Host => cluster::lost_node: "The node dies and is deleted: node_lost, and the next run elsewhere",
            "kubelet-restart" reaches Daemon => cluster::kubelet_restart: "The kubelets are killed and started: the same run, and an exit meanwhile is exited",
            "api-server-restart" reaches Daemon => cluster::api_server_restart: "SIGKILL to the API server: unknown, and then the truth at a higher revision",
        }
    }
}
