//! Tests `RefreshState` on a virtual clock.

use super::state::{Action, Input, MAX_RUNNING_FETCHES, MIN_FETCH_INTERVAL, RefreshState};
use crate::{
    Config, Credentials, protocol::CredentialsStatus, wire::tests::fixture::get_start_time,
};
use proptest::prelude::*;
use secrecy::ExposeSecret;
use std::time::{Duration, Instant, SystemTime};

const STEP: Duration = Duration::from_millis(50);

/// Runs a `RefreshState` on a virtual clock that starts at the Unix epoch.
struct Simulation {
    state: RefreshState,
    start: Instant,
    elapsed: Duration,
    is_broker_confirming: bool,
    fetch_times: Vec<Duration>,
    sent_secrets: Vec<String>,
    statuses: Vec<CredentialsStatus>,
}

fn create_credentials(password: &str, expiry: Option<Duration>) -> Credentials {
    let credentials = Credentials::new("app", password);
    match expiry {
        Some(expiry) => credentials.expires_at(SystemTime::UNIX_EPOCH + expiry),
        None => credentials,
    }
}

fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

impl Simulation {
    fn new(config: &Config, expiry: Option<Duration>) -> Self {
        let start = get_start_time();
        Self {
            state: RefreshState::new(config, create_credentials("initial", expiry), start),
            start,
            elapsed: Duration::ZERO,
            is_broker_confirming: true,
            fetch_times: Vec::new(),
            sent_secrets: Vec::new(),
            statuses: Vec::new(),
        }
    }

    fn with_callback(expiry: Option<Duration>) -> Self {
        Self::new(&Config::default().credentials_from(|| Err("unused")), expiry)
    }

    fn handle_input(&mut self, input: Input) {
        self.state.handle_input(
            input,
            self.start + self.elapsed,
            SystemTime::UNIX_EPOCH + self.elapsed,
        );
    }

    /// `fetch` gets the elapsed time, and returns `None` for a fetch that never ends.
    fn run_for(
        &mut self,
        duration: Duration,
        fetch: impl Fn(Duration) -> Option<Result<Credentials, String>>,
    ) {
        let end = self.elapsed + duration;
        while self.elapsed < end {
            let now = self.start + self.elapsed;
            assert!(self.state.advance(now, SystemTime::UNIX_EPOCH + self.elapsed) > now);
            while let Some(action) = self.state.poll_action() {
                match action {
                    Action::Fetch { id } => {
                        self.fetch_times.push(self.elapsed);
                        if let Some(result) = fetch(self.elapsed) {
                            self.handle_input(Input::Fetched { id, result });
                        }
                    }
                    Action::QueueSecret(secret) => {
                        self.sent_secrets.push(secret.expose_secret().into())
                    }
                    Action::RequestWrite if self.is_broker_confirming => {
                        self.handle_input(Input::UpdateConfirmed)
                    }
                    Action::RequestWrite => {}
                    Action::Report(status) => self.statuses.push(status),
                }
            }
            self.elapsed += STEP;
        }
    }

    #[track_caller]
    fn assert_failed(&self, expected_detail: &str, expected_is_expired: bool) {
        let Some(CredentialsStatus::RefreshFailed { detail, is_expired }) = self.statuses.last()
        else {
            panic!("{:?}", self.statuses);
        };
        assert!(detail.contains(expected_detail), "{detail}");
        assert_eq!(*is_expired, expected_is_expired);
    }
}

#[test]
fn callback_without_expiry_is_called_only_after_403_and_a_change_reconnects() {
    let mut simulation = Simulation::with_callback(None);
    simulation.run_for(secs(60), |_| panic!("no fetch is due"));
    simulation.handle_input(Input::AccessRefused);
    simulation.run_for(secs(5), |_| Some(Ok(create_credentials("initial", None))));
    assert_eq!(simulation.fetch_times, [secs(60)]);
    assert_eq!(simulation.statuses, [CredentialsStatus::Valid]);
    simulation.handle_input(Input::AccessRefused);
    simulation.run_for(secs(1), |_| Some(Err("unavailable".into())));
    simulation.run_for(secs(5), |_| Some(Ok(create_credentials("new", None))));
    assert_eq!(
        simulation.statuses[1..],
        [CredentialsStatus::Changed { is_after_access_refused: true }]
    );
}

