//! Markdown tables of medians. A ratio is the median of each round's ratio, which cancels drift in
//! the machine's speed.

use crate::{
    contenders::{Contender, Job, RATIOS},
    run::Sample,
};
use rabbitkit_bench::median;

/// A contender and its sample from each round.
pub type ContenderSamples = (&'static Contender, Vec<Sample>);

/// A column of the results table.
pub struct Column {
    heading: &'static str,
    decimal_count: usize,
    get_value: fn(&Sample) -> Option<f64>,
}

pub const RATE: Column = Column::new("msg/s", 0, |sample| Some(sample.per_second));
pub const MEMORY: Column = Column::new("peak RSS MB", 1, |sample| sample.peak_megabytes);
const CPU: Column = Column::new("CPU µs/msg", 1, |sample| Some(sample.cpu_micros));
const CPU_LOAD: Column =
    Column::new("% of a core", 3, |sample| Some(sample.cpu_micros * sample.per_second / 1e4));
const P50: Column = Column::new("p50 µs", 0, |sample| sample.p50_micros);
const P99: Column = Column::new("p99 µs", 0, |sample| sample.p99_micros);

impl Column {
    const fn new(
        heading: &'static str,
        decimal_count: usize,
        get_value: fn(&Sample) -> Option<f64>,
    ) -> Self {
        Self { heading, decimal_count, get_value }
    }

    pub fn median(&self, samples: &[Sample]) -> Option<f64> {
        median(samples.iter().filter_map(self.get_value))
    }

    pub fn format_median(&self, samples: &[Sample]) -> Option<String> {
        self.median(samples).map(|value| format!("{value:.*}", self.decimal_count))
    }

    pub fn format_ratio(&self, samples: &[Sample], baseline_samples: &[Sample]) -> Option<String> {
        let rounds = samples.iter().zip(baseline_samples);
        let ratios = rounds.filter_map(|(sample, baseline)| {
            Some((self.get_value)(sample)? / (self.get_value)(baseline)?)
        });
        median(ratios).map(|ratio| format!("{ratio:.2}×"))
    }
}

pub fn find_samples<'a>(results: &'a [ContenderSamples], id: &str) -> Option<&'a [Sample]> {
    results.iter().find(|(contender, _)| contender.id() == id).map(|(_, samples)| &samples[..])
}

pub fn print_results(results: &[ContenderSamples]) {
    for job in Job::ALL {
        let columns = match job {
            Job::Latency => &[P50, P99, CPU, MEMORY][..],
            Job::Idle => &[CPU_LOAD, MEMORY],
            _ => &[RATE, CPU, MEMORY],
        };
        let headings: Vec<_> = columns.iter().map(|column| column.heading).collect();
        let job_results = results.iter().filter(|(contender, _)| contender.job == job);
        let rows = job_results.map(|(contender, samples)| {
            (contender.id(), columns.iter().map(|column| column.format_median(samples)).collect())
        });
        print_table("contender", &headings, rows.collect());

        let pairs =
            (RATIOS.iter().filter(|ratio| ratio.0 == job)).flat_map(|(_, name, baselines)| {
                baselines.iter().map(move |baseline| (name, baseline))
            });
        let ratios = pairs.filter_map(|(name, baseline)| {
            let [samples, baseline_samples] =
                [name, baseline].map(|name| find_samples(results, &job.id(name)));
            let (samples, baseline_samples) = samples.zip(baseline_samples)?;
            let cells = columns.iter().map(|column| column.format_ratio(samples, baseline_samples));
            Some((format!("{name} ÷ {baseline}"), cells.collect()))
        });
        print_table("ratio", &headings, ratios.collect());
    }
}

pub fn print_table(title: &str, headings: &[&str], rows: Vec<(String, Vec<Option<String>>)>) {
    let Some(width) = rows.iter().map(|(label, _)| label.chars().count()).max() else { return };
    let print_row = |label: &str, cells: &[&str]| {
        let cells: String = cells.iter().map(|cell| format!(" {cell:>11} |")).collect();
        println!("| {label:width$} |{cells}");
    };
    println!();
    print_row(title, headings);
    print_row(&"-".repeat(width), &vec!["----------:"; headings.len()]);
    for (label, cells) in &rows {
        print_row(label, &Vec::from_iter(cells.iter().map(|cell| cell.as_deref().unwrap_or("-"))));
    }
}
