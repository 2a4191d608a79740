//! The parser for one template line, in each dialect.

use std::ops::RangeInclusive;

use super::Dialect;
use super::function::{CharacterUnit, Function, Operation, Pattern};
use super::standard_regex::{StandardRegex, find_standard_syntax};
use crate::support::error::{Diagnostic, escape_for_display};
use crate::support::limits::{MAX_OFFSET, MAX_REGEX_BYTES};

/// Which token a macro reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Position {
    /// An offset from the current token.
    Relative(isize),
    /// A position in the sequence: 1 is the first token and -1 is the last.
    Absolute(isize),
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Macro {
    pub position: Position,
    pub column: usize,
    /// The name of a lexicon. If set, `function` applies to the token's tag in that lexicon, rather
    /// than to its field.
    pub lexicon: Option<String>,
    pub function: Function,
}

/// A `%value` macro.
pub(super) struct ValueMacro {
    pub row: isize,
    pub columns: RangeInclusive<usize>,
    /// The macro's position: the index of the literal that contains it, and its offset in that.
    pub literal_index: usize,
    pub literal_offset: usize,
}

/// The parts of one line.
pub(super) struct ParsedLine {
    /// The text before, between and after `macros`.
    pub literals: Vec<Vec<u8>>,
    pub macros: Vec<Macro>,
    pub value_macro: Option<ValueMacro>,
}

/// The native macros, each with the arguments that follow its row and column.
const NATIVE_MACROS: [(&str, &str); 11] = [
    ("x", ""),
    ("lower", ""),
    ("prefix", ",length"),
    ("suffix", ",length"),
    ("shape", "] or %shape[row,column,length"),
    ("test", ",\"regex\""),
    ("match", ",\"regex\""),
    ("t", ",\"regex\""),
    ("m", ",\"regex\""),
    ("lexicon", ",\"name\""),
    ("value", "] or %value[row,first-last"),
];

/// Strips comments and whitespace from `raw` as `dialect` does, and for Wapiti lowercases the first
/// byte. Returns `None` for a line that the dialect skips.
pub(super) fn normalise_line(raw: &[u8], dialect: Dialect) -> Option<Vec<u8>> {
    let mut line = match dialect {
        Dialect::Crfpp if matches!(raw.first(), Some(b'U' | b'B')) => raw,
        Dialect::Crfpp => b"",
        Dialect::Wapiti => {
            let line = raw.split(|&byte| byte == b'#').next()?;
            &line[..=line.iter().rposition(|&byte| !byte.is_ascii_whitespace() && byte != 0x0b)?]
        }
        Dialect::Native => raw[..find_comment_start(raw)].trim_ascii(),
    }
    .to_vec();
    let first = line.first_mut()?;
    if dialect == Dialect::Wapiti {
        first.make_ascii_lowercase();
    }
    Some(line)
}

/// Returns the offset at which a native line's comment starts, or the line length. A comment starts
/// with `#` at the start of the line or after whitespace, outside any regex.
fn find_comment_start(line: &[u8]) -> usize {
    let (mut offset, mut in_macro) = (0, false);
    while let Some(&byte) = line.get(offset) {
        match byte {
            b'#' if offset == 0 || line[offset - 1].is_ascii_whitespace() => break,
            b'%' | b']' => in_macro = byte == b'%',
            b'"' if in_macro => {
                offset += take_until_quote(&line[offset + 1..]).map_or(0, |regex| regex.len() + 1)
            }
            _ => {}
        }
        offset += 1;
    }
    offset
}

/// Returns the text before the first unescaped double quote.
fn take_until_quote(text: &[u8]) -> Option<&[u8]> {
    let mut offset = 0;
    while *text.get(offset)? != b'"' {
        offset += 1 + usize::from(text[offset] == b'\\');
    }
    Some(&text[..offset])
}

