//! The default output of `tag`: the input's lines with their labels, in the input's format.

use std::io::{self, Write};

use chaincrf::corpus::{ConlluLabel, LineLayout, Marker};
use chaincrf::decode::{Path, Printer, Sink, TaggedSequence, Tagger};

use super::{Args, write_value};

/// The length of a probability with six decimals.
const PROBABILITY_BYTES: usize = 8;

/// The width of the copy that appends a [`PaddedText`].
const PADDED_BYTES: usize = 32;

/// Plain lines are passed to the sink once they take this many bytes.
const MAX_BUFFER_BYTES: usize = 8 << 10;

/// Formats `probability` with six decimals. About ten times faster than `{:.6}`.
fn format_probability(probability: f32) -> [u8; PROBABILITY_BYTES] {
    let (mut text, mut millionths) = ([b'.'; _], (f64::from(probability) * 1e6 + 0.5) as u32);
    for index in [7, 6, 5, 4, 3, 2, 0] {
        (text[index], millionths) = (b'0' + (millionths % 10) as u8, millionths / 10);
    }
    text
}

fn write_probability(writer: &mut impl Write, prefix: u8, probability: f32) -> io::Result<()> {
    writer.write_all(&[prefix])?;
    writer.write_all(&format_probability(probability))
}

/// A text that is appended with a copy of fixed width, which is several times faster than a copy
/// whose length is unpredictable.
#[derive(Clone)]
struct PaddedText {
    bytes: Vec<u8>,
    len: usize,
}

impl PaddedText {
    fn from_parts(parts: &[&[u8]]) -> Self {
        let mut bytes = parts.concat();
        let len = bytes.len();
        bytes.resize(len.max(PADDED_BYTES), 0);
        Self { bytes, len }
    }

    #[inline]
    fn append_to(&self, output: &mut Vec<u8>) {
        let end = output.len() + self.len;
        match self.bytes.as_array::<PADDED_BYTES>() {
            Some(padded) => output.extend_from_slice(padded),
            None => output.extend_from_slice(&self.bytes),
        }
        output.truncate(end);
    }
}

fn write_line(writer: &mut impl Write, text: &[u8]) -> io::Result<()> {
    writer.write_all(text)?;
    writer.write_all(b"\n")
}

/// Writes `delimiter`, then `cell`, which is quoted if a table needs that.
fn write_cell(writer: &mut Sink<'_>, delimiter: u8, cell: &[u8]) -> io::Result<()> {
    writer.write_all(&[delimiter])?;
    if delimiter == b' ' || !cell.iter().any(|&byte| byte == delimiter || byte == b'"') {
        return writer.write_all(cell);
    }
    let escaped = Vec::from_iter(cell.split(|&byte| byte == b'"')).join(&b"\"\""[..]);
    writer.write_all(&[b"\"", &escaped[..], b"\""].concat())
}

/// Writes `column` and a tab. A tab or a line break in `column` is written as in JSON.
fn write_column(writer: &mut Sink<'_>, column: &[u8]) -> io::Result<()> {
    for part in column.split_inclusive(|byte| matches!(byte, b'\t' | b'\r' | b'\n')) {
        match part {
            [text @ .., byte @ (b'\t' | b'\r' | b'\n')] => {
                writer.write_all(text)?;
                write!(writer, "{}", byte.escape_ascii())?;
            }
            text => writer.write_all(text)?,
        }
    }
    writer.write_all(b"\t")
}

/// Prints one line per token, and a blank line after each path.
#[derive(Clone)]
pub struct LinePrinter<'a> {
    args: &'a Args,
    label_names: &'a [String],
    /// For each label, what follows the input's line in plain output.
    line_endings: Vec<PaddedText>,
    /// For each label, a tab and `LABEL:0.000000`; and the offset at which each of those ends.
    zero_marginals: Vec<u8>,
    marginal_ends: Vec<usize>,
    buffer: Vec<u8>,
}

/// A token on one of the paths of a sequence.
#[derive(Clone, Copy)]
struct PathToken<'a> {
    tagged: &'a TaggedSequence<'a>,
    path: &'a Path<'a>,
    rank: usize,
    index: usize,
}

impl PathToken<'_> {
    fn get_label_name(&self) -> &[u8] {
        self.tagged.get_label_name(self.path.labels[self.index])
    }

    fn get_score(&self) -> Option<f32> {
        self.path.token_scores.get(self.index).copied()
    }

    fn get_marginal(&self) -> f32 {
        self.tagged.decoded.get_marginals(self.index)[self.path.labels[self.index] as usize]
    }
}

