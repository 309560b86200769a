//! `Admin` of both broker crates, against a real RabbitMQ.

use futures_lite::future::poll_once;
use rabbitkit_conformance::AsyncDriver;
use rabbitkit_core::{
    AdminErrorKind, AmqpError, BatchedDelivery, BindingSpec, Blocking, Destination, ExchangeKind,
    ExchangeSpec, Headers, QueueSpec, Router, prelude::*,
};
use rabbitkit_testkit::live::{FaultProxy, Namespace, wait_until};
use std::{ops::Range, pin::pin, time::Duration};

/// A virtual host, with direct connections that do not go through `proxy`.
struct Fixture {
    proxy: FaultProxy,
    observer: rabbitkit_sync::Admin,
    publisher: rabbitkit_sync::Publisher,
    namespace: Namespace,
}

impl Fixture {
    fn new() -> Self {
        let namespace = Namespace::new();
        let config = Config::from_url(&namespace.url()).unwrap();
        Self {
            proxy: FaultProxy::to(&namespace),
            observer: rabbitkit_sync::Admin::connect(config.clone()).unwrap(),
            publisher: rabbitkit_sync::Publisher::connect(config).unwrap(),
            namespace,
        }
    }

    /// Creates a fixture with the queue `q` of `queue_type`, which contains `numbers`.
    fn with_queue(queue_type: &str, numbers: Range<u32>) -> Self {
        let fixture = Self::new();
        fixture.observer.declare_queue(build_queue("q", queue_type)).unwrap();
        fixture.publish("", "q", numbers);
        fixture
    }

    fn build_config(&self) -> Config {
        Config::from_url(&self.proxy.url()).unwrap()
    }

    fn publish(&self, exchange: &str, routing_key: &str, numbers: Range<u32>) {
        let messages = numbers.map(|number| Outgoing::new(exchange, routing_key, Json(number)));
        for result in self.publisher.publish_all(messages) {
            result.unwrap();
        }
    }

    #[track_caller]
    fn wait_for_depth(&self, queue: &str, ready_count: u32, consumer_count: u32) {
        wait_until(&format!("{queue} has {ready_count} ready, {consumer_count} consumers"), || {
            let depth = self.observer.get_depth(queue).unwrap();
            let is_expected =
                depth.ready_count == ready_count && depth.consumer_count == consumer_count;
            if is_expected { Ok(()) } else { Err(depth) }
        });
    }

    #[track_caller]
    fn assert_contents(&self, queue: &str, expected: &[u32]) {
        self.wait_for_depth(queue, expected.len() as u32, 0);
        let mut batch = self.observer.get_batch(queue, u16::MAX).unwrap();
        assert_eq!(parse_numbers(&batch.take_deliveries()), expected);
    }
}

fn build_queue(name: &str, queue_type: &str) -> QueueSpec {
    let arguments = Headers::new().with("x-queue-type", queue_type);
    QueueSpec { name: name.into(), durable: true, exclusive: false, auto_delete: false, arguments }
}

fn parse_number(message: &Message) -> u32 {
    serde_json::from_slice(message.body()).unwrap()
}

fn parse_numbers(deliveries: &[BatchedDelivery]) -> Vec<u32> {
    deliveries.iter().map(|delivery| parse_number(&delivery.message)).collect()
}

