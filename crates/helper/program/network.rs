//! Running CNI plugins for a task, from the OCI runtime's hooks and so in the daemon's network.
//!
//! The library writes `plan` in the folder, one line of tab-separated words for each item:
//!
//! ```text
//! env     KEY  VALUE                               for the plugins
//! lock    PATH                                     held while they attach
//! expect  MAC                                      which their answer must have
//! port    PROTOCOL  HOST_IP  HOST_PORT  PORT
//! plugin  PROGRAM  TAKES_PORTS  JSON
//! ```
//!
//! `attached` is the plan with the host ports that it got. It exists from before the first plugin
//! runs until all have let go, so whatever breaks off can be undone. `result` is their answer.
//! `failure` says why attaching failed, since crun does not pass on what a hook prints.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, TcpListener, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::sys;

const READY: &str = "ready";

struct Plan(Vec<Vec<String>>);

pub(crate) fn run(verb: &str, folder: &Path) -> io::Result<()> {
    match verb {
        "attach" => attach(folder)
            .inspect_err(|error| _ = fs::write(folder.join("failure"), error.to_string())),
        "hold" => hold(folder).inspect_err(|error| _ = writeln!(io::stdout(), "{error}")),
        // Only gVisor leaves it down, and a runtime that keeps this hook out has done it already.
        "loopback" => io::read_to_string(io::stdin()).map(|state| _ = raise_loopback(&state)),
        // crun dies of SIGPIPE if a hook ends before it has been given the state.
        "detach" => io::copy(&mut io::stdin(), &mut io::sink()).and(detach(folder)),
        // For a caller outside the daemon's network, after a reboot: only the addresses are left.
        "forget" => sys::leave_network().and_then(|()| detach(folder)),
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}

/// Leaves a holder behind, which reads the hook's input.
fn attach(folder: &Path) -> io::Result<()> {
    let mut holder = Command::new(std::env::current_exe()?);
    holder.arg("hold").arg(folder).current_dir("/").process_group(0);
    let answer = holder.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?.stdout;
    let answer = answer.and_then(|answer| BufReader::new(answer).lines().next()).transpose()?;
    match answer.unwrap_or_default() {
        answer if answer == READY => Ok(()),
        answer => Err(io::Error::other(format!("cannot set up the network: {answer}"))),
    }
}

fn detach(folder: &Path) -> io::Result<()> {
    lock(&folder.join("lock")).and_then(|_held| undo(folder, ""))
}

/// Keeps the task's addresses and ports for as long as it lives, however it ends.
fn hold(folder: &Path) -> io::Result<()> {
    let pid = task_pid(&io::read_to_string(io::stdin())?).ok_or(io::ErrorKind::InvalidInput)?;
    let (task, namespace) = (sys::pidfd(pid)?, File::open(format!("/proc/{pid}/ns/net"))?);
    let namespace = format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd());
    let _held = lock(&folder.join("lock"))?;
    undo(folder, "")?;

    let mut plan = Plan::read(&folder.join("plan"))?;
    let _ports = plan.reserve_ports()?;
    let lines: Vec<_> = plan.0.iter().map(|words| words.join("\t")).collect();
    fs::write(folder.join("draft"), lines.join("\n"))?;
    fs::rename(folder.join("draft"), folder.join("attached"))?;
    let held = plan.add(&namespace).and_then(|result| {
        fs::write(folder.join("result"), result)?;
        writeln!(io::stdout(), "{READY}")?;
        sys::wait(&[task]).map(drop)
    });
    held.and(undo(folder, &namespace))
}

fn raise_loopback(state: &str) -> io::Result<()> {
    let pid = task_pid(state).ok_or(io::ErrorKind::InvalidInput)?;
    sys::raise_loopback(&File::open(format!("/proc/{pid}/ns/net"))?)
}

