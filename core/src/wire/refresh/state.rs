//! Decides when to fetch credentials and what to do with them. It does no I/O.

use crate::{Config, Credentials, config::CredentialsSource, protocol::CredentialsStatus};
use secrecy::SecretString;
use std::{
    collections::VecDeque,
    time::{Duration, Instant, SystemTime},
};

/// How often `password_file` is read, and the expiry is compared with the wall clock.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The minimum time from one fetch's end to the next one's start.
pub(super) const MIN_FETCH_INTERVAL: Duration = Duration::from_millis(500);
/// The time between fetches after a failure or after the expiry.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How often the write of an unconfirmed update is requested, since the socket may have been full.
const WRITE_INTERVAL: Duration = Duration::from_millis(250);
/// One failure is not reported, because a file is briefly empty while it is rewritten.
const REPORTED_FAILURE_COUNT: u32 = 2;
/// Bounds the threads that timed-out fetches can occupy.
pub(super) const MAX_RUNNING_FETCHES: usize = 4;

pub(super) enum Input {
    Fetched {
        id: u64,
        result: Result<Credentials, String>,
    },
    /// `connection.update-secret-ok` has arrived.
    UpdateConfirmed,
    /// The broker has closed a channel with 403.
    AccessRefused,
    ConnectionEnded,
}

#[derive(Debug)]
pub(super) enum Action {
    Fetch { id: u64 },
    QueueSecret(SecretString),
    RequestWrite,
    Report(CredentialsStatus),
}

enum Phase {
    Idle { fetch_at: Option<Instant> },
    Fetching { deadline: Instant, is_after_access_refused: bool },
    Updating { credentials: Credentials, deadline: Instant },
    Finished,
}

pub(super) struct RefreshState {
    source: CredentialsSource,
    fetch_timeout: Duration,
    update_timeout: Duration,
    phase: Phase,
    /// The credentials that the broker holds for this connection, and their expiry.
    current: Credentials,
    expiry: Option<SystemTime>,
    /// Whether a 403 has arrived that no successful fetch has followed.
    is_access_refused: bool,
    /// Set while only a new connection can apply the fetched credentials.
    required_reconnect: Option<CredentialsStatus>,
    last_fetch_id: u64,
    last_fetch_end: Instant,
    running_fetch_count: usize,
    failure_count: u32,
    last_failure: Option<String>,
    reported_status: Option<CredentialsStatus>,
    actions: VecDeque<Action>,
}

impl RefreshState {
    pub fn new(config: &Config, credentials: Credentials, now: Instant) -> Self {
        Self {
            source: config.credentials_source.clone(),
            fetch_timeout: config.connect_timeout,
            update_timeout: config.io_timeout,
            phase: Phase::Idle { fetch_at: None },
            expiry: credentials.get_expiry(),
            current: credentials,
            is_access_refused: false,
            required_reconnect: None,
            last_fetch_id: 0,
            last_fetch_end: now,
            running_fetch_count: 0,
            failure_count: 0,
            last_failure: None,
            reported_status: None,
            actions: VecDeque::new(),
        }
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished)
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn handle_input(&mut self, input: Input, now: Instant, wall_time: SystemTime) {
        match input {
            Input::Fetched { id, result } => {
                self.running_fetch_count -= 1;
                if id == self.last_fetch_id {
                    self.finish_fetch(result, now, wall_time);
                }
            }
            Input::UpdateConfirmed => {
                if let Phase::Updating { credentials, .. } = &self.phase {
                    self.set_current(credentials.clone());
                    self.phase = Phase::Idle { fetch_at: None };
                }
            }
            Input::AccessRefused => self.is_access_refused = true,
            Input::ConnectionEnded => self.phase = Phase::Finished,
        }
    }

    /// Fires the expired timers, and returns the next deadline.
    pub fn advance(&mut self, now: Instant, wall_time: SystemTime) -> Instant {
        if matches!(self.phase, Phase::Fetching { deadline, .. } if deadline <= now) {
            let error = format!("timed out after {:?} (connect_timeout)", self.fetch_timeout);
            self.finish_fetch(Err(error), now, wall_time);
        }
        if let Phase::Idle { fetch_at } = self.phase {
            // `fetch_at` is recomputed on every call, in case the wall clock jumps forward.
            let candidate =
                self.get_fetch_delay(wall_time).and_then(|delay| now.checked_add(delay));
            let earliest = self.last_fetch_end + MIN_FETCH_INTERVAL;
            let fetch_at = fetch_at.into_iter().chain(candidate).min().map(|at| at.max(earliest));
            self.phase = Phase::Idle { fetch_at };
            if fetch_at.is_some_and(|at| at <= now) {
                self.start_fetch(now);
            }
        }
        let status = self.get_status(now, wall_time);
        if self.reported_status.as_ref() != Some(&status) {
            self.reported_status = Some(status.clone());
            self.actions.push_back(Action::Report(status));
        }
        match self.phase {
            Phase::Idle { fetch_at: Some(deadline) } | Phase::Fetching { deadline, .. } => {
                deadline.min(now + POLL_INTERVAL)
            }
            Phase::Updating { .. } => {
                self.actions.push_back(Action::RequestWrite);
                now + WRITE_INTERVAL
            }
            Phase::Idle { fetch_at: None } | Phase::Finished => now + POLL_INTERVAL,
        }
    }

