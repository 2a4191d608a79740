//! The fingerprint that ties a checkpoint file to the settings and inputs of its run.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use twox_hash::XxHash3_64;

use crate::backend::Penalty;
use crate::corpus::{Sequences, Template, Vocabulary};
use crate::labels::Scheme;
use crate::model::{ModelKind, Pairs, Space};
use crate::optimiser::core::options::Options;
use crate::support::container::compute_partial_checksum;
use crate::support::message::message;
use crate::{Communicator, Message, Parameter};

// Keys of the checkpoint header. These strings, and those in `encode_options`, `encode_space` and
// `run_settings`, are part of the file format: changing one makes existing checkpoints fail to
// resume. Error messages take their text from `describe_setting` and `describe_input` instead.
const RANK_COUNT_KEY: &str = "mpi";
const TRANSITIONS_KEY: &str = "transitions";
const INIT_AS_KEY: &str = "init-as";
const TRAINING_DATA_KEY: &str = "the training data, or --min-count,";
const TEMPLATE_KEY: &str = "the template";
const INITIAL_WEIGHTS_KEY: &str = "the model of --init";
const DEV_DATA_KEY: &str = "the data of --dev";

/// The settings and inputs of a run, from which its [`RunFingerprint`] is computed.
pub(crate) struct RunDescription<'a> {
    pub options: &'a Options,
    pub space: Space,
    pub min_feature_frequency: f64,
    pub vocabulary: &'a Vocabulary,
    /// This rank's shard of the training data.
    pub sequences: &'a Sequences,
    pub initial_weights: Option<&'a [f32]>,
    /// Whether the penalties are centred on `initial_weights`.
    pub has_prior: bool,
    pub dev_sequences: Option<&'a Sequences>,
    pub patience: Option<usize>,
    pub scheme: Option<Scheme>,
    pub communicator: Communicator,
}

/// The settings and inputs that determine the iterates of a run. Unset options are omitted, so that
/// adding an option does not invalidate existing checkpoints.
#[derive(Serialize, Deserialize)]
pub(super) struct RunFingerprint {
    /// The value of each setting, by stored key.
    #[serde(rename = "settings")]
    settings: BTreeMap<String, Value>,
    /// The hash of each input, by stored key.
    #[serde(rename = "data")]
    input_hashes: BTreeMap<String, u64>,
    /// The default scheme of a resumed run. It is compared only if it is also in `settings`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheme: Option<Scheme>,
}

/// Returns the stored key and value of each option. The patterns are exhaustive, so a new field
/// does not compile until it has a key.
fn encode_options(options: &Options) -> Vec<(&'static str, Value)> {
    // The effective penalty is stored in place of `l1` and `l2`. `max_iterations` and `gap` are
    // omitted so that a resumed run can go further.
    let Options {
        algorithm,
        l1: _,
        l2: _,
        max_iterations: _,
        gap: _,
        tolerance,
        period,
        seed,
        history,
        max_linesearch,
        eta,
        batch_size,
        calibration_eta,
        calibration_rate,
        calibration_samples,
        calibration_candidates,
        calibration_max_trials,
        decay,
        kappa,
        step_min,
        step_max,
        step_increase,
        step_decrease,
        backtrack,
        pa_type,
        cost,
        error_sensitive,
        averaging,
        variance,
        gamma,
        shrinking,
    } = options;
    let Penalty { l1, l2 } = options.get_penalty();
    vec![
        ("algorithm", json!(algorithm.to_string())),
        ("l1", json!(l1)),
        ("l2", json!(l2)),
        ("tolerance", json!(tolerance)),
        ("period", json!(period)),
        ("seed", json!(seed)),
        ("history", json!(history)),
        ("max-linesearch", json!(max_linesearch)),
        ("eta", json!(eta)),
        ("batch-size", json!(batch_size)),
        ("calibration-eta", json!(calibration_eta)),
        ("calibration-rate", json!(calibration_rate)),
        ("calibration-samples", json!(calibration_samples)),
        ("calibration-candidates", json!(calibration_candidates)),
        ("calibration-max-trials", json!(calibration_max_trials)),
        ("decay", json!(decay)),
        ("kappa", json!(kappa)),
        ("step-min", json!(step_min)),
        ("step-max", json!(step_max)),
        ("step-increase", json!(step_increase)),
        ("step-decrease", json!(step_decrease)),
        ("backtrack", json!(backtrack)),
        ("pa-type", json!(pa_type)),
        ("cost", json!(cost)),
        ("error-sensitive", json!(error_sensitive)),
        ("averaging", json!(averaging)),
        ("variance", json!(variance)),
        ("gamma", json!(gamma)),
        ("shrinking", json!(shrinking)),
    ]
}

