//! Polls a condition until it holds.

use std::{
    fmt::Debug,
    thread,
    time::{Duration, Instant},
};

/// The result of checking a condition once: a `bool`, an `Option`, or a `Result` whose error
/// describes the actual state.
pub trait WaitCondition {
    /// The value that [`wait_until`] returns once the condition holds.
    type Output;

    /// Returns the output if the condition holds, or else a description of the actual state.
    fn into_result(self) -> Result<Self::Output, String>;
}

impl WaitCondition for bool {
    type Output = ();

    fn into_result(self) -> Result<(), String> {
        self.then_some(()).ok_or_else(|| "false".into())
    }
}

impl<T> WaitCondition for Option<T> {
    type Output = T;

    fn into_result(self) -> Result<T, String> {
        self.ok_or_else(|| "None".into())
    }
}

impl<T, E: Debug> WaitCondition for Result<T, E> {
    type Output = T;

    fn into_result(self) -> Result<T, String> {
        self.map_err(|last_value| format!("{last_value:?}"))
    }
}

/// Calls `check_condition` until the condition holds. Panics with `description` after 60 s.
#[track_caller]
pub fn wait_until<O: WaitCondition>(
    description: &str,
    check_condition: impl FnMut() -> O,
) -> O::Output {
    wait_until_with_timeout(Duration::from_secs(60), description, check_condition)
}

/// Like [`wait_until`], with a custom `timeout`.
#[track_caller]
pub fn wait_until_with_timeout<O: WaitCondition>(
    timeout: Duration,
    description: &str,
    mut check_condition: impl FnMut() -> O,
) -> O::Output {
    let started_at = Instant::now();
    let mut poll_interval = Duration::from_millis(1);
    loop {
        match check_condition().into_result() {
            Ok(output) => return output,
            Err(last_value) if started_at.elapsed() >= timeout => {
                panic!(
                    "timed out after {timeout:?} waiting until {description}; \
                     last value: {last_value}"
                )
            }
            Err(_) => thread::sleep(poll_interval),
        }
        poll_interval = (poll_interval * 2).min(Duration::from_millis(50));
    }
}
