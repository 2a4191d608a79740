//! The HTML report of `chaincrf bench`.

use std::path::Path;

use maud::{Markup, html};

use super::page::{render_cell, render_metadata, render_page, render_table};
use super::plot::{Axis, NEUTRAL_COLOUR_INDEX, Plot, Series};
use crate::bench::{BackendResult, BenchmarkReport, PassTimings, Roofline, SummaryTable};

/// The lower bound of the plotted relative gap to the best objective. Smaller gaps are clamped.
const MIN_RELATIVE_GAP: f64 = 1e-5;

/// Renders the tables and plots of `benchmark`. `files` lists its inputs as `(role, path)`.
pub fn render_benchmark_page(benchmark: &BenchmarkReport, files: &[(&str, &Path)]) -> String {
    let rooflines =
        benchmark.backends.iter().filter_map(|result| Some((result, result.roofline.as_ref()?)));
    let roofline_figures =
        Vec::from_iter(rooflines.map(|(result, roofline)| render_roofline(result.name, roofline)));
    let sweep_figures = make_sweep_plots(benchmark).map(Plot::render_figure);
    let has_software_adapter = benchmark.backends.iter().any(|result| result.is_software);
    let body = html! {
        (render_metadata(files, &benchmark.list_metadata()))
        h2 { "Backends" }
        p.warning[has_software_adapter] { (benchmark.format_crossover()) }
        @for table in benchmark.make_comparison_tables() { (render_summary_table(table)) }
        ul.aside { @for note in benchmark.list_notes() { li { (note) } } }
        h2 { "Training and throughput" }
        div.row {
            (make_convergence_plot(benchmark).render_figure())
            @for figure in sweep_figures { (figure) }
        }
        @if !roofline_figures.is_empty() {
            h2 { "Kernels against the device's limits" }
            p.aside {
                "The sloped line is the measured bandwidth, and the horizontal line the measured "
                "peak arithmetic rate. A kernel's operation count is that of the textbook "
                "algorithm, including pruned work, and its byte count is the minimum traffic."
            }
            div.row { @for figure in roofline_figures { (figure) } }
            div.row {
                @for table in benchmark.make_kernel_tables() { (render_summary_table(table)) }
            }
        }
    };
    render_page("chaincrf benchmark", body)
}

fn render_summary_table(SummaryTable { title, columns, rows }: SummaryTable) -> Markup {
    render_table(&title, columns, &[], rows.iter().map(|row| row.iter().map(render_cell).collect()))
}

/// Returns one series per backend for which `get_points` returns data. A backend has the same
/// colour in every plot.
fn make_backend_series(
    benchmark: &BenchmarkReport,
    get_points: impl Fn(&BackendResult) -> Option<Vec<[f64; 2]>>,
) -> Vec<Series> {
    let make_series = |(index, result): (usize, &BackendResult)| {
        Some(Series::new(result.name, index, get_points(result)?))
    };
    benchmark.backends.iter().enumerate().filter_map(make_series).collect()
}

fn make_convergence_plot(benchmark: &BenchmarkReport) -> Plot<'static> {
    let target_objective = &benchmark.target_objective;
    let compute_relative_gap =
        |objective: f64| (objective / target_objective.best_objective - 1.0).max(MIN_RELATIVE_GAP);
    let mut series = make_backend_series(benchmark, |result| {
        let curve = result.training.as_ref()?.curve.iter();
        Some(
            curve.map(|&[seconds, objective]| [seconds, compute_relative_gap(objective)]).collect(),
        )
    });
    let iterate_times = || series.iter().flat_map(|series| &series.points).map(|point| point[0]);
    let time_range =
        [iterate_times().reduce(f64::min), iterate_times().reduce(f64::max)].into_iter().flatten();
    series.push(Series::new(
        "common objective",
        NEUTRAL_COLOUR_INDEX,
        time_range.map(|x| [x, compute_relative_gap(target_objective.objective)]),
    ));
    Plot {
        title: "Objective against time",
        axes: [Axis::Log("seconds", 10.0), Axis::Log("objective / lowest − 1", 10.0)],
        series,
        caption: "A line that ends above the common objective did not reach it in time. After an \
            epoch of SGD, the objective is the running loss.",
    }
}

fn make_sweep_plots(benchmark: &BenchmarkReport) -> [Plot<'static>; 3] {
    let rate_axis = Axis::Log("tokens per second", 10.0);
    let make_label_plot = |title, get_rate: fn(&PassTimings) -> f64| Plot {
        title,
        axes: [Axis::Log("labels", 2.0), rate_axis],
        series: make_backend_series(benchmark, |result| {
            let points = result.label_count_sweep.as_ref()?.points.iter();
            Some(points.map(|timings| [timings.label_count as f64, get_rate(timings)]).collect())
        }),
        caption: "Generated sentences, as many as fit in the backend's time limit.",
    };
    let corpus_size_plot = Plot {
        title: "L-BFGS iterations against corpus size",
        axes: [Axis::Log("tokens", 10.0), rate_axis],
        series: make_backend_series(benchmark, |result| {
            let points = result.corpus_size_sweep.as_ref()?.points.iter();
            Some(points.map(|point| [point.token_count as f64, point.tokens_per_second]).collect())
        }),
        caption: "Generated corpora with the workload's labels, lengths and attributes per token.",
    };
    [
        corpus_size_plot,
        make_label_plot("Gradient against labels", |timings| timings.gradient_tokens_per_second),
        make_label_plot("Viterbi against labels", |timings| timings.viterbi_tokens_per_second),
    ]
}

fn render_roofline(name: &str, roofline: &Roofline) -> Markup {
    let points = || {
        roofline.kernels.iter().map(|kernel| {
            [kernel.flop_count / kernel.byte_count, kernel.flop_count / kernel.seconds]
        })
    };
    let ridge_intensity = roofline.flops_per_second / roofline.bytes_per_second;
    let intensities = || points().map(|point| point[0].log10());
    let min_exponent = intensities().fold(ridge_intensity.log10(), f64::min).floor();
    let max_exponent = intensities().fold(ridge_intensity.log10(), f64::max).ceil();
    let limit_points = [10f64.powf(min_exponent), ridge_intensity, 10f64.powf(max_exponent)]
        .map(|x| [x, roofline.get_attainable_flops(x)]);
    let mut series = vec![Series::new("limit", NEUTRAL_COLOUR_INDEX, limit_points)];
    let kernel_points = roofline.kernels.iter().zip(points()).enumerate();
    series.extend(
        kernel_points.map(|(index, (kernel, point))| Series::new(kernel.name, index, [point])),
    );
    let axes = [Axis::Log("operations per byte", 10.0), Axis::Log("operations per second", 10.0)];
    Plot { title: name, axes, series, caption: "" }.render_figure()
}
