//! A worker with probes and metrics, configured by its environment. `worker.yaml` deploys it.
//!
//! `testkit/with-rabbitmq cargo run --bin worker`, then `curl localhost:8080/healthz`

use rabbitkit_health::{ProbeServer, record_metrics};
use rabbitkit_sync::prelude::*;
use serde::Deserialize;
use std::{env, error::Error};

#[derive(Deserialize)]
struct Order {
    id: u64,
    cents: u64,
}

fn bill(Json(order): Json<Order>) -> Outcome {
    if order.cents == 0 {
        return Err(Failure::permanent("there is nothing to bill"));
    }
    tracing::info!(order.id, order.cents, "billed");
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().init();
    record_metrics()?;

    let builder = SyncBroker::builder(Config::from_env()?).stop_on_signal();
    // Bind before starting, so that a slow broker fails the pod's readiness but not its liveness.
    let address = env::var("PROBE_ADDRESS").unwrap_or_else(|_| "127.0.0.1:8080".into());
    let probes = ProbeServer::bind(address, builder.status())?;
    tracing::info!("listening on {}", probes.local_addr());

    let orders = Queue::quorum("orders").bind(Exchange::topic("shop"), "order.*").concurrency(8);
    Ok(builder.start(Router::new().route(orders, bill))?.run()?)
}
