//! Spreads the partitions of a route evenly over the instances that consume it.
//!
//! Every instance consumes every partition, so the broker fails over at once. A consumer priority
//! decides which one is active. `membership` gives the instances the indexes 0, 1, 2 and so on, and
//! `assignment` derives the priorities from the index.

mod assignment;
mod membership;

pub(super) use membership::Membership;
