//! Renders the message rates as an SVG bar chart.

use crate::{
    contenders::Job,
    report::{ContenderSamples, RATE},
};

// Sizes are in pixels.
const ROW_HEIGHT: usize = 22;
const LABEL_WIDTH: f64 = 190.0;
const MAX_BAR_WIDTH: f64 = 440.0;

pub fn render_svg(results: &[ContenderSamples]) -> String {
    let rates = |job| {
        let job_results = results.iter().filter(|(contender, _)| contender.job == job);
        let rate =
            |(contender, samples): &ContenderSamples| Some((contender.name, RATE.median(samples)?));
        let mut rates: Vec<_> = job_results.filter_map(rate).collect();
        rates.sort_by(|a, b| b.1.total_cmp(&a.1));
        rates
    };
    let groups = [("Consume and ack", Job::Consume), ("Confirmed publish", Job::Publish)]
        .map(|(title, job)| (title, rates(job)));
    let max_rate =
        groups.iter().filter_map(|(_, rates)| rates.first()).fold(1.0, |a, b| b.1.max(a));
    let mut shapes = String::new();
    let mut y = 0;
    for (title, rates) in groups.iter().filter(|(_, rates)| !rates.is_empty()) {
        y += ROW_HEIGHT + 8;
        shapes += &format!(
            "<text x='10' y='{y}' font-weight='bold'>{title}, thousands of messages a second</text>\n"
        );
        for (name, rate) in rates {
            y += ROW_HEIGHT;
            let top = y - 13;
            let width = (rate / max_rate * MAX_BAR_WIDTH).round();
            let thousands = rate / 1e3;
            let left = LABEL_WIDTH - 8.0;
            let right = LABEL_WIDTH + width + 6.0;
            let color = if name.starts_with("rabbitkit") { "#e8590c" } else { "#adb5bd" };
            shapes += &format!(
                "<text x='{left}' y='{y}' text-anchor='end'>{name}</text>\
                 <rect x='{LABEL_WIDTH}' y='{top}' width='{width}' height='17' fill='{color}'/>\
                 <text x='{right}' y='{y}'>{thousands:.1}</text>\n"
            );
        }
    }
    let width = LABEL_WIDTH + MAX_BAR_WIDTH + 60.0;
    let height = y + ROW_HEIGHT;
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{shapes}</svg>\n"
    )
}
