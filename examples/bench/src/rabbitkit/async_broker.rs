//! The contenders that use `rabbitkit-async`.

use super::*;
use crate::baselines::run_on_tokio;
use rabbitkit_async::{AsyncBroker, Publisher, Router};
use tokio::{
    runtime,
    task::{JoinSet, spawn_blocking},
};

type AddRoute = fn(Router, Queue) -> Router;

async fn start_broker(
    run: &'static Run,
    prefetch: Prefetch,
    add_route: AddRoute,
) -> Result<AsyncBroker> {
    let router = build_router(run, prefetch, add_route)?;
    let broker = AsyncBroker::builder(Config::from_env()?).start(router).await?;
    HANDLE.get_or_init(|| broker.handle());
    Ok(broker)
}

fn run_broker(run: &'static Run, prefetch: Prefetch, add_route: AddRoute) -> Result<()> {
    run_on_tokio(async move { Ok(start_broker(run, prefetch, add_route).await?.run().await?) })
}

fn add_default_route(router: Router, queue: Queue) -> Router {
    match (Run::current().workload.feature, Run::current().workload.body_bytes) {
        (Some(Feature::Batch), _) => {
            router.route_batch(queue, build_batching(), async |orders| handle_batch(orders))
        }
        (_, 0) => router.route(queue, async || handle_empty_body()),
        _ => router.route(queue, async |order| handle_order(order)),
    }
}

/// Runs `work` on a task for each caller.
async fn run_on_tasks<F>(caller_count: u64, work: impl Fn(u64) -> F) -> Result<()>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    JoinSet::from_iter((0..caller_count).map(work)).join_all().await.into_iter().collect()
}

pub fn consume(run: &'static Run, prefetch: Prefetch) -> Result<()> {
    run_broker(run, prefetch, add_default_route)
}

pub fn relay(run: &'static Run) -> Result<()> {
    run_broker(run, Prefetch::Automatic, |router, queue| {
        router.route(queue, async |order| forward_order(order))
    })
}

pub fn retry(run: &'static Run) -> Result<()> {
    run_broker(run, Prefetch::Automatic, |router, queue| {
        router.route(queue, async |order| fail_order(order))
    })
}

pub fn idle(run: &'static Run) -> Result<()> {
    run_on_tokio(async move {
        let broker = start_broker(run, Prefetch::Automatic, add_default_route).await?;
        Ok(broker.run_until(spawn_blocking(|| run.idle())).await?)
    })
}

pub fn measure_latency(run: &'static Run) -> Result<()> {
    run_on_tokio(async move {
        let broker = start_broker(run, Prefetch::Automatic, add_default_route).await?;
        let publisher = broker.publisher();
        let runtime = runtime::Handle::current();
        let pacer = spawn_blocking(move || {
            let send = |order| runtime.block_on(publisher.send_pending(build_message(order)));
            let pending: Vec<_> = run.paced_orders().map(send).collect();
            pending.into_iter().try_for_each(|confirm| runtime.block_on(confirm))
        });
        broker.run().await?;
        Ok(pacer.await??)
    })
}

pub fn call(run: &'static Run) -> Result<()> {
    run_on_tokio(async move {
        let add_route: AddRoute =
            |router, queue| router.route(queue, async |order| echo_order(order));
        let broker = start_broker(run, Prefetch::Automatic, add_route).await?;
        let publisher = Publisher::connect(Config::from_env()?).await?;
        let caller_count = run.workload.concurrency.into();
        run.start();
        run_on_tasks(caller_count, |caller| {
            let publisher = publisher.clone();
            async move {
                for order in run.orders_for_caller(caller, caller_count) {
                    handle_order(Json(
                        publisher.call::<Json<Order>>(build_message(order), TIMEOUT).await?,
                    ));
                }
                Ok(())
            }
        })
        .await?;
        publisher.close().await?;
        Ok(broker.run().await?)
    })
}

pub fn publish_all(run: &'static Run) -> Result<()> {
    run_on_tokio(async move {
        let publisher = add_transform!(Publisher::connect(Config::from_env()?).await?);
        run.start();
        let results = publisher.publish_all(run.orders().map(build_message)).await;
        run.stop();
        results.into_iter().collect::<Result<(), _>>()?;
        Ok(publisher.close().await?)
    })
}

pub fn publish_concurrently(run: &'static Run) -> Result<()> {
    run_on_tokio(async move {
        let publisher = Publisher::connect(Config::from_env()?).await?;
        run.start();
        run_on_tasks(CALLER_COUNT, |caller| {
            let publisher = publisher.clone();
            async move {
                for order in run.orders_for_caller(caller, CALLER_COUNT) {
                    publisher.send(build_message(order)).await?;
                }
                Ok(())
            }
        })
        .await?;
        run.stop();
        Ok(publisher.close().await?)
    })
}