impl<'a> LinePrinter<'a> {
    pub fn new(args: &'a Args, tagger: &'a Tagger) -> Self {
        let labels = tagger.get_model().get_vocabulary().labels.iter();
        let separator: &[u8] = if args.labels_only { b"" } else { b"\t" };
        let (mut zero_marginals, mut marginal_ends) = (Vec::new(), Vec::new());
        for label in labels.clone() {
            zero_marginals.extend([b"\t", label, b":0.000000"].concat());
            marginal_ends.push(zero_marginals.len());
        }
        Self {
            args,
            label_names: tagger.get_label_names(),
            line_endings: labels
                .map(|it| PaddedText::from_parts(&[separator, it, b"\n"]))
                .collect(),
            zero_marginals,
            marginal_ends,
            buffer: Vec::new(),
        }
    }

    /// Returns `LABEL:probability` for every label, each after `separator`.
    fn format_marginals(&mut self, token: PathToken<'_>, separator: u8) -> &[u8] {
        self.buffer.clone_from(&self.zero_marginals);
        let (text, mut start) = (&mut self.buffer[..], 0);
        let marginals = token.tagged.decoded.get_marginals(token.index);
        for (&end, &probability) in self.marginal_ends.iter().zip(marginals) {
            text[std::mem::replace(&mut start, end)] = separator;
            // With many labels, most probabilities round to zero.
            if probability > 4e-7 {
                text[end - PROBABILITY_BYTES..end]
                    .copy_from_slice(&format_probability(probability));
            }
        }
        &self.buffer
    }

    /// Writes the tokens of a path that has no scores, in a layout that only appends the label.
    fn write_plain_lines(
        &mut self,
        tagged: &TaggedSequence<'_>,
        labels: &[u32],
        writer: &mut Sink<'_>,
    ) -> io::Result<()> {
        let (echoes_input, mut text) = (!self.args.labels_only, std::mem::take(&mut self.buffer));
        text.clear();
        for (index, &label) in labels.iter().enumerate() {
            if echoes_input {
                tagged.get_markers(index).try_for_each(|marker| write_line(&mut text, marker))?;
                text.extend_from_slice(tagged.get_line(index));
            }
            self.line_endings[label as usize].append_to(&mut text);
            if text.len() > MAX_BUFFER_BYTES {
                writer.write_all(&text)?;
                text.clear();
            }
        }
        self.buffer = text;
        writer.write_all(&self.buffer)
    }

    /// Writes the label and its scores, separated by tabs.
    #[inline]
    fn write_label(&mut self, token: PathToken<'_>, writer: &mut Sink<'_>) -> io::Result<()> {
        writer.write_all(token.get_label_name())?;
        if let Some(score) = token.get_score() {
            write_value(writer, "\t", score)?;
        }
        if self.args.marginals {
            write_probability(writer, b'\t', token.get_marginal())?;
            writer.write_all(self.format_marginals(token, b'\t'))?;
        }
        Ok(())
    }

    /// Writes the names of the cells that [`Self::write_table_cells`] appends.
    fn write_table_header(&self, delimiter: u8, writer: &mut Sink<'_>) -> io::Result<()> {
        let names = [
            (true, &["predicted"][..]),
            (self.args.has_headers(), &["rank", "path_score", "path_probability"]),
            (self.args.scores, &["score"]),
            (self.args.marginals, &["probability"]),
        ];
        for name in names.iter().filter(|entry| entry.0).flat_map(|entry| entry.1) {
            write_cell(writer, delimiter, name.as_bytes())?;
        }
        for label in self.label_names.iter().filter(|_| self.args.marginals) {
            write_cell(writer, delimiter, format!("probability:{label}").as_bytes())?;
        }
        Ok(())
    }