/// Defines the tests for the `Admin` of `$broker_crate`. `$wait` completes one of its calls.
macro_rules! define_admin_tests {
    ($module:ident, $broker_crate:ident, $($wait:ident)::+) => {
        mod $module {
            use super::*;
            use $broker_crate::Admin;
            use $($wait)::+ as wait;

            fn connect(fixture: &Fixture) -> Admin {
                wait(Admin::connect(fixture.build_config())).unwrap()
            }

            #[test]
            #[ignore = "needs RabbitMQ"]
            fn idle_channels_do_not_exhaust_the_channel_limit() {
                let fixture = Fixture::with_queue("classic", 0..4);
                let config = Config::from_url(&format!("{}?channel_max=4", fixture.proxy.url()));
                let admin = wait(Admin::connect(config.unwrap())).unwrap();
                let deliveries = [(); 4].map(|()| wait(admin.get("q")).unwrap().unwrap());
                for delivery in deliveries {
                    wait(delivery.ack()).unwrap();
                }
                assert_eq!(wait(admin.get_depth("q")).unwrap().ready_count, 0);
            }

            #[test]
            #[ignore = "needs RabbitMQ"]
            fn declares_binds_counts_purges_and_deletes() {
                let fixture = Fixture::new();
                let admin = connect(&fixture);
                assert!(admin.server_version().major >= 3);
                assert!(wait(admin.check_exchange("shop")).unwrap_err().is_not_found());
                let exchange = ExchangeSpec {
                    name: "shop".into(),
                    kind: ExchangeKind::Topic,
                    durable: true,
                    auto_delete: false,
                    internal: false,
                    arguments: Headers::new(),
                };
                wait(admin.declare_exchange(exchange)).unwrap();
                wait(admin.check_exchange("shop")).unwrap();
                let queue = wait(admin.declare_queue(build_queue("", "classic"))).unwrap();
                let binding = BindingSpec {
                    source: "shop".into(),
                    destination: Destination::Queue(queue.clone()),
                    routing_key: "order.*".into(),
                    arguments: Headers::new(),
                };
                wait(admin.bind(binding)).unwrap();

                fixture.publish("shop", "order.created", 0..3);
                assert_eq!(wait(admin.get_depth(&queue)).unwrap().ready_count, 3);
                assert_eq!(wait(admin.purge_queue(&queue)), Ok(3));
                fixture.publish("shop", "order.created", 0..2);
                assert_eq!(wait(admin.delete_queue(&queue)), Ok(2));
                assert_eq!(wait(admin.delete_queue(&queue)), Ok(0));
                wait(admin.delete_exchange("shop")).unwrap();
                wait(admin.delete_exchange("shop")).unwrap();
                assert!(wait(admin.check_queue(&queue)).unwrap_err().is_not_found());
                assert!(wait(admin.check_exchange("shop")).unwrap_err().is_not_found());
            }

            #[test]
            #[ignore = "needs RabbitMQ"]
            fn topology_skips_exclusive_queues_and_accepts_an_existing_dead_letter_queue() {
                let fixture = Fixture::new();
                let admin = connect(&fixture);
                wait(admin.declare_queue(build_queue("orders.dlq", "classic"))).unwrap();
                let shop = Exchange::topic("shop");
                let router = Router::<Blocking>::new()
                    .declare(Queue::classic("orders").bind(shop.clone(), "#"))
                    .declare(Queue::classic("private").exclusive().bind(shop, "#"));
                wait(admin.declare_topology(&router.topology().unwrap())).unwrap();
                fixture.publish("shop", "key", 0..1);
                fixture.assert_contents("orders", &[0]);
                assert_eq!(fixture.namespace.queue("private"), None);

                let router = Router::<Blocking>::new().declare(Queue::existing("absent"));
                let error = wait(admin.declare_topology(&router.topology().unwrap())).unwrap_err();
                assert!(error.is_not_found(), "{error}");
            }

            #[test]
            #[ignore = "needs RabbitMQ"]
            fn deliveries_are_acked_rejected_requeued_or_requeued_on_drop() {
                let fixture = Fixture::new();
                let admin = connect(&fixture);
                let mut spec = build_queue("q", "classic");
                spec.arguments.insert("x-dead-letter-exchange", "");
                spec.arguments.insert("x-dead-letter-routing-key", "dead");
                wait(admin.declare_queue(spec)).unwrap();
                wait(admin.declare_queue(build_queue("dead", "classic"))).unwrap();
                fixture.publish("", "q", 0..4);
                let deliveries = [(); 4].map(|()| wait(admin.get("q")).unwrap().unwrap());
                assert!(wait(admin.get("q")).unwrap().is_none());

                let [acked, rejected, requeued, dropped] = deliveries;
                assert_eq!(parse_number(rejected.message()), 1);
                wait(rejected.reject()).unwrap();
                wait(requeued.requeue()).unwrap();
                drop(dropped);
                wait(acked.ack()).unwrap();
                fixture.wait_for_depth("q", 2, 0);
                wait(admin.close()).unwrap();
                fixture.assert_contents("q", &[2, 3]);
                fixture.assert_contents("dead", &[1]);
                assert_eq!(wait(admin.check_queue("q")).unwrap_err().kind, AdminErrorKind::Closed);
            }

            #[test]
            #[ignore = "needs RabbitMQ"]
            fn failed_calls_do_not_affect_later_calls_or_unacked_deliveries() {
                let fixture = Fixture::with_queue("classic", 0..1);
                let admin = connect(&fixture);
                let delivery = wait(admin.get("q")).unwrap().unwrap();

                let error = wait(admin.declare_queue(build_queue("q", "quorum"))).unwrap_err();
                assert_eq!(error.amqp_error().unwrap().code, AmqpError::PRECONDITION_FAILED);
                assert!(error.to_string().starts_with("queue.declare failed for queue \"q\""));
                assert!(wait(admin.get("absent")).unwrap_err().is_not_found());
                assert!(wait(admin.consume_batch("absent", 1)).unwrap_err().is_not_found());
                let mut oversized = build_queue("oversized", "classic");
                oversized.arguments.insert("x-note", "x".repeat(200_000));
                for error in [
                    wait(admin.purge_queue("")).unwrap_err(),
                    wait(admin.delete_queue("q\n")).unwrap_err(),
                    wait(admin.get_depth(&"q".repeat(256))).unwrap_err(),
                    wait(admin.consume_batch("q", 0)).unwrap_err(),
                    wait(admin.declare_queue(oversized)).unwrap_err(),
                ] {
                    assert!(matches!(error.kind, AdminErrorKind::Invalid(_)), "{error}");
                }

                assert_eq!(wait(admin.get_depth("q")).unwrap().ready_count, 0);
                wait(delivery.ack()).unwrap();
                assert_eq!(fixture.proxy.accepted_count(), 1);
            }

            #[test]
            #[ignore = "needs RabbitMQ"]
            fn batch_settles_only_its_own_tags_and_requeues_the_rest_in_order() {
                let fixture = Fixture::with_queue("quorum", 0..30);
                let admin = connect(&fixture);
                let mut first = wait(admin.consume_batch("q", 10)).unwrap();
                let mut second = wait(admin.consume_batch("q", 100)).unwrap();
                assert!(!first.is_queue_drained() && second.is_queue_drained());
                let deliveries = first.take_deliveries();
                assert_eq!(parse_numbers(&deliveries), Vec::from_iter(0..10));
                assert_eq!(parse_numbers(&second.take_deliveries()), Vec::from_iter(10..30));

                for index in [0, 1, 2, 7, 7] {
                    first.ack(deliveries[index].tag);
                    second.ack(deliveries[index].tag);
                }
                first.reject(deliveries[5].tag);
                assert_eq!((first.unsettled_count(), second.unsettled_count()), (5, 20));
                wait(first.close()).unwrap();
                fixture.wait_for_depth("q", 5, 1);
                drop(second);
                let expected = Vec::from_iter([3, 4, 6, 8, 9].into_iter().chain(10..30));
                fixture.assert_contents("q", &expected);
            }

            #[test]
            #[ignore = "needs RabbitMQ"]
            fn connection_loss_fails_one_call_and_stale_settlements_do_nothing() {
                let fixture = Fixture::with_queue("classic", 0..2);
                let admin = connect(&fixture);
                let stale_delivery = wait(admin.get("q")).unwrap().unwrap();
                let mut stale_batch = wait(admin.get_batch("q", 1)).unwrap();
                fixture.proxy.cut();
                fixture.wait_for_depth("q", 2, 0);
                wait_until("the loss is detected", || stale_batch.flush().is_err());
                let error = wait(admin.get_depth("q")).unwrap_err();
                assert!(matches!(error.kind, AdminErrorKind::ConnectionLost(_)), "{error}");

                // These deliveries have the same channel numbers and tags as the stale ones.
                let deliveries = [(); 2].map(|()| wait(admin.get("q")).unwrap().unwrap());
                let error = wait(stale_delivery.ack()).unwrap_err();
                assert!(matches!(error.kind, AdminErrorKind::ConnectionLost(_)), "{error}");
                let stale_tag = stale_batch.take_deliveries()[0].tag;
                stale_batch.ack(stale_tag);
                assert!(wait(stale_batch.close()).is_err());
                drop(deliveries);
                fixture.assert_contents("q", &[0, 1]);
            }

            #[test]
            #[ignore = "needs RabbitMQ"]
            fn unresponsive_broker_fails_calls_until_it_recovers() {
                let fixture = Fixture::with_queue("classic", 0..1);
                let config = fixture.build_config().io_timeout(Duration::from_secs(1));
                let admin = wait(Admin::connect(config)).unwrap();
                fixture.proxy.silence();
                // The first purge cannot open its channel, and the second has no connection.
                for _ in 0..2 {
                    let error = wait(admin.purge_queue("q")).unwrap_err();
                    assert!(error.amqp_error().is_none(), "{error}");
                }
                fixture.proxy.restore();
                let depth = wait_until("a call succeeds", || wait(admin.get_depth("q")));
                assert_eq!(depth.ready_count, 1);
            }

            #[test]
            #[ignore = "needs RabbitMQ"]
            fn connect_tries_every_host_once_whatever_the_start_timeout() {
                let fixture = Fixture::new();
                fixture.proxy.refuse();
                let config = fixture.build_config().start_timeout(Duration::from_nanos(1));
                let error = wait(Admin::connect(config.clone())).unwrap_err();
                assert!(matches!(error, Error::Connect { .. }), "{error}");

                let address = fixture.namespace.address();
                let config = config.fallback_host(address.ip().to_string(), address.port());
                wait(wait(Admin::connect(config)).unwrap().check_exchange("amq.topic")).unwrap();
            }

            #[test]
            #[ignore = "needs RabbitMQ"]
            fn last_handle_closes_the_connection() {
                let fixture = Fixture::with_queue("classic", 0..1);
                let delivery = wait(connect(&fixture).get("q")).unwrap().unwrap();
                wait(delivery.ack()).unwrap();
                wait_until("the connection has closed", || fixture.proxy.open_count() == 0);
                fixture.assert_contents("q", &[]);
            }
        }
    };
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    AsyncDriver::block_on(future)
}