    fn get_fetch_delay(&self, wall_time: SystemTime) -> Option<Duration> {
        let has_failed = self.failure_count > 0;
        let after_access_refused =
            (self.is_access_refused && !has_failed).then_some(Duration::ZERO);
        let after_failure = has_failed.then_some(RETRY_INTERVAL);
        let before_expiry = self.expiry.map(|expiry| match expiry.duration_since(wall_time) {
            Ok(remaining) => remaining / 2,
            Err(_) => RETRY_INTERVAL,
        });
        let file_poll = match self.source {
            CredentialsSource::File { .. } => Some(POLL_INTERVAL),
            CredentialsSource::Callback(_) => None,
            CredentialsSource::Fixed(_) | CredentialsSource::External => return None,
        };
        [after_access_refused, after_failure, before_expiry, file_poll].into_iter().flatten().min()
    }

    fn start_fetch(&mut self, now: Instant) {
        self.phase = Phase::Fetching {
            deadline: now + self.fetch_timeout,
            is_after_access_refused: std::mem::take(&mut self.is_access_refused),
        };
        // At `MAX_RUNNING_FETCHES`, the most recent fetch gets a new deadline instead.
        if self.running_fetch_count < MAX_RUNNING_FETCHES {
            self.running_fetch_count += 1;
            self.last_fetch_id += 1;
            self.actions.push_back(Action::Fetch { id: self.last_fetch_id });
        }
    }

    fn finish_fetch(
        &mut self,
        result: Result<Credentials, String>,
        now: Instant,
        wall_time: SystemTime,
    ) {
        let Phase::Fetching { is_after_access_refused, .. } = self.phase else { return };
        self.phase = Phase::Idle { fetch_at: None };
        self.last_fetch_end = now;
        let fetched = match result.and_then(|fetched| self.reject_if_stale(fetched, wall_time)) {
            Ok(fetched) => fetched,
            Err(error) => {
                self.failure_count = self.failure_count.saturating_add(1);
                self.last_failure = Some(self.current.mask_password(&error));
                self.is_access_refused |= is_after_access_refused;
                return;
            }
        };
        self.failure_count = 0;
        self.last_failure = None;
        // A 403 with credentials that are known to be valid concerns permissions, which an update
        // renews as well as a reconnect does.
        let is_known_valid = self.expiry.is_some_and(|expiry| wall_time < expiry);
        if fetched.has_same_user_and_password(&self.current) {
            self.set_current(fetched);
        } else if !fetched.has_same_user(&self.current)
            || is_after_access_refused && !is_known_valid
        {
            self.required_reconnect = Some(CredentialsStatus::Changed { is_after_access_refused });
        } else {
            self.actions.push_back(Action::QueueSecret(fetched.clone_password()));
            self.phase =
                Phase::Updating { credentials: fetched, deadline: now + self.update_timeout };
        }
    }

    /// Rejects expired credentials, unless they expire later than the current ones.
    fn reject_if_stale(
        &self,
        fetched: Credentials,
        wall_time: SystemTime,
    ) -> Result<Credentials, String> {
        let is_stale =
            |expiry| expiry <= wall_time && self.expiry.is_none_or(|current| expiry <= current);
        if fetched.get_expiry().is_some_and(is_stale) {
            return Err("the fetched credentials have expired".into());
        }
        Ok(fetched)
    }

    fn set_current(&mut self, credentials: Credentials) {
        self.expiry = credentials.get_expiry();
        self.current = credentials;
        self.required_reconnect = None;
    }

    fn get_status(&self, now: Instant, wall_time: SystemTime) -> CredentialsStatus {
        if let Some(status) = &self.required_reconnect {
            return status.clone();
        }
        let is_expired = self.expiry.is_some_and(|expiry| expiry <= wall_time);
        let detail = match (&self.phase, &self.last_failure, &self.source) {
            (Phase::Updating { deadline, .. }, ..) if is_expired || *deadline <= now => {
                "the broker has not confirmed connection.update-secret".into()
            }
            (_, Some(error), source)
                if is_expired || self.failure_count >= REPORTED_FAILURE_COUNT =>
            {
                let is_file = matches!(source, CredentialsSource::File { .. });
                let name = if is_file { "password_file" } else { "the credentials callback" };
                format!("fetching from {name} failed: {error}")
            }
            (.., CredentialsSource::Fixed(_)) if is_expired => {
                "the fixed password has expired; use password_file or credentials_from".into()
            }
            _ if is_expired => "the credentials expired before new ones were available".into(),
            _ => return CredentialsStatus::Valid,
        };
        CredentialsStatus::RefreshFailed { detail, is_expired }
    }
}
