//! Checks the imports of `rabbitkit-core` against the layers in docs/architecture.md.

mod imports;

use imports::{Crate, ModulePath};
use std::{collections::BTreeSet, fs, path::Path};

const WORKSPACE_ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// Modules whose types are mutually recursive, such as `Context` and the extractors that it stores,
/// or a state machine and its parts.
const MODULES_WITH_FILE_CYCLES: [&str; 3] = ["engine", "pipeline", "status"];

fn parse_core() -> Crate {
    Crate::parse(&Path::new(WORKSPACE_ROOT).join("core/src"))
}

/// Returns the modules of each row of the manual's table of layers, from the top down.
fn read_layers() -> Vec<Vec<String>> {
    let page = fs::read_to_string(Path::new(WORKSPACE_ROOT).join("docs/architecture.md")).unwrap();
    let (_, section) = page.split_once("## Layers of core").unwrap();
    let rows = section.lines().skip_while(|line| !line.starts_with('|')).skip(2);
    rows.take_while(|line| line.starts_with('|'))
        .map(|row| {
            row.split('|').nth(2).unwrap().split('`').skip(1).step_by(2).map(String::from).collect()
        })
        .collect()
}

#[test]
fn modules_import_only_from_lower_layers() {
    let core = parse_core();
    let top_down: Vec<String> = read_layers().concat();
    for module in &top_down {
        assert!(
            core.is_top_level_module(module),
            "the manual lists `{module}`, which does not exist"
        );
    }
    let find_index = |module: &ModulePath| {
        let index = top_down.iter().position(|listed| *listed == module[0]);
        index.unwrap_or_else(|| panic!("the manual's table of layers omits `{}`", module[0]))
    };
    let imports = core.find_imports();
    assert!(
        imports.iter().any(
            |(importer, imported)| importer[..1] == ["engine"] && imported[..1] == ["pipeline"]
        )
    );
    let violations: Vec<_> = imports
        .iter()
        .filter(|(importer, imported)| find_index(imported) < find_index(importer))
        .map(|(importer, imported)| {
            format!("{} imports {}", importer.join("::"), imported.join("::"))
        })
        .collect();
    assert!(violations.is_empty(), "imports from a higher layer: {violations:#?}");
}

#[test]
fn files_within_a_module_have_no_import_cycle() {
    let mut imports = parse_core().find_imports();
    imports.retain(|(importer, imported)| {
        // A child module is a part of its parent, and may refer to it.
        importer[0] == imported[0]
            && !importer.starts_with(imported)
            && !MODULES_WITH_FILE_CYCLES.contains(&importer[0].as_str())
    });
    // An import is not on a cycle if its target imports nothing, or if nothing imports its source.
    loop {
        let importers: BTreeSet<_> = imports.iter().map(|(importer, _)| importer.clone()).collect();
        let targets: BTreeSet<_> = imports.iter().map(|(_, imported)| imported.clone()).collect();
        let count = imports.len();
        imports.retain(|(importer, imported)| {
            importers.contains(imported) && targets.contains(importer)
        });
        if imports.len() == count {
            break;
        }
    }
    let cycle: Vec<_> = imports
        .iter()
        .map(|(importer, imported)| {
            format!("{} imports {}", importer.join("::"), imported.join("::"))
        })
        .collect();
    assert!(cycle.is_empty(), "imports on a cycle: {cycle:#?}");
}

#[test]
fn built_in_middleware_uses_only_the_public_api() {
    // These hold a constant and some arithmetic, and give no access to a broker.
    const ALLOWED_PRIVATE_MODULES: [&str; 2] = ["backoff", "limits"];
    let core = parse_core();
    let mut checked_count = 0;
    for (module, reference) in core.find_references() {
        if let [middleware, ..] = &module[..]
            && ["dedup", "throttle"].contains(&middleware.as_str())
            && let [root, name, ..] = &reference[..]
            && root == "crate"
        {
            let is_private =
                core.is_top_level_module(name) && !ALLOWED_PRIVATE_MODULES.contains(&name.as_str());
            assert!(!is_private, "{} uses {}", module.join("::"), reference.join("::"));
            checked_count += 1;
        }
    }
    assert!(checked_count > 0);
}
