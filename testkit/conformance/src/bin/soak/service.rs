//! The program that a consumer process runs.

use crate::{
    ledger::Completion,
    workload::{Job, Route},
};
use rabbitkit_async::AsyncBroker;
use rabbitkit_conformance::{
    soak::{Broker, write_event},
    *,
};
use rabbitkit_sync::SyncBroker;
use serde::{Deserialize, Serialize};
use std::{io, process, thread, time::SystemTime};

/// One line of a consumer's standard output.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The consumer is subscribed and handles SIGTERM.
    Started,
    Completed(Route, Completion),
    Aborting,
}

/// Consumes `routes` until SIGTERM or the end of standard input, and returns whether the stop was
/// clean.
pub fn run_service(broker: Broker, routes: &[Route]) -> bool {
    let result = Config::from_env().map_err(Error::from).and_then(|config| match broker {
        Broker::Sync => {
            let broker =
                SyncBroker::builder(config).stop_on_signal().start(create_router(routes))?;
            stop_at_end_of_input(broker.handle());
            broker.run()
        }
        Broker::Async => AsyncDriver::block_on(async {
            let builder = AsyncBroker::builder(config).stop_on_signal();
            let broker = builder.start(create_router(routes)).await?;
            stop_at_end_of_input(broker.handle());
            broker.run().await
        }),
    });
    result.inspect_err(|error| eprintln!("{} consumer: {error}", broker.name())).is_ok()
}

fn create_router<M: 'static>(routes: &[Route]) -> Router<M> {
    routes.iter().fold(Router::new(), |router, route| {
        router.route(route.create_queue(), |job, message, attempt, io| {
            finish_after(handle_job(job, message, attempt, io))
        })
    })
}

fn stop_at_end_of_input(handle: Handle) {
    thread::spawn(move || {
        let _ = write_event(&Event::Started);
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        let snapshot = handle.status().snapshot();
        if !snapshot.is_ready() {
            eprintln!("a consumer was unready at the end: {snapshot:#?}");
        }
        handle.stop();
    });
}

/// The event is in the pipe before the message is acked, so `kill -9` cannot hide a completion.
async fn handle_job(
    Json(job): Json<Job>,
    message: Message,
    Attempt(attempt): Attempt,
    io: HandlerIo,
) -> Outcome {
    if job.is_poison {
        write_event(&Event::Aborting)?;
        process::abort();
    }
    if job.number.is_multiple_of(10) && attempt == 1 {
        return Err(Failure::transient("every tenth message fails once"));
    }
    if job.handler_millis > 0 {
        io.sleep(millis(job.handler_millis)).await;
    }
    let counts =
        ["x-acquired-count", "x-delivery-count"].map(|name| message.header(name)?.as_i64());
    let completion = Completion {
        number: job.number,
        requeue_count: counts.into_iter().flatten().max().unwrap_or(0) as u32,
        completed_at: SystemTime::now(),
    };
    Ok(write_event(&Event::Completed(job.route, completion))?)
}
