//! Labels the rows of a Java string as `wapiti label` labels those of a file.

use chaincrf::Error;
use chaincrf::corpus::Format;
use chaincrf::decode::Tagger;
use chaincrf::model::Model;

use crate::Result;
use crate::java_string::{encode_utf8, find_unit};

const TAB: u16 = b'\t' as u16;
const LINE_FEED: u16 = b'\n' as u16;
const CARRIAGE_RETURN: u16 = b'\r' as u16;

/// Returns whether `byte` separates columns: C's `isspace`.
fn is_separator(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

/// One line of input.
struct Row<'a> {
    /// The line as given, without its terminator.
    units: &'a [u16],
    /// The UTF-8 text of its input columns.
    columns: &'a [u8],
}

pub struct Labeller {
    tagger: Tagger,
    /// The number of leading columns that the model reads.
    column_count: usize,
    /// `--check`: whether the last column is a label, and not input.
    has_gold_labels: bool,
}

impl Labeller {
    /// Opens the model of `label [--check] -m PATH`. `PATH` may contain spaces.
    pub fn from_arguments(arguments: &str) -> Result<Self> {
        let (flags, path) = arguments.split_once(" -m ").unwrap_or_default();
        let has_gold_labels = match Vec::from_iter(flags.split_ascii_whitespace())[..] {
            ["label"] => false,
            ["label", "--check" | "-c"] => true,
            _ => Err(format!("expected `label [--check] -m PATH`, found {arguments:?}"))?,
        };
        let path = path.trim_ascii();
        let tagger = Tagger::new(&Model::open(path)?)?;
        let vocabulary = tagger.get_model().get_vocabulary();
        let column_count = match &vocabulary.template {
            _ if vocabulary.schema.isolated => Err(format!("{path}: the model needs `--me`"))?,
            Some(template) => template.get_column_count(),
            None if vocabulary.schema.format == Format::Raw => usize::MAX,
            None => Err(format!("{path}: the model has no template, so it cannot read rows"))?,
        };
        Ok(Self { tagger, column_count, has_gold_labels })
    }

    /// Returns each row of `text` with a tab and its label, and a blank line after each sequence.
    pub fn label_text(&self, text: &[u16]) -> Result<Vec<u16>> {
        let (utf8_text, mut rows) = (encode_utf8(text), Vec::new());
        let mut output = Vec::with_capacity(text.len() + text.len() / 4 + 64);
        let (mut remaining, mut remaining_bytes) = (text, &utf8_text[..]);
        for line_number in 1.. {
            let (units, rest) = remaining.split_at(find_unit(remaining, |unit| unit == LINE_FEED));
            // A line has at least as many bytes as code units.
            let extra_bytes = remaining_bytes[units.len()..].iter().take_while(|&&it| it != b'\n');
            let (line, rest_bytes) = remaining_bytes.split_at(units.len() + extra_bytes.count());
            let line_end = line.iter().rposition(|byte| !is_separator(byte));
            if let Some(line_end) = line_end {
                let columns = match self.has_gold_labels {
                    true => &line[..line[..line_end].iter().rposition(is_separator).unwrap_or(0)],
                    false => line,
                };
                let units = units.strip_suffix(&[CARRIAGE_RETURN]).unwrap_or(units);
                rows.push(Row { units, columns });
            }
            if !rows.is_empty() && (line_end.is_none() || rest.is_empty()) {
                let first_line_number = line_number + usize::from(line_end.is_some()) - rows.len();
                self.label_sequence(&rows, first_line_number, &mut output)?;
                rows.clear();
            }
            if rest.is_empty() {
                break;
            }
            (remaining, remaining_bytes) = (&rest[1..], &rest_bytes[1..]);
        }
        Ok(output)
    }

    fn label_sequence(
        &self,
        rows: &[Row<'_>],
        first_line_number: usize,
        output: &mut Vec<u16>,
    ) -> Result<()> {
        let columns = rows.iter().map(|row| {
            row.columns.split(is_separator).filter(|it| !it.is_empty()).take(self.column_count)
        });
        let labels = self.tagger.tag(columns).map_err(|error| match error {
            Error::Sequence { token_index, message, .. } => {
                format!("line {}: {message}", first_line_number + token_index.unwrap_or(0))
            }
            error => error.to_string(),
        })?;
        for (row, label) in rows.iter().zip(labels) {
            output.extend_from_slice(row.units);
            output.push(TAB);
            output.extend(label.encode_utf16());
            output.push(LINE_FEED);
        }
        output.push(LINE_FEED);
        Ok(())
    }
}
