//! Celery tasks, in memory and against a real Celery client and worker.

use crate::{
    contracts::SignOnly,
    extractors::{assert_each_contains, wait_for_dead_letter_errors},
    header_dispatch::create_python_command,
};
use rabbitkit_conformance::*;
use rabbitkit_core::{Async, Blocking, FieldValue};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::{
    process::{Child, Stdio},
    time::{Duration, SystemTime},
};

test_all_drivers!(args_and_kwargs_bind_to_fields, invalid_task_is_dead_lettered_with_its_cause,);

test_live_drivers!(tasks_of_a_celery_client_are_handled, celery_worker_runs_sent_tasks);

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
struct Add {
    x: i64,
    #[serde(default)]
    y: i64,
}

impl CeleryTask for Add {
    const NAME: &str = "tasks.add";
}

fn create_queue() -> Queue {
    Queue::classic("celery").celery_compatible()
}

/// Creates a task as another client would, with only the required headers.
fn create_raw_task(name: &str, body: Value) -> Outgoing {
    Outgoing::new("", "celery", Json(body)).header("task", name).header("id", "1")
}

/// Returns the time at `offset` after the start of the test broker's clock, 2030-01-01.
fn get_virtual_time(offset: Duration) -> SystemTime {
    SystemTime::UNIX_EPOCH + secs(1_893_456_000) + offset
}

fn args_and_kwargs_bind_to_fields<H: TestHarness>(mut harness: H) {
    #[derive(Deserialize, Serialize)]
    struct Negate(i64);
    #[derive(Deserialize, Serialize)]
    struct Multiply(i64, i64);
    #[derive(Deserialize, Serialize)]
    struct Ping;

    impl CeleryTask for Negate {
        const NAME: &str = "tasks.negate";
    }
    impl CeleryTask for Multiply {
        const NAME: &str = "tasks.multiply";
    }
    impl CeleryTask for Ping {
        const NAME: &str = "tasks.ping";
    }

    let results = Recorder::new();
    let router = Router::new()
        .task(create_queue(), results.create_handler(|Task(Add { x, y })| x * 10 + y))
        .task(create_queue(), results.create_handler(|Task(Negate(x))| -x))
        .task(create_queue(), results.create_handler(|Task(Multiply(x, y))| x * y))
        .task(create_queue(), results.create_handler(|Task(Ping)| 0));
    harness.start(router);
    harness.send(create_raw_task("tasks.add", json!([[1, 2], {}, { "chain": [] }])));
    harness.send(create_raw_task("tasks.add", json!([[3], { "y": 4 }, null])));
    harness.send(create_raw_task("tasks.add", json!([null, { "x": 5 }, {}])));
    harness.send(Outgoing::task(&Add { x: 6, y: 7 }));
    harness.send(Outgoing::task(&Negate(8)));
    harness.send(Outgoing::task(&Multiply(3, 3)));
    harness.send(Outgoing::task(&Ping));
    assert_eq!(harness.wait_for_entries(&results, 7), [12, 34, 50, 67, -8, 9, 0]);
}

