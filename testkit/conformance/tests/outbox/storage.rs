//! The tables: migration, visibility of rows, deletion, restore and dead rows.

use crate::{
    adapters::RUNTIME,
    fixture::{Fixture, SERVER, create_input, create_output},
    instance::{Behavior, Ending, Library, Routes},
    test_all_libraries, test_libraries,
};
use rabbitkit_conformance::PostgresServer;
use rabbitkit_core::{Dialect, prelude::*};
use rabbitkit_testkit::live::wait_until;
use std::{process::Command, sync::Barrier, thread};

test_all_libraries!(instances_that_start_together_all_migrate);
test_libraries!([sqlx: Sqlx, sqlite: Sqlite] schema_script_replaces_migrate);
test_libraries!([sqlx: Sqlx]
    row_that_commits_after_a_higher_id_is_published,
    relay_continues_after_a_dump_and_restore,
    sent_rows_are_deleted_and_not_sent_again,
    writers_and_relay_use_no_notify,
    migration_ignores_the_tables_of_a_later_schema_in_the_search_path,
    read_skips_the_dead_rows_that_a_long_transaction_retains,
);

fn instances_that_start_together_all_migrate(fixture: Fixture) {
    let instances = [(); 6].map(|()| fixture.library.connect(&fixture.settings));
    let barrier = Barrier::new(instances.len());
    thread::scope(|scope| {
        for instance in &instances {
            scope.spawn(|| {
                let _runtime_guard = RUNTIME.enter();
                barrier.wait();
                instance.migrate().unwrap();
            });
        }
    });
    instances[0].commit(|transaction| {
        transaction.enqueue(create_output(1)).unwrap();
        // A later migration does not wait for this writer. SQLite admits only one.
        if fixture.library != Library::Sqlite {
            instances[1].migrate().unwrap();
        }
    });
    assert_eq!(instances[2].count_backlog().message_count, 1);
}

fn migration_ignores_the_tables_of_a_later_schema_in_the_search_path(fixture: Fixture) {
    fixture.connect();
    fixture.run_sql("CREATE SCHEMA billing");
    fixture.set_database_default("search_path = billing, public");
    fixture.connect().commit_messages([create_output(1)]);
    assert_eq!(fixture.count_rows("billing.rabbitkit_outbox"), 1);
    assert_eq!(fixture.count_rows("public.rabbitkit_outbox"), 0);
}

fn schema_script_replaces_migrate(fixture: Fixture) {
    let dialect =
        if fixture.library == Library::Sqlite { Dialect::Sqlite } else { Dialect::Postgres };
    fixture.run_sql(dialect.schema());
    let instance = fixture.library.connect(&fixture.settings);
    let _broker = fixture.start_inbox(&*instance, Routes::default());
    fixture.publish([create_input(1, Behavior::Succeed)]);
    assert_eq!(fixture.drain_outputs(1), [1]);
}

fn row_that_commits_after_a_higher_id_is_published(fixture: Fixture) {
    let instance = fixture.connect();
    let _relay = fixture.start_active_relay(&*instance);
    instance.commit(|late_transaction| {
        late_transaction.enqueue(create_output(1)).unwrap();
        instance.commit_messages([create_output(2)]);
        assert_eq!(fixture.take_outputs(1), [2]);
        // An inspection is what lets the relay stop reading a gap.
        fixture.wait_for_renewals(2);
        instance.commit_messages([create_output(3)]);
        assert_eq!(fixture.take_outputs(1), [3]);
    });
    assert_eq!(fixture.drain_outputs(1), [1]);
}

