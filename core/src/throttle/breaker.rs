//! The circuit breaker middleware.

use crate::{Context, FailureKind, Middleware, Next, Outcome, RouteValidator};
use event_listener::Event;
use parking_lot::Mutex;
use std::time::{Duration, Instant};

const MAX_WAIT: Duration = Context::MAX_WAIT;

/// Middleware that stops calling handlers after consecutive transient failures, so that an outage
/// does not exhaust the retries of every message. While the circuit is open, messages wait unacked
/// and are not requeued.
///
/// After each cooldown, one trial message is handled (the half-open state), and its success closes
/// the circuit. A message that has waited four minutes becomes a trial regardless of the cooldown.
/// Permanent failures do not indicate an outage, and are not counted.
///
/// One breaker covers all the routes that it wraps. Put it in an `Arc` to share it between routers,
/// or to call [`is_open`](Self::is_open), which any thread may do.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, prelude::*};
/// use std::time::Duration;
///
/// fn charge() -> Outcome {
///     Err(Failure::transient("the bank is down"))
/// }
///
/// let app = Router::<Blocking>::new().route(Queue::quorum("charges"), charge);
/// let breaker = CircuitBreaker::new(3, Duration::from_secs(30));
/// let mut broker = rabbitkit_testkit::TestBroker::start(app.layer(breaker));
/// broker.publish_all((0..10).map(|_| Outgoing::new("", "charges", "")));
/// broker.advance(Duration::from_secs(45));
/// assert_eq!(broker.failures("charges").len(), 3 + 1);
/// ```
#[derive(Debug)]
pub struct CircuitBreaker {
    failure_threshold: u32,
    cooldown: Duration,
    state: Mutex<CircuitState>,
    state_changed: Event,
}

#[derive(Clone, Copy, Debug)]
enum CircuitState {
    Closed { failure_count: u32 },
    Open { next_trial_at: Instant },
}

impl CircuitBreaker {
    /// Creates a breaker that opens after `failure_threshold` consecutive transient failures, and
    /// then allows one trial every `cooldown`.
    pub fn new(failure_threshold: u32, cooldown: Duration) -> Self {
        let state = Mutex::new(CircuitState::Closed { failure_count: 0 });
        Self { failure_threshold, cooldown, state, state_changed: Event::new() }
    }

    /// Returns whether the circuit is open, so that messages are waiting.
    pub fn is_open(&self) -> bool {
        matches!(*self.state.lock(), CircuitState::Open { .. })
    }

    /// Returns `Ok(is_trial)` if the attempt may start, or `Err` with the time at which to call
    /// again. From `deadline` on, the attempt is always admitted.
    fn try_admit(&self, now: Instant, deadline: Instant) -> Result<bool, Instant> {
        match &mut *self.state.lock() {
            CircuitState::Closed { .. } => Ok(false),
            CircuitState::Open { next_trial_at } if now < deadline.min(*next_trial_at) => {
                Err(deadline.min(*next_trial_at))
            }
            // Schedules the next trial now, in case this one never ends.
            CircuitState::Open { next_trial_at } => {
                *next_trial_at = now + self.cooldown;
                Ok(true)
            }
        }
    }

    fn record_outcome(&self, is_trial: bool, outcome: &Outcome, cx: &Context<'_>) {
        let mut state = self.state.lock();
        let queue = cx.queue();
        let create_open_state = |delay| CircuitState::Open { next_trial_at: cx.now() + delay };
        let is_counted = !cx.is_derived_outcome()
            && outcome.as_ref().err().is_none_or(|failure| {
                failure.kind() == FailureKind::Transient && !failure.is_stopping()
            });
        *state = match (*state, outcome) {
            (CircuitState::Closed { .. }, _) if !is_counted => return,
            (CircuitState::Closed { .. }, Ok(())) => CircuitState::Closed { failure_count: 0 },
            (CircuitState::Closed { failure_count }, Err(_))
                if failure_count + 1 < self.failure_threshold =>
            {
                CircuitState::Closed { failure_count: failure_count + 1 }
            }
            (CircuitState::Closed { .. }, Err(failure)) => {
                tracing::warn!(queue, ?failure, "the circuit breaker opened");
                create_open_state(self.cooldown)
            }
            // The attempt started before the circuit opened.
            (CircuitState::Open { .. }, _) if !is_trial => return,
            (CircuitState::Open { .. }, _) if !is_counted => create_open_state(Duration::ZERO),
            (CircuitState::Open { .. }, Err(_)) => create_open_state(self.cooldown),
            (CircuitState::Open { .. }, Ok(())) => {
                tracing::info!(queue, "the circuit breaker closed");
                CircuitState::Closed { failure_count: 0 }
            }
        };
        drop(state);
        if is_trial {
            self.state_changed.notify(usize::MAX);
        }
    }
}

impl Middleware for CircuitBreaker {
    const WAITS: bool = true;

    async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
        let runtime = cx.runtime();
        let mut is_trial = false;
        if self.is_open() {
            let deadline = cx.now() + MAX_WAIT;
            is_trial = loop {
                let state_changed = self.state_changed.listen();
                match self.try_admit(cx.now(), deadline) {
                    Ok(is_trial) => break is_trial,
                    Err(retry_at) => {
                        cx.unless_stopping(runtime.timeout_at(retry_at, state_changed)).await?
                    }
                };
            };
        }
        let outcome = next.run(cx).await;
        self.record_outcome(is_trial, &outcome, cx);
        outcome
    }

    fn check(&self, validator: &mut RouteValidator<'_>) {
        if validator.has_acker() {
            validator.reject_route("the handler takes an `Acker`, so the circuit breaker cannot observe its outcome; return an `Outcome` instead");
        }
        if self.failure_threshold == 0 || self.cooldown.is_zero() || self.cooldown > MAX_WAIT {
            validator.reject_route(format!(
                "the circuit breaker requires `failure_threshold` >= 1 and 0 < `cooldown` <= {MAX_WAIT:?}, but they are {} and {:?}",
                self.failure_threshold, self.cooldown
            ));
        }
    }
}