/// Parses template lines, and tracks the total size of their regexes.
#[derive(Default)]
pub(super) struct Parser {
    dialect: Dialect,
    /// Whether standard regex syntax in `%t` and `%m` is an error.
    rejects_standard_syntax: bool,
    regex_bytes: usize,
    compiled_regex_bytes: usize,
}

impl Parser {
    /// Creates a parser for a template that a user has written.
    pub fn for_source_text(dialect: Dialect) -> Self {
        Self { dialect, rejects_standard_syntax: dialect == Dialect::Native, ..Self::default() }
    }

    /// Creates a parser for the template of a model, whose regexes must keep their meaning.
    pub fn for_stored_lines(dialect: Dialect) -> Self {
        Self { dialect, ..Self::default() }
    }

    pub fn get_dialect(&self) -> Dialect {
        self.dialect
    }

    pub fn parse_line(&mut self, mut line: &[u8]) -> Result<ParsedLine, Diagnostic> {
        if !matches!(line.first(), Some(b'U' | b'u' | b'B' | b'b' | b'*')) {
            let help =
                "start it with U (scores a label), B (a transition), * (both) or # (comment)";
            return Err(Diagnostic::new("the line does not start with U, B or *", help));
        }
        if line.contains(&b'\n') {
            return Err(Diagnostic::new(
                "the line contains a line break",
                "pass each template line as a separate string",
            ));
        }
        if self.dialect == Dialect::Native && str::from_utf8(line).is_err() {
            return Err(Diagnostic::new(
                "the line is not valid UTF-8",
                "save the template as UTF-8",
            ));
        }
        if self.dialect == Dialect::Native && line.iter().any(|byte| matches!(byte, 0 | b'\r')) {
            let help = "save the template as UTF-8, with LF or CRLF line endings";
            return Err(Diagnostic::new("the line contains a NUL or a carriage return", help));
        }
        let mut parsed =
            ParsedLine { literals: vec![Vec::new()], macros: Vec::new(), value_macro: None };
        while let Some(offset) = memchr::memchr(b'%', line) {
            parsed.literals[parsed.macros.len()].extend(&line[..offset]);
            let mut cursor = Cursor { rest: &line[offset + 1..], dialect: self.dialect };
            self.parse_macro(&mut cursor, &mut parsed)?;
            line = cursor.rest;
        }
        parsed.literals[parsed.macros.len()].extend(line);
        Ok(parsed)
    }