fn relay_continues_after_a_dump_and_restore(fixture: Fixture) {
    let dump = tempfile::NamedTempFile::new().unwrap();
    let run_client = |arguments: &[&str]| {
        let mut command = Command::new(PostgresServer::SCRIPT);
        command.arg("client").args(arguments).args(["--dbname", &fixture.settings.url]);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let dump_path = dump.path().to_str().unwrap();
    let instance = fixture.connect();
    instance.commit_messages([create_output(0)]);
    run_client(&["pg_dump", "--format=custom", "--file", dump_path]);
    let _relay = fixture.start_active_relay(&*instance);
    instance.commit_messages((1..10).map(create_output));
    assert_eq!(fixture.drain_outputs(10), Vec::from_iter(0..10));
    fixture.wait_for_renewals(2);

    // The ids start again below those that the running relay has read.
    run_client(&["pg_restore", "--clean", "--single-transaction", dump_path]);
    instance.commit_messages([create_output(10)]);
    assert_eq!(fixture.drain_outputs(2), [0, 10]);
}

fn sent_rows_are_deleted_and_not_sent_again(fixture: Fixture) {
    let instance = fixture.connect();
    fixture.run_sql(
        "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''refused''; END'; \
         CREATE TRIGGER fail BEFORE DELETE ON rabbitkit_outbox EXECUTE FUNCTION fail()",
    );
    let relay = fixture.start_active_relay(&*instance);
    instance.commit_messages((0..3).map(create_output));
    wait_until("the status reports the failed delete", || relay.has_stall());
    fixture.wait_for_renewals(2);

    fixture.run_sql("DROP TRIGGER fail ON rabbitkit_outbox");
    assert_eq!(fixture.drain_outputs(3), [0, 1, 2]);
    wait_until("the stall is cleared", || !relay.has_stall());
}

fn writers_and_relay_use_no_notify(fixture: Fixture) {
    fixture.set_database_default("log_statement = 'all'");
    let writer = fixture.connect();
    let _relay = fixture.start_active_relay(&*fixture.connect());
    writer.commit_messages([create_output(1)]);
    assert_eq!(fixture.drain_outputs(1), [1]);

    let log = SERVER.read_log(fixture.database()).concat().to_lowercase();
    assert!(log.contains("insert into rabbitkit_outbox"));
    assert!(!log.contains("notify") && !log.contains("listen"));
    assert_eq!(fixture.count_rows("pg_trigger"), 0);
}

fn read_skips_the_dead_rows_that_a_long_transaction_retains(fixture: Fixture) {
    fixture.set_database_default("log_statement = 'all'");
    let instance = fixture.connect();
    let result = instance.run_transaction(&mut |long_transaction| {
        assert!(long_transaction.run_sql("INSERT INTO effects VALUES (0)"));
        instance.commit_messages([Outgoing::new("", "nowhere", "").allow_unroutable()]);
        let columns = "enqueued_at, flags, exchange, routing_key, properties, body";
        fixture.run_sql(&format!(
            "INSERT INTO rabbitkit_outbox ({columns}) SELECT {columns} FROM rabbitkit_outbox, generate_series(2, 6000)"
        ));
        let _relay = fixture.start_active_relay(&*instance);
        wait_until("the outbox is empty", || fixture.count_rows("rabbitkit_outbox") == 0);
        instance.commit_messages([create_output(1)]);
        assert_eq!(fixture.drain_outputs(1), [1]);

        // The dead rows fill about 100 pages. The log has the relay's latest read with its settings.
        let log = SERVER.read_log(fixture.database());
        let line = log.iter().rfind(|line| line.contains("AS bounds") && line.ends_with(';')).unwrap();
        let (settings, read) = line.split_once("statement: ").unwrap().1.split_once("SELECT id,").unwrap();
        let plan = SERVER.run_sql(fixture.database(), &format!("{settings} EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT id,{read}"));
        let plan: serde_json::Value = serde_json::from_str(&plan.last().unwrap()[0]).unwrap();
        let page_count = plan[0]["Plan"]["Shared Hit Blocks"].as_u64().unwrap();
        assert!((1..30).contains(&page_count), "{plan:#}");
        Ending::Rollback
    });
    result.unwrap();
}
