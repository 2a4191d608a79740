//! Reads a file as blocks of whole sequences, and detects the row format from its first rows.

pub(super) mod batch;
mod character_spans;
mod chunker;
pub(super) mod column_selection;
pub(super) mod conllu;
mod conllu_writer;
mod detection;
mod format_checks;
mod format_selection;
mod header_names;
pub(super) mod indexed_attributes;
mod json_keys;
mod jsonl;
mod label_names;
mod layout_checks;
mod model_encoding;
pub(super) mod options;
mod parse;
pub(super) mod row_format;
mod running_text;
pub(super) mod sequence_builder;
mod table;

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use super::normalisation::to_nfc;
use super::text::{READ_BYTES, Source, TextEncoding};
use super::{Dialect, Format, Gold, ReadOptions, Template, Tokenizer, Vocabulary};
use crate::support::error::Diagnostic;
use crate::{Array, Error, Parameter, Result};
use chunker::SequenceChunker;
use detection::{Detector, SAMPLE_BYTES, SAMPLE_LINE_COUNT};
use format_selection::{
    find_extension_format, infer_format, select_format_for_model, validate_options,
};
use label_names::select_label_names;
use model_encoding::{BlockDecoder, select_encoding};
use parse::{check_text, iter_line_ranges};
pub(super) use row_format::RowFormat;

/// The maximum product of a block's size and the number of template lines. Each line gives every
/// token an attribute, so this bounds the size of the expanded block.
const MAX_BLOCK_BYTES_TIMES_LINES: usize = 4 << 20;
const MIN_BLOCK_BYTES: usize = 128;

/// The text of whole sequences, which [`Batch::parse`](super::Batch::parse) can parse on any
/// thread.
#[derive(Debug, Clone)]
pub struct Block {
    pub(super) text: Array<u8>,
    /// The line number of the first line.
    pub(super) first_line_number: u64,
    /// Whether the text contains the header of a table.
    pub(super) has_header: bool,
    pub(super) row_format: Arc<RowFormat>,
}

impl Block {
    /// Creates an error located at the line that contains byte `offset`.
    pub(super) fn make_line_error(&self, offset: usize, diagnostic: Diagnostic) -> Error {
        let line_index = memchr::memchr_iter(b'\n', &self.text[..offset]).count();
        let line = iter_line_ranges(&self.text).nth(line_index).unwrap_or_default();
        diagnostic.into_line_error(
            &self.row_format.path,
            self.first_line_number + line_index as u64,
            &self.text[line.to_range()],
        )
    }
}

/// Yields a file's [`Block`]s in order, in constant memory. For a pipe it yields the buffered input
/// as soon as a sequence is complete. Iteration ends after an error.
pub struct Reader {
    pub(super) source: Source,
    row_format: Arc<RowFormat>,
    options: ReadOptions,
    /// The vocabulary of the model that the file is read for; `None` in training.
    vocabulary: Option<Vocabulary>,
    block_decoder: BlockDecoder,
    /// Regroups the blocks of `source`, if they can end within a sequence.
    chunker: Option<SequenceChunker>,
    /// Whether the labels to score are under a key of CoNLL-U's MISC field that has not occurred.
    is_label_key_absent: bool,
    has_failed: bool,
    requires_forced_labels: bool,
}

impl Reader {
    /// Opens a file to tag or score with `vocabulary`; `-` is standard input.
    pub fn open(
        path: impl AsRef<Path>,
        vocabulary: &Vocabulary,
        options: &ReadOptions,
    ) -> Result<Self> {
        Self::from_input(path.as_ref(), None, Some(vocabulary), options)
    }

    /// Like [`Self::open`], for any stream. `name` is used as its path.
    pub fn new(
        name: impl AsRef<Path>,
        stream: impl Read + Send + 'static,
        vocabulary: &Vocabulary,
        options: &ReadOptions,
    ) -> Result<Self> {
        Self::from_input(name.as_ref(), Some(Box::new(stream)), Some(vocabulary), options)
    }

    /// Opens a labelled file without a model, as training does.
    pub fn open_labelled(path: impl AsRef<Path>, options: &ReadOptions) -> Result<Self> {
        Self::from_input(path.as_ref(), None, None, options)
    }

