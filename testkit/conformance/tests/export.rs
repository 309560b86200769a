//! Topology export to AsyncAPI, RabbitMQ definitions and Mermaid, which needs no connection.

use rabbitkit_core::{
    Blocking, Contract, Declaration, Event, Exchange, HeaderMatch, Json, Queue, Reply, Retry,
    Router, RpcContract, Topology,
    export::{AsyncApi, Definitions, ExportError, mermaid},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use std::{env, fs, path::PathBuf, process::Command, time::Duration};

#[derive(Deserialize, JsonSchema)]
#[expect(dead_code, reason = "only its schema is used")]
struct Order {
    id: u64,
    note: Option<String>,
    parts: Vec<Order>,
    size: (u8, u8),
    payment: Payment,
}

#[derive(Deserialize, JsonSchema)]
#[expect(dead_code, reason = "only its schema is used")]
enum Payment {
    Cash,
    Card { last_digits: String },
}

fn build_shop_topology() -> Topology {
    let shop = Exchange::topic("shop")
        .alternate(Exchange::fanout("strays"))
        .delay_steps([Duration::from_secs(5)]);
    let orders =
        Queue::quorum("orders").bind(shop.clone(), "order.*").retry(Retry::after_secs([1]));
    let rule = HeaderMatch::all().equals("tier", 1).present("urgent");
    let special_name_queue =
        Queue::classic("a/b \"c\" <é>").bind_headers(Exchange::headers("sorted"), rule);
    Router::<Blocking>::new()
        .route(orders, |Json(_): Json<Order>| {})
        .route(Queue::classic("mine").exclusive().bind(shop.clone(), "#"), || {})
        .declare(special_name_queue.max_priority(5))
        .declare(Queue::stream("log").bind(Exchange::topic("amq.topic"), "#"))
        .declare(Exchange::direct("inner").internal().bind(shop, "x"))
        .topology()
        .unwrap()
}

/// Loads the official schema, which npm downloads once into the user's cache directory.
fn load_asyncapi_schema() -> Value {
    let home = || PathBuf::from(env::var_os("HOME").unwrap()).join(".cache");
    let cache = env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from);
    let cache = cache.join("rabbitkit/asyncapi-specs-6.11.1");
    let file = cache.join("node_modules/@asyncapi/specs/schemas/3.0.0-without-$id.json");
    if !file.exists() {
        let mut npm = Command::new("npm");
        npm.args([
            "install",
            "--ignore-scripts",
            "--no-audit",
            "@asyncapi/specs@6.11.1",
            "--prefix",
        ]);
        let output = npm.arg(&cache).output().expect("npm is needed to fetch the schema");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

/// Returns a topology with one queue, bound to an exchange of a plugin's type.
fn build_sharded_topology() -> Topology {
    let shards = Exchange::plugin("shards", "x-consistent-hash").argument("hash-header", "account");
    let shard = Queue::classic("shard").discard_failures().bind(shards, "1");
    Router::<Blocking>::new().declare(shard).topology().unwrap()
}

fn build_asyncapi_document() -> Value {
    let mut topology = build_shop_topology();
    topology.declarations.extend(build_sharded_topology().declarations);
    let api = AsyncApi::new(&topology, "Shop", "1.0.0").payload::<Order>("orders");
    let api =
        api.payload::<Vec<u8>>("orders").sends::<Payment>("shop", "paid").sends::<u8>("", "log");
    serde_json::from_str(&api.to_json().unwrap()).unwrap()
}

impl Contract for Order {
    const EXCHANGE: &str = "shop";
    const ROUTING_KEY: &str = "order.placed";
    const VERSION: u32 = 2;
}

impl Contract for Payment {
    const EXCHANGE: &str = "bank";
    const ROUTING_KEY: &str = "payment.received";
}

#[derive(Deserialize, JsonSchema)]
struct GetTotal {}

impl Contract for GetTotal {
    const EXCHANGE: &str = "shop";
    const ROUTING_KEY: &str = "total.get";
    const NAME: &str = "GetTotal";
}

impl RpcContract for GetTotal {
    type Response = u64;
}

fn build_contract_topology() -> Topology {
    Router::<Blocking>::new()
        .subscribe(Queue::quorum("billing"), |_: Event<Order>| {})
        .serve(Queue::quorum("billing"), |_: Event<GetTotal>| Ok(Reply(Json(1))))
        .topology()
        .unwrap()
}

fn build_contract_document() -> Value {
    let topology = build_contract_topology();
    let api = AsyncApi::new(&topology, "Billing", "1.0.0").receives_event::<Order>();
    let json = api.serves::<GetTotal>().sends_event::<Payment>().to_json().unwrap();
    serde_json::from_str(&json).unwrap()
}

#[test]
fn asyncapi_document_describes_contracts() {
    let document = build_contract_document();
    let channels = &document["channels"];
    let list_messages = |channel: &str| {
        Vec::from_iter(
            channels[channel]["messages"].as_object().unwrap().keys().map(String::as_str),
        )
    };
    assert_eq!(list_messages("billing").len(), 2);
    assert_eq!(list_messages("shop.order.placed.billing"), ["order.placed"]);
    assert!(list_messages("billing.dlq").is_empty());
    let order = &channels["billing"]["messages"]["order.placed"];
    assert_eq!(order["x-version"], 2);
    assert_eq!(order["bindings"]["amqp"]["messageType"], "order.placed;version=2");
    assert_eq!(order["payload"]["$ref"], "#/components/schemas/Order");

    assert_eq!(document["operations"]["send.payment.received"]["action"], "send");
    assert_eq!(channels["payment.received"]["bindings"]["amqp"]["exchange"]["name"], "bank");
    let reply_path = document["operations"]["serve.GetTotal"]["reply"]["channel"]["$ref"].as_str();
    let reply_channel = document.pointer(&reply_path.unwrap()[1..]).unwrap();
    assert_eq!(reply_channel["messages"]["response"]["payload"]["type"], "integer");

    let unsubscribed =
        AsyncApi::new(&build_contract_topology(), "", "").receives_event::<Payment>().to_json();
    assert_eq!(unsubscribed, Err(ExportError::NoSubscription("payment.received".into())));
}

#[test]
#[ignore = "needs npm"]
fn asyncapi_document_matches_official_schema() {
    let validator = jsonschema::draft7::new(&load_asyncapi_schema()).unwrap();
    let mut document = build_asyncapi_document();
    for document in [&document, &build_contract_document()] {
        let errors = Vec::from_iter(validator.iter_errors(document).map(|error| error.to_string()));
        assert!(errors.is_empty(), "{errors:#?}");
    }
    document["channels"]["orders"]["bindings"]["amqp"]["is"] = "neither".into();
    assert!(!validator.is_valid(&document));
}

#[test]
fn asyncapi_references_resolve() {
    fn find_references(value: &Value) -> Vec<&str> {
        let members = value.as_object().into_iter().flat_map(|object| object.values());
        let inner = members.chain(value.as_array().into_iter().flatten()).flat_map(find_references);
        inner.chain(value["$ref"].as_str()).collect()
    }
    let document = build_asyncapi_document();
    assert!(find_references(&document).iter().all(|path| document.pointer(&path[1..]).is_some()));
    let payload = &document["channels"]["orders"]["messages"]["Order"]["payload"];
    assert_eq!(payload, &json!({ "$ref": "#/components/schemas/Order" }));
    assert_eq!(document["components"]["schemas"]["Order"]["properties"]["id"]["type"], "integer");
    assert_eq!(document["operations"]["receive.orders"]["action"], "receive");
    let misspelled =
        AsyncApi::new(&build_shop_topology(), "", "").payload::<Order>("order").to_json();
    assert_eq!(misspelled, Err(ExportError::NoSuchQueue("order".into())));
}

#[test]
fn definitions_round_trip_without_exclusive_queue() {
    let written = Definitions::new(&build_shop_topology()).to_json().unwrap();
    let read = Definitions::read(&written, "another").unwrap();
    assert_eq!(Definitions::new(&read).to_json().unwrap(), written);
    assert_eq!(read.declarations.len(), build_shop_topology().declarations.len() - 2);
    assert!(read.declarations.contains(&Declaration::DeadLetterQueue("orders.dlq".into())));
    assert!(written.contains("x-delivery-limit"));
    assert!(
        !Definitions::new(&read).for_rabbitmq(3).to_json().unwrap().contains("x-delivery-limit")
    );
}

#[test]
fn ambiguous_definitions_file_is_rejected() {
    let queue = |vhost| json!({ "name": "q", "vhost": vhost, "durable": true, "arguments": {} });
    let two_vhosts = json!({ "queues": [queue("a"), queue("b")] }).to_string();
    assert_eq!(Definitions::read(&two_vhosts, "a").unwrap().declarations.len(), 1);
    for (file, problem) in [
        (two_vhosts.as_str(), "virtual hosts"),
        (r#"{"asyncapi": "3.0.0"}"#, "none of"),
        (r#"{"bindings": [], "Queues": []}"#, "lower case"),
        (r#"{"queues": [{"name": "q", "Durable": false}]}"#, "as \"durable\""),
        (r#"{"queues": [{"name": "q", "autoDelete": true}]}"#, "as \"auto_delete\""),
        (r#"{"queues": [{"name": "q", "arguments": [1]}]}"#, "an object or []"),
        (r#"{"exchanges": [{"name": "x"}]}"#, "has no `type`"),
    ] {
        assert!(Definitions::read(file, "/").unwrap_err().to_string().contains(problem), "{file}");
    }
}

#[test]
fn mermaid_diagram_shows_routes_and_escapes_names() {
    let orders = Queue::quorum("a\"<b>").bind(Exchange::topic("shop"), "#");
    let topology =
        Router::<Blocking>::new().route(orders.retry(Retry::after_secs([1])), || {}).topology();
    let expected = r##"flowchart LR
    n0{{"shop"}}
    n1["a#34;#60;b#62;"]
    n2["a#34;#60;b#62;.dlq"]
    n3["a#34;#60;b#62;.retry.1s"]
    n1 -.->|"dead letters"| n2
    n3 -.->|"after 1s"| n1
    n0 -->|"#35;"| n1
    style n1 stroke-width:3px
"##;
    assert_eq!(mermaid(&topology.unwrap()), expected);
}

#[test]
fn exports_preserve_plugin_exchange_type() {
    let topology = build_sharded_topology();
    let definitions = Definitions::new(&topology).to_json().unwrap();
    let read = Definitions::read(&definitions, "/").unwrap();
    assert_eq!(read.declarations[0], topology.declarations[0]);
    let document = build_asyncapi_document();
    let exchange = &document["channels"]["shards.1.shard"]["bindings"]["amqp"]["exchange"];
    assert_eq!(exchange["x-type"], "x-consistent-hash");
    assert!(mermaid(&topology).contains("shards #40;x-consistent-hash#41;"));
}
