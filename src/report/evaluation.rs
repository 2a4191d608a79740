//! The HTML report of `chaincrf eval --report`.

use std::path::Path;

use maud::{Markup, html};

use super::page::{escape_name, render_cell, render_metadata, render_page, render_table};
use super::plot::{Axis, NEUTRAL_COLOUR_INDEX, Plot, Series};
use super::scores::{EvaluationResults, format_percent};
use crate::eval::{CalibrationBin, ErrorAnalysis, LabelledRange, SpanError};

const MAX_LISTED_ERRORS: usize = 200;

/// Renders the scores, the confusion matrix, the calibration and the most confident errors of
/// `analysis`. `files` lists the inputs as `(role, path)`, and `settings` has `(name, value)` pairs.
pub fn render_evaluation_page(
    analysis: &ErrorAnalysis,
    files: &[(&str, &Path)],
    settings: &[(&str, String)],
) -> String {
    let results = EvaluationResults::from_evaluation(&analysis.evaluation);
    let metadata = [settings, &[("chaincrf", env!("CARGO_PKG_VERSION").into())]].concat();
    let body = html! {
        (render_metadata(files, &metadata))
        h2 { "Scores" }
        (results.render_scores())
        h2 { "Confusion" }
        (results.render_confusion())
        h2 { "Span probabilities" }
        (render_calibration(&analysis.calibration))
        h2 { "Span errors" }
        (render_errors(&analysis.errors))
    };
    render_page("chaincrf evaluation report", body)
}

fn render_calibration(bins: &[CalibrationBin]) -> Markup {
    let bins = Vec::from_iter(bins.iter().rev().filter(|bin| bin.predicted_count > 0));
    let get_precision =
        |bin: &CalibrationBin| bin.matched_count as f64 / bin.predicted_count as f64;
    let rows = bins.iter().scan((0, 0), |(predicted_count, matched_count), bin| {
        *predicted_count += bin.predicted_count;
        *matched_count += bin.matched_count;
        Some(vec![
            render_cell(format_args!("{:.1} to {:.1}", bin.min_probability, bin.max_probability)),
            render_cell(bin.predicted_count),
            render_cell(format_percent(get_precision(bin))),
            render_cell(format_percent(*matched_count as f64 / *predicted_count as f64)),
        ])
    });
    let columns = ["probability", "spans", "precision", "with all above"];
    let points = bins
        .iter()
        .map(|bin| [bin.min_probability.midpoint(bin.max_probability), get_precision(bin)]);
    let plot = Plot {
        title: "Calibration",
        axes: [Axis::Linear("probability"), Axis::Linear("precision")],
        series: vec![
            Series::new("calibrated", NEUTRAL_COLOUR_INDEX, [[0.0; 2], [1.0; 2]]),
            Series::new("this model", 0, points),
        ],
        caption: "A point below the diagonal is overconfident.",
    };
    html! {
        @if bins.is_empty() {
            p { "The model predicts no spans." }
        } @else {
            div.row { (plot.render_figure()) (render_table("Predicted spans", &columns, &[], rows)) }
        }
    }
}

fn render_errors(errors: &[SpanError]) -> Markup {
    let render_context = |error: &SpanError, spans: &[LabelledRange], class: &str| {
        html! {
            div dir="auto" {
                @for (text, span) in error.split_context(spans) {
                    @if let Some(span) = span {
                        mark class=(class) { (text) " " small { (escape_name(span.label.as_bytes())) } }
                    } @else { (text) }
                    " "
                }
            }
        }
    };
    let rows = errors.iter().take(MAX_LISTED_ERRORS).map(|error| {
        let gold = render_context(error, &error.gold, "gold");
        let predicted = render_context(error, error.predicted.as_slice(), "predicted");
        vec![
            render_cell(error.line),
            render_cell(format_args!("{:.4}", error.probability)),
            render_cell(error.kind),
            html! { (gold) (predicted) },
        ]
    });
    let columns = ["line", "probability", "kind", "gold, and below it the prediction"];
    html! {
        p.aside {
            "Errors: " (errors.len()) "."
            @if errors.len() > MAX_LISTED_ERRORS { " The first " (MAX_LISTED_ERRORS) " are listed." }
        }
        (render_table("Most confident first", &columns, &columns[2..], rows))
    }
}
