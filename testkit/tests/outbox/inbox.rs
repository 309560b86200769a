//! Handlers that take an `InboxTransaction`.

use crate::fixture::{InboxTransaction, Outbox, *};
use rabbitkit_core::{Blocking, Router, prelude::*};
use rabbitkit_testkit::{RabbitMqVersion, TestBroker, abort_service};

fn apply_number(Json(number): Json<u32>, mut transaction: InboxTransaction) -> Outgoing {
    transaction.insert(number);
    create_output(number)
}

fn create_inbox_router() -> Router<Blocking> {
    create_router().route(Queue::quorum("in"), apply_number)
}

#[track_caller]
fn assert_applied(broker: &TestBroker, outbox: &Outbox, expected: &[u32]) {
    assert_eq!(outbox.database().rows::<u32>(), expected);
    assert_eq!(broker.json::<u32>("out"), expected);
}

#[test]
fn duplicate_is_acked_without_effects_or_outputs() {
    let (mut broker, outbox) = start_broker(create_inbox_router());
    broker.deliver_twice("in");
    broker.publish_all([1, 2, 1].map(create_input));
    assert_applied(&broker, &outbox, &[1, 2]);
    assert_eq!(broker.settlements("in"), [Settlement::Ack; 4]);
}

#[test]
fn each_queue_has_its_own_inbox() {
    let (mut broker, outbox) =
        start_broker(create_inbox_router().route(Queue::quorum("other"), apply_number));
    broker.publish_all([create_input(1), Outgoing::new("", "other", Json(1)).message_id("1")]);
    assert_applied(&broker, &outbox, &[1, 1]);
}

#[test]
fn failure_rolls_back_the_id_the_effects_and_the_messages() {
    fn fail_once(Attempt(attempt): Attempt, mut transaction: InboxTransaction) -> Outcome {
        transaction.insert(attempt);
        transaction.enqueue(create_output(attempt))?;
        assert_eq!(transaction.rows::<u32>(), [attempt]);
        if attempt == 1 { Err(Failure::transient("first attempt")) } else { Ok(()) }
    }
    let (mut broker, outbox) = start_broker(create_router().route(Queue::quorum("in"), fail_once));
    broker.publish_all([create_input(1)]);
    broker.advance_until_idle();
    assert_applied(&broker, &outbox, &[2]);
}

#[test]
fn panic_rolls_back_so_that_a_replay_is_applied() {
    fn panic_after_insert(mut transaction: InboxTransaction) {
        transaction.insert(99_u32);
        std::panic::resume_unwind(Box::new("the handler's panic"));
    }
    let (mut broker, outbox) =
        start_broker(create_router().route(Queue::quorum("in"), panic_after_insert));
    broker.publish_all([create_input(1)]);
    assert_eq!(broker.depth("in.dlq"), 1);
    broker.restart(create_inbox_router()).unwrap();
    broker.publish_all([create_input(1)]);
    assert_applied(&broker, &outbox, &[1]);
}

#[test]
fn crash_in_a_handler_rolls_back() {
    fn abort(mut transaction: InboxTransaction) {
        transaction.insert(99_u32);
        transaction.enqueue(create_output(99)).unwrap();
        abort_service();
    }
    let (mut broker, outbox) = start_broker(create_router().route(Queue::quorum("in"), abort));
    broker.publish_all([create_input(1)]);
    assert!(broker.has_crashed());
    broker.restart(create_inbox_router()).unwrap();
    broker.advance_until_idle();
    assert_applied(&broker, &outbox, &[1]);
}

#[test]
fn rejected_commit_is_retried_and_a_lost_response_is_not_applied_again() {
    let (mut broker, outbox) = start_broker(create_inbox_router());
    outbox.database().reject_next_commit();
    broker.publish_all([create_input(1)]);
    assert_applied(&broker, &outbox, &[]);
    broker.advance_until_idle();
    outbox.database().lose_next_commit_response();
    broker.publish_all([create_input(2)]);
    assert_applied(&broker, &outbox, &[1, 2]);
    assert_eq!(broker.settlements("in"), [Settlement::Retry, Settlement::Ack, Settlement::Ack]);
}

