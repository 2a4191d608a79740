//! The spans of a decoded sequence, as Python dicts.

use chaincrf::decode::TaggedSequence;
use pyo3::prelude::*;

/// A span with the keys of `tag --spans`. It converts to a dict.
#[derive(IntoPyObject)]
pub struct LocatedSpan {
    start: usize,
    end: usize,
    label: String,
    /// `None` if the tokens are attributes rather than text.
    text: Option<String>,
    probability: f64,
}

/// Returns the spans of `tagged`, which are empty unless they were requested.
pub fn locate_spans(tagged: &TaggedSequence<'_>) -> Vec<LocatedSpan> {
    let has_text = tagged.model.get_vocabulary().template.is_some();
    Vec::from_iter(tagged.decoded.get_spans().iter().map(|span| {
        let (offsets, text) = tagged.locate_span(span.start..span.end);
        LocatedSpan {
            start: offsets.start,
            end: offsets.end,
            label: span.label.clone(),
            text: has_text.then(|| text.into_owned()),
            probability: span.probability,
        }
    }))
}
