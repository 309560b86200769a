//! Services that consume the backlog of queue `q`.

use rabbitkit_conformance::*;
use std::{
    fs, process,
    sync::{Once, mpsc},
    thread,
};

/// The exit code of a process that has received the poison message.
const CRASH_EXIT_CODE: i32 = 70;
const POISON_NUMBER: u32 = 150;

fn handle_number(number: u32) -> Outcome {
    if number == POISON_NUMBER {
        process::exit(CRASH_EXIT_CODE);
    }
    println!("handled {number}");
    Ok(())
}

/// Prints each number, and exits on the poison message. `route_kind` selects the route's settings.
pub fn consume_until_crash<D: Driver>(route_kind: &str) -> Result<(), Error> {
    let queue = Queue::quorum("q");
    let handler = |Json(number)| finish_now(handle_number(number));
    let router = match route_kind {
        "plain" => Router::new().route(queue, handler),
        "concurrent" => Router::new().route(queue.concurrency(8), handler),
        "fixed" => Router::new().route(queue.prefetch(50), handler),
        "single-active" => Router::new().route(queue.single_active_consumer(), handler),
        "existing" => Router::new().route(Queue::existing("q"), handler),
        "batch" => Router::new().route_batch(
            queue,
            Batching::new(100, millis(50)),
            |numbers: Vec<Json<u32>>| {
                BatchOutcomes(
                    numbers.into_iter().map(|Json(number)| handle_number(number)).collect(),
                )
            },
        ),
        _ => panic!("unknown route kind {route_kind:?}"),
    };
    (D::start(Config::from_env()?, secs(25), router)?.join)()
}

/// Handles every body immediately, except the first large one. On the body `end`, prints the peak
/// resident memory and stops.
pub fn measure_peak_memory<D: Driver>() -> Result<(), Error> {
    let (finished_sender, finished_receiver) = mpsc::channel();
    let first_large_body = Once::new();
    let router = Router::new().route(Queue::quorum("q"), move |body: Bytes| {
        if body.len() > 1 << 20 {
            // The first call lasts long enough for the whole backlog to arrive.
            first_large_body.call_once(|| thread::sleep(secs(5)));
        } else if body == "end" {
            finished_sender.send(()).unwrap();
        }
        finish_now(Ok(()))
    });
    let running = D::start(Config::from_env()?, secs(25), router)?;
    finished_receiver.recv().unwrap();
    let status = fs::read_to_string("/proc/self/status").unwrap();
    println!("{}", status.lines().find(|line| line.starts_with("VmHWM:")).unwrap());
    running.handle.stop();
    (running.join)()
}
