//! The defaults of a model's structure, and what a warm start inherits from its initial model.

use super::default_scheme::infer_scheme;
use super::{Trainer, WarmStart};
use crate::corpus::{Corpus, ReadOptions, Template};
use crate::labels::{Scheme, is_span_label_set};
use crate::model::{Model, ModelKind, Pairs, Space};
use crate::support::message::message;
use crate::{Communicator, Error, Parameter, Result};

/// The requested structure of a model. A field that is `None` is inherited from the initial model,
/// if there is one, and otherwise takes its default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ModelOptions {
    /// [`Space::kind`]; a CRF by default.
    pub kind: Option<ModelKind>,
    /// [`Space::features`]; by default, [`Pairs::suited_to`] the corpus.
    pub features: Option<Pairs>,
    /// [`Space::transitions`]; by default all pairs, or the seen pairs for most CRFs with over 100
    /// labels. Setting it is an error if the model cannot have transitions.
    pub transitions: Option<Pairs>,
    /// [`Space::boundaries`]; enabled by default.
    pub boundaries: Option<bool>,
    /// [`Trainer::scheme`]; by default, the scheme that the gold labels follow, if the model is a
    /// CRF with transition and boundary weights. `Some(None)` selects no scheme.
    pub scheme: Option<Option<Scheme>>,
}

impl ModelOptions {
    /// Validates the options that do not depend on a corpus. [`Trainer::new`] also calls this.
    pub fn validate(&self, initial_model: Option<&Model>) -> Result<()> {
        let inherited_kind = initial_model.map(|model| model.get_settings().space.kind);
        let parameter = match self.kind.or(inherited_kind) {
            Some(ModelKind::Maxent) if self.transitions.is_some() => Parameter::Transitions,
            Some(ModelKind::Maxent) if self.boundaries == Some(true) => Parameter::Boundaries,
            _ => return Ok(()),
        };
        let kind = Parameter::Kind.with_value("maxent");
        Err(Error::setting(
            parameter,
            message!["not supported by ", kind, ", which labels tokens independently"],
        ))
    }
}

/// With many labels, few pairs of them occur, and a CRF with weights for only those is several
/// times faster, unless it has edge attributes. Span labels need negative weights for the pairs
/// that cannot occur, and partial labels do not show which pairs can.
fn select_default_transitions(corpus: &Corpus, kind: ModelKind) -> Pairs {
    const MAX_ALL_PAIRS_LABELS: usize = 100;
    let (labels, sequences) = (&corpus.vocabulary.labels, &corpus.sequences);
    let is_sparse = kind == ModelKind::Crf
        && labels.len() > MAX_ALL_PAIRS_LABELS
        && !is_span_label_set(labels.iter())
        && sequences.edges.is_none()
        && !corpus.vocabulary.schema.partial_labels;
    if is_sparse { Pairs::Seen } else { Pairs::All }
}

impl Trainer {
    /// Creates a trainer for `corpus` with `model_options`; its other fields have their defaults.
    /// With `initial_model`, it is a [warm start](WarmStart::new), which extends the vocabulary of
    /// `corpus`, so read development data after this call.
    pub fn new(
        corpus: &mut Corpus,
        model_options: &ModelOptions,
        initial_model: Option<&Model>,
    ) -> Result<Self> {
        Self::new_distributed(corpus, model_options, initial_model, Communicator::default())
    }

    /// Like [`Self::new`], if `corpus` is this rank's shard. Every rank of `communicator` must call
    /// it, so that they select the same defaults.
    pub fn new_distributed(
        corpus: &mut Corpus,
        model_options: &ModelOptions,
        initial_model: Option<&Model>,
        communicator: Communicator,
    ) -> Result<Self> {
        model_options.validate(initial_model)?;
        let ModelOptions { kind, features, transitions, boundaries, scheme } = *model_options;
        if transitions.is_some() && !corpus.vocabulary.has_transitions() {
            let message = "the template has no `B` line, so the model has no transitions";
            return Err(Error::setting(Parameter::Transitions, message));
        }
        let default_space = match initial_model.map(Model::get_settings) {
            Some(settings) => settings.space,
            None => {
                let features = Pairs::suited_to(&corpus.vocabulary);
                let transitions =
                    Some(select_default_transitions(corpus, kind.unwrap_or_default()));
                Space { features, transitions, ..Space::default() }
            }
        };
        let space = Space {
            kind: kind.unwrap_or(default_space.kind),
            features: features.unwrap_or(default_space.features),
            transitions: transitions.or(default_space.transitions).or(Some(Pairs::All)),
            boundaries: boundaries.unwrap_or(default_space.boundaries),
        };
        // A scheme restricts the transitions and the boundaries, so a model that was asked not to
        // score those gets none. A GPU cannot apply one to a MEMM.
        let can_infer_scheme =
            space.kind == ModelKind::Crf && space.boundaries && corpus.vocabulary.has_transitions();
        let scheme = scheme
            .or(initial_model.map(|model| model.get_settings().scheme))
            .unwrap_or_else(|| can_infer_scheme.then(|| infer_scheme(corpus, communicator))?);
        Ok(Self {
            space,
            scheme,
            init: initial_model.map(|model| WarmStart::new(model, corpus)).transpose()?,
            ..Self::default()
        })
    }
}

impl WarmStart {
    /// Returns the options for reading the corpus of a warm start from `model`. The template, its
    /// lexicons, the format, the columns and partial labels default to the model's, and `lenient`,
    /// `isolated` and the normalisation are always the model's.
    pub fn inherit_read_options(model: &Model, options: ReadOptions) -> ReadOptions {
        let (vocabulary, schema) = (model.get_vocabulary(), &model.get_vocabulary().schema);
        let template = options.template.or_else(|| vocabulary.template.clone());
        let mut lexicons = options.lexicons;
        for lexicon in vocabulary.template.iter().flat_map(Template::get_lexicons) {
            let name = lexicon.get_name();
            if template.as_ref().is_some_and(|template| template.reads_lexicon(name))
                && lexicons.iter().all(|given| given.get_name() != name)
            {
                lexicons.push(lexicon.clone());
            }
        }
        ReadOptions {
            template,
            lexicons,
            format: options.format.or((!schema.format.is_templated()).then_some(schema.format)),
            inherited_schema: Some(schema.clone()),
            partial_labels: options.partial_labels || schema.partial_labels,
            tokenizer: options.tokenizer.or(schema.tokenizer),
            skip_normalisation: !schema.is_normalised,
            lenient: schema.lenient,
            isolated: schema.isolated,
            ..options
        }
    }
}
