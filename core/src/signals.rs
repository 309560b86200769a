//! The effect of SIGTERM and SIGINT in a process whose brokers use `stop_on_signal`.
//!
//! The broker crates receive signals through signal-hook's process-wide registry, which tokio also
//! uses. Its handler cannot be uninstalled, so a signal that nothing handles has to be given its
//! default effect here. That requires knowing whether the application handles it:
//!
//! | The application's handler | How it is found |
//! |---|---|
//! | was installed before ours | `SigCgt` in `/proc/self/status`; the registry calls it |
//! | was installed later with `sigaction` | it has replaced ours, so this code does not run |
//! | was registered later with signal-hook or tokio | a gap in the registry's sequential action ids |

use crate::{Error, Handle, Phase};
use parking_lot::Mutex;
use std::{collections::BTreeMap, fs, io, process, time::Duration};

const SIGINT: i32 = 2;
const SIGTERM: i32 = 15;
/// SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGCHLD and SIGWINCH on Linux: the other signals that
/// applications register. Profilers and crash reporters catch the rest without the registry.
const OTHER_REGISTRY_SIGNALS: [i32; 6] = [1, 3, 10, 12, 17, 28];

/// How long a broker has to stop after a second signal.
const FORCED_STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// Defined in core so that the brokers of both crates share it.
static STATE: Mutex<State> =
    Mutex::new(State { detector: None, subscribers: BTreeMap::new(), next_subscriber_id: 0 });

struct State {
    /// Set once the listener is installed.
    detector: Option<HandlerDetector>,
    subscribers: BTreeMap<u64, Subscriber>,
    next_subscriber_id: u64,
}

struct Subscriber {
    broker: Handle,
    is_draining: bool,
}

/// One broker's subscription to SIGTERM and SIGINT, which ends on drop.
#[derive(Debug)]
pub struct SignalSubscription {
    subscriber_id: u64,
}

impl SignalSubscription {
    /// The signals that the listener must receive.
    pub const SIGNALS: [i32; 2] = [SIGINT, SIGTERM];

    /// Subscribes `broker`. The arguments of the process's first call are used for its lifetime.
    ///
    /// - `install_listener` registers one action for each of [`SIGNALS`](Self::SIGNALS), and
    ///   arranges for [`handle_signal`](Self::handle_signal) to be called on a thread.
    /// - `probe_registry` registers and unregisters an action, and returns its `SigId` formatted
    ///   with `Debug`.
    /// - `register_with_tokio`, if there is a tokio, creates and drops a stream for a signal.
    pub fn new(
        broker: Handle,
        install_listener: fn() -> io::Result<()>,
        probe_registry: fn() -> Option<String>,
        register_with_tokio: Option<fn(i32)>,
    ) -> Result<Self, Error> {
        let mut state = STATE.lock();
        if state.detector.is_none() {
            let caught_before = read_caught_signals();
            install_listener().map_err(|error| {
                Error::System(format!("cannot install the SIGTERM and SIGINT handlers: {error}"))
            })?;
            state.detector =
                Some(HandlerDetector::new(caught_before, probe_registry, register_with_tokio));
        }
        let subscriber_id = state.next_subscriber_id;
        state.next_subscriber_id += 1;
        state.subscribers.insert(subscriber_id, Subscriber { broker, is_draining: false });
        Ok(Self { subscriber_id })
    }

    /// Drains each subscribed broker on its first signal and stops it on a later one.
    ///
    /// The process must terminate if the application has no handler for `signal`, and either no
    /// broker is subscribed or a hung inline handler keeps one from stopping. This function then
    /// calls `run_default_action`. If the process is still running, it returns the exit code with
    /// which the caller must exit.
    pub fn handle_signal(
        signal: i32,
        sleep: fn(Duration),
        run_default_action: fn(i32) -> io::Result<()>,
    ) -> Option<i32> {
        let mut state = STATE.lock();
        let has_subscribers = !state.subscribers.is_empty();
        let mut forced_statuses = Vec::new();
        for subscriber in state.subscribers.values_mut() {
            if subscriber.is_draining {
                subscriber.broker.stop_now();
                forced_statuses.push(subscriber.broker.status());
            } else {
                subscriber.broker.stop();
                subscriber.is_draining = true;
            }
        }
        drop(state);
        forced_statuses
            .retain(|status| status.snapshot().consumers.iter().any(|consumer| consumer.inline));
        if !forced_statuses.is_empty() {
            sleep(FORCED_STOP_TIMEOUT);
        }
        if has_subscribers && forced_statuses.iter().all(|status| status.phase() == Phase::Stopped)
        {
            return None;
        }
        if STATE.lock().detector.as_mut()?.has_application_handler(signal) {
            return None;
        }
        // The kernel discards a signal with the default action that is sent to PID 1.
        if process::id() != 1 {
            let _ = run_default_action(signal);
        }
        Some(128 + signal)
    }
}