    fn write_table_cells(
        &self,
        token: PathToken<'_>,
        delimiter: u8,
        writer: &mut Sink<'_>,
    ) -> io::Result<()> {
        write_cell(writer, delimiter, token.get_label_name())?;
        let mut buffer = [0; 4];
        let prefix = &*char::from(delimiter).encode_utf8(&mut buffer);
        if self.args.has_headers() {
            write_value(writer, prefix, token.rank)?;
            write_value(writer, prefix, token.path.score)?;
            write_value(writer, prefix, token.path.probability)?;
        }
        if let Some(score) = token.get_score() {
            write_value(writer, prefix, score)?;
        }
        if self.args.marginals {
            write_probability(writer, delimiter, token.get_marginal())?;
            for &probability in token.tagged.decoded.get_marginals(token.index) {
                write_probability(writer, delimiter, probability)?;
            }
        }
        Ok(())
    }

    /// Writes the word's line with its label in `field`, and its scores in the MISC field.
    fn write_conllu_line(
        &mut self,
        token: PathToken<'_>,
        field: &ConlluLabel,
        writer: &mut Sink<'_>,
    ) -> io::Result<()> {
        let (mut score, probability) =
            (Vec::new(), self.args.marginals.then(|| format_probability(token.get_marginal())));
        let mut annotations = Vec::new();
        if let Some(value) = token.get_score() {
            write_value(&mut score, "", value)?;
            annotations.push(("Score", &score[..]));
        }
        if let Some(probability) = &probability {
            let marginals = self.format_marginals(token, b',');
            annotations.extend([("Probability", &probability[..]), ("Marginals", &marginals[1..])]);
        }
        field.write_line(
            writer,
            token.tagged.get_line(token.index),
            token.get_label_name(),
            &annotations,
        )
    }

    #[inline]
    fn write_token(
        &mut self,
        token: PathToken<'_>,
        layout: LineLayout<'_>,
        writer: &mut Sink<'_>,
    ) -> io::Result<()> {
        let PathToken { tagged, index, .. } = token;
        match layout {
            LineLayout::Row => {
                writer.write_all(tagged.get_line(index))?;
                writer.write_all(b"\t")?;
            }
            LineLayout::Table { delimiter, .. } => {
                writer.write_all(tagged.get_line(index))?;
                return self.write_table_cells(token, delimiter, writer);
            }
            LineLayout::Conllu(field) => return self.write_conllu_line(token, field, writer),
            _ => {
                let mut columns = tagged.get_columns(index).chain(tagged.get_gold_label(index));
                columns.try_for_each(|column| write_column(writer, column))?;
            }
        }
        self.write_label(token, writer)
    }
}

impl Printer for LinePrinter<'_> {
    fn print_sequence(
        &mut self,
        tagged: &TaggedSequence<'_>,
        writer: &mut Sink<'_>,
    ) -> io::Result<()> {
        self.args.check_forced_labels(tagged);
        let layout = (!self.args.labels_only).then(|| tagged.get_line_layout());
        let write_markers = |index, writer: &mut Sink<'_>| {
            tagged.get_markers(index).try_for_each(|marker| write_line(writer, marker))
        };
        for (rank, path) in (1..).zip(tagged.decoded.paths()) {
            if self.args.has_headers() && !matches!(layout, Some(LineLayout::Table { .. })) {
                write_value(writer, "# rank=", rank)?;
                write_value(writer, " score=", path.score)?;
                write_value(writer, " probability=", path.probability)?;
                writer.write_all(b"\n")?;
            }
            if !self.args.scores
                && !self.args.marginals
                && matches!(layout, None | Some(LineLayout::Row))
            {
                self.write_plain_lines(tagged, path.labels, writer)?;
            } else {
                for index in 0..path.labels.len() {
                    let token = PathToken { tagged, path: &path, rank, index };
                    match layout {
                        Some(layout) => {
                            write_markers(index, writer)?;
                            self.write_token(token, layout, writer)?;
                        }
                        None => self.write_label(token, writer)?,
                    }
                    writer.write_all(b"\n")?;
                }
            }
            if layout.is_some() {
                write_markers(path.labels.len(), writer)?;
            }
            if !matches!(layout, Some(LineLayout::Table { has_sequence_column: true, .. })) {
                writer.write_all(b"\n")?;
            }
        }
        Ok(())
    }

    fn print_marker(&mut self, marker: Marker<'_>, writer: &mut Sink<'_>) -> io::Result<()> {
        if self.args.labels_only {
            return Ok(());
        }
        writer.write_all(marker.line)?;
        match marker.header_delimiter {
            Some(delimiter) => self.write_table_header(delimiter, writer)?,
            None if marker.is_standalone => writer.write_all(b"\n")?,
            None => {}
        }
        writer.write_all(b"\n")
    }
}