/// The first `pid` key of the OCI state. A quote inside a JSON string would be escaped.
fn task_pid(state: &str) -> Option<i32> {
    let value = state.split_once("\"pid\":")?.1.trim_start();
    value.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

fn lock(path: &Path) -> io::Result<File> {
    File::create(path).and_then(|file| file.lock().map(|()| file))
}

/// Every plugin is asked to let go, whatever the others do. If one fails the holder, which gives a
/// `namespace`, they are all asked once more at the next start or release.
fn undo(folder: &Path, namespace: &str) -> io::Result<()> {
    let plan = match Plan::read(&folder.join("attached")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        plan => plan?,
    };
    let result = fs::read_to_string(folder.join("result")).ok().filter(|text| !text.is_empty());
    let plugins = plan.items("plugin").rev();
    let failures =
        plugins.filter(|plugin| plan.call(plugin, "DEL", namespace, result.as_deref()).is_err());
    if failures.count() > 0 && !namespace.is_empty() {
        return Ok(());
    }
    fs::write(folder.join("result"), "")?;
    fs::remove_file(folder.join("attached"))
}

impl Plan {
    fn read(path: &Path) -> io::Result<Self> {
        let text = fs::read_to_string(path)?;
        Ok(Self(text.lines().map(|line| line.split('\t').map(String::from).collect()).collect()))
    }

    fn items(&self, kind: &str) -> impl DoubleEndedIterator<Item = &[String]> {
        self.0.iter().filter(move |words| words[0] == kind).map(|words| &words[1..])
    }

    /// Binds each host port, so that a taken one is refused and nobody else takes it.
    fn reserve_ports(&mut self) -> io::Result<Vec<OwnedFd>> {
        let reserve = |words: &mut Vec<String>| {
            let host: IpAddr = words[2].parse().map_err(io::Error::other)?;
            let address = (host, words[3].parse::<u16>().map_err(io::Error::other)?);
            let bound = match words[1].as_str() {
                "udp" => UdpSocket::bind(address).and_then(|s| Ok((s.local_addr()?, s.into()))),
                _ => TcpListener::bind(address).and_then(|s| Ok((s.local_addr()?, s.into()))),
            };
            let (got, socket) = bound.map_err(|error| {
                io::Error::other(format!("cannot publish port {} of {host}: {error}", address.1))
            })?;
            words[3] = got.port().to_string();
            Ok(socket)
        };
        self.0.iter_mut().filter(|words| words[0] == "port").map(reserve).collect()
    }

    fn add(&self, namespace: &str) -> io::Result<String> {
        // Plugins that make the same firewall chain at the same time fail.
        let held = self.items("lock").map(|words| lock(words[0].as_ref()));
        let _held = held.collect::<io::Result<Vec<_>>>()?;
        let result = self.items("plugin").try_fold(None, |result: Option<String>, plugin| {
            self.call(plugin, "ADD", namespace, result.as_deref()).map(Some)
        });
        let result = result?.unwrap_or_default();
        // A plugin passes over an argument that it does not know, and egress rules go by this one.
        match self.items("expect").find(|mac| !result.contains(&mac[0])) {
            Some(_) => {
                Err(io::Error::other("egress rules need the CNI plugin bridge 1.0 or later"))
            }
            None => Ok(result),
        }
    }

    fn call(
        &self,
        plugin: &[String],
        verb: &str,
        namespace: &str,
        result: Option<&str>,
    ) -> io::Result<String> {
        let [program, takes_ports, json] = plugin else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let mut config = json.strip_suffix('}').ok_or(io::ErrorKind::InvalidData)?.to_owned();
        config.extend(result.map(|result| format!(r#","prevResult":{result}"#)));
        if takes_ports == "true" {
            let ports = self.items("port").map(|port| {
                let [protocol, ip, host, inside] = [0, 1, 2, 3].map(|index| &port[index]);
                format!(r#"{{"protocol":"{protocol}","hostIP":"{ip}","hostPort":{host},"containerPort":{inside}}}"#)
            });
            let ports = ports.collect::<Vec<_>>().join(",");
            config += &format!(r#","runtimeConfig":{{"portMappings":[{ports}]}}"#);
        }
        let mut command = Command::new(program);
        command.envs(self.items("env").map(|pair| (&pair[0], &pair[1])));
        command.env("CNI_COMMAND", verb).env("CNI_NETNS", namespace);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let sent = child.stdin.take().map_or(Ok(()), |mut stdin| write!(stdin, "{config}}}"));
        let output = child.wait_with_output()?;
        let answer = String::from_utf8_lossy(&output.stdout);
        if !output.status.success() {
            let words = answer.split_whitespace().collect::<Vec<_>>().join(" ");
            return Err(io::Error::other(format!("{program} says: {words}")));
        }
        sent.map(|()| answer.into_owned())
    }
}
