//! Fails if a published crate exposes a type of a crate that is not allowed, or if the sync and
//! async crates differ in a public name. The argument is the directory of rustdoc's JSON files.

mod crate_api;

use crate_api::CrateApi;
use std::{env, path::PathBuf, process::ExitCode};

const CORE_DEPENDENCIES: &[&str] =
    &["anyhow", "bytes", "prost", "schemars", "serde", "serde_core", "smol_str"];

/// The crates whose types each published crate may expose. A breaking release of one of them forces
/// a breaking release of rabbitkit. The broker crates may also expose those of core.
const PUBLIC_DEPENDENCIES: [(&str, &[&str]); 5] = [
    ("rabbitkit_core", CORE_DEPENDENCIES),
    ("rabbitkit_sync", &["diesel", "postgres", "r2d2"]),
    (
        "rabbitkit_async",
        &[
            "deadpool",
            "deadpool_postgres",
            "sqlx_core",
            "sqlx_postgres",
            "sqlx_sqlite",
            "tokio_postgres",
        ],
    ),
    ("rabbitkit_health", &["http", "serde", "serde_core", "serde_json"]),
    ("rabbitkit_testkit", &["serde_core", "serde_json"]),
];

/// The public names that only one broker crate has. `Broker` is `SyncBroker` or `AsyncBroker`, and
/// `Type: Trait` is a trait implementation.
const SYNC_ONLY_NAMES: &[&str] = &["Broker::pump_for", "Broker::pump_idle", "PendingConfirm::wait"];
const ASYNC_ONLY_NAMES: &[&str] = &["Broker::run_until", "PendingConfirm: Future"];

fn main() -> ExitCode {
    let directory = PathBuf::from(env::args_os().nth(1).expect("usage: api-check DIRECTORY"));
    let apis = PUBLIC_DEPENDENCIES.map(|(name, _)| CrateApi::load(&directory, name));
    let [_, sync_api, async_api, health_api, _] = &apis;
    assert!(
        health_api.list_referenced_paths().iter().any(|(path, _)| path.starts_with("http::")),
        "found no `http` type in rabbitkit_health: `list_referenced_paths` misses foreign types"
    );

    let mut violations = Vec::new();
    for (api, (_, allowed_crates)) in apis.iter().zip(PUBLIC_DEPENDENCIES) {
        violations.extend(check_foreign_types(api, allowed_crates));
    }
    violations.extend(check_exclusive_names(sync_api, async_api, SYNC_ONLY_NAMES));
    violations.extend(check_exclusive_names(async_api, sync_api, ASYNC_ONLY_NAMES));

    if violations.is_empty() {
        println!("the public API checks passed");
        return ExitCode::SUCCESS;
    }
    eprintln!("{}", violations.join("\n"));
    ExitCode::FAILURE
}

/// Returns a message for each path in `api` that is outside the standard library, rabbitkit and
/// `allowed_crates`.
fn check_foreign_types(api: &CrateApi, allowed_crates: &[&str]) -> Vec<String> {
    let is_broker_crate = ["rabbitkit_sync", "rabbitkit_async"].contains(&api.name);
    let is_allowed = |crate_name: &str| {
        ["core", "alloc", "std"].contains(&crate_name)
            || crate_name.starts_with("rabbitkit_")
            || allowed_crates.contains(&crate_name)
            || is_broker_crate && CORE_DEPENDENCIES.contains(&crate_name)
    };
    api.list_referenced_paths()
        .into_iter()
        .filter(|(path, _)| !path.split("::").next().is_some_and(is_allowed))
        .map(|(path, signature)| format!("{} exposes {path} in `{signature}`", api.name))
        .collect()
}

/// Returns a message for each difference between `expected` and the names that `api` has and
/// `other_api` lacks.
fn check_exclusive_names(api: &CrateApi, other_api: &CrateApi, expected: &[&str]) -> Vec<String> {
    let actual = &api.list_names() - &other_api.list_names();
    let unlisted = actual
        .iter()
        .filter(|name| !expected.contains(&name.as_str()))
        .filter(|name| !is_database_adapter(name))
        .map(|name| format!("{} has `{name}`, but {} does not", api.name, other_api.name));
    let obsolete = expected
        .iter()
        .filter(|name| !actual.contains(**name))
        .map(|name| format!("`{name}` is listed as exclusive to {}, but is not", api.name));
    unlisted.chain(obsolete).collect()
}

/// Returns whether `name` belongs to the adapter of a SQL library, each of which has one mode.
fn is_database_adapter(name: &str) -> bool {
    let traits = [": Commit", ": Executor", ": IntoDatabase"];
    ["Postgres", "Sqlite"].iter().any(|database| name.contains(database))
        || traits.iter().any(|suffix| name.ends_with(suffix))
}
