//! The text formats of CRFsuite's model dump and performance report.

use std::io::{self, Write};

use super::ModelFile;
use crate::corpus::Dictionary;
use crate::eval::{Report, Scores, escape_control_characters, format_name};

impl ModelFile<'_> {
    /// Writes the output of `crfsuite dump`.
    pub fn write_dump(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "FILEHEADER = {{")?;
        self.header.iter().try_for_each(|(name, value)| writeln!(out, "  {name}: {value}"))?;
        for (title, names) in [("LABELS", &self.labels), ("ATTRIBUTES", &self.attributes)] {
            writeln!(out, "}}\n\n{title} = {{")?;
            for (id, name) in names.iter().enumerate() {
                write!(out, "  {id:5}: ")?;
                out.write_all(name)?;
                writeln!(out)?;
            }
        }
        let sections = [
            ("TRANSITIONS", 1, &self.transitions, &self.labels),
            ("STATE_FEATURES", 0, &self.states, &self.attributes),
        ];
        for (title, kind, features, sources) in sections {
            writeln!(out, "}}\n\n{title} = {{")?;
            for feature in features {
                write!(out, "  ({kind}) ")?;
                out.write_all(
                    &[sources[feature.source], self.labels[feature.label]].join(&b" --> "[..]),
                )?;
                writeln!(out, ": {:.6}", feature.weight)?;
            }
        }
        writeln!(out, "}}\n")
    }
}

/// The figures of CRFsuite's performance report.
#[derive(Debug, Clone, PartialEq)]
pub struct Performance {
    /// The scores of each label, in the order of [`Report::get_scores_by_label`].
    pub label_scores: Vec<(String, Scores)>,
    /// The precision, recall and F1, each averaged over `label_scores`.
    pub macro_averages: [f64; 3],
    /// The number of correctly labelled tokens.
    pub correct_token_count: u64,
    /// The number of tokens.
    pub token_count: u64,
    /// The number of sequences in which every label is correct.
    pub correct_sequence_count: u64,
    /// The number of sequences.
    pub sequence_count: u64,
}

impl Performance {
    /// Summarises `report` for a model with `labels`. Gold labels that are not in the model come
    /// last, and count as errors.
    pub fn from_report(report: &Report, labels: &Dictionary) -> Self {
        let label_scores = report.get_scores_by_label(labels);
        let (mut sums, mut correct_token_count) = ([0.0; 3], 0);
        for (_, scores) in &label_scores {
            sums = [sums[0] + scores.precision, sums[1] + scores.recall, sums[2] + scores.f1];
            correct_token_count += scores.matched_count;
        }
        let Report { sequence_count, token_count, sequence_accuracy, .. } = *report;
        Self {
            macro_averages: sums.map(|sum| sum / label_scores.len() as f64),
            label_scores,
            correct_token_count,
            token_count,
            correct_sequence_count: (sequence_accuracy * sequence_count as f64).round() as u64,
            sequence_count,
        }
    }

    /// Formats the lines of the report, from "Performance by label" to "Instance accuracy".
    pub fn format_lines(&self) -> Vec<String> {
        let mut lines =
            vec!["Performance by label (#match, #model, #ref) (precision, recall, F1):\n".into()];
        for (name, scores) in &self.label_scores {
            let Scores { precision, recall, f1, support, predicted_count, matched_count } = scores;
            let name = escape_control_characters(name);
            let ratios = match support {
                0 => "******, ******, ******".into(),
                _ => format!("{precision:.4}, {recall:.4}, {f1:.4}"),
            };
            lines.push(format!(
                "    {name}: ({matched_count}, {predicted_count}, {support}) ({ratios})\n"
            ));
        }
        let [precision, recall, f1] = self.macro_averages;
        let format_accuracy = |unit: &str, correct_count: u64, count: u64| {
            let accuracy = correct_count as f64 / count.max(1) as f64;
            format!("{unit} accuracy: {correct_count} / {count} ({accuracy:.4})\n")
        };
        lines.extend([
            format!(
                "Macro-average precision, recall, F1: ({precision:.6}, {recall:.6}, {f1:.6})\n"
            ),
            format_accuracy("Item", self.correct_token_count, self.token_count),
            format_accuracy("Instance", self.correct_sequence_count, self.sequence_count),
        ]);
        lines
    }
}

impl Report {
    /// Returns the scores of each of `labels` in id order, followed by the labels that occur only
    /// in the data.
    pub fn get_scores_by_label(&self, labels: &Dictionary) -> Vec<(String, Scores)> {
        let mut remaining = self.labels.clone();
        let model_rows = labels
            .iter()
            .map(format_name)
            .map(|name| remaining.remove_entry(&name).unwrap_or((name, Scores::default())));
        let mut rows = Vec::from_iter(model_rows);
        rows.extend(remaining);
        rows
    }
}
