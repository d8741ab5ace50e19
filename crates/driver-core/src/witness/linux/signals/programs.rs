//! The two programs of the signal trace, and their maps.
//!
//! They are assembled here, since their offsets are the running kernel's. They read only their
//! tracepoint's record and the current process's ids and name, so they need no BTF.

use std::io;
use std::os::fd::OwnedFd;

use linux_raw_sys::general::{SI_USER, SIGKILL};

use super::assembler::*;
use super::bpf::{self, Map, MapKind};
use super::tracefs::{Format, Tracefs};

/// In a key of [`Maps::sent`], it stands for the last signal that a monitor relayed.
pub(super) const RELAYED: u32 = 0;

/// Offsets in a value of [`Maps::sent`].
pub(super) mod record {
    pub(in super::super) const STAMP: i16 = 0;
    pub(in super::super) const PID: i16 = 8;
    pub(in super::super) const THREAD: i16 = 12;
    pub(in super::super) const UID: i16 = 16;
    pub(in super::super) const CODE: i16 = 20;
    pub(in super::super) const SIGNAL: i16 = 24;
    pub(in super::super) const RELAYED: i16 = 28;
    pub(in super::super) const NAME: i16 = 32;
    pub(super) const BYTES: i16 = 48;
}

pub(super) struct Maps {
    /// From a pid to its number, and to the pid of its monitor or 0 if it has none.
    pub traced: Map,
    /// From a pid to the monitor that forked it.
    parents: Map,
    /// From a number and a signal to a [`record`].
    pub sent: Map,
}

/// Makes the maps, and loads each program with the id of its tracepoint.
pub(super) fn load(capacity: u32) -> io::Result<(Maps, [(u64, OwnedFd); 2])> {
    let tracefs = Tracefs::open()?;
    let (fork, signal) =
        (tracefs.format("task/task_newtask")?, tracefs.format("signal/signal_generate")?);
    let maps = Maps {
        traced: Map::new(MapKind::Hash, 4, 8, capacity)?,
        parents: Map::new(MapKind::LruHash, 4, 4, capacity)?,
        sent: Map::new(MapKind::LruHash, 8, record::BYTES as u32, capacity * 2)?,
    };
    let programs = [
        (fork.id()?, bpf::load(&on_fork(&fork, &maps)?)?),
        (signal.id()?, bpf::load(&on_signal(&signal, &maps)?)?),
    ];
    Ok((maps, programs))
}

/// Forgets what the new pid used to be, and notes its parent if that is a monitor.
fn on_fork(fields: &Format, maps: &Maps) -> io::Result<Vec<[u8; 8]>> {
    const CHILD: i16 = -4;
    const PARENT: i16 = -8;
    let mut p = Program::default();
    p.load(R0, R1, fields.offset("pid")?).store(CHILD, R0);
    p.on_map(DELETE, &maps.traced, CHILD).on_map(DELETE, &maps.parents, CHILD);
    p.call(PID_AND_THREAD).high_half(R0).store(PARENT, R0);
    p.on_map(LOOKUP, &maps.traced, PARENT).jump(IS, R0, 0, "end");
    p.load(R0, R0, 4).jump(IS_NOT, R0, 0, "end");
    p.update(&maps.parents, CHILD, PARENT);
    Ok(p.finish())
}

/// Records a signal that was queued for a traced process.
fn on_signal(fields: &Format, maps: &Maps) -> io::Result<Vec<[u8; 8]>> {
    const RECORD: i16 = -record::BYTES;
    const KEY: i16 = RECORD - 8;
    const TARGET: i16 = KEY - 4;
    /// The tracepoint's `result` for a signal that is queued, and not ignored or pending already.
    const DELIVERED: i32 = 0;
    let (event, signal, monitor, sender) = (R6, R7, R8, R9);
    let mut p = Program::default();
    p.copy(event, R1).load(R0, event, fields.offset("result")?).jump(IS_NOT, R0, DELIVERED, "end");

    p.call(PID_AND_THREAD).store(RECORD + record::THREAD, R0);
    p.copy(sender, R0).high_half(sender).store(RECORD + record::PID, sender);
    // A fault or an `abort` names the thread that it happens in, which need not be the first.
    p.load(R0, STACK, RECORD + record::THREAD).load(R1, event, fields.offset("pid")?);
    p.jump_by(IS_NOT, R1, R0, "target").copy(R1, sender);
    p.label("target").store(TARGET, R1);
    p.on_map(LOOKUP, &maps.traced, TARGET).jump(IS, R0, 0, "end");
    p.load(monitor, R0, 4).load(R0, R0, 0).store(KEY, R0);

    p.load(signal, event, fields.offset("sig")?).store(KEY + 4, signal);
    p.store(RECORD + record::SIGNAL, signal);
    p.load(R0, event, fields.offset("code")?).store(RECORD + record::CODE, R0);
    p.call(NOW).store_wide(RECORD + record::STAMP, R0);
    p.call(UID_AND_GID).store(RECORD + record::UID, R0);
    p.point(R1, RECORD + record::NAME).set(R2, 16).call(NAME);

    p.set(R0, 0).store(RECORD + record::RELAYED, R0).jump(IS, monitor, 0, "record");
    // A timer's signal is sent from an interrupt, in whichever process happens to be running.
    p.load(R0, STACK, RECORD + record::CODE).jump(IS_NOT, R0, SI_USER as i32, "record");
    p.jump_by(IS, sender, monitor, "relayed");
    p.on_map(LOOKUP, &maps.parents, RECORD + record::PID).jump(IS, R0, 0, "record");
    p.load(R0, R0, 0).jump_by(IS_NOT, R0, monitor, "record");
    p.label("relayed").set(R0, 1).store(RECORD + record::RELAYED, R0);
    p.label("record").update(&maps.sent, KEY, RECORD);

    p.load(R0, STACK, RECORD + record::RELAYED).jump(IS, R0, 0, "end");
    p.jump(IS, signal, SIGKILL as i32, "end");
    p.set(R0, RELAYED as i32).store(KEY + 4, R0).update(&maps.sent, KEY, RECORD);
    Ok(p.finish())
}
