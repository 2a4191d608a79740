//! Feature templates, whose lines generate attributes from the columns of a token.

mod builtin;
mod function;
mod lexicons;
mod standard_regex;
mod syntax;
mod translate;
mod wapiti_match;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(super) use builtin::ColumnKind;
pub(super) use function::Function;
use function::Operation;
pub(super) use syntax::{Macro, Position};
use syntax::{ParsedLine, Parser};

use super::lexicon::Lexicon;
use super::text::{BOM, read_text_file};
use crate::corpus::storage::sequences::{EDGES, NODES};
use crate::support::error::Diagnostic;
use crate::support::limits::{MAX_TEMPLATE_BYTES, MAX_TEMPLATE_MACROS};
use crate::{Error, Result};

/// The syntax and semantics of a template.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    /// The Wapiti and CRF++ syntaxes plus additional functions. Operates on Unicode characters, and
    /// names attributes as CRF++ does.
    #[default]
    Native,
    /// Wapiti's patterns, which operate on bytes.
    Wapiti,
    /// CRF++'s templates.
    Crfpp,
}

impl Dialect {
    /// Returns the placeholder that a macro reads `distance` positions before the first token (if
    /// negative) or after the last.
    pub(crate) fn format_boundary_token(self, distance: isize) -> String {
        match self {
            Self::Wapiti if distance < -4 => "_x-#".into(),
            Self::Wapiti if distance > 4 => "_x+#".into(),
            Self::Wapiti => format!("_x{distance:+}"),
            Self::Native | Self::Crfpp => format!("_B{distance:+}"),
        }
    }
}

/// A parsed template. Clones share the parsed lines.
#[derive(Clone)]
pub struct Template {
    dialect: Dialect,
    line_texts: Arc<[Arc<[u8]>]>,
    lines: Arc<[Line]>,
    /// The lexicons that `%lexicon` macros read, in order of name.
    lexicons: Vec<Lexicon>,
    path: PathBuf,
    column_count: usize,
    can_generate_nul: bool,
}

/// The column and the token offset from which an attribute takes its value.
#[derive(Clone, Copy)]
pub(super) struct ValueSource {
    pub row: isize,
    pub column: usize,
}

/// A template line, or one column of a line with a `%value` macro. Its attribute name concatenates
/// `literals[0]`, the result of `macros[0]`, `literals[1]` and so on.
#[derive(Clone)]
pub(super) struct Line {
    text: Arc<[u8]>,
    line_number: u64,
    /// Whether the line generates a node attribute and an edge attribute, in that order.
    pub has_kind: [bool; 2],
    /// Whether this is the line that enables the label-to-label transitions.
    is_transition_line: bool,
    pub literals: Vec<Vec<u8>>,
    pub macros: Vec<Macro>,
    /// `None` if the attribute's value is 1.
    pub value: Option<ValueSource>,
}

impl Line {
    /// Returns whether the attribute's value is 1, and each macro is a function of one field.
    pub fn is_field_local(&self) -> bool {
        self.value.is_none() && self.macros.iter().all(|macro_call| macro_call.lexicon.is_none())
    }

    fn iter_columns(&self) -> impl Iterator<Item = usize> {
        self.macros.iter().map(|it| it.column).chain(self.value.map(|it| it.column))
    }
}

impl Template {
    /// The path shown in errors for a template that has no file, such as one stored in a model.
    const UNNAMED_PATH: &str = "<template>";

    /// Reads a template file.
    pub fn open(path: impl AsRef<Path>, dialect: Dialect) -> Result<Self> {
        let path = path.as_ref();
        let text =
            read_text_file(path, "template", MAX_TEMPLATE_BYTES, Diagnostic::into_template_error)?;
        Self::from_text(path, &text, dialect)
    }

    /// Parses the text of a template file.
    pub fn parse(text: impl AsRef<[u8]>, dialect: Dialect) -> Result<Self> {
        Self::from_text(Path::new(Self::UNNAMED_PATH), text.as_ref(), dialect)
    }

    /// Parses lines in the form that a model stores, without trimming or comment removal.
    pub fn from_lines(
        lines: impl IntoIterator<Item = impl AsRef<[u8]>>,
        dialect: Dialect,
    ) -> Result<Self> {
        let lines = lines.into_iter().map(|line| line.as_ref().to_vec());
        Self::from_numbered_lines(
            Path::new(Self::UNNAMED_PATH),
            (1..).zip(lines),
            Parser::for_stored_lines(dialect),
        )
    }

