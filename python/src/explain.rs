//! The score terms behind each predicted label, as `chaincrf inspect --explain` lists them.

use chaincrf::decode::{Request, TaggedSequence};
use chaincrf::eval::format_name;
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;

use crate::error::IntoPyResult;
use crate::model::Model;

/// What one attribute or transition adds to the scores of the predicted label and of its rival.
#[derive(IntoPyObject)]
struct Term {
    source: String,
    label: f64,
    rival: f64,
    lead: f64,
}

#[derive(IntoPyObject)]
pub struct TokenExplanation {
    label: String,
    probability: f32,
    rival: String,
    rival_probability: f32,
    terms: Vec<Term>,
}

fn explain_token(tagged: &TaggedSequence<'_>, t: usize) -> Option<TokenExplanation> {
    let explanation = tagged.explain_token(t)?;
    let [label, rival] = explanation.labels.map(|id| format_name(tagged.get_label_name(id)));
    let [probability, rival_probability] =
        explanation.labels.map(|id| tagged.decoded.get_marginals(t)[id as usize]);
    let terms = explanation.terms.iter().map(|term| {
        let ([label, rival], source) = (term.scores, tagged.describe_source(t, term.source));
        Term { source: format_name(&source), label, rival, lead: label - rival }
    });
    Some(TokenExplanation { label, probability, rival, rival_probability, terms: terms.collect() })
}

/// Explains the label that `model` predicts for each token of `sequence`.
#[pyfunction]
pub fn explain_sequence(
    model: &Model,
    sequence: &Bound<'_, PyAny>,
) -> PyResult<Vec<TokenExplanation>> {
    let items = model.convert_sequence(sequence)?;
    let (batch, request) = (&items.get().batch, Request { marginals: true, ..Request::default() });
    let explain_tokens = |tagged: &TaggedSequence<'_>| {
        Option::<Vec<_>>::from_iter((0..tagged.get_token_count()).map(|t| explain_token(tagged, t)))
    };
    let results = sequence.py().detach(|| model.tagger.decode(batch, &request, explain_tokens));
    let make_memory_error = || PyMemoryError::new_err("the attribute ids do not fit in memory");
    results.into_py_result()?.pop().flatten().ok_or_else(make_memory_error)
}
