//! `topology diff` and `topology apply`.

use crate::fixture::{CliFixture, build_command, create_stdin, run_command};
use rabbitkit_sync::{
    Declaration, Exchange, HeaderMatch, Queue, Retry, Router, Topology, export::Definitions,
};
use rabbitkit_testkit::live::{Namespace, Node, Value, json, wait_until};
use std::time::Duration;

/// Builds a topology with every kind of declaration, and a name that needs escaping.
fn build_shop_topology() -> Topology {
    let shop = Exchange::topic("shop")
        .alternate(Exchange::fanout("strays"))
        .delay_steps([Duration::from_secs(5)]);
    let orders =
        Queue::quorum("orders").bind(shop.clone(), "order.*").retry(Retry::after_secs([1]));
    let rule = HeaderMatch::all().equals("tier", 1).present("urgent");
    let escaped = Queue::classic("a/b \"c\" <é>").bind_headers(Exchange::headers("sorted"), rule);
    Router::new()
        .route(orders, || {})
        .route(Queue::classic("mine").exclusive().bind(shop.clone(), "#"), || {})
        .declare(escaped.max_priority(5))
        .declare(Queue::stream("log").bind(Exchange::topic("amq.topic"), "#"))
        .declare(Exchange::direct("inner").internal().bind(shop, "x"))
        .topology()
        .unwrap()
}

/// Builds a topology with one queue that is bound to a plugin's exchange type.
fn build_sharded_topology() -> Topology {
    let shards = Exchange::plugin("shards", "x-consistent-hash").argument("hash-header", "account");
    let shard = Queue::classic("shard").discard_failures().bind(shards, "1");
    Router::new().declare(shard).topology().unwrap()
}

#[test]
#[ignore = "needs RabbitMQ"]
fn apply_creates_what_diff_finds_missing() {
    let fixture = CliFixture::empty();
    let file = Definitions::new(&build_shop_topology()).to_json().unwrap();
    let diff = || {
        run_command(
            fixture
                .build_command_with_management("topology diff --all -")
                .stdin(create_stdin(&file)),
        )
    };
    let before = diff().assert_exit(1, "").stdout;
    assert!(before.contains("missing queue \"orders.retry.1s\"\n"), "{before}");
    assert!(before.contains("missing binding \"shop\" -> queue \"orders\" with key \"order.*\"\n"));
    assert_eq!(fixture.namespace.queue("orders"), None);

    let saved_on_windows = format!("\u{feff}{}", file.replace('\n', "\r\n"));
    let applied =
        fixture.run_with_stdin("topology apply -", saved_on_windows).assert_success().stdout;
    assert_eq!(applied.lines().count(), before.lines().count());
    assert_eq!(diff().assert_success().stdout, "");
    assert!(
        !fixture
            .run_with_stdin("topology apply -", &file)
            .assert_success()
            .stdout
            .contains("created")
    );
    fixture
        .run_with_stdin("topology diff -", &file)
        .assert_exit(2, "bindings and extra queues were not compared");
}

#[test]
#[ignore = "needs RabbitMQ"]
fn drift_is_reported_and_apply_changes_nothing_that_exists() {
    let fixture = CliFixture::empty();
    let file = Definitions::new(&build_shop_topology()).to_json().unwrap();
    fixture.declare_queue("orders", json!({ "x-message-ttl": 60_000 }));
    fixture.declare_queue("orders.dlq", json!({}));
    fixture.declare_queue("theirs", json!({}));
    fixture.put_resource("exchanges", "inner", json!({ "type": "direct", "durable": true }));
    fixture
        .run_with_stdin("topology apply -", &file)
        .assert_exit(1, "cannot apply queue \"orders\"");
    let binding = ["bindings", fixture.namespace.name(), "e", "shop", "q", "orders"];
    fixture.namespace.management().post(&binding, json!({ "routing_key": "old.#" }));

    let diff = |line| {
        run_command(fixture.build_command_with_management(line).stdin(create_stdin(&file)))
            .assert_exit(1, "")
            .stdout
    };
    let drift = diff("topology diff -");
    let [inner, orders, extra] = Vec::from_iter(drift.lines())[..] else { panic!("{drift}") };
    assert!(inner.starts_with("different exchange \"inner\"") && inner.contains("internal"));
    assert!(orders.contains("type is \"classic\", and should be \"quorum\""));
    assert!(orders.contains("x-message-ttl is 60000, and should be unset"));
    assert_eq!(extra, "extra binding \"shop\" -> queue \"orders\" with key \"old.#\"");
    assert!(diff("topology diff --all -").ends_with("unlisted queue \"theirs\"\n"));
    assert!(
        fixture
            .run_with_stdin("topology diff -", &file)
            .assert_exit(1, "")
            .stdout
            .contains("different queue \"orders\"")
    );
}

