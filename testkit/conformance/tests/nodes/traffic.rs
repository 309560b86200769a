//! Handlers and publish assertions that several modules share.

use rabbitkit_conformance::*;
use std::collections::BTreeSet;

pub type PublishResult = Result<(), PublishError>;

/// Returns a handler that waits for `gate`, fails attempt 1, and records the number on later
/// attempts.
pub fn create_fail_once_handler(
    retried: &Recorder<u32>,
    gate: &Gate,
) -> impl Fn(Json<u32>, Attempt) -> HandlerFuture + use<> {
    let retried = retried.clone();
    let gate = gate.clone();
    move |Json(number), Attempt(attempt)| {
        let retried = retried.clone();
        let gate = gate.clone();
        finish_after(async move {
            gate.wait_until_open().await;
            if attempt == 1 {
                return Err(Failure::transient("once"));
            }
            retried.push(number);
            Ok(())
        })
    }
}

pub fn create_open_gate() -> Gate {
    let gate = Gate::default();
    gate.open();
    gate
}

pub fn create_numbered_message(queue: &str, number: usize) -> Outgoing {
    Outgoing::new("", queue, Json(number))
}

/// Asserts that `results[n]` is consistent with whether message number `n` is in `stored`.
pub fn assert_results_match_stored(results: &[PublishResult], stored: &[Message]) {
    let parse_number = |message: &Message| str::from_utf8(message.body()).unwrap().parse().unwrap();
    let numbers: BTreeSet<usize> = stored.iter().map(parse_number).collect();
    assert_eq!(numbers.len(), stored.len(), "a publish was sent twice");
    for (number, result) in results.iter().enumerate() {
        match result {
            Ok(()) => assert!(numbers.contains(&number), "{number} was confirmed and lost"),
            Err(PublishError::Unknown(_) | PublishError::Nacked) => {}
            Err(error) => assert!(!numbers.contains(&number), "{number} arrived after: {error}"),
        }
    }
}