    fn from_text(path: &Path, text: &[u8], dialect: Dialect) -> Result<Self> {
        if text.len() > MAX_TEMPLATE_BYTES {
            let message = format!("the template exceeds the limit of {MAX_TEMPLATE_BYTES} bytes");
            return Err(Error::file(path, message));
        }
        let terminator = if text.contains(&b'\n') { b'\n' } else { b'\r' };
        let lines =
            (1..).zip(text.split(|&byte| byte == terminator)).filter_map(|(line_number, line)| {
                let mut line = line.strip_prefix(BOM).unwrap_or(line);
                while let Some(stripped) = line.strip_suffix(b"\r") {
                    line = stripped;
                }
                Some((line_number, syntax::normalise_line(line, dialect)?))
            });
        Self::from_numbered_lines(path, lines, Parser::for_source_text(dialect))
    }

    fn from_numbered_lines(
        path: &Path,
        texts: impl Iterator<Item = (u64, Vec<u8>)>,
        mut parser: Parser,
    ) -> Result<Self> {
        let (mut line_texts, mut lines) = (Vec::new(), Vec::new());
        let (mut macro_count, mut repeated_bytes, mut has_transition_line) =
            (0_usize, 0_usize, false);
        for (line_number, text) in texts {
            let text = Arc::<[u8]>::from(text);
            let make_error = |it: Diagnostic| it.into_template_error(path, line_number, &text);
            let ParsedLine { literals, macros, value_macro } =
                parser.parse_line(&text).map_err(make_error)?;
            let value_count = value_macro.as_ref().map_or(0, |it| it.columns.size_hint().0);
            let added_macro_count =
                macros.len().saturating_mul(value_count.max(1)).saturating_add(value_count);
            macro_count = macro_count.saturating_add(added_macro_count.max(1));
            repeated_bytes = repeated_bytes.saturating_add(value_count.saturating_mul(text.len()));
            if macro_count > MAX_TEMPLATE_MACROS || repeated_bytes > MAX_TEMPLATE_BYTES {
                let message = format!(
                    "the template exceeds the limit of {MAX_TEMPLATE_MACROS} macros or \
                     {MAX_TEMPLATE_BYTES} bytes"
                );
                let help = "use fewer lines; a line with %value counts once for each column";
                return Err(make_error(Diagnostic::new(message, help)));
            }
            let first_byte = text[0].to_ascii_lowercase();
            let is_transition_line =
                first_byte != b'u' && added_macro_count == 0 && !has_transition_line;
            has_transition_line |= is_transition_line;
            let has_kind = [first_byte != b'b', first_byte != b'u' && !is_transition_line];
            line_texts.push(text.clone());
            let line = Line {
                text,
                line_number,
                has_kind,
                is_transition_line,
                literals,
                macros,
                value: None,
            };
            let Some(value_macro) = value_macro else {
                lines.push(line);
                continue;
            };
            // In the attribute's name, the column number replaces the macro.
            lines.extend(value_macro.columns.map(|column| {
                let mut line = line.clone();
                let offset = value_macro.literal_offset;
                line.literals[value_macro.literal_index]
                    .splice(offset..offset, column.to_string().into_bytes());
                Line { value: Some(ValueSource { row: value_macro.row, column }), ..line }
            }));
        }
        if lines.is_empty() {
            return Err(Error::file(path, "the template has no U or B line"));
        }
        let columns_read = lines.iter().flat_map(Line::iter_columns).map(|it| it.saturating_add(1));
        let column_count = columns_read.max().unwrap_or(0);
        let mut macros = lines.iter().flat_map(|line| &line.macros);
        let can_generate_nul =
            macros.any(|it| matches!(it.function.operation, Operation::OverrunningMatch(_)));
        Ok(Self {
            dialect: parser.get_dialect(),
            line_texts: line_texts.into(),
            lexicons: Vec::new(),
            lines: lines.into(),
            path: path.to_owned(),
            column_count,
            can_generate_nul,
        })
    }

