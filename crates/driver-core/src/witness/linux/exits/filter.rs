//! The socket filter that keeps every other process's events in the kernel.

use linux_raw_sys::ptrace::{
    BPF_ABS, BPF_ALU, BPF_B, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD, BPF_LSH, BPF_MISC,
    BPF_OR, BPF_RET, BPF_TAX, BPF_W, BPF_X, sock_filter,
};

use super::message::{KIND, KIND_ACK, KIND_EXIT, PROCESS, STATUS, THREAD};

/// While one filter replaces another, both must fit in `net.core.optmem_max`, which is 20 KiB on
/// older kernels. Past this many pids, the nearest share a range, as a task and its monitor do.
const MOST_RANGES: usize = 400;
/// A jump reaches 255 instructions, so each group of ranges has a `ret` of its own.
const GROUP: usize = 100;

/// Ranges of pids, with both ends included, in rising order.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Ranges(Vec<(u32, u32)>);

impl Ranges {
    /// The ranges with the fewest pids that hold all of these, which must be in rising order.
    pub(super) fn covering(pids: impl Iterator<Item = u32>) -> Self {
        let pids: Vec<u32> = pids.collect();
        let mut starts: Vec<usize> = (1..pids.len()).collect();
        starts.sort_unstable_by_key(|&index| std::cmp::Reverse(pids[index] - pids[index - 1]));
        starts.truncate(MOST_RANGES - 1);
        starts.extend([0, pids.len()]);
        starts.sort_unstable();
        starts.dedup();
        Self(starts.windows(2).map(|run| (pids[run[0]], pids[run[1] - 1])).collect())
    }

    pub(super) fn contains(&self, pid: u32) -> bool {
        self.0.iter().any(|(low, high)| (*low..=*high).contains(&pid))
    }

    /// It passes the kernel's answers, and the exits of these processes. It drops those of threads
    /// that merely return, which a busy workload makes by the thousand.
    pub(super) fn program(&self) -> Vec<sock_filter> {
        let jump = |test: u32, k, jt, jf| sock_filter { code: (BPF_JMP | test) as u16, jt, jf, k };
        let op = |code: u32, k| sock_filter { code: code as u16, jt: 0, jf: 0, k };
        let load = |size, offset: usize| op(BPF_LD | size | BPF_ABS, offset as u32);
        let (pass, drop, keep) = (op(BPF_RET, u32::MAX), op(BPF_RET, 0), op(BPF_MISC | BPF_TAX, 0));
        // Words are loaded in network order, and the kernel writes them in its own.
        let mut program = vec![
            load(BPF_W, KIND),
            jump(BPF_JEQ, KIND_ACK.to_be(), 0, 1),
            pass,
            jump(BPF_JEQ, KIND_EXIT.to_be(), 1, 0),
            drop,
            load(BPF_W, STATUS),
            jump(BPF_JEQ, 0, 0, 5),
            load(BPF_W, THREAD),
            keep,
            load(BPF_W, PROCESS),
            jump(BPF_JEQ | BPF_X, 0, 1, 0),
            drop,
        ];
        // A pid has three bytes at most.
        let [high, middle, low] =
            if cfg!(target_endian = "little") { [2, 1, 0] } else { [1, 2, 3] };
        program.push(load(BPF_B, PROCESS + high));
        for byte in [middle, low] {
            let (shift, join) = (op(BPF_ALU | BPF_LSH, 8), op(BPF_ALU | BPF_OR | BPF_X, 0));
            program.extend([shift, keep, load(BPF_B, PROCESS + byte), join]);
        }
        for group in self.0.chunks(GROUP) {
            for (left, (low, high)) in (0..group.len() as u8).rev().zip(group) {
                program.extend([jump(BPF_JGT, *high, 1, 0), jump(BPF_JGE, *low, left * 2 + 1, 0)]);
            }
            program.extend([jump(BPF_JA, 1, 0, 0), pass]);
        }
        program.push(drop);
        program
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;
    use crate::witness::linux::syscalls::attach_filter;

    #[test]
    fn the_kernel_passes_just_the_exits_of_these_processes() {
        // Any socket runs a filter, so this needs no privilege.
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        receiver.set_nonblocking(true).unwrap();
        let passes = |kind: u32, thread: u32, process: u32, status: u32| {
            let mut message = [0; 76];
            for (at, word) in [(KIND, kind), (THREAD, thread), (PROCESS, process), (STATUS, status)]
            {
                message[at..at + 4].copy_from_slice(&word.to_ne_bytes());
            }
            sender.send(&message).unwrap();
            receiver.recv(&mut message).is_ok()
        };
        let pids = || (0..MOST_RANGES as u32).flat_map(|n| [n * 9973 + 300, n * 9973 + 310]);
        attach_filter(&receiver, &Ranges::covering(pids()).program()).unwrap();
        for pid in pids() {
            assert!(passes(KIND_EXIT, pid, pid, 0) && passes(KIND_EXIT, pid + 1, pid, 9), "{pid}");
            assert!(!passes(KIND_EXIT, pid + 1, pid, 0) && !passes(1, pid, pid, 0), "{pid}");
            assert!([pid - 11, pid + 11].iter().all(|&near| !passes(KIND_EXIT, near, near, 9)));
        }
    }

    #[test]
    fn a_few_pids_get_a_range_each() {
        assert_eq!(Ranges::covering([].into_iter()), Ranges::default());
        assert_eq!(Ranges::covering([5, 7].into_iter()), Ranges(vec![(5, 5), (7, 7)]));
    }
}
