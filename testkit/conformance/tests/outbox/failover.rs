//! Competing relays, and outages of the database and the broker.

use crate::{
    fixture::{CREATE_EFFECTS, Fixture, SERVER, create_input, create_output},
    instance::{Behavior, Routes},
    test_all_libraries, test_libraries, test_postgres_libraries,
};
use rabbitkit_conformance::{PostgresServer, secs};
use rabbitkit_core::prelude::*;
use rabbitkit_testkit::live::{FaultProxy, wait_until};

test_all_libraries!(stopped_broker_releases_the_lease_to_a_standby);
test_postgres_libraries!(
    competing_relays_have_no_serialization_failure_under_repeatable_read,
    database_crash_loses_nothing_and_needs_no_operator,
);
test_libraries!([sqlx: Sqlx]
    standby_publishes_the_rows_of_a_crashed_relay,
    slow_relay_keeps_its_lease_and_no_row_is_sent_twice,
);
test_libraries!([diesel: Diesel] broker_outage_uses_no_attempts);

/// The lease's remaining time in milliseconds, on PostgreSQL's clock.
const REMAINING_LEASE_TIME: &str = "SELECT expires_at - (extract(epoch FROM clock_timestamp()) * 1000)::bigint FROM rabbitkit_relay";

fn stopped_broker_releases_the_lease_to_a_standby(fixture: Fixture) {
    let instances = [fixture.connect(), fixture.connect()];
    let broker = fixture.start_inbox(&*instances[0], Routes::default());
    wait_until("the broker's relay is active", || broker.is_active());
    drop(broker);
    assert_eq!(fixture.run_sql("SELECT expires_at FROM rabbitkit_relay"), [0]);

    let relay = fixture.start_active_relay(&*instances[0]);
    let standby = instances[1].start_relay(fixture.config());
    instances[1].commit_messages([create_output(1)]);
    assert_eq!(fixture.drain_outputs(1), [1]);
    drop(relay);
    instances[0].commit_messages([create_output(2)]);
    assert_eq!(fixture.drain_outputs(1), [2]);
    assert!(standby.is_active());
}

fn competing_relays_have_no_serialization_failure_under_repeatable_read(fixture: Fixture) {
    fixture.set_database_default("default_transaction_isolation = 'repeatable read'");
    let instances = [fixture.connect(), fixture.connect(), fixture.connect()];
    fixture.run_sql("INSERT INTO rabbitkit_relay VALUES (1, '', 0, 0)");
    // Each relay takes its snapshot before this update commits, and then updates the same row.
    let relays = fixture.connect().commit(|transaction| {
        assert!(transaction.run_sql("UPDATE rabbitkit_relay SET term = 1"));
        let relays = instances.each_ref().map(|instance| instance.start_relay(fixture.config()));
        wait_until("every relay waits for the lease row", || {
            fixture.count_rows(
                "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
            ) >= 3
        });
        relays
    });
    instances[0].commit_messages((0..20).map(create_output));

    assert_eq!(fixture.drain_outputs(20), Vec::from_iter(0..20));
    drop(relays);
    let log = SERVER.read_log(fixture.database());
    assert!(!log.iter().any(|line| line.contains("ERROR")), "{log:#?}");
}

fn database_crash_loses_nothing_and_needs_no_operator(mut fixture: Fixture) {
    let server = PostgresServer::start();
    server.run_sql("postgres", CREATE_EFFECTS);
    fixture.settings.url = server.url("postgres");
    fixture.connect();
    // The pools retry a refused connection until this timeout, and only then report the outage.
    fixture.settings.timeout = secs(1);
    let instance = fixture.library.connect(&fixture.settings);
    let broker = fixture.start_inbox(&*instance, Routes::default());
    fixture.publish([create_input(0, Behavior::Succeed)]);
    assert_eq!(fixture.take_outputs(1), [0]);
    wait_until("the outbox is empty", || {
        server.run_sql("postgres", "SELECT id FROM rabbitkit_outbox").is_empty()
    });

    server.kill();
    fixture.publish((1..4).map(|number| create_input(number, Behavior::Succeed)));
    wait_until("the status reports the outage", || broker.has_stall());
    let status = format!("{:?}", broker.status.snapshot());
    assert!(!status.contains(server.password()), "{status}");
    server.restart();

    assert_eq!(fixture.take_outputs(3), [1, 2, 3]);
    assert_eq!(server.run_sql("postgres", "SELECT count(*) FROM effects"), [["4"]]);
    assert_eq!(fixture.get_depth("input.dlq"), 0);
    wait_until("the status reports the recovery", || !broker.has_stall());
}

fn standby_publishes_the_rows_of_a_crashed_relay(fixture: Fixture) {
    let (crashing_instance, database_proxy) = fixture.connect_through_proxy();
    let broker_proxy = FaultProxy::to(fixture.namespace());
    let crashing_relay =
        crashing_instance.start_relay(Config::from_url(&broker_proxy.url()).unwrap());
    wait_until("the first relay is active", || crashing_relay.is_active());
    let instance = fixture.connect();
    let _standby = instance.start_relay(fixture.config());

    // Neither server sees its connection close, as after a power failure.
    broker_proxy.silence();
    crashing_instance.commit_messages((0..10).map(create_output));
    database_proxy.silence();
    assert!(fixture.run_sql(REMAINING_LEASE_TIME)[0] <= 3000);

    assert_eq!(fixture.drain_outputs(10), Vec::from_iter(0..10));
    wait_until("the first relay knows that its lease has expired", || !crashing_relay.is_active());
    for proxy in [&broker_proxy, &database_proxy] {
        proxy.cut();
        proxy.restore();
    }
}

fn slow_relay_keeps_its_lease_and_no_row_is_sent_twice(fixture: Fixture) {
    let instances = [fixture.connect(), fixture.connect()];
    let proxy = FaultProxy::to(fixture.namespace());
    let slow_relay = instances[0].start_relay(Config::from_url(&proxy.url()).unwrap());
    instances[0].commit_messages([create_output(0)]);
    assert_eq!(fixture.drain_outputs(1), [0]);
    let standby = instances[1].start_relay(fixture.config());

    proxy.hold_replies();
    instances[0].commit_messages((1..11).map(create_output));
    // The confirms take longer than one lease.
    fixture.wait_for_renewals(4);
    assert!(slow_relay.is_active() && !standby.is_active());
    assert_eq!(fixture.count_rows("rabbitkit_outbox"), 10);
    proxy.restore();
    assert_eq!(fixture.drain_outputs(10), Vec::from_iter(1..11));
}

fn broker_outage_uses_no_attempts(fixture: Fixture) {
    let instance = fixture.connect();
    let proxy = FaultProxy::to(fixture.namespace());
    let relay = instance.start_relay(Config::from_url(&proxy.url()).unwrap());
    wait_until("the relay is active", || relay.is_active());

    proxy.silence();
    instance.commit_messages((0..10).map(create_output));
    proxy.refuse();
    proxy.cut();
    wait_until("the outage outlasts the lease", || fixture.run_sql(REMAINING_LEASE_TIME)[0] < 0);
    assert_eq!(fixture.count_rows("rabbitkit_outbox WHERE attempts = 0 AND cause IS NULL"), 10);
    let backlog = wait_until("the status shows the backlog", || {
        relay
            .status
            .snapshot()
            .outbox
            .map(|outbox| outbox.backlog)
            .filter(|backlog| backlog.message_count == 10)
    });
    assert!(backlog.oldest_age.is_some());

    proxy.restore();
    assert_eq!(fixture.drain_outputs(10), Vec::from_iter(0..10));
}
