//! An axum service that accepts orders over HTTP and also consumes them. It serves its probes on
//! the same port, and shuts down the HTTP server and the broker gracefully.
//!
//! `cargo run --bin service examples/kubernetes/service.toml`

use axum::{
    extract,
    http::StatusCode,
    routing::{get, post},
};
use rabbitkit_async::prelude::*;
use rabbitkit_health::{Probes, record_metrics};
use serde::{Deserialize, Serialize};
use std::{env, error::Error, fs, net::SocketAddr, process::ExitCode, time::Duration};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::oneshot,
    time::timeout,
};

/// The two timeouts add up to less than Kubernetes' default grace period of 30 s.
const HTTP_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    listen: SocketAddr,
    rabbitmq: Config,
}

#[derive(Deserialize, Serialize)]
struct Order {
    id: u64,
    cents: u64,
}

async fn accept_order(
    extract::State(publisher): extract::State<Publisher>,
    extract::Json(order): extract::Json<Order>,
) -> StatusCode {
    match publisher.publish("shop", "order.created", Json(&order)).await {
        Ok(()) => StatusCode::ACCEPTED,
        Err(error) => {
            tracing::warn!(order.id, %error, "cannot accept an order");
            StatusCode::SERVICE_UNAVAILABLE
        }
    }
}

async fn bill(Json(order): Json<Order>) {
    tracing::info!(order.id, order.cents, "billed");
}

fn build_http_router(publisher: Publisher, probes: Probes) -> axum::Router {
    let mut router = axum::Router::new().route("/orders", post(accept_order)).with_state(publisher);
    for path in Probes::PATHS {
        let probes = probes.clone();
        router = router.route(path, get(move || async move { probes.answer(path) }));
    }
    router
}

fn read_settings() -> Result<Settings, String> {
    let path = env::args().nth(1).ok_or("usage: service SETTINGS_FILE")?;
    let text = fs::read_to_string(&path).map_err(|error| format!("{path}: {error}"))?;
    // The error's `Display` output would quote the file, which may contain a password.
    toml::from_str(&text).map_err(|error| {
        let preceding_bytes = text.bytes().take(error.span().map_or(0, |span| span.start));
        let line = preceding_bytes.filter(|byte| *byte == b'\n').count() + 1;
        format!("{path}:{line}: {}", error.message())
    })
}

async fn serve() -> Result<(), Box<dyn Error>> {
    let Settings { listen, rabbitmq } = read_settings()?;
    record_metrics()?;
    let orders = Queue::quorum("orders").bind(Exchange::topic("shop"), "order.*").concurrency(8);
    let builder = AsyncBroker::builder(rabbitmq).drain_timeout(DRAIN_TIMEOUT);
    let broker = builder.start(Router::new().route(orders, bill)).await?;

    let mut terminate = signal(SignalKind::terminate())?;
    let listener = TcpListener::bind(listen).await?;
    tracing::info!("listening on {}", listener.local_addr()?);
    let (shutdown_sender, shutdown_receiver) = oneshot::channel::<()>();
    let server =
        axum::serve(listener, build_http_router(broker.publisher(), Probes::new(broker.status())))
            .with_graceful_shutdown(async { drop(shutdown_receiver.await) });
    let server = tokio::spawn(server.into_future());

    // The HTTP server stops first: its requests need the publisher, which closes with the broker.
    let shutdown = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
        drop(shutdown_sender);
        timeout(HTTP_SHUTDOWN_TIMEOUT, server).await
    };
    Ok(broker.run_until(shutdown).await?)
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().init();
    let result = serve().await.inspect_err(|error| eprintln!("{error}"));
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