    /// Parses the text after a `%`, and adds the macro to `line`.
    fn parse_macro(
        &mut self,
        cursor: &mut Cursor<'_>,
        line: &mut ParsedLine,
    ) -> Result<(), Diagnostic> {
        let raw_name = cursor.take_while(u8::is_ascii_alphabetic);
        let (name, display_name) = (raw_name.to_ascii_lowercase(), escape_for_display(raw_name));
        let signature = NATIVE_MACROS.iter().find(|it| it.0.as_bytes() == name);
        let Some((_, extra_argument)) = signature.filter(|_| match self.dialect {
            Dialect::Crfpp => raw_name == b"x",
            Dialect::Wapiti => matches!(&*name, b"x" | b"t" | b"m"),
            Dialect::Native => true,
        }) else {
            let help = match self.dialect {
                Dialect::Crfpp => "CRF++ has only %x[row,column]".into(),
                Dialect::Wapiti => "Wapiti has %x, %t and %m".into(),
                Dialect::Native => {
                    format!("the macros are %{}", NATIVE_MACROS.map(|it| it.0).join(", %"))
                }
            };
            return Err(Diagnostic::new(format!("`%{display_name}` is not a macro"), help));
        };
        let make_syntax_diagnostic = || {
            let help = format!("write it as %{display_name}[row,column{extra_argument}]");
            Diagnostic::new(format!("the macro `%{display_name}` is malformed"), help)
        };
        let unit = if self.dialect == Dialect::Native {
            CharacterUnit::Character
        } else {
            CharacterUnit::Byte
        };
        let (position, column) =
            cursor.parse_row_and_column().ok_or_else(make_syntax_diagnostic)?;
        let (Position::Relative(distance) | Position::Absolute(distance)) = position;
        let max_offset = if self.dialect == Dialect::Crfpp { 8 } else { MAX_OFFSET };
        if distance.unsigned_abs() > max_offset {
            let message = format!("row {distance} exceeds the limit of {max_offset} tokens");
            return Err(Diagnostic::new(message, "use a smaller row offset"));
        }
        if matches!((&*name, position), (b"lexicon" | b"value", Position::Absolute(_))) {
            let message = format!("`%{display_name}` does not support a row with `@`");
            return Err(Diagnostic::new(message, "count the row from the current token"));
        }
        let mut lexicon = None;
        let operation = match &*name {
            b"value" => {
                let columns =
                    cursor.parse_column_range(column).ok_or_else(make_syntax_diagnostic)?;
                let literal_index = line.macros.len();
                let literal_offset = line.literals[literal_index].len();
                let value_macro =
                    ValueMacro { row: distance, columns, literal_index, literal_offset };
                return line.value_macro.replace(value_macro).map_or(Ok(()), |_| {
                    let message = "the line has more than one %value macro";
                    Err(Diagnostic::new(message, "put each on a line of its own"))
                });
            }
            b"lexicon" => {
                let lexicon_name = cursor.parse_string().ok_or_else(make_syntax_diagnostic)?;
                lexicon = Some(String::from_utf8_lossy(lexicon_name).into_owned());
                Operation::Copy
            }
            b"test" | b"match" => {
                let source = cursor.parse_string().ok_or_else(make_syntax_diagnostic)?;
                self.count_regex_bytes(source)?;
                let regex = StandardRegex::new(source, &mut self.compiled_regex_bytes)?;
                if name == b"test" {
                    Operation::StandardTest(regex)
                } else {
                    Operation::StandardMatch(regex)
                }
            }
            b"t" | b"m" => {
                let source = cursor.parse_string().ok_or_else(make_syntax_diagnostic)?;
                self.count_regex_bytes(source)?;
                if self.rejects_standard_syntax
                    && let Some(operator) = find_standard_syntax(source)
                {
                    return Err(diagnose_standard_syntax(&display_name, operator));
                }
                let pattern = Pattern::new(source, unit)?;
                match (&*name, self.dialect) {
                    (b"t", _) => Operation::Test(pattern),
                    (_, Dialect::Wapiti) if pattern.can_overrun() => {
                        Operation::OverrunningMatch(pattern)
                    }
                    _ => Operation::Match(pattern),
                }
            }
            b"prefix" => {
                Operation::Prefix(cursor.parse_length().ok_or_else(make_syntax_diagnostic)?)
            }
            b"suffix" => {
                Operation::Suffix(cursor.parse_length().ok_or_else(make_syntax_diagnostic)?)
            }
            b"shape" if cursor.rest.trim_ascii_start().starts_with(b",") => {
                Operation::Shape(cursor.parse_length().ok_or_else(make_syntax_diagnostic)?)
            }
            b"shape" => Operation::Shape(1),
            _ => Operation::Copy,
        };
        cursor.consume_byte(b']').ok_or_else(make_syntax_diagnostic)?;
        let lowercase = (name == b"lower" || raw_name[0].is_ascii_uppercase()).then_some(unit);
        let function = Function { operation, lowercase };
        line.macros.push(Macro { position, column, lexicon, function });
        line.literals.push(Vec::new());
        Ok(())
    }

    fn count_regex_bytes(&mut self, source: &[u8]) -> Result<(), Diagnostic> {
        self.regex_bytes += source.len() + 2;
        if self.regex_bytes > MAX_REGEX_BYTES {
            let message =
                format!("the total regex size exceeds the limit of {MAX_REGEX_BYTES} bytes");
            let help = "put lists of words in a lexicon, or precompute these features as columns";
            return Err(Diagnostic::new(message, help));
        }
        Ok(())
    }
}

