//! Enqueueing, publishing and parking.

use crate::{
    adapters::block_on,
    fixture::{Fixture, SERVER, create_output, declare_queue},
    instance::{Ending, Library, Routes},
    test_all_libraries, test_libraries,
};
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use rabbitkit_core::{OutboxError, Overflow, SqlValue, prelude::*};
use rabbitkit_testkit::live::wait_until;
use sqlx::{AssertSqlSafe, Connection, SqliteConnection};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::prelude::*;

test_all_libraries!(
    message_is_published_only_if_its_transaction_commits,
    headers_transforms_and_trace_context_are_preserved,
    ordering_key_preserves_order,
    large_enqueue_stores_every_message_in_order,
    parked_row_is_listed_retried_and_deleted,
);
test_libraries!([sqlx: Sqlx, sqlite: Sqlite]
    bare_statement_enqueues_from_another_connection,
    reused_message_id_is_published_each_time,
    refused_rows_do_not_stop_the_other_rows,
);

fn message_is_published_only_if_its_transaction_commits(fixture: Fixture) {
    let instance = fixture.connect();
    let _relay = fixture.start_active_relay(&*instance);
    for (number, ending) in [(1, Ending::Rollback), (2, Ending::Commit), (3, Ending::PlainCommit)] {
        let result = instance.run_transaction(&mut |transaction| {
            assert!(transaction.run_sql(&format!("INSERT INTO effects VALUES ({number})")));
            let invalid_result = transaction.enqueue(Outgoing::new("", "k".repeat(256), ""));
            assert!(matches!(invalid_result, Err(OutboxError::InvalidMessage(_))));
            transaction.enqueue(create_output(number)).unwrap();
            ending
        });
        result.unwrap();
    }
    instance.enqueue_in_own_transaction(create_output(4), Ending::Rollback);
    instance.enqueue_in_own_transaction(create_output(5), Ending::Commit);

    assert_eq!(fixture.drain_outputs(3), [2, 3, 5]);
    assert_eq!(fixture.list_effects(), [2, 3]);
}

pub fn headers_transforms_and_trace_context_are_preserved(fixture: Fixture) {
    let text = "quote ' backslash \\ placeholder $1 é😀";
    declare_queue(fixture.namespace(), Queue::classic("text").bind(Exchange::direct("shop"), text));
    let instance = fixture.connect();
    let compression = Some(Compression::gzip().threshold(0));
    let _broker = fixture.start_inbox(&*instance, Routes { compression, ..Routes::default() });
    let body = Vec::from_iter((0..=255u8).cycle().take(4096));
    let message = Outgoing::new("shop", text, body.clone())
        .header("text", text)
        .header("count", 7_i64)
        .message_id("id\0with NUL")
        .priority(3)
        .ordering_key(text);

    let tracer = opentelemetry_sdk::trace::SdkTracerProvider::builder().build().tracer("tests");
    // A scoped subscriber would race with the other tests for tracing's callsite cache.
    let _ = tracing_subscriber::registry()
        .with(tracing_subscriber::filter::LevelFilter::INFO)
        .with(tracing_opentelemetry::layer().with_tracer(tracer))
        .try_init();
    let request = wait_until("the subscriber is installed", || {
        Some(tracing::info_span!("request")).filter(|span| !span.is_disabled())
    });
    let trace_id = request.context().span().span_context().trace_id();
    request.in_scope(|| instance.commit_messages([message]));

    let received = fixture.take_messages("text", 1).remove(0);
    assert_eq!(received.header("text"), Some(text.into()));
    assert_eq!(received.header("count"), Some(7_i64.into()));
    assert_eq!(received.properties().message_id, Some("id\0with NUL".into()));
    assert_eq!(received.properties().priority, Some(3));
    assert!(received.body().len() < body.len());
    assert_eq!(received.decompressed_body().unwrap(), body);
    let traceparent = format!("{:?}", received.header("traceparent"));
    assert!(traceparent.contains(&format!("00-{trace_id}-")), "{traceparent}");
}

fn ordering_key_preserves_order(fixture: Fixture) {
    let instance = fixture.connect();
    let create_message = |number| create_output(number).ordering_key(format!("key-{}", number % 5));
    instance.commit_messages((0..50).map(create_message));
    assert_eq!(instance.count_backlog().message_count, 50);
    let _relay = fixture.start_active_relay(&*instance);
    instance.commit_messages((50..100).map(create_message));

    let outputs = fixture.take_outputs(100);
    for key in 0..5 {
        let numbers = outputs.iter().copied().filter(|number| number % 5 == key);
        assert_eq!(Vec::from_iter(numbers), Vec::from_iter((key..100).step_by(5)));
    }
}

fn large_enqueue_stores_every_message_in_order(fixture: Fixture) {
    let instance = fixture.connect();
    // One statement holds 1,000 rows.
    instance.commit_messages((1..=1002).map(|size| Outgoing::new("", "output", vec![0_u8; size])));
    assert_eq!(fixture.count_rows("rabbitkit_outbox WHERE length(body) = id"), 1002);
}

