//! The outbox's backlog and stalls in the probes and the metrics.

use crate::{probe_client::ProbeClient, recording, service::start_probe_server};
use postgres::NoTls;
use r2d2_postgres::PostgresConnectionManager;
use rabbitkit_conformance::PostgresServer;
use rabbitkit_health::Probes;
use rabbitkit_sync::prelude::*;
use rabbitkit_testkit::{
    TestBroker,
    live::{Namespace, Value, wait_until},
};
use serde_json::json;
use std::time::Duration;

#[track_caller]
fn wait_for_stalls(client: ProbeClient, expected_causes: &[&str]) -> Value {
    wait_until(&format!("the relay's stalls are {expected_causes:?}"), || {
        let report = client.get_json("/healthz");
        let stalls = report["outbox"]["stalls"].as_array().into_iter().flatten();
        let mut causes = Vec::from_iter(stalls.filter_map(|stall| stall["cause"].as_str()));
        causes.sort_unstable();
        if causes == expected_causes { Ok(report) } else { Err(report) }
    })
}

/// One test covers every state, because the outbox's gauges are global to the process.
#[test]
#[ignore = "needs RabbitMQ and PostgreSQL"]
fn backlog_parked_rows_and_database_outage_are_reported() -> anyhow::Result<()> {
    recording::install();
    let namespace = Namespace::new();
    let server = PostgresServer::start();
    let database = server.create_database();
    let manager = PostgresConnectionManager::new(server.url(&database).parse()?, NoTls);
    let pool =
        r2d2::Pool::builder().connection_timeout(Duration::from_secs(1)).build_unchecked(manager);
    let outbox = Outbox::new(pool);
    wait_until("the tables exist", || outbox.migrate());

    // The first row is parked, and the others wait for it.
    let message = Outgoing::new("", "missing", "").ordering_key("key");
    let follower = message.clone().allow_unroutable();
    let mut transaction = outbox.begin()?;
    outbox.enqueue_all(&mut transaction, [message, follower.clone(), follower])?;
    transaction.batch_execute("UPDATE rabbitkit_outbox SET enqueued_at = enqueued_at - 600000")?;
    outbox.commit(transaction)?;
    let publisher = Publisher::connect(Config::from_url(&namespace.url())?)?;
    let relay = publisher.start_relay(&outbox);
    let (client, _server) = start_probe_server(relay.status());

    let report = wait_for_stalls(client, &["outbox_delayed", "outbox_parked"]);
    assert_eq!([&report["outbox"]["backlog"], &report["outbox"]["parked"]], [2, 1], "{report}");
    wait_until("the relay is active", || client.get_json("/healthz")["outbox"]["active"] == true);
    assert!(report["outbox"]["oldest_age_seconds"].as_f64() >= Some(600.0), "{report}");
    assert_eq!(report["connections"]["publishing"]["stalls"], json!([]));
    client.wait_for_state([200, 200], "degraded", "the outbox relay has been stalled");
    client.wait_for_metric("rabbitkit_outbox_backlog 2");
    client.wait_for_metric("rabbitkit_outbox_parked 1");
    client.wait_for_metric("rabbitkit_outbox_active_relays 1");
    client.wait_for_metric(r#"rabbitkit_stalls{role="publish",queue="",cause="outbox_parked"} 1"#);
    let samples = client.get_samples();
    let age = samples.iter().find(|sample| sample["name"] == "rabbitkit_outbox_oldest_age_seconds");
    assert!(age.unwrap()["value"].as_str().unwrap().parse::<f64>()? >= 600.0);

    assert!(outbox.delete_parked(outbox.list_parked(None, 1)?[0].id)?);
    let report = wait_for_stalls(client, &[]);
    assert_eq!([&report["outbox"]["backlog"], &report["outbox"]["parked"]], [0, 0], "{report}");
    assert_eq!(report["outbox"]["oldest_age_seconds"], Value::Null);
    for name in ["backlog", "oldest_age_seconds", "parked"] {
        client.wait_for_metric(&format!("rabbitkit_outbox_{name} 0"));
    }

    server.kill();
    wait_for_stalls(client, &["database_unavailable"]);
    client.wait_for_state([200, 200], "degraded", "the outbox relay has been stalled");
    server.restart();
    client.wait_until_healthy();
    relay.stop();
    client.wait_for_metric("rabbitkit_outbox_active_relays 0");
    Ok(())
}

#[test]
fn report_has_null_outbox_without_a_relay() {
    let broker = TestBroker::start(Router::new().route(Queue::quorum("no-outbox"), || ()));
    let body = Probes::new(broker.status()).answer("/healthz").into_body();
    let report: Value = serde_json::from_str(&body).unwrap();
    assert_eq!(report.get("outbox"), Some(&Value::Null), "{report}");
}