    fn from_input(
        path: &Path,
        stream: Option<super::text::Stream>,
        vocabulary: Option<&Vocabulary>,
        options: &ReadOptions,
    ) -> Result<Self> {
        let (mut options, accepts_any_bytes) = (options.clone(), options.lenient);
        let inherited_schema = options.inherited_schema.clone();
        let schema = vocabulary.map(|it| &it.schema).or(inherited_schema.as_ref());
        let extension_format = find_extension_format(path);
        if let Some(schema) = schema.filter(|_| extension_format != Some(Format::Jsonl)) {
            options.format = options.format.or(schema.is_format_forced.then_some(schema.format));
        }
        match vocabulary {
            None => options.gold = Gold::Required,
            Some(Vocabulary { schema, template, .. }) => {
                options.partial_labels |= schema.partial_labels && options.gold == Gold::Required;
                options.isolated |= schema.isolated;
                options.template.clone_from(template);
            }
        }
        let encoding = select_encoding(options.encoding.as_deref(), vocabulary)?;
        let mut source = match stream {
            Some(stream) => Source::from_stream(path, stream, encoding)?,
            None => Source::open(path, encoding)?,
        };
        let mut requested_format = options.format.or(extension_format);
        if requested_format.is_none() && vocabulary.is_none_or(|it| it.template.is_some()) {
            let first_line = source.peek_first_line()?;
            requested_format =
                infer_format(path, &first_line, &options, schema, vocabulary.is_some());
        }
        let format = match vocabulary {
            None => requested_format.unwrap_or_default(),
            Some(vocabulary) => {
                select_format_for_model(vocabulary, requested_format, &options, path)?
            }
        };
        validate_options(&options, format)?;
        options.lenient |= vocabulary.is_some_and(|vocabulary| vocabulary.schema.lenient);
        if vocabulary.is_none() && options.template.is_some() && !format.is_templated() {
            return Err(Error::setting(
                Parameter::Template,
                "not supported for item or raw data, which lists its attributes",
            ));
        }
        let has_sequence_column = options.sequence_column.is_some()
            || schema.is_some_and(|it| it.format == format && it.sequence_column.is_some());
        source.ends_block_at_any_line = options.isolated
            || has_sequence_column
            || matches!(format, Format::Table | Format::Jsonl | Format::Text);
        let fallback = match encoding {
            TextEncoding::Fallback(fallback) => Some(fallback.output_encoding()),
            _ => None,
        };
        let fallback = fallback.filter(|&it| it != encoding_rs::UTF_8 && source.encoding.is_none());
        let dialect = options.template.as_ref().map(Template::get_dialect);
        let has_labels = match options.gold {
            Gold::Optional => !matches!(format, Format::Raw | Format::Text),
            gold => gold == Gold::Required,
        };
        let default_tokenizer = match (format, vocabulary) {
            (Format::Text, None) => Tokenizer::Blanks,
            _ => Tokenizer::default(),
        };
        let normalised_labels =
            vocabulary.filter(|it| it.schema.is_normalised).map(|it| it.labels.iter());
        let non_ascii_labels = normalised_labels.into_iter().flatten().filter(|it| !it.is_ascii());
        let mut row_format = RowFormat {
            path: source.path.clone(),
            format,
            separator: options.separator.unwrap_or_default(),
            delimiter: None,
            header: None,
            encoding: source.encoding,
            is_detected: false,
            allowed_column_counts: 1..=usize::MAX,
            min_labelled_column_count: if has_labels { 0 } else { usize::MAX },
            input_column_count: usize::from(format == Format::Text),
            selection: None,
            column_names: Default::default(),
            index_column: None,
            label_names: select_label_names(&options, schema)?,
            conllu_label: Default::default(),
            has_character_spans: false,
            tokenizer: options
                .tokenizer
                .or(schema.and_then(|it| it.tokenizer))
                .unwrap_or(default_tokenizer),
            comments: matches!(format, Format::Columns | Format::Table)
                && (options.comments || schema.is_some_and(|schema| schema.comments)),
            known_labels: Default::default(),
            label_spellings: non_ascii_labels.map(|it| (to_nfc(it).into(), it.into())).collect(),
            has_mixed_whitespace: false,
            has_wapiti_whitespace: format == Format::Raw
                || options.lenient && format == Format::Columns && dialect == Some(Dialect::Wapiti),
            is_format_forced: !options.lenient
                && options.format.is_some()
                && Format::from_path(path).is_some_and(|inferred| inferred != format),
            requires_labels: options.gold == Gold::Required,
            partial_labels: options.partial_labels,
            lenient: options.lenient,
            isolated: options.isolated,
        };
        if format == Format::Conllu {
            row_format.select_conllu_fields(&options, schema, vocabulary)?;
        }
        let mut reader = Self {
            is_label_key_absent: vocabulary.is_some()
                && row_format.requires_labels
                && row_format.conllu_label.misc_key.is_some(),
            source,
            row_format: row_format.into(),
            options,
            vocabulary: vocabulary.cloned(),
            block_decoder: BlockDecoder::Undecided { fallback, accepts_any_bytes },
            chunker: None,
            has_failed: false,
            requires_forced_labels: false,
        };
        reader.limit_block_expansion(MAX_BLOCK_BYTES_TIMES_LINES);
        Ok(reader)
    }