impl Drop for SignalSubscription {
    fn drop(&mut self) {
        STATE.lock().subscribers.remove(&self.subscriber_id);
    }
}

/// Detects whether the application handles a signal. Assumes that it does if detection fails.
struct HandlerDetector {
    caught_before: SignalMask,
    probe_registry: fn() -> Option<String>,
    register_with_tokio: Option<fn(i32)>,
    last_action_id: usize,
    /// The application's registrations, for any signal, that `caught_before` does not cover.
    application_action_count: usize,
}

impl HandlerDetector {
    /// Call right after installing the listener. `caught_before` is `None` without `/proc`.
    fn new(
        caught_before: Option<SignalMask>,
        probe_registry: fn() -> Option<String>,
        register_with_tokio: Option<fn(i32)>,
    ) -> Self {
        let mut detector = Self {
            caught_before: caught_before.unwrap_or_default(),
            probe_registry,
            register_with_tokio,
            last_action_id: 0,
            application_action_count: 0,
        };
        let action_count = detector.count_new_actions();
        if caught_before.is_none() {
            detector.application_action_count =
                action_count.saturating_sub(SignalSubscription::SIGNALS.len());
        }
        detector
    }

    fn has_application_handler(&mut self, signal: i32) -> bool {
        self.application_action_count += self.count_new_actions();
        if self.caught_before.contains(signal) {
            return true;
        }
        if self.application_action_count == 0 {
            return false;
        }
        if self.is_registered_with_tokio(signal) {
            return true;
        }
        // An action id does not tell its signal, so subtract what other signals account for.
        let caught_before = self.caught_before;
        let caught_now = read_caught_signals().unwrap_or_default();
        let is_newly_caught = |other| caught_now.contains(other) && !caught_before.contains(other);
        let mut unrelated_count =
            OTHER_REGISTRY_SIGNALS.into_iter().filter(|&other| is_newly_caught(other)).count();
        let other_signal = if signal == SIGINT { SIGTERM } else { SIGINT };
        if is_newly_caught(other_signal) && self.is_registered_with_tokio(other_signal) {
            unrelated_count += 1;
        }
        self.application_action_count > unrelated_count
    }

    /// tokio registers one action for a signal, the first time that a stream is created for it.
    fn is_registered_with_tokio(&mut self, signal: i32) -> bool {
        let Some(register_with_tokio) = self.register_with_tokio else { return false };
        register_with_tokio(signal);
        self.count_new_actions() == 0
    }

    /// Returns how many actions were registered since the last call, or 1 if that is unknown.
    fn count_new_actions(&mut self) -> usize {
        let Some(action_id) = (self.probe_registry)().as_deref().and_then(parse_action_id) else {
            return 1;
        };
        let count = action_id.saturating_sub(self.last_action_id + 1);
        self.last_action_id = action_id;
        count
    }
}

/// Parses `SigId { signal: 15, action: ActionId(3) }`. `SigId` has no accessor for the id.
fn parse_action_id(sig_id: &str) -> Option<usize> {
    sig_id.split_once("ActionId(")?.1.split_once(')')?.0.parse().ok()
}

#[derive(Clone, Copy, Default)]
struct SignalMask(u128);

impl SignalMask {
    fn contains(self, signal: i32) -> bool {
        self.0 & (1 << (signal - 1)) != 0
    }
}

/// Returns the signals that have a handler. Reading them with `sigaction` would need `unsafe`.
fn read_caught_signals() -> Option<SignalMask> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:"))?;
    u128::from_str_radix(mask.trim(), 16).ok().map(SignalMask)
}
