//! The seccomp filter for where a runtime has none, or one that allows too much.

use serde_json::{Value, json};

const ALLOW: &str = "SCMP_ACT_ALLOW";
const ENOSYS: u32 = 38;
/// The first opens the kernel's ciphers to a workload. The second reaches the hypervisor, past any
/// network namespace.
const AF_ALG: u32 = 38;
const AF_VSOCK: u32 = 40;
/// Above every family that Linux has.
const FAMILIES: u32 = 64;
/// Every `CLONE_NEW*` flag that `clone` takes.
const NEW_NAMESPACES: u32 = 0x7e02_0000;
/// Linux, 32-bit Linux, both with an old `uname`, and the query.
const PERSONALITIES: [u32; 5] = [0, 8, 0x2_0000, 0x2_0008, u32::MAX];

/// An allow list in Docker's format. Without `CAP_SYS_ADMIN` it allows no new namespace.
pub fn default_seccomp_profile() -> Value {
    let lines = include_str!("syscalls.txt").lines().filter(|line| !line.starts_with('#'));
    let listed = lines.filter(|line| !line.is_empty()).map(|line| {
        let (caps, names): (Vec<_>, Vec<_>) =
            line.split(' ').partition(|word| word.starts_with("CAP_"));
        json!({"names": names, "action": ALLOW, "includes": {"caps": caps}})
    });
    let allow_if = |name: &str, index: bool, op: &str, value: u32| {
        let condition = json!({"index": u8::from(index), "op": op, "value": value});
        json!({"names": [name], "action": ALLOW, "args": [condition]})
    };
    let mut clone =
        allow_if("clone", cfg!(target_arch = "s390x"), "SCMP_CMP_MASKED_EQ", NEW_NAMESPACES);
    // A filter cannot see `clone3`'s flags. On ENOSYS, the C library falls back to `clone`.
    let mut clone3 = json!({"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": ENOSYS});
    for rule in [&mut clone, &mut clone3] {
        rule["excludes"] = json!({"caps": ["CAP_SYS_ADMIN"]});
    }
    // A filter sees 64 bits of an argument and the kernel only 32. So the families are listed: a rule
    // against one would let it through with a high bit set.
    let later = (AF_ALG + 1..FAMILIES).filter(|family| *family != AF_VSOCK);
    let rules = listed
        .chain([clone, clone3, allow_if("socket", false, "SCMP_CMP_LT", AF_ALG)])
        .chain(later.map(|family| allow_if("socket", false, "SCMP_CMP_EQ", family)))
        .chain(PERSONALITIES.map(|kind| allow_if("personality", false, "SCMP_CMP_EQ", kind)));
    let families = [("X86_64", "X86"), ("AARCH64", "ARM")].map(|(own, narrow)| {
        json!({"architecture": format!("SCMP_ARCH_{own}"), "subArchitectures": [format!("SCMP_ARCH_{narrow}")]})
    });
    json!({"defaultAction": "SCMP_ACT_ERRNO", "archMap": families, "syscalls": rules.collect::<Vec<_>>()})
}