    /// If the [transition line](Self::get_transition_line) is repeated, makes every copy generate
    /// the same edge attribute, so that the copies share their weights as in Wapiti and CRF++. The
    /// native format does not record this, so the model must be saved in that tool's format.
    #[doc(hidden)]
    pub fn share_repeated_transitions(mut self) -> Self {
        let transition_line = self.get_transition_line();
        if self.iter_lines().filter(|&line| Some(line) == transition_line).count() > 1 {
            for line in Arc::make_mut(&mut self.lines) {
                line.has_kind[EDGES] |= std::mem::take(&mut line.is_transition_line);
            }
        }
        self
    }

    /// Returns whether a macro can give a NUL, at which the attribute name must be truncated.
    pub(super) fn can_generate_nul(&self) -> bool {
        self.can_generate_nul
    }

    /// Iterates over the text before the first macro of each line that has a `%m` macro.
    pub(super) fn iter_match_prefixes(&self) -> impl Iterator<Item = &[u8]> {
        let is_match = |macro_call: &Macro| {
            matches!(
                macro_call.function.operation,
                Operation::Match(_) | Operation::OverrunningMatch(_)
            )
        };
        let lines = self.lines.iter().filter(move |line| line.macros.iter().any(is_match));
        lines.map(|line| &line.literals[0][..])
    }

    /// Returns the dialect.
    pub fn get_dialect(&self) -> Dialect {
        self.dialect
    }

    /// Iterates over the lines in the form that a model stores and [`Self::from_lines`] parses.
    pub fn iter_lines(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.line_texts.iter().map(|text| &text[..])
    }

    /// Returns whether `other` has the same dialect and lines, whatever its lexicons.
    pub(crate) fn has_same_lines(&self, other: &Self) -> bool {
        self.dialect == other.dialect && self.line_texts == other.line_texts
    }

    /// Returns the required input column count: the highest column index read, plus one.
    pub fn get_column_count(&self) -> usize {
        self.column_count
    }

    /// Returns the first `B` or `*` line without a macro. It enables the label-to-label transitions
    /// and generates no edge attribute. Wapiti and CRF++ models store the transition weights under
    /// its text.
    pub fn get_transition_line(&self) -> Option<&[u8]> {
        self.lines.iter().find(|line| line.is_transition_line).map(|line| &line.text[..])
    }

    /// Returns whether the template enables the label-to-label transitions.
    pub fn has_transitions(&self) -> bool {
        self.get_transition_line().is_some()
    }

    /// Returns whether the template generates edge attributes.
    pub fn has_edges(&self) -> bool {
        self.lines.iter().any(|line| line.has_kind[EDGES])
    }

    pub(super) fn get_parsed_lines(&self) -> &[Line] {
        &self.lines
    }

    /// Stops the line at `line_index` from generating its node attribute.
    pub(super) fn disable_node_attribute(&mut self, line_index: usize) {
        Arc::make_mut(&mut self.lines)[line_index].has_kind[NODES] = false;
    }

    /// Checks that every macro reads a column below `column_count` and other than `label_column`.
    pub(crate) fn validate_columns(
        &self,
        column_count: usize,
        label_column: Option<usize>,
    ) -> Result<()> {
        for line in self.lines.iter() {
            let mut columns_read = line.iter_columns();
            if let Some(column) =
                columns_read.find(|&column| column >= column_count || Some(column) == label_column)
            {
                let reason =
                    if Some(column) == label_column { "is the label" } else { "does not exist" };
                let valid_columns = match column_count {
                    _ if column < column_count => String::new(),
                    0 => "; there is no input column".into(),
                    1 => "; the only input column is 0".into(),
                    2 => "; the input columns are 0 and 1".into(),
                    _ => format!("; the input columns are 0 to {}", column_count - 1),
                };
                let help = "columns count from 0, and a template may not read the label";
                let diagnostic =
                    Diagnostic::new(format!("column {column} {reason}{valid_columns}"), help);
                return Err(diagnostic.into_template_error(
                    &self.path,
                    line.line_number,
                    &line.text,
                ));
            }
        }
        Ok(())
    }
}

impl PartialEq for Template {
    fn eq(&self, other: &Self) -> bool {
        self.has_same_lines(other) && self.lexicons == other.lexicons
    }
}

impl fmt::Debug for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ", self.dialect)?;
        f.debug_list().entries(self.iter_lines().map(String::from_utf8_lossy)).finish()
    }
}
