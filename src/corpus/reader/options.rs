//! Reader options.

use crate::corpus::{Format, Lexicon, Schema, Separator, Template, Tokenizer};

/// Whether the rows of a file to tag end in a gold label.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Gold {
    /// A row has a label if it has one column more than the model's input.
    #[default]
    Optional,
    /// Every row must have a label.
    Required,
    /// No column is interpreted as a label.
    Ignored,
}

/// Options for reading data. When reading for a model, its
/// [`Vocabulary`](crate::corpus::Vocabulary) supplies the template and the defaults for unset
/// options.
#[derive(Debug, Clone, Default)]
pub struct ReadOptions {
    /// The file format; `None` infers it from the file's extension or first line.
    pub format: Option<Format>,
    /// The feature template; `None` uses the built-in one for column data.
    pub template: Option<Template>,
    /// The lexicons that the template reads. The built-in template reads each of them.
    pub lexicons: Vec<Lexicon>,
    /// The column separator; `None` selects tabs if the first row has a tab and no space, and
    /// otherwise any whitespace.
    pub separator: Option<Separator>,
    /// A WHATWG encoding label. `None` means UTF-8, or UTF-16 with a byte-order mark.
    pub encoding: Option<String>,
    /// The column that contains the label: a number from 0, a name in a table's header, a JSON key,
    /// a CoNLL-U field, or `misc:KEY` for a key of its MISC field. `None` means the last column, or
    /// UPOS.
    pub label_column: Option<String>,
    /// The columns that a template reads as 0, 1 and so on, named like `label_column`. If empty,
    /// they are all but the label column and the sequence column.
    pub input_columns: Vec<String>,
    /// The column in which a new value starts a sequence, named like `label_column`.
    pub sequence_column: Option<String>,
    /// The names of the labels 0, 1 and so on. Labels that are not integers are read as they are.
    pub label_names: Vec<String>,
    /// Skips comment lines, which start with `#`, in columns and tables.
    pub comments: bool,
    /// Splits running text into tokens; `None` means [`Tokenizer::Words`].
    pub tokenizer: Option<Tokenizer>,
    /// Builds a corpus whose attributes keep the bytes of the input, instead of being in NFC.
    pub skip_normalisation: bool,
    /// For training, the schema whose format and columns are the defaults, as a model's are for
    /// tagging.
    pub inherited_schema: Option<Schema>,
    /// Training drops attributes that occur fewer times than this.
    pub min_count: usize,
    /// Parses the label `?` as any label, and `A|B` as either `A` or `B`.
    pub partial_labels: bool,
    /// Whether a file to tag has gold labels. Training always requires them.
    pub gold: Gold,
    /// Parses as Wapiti, CRFsuite and CRF++ do: the encoding is not validated, a row needs only the
    /// columns that the template reads, and `-DOCSTART-` is an ordinary token.
    pub lenient: bool,
    /// Wapiti's `--me`: each line is a sequence, and raw attributes are prefixed with `u`.
    pub isolated: bool,
}
