//! Handlers' own error types, and their classification.

use anyhow::{Context as _, anyhow, bail};
use rabbitkit_conformance::*;
use rabbitkit_core::{Acker, Async, Blocking, IntoOutcome};
use rabbitkit_testkit::TestBroker;
use std::{error::Error as StdError, io, num::ParseIntError};

test_all_drivers!(
    classified_errors_are_dead_lettered_or_retried,
    classification_applies_to_each_message_of_a_batch,
    classification_applies_to_manual_failures,
);

#[derive(Debug, thiserror::Error)]
enum OrderError {
    #[error("the order is out of stock")]
    OutOfStock,
    #[error("the warehouse is busy")]
    Busy,
    #[error("invalid quantity")]
    Quantity(#[from] ParseIntError),
}

fn classify_order_error(error: &OrderError) -> Option<FailureKind> {
    match error {
        OrderError::OutOfStock => Some(FailureKind::Permanent),
        OrderError::Busy => Some(FailureKind::Transient),
        OrderError::Quantity(_) => None,
    }
}

fn add_rules<M: 'static>(router: Router<M>) -> Router<M> {
    router
        .classify_error::<ParseIntError>(FailureKind::Permanent)
        .classify_error_with(classify_order_error)
}

fn create_parse_error() -> ParseIntError {
    "x".parse::<u32>().unwrap_err()
}

fn create_queue() -> Queue {
    Queue::classic("q").retry(Retry::after([millis(20)]))
}

/// Returns the first failure of the route `q` of `router`, for a message that is not a number.
#[track_caller]
fn get_first_failure<M: 'static>(router: Router<M>) -> Failure {
    let mut broker = TestBroker::start(router);
    broker.publish("", "q", "x");
    broker.failures("q").remove(0)
}

/// Returns the kind that [`add_rules`] gives to the failure of `create_failure`.
#[track_caller]
fn get_classified_kind(create_failure: fn() -> Failure) -> FailureKind {
    let handler = move || Outcome::Err(create_failure());
    get_first_failure(add_rules(Router::<Blocking>::new().route(create_queue(), handler))).kind()
}

fn classified_errors_are_dead_lettered_or_retried<H: TestHarness>(mut harness: H) {
    fn reserve(order: &str) -> anyhow::Result<()> {
        match order {
            "stock" => bail!(OrderError::OutOfStock),
            "busy" => Err(OrderError::Busy).context("cannot reserve"),
            "text" => bail!("no warehouse responds"),
            _ => order.parse::<u32>().map(drop).context("cannot read the order"),
        }
    }
    let router = Router::new()
        .route(create_queue(), |order: String| finish_with_value(reserve(&order)))
        .layer(Dedup::new(MemoryStore::new()));
    harness.start(add_rules(router));
    for order in ["stock", "busy", "text", "seven", "7"] {
        harness.publish("", "q", order);
    }
    let letters = harness.wait_for_dead_letters("q", 4);
    let mut errors: Vec<_> = (letters.iter())
        .map(|letter| {
            let category = letter.message.header("x-rabbitkit-error-category").unwrap();
            format!("{}: {}", category.as_str().unwrap(), letter.error.as_ref().unwrap())
        })
        .collect();
    errors.sort();
    assert_eq!(
        errors,
        [
            "permanent: cannot read the order: invalid digit found in string",
            "permanent: the order is out of stock",
            "transient: cannot reserve: the warehouse is busy",
            "transient: no warehouse responds",
        ]
    );
}

fn classification_applies_to_each_message_of_a_batch<H: TestHarness>(mut harness: H) {
    let handler = |orders: Vec<(String, Attempt)>| {
        let reserve = |(order, Attempt(attempt)): (String, Attempt)| match (&*order, attempt) {
            ("stock", _) => Err(OrderError::OutOfStock.into()),
            ("busy", 1) => Err(OrderError::Busy.into()),
            _ => Ok(()),
        };
        BatchOutcomes(orders.into_iter().map(reserve).collect())
    };
    let settled = Recorder::new();
    let router = Router::new().route_batch(create_queue(), Batching::new(2, millis(50)), handler);
    harness.start(add_rules(router).observe(settled.create_observer()));
    harness.publish("", "q", "stock");
    harness.publish("", "q", "busy");
    let mut settlements = harness.wait_for_entries(&settled, 3);
    settlements.sort_by_key(|settlement| settlement.as_str());
    assert_eq!(settlements, [Settlement::Ack, Settlement::DeadLetter, Settlement::Retry]);
}

