//! The Markdown report and the pass criteria.

use crate::{
    consumer::ExitHistory,
    deployment::DeploymentResult,
    faults::{Fault, RecoveryTimes},
    ledger::{Ledger, Reordering},
    memory::MemorySamples,
    workload::Route,
};
use rabbitkit_conformance::soak::format_median_and_max;
use std::time::Duration;

/// Prints the report, and returns whether the soak test passed.
pub fn print_report(
    deployments: &[DeploymentResult; 2],
    recoveries: &[(Fault, RecoveryTimes)],
    memory: &MemorySamples,
    elapsed: Duration,
) -> bool {
    let [first, second] = deployments.each_ref().map(|deployment| deployment.broker.name());
    println!("{} faults in {elapsed:.0?}\n\n| | {first} | {second} |", recoveries.len());
    println!("|---|---:|---:|");
    let print_row = |name: &str, cell: &dyn Fn(&DeploymentResult) -> String| {
        println!("| {name} | {} | {} |", cell(&deployments[0]), cell(&deployments[1]));
    };
    let print_sum_row = |name: &str, count: fn(&Ledger) -> usize| {
        print_row(name, &|deployment| {
            deployment.ledgers.iter().map(count).sum::<usize>().to_string()
        });
    };
    print_sum_row("Confirmed", Ledger::count_confirmed);
    print_sum_row("Confirmed and lost", |ledger| ledger.find_missing().len());
    print_sum_row("Healthy messages dead-lettered", |ledger| {
        ledger.find_healthy_dead_letters().len()
    });
    print_sum_row("Poison messages", Ledger::count_poison_messages);
    print_sum_row("Poison messages not dead-lettered", |ledger| {
        ledger.find_missing_poison_messages().len()
    });
    print_row("Out of order", &|deployment| {
        find_reordering(deployment).avoidable.len().to_string()
    });
    print_row("Out of order after a second requeue and an unclean exit", &|deployment| {
        find_reordering(deployment).unavoidable.len().to_string()
    });
    print_sum_row("Duplicates", Ledger::count_duplicates);
    print_row("Publishes that failed and were sent again, unordered and ordered", &|deployment| {
        format!("{:?}", deployment.ledgers.each_ref().map(|ledger| &ledger.errors))
    });
    let print_exit_row = |name: &str, count: fn(&ExitHistory) -> usize| {
        print_row(name, &|deployment| {
            deployment.exit_histories.iter().map(count).sum::<usize>().to_string()
        });
    };
    print_exit_row("SIGTERM restarts", |history| history.clean_restart_count);
    print_exit_row("Aborts", |history| history.abort_count);

    println!("\n| Recovery, median / longest | Times | {first} | {second} |");
    println!("|---|---:|---:|---:|");
    for kind in Fault::CYCLE.into_iter().chain([Fault::LAST]) {
        let times = recoveries.iter().filter(|(fault, _)| *fault == kind).map(|(_, times)| times);
        let [first_times, second_times] = [0, 1]
            .map(|index| format_median_and_max(times.clone().map(|times| times[index]).collect()));
        println!("| {kind} | {} | {first_times} | {second_times} |", times.count());
    }

    println!("\n| Resident MiB | {first} consumer | {second} consumer | Publishers and harness |");
    println!("|---|---:|---:|---:|");
    for (index, sample) in memory.0.iter().enumerate() {
        let label = match index + 1 {
            count if count == 1 || count % 10 == 0 || count == memory.0.len() => {
                format!("After fault {count}")
            }
            _ => continue,
        };
        let format_mib = |kib| format!("{:.1}", kib as f64 / 1024.0);
        println!(
            "| {label} | {} |",
            sample.map(|kib| kib.map_or("?".into(), format_mib)).join(" | ")
        );
    }

    let problems = find_problems(deployments, recoveries);
    println!("\n{}", if problems.is_empty() { "passed".into() } else { problems.join("\n") });
    problems.is_empty()
}

fn find_reordering(deployment: &DeploymentResult) -> Reordering {
    deployment.ledgers[Route::Ordered as usize].find_reordering()
}

fn find_problems(
    deployments: &[DeploymentResult; 2],
    recoveries: &[(Fault, RecoveryTimes)],
) -> Vec<String> {
    let mut problems = Vec::new();
    for (index, deployment) in deployments.iter().enumerate() {
        let mut add_problem =
            |text: String| problems.push(format!("FAILED: {}: {text}", deployment.broker.name()));
        let mut expect_empty = |route: Route, description: &str, numbers: Vec<usize>| {
            if !numbers.is_empty() {
                let queue = route.get_queue_name();
                let first_numbers = &numbers[..numbers.len().min(20)];
                add_problem(format!(
                    "queue {queue} has {description}, starting with {first_numbers:?}"
                ));
            }
        };
        for (route, ledger) in Route::ALL.into_iter().zip(&deployment.ledgers) {
            expect_empty(route, "lost confirmed messages", ledger.find_missing());
            expect_empty(
                route,
                "dead-lettered healthy messages",
                ledger.find_healthy_dead_letters(),
            );
            expect_empty(
                route,
                "poison messages that were not dead-lettered",
                ledger.find_missing_poison_messages(),
            );
        }
        expect_empty(Route::Ordered, "reordered messages", find_reordering(deployment).avoidable);
        if let Some((fault, _)) = recoveries.iter().find(|(_, times)| times[index].is_none()) {
            add_problem(format!("no recovery from: {fault}"));
        }
        if !deployment.is_published {
            add_problem("a publisher has unconfirmed messages or failed to close".into());
        }
        for error in deployment.exit_histories.iter().flat_map(|history| &history.errors) {
            add_problem(error.clone());
        }
    }
    problems
}
