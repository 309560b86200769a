//! Limits that several modules share.

use std::time::Duration;

/// The upper bound of every timeout, so that adding one to an `Instant` cannot overflow.
pub(crate) const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
