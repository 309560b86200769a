//! The declarations and bindings of a consistent-hash exchange. The hash functions differ, so
//! `suite/plugin_exchanges.rs` checks the routing to several queues on each broker separately.

use crate::{
    builders::{create_bind_method, create_exchange_spec, create_publication},
    comparator::Comparator,
    scripted::declare_queue,
};
use rabbitkit_core::{Destination, ExchangeKind, ExchangeSpec, Headers, driver::Method};

fn create_declare_method(name: &str, arguments: &[(&str, &str)]) -> Method {
    let spec = create_exchange_spec(name, ExchangeKind::Plugin("x-consistent-hash"));
    let arguments = arguments.iter().copied().collect();
    Method::DeclareExchange(ExchangeSpec { arguments, ..spec })
}

#[test]
#[ignore = "needs RabbitMQ with rabbitmq_consistent_hash_exchange"]
fn differential_consistent_hash_declarations_and_bindings() {
    let mut comparator = Comparator::new("consistent hash");
    let channel = comparator.open_confirm_channel(0);
    declare_queue(&mut comparator, channel, "q", "classic", Headers::new());
    comparator.watch_queue("q");
    comparator.remove_exchange_type("x-not-installed");
    let missing = create_exchange_spec("missing", ExchangeKind::Plugin("x-not-installed"));
    let bind = |key| create_bind_method("x", Destination::Queue("q".into()), key, Headers::new());
    for method in [
        Method::DeclareExchange(missing),
        create_declare_method("x", &[("hash-property", "app_id")]),
        create_declare_method("x", &[("hash-property", "message_id"), ("hash-header", "k")]),
        create_declare_method("x", &[("hash-header", "k")]),
        create_declare_method("x", &[("hash-header", "other")]),
        create_declare_method("x", &[("hash-property", "app_id")]),
        bind(""),
        bind("a.b"),
        bind("0"),
        bind("-1"),
        bind("2"),
        bind("+3"),
    ] {
        let method_channel = comparator.open_channel(1);
        comparator.invoke_method(method_channel, method);
        if comparator.has_exchange("x") {
            comparator.publish(channel, create_publication("x", "key", "body", |_| {}));
        }
    }
    comparator.finish();
}
