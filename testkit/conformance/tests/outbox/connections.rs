//! PgBouncer, TLS, the state of pooled connections, and the text of errors.

use crate::{
    adapters::{Adapter, block_on},
    fixture::{Fixture, SERVER, create_input, create_output},
    inbox,
    instance::{Behavior, Ending, Library, Routes},
    relay, scheduler, test_libraries, test_postgres_libraries,
};
use rabbitkit_async::{Outbox, SqlxPostgres, TokioPostgres};
use rabbitkit_conformance::{millis, secs};
use rabbitkit_core::{
    Async, Commit, Database, DatabaseErrorKind, OutboxError, driver::Operation, prelude::*,
};
use rabbitkit_testkit::live::wait_until;
use std::time::SystemTime;
use tokio::time::timeout;

test_postgres_libraries!(
    pgbouncer_in_transaction_mode_has_one_active_relay,
    pgbouncer_in_transaction_mode_supports_every_operation,
    every_connection_uses_the_tls_of_the_pool,
    dropped_transaction_is_not_reused,
    errors_contain_no_password_or_row_contents,
);
// diesel commits its own transactions.
test_libraries!([sqlx: Sqlx, tokio_postgres: TokioPostgres, postgres: Postgres]
    commit_of_an_aborted_transaction_fails,
);

test_libraries!([sqlx: Sqlx, tokio_postgres: TokioPostgres] cancelled_operation_frees_its_pool_slot);
test_libraries!([sqlx: Sqlx] reused_inbox_connection_has_a_current_transaction_time);

/// Also sets the database's defaults that change how literals are parsed and printed.
fn route_through_pgbouncer(mut fixture: Fixture) -> Fixture {
    fixture.set_database_default("bytea_output = 'escape'");
    fixture.set_database_default("standard_conforming_strings = off");
    fixture.settings.url = SERVER.start_pgbouncer(fixture.database());
    fixture
}

fn pgbouncer_in_transaction_mode_has_one_active_relay(fixture: Fixture) {
    let fixture = route_through_pgbouncer(fixture);
    let instances = [fixture.connect(), fixture.connect(), fixture.connect()];
    // More rows than one read returns, so that the relay also reads in bulk.
    let discarded = Outgoing::new("", "nowhere", vec![0_u8; 100]).allow_unroutable();
    instances[0].commit_messages(vec![discarded; 1001]);
    let relays = instances.each_ref().map(|instance| instance.start_relay(fixture.config()));
    for (number, instance) in (0..12).zip(instances.iter().cycle()) {
        instance.commit_messages([create_output(number)]);
    }
    assert_eq!(fixture.drain_outputs(12), Vec::from_iter(0..12));
    assert_eq!(relays.iter().filter(|relay| relay.is_active()).count(), 1);
    let log = SERVER.read_log(fixture.database());
    assert!(!log.iter().any(|line| line.contains("ERROR") || line.contains("WARNING")), "{log:#?}");
}

fn pgbouncer_in_transaction_mode_supports_every_operation(fixture: Fixture) {
    let scenarios = [
        relay::headers_transforms_and_trace_context_are_preserved,
        relay::parked_row_is_listed_retried_and_deleted,
        inbox::duplicate_input_does_not_repeat_its_writes_or_outputs,
        scheduler::recurring_message_fires_once_among_instances,
    ];
    for run_scenario in scenarios {
        run_scenario(route_through_pgbouncer(Fixture::new(fixture.library)));
    }
}

fn every_connection_uses_the_tls_of_the_pool(mut fixture: Fixture) {
    fixture.settings.ca_certificate = Some(SERVER.ca_certificate_path());
    let instance = fixture.connect();
    let _broker = fixture.start_inbox(&*instance, Routes::default());
    fixture.publish([create_input(1, Behavior::Succeed)]);
    assert_eq!(fixture.drain_outputs(1), [1]);

    let connections = "pg_stat_ssl JOIN pg_stat_activity USING (pid) \
        WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'";
    assert!(fixture.count_rows(&format!("{connections} AND ssl")) > 0);
    wait_until("the fixture's own connections are closed", || {
        fixture.count_rows(&format!("{connections} AND NOT ssl")) == 0
    });
}

