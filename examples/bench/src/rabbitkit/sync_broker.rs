//! The contenders that use `rabbitkit-sync`.

use super::*;
use rabbitkit_sync::{Publisher, Router, SyncBroker};
use std::thread;

fn start_broker(
    run: &'static Run,
    prefetch: Prefetch,
    add_route: fn(Router, Queue) -> Router,
) -> Result<SyncBroker> {
    let broker =
        SyncBroker::builder(Config::from_env()?).start(build_router(run, prefetch, add_route)?)?;
    HANDLE.get_or_init(|| broker.handle());
    Ok(broker)
}

fn add_default_route(router: Router, queue: Queue) -> Router {
    match (Run::current().workload.feature, Run::current().workload.body_bytes) {
        (Some(Feature::Batch), _) => router.route_batch(queue, build_batching(), handle_batch),
        (_, 0) => router.route(queue, handle_empty_body),
        _ => router.route(queue, handle_order),
    }
}

/// Runs `work` on a thread for each caller.
fn run_on_threads(caller_count: u64, work: impl Fn(u64) -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let work = &work;
        let threads =
            Vec::from_iter((0..caller_count).map(|caller| scope.spawn(move || work(caller))));
        threads.into_iter().try_for_each(|caller| caller.join().expect("a caller panicked"))
    })
}

/// Runs `work` on another thread while the broker runs. Stops the broker if `work` fails.
fn run_with_client(
    broker: SyncBroker,
    work: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<()> {
    let work = thread::spawn(|| work().inspect_err(|_| stop_if(true)));
    broker.run()?;
    work.join().expect("a client panicked")
}

pub fn consume(run: &'static Run, prefetch: Prefetch) -> Result<()> {
    Ok(start_broker(run, prefetch, add_default_route)?.run()?)
}

pub fn relay(run: &'static Run) -> Result<()> {
    Ok(start_broker(run, Prefetch::Automatic, |router, queue| router.route(queue, forward_order))?
        .run()?)
}

pub fn retry(run: &'static Run) -> Result<()> {
    Ok(start_broker(run, Prefetch::Automatic, |router, queue| router.route(queue, fail_order))?
        .run()?)
}

pub fn idle(run: &'static Run) -> Result<()> {
    run_with_client(start_broker(run, Prefetch::Automatic, add_default_route)?, || {
        run.idle();
        stop_if(true);
        Ok(())
    })
}

pub fn measure_latency(run: &'static Run) -> Result<()> {
    let broker = start_broker(run, Prefetch::Automatic, add_default_route)?;
    let publisher = broker.publisher();
    run_with_client(broker, move || {
        let send = |order| publisher.send_pending(build_message(order));
        let pending: Vec<_> = run.paced_orders().map(send).collect();
        Ok(pending.into_iter().try_for_each(|confirm| confirm.wait())?)
    })
}

pub fn call(run: &'static Run) -> Result<()> {
    let broker =
        start_broker(run, Prefetch::Automatic, |router, queue| router.route(queue, echo_order))?;
    let publisher = Publisher::connect(Config::from_env()?)?;
    let caller_count = run.workload.concurrency.into();
    run_with_client(broker, move || {
        run.start();
        run_on_threads(caller_count, |caller| {
            for order in run.orders_for_caller(caller, caller_count) {
                handle_order(Json(publisher.call::<Json<Order>>(build_message(order), TIMEOUT)?));
            }
            Ok(())
        })?;
        Ok(publisher.close()?)
    })
}

pub fn publish_all(run: &'static Run) -> Result<()> {
    let publisher = add_transform!(Publisher::connect(Config::from_env()?)?);
    run.start();
    let results = publisher.publish_all(run.orders().map(build_message));
    run.stop();
    results.into_iter().collect::<Result<(), _>>()?;
    Ok(publisher.close()?)
}

pub fn publish_concurrently(run: &'static Run) -> Result<()> {
    let publisher = Publisher::connect(Config::from_env()?)?;
    run.start();
    run_on_threads(CALLER_COUNT, |caller| {
        Ok(run
            .orders_for_caller(caller, CALLER_COUNT)
            .try_for_each(|order| publisher.send(build_message(order)))?)
    })?;
    run.stop();
    Ok(publisher.close()?)
}
