//! Dispatch on a header, as Spring AMQP and the CloudEvents SDKs need it.

use crate::extractors::{assert_each_contains, wait_for_dead_letter_errors};
use rabbitkit_conformance::*;
use rabbitkit_core::{Blocking, FieldValue, Transform, TransformMessage};
use serde_json::{Value, json};
use std::process::Command;

test_all_drivers!(
    header_selects_the_handler,
    cloud_event_type_is_read_with_every_prefix,
    retry_returns_to_the_same_handler,
);

/// Returns the command that runs the Python script `name` of this directory with `arguments`.
pub fn create_python_command(name: &str, arguments: &[&str]) -> Command {
    const PYTHON: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../python");
    // The first run installs the packages, which must not count toward a test's timeouts.
    assert!(Command::new(PYTHON).args(["-c", ""]).status().unwrap().success());
    let mut command = Command::new(PYTHON);
    // `-P` keeps this directory out of the module search path.
    command.args(["-P", &format!("{}/tests/suite/{name}", env!("CARGO_MANIFEST_DIR"))]);
    command.args(arguments);
    command
}

fn create_message(name: &str, value: impl Into<FieldValue>) -> Outgoing {
    Outgoing::new("", "q", "").header(name, value)
}

fn header_selects_the_handler<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let record = |label: &'static str| received.create_handler(move |_: Message| label);
    let handlers = Handlers::new()
        .header("__TypeId__", "com.example.Order", record("order"))
        .header("__TypeId__", "com.example.Refund", record("refund"))
        .header("level", "7", record("level"))
        .header("urgent", "true", record("urgent"));
    harness.start(Router::new().dispatch(Queue::quorum("q"), handlers));
    harness.send(create_message("__TypeId__", "com.example.Refund"));
    harness.send(create_message("__TypeId__", b"com.example.Order".to_vec()));
    harness.send(create_message("__typeid__", "com.example.Order"));
    harness.send(create_message("__TypeId__", "com.example.Refund").header("__TYPEID__", "other"));
    harness.send(create_message("level", 7_i8));
    harness.send(create_message("urgent", true));
    harness.send(create_message("__TypeId__", "com.example.order"));
    harness.send(create_message("__ContentTypeId__", "com.example.Order"));
    assert_eq!(
        harness.wait_for_entries(&received, 6),
        ["refund", "order", "order", "refund", "level", "urgent"]
    );
    assert_each_contains(
        &wait_for_dead_letter_errors(&mut harness, "q", 2),
        &[
            r#"; header "__TypeId__" is "com.example.order"; header "level" is absent"#,
            r#"header "__TypeId__" is absent"#,
        ],
    );
}

/// Returns a router that records the id and the data of each `com.example.created` event.
fn create_cloud_event_router<M: HandlerMode>(received: &Recorder<(String, Value)>) -> Router<M> {
    let record = received.create_handler(|(message, Json(data)): (Message, Json<Value>)| {
        (message.cloud_event_attribute("id").unwrap(), data)
    });
    Router::new()
        .dispatch(Queue::quorum("q"), Handlers::new().cloud_event("com.example.created", record))
}

fn cloud_event_type_is_read_with_every_prefix<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    harness.start(create_cloud_event_router(&received));
    let prefixes = ["cloudEvents_", "cloudEvents:", "cloudevents:", "ce-", "Ce-", "ce_"];
    for prefix in prefixes {
        let event = Outgoing::new("", "q", Json(7)).header(format!("{prefix}id"), prefix);
        harness.send(event.header(format!("{prefix}type"), "com.example.created"));
    }
    harness.send(create_message("cloudEvents_type", "com.example.deleted"));
    assert_eq!(
        harness.wait_for_entries(&received, prefixes.len()),
        prefixes.map(|prefix| (prefix.to_owned(), json!(7)))
    );
    assert_each_contains(
        &wait_for_dead_letter_errors(&mut harness, "q", 1),
        &[r#"CloudEvents type is "com.example.deleted""#],
    );
}

#[test]
#[ignore = "needs RabbitMQ"]
fn events_of_the_python_sdk_are_dispatched() {
    let mut harness = LiveHarness::<SyncDriver>::default();
    let received = Recorder::new();
    harness.start(create_cloud_event_router(&received));
    let mut command = create_python_command("cloud_events_peer.py", &[&harness.namespace.url()]);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(
        harness.wait_for_entries(&received, 2),
        ["amqp", "rabbitmq"].map(|id| (id.to_owned(), json!({ "id": 7 })))
    );
}

fn retry_returns_to_the_same_handler<H: TestHarness>(mut harness: H) {
    let (attempts, recorder) = Recorder::pair();
    let fail_once = move |Attempt(attempt)| {
        recorder.push(attempt);
        finish_now(if attempt == 1 { Err(Failure::transient("unavailable")) } else { Ok(()) })
    };
    let queue = Queue::quorum("q").retry(Retry::after([millis(20)]));
    harness.start(Router::new().dispatch(queue, Handlers::new().header("kind", "a", fail_once)));
    harness.send(create_message("kind", "a"));
    assert_eq!(harness.wait_for_entries(&attempts, 2), [1, 2]);
}

#[test]
fn repeated_header_selector_is_rejected_at_start() {
    for handlers in [
        Handlers::new().header("Kind", "a", || ()).header("kind", "a", || ()),
        Handlers::new().cloud_event("a", || ()).cloud_event("a", || ()),
    ] {
        let router = Router::<Blocking>::new().dispatch(Queue::quorum("q"), handlers);
        let error = router.topology().unwrap_err().to_string();
        assert!(error.contains("is unreachable"), "{error}");
    }
}

#[test]
fn signature_that_covers_the_header_detects_a_changed_selector() {
    let received = Recorder::new();
    let record = |label: &'static str| received.create_handler(move |_: Message| label);
    let handlers =
        Handlers::new().header("kind", "a", record("a")).header("kind", "b", record("b"));
    let signing = Signing::new([1; 32]).unwrap().cover_headers(["kind"]);
    let router = Router::new().dispatch(Queue::quorum("q"), handlers).transform(signing);
    let mut harness = InMemoryHarness::<Blocking>::default();
    harness.start(router);
    let publisher = harness.broker().publisher::<rabbitkit_sync::Publisher>();
    publisher.send(create_message("kind", "a")).unwrap();
    publisher.transform(SetKind).send(create_message("kind", "a")).unwrap();
    let dead_letters = harness.wait_for_dead_letters("q", 1);
    assert_eq!(dead_letters[0].error_type.as_deref(), Some("SignatureError"));
    assert_eq!(harness.wait_for_entries(&received, 1), ["a"]);
}

/// Changes the header `kind` after the message is signed.
struct SetKind;

impl Transform for SetKind {
    fn apply(&self, message: &mut TransformMessage) -> Outcome {
        message.properties.headers.insert("kind", "b");
        Ok(())
    }

    fn undo(&self, _: &mut TransformMessage) -> Outcome {
        Ok(())
    }
}
