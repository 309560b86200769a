//! Suppresses transient health changes for the watchers.

use crate::{Health, Report};
use std::time::Duration;

/// A watcher's sampling interval, and the number of samples for which a change must persist to be
/// reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Debounce {
    pub(crate) interval: Duration,
    sample_count: u32,
}

impl Debounce {
    /// Samples every `interval`, and reports once `sample_count` consecutive samples differ from
    /// the last report.
    pub const fn new(interval: Duration, sample_count: u32) -> Self {
        Self { interval, sample_count }
    }
}

/// Three samples at an interval of 1 s.
impl Default for Debounce {
    fn default() -> Self {
        Self::new(Duration::from_secs(1), 3)
    }
}

/// Selects the samples that a watcher reports: the first, and then each sustained change.
pub(crate) struct Debouncer {
    sample_count: u32,
    reported_state: Option<(Health, bool, bool)>,
    differing_sample_count: u32,
}

impl Debouncer {
    pub fn new(debounce: Debounce) -> Self {
        Self {
            sample_count: debounce.sample_count,
            reported_state: None,
            differing_sample_count: 0,
        }
    }

    pub fn filter_report(&mut self, report: Report) -> Option<Report> {
        // `reasons` is not compared, because its text contains elapsed seconds.
        self.record_sample((report.health, report.live, report.ready)).then_some(report)
    }

    /// Returns whether to report `state`. The differing samples need not equal each other, so that
    /// flapping between two failure states is reported too.
    fn record_sample(&mut self, state: (Health, bool, bool)) -> bool {
        if self.reported_state == Some(state) {
            self.differing_sample_count = 0;
        } else {
            self.differing_sample_count += 1;
        }
        let should_report = self.reported_state.is_none()
            || self.differing_sample_count >= self.sample_count.max(1);
        if should_report {
            self.reported_state = Some(state);
            self.differing_sample_count = 0;
        }
        should_report
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Treats each letter of `samples` as one sample, and converts the reported ones to upper case.
    fn mark_reported_samples(sample_count: u32, samples: &str) -> String {
        let mut debouncer = Debouncer::new(Debounce { sample_count, ..Debounce::default() });
        let mark_sample = |letter: char| {
            let health = match letter {
                'h' => Health::Healthy,
                'd' => Health::Degraded,
                _ => Health::Unhealthy,
            };
            if debouncer.record_sample((health, true, true)) {
                letter.to_ascii_uppercase()
            } else {
                letter
            }
        };
        samples.chars().map(mark_sample).collect()
    }

    #[test]
    fn reports_first_sample_and_sustained_changes_only() {
        assert_eq!(mark_reported_samples(3, "hhuuhuuhuuuuuhhh"), "HhuuhuuhuuUuuhhH");
    }

    #[test]
    fn flapping_between_failure_states_is_reported() {
        assert_eq!(mark_reported_samples(3, "hdudud"), "HduDud");
    }

    #[test]
    fn zero_sample_count_reports_changes_only() {
        assert_eq!(mark_reported_samples(0, "hhuu"), "HhUu");
    }
}
