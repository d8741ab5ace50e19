//! The helper as an OCI runtime runs it.
#![cfg(target_os = "linux")]

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

#[test]
fn the_hook_after_a_task_takes_all_its_input() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let program = folder.path().join("helper");
    fs::write(&program, sandbox_driver_helper::PROGRAM).unwrap();
    fs::set_permissions(&program, Permissions::from_mode(0o700)).unwrap();
    let mut hook = Command::new(program);
    let mut hook = hook.arg("detach").arg(folder.path()).stdin(Stdio::piped()).spawn().unwrap();
    // This is more than a pipe holds, so it fails unless the hook reads.
    let written = hook.stdin.take().unwrap().write_all(&vec![b' '; 4 << 20]);
    assert!(hook.wait().unwrap().success() && written.is_ok(), "{written:?}");
}
