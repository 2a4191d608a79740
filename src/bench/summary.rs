//! Formats benchmark results as text and tables, for both the terminal and the HTML report.

use super::{BackendResult, BenchmarkReport, Crossover, Roofline, TargetKind, TimingStatistics};

/// A table of formatted benchmark results.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SummaryTable {
    /// The title.
    pub title: String,
    /// The column headings.
    pub columns: &'static [&'static str],
    /// The cells, with shape `[rows, columns]`. `-` marks a value that was not measured.
    pub rows: Vec<Vec<String>>,
}

/// Formats `value` to three significant digits, with the SI suffix k, M, G or T if applicable.
pub(crate) fn format_significant(value: f64) -> String {
    let value: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1e-3, "")];
    match units.into_iter().find(|(scale, _)| value.abs() >= *scale) {
        Some((scale, unit)) if scale > 1.0 => format!("{}{unit}", (value / scale) as f32),
        None if value != 0.0 => format!("{value:e}"),
        _ => value.to_string(),
    }
}

fn format_duration(seconds: f64) -> String {
    match seconds {
        ..0.9995e-3 => format!("{} µs", format_significant(seconds * 1e6)),
        ..0.9995 => format!("{} ms", format_significant(seconds * 1e3)),
        ..999.5 => format!("{} s", format_significant(seconds)),
        _ => format!("{seconds:.0} s"),
    }
}

/// Formats half the range of the repeats as a percentage of their median.
fn format_relative_range(
    TimingStatistics { median, min, max, repeat_count }: TimingStatistics,
) -> String {
    if repeat_count > 1 { format!(" ±{:.0}%", 50.0 * (max - min) / median) } else { String::new() }
}

fn format_timing(timing: TimingStatistics) -> String {
    format_duration(timing.median) + &format_relative_range(timing)
}

fn format_megabytes(bytes: u64) -> String {
    format!("{:.0} MB", bytes as f64 / 1e6)
}

fn make_row<const N: usize>(name: &str, cells: [Option<String>; N]) -> Vec<String> {
    std::iter::once(name.into()).chain(cells.map(|cell| cell.unwrap_or("-".into()))).collect()
}

impl BackendResult {
    fn make_speed_row(&self) -> Vec<String> {
        let (passes, training) = (self.passes.as_ref(), self.training.as_ref());
        let format_timeout =
            || training.filter(|result| result.timed_out).map(|_| "timed out".into());
        let cells = [
            passes.map(|timings| format_duration(self.open_seconds + timings.setup_seconds)),
            self.iteration_seconds.map(format_timing),
            training.and_then(|result| result.seconds).map(format_timing).or_else(format_timeout),
            passes.map(|timings| {
                format_significant(timings.gradient_tokens_per_second)
                    + &format_relative_range(timings.gradient_seconds)
            }),
            passes.map(|timings| {
                format_significant(timings.viterbi_tokens_per_second)
                    + &format_relative_range(timings.viterbi_seconds)
            }),
        ];
        make_row(self.name, cells)
    }

    fn make_memory_and_error_row(&self) -> Vec<String> {
        let cells = [
            self.peak_memory_bytes.map(format_megabytes),
            self.device_memory_bytes.map(format_megabytes),
            self.error.map(|error| format!("{:.1e}", error.loss)),
            self.error.map(|error| format!("{:.1e}", error.gradient)),
            self.error
                .map(|error| format!("{} of {}", error.label_mismatch_count, error.token_count)),
        ];
        make_row(self.name, cells)
    }
}

impl Roofline {
    fn make_tables(&self, name: &str) -> [SummaryTable; 2] {
        let format_giga = |value: f64| Some(format_significant(value / 1e9));
        let kernels = self.kernels.iter().map(|timing| {
            let rate = timing.flop_count / timing.seconds;
            let utilisation = format!(
                "{:.0}%",
                100.0 * rate / self.get_attainable_flops(timing.flop_count / timing.byte_count)
            );
            let time = Some(format_duration(timing.seconds));
            make_row(
                timing.name,
                [
                    time,
                    format_giga(timing.byte_count / timing.seconds),
                    format_giga(rate),
                    Some(utilisation),
                ],
            )
        });
        let peak_cells =
            [None, format_giga(self.bytes_per_second), format_giga(self.flops_per_second), None];
        let shaders = self.shaders.iter().map(|timing| {
            make_row(
                timing.name,
                [
                    Some(format_duration(timing.seconds)),
                    Some(format_significant(timing.dispatch_count)),
                ],
            )
        });
        [
            SummaryTable {
                title: format!("Kernels: {name}"),
                columns: &["kernel", "time", "GB/s", "GFLOP/s", "of the limit"],
                rows: kernels.chain([make_row("(peak)", peak_cells)]).collect(),
            },
            SummaryTable {
                title: format!("L-BFGS shaders, per gradient evaluation: {name}"),
                columns: &["shader", "time", "dispatches"],
                rows: shaders.collect(),
            },
        ]
    }
}