#[test]
fn access_refused_with_unexpired_credentials_updates_without_a_reconnect() {
    let mut simulation = Simulation::with_callback(Some(secs(3600)));
    simulation.handle_input(Input::AccessRefused);
    simulation.run_for(secs(5), |_| Some(Ok(create_credentials("new", Some(secs(3600))))));
    assert_eq!(simulation.sent_secrets, ["new"]);
    assert_eq!(simulation.statuses, [CredentialsStatus::Valid]);
}

#[test]
fn different_user_requires_a_reconnect() {
    let mut simulation = Simulation::with_callback(Some(secs(10)));
    simulation.run_for(secs(6), |_| Some(Ok(Credentials::new("other", "new"))));
    assert!(simulation.sent_secrets.is_empty());
    assert_eq!(
        simulation.statuses[1..],
        [CredentialsStatus::Changed { is_after_access_refused: false }]
    );
}

#[test]
fn failing_callback_is_reported_without_the_password_until_it_recovers() {
    let mut simulation = Simulation::with_callback(Some(secs(20)));
    simulation.run_for(secs(15), |_| Some(Err("cannot renew initial".into())));
    simulation.assert_failed("cannot renew ***", false);
    simulation.run_for(secs(10), |_| Some(Ok(create_credentials("old", Some(secs(1))))));
    simulation.assert_failed("have expired", true);
    simulation.run_for(secs(5), |_| Some(Ok(create_credentials("new", Some(secs(3600))))));
    assert_eq!(simulation.sent_secrets, ["new"]);
    assert_eq!(simulation.statuses.last(), Some(&CredentialsStatus::Valid));
}

#[test]
fn single_failed_read_of_the_password_file_is_not_reported() {
    let mut simulation = Simulation::new(&Config::default().password_file("unused"), None);
    simulation.run_for(secs(1) + STEP, |_| Some(Err("is empty".into())));
    simulation.run_for(secs(5), |_| Some(Ok(create_credentials("new", None))));
    assert_eq!(simulation.sent_secrets, ["new"]);
    assert_eq!(simulation.statuses, [CredentialsStatus::Valid]);
}

#[test]
fn hung_callback_times_out_and_occupies_a_bounded_number_of_threads() {
    let mut simulation = Simulation::with_callback(Some(secs(10)));
    simulation.run_for(secs(300), |_| None);
    simulation.assert_failed("timed out after 10s (connect_timeout)", true);
    assert_eq!(simulation.fetch_times.len(), MAX_RUNNING_FETCHES);
}

#[test]
fn unconfirmed_update_is_sent_once_and_reported() {
    let mut simulation = Simulation::new(&Config::default().password_file("unused"), None);
    simulation.is_broker_confirming = false;
    simulation.run_for(secs(30), |now| Some(Ok(create_credentials(&format!("{now:?}"), None))));
    assert_eq!(simulation.sent_secrets.len(), 1);
    simulation.assert_failed("has not confirmed", false);
}

#[test]
fn expired_fixed_password_is_reported() {
    let mut simulation = Simulation::new(&Config::default(), Some(secs(10)));
    simulation.run_for(secs(11), |_| panic!("there is nothing to fetch"));
    simulation.assert_failed("use password_file", true);
}

proptest! {
    #![proptest_config(crate::seeded())]

    /// The provider caches each token until `overlap` seconds before its expiry.
    #[test]
    fn credentials_never_expire_while_the_provider_renews_them_in_time(
        period in 1..40_u64,
        overlap in 2..40_u64,
        is_file in any::<bool>(),
        access_refused_gaps in prop::collection::vec(1..400_u32, 1..8),
    ) {
        let expiry = Some(secs(period + overlap));
        let mut simulation = if is_file {
            Simulation::new(&Config::default().password_file("unused"), expiry)
        } else {
            Simulation::with_callback(expiry)
        };
        for step_count in access_refused_gaps {
            simulation.run_for(STEP * step_count, |now| {
                let index = now.as_secs() / period;
                let expiry = secs((index + 1) * period + overlap);
                Some(Ok(create_credentials(&index.to_string(), Some(expiry))))
            });
            simulation.handle_input(Input::AccessRefused);
        }
        prop_assert_eq!(simulation.statuses, [CredentialsStatus::Valid]);
        prop_assert!(simulation.fetch_times.windows(2).all(|pair| pair[1] - pair[0] >= MIN_FETCH_INTERVAL));
    }
}
