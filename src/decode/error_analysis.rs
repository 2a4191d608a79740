//! Collects the incorrect spans of a labelled file.

use std::io;
use std::ops::Range;

use super::{Printer, Request, Scorer, Sink, TaggedSequence};
use crate::eval::{
    CalibrationBin, ErrorAnalysis, LabelledRange, SpanError, SpanErrorKind, format_name,
};

/// The number of tokens on each side of a span in [`SpanError::context`].
const CONTEXT_TOKENS: usize = 5;

const CALIBRATION_BIN_COUNT: usize = 10;

/// A token range and an entity type id.
type Entity = (Range<usize>, u32);

/// A printer that produces no output. It evaluates as a [`Scorer`] does, and also collects the span
/// errors. Labels without prefixes are compared as runs of one label.
#[derive(Debug, Clone)]
pub struct ErrorAnalyser {
    scorer: Scorer,
    errors: Vec<SpanError>,
    /// The number of predicted spans and of correct spans in each interval of probability.
    bin_counts: [[u64; 2]; CALIBRATION_BIN_COUNT],
}

impl ErrorAnalyser {
    /// Creates an analyser for the entities that `scorer` counts.
    pub fn new(scorer: Scorer) -> Self {
        Self { scorer, errors: Vec::new(), bin_counts: Default::default() }
    }

    /// Returns `request` with the outputs that the analyser requires.
    pub fn extend_request(request: Request) -> Request {
        Request { spans: true, marginals: true, ..request }
    }

    /// Merges the results of `analysers`, which must be clones of one analyser.
    pub fn merge_results(analysers: Vec<Self>) -> ErrorAnalysis {
        let evaluation = Scorer::merge_evaluations(analysers.iter().map(|it| &it.scorer));
        let calibration = Vec::from_iter((0..CALIBRATION_BIN_COUNT).map(|bin| {
            let [predicted_count, matched_count] =
                [0, 1].map(|column| analysers.iter().map(|it| it.bin_counts[bin][column]).sum());
            let [min_probability, max_probability] =
                [bin, bin + 1].map(|bound| bound as f64 / CALIBRATION_BIN_COUNT as f64);
            CalibrationBin { min_probability, max_probability, predicted_count, matched_count }
        }));
        let mut errors = Vec::from_iter(analysers.into_iter().flat_map(|it| it.errors));
        errors.sort_by(|a, b| b.probability.total_cmp(&a.probability).then(a.line.cmp(&b.line)));
        ErrorAnalysis { evaluation, errors, calibration }
    }
}

/// Returns the elements of the sorted, disjoint `entities` that overlap `range`.
fn find_overlapping<'a>(entities: &'a [Entity], range: &Range<usize>) -> &'a [Entity] {
    let remaining = &entities[entities.partition_point(|entity| entity.0.end <= range.start)..];
    &remaining[..remaining.partition_point(|entity| entity.0.start < range.end)]
}

impl Printer for ErrorAnalyser {
    fn print_sequence(
        &mut self,
        tagged: &TaggedSequence<'_>,
        out: &mut Sink<'_>,
    ) -> io::Result<()> {
        self.scorer.print_sequence(tagged, out)?;
        let (counter, _) = self.scorer.evaluation.select_entity_counter();
        let (decoded, path) = (tagged.decoded, tagged.decoded.get_best_path().labels);
        let [gold, predicted] = [&self.scorer.gold[..], path]
            .map(|labels| Vec::from_iter(counter.iter_entities(labels, &self.scorer.gold)));
        let make_request_error = || io::Error::other("the request lacks spans or marginals");

        // Each element has the range, the kind, the probability, and the predicted and gold spans.
        let mut errors = Vec::new();
        let mut spans = decoded.get_spans().iter();
        for entity @ (range, _) in &predicted {
            let span =
                spans.find(|span| span.start == range.start).ok_or_else(make_request_error)?;
            let overlapping = find_overlapping(&gold, range);
            let kind = match overlapping {
                [] => Some(SpanErrorKind::Spurious),
                [other] if other == entity => None,
                [other] if other.0 == *range => Some(SpanErrorKind::Label),
                _ => Some(SpanErrorKind::Boundary),
            };
            let bin = (span.probability * CALIBRATION_BIN_COUNT as f64) as usize;
            let [count, matched_count] = &mut self.bin_counts[bin.min(CALIBRATION_BIN_COUNT - 1)];
            *count += 1;
            *matched_count += u64::from(kind.is_none());
            errors.extend(kind.map(|it| (range, it, span.probability, Some(entity), overlapping)));
        }
        for entity in gold.iter().filter(|it| find_overlapping(&predicted, &it.0).is_empty()) {
            let marginals =
                entity.0.clone().map(|t| decoded.get_marginals(t).get(path[t] as usize));
            let probability = marginals.flatten().copied().reduce(f32::min);
            let probability = probability.ok_or_else(make_request_error)?.into();
            let missed = std::slice::from_ref(entity);
            errors.push((&entity.0, SpanErrorKind::Missed, probability, None, missed));
        }
        errors.sort_by_key(|error| error.0.start);

        let convert_entity = |(range, type_id): &Entity| LabelledRange {
            start: range.start,
            end: range.end,
            label: format_name(counter.get_encoding().get_type_name(*type_id)),
        };
        let get_token = |t| format_name(tagged.get_columns(t).next().unwrap_or_default());
        let lines = tagged.iter_line_numbers(errors.iter().map(|error| error.0.start));
        for (&(range, kind, probability, predicted, gold), line) in errors.iter().zip(lines) {
            let context_start = range.start.saturating_sub(CONTEXT_TOKENS);
            let context_end = path.len().min(range.end + CONTEXT_TOKENS);
            self.errors.push(SpanError {
                line,
                kind,
                probability,
                text: tagged.locate_span(range.clone()).1.into_owned(),
                predicted: predicted.map(convert_entity),
                gold: gold.iter().map(convert_entity).collect(),
                context_start,
                context: (context_start..context_end).map(get_token).collect(),
            });
        }
        Ok(())
    }
}