/// Returns the stored key and value of each field of `space`.
fn encode_space(space: Space) -> [(&'static str, Value); 4] {
    let Space { kind, features, transitions, boundaries } = space;
    let kind = match kind {
        ModelKind::Crf => "crf",
        ModelKind::Memm => "memm",
        ModelKind::Maxent => "maxent",
    };
    let encode_pairs = |pairs| match pairs {
        Pairs::Seen => "seen",
        Pairs::All => "all",
    };
    [
        ("kind", json!(kind)),
        ("features", json!(encode_pairs(features))),
        (TRANSITIONS_KEY, json!(transitions.map(encode_pairs))),
        ("boundaries", json!(boundaries)),
    ]
}

/// Returns the name that error messages use for the setting stored under `key`.
fn describe_setting(key: &str) -> Message {
    if key == RANK_COUNT_KEY {
        return "the number of ranks".into();
    }
    let name = key.replace('-', "_");
    let parameter = Parameter::ALL.iter().find(|parameter| parameter.get_name() == name);
    parameter.map_or_else(|| key.into(), |&parameter| parameter.into())
}

/// Returns the name that error messages use for the input whose hash is stored under `key`.
fn describe_input(key: &str) -> Message {
    match key {
        TRAINING_DATA_KEY => message!["the training data or ", Parameter::MinCount],
        TEMPLATE_KEY => "the template".into(),
        INITIAL_WEIGHTS_KEY => message!["the ", Parameter::Init, " model"],
        DEV_DATA_KEY => message!["the ", Parameter::Dev, " data"],
        _ => key.into(),
    }
}

fn hash_parts<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u64 {
    let checksums = Vec::from_iter(
        parts.into_iter().map(|part| compute_partial_checksum(part, Communicator::default())),
    );
    XxHash3_64::oneshot(bytemuck::cast_slice(&checksums))
}

fn as_bytes_or_empty<T: bytemuck::Pod>(elements: Option<&[T]>) -> &[u8] {
    bytemuck::cast_slice(elements.unwrap_or_default())
}

fn hash_sequences(sequences: &Sequences) -> u64 {
    let Sequences { starts, labels, weights, .. } = sequences;
    let rows = sequences.get_all_rows().map(|rows| {
        rows.map_or([&[][..]; 3], |rows| {
            [
                as_bytes_or_empty(Some(&rows.starts)),
                as_bytes_or_empty(Some(&rows.ids)),
                as_bytes_or_empty(rows.values.as_deref()),
            ]
        })
    });
    let sequence_arrays = [
        as_bytes_or_empty(Some(starts)),
        as_bytes_or_empty(Some(labels)),
        as_bytes_or_empty(weights.as_deref()),
    ];
    hash_parts(sequence_arrays.into_iter().chain(rows.into_iter().flatten()))
}

impl RunFingerprint {
    pub(super) fn from_description(run: &RunDescription<'_>) -> Self {
        let RunDescription { options, vocabulary, initial_weights, patience, communicator, .. } =
            *run;
        // Development data affects the run only through early stopping.
        let dev_sequences = run.dev_sequences.filter(|_| patience.is_some());
        let scheme = dev_sequences.and(run.scheme).map(Scheme::get_name);
        let run_settings = [
            (
                "min-feature-frequency",
                json!(Some(run.min_feature_frequency).filter(|&frequency| frequency > 0.0)),
            ),
            (INIT_AS_KEY, json!(run.has_prior.then_some("prior"))),
            ("patience", json!(patience)),
            ("scheme", json!(scheme)),
            (RANK_COUNT_KEY, json!(communicator.get_rank_count())),
        ];
        let settings = encode_options(options)
            .into_iter()
            .chain(encode_space(run.space))
            .chain(run_settings)
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key.to_owned(), value))
            .collect();

        let names = [&vocabulary.labels, &vocabulary.nodes, &vocabulary.edges].map(|names| {
            let (text, starts) = names.as_arrays();
            [text, as_bytes_or_empty(Some(starts))]
        });
        let corpus = [
            communicator.all_reduce_wrapping_sum(hash_sequences(run.sequences)),
            hash_parts(names.concat()),
        ];
        let input_hashes = [
            (TRAINING_DATA_KEY, Some(hash_parts([as_bytes_or_empty(Some(&corpus))]))),
            (
                TEMPLATE_KEY,
                Some(hash_parts(vocabulary.template.iter().flat_map(Template::iter_lines))),
            ),
            (
                INITIAL_WEIGHTS_KEY,
                initial_weights.map(|weights| hash_parts([as_bytes_or_empty(Some(weights))])),
            ),
            (DEV_DATA_KEY, dev_sequences.map(hash_sequences)),
        ];
        let input_hashes =
            input_hashes.into_iter().filter_map(|(key, hash)| Some((key.into(), hash?))).collect();
        Self { settings, input_hashes, scheme: run.scheme }
    }

    pub(super) fn get_transitions(&self) -> Option<Pairs> {
        Pairs::deserialize(self.settings.get(TRANSITIONS_KEY)?).ok()
    }

    /// Returns the run's template, if it was the built-in one of format version 1.
    pub(super) fn find_version_1_template(&self) -> Option<Template> {
        let stored_hash = *self.input_hashes.get(TEMPLATE_KEY)?;
        Template::find_version_1_builtin(|lines| {
            hash_parts(lines.iter().map(String::as_bytes)) == stored_hash
        })
    }

    pub(super) fn has_prior(&self) -> bool {
        self.settings.contains_key(INIT_AS_KEY)
    }

    pub(super) fn describe_differences(&self, stored: &Self) -> Vec<Message> {
        fn find_changed_keys<'a, T: PartialEq>(
            left: &'a BTreeMap<String, T>,
            right: &'a BTreeMap<String, T>,
        ) -> BTreeSet<&'a String> {
            left.keys().chain(right.keys()).filter(|&key| left.get(key) != right.get(key)).collect()
        }
        let settings = find_changed_keys(&stored.settings, &self.settings).into_iter().map(|key| {
            let [stored_value, current_value] =
                [stored, self].map(|fingerprint| match fingerprint.settings.get(key) {
                    None => "not set".into(),
                    Some(Value::Bool(enabled)) => if *enabled { "on" } else { "off" }.into(),
                    Some(value) => value.to_string().trim_matches('"').to_owned(),
                });
            message![
                describe_setting(key),
                format!(" was {stored_value} and is now {current_value}")
            ]
        });
        let inputs = find_changed_keys(&stored.input_hashes, &self.input_hashes).into_iter();
        settings.chain(inputs.map(|key| message![describe_input(key), " differs"])).collect()
    }
}
