//! The warning for a forced label that the model lacks.

use std::sync::Mutex;

use chaincrf::decode::TaggedSequence;
use chaincrf::eval::format_name;

use crate::error::print_to_stderr;

/// The maximum number of distinct labels to warn about.
const MAX_WARNING_COUNT: usize = 10;

static REPORTED_LABELS: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// Warns once about each input label of `tagged` that is neither in the model nor a placeholder
/// such as `_`. If `has_label_sets`, `A|B` is two labels.
pub fn warn_about_unknown_labels(tagged: &TaggedSequence<'_>, has_label_sets: bool) {
    let model_labels = &tagged.model.get_vocabulary().labels;
    let fields = (0..tagged.get_token_count()).filter_map(|token| tagged.get_gold_label(token));
    for label in fields.flat_map(|field| field.split(|&byte| has_label_sets && byte == b'|')) {
        if !label.iter().all(u8::is_ascii_punctuation)
            && model_labels.find(label).is_none()
            && let Ok(mut reported) = REPORTED_LABELS.lock()
            && reported.len() < MAX_WARNING_COUNT
            && !reported.iter().any(|other| other == label)
        {
            reported.push(label.into());
            print_to_stderr(format_args!(
                "warning: --force ignores the label {:?}, which is not in the model; use _ to \
                 leave a token unconstrained",
                format_name(label)
            ));
        }
    }
}
