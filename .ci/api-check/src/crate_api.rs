//! Queries one crate's public items, which the `public-api` crate lists from rustdoc's JSON.

use public_api::{PublicApi, PublicItem, tokens::Token};
use rustdoc_types::{Crate, FORMAT_VERSION, Id, Impl, Item, ItemEnum, Type};
use std::{collections::BTreeSet, fs, path::Path};

/// The documented items of a crate, without auto trait and blanket implementations.
pub struct CrateApi {
    pub name: &'static str,
    public_api: PublicApi,
    rustdoc: Crate,
}

impl CrateApi {
    /// Reads `{name}.json` in `directory`. Panics unless it has the supported format version, which
    /// `public-api` does not check.
    pub fn load(directory: &Path, name: &'static str) -> Self {
        let path = directory.join(name).with_extension("json");
        let json = fs::read(&path).unwrap_or_else(|error| panic!("cannot read {path:?}: {error}"));
        let rustdoc: Crate = serde_json::from_slice(&json).unwrap_or_else(|error| {
            panic!("{path:?} is not in rustdoc's JSON format {FORMAT_VERSION}: {error}")
        });
        assert_eq!(
            rustdoc.format_version, FORMAT_VERSION,
            "{path:?} has an unsupported format version; update rustdoc-types and public-api"
        );
        let public_api = public_api::Builder::from_rustdoc_json(&path)
            .omit_auto_trait_impls(true)
            .omit_blanket_impls(true)
            .build()
            .unwrap_or_else(|error| panic!("public-api cannot parse {path:?}: {error}"));
        Self { name, public_api, rustdoc }
    }

    /// Returns each path that a public item mentions or re-exports, with that item's signature.
    pub fn list_referenced_paths(&self) -> BTreeSet<(String, String)> {
        let mut references = BTreeSet::new();
        for item in self.public_api.items() {
            for path in list_paths(item).into_iter().chain(self.get_reexported_path(item)) {
                references.insert((path, item.to_string()));
            }
        }
        references
    }

    /// Returns the items' paths relative to the crate, and `Type: Trait` for each trait
    /// implementation. `SyncBroker` and `AsyncBroker` both become `Broker`.
    pub fn list_names(&self) -> BTreeSet<String> {
        let names = self.public_api.items().filter_map(|item| self.format_name(item));
        names
            .map(|name| name.replace("SyncBroker", "Broker").replace("AsyncBroker", "Broker"))
            .collect()
    }

    fn format_name(&self, item: &PublicItem) -> Option<String> {
        if let Some(implementation) = self.get_impl(item.id().0) {
            let trait_name = implementation.trait_.as_ref()?.path.rsplit("::").next()?;
            // For an implementation on a reference or a tuple, the parent is the local type.
            let type_name = match &implementation.for_ {
                Type::ResolvedPath(type_path) => type_path.path.rsplit("::").next()?,
                _ => self.get_item(item.parent_id()?.0).name.as_deref()?,
            };
            return Some(format!("{type_name}: {trait_name}"));
        }
        // A trait implementation determines its members.
        if self.get_impl(item.parent_id()?.0).is_some_and(|parent| parent.trait_.is_some()) {
            return None;
        }
        let path = format_own_path(item);
        let prefix = format!("{}::", self.name);
        Some(path.strip_prefix(&prefix).unwrap_or(&path).to_owned())
    }

    /// `id` is a plain number, because `public-api` may have an `Id` of another `rustdoc-types`.
    fn get_item(&self, id: u32) -> &Item {
        &self.rustdoc.index[&Id(id)]
    }

    fn get_impl(&self, id: u32) -> Option<&Impl> {
        match &self.get_item(id).inner {
            ItemEnum::Impl(implementation) => Some(implementation),
            _ => None,
        }
    }

    /// Returns the source of a `pub use` of another crate's item, which `public-api` omits.
    fn get_reexported_path(&self, item: &PublicItem) -> Option<String> {
        let ItemEnum::Use(import) = &self.get_item(item.id().0).inner else { return None };
        let definition = import.id.and_then(|id| self.rustdoc.paths.get(&id));
        Some(definition.map_or(import.source.clone(), |summary| summary.path.join("::")))
    }
}

fn is_path_segment(token: &Token) -> bool {
    matches!(token, Token::Identifier(_) | Token::Type(_) | Token::Function(_))
}

/// Returns the paths in the signature of `item`. Each starts with the name of a crate.
fn list_paths(item: &PublicItem) -> Vec<String> {
    let tokens: Vec<_> = item.tokens().collect();
    // Two paths can be adjacent: `public-api` omits the colon in `Future<Output: Bound>`.
    let is_same_path = |left: &&Token, right: &&Token| {
        is_path_segment(left) && right.text() == "::"
            || left.text() == "::" && is_path_segment(right)
    };
    tokens
        .chunk_by(is_same_path)
        // A run that starts with `::` follows a generic parameter or `>`, as in `T::Output`.
        .filter(|run| run.len() > 1 && is_path_segment(run[0]))
        .map(|run| run.iter().map(|token| token.text()).collect())
        .collect()
}

/// Returns the path of `item` itself, without generic arguments.
fn format_own_path(item: &PublicItem) -> String {
    let mut path = String::new();
    let mut bracket_depth = 0;
    for token in item.tokens().skip_while(|token| !is_path_segment(token)) {
        match token.text() {
            "<" => bracket_depth += 1,
            ">" => bracket_depth -= 1,
            _ if bracket_depth > 0 => {}
            text if is_path_segment(token) || text == "::" => path.push_str(text),
            _ => break,
        }
    }
    path
}
