//! What the program does, instead of serving, for a platform whose API lacks it. Kubernetes can
//! neither exec as a user, nor send a signal, nor look a user's name up, nor give a file an owner.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use crate::accounts::Account;
use crate::protocol::tools::{ALONE, AS, CANNOT_SWITCH, NO_SUCH_USER, PLACE, SIGNAL, STOP, USER};
use crate::sys;

const ACCOUNT_FILE_BYTES: u64 = 4 << 20;

/// Runs the tool that the arguments name, if they name one.
pub(crate) fn run(args: &[&str]) -> Option<io::Result<()>> {
    Some(match args {
        [AS, user, rest @ ..] => run_as(user, rest),
        [USER, user, file] => {
            find(user).and_then(|found| fs::write(file, format!("{}:{}", found.uid, found.gid)))
        }
        [SIGNAL, signal, place] => send(signal, place).map(drop),
        [STOP, signal, place] => send(signal, place).map(|pid| {
            while fs::exists(format!("/proc/{pid}")).unwrap_or(false) {
                std::thread::sleep(Duration::from_millis(50));
            }
        }),
        [PLACE, entries @ ..] => entries.chunks(5).try_for_each(place),
        _ => return None,
    })
}

fn number<T: std::str::FromStr>(text: &str) -> io::Result<T> {
    text.parse().map_err(|_| io::Error::other(format!("{text:?} is not a number")))
}

fn find(user: &str) -> io::Result<Account> {
    // The workload may have put anything there, and only a file is read.
    let [passwd, group] = ["/etc/passwd", "/etc/group"].map(|path| {
        let mut bytes = Vec::new();
        if fs::metadata(path).is_ok_and(|found| found.is_file()) {
            let _ =
                File::open(path).map(|file| file.take(ACCOUNT_FILE_BYTES).read_to_end(&mut bytes));
        }
        String::from_utf8_lossy(&bytes).into_owned()
    });
    Account::find(user, &passwd, &group).ok_or_else(|| io::Error::other(NO_SUCH_USER))
}

/// Starts anew as that user, since a process that has only changed its ids is closed to its user.
fn run_as(user: &str, args: &[&str]) -> io::Result<()> {
    let (wanted, own) = (find(user)?, find(&sys::geteuid().to_string())?);
    let mut command = Command::new(std::env::current_exe()?);
    // A home that the image or the spec has set holds for every user.
    let home = |account: &Account| account.home.clone().unwrap_or_else(|| "/".to_owned());
    if std::env::var("HOME").ok().is_none_or(|now| now == home(&own)) {
        command.env("HOME", home(&wanted));
    }
    let is_already = own.uid == wanted.uid && (!user.contains(':') || sys::getegid() == wanted.gid);
    if sys::set_ids(wanted.uid, wanted.gid, &wanted.groups).is_err() && !is_already {
        return Err(io::Error::other(CANNOT_SWITCH));
    }
    Err(command.args(args).exec())
}

/// Signals the container's task, and gives its pid.
fn send(signal: &str, place: &str) -> io::Result<u32> {
    let pid = if place == ALONE { 1 } else { task_among_others()? };
    sys::kill(pid, number(signal)?).map(|()| pid)
}

/// In a pid namespace that containers share, the oldest process in this one's cgroups that was
/// started from outside.
fn task_among_others() -> io::Result<u32> {
    let own = fs::read("/proc/self/cgroup")?;
    let started = |pid: u32| {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let is_candidate =
            *fields.get(1)? == "0" && fs::read(format!("/proc/{pid}/cgroup")).ok()? == own;
        is_candidate.then_some((fields.get(19)?.parse::<u64>().ok()?, pid))
    };
    let pids =
        fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let oldest =
        pids.filter(|pid| ![1, std::process::id()].contains(pid)).filter_map(started).min();
    oldest.map(|(_, pid)| pid).ok_or_else(|| io::Error::other("the task has ended"))
}

/// Gives a path its mode and owner, after a copy to it if there is a source.
fn place(entry: &[&str]) -> io::Result<()> {
    let [source, target, mode, uid, gid] = entry else {
        return Err(io::Error::other("an entry has five words"));
    };
    if !source.is_empty() {
        fs::copy(source, target)?;
    }
    chown(target, Some(number(uid)?), Some(number(gid)?))?;
    fs::set_permissions(target, Permissions::from_mode(number(mode)?))
}
