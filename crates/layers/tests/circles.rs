//! The workspace's crates, and made-up ones that show what counts as a circle.

use std::fs;
use std::path::Path;

use anyhow::Result;
use sandbox_driver_layers::circles;

#[test]
fn no_crate_of_the_workspace_has_a_circle() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let mut found = Vec::new();
    for group in ["crates", "examples"] {
        let folders = workspace.join(group).read_dir().unwrap().map(Result::unwrap);
        for package in folders.filter(|folder| folder.path().join("Cargo.toml").exists()) {
            let roots = ["src/lib.rs", "src/main.rs", "program/main.rs"];
            let mut roots = roots.map(|root| package.path().join(root)).to_vec();
            roots.retain(|root| root.exists());
            let name = format!("{group}/{}", package.file_name().display());
            assert!(!roots.is_empty(), "{name} has no root file");
            let own = roots.iter().flat_map(|root| circles(root).unwrap());
            found.extend(own.map(|circle| format!("{name}: {circle}")));
        }
    }
    assert!(found.is_empty(), "these modules import each other:\n{}", found.join("\n"));
}

fn circles_of(files: &[(&str, &str)]) -> Result<Vec<String>> {
    let folder = tempfile::tempdir()?;
    for (name, text) in files {
        let file = folder.path().join(name);
        fs::create_dir_all(file.with_file_name(""))?;
        fs::write(file, text)?;
    }
    circles(&folder.path().join("lib.rs"))
}

#[test]
fn a_circle_is_found_however_its_item_is_named() {
    for second in [
        "use crate::a::A;",
        "use crate::Renamed;",
        "use crate::a::{self}; fn f(_: a::A) {}",
        "pub use crate::a::A; fn f(_: A) {}",
        "use crate::all::A;",
        "fn f() { super::a::A::new(); }",
        "fn f() { assert!(crate::Renamed::new()); }",
        "mod inner { use super::super::a::A; }",
    ] {
        let found = circles_of(&[
            ("lib.rs", "mod a; mod b; pub use a::A as Renamed; mod all { pub use crate::a::*; }"),
            ("a.rs", "pub struct A(crate::b::B);"),
            ("b.rs", &format!("pub struct B; {second}")),
        ]);
        assert_eq!(found.unwrap(), ["a -> b (B), b -> a (A)"], "{second}");
    }
}

#[test]
fn a_parent_that_uses_a_child_must_not_be_used_by_it() {
    let found = circles_of(&[
        ("lib.rs", "mod child; const LIMIT: u8 = 1; pub fn run() { child::run() }"),
        ("child.rs", "pub fn run() { let _ = super::LIMIT; }"),
    ]);
    assert_eq!(found.unwrap(), ["child -> crate (LIMIT), crate -> child (run)"]);
}

#[test]
fn folders_can_form_a_circle_though_their_files_do_not() {
    let found = circles_of(&[
        ("lib.rs", "mod a; mod b;"),
        ("a/mod.rs", "pub mod high; pub mod low;"),
        ("a/high.rs", "use crate::b::B;"),
        ("a/low.rs", "pub struct Low;"),
        ("b.rs", "pub struct B(crate::a::low::Low);"),
    ]);
    assert_eq!(found.unwrap(), ["a -> b (B), b -> a (Low)"]);
}

#[test]
fn a_bare_re_export_a_test_and_a_local_name_are_no_dependency() {
    for second in [
        "pub use crate::a::A;",
        "#[cfg(test)] mod tests { use crate::a::A; }",
        "fn f(a: u8) -> u8 { a }",
    ] {
        let found = circles_of(&[
            ("lib.rs", "mod a; mod b;"),
            ("a.rs", "pub struct A(crate::b::B);"),
            ("b.rs", &format!("pub struct B; {second}")),
        ]);
        assert_eq!(found.unwrap(), [""; 0], "{second}");
    }
}