pub fn parked_row_is_listed_retried_and_deleted(fixture: Fixture) {
    let instance = fixture.connect();
    let _relay = fixture.start_active_relay(&*instance);
    instance.commit_messages([
        Outgoing::new("", "late", "body").message_id("first").ordering_key("retried"),
        create_output(1).ordering_key("retried"),
        Outgoing::new("", "missing", "").ordering_key("deleted"),
        create_output(2).ordering_key("deleted"),
        create_output(3),
    ]);
    let parked = wait_until("two rows are parked", || <[_; 2]>::try_from(instance.list_parked()));
    assert_eq!(parked[0].routing_key, "late");
    assert_eq!(parked[0].message_id.as_deref(), Some("first"));
    assert_eq!(parked[0].body_size, 4);
    assert!(parked[0].cause.contains("late"), "{}", parked[0].cause);
    assert_eq!(instance.count_backlog().parked_count, 2);
    assert_eq!(fixture.take_outputs(1), [3]);

    // This disables the automatic retries, as two minutes of refusals do.
    wait_until("both rows wait for an operator", || {
        let sql = format!(
            "UPDATE rabbitkit_outbox SET retry_at = {} WHERE retry_at IS NOT NULL RETURNING id",
            i64::MAX
        );
        fixture.run_sql(&sql).len() == 2
    });
    assert!(instance.delete_parked(parked[1].id));
    assert!(!instance.delete_parked(parked[1].id));
    assert_eq!(fixture.take_outputs(1), [2]);

    declare_queue(fixture.namespace(), Queue::classic("late"));
    assert!(instance.retry_parked(parked[0].id));
    assert_eq!(fixture.drain_outputs(1), [1]);
    assert_eq!(fixture.get_depth("late"), 1);
    assert_eq!(instance.retry_all_parked(), 0);
}

fn bare_statement_enqueues_from_another_connection(fixture: Fixture) {
    let instance = fixture.connect();
    let _relay = fixture.start_active_relay(&*instance);
    let statement = instance.prepare_enqueue(create_output(1));
    if fixture.library == Library::Sqlite {
        let mut query = sqlx::query(AssertSqlSafe(statement.sql()));
        for parameter in statement.parameters() {
            query = match parameter {
                SqlValue::Integer(number) => query.bind(number),
                SqlValue::Text(text) => query.bind(text),
                SqlValue::Bytes(bytes) => query.bind(&bytes[..]),
                SqlValue::Null => unreachable!("a parameter is never null"),
            };
        }
        let mut connection = block_on(SqliteConnection::connect(&fixture.settings.url)).unwrap();
        block_on(query.execute(&mut connection)).unwrap();
    } else {
        // This library lets the server infer the type of each parameter.
        let mut parameters = Vec::<Box<dyn postgres::types::ToSql + Sync>>::new();
        for parameter in statement.parameters() {
            parameters.push(match parameter {
                SqlValue::Integer(number) => Box::new(*number),
                SqlValue::Text(text) => Box::new(text.clone()),
                SqlValue::Bytes(bytes) => Box::new(bytes.to_vec()),
                SqlValue::Null => unreachable!("a parameter is never null"),
            });
        }
        let mut client =
            postgres::Client::connect(&SERVER.url(fixture.database()), postgres::NoTls).unwrap();
        client
            .execute(statement.sql(), &Vec::from_iter(parameters.iter().map(Box::as_ref)))
            .unwrap();
    }
    assert_eq!(fixture.drain_outputs(1), [1]);
}

fn reused_message_id_is_published_each_time(fixture: Fixture) {
    let instance = fixture.connect();
    let create_message = |number| create_output(number).message_id("reused");
    instance.commit_messages([1, 2].map(create_message));
    instance.commit_messages([create_message(3)]);
    let _relay = fixture.start_active_relay(&*instance);

    let messages = fixture.take_messages("output", 3);
    assert_eq!(messages.len(), 3);
    assert!(
        messages.iter().all(|message| message.properties().message_id == Some("reused".into()))
    );
}

fn refused_rows_do_not_stop_the_other_rows(fixture: Fixture) {
    let full_queue = Queue::classic("full").max_length(0).overflow(Overflow::RejectPublish);
    declare_queue(fixture.namespace(), full_queue);
    let instance = fixture.connect();
    instance.commit_messages([
        Outgoing::new("", "corrupt", ""),
        create_output(1),
        Outgoing::new("missing", "key", ""),
        create_output(2),
        Outgoing::new("", "unroutable", ""),
        Outgoing::new("", "full", ""),
        create_output(3),
    ]);
    fixture.run_sql(&format!(
        "UPDATE rabbitkit_outbox SET routing_key = '{}' WHERE id = 1",
        "k".repeat(300)
    ));
    let _relay = fixture.start_active_relay(&*instance);

    wait_until("only the four refused rows remain, and are parked", || {
        let ids = Vec::from_iter(instance.list_parked().iter().map(|row| row.id.0));
        if ids == [1, 3, 5, 6] && fixture.count_rows("rabbitkit_outbox") == 4 {
            Ok(())
        } else {
            Err(ids)
        }
    });
    instance.commit_messages([create_output(4)]);
    // A publish whose channel another message closed may be repeated.
    let mut outputs = std::collections::BTreeSet::new();
    wait_until("every other row is published", || {
        outputs.extend(fixture.take_outputs(0));
        outputs.len() == 4
    });
    assert_eq!(Vec::from_iter(outputs), [1, 2, 3, 4]);
}
