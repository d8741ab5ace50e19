//! Compiles the helper program, which the library carries inside itself.

use std::env::{var, var_os};
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=program");
    let program = PathBuf::from(var("OUT_DIR")?).join("helper");
    if var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Ok(std::fs::write(program, "")?);
    }
    let mut rustc = Command::new(var("RUSTC")?);
    rustc.args(["program/main.rs", "--edition=2024", "--target", &var("TARGET")?]);
    rustc.args(["-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols", "-o"]).arg(program);
    rustc.args(var_os("RUSTC_LINKER").map(|linker| format!("-Clinker={}", linker.display())));
    if rustc.status()?.success() { Ok(()) } else { Err("the helper does not compile".into()) }
}