impl BenchmarkReport {
    /// Returns `(name, description)` pairs for the corpus, the target objective, the machine, the
    /// version and each backend.
    pub fn list_metadata(&self) -> Vec<(&'static str, String)> {
        let Self { hardware, versions, corpus, target_objective, .. } = self;
        let format_optional = |text: &Option<String>| text.clone().unwrap_or("unknown".into());
        let mut metadata = vec![
            (
                "corpus",
                format!(
                    "{}{} sequences, {} tokens, {} labels, {} attributes, {} weights",
                    if corpus.is_synthetic { "generated; " } else { "" },
                    corpus.sequence_count,
                    corpus.token_count,
                    corpus.label_count,
                    corpus.attribute_count,
                    corpus.weight_count
                ),
            ),
            (
                "objective",
                format!(
                    "{:.3}: 0.01% above the value at which {} {} on the CPU, \
                     with l1 = {} and l2 = {}",
                    target_objective.objective,
                    target_objective.algorithm,
                    if target_objective.has_converged { "converged" } else { "timed out" },
                    target_objective.penalty.l1,
                    target_objective.penalty.l2
                ),
            ),
            (
                "machine",
                format!(
                    "{}, {}",
                    format_optional(&hardware.processor),
                    format_optional(&versions.system)
                ),
            ),
            (
                "chaincrf",
                versions.chaincrf.to_owned()
                    + if versions.is_debug_build {
                        ", debug build (slower than a release build)"
                    } else {
                        ""
                    },
            ),
        ];
        metadata.extend(self.backends.iter().map(|result| (result.name, result.device.clone())));
        metadata
    }

    /// Returns the speed table and the memory and error table, with one row per backend.
    pub fn make_comparison_tables(&self) -> [SummaryTable; 2] {
        [
            SummaryTable {
                title: "Speed (medians; ± is half the range of the repeats)".into(),
                columns: &[
                    "backend",
                    "set-up",
                    "iteration",
                    "to objective",
                    "gradient tokens/s",
                    "Viterbi tokens/s",
                ],
                rows: self.backends.iter().map(BackendResult::make_speed_row).collect(),
            },
            SummaryTable {
                title: "Peak memory, and relative error against the f64 backend".into(),
                columns: &["backend", "host", "device", "loss", "gradient", "labels that differ"],
                rows: self.backends.iter().map(BackendResult::make_memory_and_error_row).collect(),
            },
        ]
    }

    /// Returns the kernel and shader tables of each backend that was profiled.
    pub fn make_kernel_tables(&self) -> Vec<SummaryTable> {
        let make_backend_tables =
            |result: &BackendResult| Some(result.roofline.as_ref()?.make_tables(result.name));
        let tables = self.backends.iter().filter_map(make_backend_tables).flatten();
        tables.filter(|table| !table.rows.is_empty()).collect()
    }

    /// Returns the messages about measurements that timed out or failed.
    pub fn list_notes(&self) -> Vec<String> {
        let prefix_notes = |result: &BackendResult| {
            Vec::from_iter(result.notes.iter().map(|note| format!("{}: {note}", result.name)))
        };
        let gpu_note = self.gpu_error.iter().map(|message| format!("no GPU was opened: {message}"));
        self.backends.iter().flat_map(prefix_notes).chain(gpu_note).collect()
    }

    /// Formats the [`Crossover`] as a sentence.
    pub fn format_crossover(&self) -> String {
        let format_threshold =
            |token_count: usize| format!("from {} tokens", format_significant(token_count as f64));
        match self.crossover {
            Crossover::NotMeasured
                if self.backends.iter().all(|result| result.kind != TargetKind::Gpu) =>
            {
                "No GPU was measured, so the crossover size is unknown.".into()
            }
            Crossover::NotMeasured => {
                "The crossover size needs the corpus size sweep on both the CPU and the GPU.".into()
            }
            Crossover::Software => "The adapter is a software implementation, not a GPU, so its \
                timings cannot determine the crossover size."
                .into(),
            Crossover::Measured {
                max_token_count,
                iteration_token_count,
                training_token_count,
            } => {
                let [iteration, training] =
                    [iteration_token_count, training_token_count].map(|token_count| {
                        token_count.map_or("at no tested size".into(), format_threshold)
                    });
                format!(
                    "On generated corpora of this shape, of up to {} tokens, the GPU is faster \
                     per iteration {iteration}, and for a full run including setup {training}.",
                    format_significant(max_token_count as f64)
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formatting_keeps_three_significant_digits_at_unit_boundaries() {
        let formatted =
            [0.0, 0.012_345, 1.2e-5, -7.0, 999.6, 12_345.0, 1.005e9].map(format_significant);
        assert_eq!(formatted, ["0", "0.0123", "1.2e-5", "-7", "1k", "12.3k", "1G"]);
        assert_eq!([0.000_999_6, 0.25, 1234.0].map(format_duration), ["1 ms", "250 ms", "1234 s"]);
    }
}
