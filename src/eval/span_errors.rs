//! Incorrect spans with their context, and the calibration of span probabilities.

use std::fmt;
use std::ops::Range;

use serde::Serialize;

use super::{Evaluation, escape_control_characters};

/// How a prediction differs from the gold spans.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SpanErrorKind {
    /// The predicted span has the boundaries of a gold span, but another label.
    Label,
    /// The predicted span overlaps gold spans, but has other boundaries.
    Boundary,
    /// The predicted span overlaps no gold span.
    Spurious,
    /// The gold span overlaps no predicted span.
    Missed,
}

impl fmt::Display for SpanErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["label", "boundary", "spurious", "missed"][*self as usize])
    }
}

/// A gold or predicted span.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct LabelledRange {
    /// The index of the first token in its sequence.
    pub start: usize,
    /// The index after the last token.
    pub end: usize,
    /// The entity type.
    pub label: String,
}

/// An incorrect predicted span, or a missed gold span.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct SpanError {
    /// The input line of the span's first token.
    pub line: u64,
    /// How the prediction differs from the gold spans.
    pub kind: SpanErrorKind,
    /// The probability of the predicted span. For a missed span, the lowest marginal of the labels
    /// that were predicted for its tokens.
    pub probability: f64,
    /// The span's tokens, joined by spaces, or its part of the running text.
    pub text: String,
    /// The predicted span; `None` for a missed span.
    pub predicted: Option<LabelledRange>,
    /// The gold spans that overlap it, or the missed span.
    pub gold: Vec<LabelledRange>,
    /// The index in the sequence of the first token of `context`.
    pub context_start: usize,
    /// The span's tokens, and a few on each side.
    pub context: Vec<String>,
}

impl SpanError {
    /// Splits the context into consecutive parts, each with the element of `spans` that covers it.
    /// A span may extend beyond the context.
    pub(crate) fn split_context<'a>(
        &self,
        spans: &'a [LabelledRange],
    ) -> Vec<(String, Option<&'a LabelledRange>)> {
        let context_end = self.context_start + self.context.len();
        let join_tokens = |range: Range<usize>| {
            let tokens =
                &self.context[range.start - self.context_start..range.end - self.context_start];
            escape_control_characters(&tokens.join(" "))
        };
        let (mut parts, mut position) = (Vec::new(), self.context_start);
        for span in spans {
            let (start, end) = (span.start.max(position), span.end.min(context_end));
            parts.extend((position < start).then(|| (join_tokens(position..start), None)));
            let [before, after] = [(span.start < start, "… "), (span.end > end, " …")]
                .map(|(is_truncated, ellipsis)| if is_truncated { ellipsis } else { "" });
            parts.push((format!("{before}{}{after}", join_tokens(start..end)), Some(span)));
            position = end;
        }
        parts.extend((position < context_end).then(|| (join_tokens(position..context_end), None)));
        parts
    }
}

/// Formats three lines: the location, the gold spans in context, and the predicted span in context.
impl fmt::Display for SpanError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}, probability {:.4}", self.line, self.kind, self.probability)?;
        for (name, spans) in [("gold", &self.gold[..]), ("predicted", self.predicted.as_slice())] {
            write!(f, "\n  {name:10}")?;
            for (text, span) in self.split_context(spans) {
                match span {
                    Some(span) => write!(f, " [{text}]{}", escape_control_characters(&span.label))?,
                    None => write!(f, " {text}")?,
                }
            }
        }
        Ok(())
    }
}

/// The predicted spans whose probability is in one interval.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct CalibrationBin {
    /// The lower bound of the interval, which is included.
    pub min_probability: f64,
    /// The upper bound of the interval.
    pub max_probability: f64,
    /// The number of spans.
    #[serde(rename = "predicted")]
    pub predicted_count: u64,
    /// The number of those spans that are correct.
    #[serde(rename = "matched")]
    pub matched_count: u64,
}

/// The result of an [`ErrorAnalyser`](crate::decode::ErrorAnalyser).
#[derive(Debug, Clone)]
pub struct ErrorAnalysis {
    /// The counts of all labels and entities.
    pub evaluation: Evaluation,
    /// The errors, in descending order of probability and then in input order.
    pub errors: Vec<SpanError>,
    /// Equal intervals of probability from 0 to 1, in ascending order.
    pub calibration: Vec<CalibrationBin>,
}
