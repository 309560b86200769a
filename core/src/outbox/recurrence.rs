//! A cron expression in a time zone.

use super::{NEVER, OutboxError};
use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule},
};
use jiff::{
    Timestamp,
    tz::{TimeZone, TimeZoneDatabase},
};
use std::time::SystemTime;

const MAX_EXPRESSION_LEN: usize = 255;

/// The times at which a recurring message fires: a cron expression in a time zone.
///
/// When the clocks change, an expression with fixed times fires once: at the end of a skipped
/// hour, and in the first pass of a repeated one. An expression with `*` or a step in its hour,
/// minute or second field follows the elapsed time.
///
/// ```
/// use rabbitkit_core::Recurrence;
///
/// let weekday_mornings = Recurrence::new("0 9 * * MON-FRI", "Europe/Berlin")?;
/// assert!(Recurrence::new("0 9 30 2 *", "UTC").is_err()); // 30 February
/// # Ok::<(), rabbitkit_core::OutboxError>(())
/// ```
#[doc(alias("cron", "crontab", "periodic"))]
#[derive(Clone, Debug)]
pub struct Recurrence {
    expression: String,
    time_zone_name: String,
    cron: Cron,
    time_zone: TimeZone,
}

impl Recurrence {
    /// Parses `expression`, which has five fields, or six with leading seconds, or is a nickname
    /// such as `@daily`. `time_zone` is an IANA name, such as `UTC` or `America/New_York`.
    ///
    /// # Errors
    /// [`OutboxError::InvalidSchedule`] if either is invalid, or `expression` matches no time.
    pub fn new(expression: &str, time_zone: &str) -> Result<Self, OutboxError> {
        let expression = expression.trim();
        let time_zone_name = time_zone.trim();
        if expression.len().max(time_zone_name.len()) > MAX_EXPRESSION_LEN {
            return Err(OutboxError::InvalidSchedule(format!(
                "a cron expression or time zone has at most {MAX_EXPRESSION_LEN} bytes"
            )));
        }
        let parser = CronParser::builder()
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .sloppy_ranges(true)
            .build();
        let cron = parser.parse(expression).map_err(|error| {
            OutboxError::InvalidSchedule(format!("cron expression {expression:?}: {error}"))
        })?;
        // The bundled database gives every instance of one build the same rules, without file I/O.
        let time_zone = TimeZoneDatabase::bundled().get(time_zone_name).map_err(|_| {
            OutboxError::InvalidSchedule(format!(
                "time zone {time_zone_name:?} is not an IANA name such as \"Europe/Berlin\""
            ))
        })?;
        let recurrence = Self {
            expression: expression.into(),
            time_zone_name: time_zone_name.into(),
            cron,
            time_zone,
        };
        recurrence.find_first_due_time(SystemTime::UNIX_EPOCH)?;
        Ok(recurrence)
    }

    /// Returns the cron expression.
    pub fn expression(&self) -> &str {
        &self.expression
    }

    /// Returns the name of the time zone.
    pub fn time_zone(&self) -> &str {
        &self.time_zone_name
    }

    /// Returns the first firing after `time`, or `None` if there is none.
    pub fn find_next(&self, time: SystemTime) -> Option<SystemTime> {
        self.find_next_timestamp(time.try_into().ok()?)?.try_into().ok()
    }

    pub(super) fn find_first_due_time(&self, now: SystemTime) -> Result<i64, OutboxError> {
        let next = now.try_into().ok().and_then(|now| self.find_next_timestamp(now));
        next.map(Timestamp::as_millisecond).ok_or_else(|| {
            let expression = &self.expression;
            OutboxError::InvalidSchedule(format!(
                "cron expression {expression:?} matches no future time"
            ))
        })
    }

    /// Returns the first `due_at` after `now`, which is [`NEVER`] if there is none.
    pub(super) fn find_next_due_time(&self, now: i64) -> i64 {
        let next =
            Timestamp::from_millisecond(now).ok().and_then(|now| self.find_next_timestamp(now));
        next.map_or(NEVER, Timestamp::as_millisecond)
    }

    fn find_next_timestamp(&self, time: Timestamp) -> Option<Timestamp> {
        let start = Timestamp::from_second(time.as_second())
            .ok()?
            .to_zoned_datetime(self.time_zone.clone());
        Some(self.cron.find_next_occurrence(&start, false).ok()?.timestamp())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn list_firings(expression: &str, start: &str) -> Vec<String> {
        let recurrence = Recurrence::new(expression, "Europe/Berlin").unwrap();
        let next = |time: &Timestamp| recurrence.find_next_timestamp(*time);
        let firings = std::iter::successors(start.parse().ok(), next).skip(1).take(3);
        firings.map(|time| time.strftime("%d %H:%M").to_string()).collect()
    }

    #[test]
    fn fixed_time_fires_once_when_the_clocks_change() {
        let spring = list_firings("30 2 * * *", "2027-03-27T00:00:00.5Z");
        assert_eq!(spring, ["27 01:30", "28 01:00", "29 00:30"]);
        let autumn = list_firings("30 2 * * *", "2027-10-30T00:00:00Z");
        assert_eq!(autumn, ["30 00:30", "31 00:30", "01 01:30"]);
    }

    #[test]
    fn wildcard_hour_follows_elapsed_time() {
        let autumn = list_firings("30 * * * *", "2027-10-31T00:00:00Z");
        assert_eq!(autumn, ["31 00:30", "31 01:30", "31 02:30"]);
    }

    #[test]
    fn invalid_input_is_named_in_the_error() {
        for (expression, time_zone, expected) in [
            ("61 * * * *", "UTC", "61 * * * *"),
            ("0 0 30 2 *", "UTC", "matches no future time"),
            ("* * * * *", "Mars/Olympus", "Mars/Olympus"),
        ] {
            let error = Recurrence::new(expression, time_zone).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn next_due_time_is_later_and_within_a_day(
            now in 1_700_000_000_000..1_900_000_000_000_i64,
            expression in "(\\*|0|\\*/7) (\\*|2|1-3) \\* \\* \\*",
        ) {
            let next = Recurrence::new(&expression, "America/New_York").unwrap().find_next_due_time(now);
            prop_assert!(next > now && next % 60_000 == 0 && next - now <= 48 * 3_600_000);
        }
    }
}
