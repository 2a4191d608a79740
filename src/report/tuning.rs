//! The section of `chaincrf tune --report` that compares the candidates.

use maud::{Markup, html};

use super::page::{render_cell, render_table};
use super::plot::{Axis, NEUTRAL_COLOUR_INDEX, Plot, Series};
use super::scores::format_percent;
use crate::backend::Penalty;
use crate::train::TuningResult;

pub fn render_candidates(tuned: &TuningResult) -> Markup {
    let best = tuned.candidates[tuned.best_index];
    // One line for each L1 penalty over the L2 penalties, unless no L2 penalty is positive.
    let (axis_name, split_penalty, line_name): (_, fn(Penalty) -> [f64; 2], _) =
        if tuned.candidates.iter().any(|candidate| candidate.penalty.l2 > 0.0) {
            ("l2", |penalty| [penalty.l1, penalty.l2], "l1")
        } else {
            ("l1", |penalty| [penalty.l2, penalty.l1], "l2")
        };
    let mut sorted =
        Vec::from_iter(tuned.candidates.iter().map(|it| (split_penalty(it.penalty), it)));
    sorted.sort_by(|(a, _), (b, _)| a[0].total_cmp(&b[0]).then(a[1].total_cmp(&b[1])));
    let lines = sorted.chunk_by(|(a, _), (b, _)| a[0] == b[0]).enumerate();
    let series = lines.map(|(index, line)| {
        let points = line.iter().map(|([_, x], candidate)| [*x, 100.0 * candidate.score]);
        Series::new(&format!("{line_name} {}", line[0].0[0]), index % NEUTRAL_COLOUR_INDEX, points)
    });
    let metric = tuned.metric.to_string();
    let plot = Plot {
        title: "Held-out scores",
        axes: [Axis::Log(axis_name, 10.0), Axis::Linear(&metric)],
        series: series.collect(),
        caption: "",
    };
    let rows = sorted.iter().map(|&(_, candidate)| {
        let cells = [
            candidate.penalty.l1.to_string(),
            candidate.penalty.l2.to_string(),
            format_percent(candidate.score),
            candidate.standard_deviation.map(format_percent).unwrap_or_default(),
            candidate.nonzero_count.to_string(),
        ];
        let is_best = candidate.penalty == best.penalty;
        cells
            .map(|cell| {
                if is_best {
                    html! { b { (cell) } }
                } else {
                    render_cell(cell)
                }
            })
            .into()
    });
    let columns = ["l1", "l2", &metric, "spread", "nonzero weights"];
    html! {
        h2 { "Penalties" }
        p {
            "The best candidate has l1 = " (best.penalty.l1) " and l2 = " (best.penalty.l2)
            ". The score is " (tuned.describe_score()) "."
        }
        div.row { (plot.render_figure()) (render_table("Candidates", &columns, &[], rows)) }
    }
}