fn dropped_transaction_is_not_reused(mut fixture: Fixture) {
    fixture.settings.size = 1;
    let instance = fixture.connect();
    instance.enqueue_in_own_transaction(create_output(1), Ending::Rollback);
    instance.enqueue_in_own_transaction(create_output(2), Ending::Commit);
    assert_eq!(fixture.run_sql("SELECT id FROM rabbitkit_outbox"), [2]);
    wait_until_no_transaction_is_open(&fixture);
}

fn wait_until_no_transaction_is_open(fixture: &Fixture) {
    wait_until("no transaction is open", || {
        fixture.count_rows(
            "pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%'",
        ) == 0
    });
}

fn cancelled_operation_frees_its_pool_slot(mut fixture: Fixture) {
    fn cancel_blocked_read<D: Adapter<Mode = Async>>(fixture: &Fixture) {
        let outbox = Outbox::<D>::new(D::create_pool(&fixture.settings));
        assert_eq!(block_on(outbox.list_scheduled(None, 1)).unwrap(), []);
        assert!(block_on(timeout(millis(100), outbox.list_parked(None, 1))).is_err());
        assert_eq!(block_on(outbox.list_scheduled(None, 1)).unwrap(), []);
    }
    fixture.settings.size = 1;
    fixture.connect().commit(|transaction| {
        assert!(transaction.run_sql("LOCK TABLE rabbitkit_outbox"));
        match fixture.library {
            Library::Sqlx => cancel_blocked_read::<SqlxPostgres>(&fixture),
            _ => cancel_blocked_read::<TokioPostgres>(&fixture),
        }
    });
}

fn reused_inbox_connection_has_a_current_transaction_time(fixture: Fixture) {
    let outbox = Outbox::new(SqlxPostgres::create_pool(&fixture.settings));
    block_on(async {
        outbox.migrate().await.unwrap();
        for number in 0..20_u8 {
            let claim = Operation::Claim {
                consumer: "input".into(),
                message_ids: vec![vec![number].into()],
                retention: secs(1),
                stream_offset: -1,
            };
            let started_at = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as i64;
            let (mut transaction, _) = outbox.database().begin(Some(&claim)).await.unwrap();
            let query = sqlx::query_scalar("SELECT (extract(epoch FROM now()) * 1000000)::bigint");
            let transaction_time: i64 = query.fetch_one(&mut *transaction).await.unwrap();
            assert!(transaction_time >= started_at);
            transaction.commit_transaction().await.unwrap();
        }
    });
    assert_eq!(fixture.count_rows("rabbitkit_inbox"), 20);
    wait_until_no_transaction_is_open(&fixture);
}

fn commit_of_an_aborted_transaction_fails(mut fixture: Fixture) {
    fixture.settings.size = 1;
    let instance = fixture.connect();
    let result = instance.run_transaction(&mut |transaction| {
        transaction.enqueue(create_output(1)).unwrap();
        assert!(!transaction.run_sql("SELECT * FROM missing"));
        Ending::Commit
    });
    let error = result.unwrap_err().to_string();
    assert!(error.contains("an earlier statement in it failed"), "{error}");
    assert_eq!(instance.count_backlog().message_count, 0);
}

fn errors_contain_no_password_or_row_contents(mut fixture: Fixture) {
    let instance = fixture.connect();
    fixture.run_sql("ALTER TABLE rabbitkit_outbox ADD CONSTRAINT refuse_all CHECK (false)");
    let result = instance.run_transaction(&mut |transaction| {
        let error = transaction.enqueue(Outgoing::new("", "secret", "secret")).unwrap_err();
        let text = format!("{error:?}");
        assert!(text.contains("refuse_all") && !text.contains("secret"), "{text}");
        assert!(matches!(error, OutboxError::Database(error) if error.kind() == DatabaseErrorKind::Statement));
        Ending::Rollback
    });
    result.unwrap();

    // The text of a statement reaches logs, so it must have placeholders instead of the message.
    let log = SERVER.read_log(fixture.database());
    assert!(
        log.iter().any(|line| line.contains("STATEMENT") && line.contains("VALUES ($1, $2")),
        "{log:#?}"
    );

    fixture.settings.url = fixture.settings.url.replace(SERVER.password(), "secret");
    fixture.settings.timeout = millis(200);
    let error = fixture.library.connect(&fixture.settings).migrate().unwrap_err();
    assert!(!format!("{error:?}").contains("secret"), "{error:?}");
    assert!(
        matches!(error, OutboxError::Database(error) if error.kind() == DatabaseErrorKind::Unavailable)
    );
}
