//! A crate's modules, and the paths that each one writes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, Item, ItemMod, ItemUse, Lit, Meta, UseTree, Visibility};

/// The segments of a path.
pub(crate) type Segments = Vec<String>;
/// Each module by its path from the crate's root.
pub(crate) type Modules = BTreeMap<Segments, Module>;

/// Stands for everything that a glob imports.
pub(crate) const GLOB: &str = "*";

#[derive(Default)]
pub(crate) struct Module {
    /// The module whose file it is written in.
    pub file: Segments,
    pub defines: BTreeSet<String>,
    /// Each name that a `use` brings in, and its path.
    pub imports: Vec<(String, Segments)>,
    /// The paths in its code, and those of its private imports.
    pub uses: BTreeSet<Segments>,
    children: Vec<ItemMod>,
}

pub(crate) fn read(root: &Path) -> Result<Modules> {
    let mut modules = Modules::new();
    let folder = root.parent().context("the root is in no folder")?;
    add(&mut modules, &[], &[], folder, &parse(root)?)?;
    Ok(modules)
}

fn parse(file: &Path) -> Result<Vec<Item>> {
    let parsed = || anyhow::Ok(syn::parse_file(&std::fs::read_to_string(file)?)?.items);
    parsed().with_context(|| file.display().to_string())
}

/// Adds a module and all below it. `folder` holds the files of its children.
fn add(
    modules: &mut Modules,
    path: &[String],
    file: &[String],
    folder: &Path,
    items: &[Item],
) -> Result<()> {
    // One module may be written twice, for different systems.
    let module = modules.entry(path.to_vec()).or_default();
    module.file = file.to_vec();
    items.iter().for_each(|item| module.visit_item(item));
    for child in std::mem::take(&mut module.children) {
        let name = child.ident.to_string();
        let (below, path) = (folder.join(&name), [path, &[name]].concat());
        if let Some((_, items)) = &child.content {
            add(modules, &path, file, &below, items)?;
            continue;
        }
        let usual = Some(below.join("mod.rs")).filter(|file| file.exists());
        let source = path_attribute(&child.attrs).map(|given| folder.join(given)).or(usual);
        // The children of a `mod.rs`, or of a file that is named by a path, lie beside it.
        let beside = source.as_deref().and_then(Path::parent).unwrap_or(&below).to_owned();
        let source = source.unwrap_or(below.with_extension("rs"));
        add(modules, &path, &path, &beside, &parse(&source)?)?;
    }
    Ok(())
}

fn path_attribute(attributes: &[Attribute]) -> Option<String> {
    let found = attributes.iter().find(|attribute| attribute.path().is_ident("path"))?;
    let Expr::Lit(value) = &found.meta.require_name_value().ok()?.value else { return None };
    if let Lit::Str(text) = &value.lit { Some(text.value()) } else { None }
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| match &attribute.meta {
        Meta::List(list) if list.path.is_ident("cfg") => {
            let condition = list.tokens.to_string().replace(' ', "");
            condition == "test" || condition.starts_with("all(test,")
        }
        _ => false,
    })
}

/// The names that a `use` brings in, with their paths.
fn flatten(prefix: &[String], tree: &UseTree) -> Vec<(String, Segments)> {
    let extended = |last: String| match last.as_str() {
        "self" if !prefix.is_empty() => prefix.to_vec(),
        _ => [prefix, &[last]].concat(),
    };
    match tree {
        UseTree::Path(step) => flatten(&extended(step.ident.to_string()), &step.tree),
        UseTree::Group(group) => {
            group.items.iter().flat_map(|tree| flatten(prefix, tree)).collect()
        }
        UseTree::Glob(_) => vec![(GLOB.to_owned(), extended(GLOB.to_owned()))],
        UseTree::Rename(leaf) => vec![(leaf.rename.to_string(), extended(leaf.ident.to_string()))],
        UseTree::Name(leaf) => {
            let path = extended(leaf.ident.to_string());
            vec![(path[path.len() - 1].clone(), path)]
        }
    }
}

impl Module {
    /// Finds the paths among a macro's arguments, which have no grammar.
    fn scan(&mut self, tokens: TokenStream) {
        let (mut path, mut colons) = (Segments::new(), 0);
        for token in tokens {
            match token {
                TokenTree::Punct(mark) if mark.as_char() == ':' => colons += 1,
                token => {
                    if std::mem::take(&mut colons) != 2 || !matches!(token, TokenTree::Ident(_)) {
                        self.uses.insert(std::mem::take(&mut path));
                    }
                    match token {
                        TokenTree::Ident(word) => path.push(word.to_string()),
                        TokenTree::Group(group) => self.scan(group.stream()),
                        _ => {}
                    }
                }
            }
        }
        self.uses.insert(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(item) => (&item.attrs, Some(&item.ident)),
            Item::Enum(item) => (&item.attrs, Some(&item.ident)),
            Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
            Item::Static(item) => (&item.attrs, Some(&item.ident)),
            Item::Struct(item) => (&item.attrs, Some(&item.ident)),
            Item::Trait(item) => (&item.attrs, Some(&item.ident)),
            Item::Type(item) => (&item.attrs, Some(&item.ident)),
            Item::Impl(item) => (&item.attrs, None),
            Item::Mod(item) => (&item.attrs, None),
            Item::Use(item) => (&item.attrs, None),
            _ => return visit::visit_item(self, item),
        };
        if !is_test_only(attributes) {
            self.defines.extend(name.map(ToString::to_string));
            visit::visit_item(self, item);
        }
    }

    fn visit_item_mod(&mut self, child: &ItemMod) {
        self.children.push(child.clone());
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        let imports = flatten(&[], &item.tree);
        if matches!(item.vis, Visibility::Inherited) {
            self.uses.extend(imports.iter().map(|(_, path)| path.clone()));
        }
        self.imports.extend(imports);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.uses.insert(path.segments.iter().map(|step| step.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.scan(call.tokens.clone());
    }
}
