//! The seeds of the simulations.

use std::{env, ops::Range};

/// Returns the range in `SIMULATION_SEEDS`, or `default_range` if it is not set.
pub fn get_seed_range(default_range: Range<u64>) -> Range<u64> {
    let Ok(text) = env::var("SIMULATION_SEEDS") else { return default_range };
    let parse_range = || {
        let (start, end) = text.split_once("..")?;
        Some(start.parse().ok()?..end.parse().ok()?)
    };
    parse_range().unwrap_or_else(|| panic!("SIMULATION_SEEDS={text} is not a range such as 0..50"))
}
