//! Typed assertions for contracts.

use rabbitkit_core::{Blocking, Contract, Event, Router, prelude::*};
use rabbitkit_testkit::TestBroker;
use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize, PartialEq, Serialize)]
struct OrderPlaced {
    id: u32,
}

impl Contract for OrderPlaced {
    const EXCHANGE: &str = "shop";
    const ROUTING_KEY: &str = "order.placed";
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
struct InvoiceDue {
    order_id: u32,
}

impl Contract for InvoiceDue {
    const EXCHANGE: &str = "shop";
    const ROUTING_KEY: &str = "invoice.due";
}

fn bill(Event(order): Event<OrderPlaced>) -> Result<Outgoing, Failure> {
    match order.id {
        0 => Err(Failure::transient("the order has no id")),
        order_id => Ok(Outgoing::event(&InvoiceDue { order_id })),
    }
}

fn start_billing() -> TestBroker {
    let orders = Queue::quorum("orders").bind(Exchange::topic("shop"), "order.*");
    let audit = Queue::quorum("audit").bind(Exchange::topic("shop"), "#");
    TestBroker::start(Router::<Blocking>::new().route(orders, bill).declare(audit))
}

#[test]
fn published_events_exclude_nacks_retries_and_the_tests_own_messages() {
    let mut broker = start_billing();
    broker.assert_not_published::<InvoiceDue>();
    broker.nack_next_publish_to("shop");
    for id in [7, 0, 8] {
        broker.publish_event(&OrderPlaced { id });
    }
    broker.advance_until_idle();

    let expected = [InvoiceDue { order_id: 8 }, InvoiceDue { order_id: 7 }];
    assert_eq!(broker.published_events::<InvoiceDue>(), expected);
    broker.assert_published(&InvoiceDue { order_id: 7 });
    broker.assert_not_published::<OrderPlaced>();
    assert_eq!(broker.events::<InvoiceDue>("audit"), expected);
    assert_eq!(broker.events::<OrderPlaced>("orders.dlq"), [OrderPlaced { id: 0 }]);
}

#[test]
#[should_panic(expected = r#"contract "invoice.due" are [InvoiceDue { order_id: 7 }]"#)]
fn assert_published_lists_the_published_values() {
    let mut broker = start_billing();
    broker.publish_event(&OrderPlaced { id: 7 });
    broker.assert_published(&InvoiceDue { order_id: 8 });
}

#[test]
#[should_panic(expected = r#"expected no message of contract "invoice.due""#)]
fn assert_not_published_fails_after_a_publish() {
    let mut broker = start_billing();
    broker.publish_event(&OrderPlaced { id: 7 });
    broker.assert_not_published::<InvoiceDue>();
}

#[test]
#[should_panic(expected = r#"cannot decode the message of contract "invoice.due" at index 0"#)]
fn undecodable_event_is_not_skipped() {
    let mut broker = start_billing();
    broker.publish("shop", "invoice.due", "{}");
    broker.events::<InvoiceDue>("audit");
}
