//! Timings and broker responses that the integration tests cannot produce.

use super::state::{RelayState, Request};
use crate::{
    AmqpError, PublishError, PublishFailureCause,
    outbox::{Operation, RelayTiming, Row, SqlValue, StoredMessage},
};
use bytes::Bytes;
use std::time::{Duration, Instant};

const LEASE_DURATION: Duration = Duration::from_secs(3);
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(10);

/// A relay with a window of two publishes, on a table whose rows are never deleted.
struct Fixture {
    state: RelayState,
    now: Instant,
    row_ids: Vec<i64>,
    parked_ids: Vec<i64>,
}

impl Fixture {
    #[expect(clippy::disallowed_methods, reason = "the test needs an arbitrary instant")]
    fn new(row_ids: &[i64]) -> Self {
        let now = Instant::now();
        let timing = RelayTiming { lease_duration: LEASE_DURATION, poll_interval: LEASE_DURATION };
        let mut state = RelayState::new(1, timing, 2, now);
        state.set_connected(true);
        Self { state, now, row_ids: row_ids.into(), parked_ids: Vec::new() }
    }

    /// Advances the time by `delay`, executes the lease, read and park operations that are due,
    /// and returns the ids that are then published.
    fn advance(&mut self, delay: Duration) -> Vec<i64> {
        self.now += delay;
        while let Some((request, operation)) = self.state.poll_operation(self.now) {
            let rows = match operation {
                Operation::AcquireLease { .. } => vec![vec![SqlValue::Integer(1)]],
                Operation::Read { ranges, .. } => {
                    let is_unread =
                        |id: &i64| ranges.iter().any(|ids| (ids.first..=ids.last).contains(id));
                    self.row_ids.iter().copied().filter(is_unread).map(create_row).collect()
                }
                Operation::Park(rows) => {
                    self.parked_ids.extend(rows.iter().map(|row| row.id));
                    self.row_ids.retain(|id| !self.parked_ids.contains(id));
                    Vec::new()
                }
                _ => continue,
            };
            self.state.handle_response(request, Ok(rows), self.now).unwrap();
        }
        std::iter::from_fn(|| self.state.poll_publish(self.now)).map(|(id, _)| id).collect()
    }

    fn fail_publishes(&mut self, ids: &[i64], cause: &PublishFailureCause) {
        for id in ids {
            self.state.handle_publish_result(
                *id,
                Err(PublishError::Unknown(cause.clone())),
                self.now,
            );
        }
    }
}

fn create_row(id: i64) -> Row {
    let message = StoredMessage {
        exchange: String::new(),
        routing_key: "queue".into(),
        properties: Bytes::new(),
        body: Bytes::new(),
        flags: 0,
        delayed_exchange: None,
        ordering_key: None,
    };
    [id, 0, 0].map(SqlValue::Integer).into_iter().chain(message.to_columns()).collect()
}

#[test]
fn lease_that_waited_longer_than_its_duration_is_active() {
    let Fixture { mut state, now, .. } = Fixture::new(&[]);
    let Some((request @ Request::Lease, _)) = state.poll_operation(now) else {
        panic!("the first operation must acquire the lease");
    };
    let response_time = now + 2 * LEASE_DURATION;
    state.handle_response(request, Ok(vec![vec![SqlValue::Integer(1)]]), response_time).unwrap();
    assert!(state.is_active(response_time));
}

#[test]
fn lease_expiry_has_a_timer_while_every_request_is_outstanding() {
    let mut fixture = Fixture::new(&[]);
    fixture.advance(Duration::ZERO);
    fixture.state.handle_commit();
    let renewal_time = fixture.now + LEASE_DURATION / 2;
    while fixture.state.poll_operation(renewal_time).is_some() {}
    assert_eq!(fixture.state.poll_timeout(renewal_time), Some(fixture.now + LEASE_DURATION));
}

#[test]
fn rows_that_fill_the_window_and_keep_timing_out_are_parked() {
    let mut fixture = Fixture::new(&[1, 2, 3]);
    let mut published_ids = fixture.advance(Duration::ZERO);
    for _ in 0..7 {
        assert_eq!(published_ids, [1, 2]);
        assert!(fixture.parked_ids.is_empty());
        fixture.fail_publishes(&published_ids, &PublishFailureCause::TimedOut(PUBLISH_TIMEOUT));
        published_ids = fixture.advance(PUBLISH_TIMEOUT);
    }
    assert_eq!(published_ids, [3]);
    assert_eq!(fixture.parked_ids, [1, 2]);
}

#[test]
fn closed_channel_parks_only_the_row_that_fails_alone() {
    let cause = PublishFailureCause::ChannelClosed(AmqpError { code: 403, text: "refused".into() });
    let mut fixture = Fixture::new(&[1, 2]);
    assert_eq!(fixture.advance(Duration::ZERO), [1, 2]);
    fixture.fail_publishes(&[1, 2], &cause);
    assert_eq!(fixture.advance(LEASE_DURATION), [1]);
    fixture.fail_publishes(&[1], &cause);
    assert_eq!(fixture.advance(Duration::ZERO), [2]);
    assert_eq!(fixture.parked_ids, [1]);
}
