//! Input size limits. Larger input is rejected; each limit is far above realistic use.

/// The maximum number of distinct labels in a corpus or a model.
pub const MAX_LABELS: usize = 4096;

/// The maximum size of one line of data, in bytes.
pub const MAX_LINE_BYTES: usize = 4 << 20;

/// The maximum number of tokens in one sequence.
pub const MAX_SEQUENCE_TOKENS: usize = 10_000_000;

/// The maximum size of the text of one sequence, in bytes.
pub const MAX_SEQUENCE_BYTES: usize = 1 << 30;

/// The maximum magnitude of an attribute value or a sequence weight. Training squares them in
/// `f32`.
pub const MAX_VALUE: f32 = 1e16;

/// The maximum size of one token after template expansion, in bytes: the sum of each field's length
/// times the number of macros that read its column.
pub const MAX_EXPANDED_BYTES: usize = 128 << 20;

/// The maximum size of a template in bytes, including comments.
pub const MAX_TEMPLATE_BYTES: usize = 1 << 20;

/// The maximum number of macros in a template. A line without a macro counts as one.
pub const MAX_TEMPLATE_MACROS: usize = 10_000;

/// The maximum total size of the regexes in a template, in bytes.
pub const MAX_REGEX_BYTES: usize = 4096;

/// The maximum size of a lexicon's entries, in bytes.
pub const MAX_LEXICON_BYTES: usize = 256 << 20;

/// The maximum number of distinct categories in a lexicon.
pub const MAX_LEXICON_CATEGORIES: usize = 4096;

/// The maximum length of a lexicon's phrase. A run of cased letters counts as one, and so does any
/// other character except whitespace.
pub const MAX_PHRASE_UNITS: usize = 1000;

/// The maximum magnitude of a macro's token offset.
pub const MAX_OFFSET: usize = 1000;

/// The maximum number of distinct attributes in a corpus or a model.
pub const MAX_ATTRIBUTES: usize = 1 << 30;

/// The maximum number of weights in a model.
pub const MAX_WEIGHTS: usize = u32::MAX as usize;

/// The maximum number of paths in one sequence's n-best list.
pub const MAX_PATHS: usize = 100_000;

/// The maximum total number of tokens in the paths of one sequence's n-best list.
pub const MAX_PATH_TOKENS: usize = 1 << 28;

/// The maximum number of scores in one sequence's lattice: tokens × labels, or tokens × labels²
/// with edge attributes.
pub const MAX_LATTICE_SCORES: usize = 1 << 31;

/// The maximum size in bytes of another tool's model file after decompression, and of any model
/// read from a pipe.
pub const MAX_UNPACKED_BYTES: u64 = 4 << 30;

/// Returns whether the magnitude of `value` is at most [`MAX_VALUE`]. NaN is invalid.
#[inline]
pub(crate) fn is_valid_value(value: f32) -> bool {
    value.abs() <= MAX_VALUE
}

/// Describes why `value` fails [`is_valid_value`], as a phrase to follow "is" in an error message.
#[cold]
pub(crate) fn describe_invalid_value(value: f32) -> String {
    if value.is_finite() {
        format!("outside the supported range ±{MAX_VALUE:e}")
    } else {
        "not finite".into()
    }
}