define_admin_tests!(sync_admin, rabbitkit_sync, std::convert::identity);
define_admin_tests!(async_admin, rabbitkit_async, super::block_on);

#[test]
#[ignore = "needs RabbitMQ"]
fn cancelled_fetch_leaves_no_consumer_and_no_unacked_message() {
    let fixture = Fixture::with_queue("classic", 0..3);
    let admin = block_on(rabbitkit_async::Admin::connect(fixture.build_config())).unwrap();
    block_on(async {
        // The fetch cannot complete while it is not polled, and it waits for a fourth message.
        let mut fetch = pin!(admin.consume_batch("q", 4));
        for _ in 0..6000 {
            assert!(poll_once(&mut fetch).await.is_none());
            if admin.get_depth("q").await.unwrap().ready_count == 0 {
                return;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        panic!("the consumer received no message");
    });
    fixture.assert_contents("q", &[0, 1, 2]);

    // A cancelled `basic.get` may already have been sent, and a spawned call must be `Send`.
    let delivery = block_on(async move {
        let get_after_cancellation = async move {
            drop(poll_once(admin.get("q")).await);
            loop {
                if let Some(delivery) = admin.get("q").await.unwrap() {
                    return delivery;
                }
            }
        };
        let task = tokio::spawn(get_after_cancellation);
        tokio::time::timeout(Duration::from_secs(60), task).await.unwrap().unwrap()
    });
    fixture.wait_for_depth("q", 2, 0);
    drop(delivery);
    fixture.assert_contents("q", &[0, 1, 2]);
}
