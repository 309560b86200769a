//! The Markdown report and the pass criteria.

use crate::{
    deployment::DeploymentResult,
    kills::{Category, Recovery},
    workload::EventKind,
};
use rabbitkit_conformance::soak::format_median_and_max;

/// Prints the report, and returns whether the soak test passed.
pub fn print_report(result: &DeploymentResult, recoveries: &[Recovery]) -> bool {
    let ledger = &result.ledger;
    let mut problems = result.service_errors.clone();
    let first_publishes = Vec::from_iter(ledger.list_first_publishes());
    let scheduled =
        first_publishes.iter().filter(|event| matches!(event.kind, EventKind::Scheduled { .. }));

    println!("\n| | Count |\n|---|---:|");
    for (name, count) in [
        ("Committed events", ledger.committed.len()),
        ("Scheduled events among them", scheduled.count()),
        ("Rolled-back events", result.rolled_back_count),
        ("Cancelled events", ledger.cancelled.len()),
        ("Recurring firings", ledger.list_firings().len()),
        ("Effects", ledger.effects.len()),
    ] {
        println!("| {name} | {count} |");
        if count == 0 {
            problems.push(format!("{name}: none, so the run does not test them"));
        }
    }
    println!("| Messages published again | {} |", ledger.publishes.len() - first_publishes.len());
    for (name, tokens) in [
        ("Not applied", ledger.find_unapplied()),
        ("Applied more than once", ledger.find_reapplied()),
        ("Published without a commit", ledger.find_uncommitted()),
        ("Enqueued more than once", ledger.find_reenqueued()),
        ("Out of order", ledger.find_reordered()),
        ("Applied before the due time", ledger.find_early()),
    ] {
        println!("| {name} | {} |", tokens.len());
        if !tokens.is_empty() {
            problems.push(format!("{name}, starting with {:?}", &tokens[..tokens.len().min(10)]));
        }
    }
    for (name, count) in [
        ("Left in the outbox", result.backlog.message_count),
        ("Parked", result.backlog.parked_count),
        ("Dead-lettered", result.dead_letter_count as u64),
    ] {
        println!("| {name} | {count} |");
        if count > 0 {
            problems.push(format!("{name}: {count}"));
        }
    }

    println!("\n| kill -9 of | Times | Recovery, median / longest |\n|---|---:|---:|");
    for category in Category::ALL {
        let matching = recoveries.iter().filter(|recovery| recovery.category == category);
        let durations = Vec::from_iter(matching.map(|recovery| recovery.duration));
        let cell = format_median_and_max(durations.iter().copied().collect());
        println!("| {category} | {} | {cell} |", durations.len());
        if durations.contains(&None) {
            problems.push(format!("no recovery from a kill of {category}"));
        }
    }

    println!();
    for problem in &problems {
        println!("FAILED: {problem}");
    }
    if problems.is_empty() {
        println!("passed");
    }
    problems.is_empty()
}
