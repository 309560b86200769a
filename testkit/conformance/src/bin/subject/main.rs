//! The program that tests run when they need a separate process:
//! `subject ROLE sync|async [ARGUMENT...]`, with the broker in `AMQP_URL`.

mod backlog;
mod leaks;
mod logging;
mod service;

use rabbitkit_conformance::{AsyncDriver, Driver, Error, SyncDriver, millis};
use service::Settings;

fn main() -> Result<(), Error> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", "sync", ref settings @ ..] => {
            service::run_sync_service(Settings::parse(settings))
        }
        ["serve", "async", ref settings @ ..] => {
            service::run_async_service(Settings::parse(settings))
        }
        [role, "sync", ref rest @ ..] => run_role::<SyncDriver>(role, rest),
        [role, "async", ref rest @ ..] => run_role::<AsyncDriver>(role, rest),
        _ => panic!("usage: subject ROLE sync|async [ARGUMENT...]"),
    }
}

fn run_role<D: Driver>(role: &str, arguments: &[&str]) -> Result<(), Error> {
    match role {
        "restart" => leaks::check_leaks_across_restarts::<D>(),
        "reconnect" => leaks::check_leaks_across_reconnects::<D>(),
        "poison" => backlog::consume_until_crash::<D>(arguments[0]),
        "memory" => backlog::measure_peak_memory::<D>(),
        "quiet" => logging::run_clean_stops::<D>(),
        "log" => logging::run_traced_session::<D>(millis(arguments[0].parse().unwrap())),
        _ => panic!("unknown role {role:?}"),
    }
}