fn classification_applies_to_manual_failures<H: TestHarness>(mut harness: H) {
    let handler = |acker: Acker<H::Mode>| {
        finish_after(async { Ok(H::Mode::fail(acker, OrderError::OutOfStock.into()).await?) })
    };
    let settled = Recorder::new();
    let router = add_rules(Router::new().route(create_queue(), handler));
    harness.start(router.observe(settled.create_observer()));
    harness.publish("", "q", "");
    assert_eq!(harness.wait_for_entries(&settled, 1), [Settlement::DeadLetter]);
}

#[test]
fn functions_return_their_own_error_types() {
    fn with_enum(text: String) -> Result<Reply<String>, OrderError> {
        Ok(Reply(text.parse::<u32>()?.to_string()))
    }
    async fn with_anyhow(text: String) -> anyhow::Result<()> {
        text.parse::<u32>()?;
        Ok(())
    }
    fn with_box(text: String) -> Result<(), Box<dyn StdError + Send + Sync>> {
        text.parse::<u32>()?;
        Ok(())
    }
    let blocking = Router::<Blocking>::new;
    let failures = [
        get_first_failure(blocking().route(create_queue(), with_enum)),
        get_first_failure(Router::<Async>::new().route(create_queue(), with_anyhow)),
        get_first_failure(blocking().route(create_queue(), with_box)),
    ];
    assert!(failures[0].error_type().ends_with("OrderError"));
    for failure in failures {
        assert_eq!(failure.kind(), FailureKind::Transient);
        assert_eq!(failure.downcast_ref(), Some(&create_parse_error()));
    }
}

#[test]
fn batch_handlers_return_their_own_error_types() {
    fn each(texts: Vec<String>) -> Vec<Result<(), ParseIntError>> {
        texts.iter().map(|text| text.parse::<u32>().map(drop)).collect()
    }
    async fn whole(texts: Vec<String>) -> anyhow::Result<()> {
        bail!("cannot store {} rows", texts.len())
    }
    let batching = Batching::new(1, secs(1));
    let router = Router::<Blocking>::new().route_batch(create_queue(), batching, each);
    assert_eq!(get_first_failure(add_rules(router)).kind(), FailureKind::Permanent);
    let router = Router::<Async>::new().route_batch(create_queue(), batching, whole);
    assert_eq!(get_first_failure(router).to_string(), "cannot store 1 rows");
}

#[test]
fn closures_without_annotations_infer_failure() {
    let blocking = Router::<Blocking>::new;
    let asynchronous = Router::<Async>::new;
    let batching = Batching::new(1, secs(1));
    let failures = [
        get_first_failure(blocking().route(create_queue(), |text: String| {
            text.parse::<u32>()?;
            Ok(())
        })),
        get_first_failure(blocking().dispatch(
            create_queue(),
            Handlers::new().otherwise(|text: String| Ok(Reply(Json(text.parse::<u32>()?)))),
        )),
        get_first_failure(asynchronous().route(create_queue(), async |text: String| {
            text.parse::<u32>()?;
            Ok(())
        })),
        get_first_failure(asynchronous().route(create_queue(), |text: String| async move {
            text.parse::<u32>().map(drop).map_err(Into::into)
        })),
        get_first_failure(blocking().route_batch(
            create_queue(),
            batching,
            |texts: Vec<String>| {
                texts[0].parse::<u32>()?;
                Ok(vec![Ok(())])
            },
        )),
    ];
    for failure in failures {
        assert!(failure.error_type().ends_with("ParseIntError"), "{failure:?}");
    }
}

#[test]
fn closure_with_bail_infers_anyhow() {
    let handler = |text: String| {
        if text == "x" {
            bail!("unknown order {text}");
        }
        text.parse::<u32>()?;
        Ok(())
    };
    let failure = get_first_failure(Router::<Blocking>::new().route(create_queue(), handler));
    assert_eq!(failure.to_string(), "unknown order x");
}

#[test]
fn hooks_return_their_own_error_types() {
    fn migrate() -> anyhow::Result<()> {
        bail!("no database")
    }
    fn run_hook<R: IntoOutcome>(hook: impl FnOnce() -> R) -> Outcome {
        hook().into_outcome()
    }
    let builder = rabbitkit_sync::SyncBroker::builder(Config::default());
    let error = builder.on_startup(secs(60), migrate).start(Router::new()).unwrap_err();
    assert!(matches!(error, Error::Hook { cause, .. } if cause == "no database"));
    let outcome = run_hook(|| {
        "x".parse::<u32>()?;
        Ok(())
    });
    assert!(outcome.unwrap_err().error_type().ends_with("ParseIntError"));
}