#[test]
fn concurrent_duplicate_waits_for_the_first_transaction() {
    use rabbitkit_core::{Async, InboxTransaction, Outbox};
    use rabbitkit_testkit::MemoryDatabase;

    /// Keeps the transaction open for a second, and then fails for the body 0.
    async fn apply_slowly(
        Json(number): Json<u32>,
        mut transaction: InboxTransaction<Async, MemoryDatabase>,
    ) -> Outcome {
        transaction.insert(number);
        let runtime = transaction.outbox().database().runtime();
        runtime.sleep_until(runtime.now() + SECOND).await;
        if number == 0 { Err(Failure::permanent("zero")) } else { Ok(()) }
    }
    let database = MemoryDatabase::new();
    let outbox = Outbox::<Async, MemoryDatabase>::new(database.clone());
    let router = Router::<Async>::new().route(Queue::quorum("in").concurrency(3), apply_slowly);
    let mut broker = TestBroker::builder().outbox(outbox).start(router);
    broker.publish_all((0..3).map(|number| create_input(number).message_id("same")));
    assert_eq!(broker.queue("in").unsettled, 3);
    broker.advance_until_idle();
    assert_eq!(database.rows::<u32>(), [1]);
    assert_eq!(
        broker.settlements("in"),
        [Settlement::DeadLetter, Settlement::Ack, Settlement::Ack]
    );
}

#[test]
fn message_without_an_id_is_dead_lettered_unless_it_has_an_inbox_key() {
    let outbox = create_outbox().inbox_key(|cx| Some(cx.message().header("key")?.as_str()?.into()));
    let mut broker = TestBroker::builder().outbox(outbox.clone()).start(create_inbox_router());
    let create_anonymous = |number| create_input(number).message_id("");
    broker.publish_all([
        create_anonymous(1),
        create_anonymous(2).header("key", "k"),
        create_input(3).header("key", "k"),
        create_input(4).header("key", "k".repeat(1025)),
        create_input(5),
    ]);
    assert_applied(&broker, &outbox, &[2, 5]);
    let failures = broker.failures("in");
    let error_types = Vec::from_iter(failures.iter().map(Failure::error_type));
    assert_eq!(error_types, ["MissingMessageId", "InvalidInboxKey"]);
    assert_eq!(broker.dead_letters("in").len(), 2);
}

#[test]
fn id_is_pruned_after_the_retention() {
    let (mut broker, outbox) = start_broker(create_inbox_router());
    for (delay, expected) in [(DAY, &[1][..]), (7 * DAY - SECOND, &[1]), (10 * SECOND, &[1, 1])] {
        broker.advance(delay);
        broker.publish_all([create_input(1)]);
        assert_applied(&broker, &outbox, expected);
    }
}

#[test]
fn database_outage_uses_no_retry_and_makes_the_service_unready() {
    let (mut broker, outbox) = start_broker(create_inbox_router());
    outbox.database().begin_outage();
    broker.publish_all((0..3).map(create_input));
    broker.advance(600 * SECOND);
    assert!(!broker.status().is_ready());
    outbox.database().end_outage();
    broker.advance_until_idle();
    assert_applied(&broker, &outbox, &[0, 1, 2]);
    assert_eq!(broker.settlements("in"), [Settlement::Ack; 3]);
    assert!(broker.status().is_ready());
}

#[test]
fn stop_during_a_database_outage_requeues_the_message() {
    let (mut broker, outbox) = start_broker(create_inbox_router());
    outbox.database().begin_outage();
    broker.publish_all([create_input(1)]);
    broker.stop().unwrap();
    assert!(broker.elapsed() < 5 * SECOND);
    assert_eq!(broker.depth("in"), 1);
}

