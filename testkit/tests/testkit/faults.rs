//! Explicit fault injection and chaos mode.

use crate::shop::{
    Order, Publisher, SECOND, bill_order, create_invoices_router, create_order,
    create_orders_queue, create_router,
};
use parking_lot::Mutex;
use rabbitkit_core::{ConnectionState, PublishFailureCause, prelude::*};
use rabbitkit_testkit::{Controls, TestBroker};
use std::{collections::BTreeSet, panic::catch_unwind, sync::Arc};

fn get_publish_error(broker: &Controls) -> PublishError {
    broker.failures("orders")[0].downcast_ref::<PublishError>().unwrap().clone()
}

#[test]
fn nacked_publish_fails_handler_and_retry_succeeds() {
    let mut broker = TestBroker::start(create_router());
    broker.nack_next_publish_to("billing");
    broker.publish("shop", "order.created", Json(Order { id: 7 }));
    assert_eq!(broker.settlements("orders"), [Settlement::Retry]);
    assert_eq!((get_publish_error(&broker), broker.depth("invoices")), (PublishError::Nacked, 0));
    broker.advance(SECOND);
    assert_eq!(broker.depth("invoices"), 1);
}

#[test]
fn lost_confirm_times_out_blocking_handler_and_causes_duplicate() {
    for concurrency in [1, 8] {
        let mut broker = TestBroker::start(
            create_invoices_router()
                .route(create_orders_queue().concurrency(concurrency), bill_order),
        );
        broker.lose_next_confirm_from("billing");
        broker.publish_all([create_order(1)]);
        assert_eq!(broker.elapsed(), SECOND * 10);
        assert_eq!(
            get_publish_error(&broker),
            PublishError::Unknown(PublishFailureCause::TimedOut(std::time::Duration::from_secs(
                10
            )))
        );
        broker.advance_until_idle();
        assert_eq!(broker.depth("invoices"), 2);
    }
}

#[test]
fn handler_can_hold_lock_while_awaiting_confirm() {
    fn bill_with_lock(
        State(lock): State<Arc<Mutex<()>>>,
        order: Json<Order>,
        publisher: Publisher,
    ) -> Outcome {
        let _guard = lock.try_lock().ok_or(Failure::permanent("deadlock: the lock is held"))?;
        bill_order(order, publisher)
    }
    let mut broker = TestBroker::start(
        create_invoices_router()
            .route(create_orders_queue(), bill_with_lock)
            .state(Arc::new(Mutex::new(()))),
    );
    broker.lose_next_confirm_from("billing");
    broker.publish_all((0..4).map(create_order));
    broker.advance_until_idle();
    assert_eq!((broker.depth("orders.dlq"), broker.depth("invoices")), (0, 5));
}

#[test]
fn deliver_twice_sets_redelivered_flag() {
    let publish_redelivered_flag = |message: Message, publisher: Publisher| -> Outcome {
        Ok(publisher.publish("", "invoices", Json(message.redelivered()))?)
    };
    let mut broker = TestBroker::start(
        create_invoices_router().route(create_orders_queue(), publish_redelivered_flag),
    );
    broker.deliver_twice("orders");
    broker.publish_all([create_order(1)]);
    broker.publish_all([create_order(2)]);
    assert_eq!(broker.json::<bool>("invoices"), [false, true, false]);
}

#[test]
fn service_is_unready_after_each_fault_and_recovers() {
    let faults: [fn(&mut TestBroker); 4] = [
        |broker| broker.cut_connections(),
        |broker| broker.delete_queue("orders"),
        |broker| {
            broker.silence_connections();
            broker.advance(SECOND * 60);
        },
        |broker| {
            broker.begin_outage();
            broker.advance(SECOND * 3600);
            broker.end_outage();
        },
    ];
    for fault in faults {
        let mut broker = TestBroker::start(create_router());
        fault(&mut broker);
        broker.run();
        assert!(!broker.status().is_ready());
        broker.advance_until_idle();
        broker.publish_all([create_order(1)]);
        assert!(broker.status().is_ready());
        assert_eq!(broker.depth("invoices"), 1);
    }
}

#[test]
fn failed_message_stays_unacked_while_publishing_is_blocked() {
    let mut broker = TestBroker::start(create_router());
    broker.block_publishing();
    broker.publish("shop", "order.created", "not JSON");
    let publishing = broker.status().snapshot().publishing.unwrap();
    assert!(matches!(publishing.state, ConnectionState::Blocked { .. }));
    assert_eq!((broker.queue("orders").unsettled, broker.depth("orders.dlq")), (1, 0));
    broker.unblock_publishing();
    broker.run();
    assert_eq!(broker.settlements("orders"), [Settlement::DeadLetter]);
}

fn run_with_chaos(seed: u64) -> TestBroker {
    let mut broker = TestBroker::builder().chaos(seed).start(create_router());
    broker.publish_all((0..20).map(create_order));
    broker.advance_until_idle();
    broker
}

#[test]
fn chaos_causes_duplicates_and_loses_no_message() {
    let mut duplicate_count = 0;
    for seed in 0..50 {
        let broker = run_with_chaos(seed);
        let processed = [broker.json::<Order>("invoices"), broker.json("orders.dlq")].concat();
        assert_eq!(processed.iter().map(|order| order.id).collect::<BTreeSet<_>>().len(), 20);
        duplicate_count += processed.len() - 20;
    }
    assert!(duplicate_count > 0);
}

#[test]
fn chaos_is_deterministic_for_a_seed() {
    assert_eq!(run_with_chaos(3).report(), run_with_chaos(3).report());
    assert_ne!(run_with_chaos(3).elapsed(), run_with_chaos(4).elapsed());
}

#[test]
fn panic_under_chaos_reports_seed() {
    let panic = catch_unwind(|| run_with_chaos(42).depth("missing")).unwrap_err();
    assert!(panic.downcast_ref::<String>().unwrap().contains("chaos seed 42"));
}