fn invalid_task_is_dead_lettered_with_its_cause<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    harness.start(
        Router::new().task(create_queue(), received.create_handler(|Task(add): Task<Add>| add)),
    );
    let create_add = |args, kwargs| create_raw_task("tasks.add", json!([args, kwargs, {}]));
    let create_valid_add = || create_add(json!([1]), json!({}));
    let cases = [
        (create_add(json!([]), json!({})), "missing field `x`"),
        (create_add(json!([1, 2, 3]), json!({})), "args[2]: the task has no such parameter"),
        (create_add(json!([1]), json!({ "z": 1 })), r#"kwargs["z"]: the task has no such"#),
        (create_add(json!([1]), json!({ "x": 1 })), "duplicate field `x`"),
        (create_add(json!([1, "2"]), json!({})), "args[1]: invalid type: string"),
        (create_raw_task("tasks.add", json!([[1], {}, { "chord": {} }])), "`chord` set"),
        (create_valid_add().header("eta", "tomorrow"), r#"header "eta" must be an ISO 8601 time"#),
        (create_valid_add().header("expires", "2020-01-01T00:00:00"), "expired at 2020-01-01"),
        (create_valid_add().message_type("tasks.other"), r#"has type "tasks.other""#),
        (create_raw_task("tasks.other", json!([])), r#"header "task" is "tasks.other""#),
        (Outgoing::new("", "celery", Json(json!({ "task": "tasks.add" }))), r#""task" is absent"#),
    ];
    let (tasks, errors): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    for task in tasks {
        harness.send(task);
    }
    assert_each_contains(
        &wait_for_dead_letter_errors(&mut harness, "celery", errors.len()),
        &errors,
    );
    assert_eq!(received.count(), 0);
}

#[test]
fn signed_task_waits_for_its_eta_without_using_a_retry_or_blocking_the_queue() {
    let mut harness = InMemoryHarness::<Async>::default();
    let (attempts, recorder) = Recorder::pair();
    let fail_once = move |Task(Add { x, .. }), Attempt(attempt)| {
        recorder.push((x, attempt));
        finish_now(if x == 1 && attempt == 1 { Err(Failure::transient("busy")) } else { Ok(()) })
    };
    let schedule = |Json((x, delay)): Json<(i64, u64)>| {
        finish_with_value(Outgoing::task(&Add { x, y: 0 }).task_eta(get_virtual_time(secs(delay))))
    };
    let worker = Router::new()
        .task(create_queue(), fail_once)
        .layer((CircuitBreaker::new(2, secs(200)), Dedup::new(MemoryStore::new())))
        .transform(Signing::new([1; 32]).unwrap().max_age(secs(30)));
    let scheduler = Router::new().route(Queue::classic("schedule"), schedule).transform(SignOnly);
    harness.start(Router::new().merge(worker).merge(scheduler));
    harness.publish("", "schedule", Json((1, 675)));
    harness.advance_time(secs(15));
    harness.publish("", "schedule", Json((2, 0)));
    assert_eq!(attempts.entries(), [(2, 1)]);
    harness.advance_time(secs(659));
    assert_eq!(attempts.entries(), [(2, 1)]);
    harness.advance_time(secs(4));
    assert_eq!(attempts.entries(), [(2, 1), (1, 1), (1, 2)]);
    assert_eq!(harness.get_depth("celery.dlq"), 0);
}

#[test]
fn eta_is_read_in_each_format_and_expires_applies_while_waiting() {
    let mut harness = InMemoryHarness::<Blocking>::default();
    let received = Recorder::new();
    harness.start(
        Router::new().task(create_queue(), received.create_handler(|Task(Add { x, .. })| x)),
    );
    let create_task = |x| Outgoing::task(&Add { x, y: 0 });
    harness.send(create_task(0).header("eta", FieldValue::Void));
    for eta in ["2030-01-01T05:30:20.000001+05:30", "2030-01-01T00:00:20Z", "2030-01-01T00:00:20"] {
        harness.send(create_task(1).header("eta", eta));
    }
    let expiring = create_task(2).task_eta(get_virtual_time(secs(20)));
    harness.send(expiring.task_expires(get_virtual_time(secs(5))));
    harness.advance_time(secs(19));
    assert_eq!(received.entries(), [0]);
    harness.advance_time(secs(3));
    assert_eq!(received.entries(), [0, 1, 1, 1]);
    assert_each_contains(&wait_for_dead_letter_errors(&mut harness, "celery", 1), &["expired at"]);
}

#[test]
fn future_task_is_dead_lettered_by_a_route_without_retry_queues() {
    let mut harness = InMemoryHarness::<Blocking>::default();
    harness.start(Router::new().task(create_queue().retry(Retry::none()), |_: Task<Add>| ()));
    harness.send(Outgoing::task(&Add { x: 1, y: 0 }).task_eta(get_virtual_time(secs(20))));
    assert_each_contains(
        &wait_for_dead_letter_errors(&mut harness, "celery", 1),
        &["not due until 2030-01-01T00:00:20Z"],
    );
}

#[test]
fn batch_has_only_due_tasks() {
    let mut harness = InMemoryHarness::<Blocking>::default();
    let (batches, recorder) = Recorder::pair();
    let store = move |tasks: Vec<Task<Add>>| {
        recorder.push(Vec::from_iter(tasks.iter().map(|Task(add)| add.x)));
    };
    harness.start(Router::new().route_batch(create_queue(), Batching::new(3, secs(1)), store));
    let create_task = |x| Outgoing::task(&Add { x, y: 0 });
    let later = create_task(2).task_eta(get_virtual_time(secs(20)));
    harness.broker().publish_all([create_task(1), later, create_task(3)]);
    assert_eq!(harness.wait_for_entries(&batches, 2), [vec![1, 3], vec![2]]);
}

/// A running `celery_peer.py`, which is killed on drop.
struct CeleryPeer(Child);

impl CeleryPeer {
    fn start<D: Driver>(harness: &LiveHarness<D>, mode: &str) -> Self {
        let mut command =
            create_python_command("celery_peer.py", &[&harness.namespace.url(), mode]);
        Self(command.stdout(Stdio::piped()).spawn().unwrap())
    }
}

impl Drop for CeleryPeer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn tasks_of_a_celery_client_are_handled<D: Driver>(mut harness: LiveHarness<D>) {
    #[derive(Deserialize, Serialize)]
    struct Describe(String, String, String, Vec<u8>);

    impl CeleryTask for Describe {
        const NAME: &str = "tasks.describe";
    }

    let (started, recorder) = Recorder::pair();
    let add = move |Task(Add { x, y }), request: TaskRequest, Attempt(attempt)| {
        recorder.push((x, attempt, request.retry_count()));
        finish_with_value(match x.checked_add(y) {
            Some(sum) => request.reply(sum),
            None => request.reply_error("overflow"),
        })
    };
    let describe =
        |Task(task): Task<Describe>, request: TaskRequest| finish_with_value(request.reply(task));
    let queue = create_queue().retry(Retry::after([millis(100)]));
    let router = Router::new().task(queue.clone(), add).task(queue, describe);
    harness.start(router.layer(Dedup::new(MemoryStore::new())));

    // The client exits within the timeouts of its results.
    let mut client = CeleryPeer::start(&harness, "send");
    let results: Value = serde_json::from_reader(client.0.stdout.take().unwrap()).unwrap();
    let description = json!([
        "00000000-0000-0000-0000-000000000007",
        "1.10",
        "2030-01-02T03:04:05+00:00",
        [255, 0]
    ]);
    assert_eq!(results, json!([3, 7, 11, 15, description, "RuntimeError('overflow')"]));
    let mut started = started.entries();
    started.sort();
    let expected = [(-3, 1), (-1, 0), (1, 0), (3, 0), (5, 0), (7, 0), (1 << 62, 0)];
    assert_eq!(started, expected.map(|(x, retry_count)| (x, 1, retry_count)));
    assert_each_contains(
        &wait_for_dead_letter_errors(&mut harness, "celery", 6),
        &[
            "`chain` set",
            "`callbacks` set",
            "`errbacks` set",
            "application/x-python-serialize",
            "args[2]",
            "tasks.unknown",
        ],
    );
}

fn celery_worker_runs_sent_tasks<D: Driver>(mut harness: LiveHarness<D>) {
    #[derive(Serialize)]
    struct Forward {
        x: i64,
        y: i64,
    }
    #[derive(Serialize)]
    struct ForwardWithDefault(i64);
    /// The task id, the sum, and whether the task ran before its `eta`.
    #[derive(Clone, Debug, Deserialize, PartialEq)]
    struct Report(String, i64, bool);

    impl CeleryTask for Forward {
        const NAME: &str = "tasks.forward";
        const QUEUE: &str = "python";
    }
    impl CeleryTask for ForwardWithDefault {
        const NAME: &str = "tasks.forward";
    }
    impl CeleryTask for Report {
        const NAME: &str = "tasks.report";
    }

    // Celery declares `python` first, and `celery` second.
    let _worker = CeleryPeer::start(&harness, "work");
    let reports = Recorder::new();
    let create_router = || {
        let record = reports.create_handler(|Task(report): Task<Report>| report);
        Router::new().task(create_queue(), record)
    };
    harness.start(create_router());
    harness.wait_until("the worker consumes", |harness| {
        harness.admin().get_queue_counts("python").is_some_and(|(_, consumers)| consumers == 1)
    });
    harness.start(create_router().declare(Queue::classic("python").celery_compatible()));

    let now = SystemTime::now();
    let tasks = [
        Outgoing::task(&Forward { x: 0, y: 0 }).task_expires(now - secs(1)),
        Outgoing::task(&Forward { x: 1, y: 2 }),
        Outgoing::task_for_queue("python", &ForwardWithDefault(3)).message_id("chosen-id"),
        Outgoing::task(&Forward { x: 4, y: 5 })
            .task_eta(now + millis(500))
            .task_expires(now + secs(600)),
    ];
    for task in tasks {
        D::send(&harness.publisher(), task).unwrap();
    }
    let reports = harness.wait_for_entries(&reports, 3);
    let outcomes = Vec::from_iter(reports.iter().map(|Report(_, sum, is_early)| (*sum, *is_early)));
    assert_eq!(outcomes, [(3, false), (103, false), (9, false)]);
    assert_eq!((reports[0].0.len(), &*reports[1].0), (36, "chosen-id"));
    assert_ne!(reports[0].0, reports[2].0);
}

#[test]
fn task_at_the_delivery_limit_of_a_quorum_queue_is_dead_lettered() {
    let mut harness = InMemoryHarness::<Blocking>::default();
    let queue = Queue::quorum("celery").celery_compatible().ack(AckPolicy::RequeueOnError);
    let fail = |_: Task<Add>| finish_now(Err(Failure::transient("unavailable")));
    harness.start(Router::new().task(queue, fail));
    harness.send(Outgoing::task(&Add { x: 1, y: 0 }));
    harness.advance_time(secs(900));
    assert_eq!(harness.get_depth("celery.dlq"), 1);
}
