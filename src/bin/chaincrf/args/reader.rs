//! The flags that configure the data file reader.

use chaincrf::corpus::{Format, ReadOptions, Separator, Tokenizer};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::de::DeserializeOwned;

/// Returns a parser that accepts one of `names`, which are the serde names of `T`'s variants.
pub fn make_enum_parser<T: DeserializeOwned + Clone + Send + Sync + 'static>(
    names: &[&'static str],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(names.iter().copied())
        .try_map(|name| serde_json::from_value(name.into()))
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Data")]
pub struct ReaderArgs {
    /// The data format [default: inferred from the file, or as the model was trained]
    #[arg(long, value_name = "NAME", value_parser = make_enum_parser::<Format>(&["columns", "items", "conllu", "jsonl", "table", "text", "raw"]))]
    format: Option<Format>,
    /// The column separator [default: inferred from the first row, or as the model was trained]
    #[arg(long, value_name = "NAME", value_parser = make_enum_parser::<Separator>(&["blank", "tab"]))]
    separator: Option<Separator>,
    /// The character encoding of the data, such as latin1 [default: UTF-8]
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// The label's column: a number from 0, a header's name, a JSON key, a CoNLL-U field or
    /// misc:KEY [default: the last, UPOS, or as the model was trained]
    #[arg(long, value_name = "COLUMN")]
    label_column: Option<String>,
    /// The columns that the template reads as 0, 1 and so on [default: the others, or as the model
    /// was trained]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    input_columns: Vec<String>,
    /// The column in which a new value starts a sequence [default: one named like `sentence`, or as
    /// the model was trained]
    #[arg(long, value_name = "COLUMN")]
    sequence_column: Option<String>,
    /// The names of the integer labels 0, 1 and so on, such as O,B-PER,I-PER [default: as the model
    /// was trained]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    label_names: Vec<String>,
    /// Skip comment lines, which start with # [default: as the model was trained]
    #[arg(long)]
    comments: bool,
    /// How running text is split into tokens [default: words, or as the model was trained]
    #[arg(long, value_name = "NAME", value_parser = make_enum_parser::<Tokenizer>(&["words", "blanks", "characters"]))]
    tokenizer: Option<Tokenizer>,
}

impl ReaderArgs {
    /// Returns the name of the first reader flag that is set.
    pub fn find_first_given_flag(&self) -> Option<&'static str> {
        let flags = [
            ("format", self.format.is_some()),
            ("separator", self.separator.is_some()),
            ("encoding", self.encoding.is_some()),
            ("label-column", self.label_column.is_some()),
            ("input-columns", !self.input_columns.is_empty()),
            ("sequence-column", self.sequence_column.is_some()),
            ("label-names", !self.label_names.is_empty()),
            ("comments", self.comments),
            ("tokenizer", self.tokenizer.is_some()),
        ];
        flags.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }

    pub fn to_read_options(&self) -> ReadOptions {
        ReadOptions {
            format: self.format,
            separator: self.separator,
            encoding: self.encoding.clone(),
            label_column: self.label_column.clone(),
            input_columns: self.input_columns.clone(),
            sequence_column: self.sequence_column.clone(),
            label_names: self.label_names.clone(),
            comments: self.comments,
            tokenizer: self.tokenizer,
            ..ReadOptions::default()
        }
    }
}
