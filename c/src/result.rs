//! `chaincrf_result`, and the buffers that it points into.

use std::ptr::null;

use chaincrf::decode::{DecodedSequence, Request};

use crate::arguments::{ByteString, make_argument_error};
use crate::error::CallResult;

/// A flag that requests `probability` and `log_probability`.
pub const CHAINCRF_PROBABILITY: u32 = 1;
/// A flag that requests `marginals`, and implies `CHAINCRF_PROBABILITY`.
pub const CHAINCRF_MARGINALS: u32 = 2;
/// A flag that requests `spans`.
pub const CHAINCRF_SPANS: u32 = 4;

/// The bytes of a token in a text.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ByteRange {
    /// The offset of the first byte.
    pub start: usize,
    /// The offset after the last byte.
    pub end: usize,
}

/// A labelled range of tokens.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Span {
    /// The index of the first token.
    pub start: usize,
    /// The index after the last token.
    pub end: usize,
    /// The label without its prefix, such as "PER".
    pub label: ByteString,
    /// The total probability of the paths that have this span.
    pub probability: f64,
}

/// The result for one sequence. Its arrays belong to the tagger, and are valid until the tagger's
/// next call. An array that is empty or was not requested is null.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct TagResult {
    /// The number of tokens.
    pub token_count: usize,
    /// `[token_count]`: the label ids of the best path.
    pub labels: *const u32,
    /// `[token_count]`: from `chaincrf_tag_text`, the position of each token.
    pub token_ranges: *const ByteRange,
    /// The probability of the best path; NaN if it was not requested.
    pub probability: f64,
    /// The natural logarithm of `probability`, which does not underflow on a long sequence.
    pub log_probability: f64,
    /// `[token_count][label count]`: the probability of each label at each token.
    pub marginals: *const f32,
    /// The number of spans.
    pub span_count: usize,
    /// `[span_count]`: the spans of the best path, in token order.
    pub spans: *const Span,
}

impl TagResult {
    pub(crate) const EMPTY: Self = Self {
        token_count: 0,
        labels: null(),
        token_ranges: null(),
        probability: f64::NAN,
        log_probability: f64::NAN,
        marginals: null(),
        span_count: 0,
        spans: null(),
    };
}

pub(crate) fn parse_flags(flags: u32) -> CallResult<Request> {
    if flags & !(CHAINCRF_PROBABILITY | CHAINCRF_MARGINALS | CHAINCRF_SPANS) != 0 {
        return Err(make_argument_error("flags", &format!("{flags:#x} has an unknown bit")));
    }
    Ok(Request {
        probabilities: flags & CHAINCRF_PROBABILITY != 0,
        marginals: flags & CHAINCRF_MARGINALS != 0,
        spans: flags & CHAINCRF_SPANS != 0,
        ..Request::default()
    })
}

#[derive(Default)]
pub(crate) struct ResultBuffers {
    pub token_ranges: Vec<ByteRange>,
    labels: Vec<u32>,
    marginals: Vec<f32>,
    spans: Vec<Span>,
    /// The label of each span, with a terminator.
    span_labels: Vec<Vec<u8>>,
}

fn get_pointer<T>(values: &[T]) -> *const T {
    if values.is_empty() { null() } else { values.as_ptr() }
}

impl ResultBuffers {
    /// Copies `decoded`, and returns a result that points to the copy and to `token_ranges`.
    pub(crate) fn store_result(
        &mut self,
        decoded: &DecodedSequence,
        request: &Request,
    ) -> TagResult {
        let path = decoded.get_best_path();
        path.labels.clone_into(&mut self.labels);
        self.marginals.clear();
        if request.marginals {
            (0..path.labels.len()).for_each(|t| self.marginals.extend(decoded.get_marginals(t)));
        }
        let spans = decoded.get_spans();
        self.span_labels.clear();
        self.span_labels.extend(spans.iter().map(|span| [span.label.as_bytes(), b"\0"].concat()));
        self.spans.clear();
        self.spans.extend(spans.iter().zip(&self.span_labels).map(|(span, label)| Span {
            start: span.start,
            end: span.end,
            label: ByteString::from_terminated(label),
            probability: span.probability,
        }));
        TagResult {
            token_count: self.labels.len(),
            labels: get_pointer(&self.labels),
            token_ranges: get_pointer(&self.token_ranges),
            probability: path.probability.unwrap_or(f64::NAN),
            log_probability: path.log_probability.unwrap_or(f64::NAN),
            marginals: get_pointer(&self.marginals),
            span_count: self.spans.len(),
            spans: get_pointer(&self.spans),
        }
    }
}