#[test]
#[ignore = "needs RabbitMQ"]
fn definitions_round_trip_through_rabbitmqctl() {
    let node = Node::start();
    let mut topology = build_shop_topology();
    // rabbitmqctl has no way to read a void argument.
    for declaration in &mut topology.declarations {
        if let Declaration::Binding(binding) = declaration {
            binding.arguments.remove("urgent");
        }
    }
    let overview = node.management().get(&["overview"]).unwrap();
    let version = overview["rabbitmq_version"].as_str().unwrap()[..1].parse().unwrap();
    let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
    std::fs::write(&file, Definitions::new(&topology).for_rabbitmq(version).to_json().unwrap())
        .unwrap();
    node.ctl(&["import_definitions", file.path().to_str().unwrap()]);

    let diff = |file: &[u8]| {
        let mut diff = build_command("topology diff --all -");
        diff.env("AMQP_URL", node.url()).env("RABBITMQ_MANAGEMENT_URL", node.management_url());
        Some(run_command(diff.stdin(create_stdin(file))))
            .filter(|output| output.exit_code != Some(0))
            .map_or(Ok(()), Err)
    };
    wait_until("the import has finished", || diff(&std::fs::read(&file).unwrap()));
    diff(node.management().get(&["definitions"]).unwrap().to_string().as_bytes()).unwrap();
}

/// Returns the exchanges, queues and bindings of `fixture`, as the broker exports them.
fn export_definitions(fixture: &CliFixture) -> [Vec<String>; 3] {
    let definitions =
        fixture.namespace.management().get(&["definitions", fixture.namespace.name()]).unwrap();
    ["exchanges", "queues", "bindings"].map(|section| {
        let entries = definitions[section].as_array().unwrap();
        let normalize = |entry: &Value| {
            let mut entry = entry.clone();
            // A routing key that was missing at import is exported as missing or as "undefined".
            if section == "bindings"
                && entry.get("routing_key").is_none_or(|key| key == "undefined")
            {
                entry["routing_key"] = json!("");
            }
            entry.to_string()
        };
        let mut entries = Vec::from_iter(entries.iter().map(normalize));
        entries.sort();
        entries
    })
}

#[test]
#[ignore = "needs RabbitMQ"]
fn sparse_definitions_and_plugin_exchanges_apply_as_rabbitmqctl_imports_them() {
    let node = Node::builder().plugin("rabbitmq_consistent_hash_exchange").start();
    let imported = CliFixture::with_namespace(Namespace::on(&node));
    let applied = CliFixture::with_namespace(Namespace::on(&node));
    let vhost = imported.namespace.name();
    let bind = |source, destination| json!({ "vhost": vhost, "source": source, "destination": destination, "destination_type": "queue" });
    let mut weighted = bind("hashed", "bare");
    weighted["routing_key"] = json!("2");
    weighted["arguments"] = json!([]);
    let definitions = json!({
        "exchanges": [
            { "vhost": vhost, "name": "hashed", "type": "x-consistent-hash" },
            { "vhost": vhost, "name": "all", "type": "fanout", "durable": false, "arguments": [] },
            { "vhost": vhost, "name": "amq.topic" },
        ],
        "queues": [
            { "vhost": vhost, "name": "bare" },
            { "vhost": vhost, "name": "listed", "arguments": [], "comment": "ignored" },
            { "vhost": vhost, "name": "amq.gen-skipped", "durable": true, "arguments": {} },
        ],
        "bindings": [weighted, bind("all", "listed")],
    });
    let mut importable = definitions.clone();
    // RabbitMQ 3 lacks these defaults of version 4.
    if imported.is_rabbitmq_3() {
        let sections = importable.as_object_mut().unwrap().values_mut();
        for entry in sections.flat_map(|section| section.as_array_mut().unwrap()) {
            let entry = entry.as_object_mut().unwrap();
            entry.entry("durable").or_insert(json!(true));
            entry.entry("auto_delete").or_insert(json!(false));
            entry.entry("arguments").or_insert(json!({}));
        }
    }
    let definitions = definitions.to_string();
    let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
    std::fs::write(&file, importable.to_string()).unwrap();
    node.ctl(&["import_definitions", file.path().to_str().unwrap()]);
    applied.run_with_stdin("topology apply -", &definitions).assert_success();
    wait_until("the import has finished", || export_definitions(&imported)[2].len() == 2);
    assert_eq!(export_definitions(&applied), export_definitions(&imported));

    let diff_against = |fixture: &CliFixture, definitions: &str| {
        let mut command = fixture.build_command("topology diff -");
        run_command(
            command
                .env("RABBITMQ_MANAGEMENT_URL", node.management_url())
                .stdin(create_stdin(definitions)),
        )
    };
    diff_against(&imported, &definitions).assert_success();
    let diff = |definitions: &str| diff_against(&applied, definitions);
    diff(&definitions).assert_success();
    let exported = Definitions::new(&build_sharded_topology()).to_json().unwrap();
    assert!(diff(&exported).assert_exit(1, "").stdout.contains("missing exchange \"shards\""));
    applied.run_with_stdin("topology apply -", &exported).assert_success();
    diff(&exported).assert_success();
    let drift = diff(&exported.replace("x-consistent-hash", "x-random")).assert_exit(1, "").stdout;
    assert!(drift.contains(r#"type is "x-consistent-hash", and should be "x-random""#), "{drift}");
}
