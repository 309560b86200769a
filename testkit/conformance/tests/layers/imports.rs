//! Finds which module defines each name that a module of a crate refers to.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};
use syn::{Attribute, Item, ItemMod, ItemUse, UseTree, Visibility, visit::Visit};

/// A path from the crate root, such as `["publish", "engine"]`.
pub type ModulePath = Vec<String>;

/// The modules of one crate, without its `#[cfg(test)]` code.
#[derive(Default)]
pub struct Crate {
    modules: BTreeMap<ModulePath, Module>,
}

#[derive(Default)]
struct Module {
    /// The path that each `use` binds to a name.
    bindings: BTreeMap<String, Vec<String>>,
    /// The paths of `use path::*`.
    globs: Vec<Vec<String>>,
    /// Every path in the module, except those of re-exports.
    references: Vec<Vec<String>>,
    /// The child modules, each with its items if it is inline.
    children: BTreeMap<String, Option<Vec<Item>>>,
}

impl Crate {
    pub fn parse(source_directory: &Path) -> Self {
        let mut parsed = Self::default();
        parsed.add_module(source_directory, Vec::new(), None);
        parsed
    }

    fn add_module(
        &mut self,
        source_directory: &Path,
        path: ModulePath,
        inline_items: Option<Vec<Item>>,
    ) {
        let items = inline_items.unwrap_or_else(|| {
            let base = source_directory.join(path.join("/"));
            let candidates = [base.join("lib.rs"), base.join("mod.rs"), base.with_extension("rs")];
            let file = candidates.iter().find(|file| file.is_file());
            let file = file.unwrap_or_else(|| panic!("none of {candidates:?} exists"));
            syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap().items
        });
        let mut module = Module::default();
        for item in &items {
            module.visit_item(item);
        }
        for (name, inline_items) in module.children.clone() {
            self.add_module(source_directory, [path.clone(), vec![name]].concat(), inline_items);
        }
        self.modules.insert(path, module);
    }

    /// Returns each pair of a module and another module that defines something it refers to.
    pub fn find_imports(&self) -> BTreeSet<(ModulePath, ModulePath)> {
        self.find_references()
            .map(|(importer, reference)| (importer.clone(), self.resolve(importer, reference)))
            .filter(|(importer, imported)| importer != imported && !imported.is_empty())
            .collect()
    }

    /// Returns each path as it is written, with the module that contains it.
    pub fn find_references(&self) -> impl Iterator<Item = (&ModulePath, &Vec<String>)> {
        self.modules.iter().flat_map(|(path, module)| {
            module.references.iter().map(move |reference| (path, reference))
        })
    }

    pub fn is_top_level_module(&self, name: &str) -> bool {
        self.modules.contains_key(&vec![name.to_owned()])
    }

    /// Follows `reference` from `start` through modules and re-exports, to the defining module.
    /// Returns `start` for another crate's item.
    fn resolve(&self, start: &ModulePath, reference: &[String]) -> ModulePath {
        let mut current = start.clone();
        for (index, segment) in reference.iter().enumerate() {
            let module = &self.modules[&current];
            match segment.as_str() {
                "crate" => current.clear(),
                "super" => drop(current.pop()),
                "self" => {}
                _ if module.children.contains_key(segment) => current.push(segment.clone()),
                // The `use` that binds a leading name is a reference of its own.
                _ if index == 0 => break,
                _ => return self.find_definition(&current, segment),
            }
        }
        current
    }

    fn find_definition(&self, path: &ModulePath, name: &String) -> ModulePath {
        let module = &self.modules[path];
        if let Some(target) = module.bindings.get(name) {
            return self.resolve(path, target);
        }
        let mut glob_targets = module.globs.iter().map(|glob| self.resolve(path, glob));
        match glob_targets.find(|target| self.modules[target].bindings.contains_key(name)) {
            Some(target) => self.find_definition(&target, name),
            None => path.clone(),
        }
    }
}

impl Module {
    fn add_use_tree(&mut self, mut path: Vec<String>, tree: &UseTree, is_reexport: bool) {
        let (name, alias) = match tree {
            UseTree::Path(prefix) => {
                path.push(prefix.ident.to_string());
                return self.add_use_tree(path, &prefix.tree, is_reexport);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use_tree(path.clone(), tree, is_reexport);
                }
                return;
            }
            UseTree::Glob(_) => {
                if !is_reexport {
                    self.references.push(path.clone());
                }
                return self.globs.push(path);
            }
            UseTree::Name(name) => (&name.ident, &name.ident),
            UseTree::Rename(rename) => (&rename.ident, &rename.rename),
        };
        path.push(name.to_string());
        if !is_reexport {
            self.references.push(path.clone());
        }
        self.bindings.insert(alias.to_string(), path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(ItemMod { attrs, .. }) | Item::Use(ItemUse { attrs, .. })
                if attrs.iter().any(is_cfg_test) => {}
            Item::Mod(ItemMod { ident, content, .. }) => {
                let inline_items = content.as_ref().map(|(_, items)| items.clone());
                self.children.insert(ident.to_string(), inline_items);
            }
            Item::Use(ItemUse { vis, tree, .. }) => {
                self.add_use_tree(Vec::new(), tree, !matches!(vis, Visibility::Inherited));
            }
            _ => syn::visit::visit_item(self, item),
        }
    }

    /// The path in `pub(super)` is not a reference.
    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.references
                .push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        syn::visit::visit_path(self, path);
    }
}

fn is_cfg_test(attribute: &Attribute) -> bool {
    attribute.path().is_ident("cfg")
        && attribute.parse_args::<syn::Ident>().is_ok_and(|condition| condition == "test")
}