#[test]
fn rule_matches_through_wrappers() {
    let failures: [fn() -> Failure; 7] = [
        || anyhow::Error::new(create_parse_error()).into(),
        || anyhow::Error::new(create_parse_error()).context("first").context("second").into(),
        || anyhow!("no rows").context(OrderError::OutOfStock).into(),
        || anyhow::Error::from_boxed(create_parse_error().into()).into(),
        || OrderError::Quantity(create_parse_error()).into(),
        || io::Error::other(create_parse_error()).into(),
        || anyhow::Error::from(Failure::from(create_parse_error())).context("outer").into(),
    ];
    for (index, create_failure) in failures.into_iter().enumerate() {
        assert_eq!(get_classified_kind(create_failure), FailureKind::Permanent, "case {index}");
    }
}

#[test]
fn explicit_kind_and_outer_error_take_precedence() {
    let failures: [fn() -> Failure; 4] = [
        || Failure::transient(create_parse_error()),
        || Failure::from(create_parse_error()).retry_after(secs(1)),
        || anyhow!(Failure::transient(create_parse_error())).into(),
        || anyhow::Error::new(create_parse_error()).context(OrderError::Busy).into(),
    ];
    for (index, create_failure) in failures.into_iter().enumerate() {
        assert_eq!(get_classified_kind(create_failure), FailureKind::Transient, "case {index}");
    }
}

#[test]
fn merged_router_rule_takes_precedence() {
    let create_inner = || {
        Router::<Blocking>::new()
            .route(create_queue(), |text: String| text.parse::<u32>().map(drop))
    };
    let get_kind = |inner| get_first_failure(add_rules(Router::new().merge(inner))).kind();
    assert_eq!(get_kind(create_inner()), FailureKind::Permanent);
    let overriding = create_inner().classify_error::<ParseIntError>(FailureKind::Transient);
    assert_eq!(get_kind(overriding), FailureKind::Transient);
}

#[test]
fn middleware_sees_and_returns_classified_failures() {
    struct RecordKind(Recorder<FailureKind>);

    impl Middleware for RecordKind {
        async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
            self.0.push(next.run(cx).await.unwrap_err().kind());
            Err(create_parse_error().into())
        }
    }

    let kinds = Recorder::new();
    let router = Router::<Blocking>::new()
        .route(create_queue(), || Err::<(), _>(OrderError::OutOfStock))
        .layer(RecordKind(kinds.clone()));
    assert_eq!(get_first_failure(add_rules(router)).kind(), FailureKind::Permanent);
    assert_eq!(kinds.entries(), [FailureKind::Permanent]);
}

#[test]
fn panicking_rule_dead_letters_the_message() {
    let router = Router::<Blocking>::new()
        .route(create_queue(), || Err::<(), _>(OrderError::Busy))
        .classify_error_with(|_: &OrderError| -> FailureKind { panic!("broken rule") });
    assert_eq!(
        format!("{:?}", get_first_failure(router)),
        r#"permanent Panic: "panicked: broken rule""#
    );
}

#[test]
fn explicit_failure_keeps_type_and_sources() {
    let create_error = || OrderError::Quantity(create_parse_error());
    let failures = [
        Failure::permanent(create_error()),
        Failure::permanent(anyhow!(create_error())),
        Failure::permanent(Box::<dyn StdError + Send + Sync>::from(create_error())),
        Failure::permanent(Failure::from(create_error())),
    ];
    assert!(failures[0].error_type().ends_with("OrderError"));
    for failure in failures {
        assert_eq!(failure.kind(), FailureKind::Permanent);
        assert_eq!(failure.to_string(), "invalid quantity: invalid digit found in string");
        assert!(matches!(failure.downcast_ref(), Some(OrderError::Quantity(_))));
        assert_eq!(failure.downcast_ref(), Some(&create_parse_error()));
    }
}

#[test]
fn explicit_failure_accepts_text() {
    let text = String::from("denied");
    let failures = [
        Failure::permanent(text.as_str()),
        Failure::permanent(&text),
        Failure::permanent(format_args!("{text}")),
        Failure::permanent(String::from_utf8_lossy(text.as_bytes())),
        Failure::permanent(Box::<dyn StdError>::from("denied")),
        Failure::permanent(text),
    ];
    for failure in failures {
        assert_eq!(format!("{failure:?}"), r#"permanent: "denied""#);
    }
}

#[test]
fn failure_survives_anyhow() {
    fn decode() -> anyhow::Result<()> {
        Err(Failure::decode("cannot reach amqp://app:secret@host"))?
    }
    let failure = Failure::from(decode().context("order 7").unwrap_err());
    assert_eq!(
        format!("{failure:?}"),
        r#"permanent DecodeError: "order 7: cannot reach amqp://app:***@host""#
    );
}