#[test]
fn route_that_cannot_commit_before_its_ack_is_refused_at_start() {
    let ack_first = Queue::quorum("in").ack(AckPolicy::AckFirst);
    let with_acker = |_: InboxTransaction, _: rabbitkit_core::Acker<Blocking>| ();
    for (router, expected) in [
        (create_router().route(ack_first, apply_number), "AckFirst"),
        (create_router().route(Queue::server_named(), apply_number), "server-named"),
        (create_router().route(Queue::quorum("in"), with_acker), "Acker"),
    ] {
        let error = TestBroker::builder().outbox(create_outbox()).try_start(router).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    let error = TestBroker::builder().try_start(create_inbox_router()).unwrap_err();
    assert!(error.to_string().contains("requires an `Outbox`"), "{error}");
}

/// Each consumer timeout requeues the delivery, which counts toward the delivery limit of 20.
#[test]
fn database_outage_of_many_consumer_timeouts_dead_letters_nothing() {
    for (version, concurrency) in
        [(RabbitMqVersion::V4_2, 1), (RabbitMqVersion::V4_2, 4), (RabbitMqVersion::V4_3, 1)]
    {
        let outbox = create_outbox();
        let create_service =
            || create_router().route(Queue::quorum("in").concurrency(concurrency), apply_number);
        let builder = TestBroker::builder().rabbitmq_version(version).consumer_timeout(10 * SECOND);
        let builder = builder.consumer_timeout_check_interval(SECOND).outbox(outbox.clone());
        let mut broker = builder.start(create_service());
        broker.start_instance(create_service());
        outbox.database().begin_outage();
        broker.publish_all((0..6).map(create_input));
        broker.advance(900 * SECOND);
        outbox.database().end_outage();
        broker.advance_until_idle();
        let mut applied = outbox.database().rows::<u32>();
        applied.sort_unstable();
        assert_eq!(applied, [0, 1, 2, 3, 4, 5]);
        assert_eq!((broker.depth("in"), broker.depth("in.dlq")), (0, 0));
        assert!(broker.status().is_ready());
    }
}

#[test]
fn stop_ends_the_wait_of_a_delivery_that_was_lost_during_a_database_outage() {
    let (mut broker, outbox) = start_broker(create_inbox_router());
    outbox.database().begin_outage();
    broker.publish_all([create_input(1)]);
    broker.cut_connections();
    broker.advance(60 * SECOND);
    broker.stop().unwrap();
    assert!(broker.elapsed() < 80 * SECOND);
    assert_eq!(broker.depth("in"), 1);
}

#[test]
fn stored_results_are_refused_with_an_inbox() {
    let router = create_inbox_router().state(create_outbox());
    let error = router.layer(StoreResults::new(MemoryStore::new())).topology().unwrap_err();
    assert!(error.to_string().contains("write the result in the transaction"), "{error}");
}

#[test]
fn outputs_carry_the_context_of_their_delivery_except_in_a_batch() {
    fn enqueue_and_return(mut transaction: InboxTransaction) -> Result<Outgoing, Failure> {
        transaction.enqueue(create_output(1))?;
        Ok(create_output(2))
    }
    fn enqueue_for_batch(_: Vec<Bytes>, mut transaction: InboxTransaction) -> Outcome {
        Ok(transaction.enqueue(create_output(3))?)
    }
    let router = create_router().route(Queue::quorum("in"), enqueue_and_return).route_batch(
        Queue::quorum("batch"),
        Batching::new(2, SECOND),
        enqueue_for_batch,
    );
    let (mut broker, _outbox) = start_broker(router.propagate_headers(["tenant"]));
    broker.publish_all(
        ["in", "batch"].map(|queue| Outgoing::new("", queue, "").header("tenant", "acme")),
    );
    broker.advance_until_idle();
    let tenants =
        Vec::from_iter(broker.messages("out").iter().map(|message| message.header("tenant")));
    assert_eq!(tenants, [Some("acme".into()), Some("acme".into()), None]);
}