/// Describes `operator`, a part of the regex of the macro `name`, which is `t` or `m` in any case.
fn diagnose_standard_syntax(name: &str, operator: &[u8]) -> Diagnostic {
    let replacement =
        format!("%{name}{}", if name.eq_ignore_ascii_case("t") { "est" } else { "atch" });
    let message = format!(
        "%{name} takes Wapiti's regex syntax, in which `{}` is literal text; {replacement} takes \
         standard syntax",
        escape_for_display(operator)
    );
    let literal_advice = match operator[0] {
        b'\\' => "remove the backslash".into(),
        first_byte => format!("write `\\{}`", char::from(first_byte)),
    };
    let help =
        format!("replace %{name} with {replacement}; to match the text itself, {literal_advice}");
    Diagnostic::new(message, help)
}

struct Cursor<'a> {
    rest: &'a [u8],
    dialect: Dialect,
}

impl<'a> Cursor<'a> {
    fn take_while(&mut self, predicate: impl Fn(&u8) -> bool) -> &'a [u8] {
        let taken;
        (taken, self.rest) =
            self.rest.split_at(self.rest.iter().take_while(|byte| predicate(byte)).count());
        taken
    }

    fn skip_whitespace(&mut self) {
        if self.dialect != Dialect::Crfpp {
            self.rest = self.rest.trim_ascii_start();
        }
    }

    fn consume_byte(&mut self, byte: u8) -> Option<()> {
        self.skip_whitespace();
        self.rest = self.rest.strip_prefix(&[byte])?;
        Some(())
    }

    fn parse_number(&mut self, radix: u32) -> Option<u32> {
        self.skip_whitespace();
        let digits = self.take_while(|&byte| char::from(byte).is_digit(radix));
        u32::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
    }

    /// Parses `[row,column`.
    fn parse_row_and_column(&mut self) -> Option<(Position, usize)> {
        let has_extended_syntax = self.dialect != Dialect::Crfpp;
        self.consume_byte(b'[')?;
        let is_absolute = has_extended_syntax && self.consume_byte(b'@').is_some();
        let is_negative = self.consume_byte(b'-').is_some();
        if has_extended_syntax && !is_negative {
            self.consume_byte(b'+');
        }
        // Wapiti reads the row with C's `%i`.
        let radix = match (self.dialect, self.rest) {
            (Dialect::Wapiti, [b'0', b'x' | b'X', rest @ ..]) => {
                self.rest = rest;
                16
            }
            (Dialect::Wapiti, [b'0', ..]) => 8,
            _ => 10,
        };
        let magnitude = isize::try_from(self.parse_number(radix)?).ok()?;
        let row = if is_negative { -magnitude } else { magnitude };
        self.consume_byte(b',')?;
        let position = if is_absolute { Position::Absolute(row) } else { Position::Relative(row) };
        Some((position, self.parse_number(10)? as usize))
    }

    /// Parses `,length`.
    fn parse_length(&mut self) -> Option<usize> {
        self.consume_byte(b',')?;
        self.parse_number(10).filter(|&length| length > 0).map(|length| length as usize)
    }

    /// Parses `]` or `-last]`, after the column `first`.
    fn parse_column_range(&mut self, first: usize) -> Option<RangeInclusive<usize>> {
        let last = self
            .consume_byte(b'-')
            .map_or(Some(first), |()| Some(self.parse_number(10)? as usize))?;
        self.consume_byte(b']')?;
        (first <= last).then_some(first..=last)
    }

    /// Parses `,"text"`.
    fn parse_string(&mut self) -> Option<&'a [u8]> {
        self.consume_byte(b',')?;
        self.consume_byte(b'"')?;
        let source = take_until_quote(self.rest)?;
        self.rest = &self.rest[source.len() + 1..];
        Some(source)
    }
}
