//! Compiles the guest program, which the library carries inside itself.

use std::env::{var, var_os};
use std::path::PathBuf;
use std::process::Command;

/// Those whose constants and structures `program/sys.rs` has.
const ARCHITECTURES: [&str; 3] = ["x86_64", "aarch64", "riscv64"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=program");
    let program = PathBuf::from(var("OUT_DIR")?).join("guest");
    let architecture = var("CARGO_CFG_TARGET_ARCH")?;
    if var("CARGO_CFG_TARGET_OS")? != "linux" || !ARCHITECTURES.contains(&&*architecture) {
        return Ok(std::fs::write(program, "")?);
    }
    let mut rustc = Command::new(var("RUSTC")?);
    rustc.args(["program/main.rs", "--edition=2024", "--target", &var("TARGET")?]);
    rustc.args(["-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols", "-Clto", "-Ccodegen-units=1"]);
    rustc.args(["-Ctarget-feature=+crt-static", "-Crelocation-model=static", "-o"]).arg(&program);
    rustc.args(var_os("RUSTC_LINKER").map(|linker| format!("-Clinker={}", linker.display())));
    if !rustc.status()?.success() {
        // Fedora packages the static C library apart, and a program that built without it still must.
        println!("cargo::warning=there will be no guest: is the static C library installed?");
        std::fs::write(program, "")?;
    }
    Ok(())
}
