//! The `settings` of `chaincrf.CRF`: the training flags of the command, as a JSON object.
//!
//! A job starts from CRFsuite's defaults, or from `settings` and the command's defaults. The
//! parameters that were set explicitly override either.

use chaincrf::compat::crfsuite::{Method, Parameters};
use chaincrf::corpus::{Corpus, Dialect, Tokenizer};
use chaincrf::model::{Model, ModelKind, Pairs};
use chaincrf::train::{ModelOptions, Options, Trainer};
use chaincrf::{Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::model::MATRIX_COLUMNS_KEY;

/// The keys of a model's training metadata that describe its result rather than its settings.
const RESULT_KEYS: [&str; 5] = ["iterations", "reason", "objective", "format", MATRIX_COLUMNS_KEY];

/// The training metadata key of CRFsuite's bound on the gradient norm.
pub const EPSILON_KEY: &str = "epsilon";

#[derive(Deserialize)]
pub struct Settings {
    kind: Option<ModelKind>,
    features: Option<Pairs>,
    transitions: Option<Pairs>,
    boundaries: Option<bool>,
    scheme: Option<String>,
    min_freq: Option<f64>,
    pub epsilon: Option<f64>,
    pub min_count: Option<usize>,
    pub dialect: Option<Dialect>,
    pub tokenizer: Option<Tokenizer>,
    pub nfc: Option<bool>,
    /// The remaining keys, which must be fields of [`Options`].
    #[serde(flatten)]
    options: Map<String, Value>,
}

fn make_settings_error(error: serde_json::Error) -> Error {
    Error::data(format!("settings: {error}"))
}

impl Settings {
    /// Combines `base`, or CRFsuite's defaults without it, with `parameters`, and then with the
    /// non-null values of `overrides`.
    pub fn resolve(base: Option<&str>, parameters: &Parameters, overrides: Value) -> Result<Self> {
        let (mut settings, parameters): (Map<_, _>, _) = match base {
            Some(text) => (
                serde_json::from_str(text).map_err(make_settings_error)?,
                parameters.select_explicit(),
            ),
            None => {
                let space = json!(parameters.to_space()).as_object().cloned().unwrap_or_default();
                (
                    space.into_iter().chain([("scheme".into(), "none".into())]).collect(),
                    parameters.clone(),
                )
            }
        };
        let is_lbfgs = parameters.get_method() == Method::Lbfgs;
        let mut options = parameters.to_options()?.to_json();
        if is_lbfgs {
            // It is the default both here and in `Options`.
            options.remove("algorithm");
        }
        let get_pairs = |name| {
            let is_all = parameters.get_number(name).filter(|_| base.is_some())? != 0.0;
            Some(if is_all { Pairs::All } else { Pairs::Seen })
        };
        let others = json!({
            "features": get_pairs("feature.possible_states"),
            "transitions": get_pairs("feature.possible_transitions"),
            "min_freq": parameters.get_number("feature.minfreq"),
            EPSILON_KEY: parameters.get_number("epsilon").filter(|_| is_lbfgs),
        });
        for layer in [options.into(), others, overrides] {
            let entries =
                layer.as_object().into_iter().flatten().filter(|entry| !entry.1.is_null());
            settings.extend(entries.map(|(key, value)| (key.clone(), value.clone())));
        }
        let settings: Self =
            serde_json::from_value(settings.into()).map_err(make_settings_error)?;
        settings.to_options()?.validate()?;
        settings.to_model_options()?;
        Ok(settings)
    }

    pub fn to_options(&self) -> Result<Options> {
        serde_json::from_value(self.options.clone().into()).map_err(make_settings_error)
    }

    fn to_model_options(&self) -> Result<ModelOptions> {
        let Self { kind, features, transitions, boundaries, .. } = *self;
        let parse_scheme = |name: &str| (name != "none").then(|| name.parse()).transpose();
        let scheme = self.scheme.as_deref().map(parse_scheme).transpose()?;
        Ok(ModelOptions { kind, features, transitions, boundaries, scheme })
    }

    /// Creates the trainer for `corpus`, as [`Trainer::new`] does.
    pub fn build_trainer(
        &self,
        corpus: &mut Corpus,
        initial_model: Option<&Model>,
    ) -> Result<Trainer> {
        let mut model_options = self.to_model_options()?;
        // CRFsuite's defaults name the transitions even if the template has none.
        model_options.transitions.take_if(|_| !corpus.vocabulary.has_transitions());
        Ok(Trainer {
            options: self.to_options()?,
            min_feature_frequency: self.min_freq.unwrap_or(0.0),
            ..Trainer::new(corpus, &model_options, initial_model)?
        })
    }

    /// Returns `parameters` with the penalties of `options` and the gradient bound that apply.
    pub fn update_parameters(&self, mut parameters: Parameters, options: &Options) -> Parameters {
        let penalty = options.get_penalty();
        let epsilon =
            (parameters.get_method() == Method::Lbfgs).then(|| self.epsilon.unwrap_or(0.0));
        for (name, value) in
            [("c1", Some(penalty.l1)), ("c2", Some(penalty.l2 / 2.0)), ("epsilon", epsilon)]
        {
            // An algorithm without the parameter does not log it.
            let _ = value.map(|value| parameters.set(name, &value.to_string()));
        }
        parameters
    }
}

/// Returns the settings with which `model` was trained, as far as its file records them.
pub fn collect_settings(model: &Model) -> Map<String, Value> {
    let (stored, vocabulary) = (model.get_settings(), model.get_vocabulary());
    let (space, schema) = (stored.space, &vocabulary.schema);
    let mut settings = stored.training.as_object().cloned().unwrap_or_default();
    settings.retain(|key, _| !RESULT_KEYS.contains(&key.as_str()));
    // Another tool's file records no settings, and its layout does not show its feature space.
    let space = (!settings.is_empty()).then_some(space);
    let chain_space = space.filter(|space| space.kind != ModelKind::Maxent);
    let others = json!({
        "kind": stored.space.kind,
        "features": space.map(|space| space.features),
        "transitions": chain_space.map(|space| space.transitions),
        "boundaries": chain_space.map(|space| space.boundaries),
        "scheme": space.map(|_| stored.scheme.map_or("none", |scheme| scheme.get_name())),
        "partial_labels": schema.partial_labels.then_some(true),
        "min_count": schema.min_count,
        "dialect": vocabulary.template.as_ref().map(|template| template.get_dialect()),
        "tokenizer": schema.tokenizer,
        "nfc": space.map(|_| schema.is_normalised),
    });
    settings.extend(others.as_object().cloned().unwrap_or_default());
    settings.retain(|_, value| !value.is_null());
    settings
}
