//! Following a path through imports and re-exports to the module that defines its item.

use crate::modules::{GLOB, Modules, Segments};

/// More re-exports in a row than any real path has. It ends an import that names itself.
const MOST_STEPS: usize = 16;

/// The module that defines what `path` names in the module `from`, and that item's name. `None` for
/// a module, a local name, or an item of another crate.
pub(crate) fn item(
    modules: &Modules,
    from: &[String],
    path: &[String],
) -> Option<(Segments, String)> {
    follow(modules, from, path, MOST_STEPS)
}

fn follow(
    modules: &Modules,
    from: &[String],
    path: &[String],
    steps: usize,
) -> Option<(Segments, String)> {
    let (mut at, steps) = (from.to_vec(), steps.checked_sub(1)?);
    for (index, name) in path.iter().enumerate() {
        let (module, rest) = (&modules[&at], &path[index + 1..]);
        let child = [&at[..], std::slice::from_ref(name)].concat();
        let import = module.imports.iter().find(|(own, _)| own == name && own != GLOB);
        match (name.as_str(), import) {
            ("crate", _) => at.clear(),
            ("super", _) => drop(at.pop()),
            ("self", _) => {}
            // A function may have its module's name. Then only the last step means the function.
            _ if !rest.is_empty() && modules.contains_key(&child) => at = child,
            (_, Some((_, target))) => return follow(modules, &at, &[target, rest].concat(), steps),
            _ if module.defines.contains(name) => return Some((at, name.clone())),
            _ if modules.contains_key(&child) => return None,
            _ => {
                let mut globs = module.imports.iter().filter(|(own, _)| own == GLOB);
                let through_glob = globs.find_map(|(_, target)| {
                    let folder = &target[..target.len() - 1];
                    let found = follow(modules, &at, &[folder, &path[index..]].concat(), steps / 2);
                    found.filter(|(home, item)| modules[home].defines.contains(item))
                });
                // What is left is a glob itself, or an item that a macro defines.
                return through_glob.or((index > 0).then(|| (at, name.clone())));
            }
        }
    }
    None
}