    /// Makes reading fail if the first rows have no label column, which forced decoding requires.
    pub fn expect_forced_labels(&mut self) {
        self.requires_forced_labels = true;
    }

    /// Sets the approximate size of the blocks that follow. A pipe can give smaller ones.
    pub(crate) fn set_block_bytes(&mut self, block_bytes: usize) {
        self.source.read_bytes = block_bytes;
    }

    /// Shrinks the blocks that follow, so that their size times the number of template lines is at
    /// most about `max_bytes_times_lines`.
    pub(crate) fn limit_block_expansion(&mut self, max_bytes_times_lines: usize) {
        let line_count = self.options.template.as_ref().map_or(1, |it| it.get_parsed_lines().len());
        let block_bytes = (max_bytes_times_lines / line_count).clamp(MIN_BLOCK_BYTES, READ_BYTES);
        self.source.read_bytes = self.source.read_bytes.min(block_bytes);
    }

    /// Returns the path of the input, as shown in error messages.
    pub fn get_path(&self) -> &Path {
        &self.source.path
    }

    /// Returns the format in which the input is read.
    pub fn get_format(&self) -> Format {
        self.row_format.format
    }

    fn read_block(&mut self) -> Result<Option<Block>> {
        while let Some(mut block) = self.read_lines()? {
            if !self.row_format.is_detected {
                self.detect_row_format(&mut block)?;
            }
            self.is_label_key_absent =
                self.is_label_key_absent && !self.row_format.conllu_label.may_occur_in(&block.text);
            let Some(chunker) = &mut self.chunker else { return Ok(Some(block)) };
            if let Some(block) = chunker.push_lines(&block.text)? {
                return Ok(Some(block));
            }
        }
        if self.is_label_key_absent {
            return Err(self.row_format.conllu_label.make_absent_key_error(self.get_path()));
        }
        Ok(self.chunker.take().and_then(SequenceChunker::finish))
    }

    /// Returns the next block of the source, in UTF-8.
    fn read_lines(&mut self) -> Result<Option<Block>> {
        let Some((text, first_line_number)) = self.source.read_block()? else { return Ok(None) };
        let row_format = Arc::clone(&self.row_format);
        let mut block = Block { text, first_line_number, has_header: false, row_format };
        if let Some(vocabulary) = &self.vocabulary {
            self.block_decoder.decode_block(&mut block, vocabulary)?;
        }
        Ok(Some(block))
    }

    /// Completes the row format, if `block` has a row.
    fn detect_row_format(&mut self, block: &mut Block) -> Result<()> {
        if self.vocabulary.is_none() && !self.row_format.lenient {
            self.extend_to_sample(block)?;
        }
        let text = &*self.row_format.normalise_whitespace(&block.text);
        let detector = Detector {
            options: &self.options,
            vocabulary: self.vocabulary.as_ref(),
            requires_forced_labels: self.requires_forced_labels,
            text,
        };
        let row_format = check_text(text, &self.row_format)
            .and_then(|()| detector.detect_row_format(&self.row_format))
            .map_err(|(offset, diagnostic)| block.make_line_error(offset, diagnostic))?;
        let Some(row_format) = row_format else { return Ok(()) };
        if self.requires_forced_labels && !row_format.has_labels() {
            let path = row_format.path.display();
            let message = format!("{path} has no label column to constrain decoding");
            return Err(Error::setting(Parameter::Forcing, message));
        }
        self.row_format = row_format.into();
        (block.row_format, block.has_header) =
            (Arc::clone(&self.row_format), self.row_format.header.is_some());
        // Only the chunker finds the sequences in blocks that can end at any row.
        let has_rows = matches!(self.row_format.format, Format::Table | Format::Columns);
        if has_rows && self.source.ends_block_at_any_line && !self.row_format.isolated {
            self.chunker = Some(SequenceChunker::new(block));
        }
        Ok(())
    }

    /// Appends the following blocks to `block` until it has a whole sample, so that the columns
    /// that are selected for training do not depend on the block size.
    fn extend_to_sample(&mut self, block: &mut Block) -> Result<()> {
        while block.text.len() < SAMPLE_BYTES
            && memchr::memchr_iter(b'\n', &block.text).count() < SAMPLE_LINE_COUNT
            && let Some(next) = self.read_lines()?
        {
            block.text.to_mut().extend_from_slice(&next.text);
        }
        Ok(())
    }
}

impl Iterator for Reader {
    type Item = Result<Block>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_failed {
            return None;
        }
        self.read_block().inspect_err(|_| self.has_failed = true).transpose()
    }
}
