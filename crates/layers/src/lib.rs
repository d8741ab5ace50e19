//! Finds the modules of a crate that import each other in a circle.
//!
//! A file depends on the file that defines each item that it names, however many re-exports lie
//! between. A re-export alone is no dependency, and neither is test code. A folder depends on
//! another if any of its files does.

mod graph;
mod modules;
mod resolve;

use std::path::Path;

use graph::Graph;

/// Describes each circle among the files and among the folders of the crate with this root file.
pub fn circles(root: &Path) -> anyhow::Result<Vec<String>> {
    let modules = modules::read(root)?;
    let (mut files, mut folders) = (Graph::default(), Graph::default());
    for (path, module) in &modules {
        for used in &module.uses {
            let Some((home, item)) = resolve::item(&modules, path, used) else { continue };
            let (from, to) = (&module.file, &modules[&home].file);
            files.add(from, to, &item);
            if let Some(fork) = from.iter().zip(to).position(|(own, other)| own != other) {
                folders.add(&from[..=fork], &to[..=fork], &item);
            }
        }
    }
    let mut found = files.circles();
    // A circle of files that lie side by side shows in both.
    let more = Vec::from_iter(folders.circles().into_iter().filter(|one| !found.contains(one)));
    found.extend(more);
    Ok(found)
}
