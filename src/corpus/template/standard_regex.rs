//! Regexes in the syntax of the `regex` crate, and the detection of that syntax in Wapiti's.

use regex::bytes::{Regex, RegexBuilder};

use crate::support::error::Diagnostic;

/// The compiled sizes that a regex is tried with. It is charged the first that suffices.
const SIZE_LIMITS: [usize; 2] = [1 << 20, 10 << 20];

/// The limit on the sum of the sizes that a template's regexes are charged.
const MAX_TOTAL_COMPILED_BYTES: usize = 256 << 20;

/// The regex of a `%test` or `%match` macro.
#[derive(Debug, Clone)]
pub(crate) struct StandardRegex {
    regex: Regex,
    /// The index of the first named group, if there is one.
    result_group: Option<usize>,
}

impl PartialEq for StandardRegex {
    fn eq(&self, other: &Self) -> bool {
        self.regex.as_str() == other.regex.as_str()
    }
}

impl StandardRegex {
    /// Compiles `source`, and adds its size to `total_compiled_bytes`.
    pub fn new(source: &[u8], total_compiled_bytes: &mut usize) -> Result<Self, Diagnostic> {
        let mut builder = RegexBuilder::new(&String::from_utf8_lossy(source));
        for size_limit in SIZE_LIMITS {
            if *total_compiled_bytes + size_limit > MAX_TOTAL_COMPILED_BYTES {
                let limit = MAX_TOTAL_COMPILED_BYTES / SIZE_LIMITS[0];
                let message = format!(
                    "the template exceeds the limit of {limit} %test and %match macros; one that \
                     compiles to more than 1 MiB counts as 10"
                );
                return Err(Diagnostic::new(message, "use fewer regexes"));
            }
            match builder.size_limit(size_limit).build() {
                Ok(regex) => {
                    *total_compiled_bytes += size_limit;
                    let result_group = regex.capture_names().position(|name| name.is_some());
                    return Ok(Self { regex, result_group });
                }
                Err(regex::Error::CompiledTooBig(_)) => {}
                Err(error) => {
                    // The earlier lines repeat the regex.
                    let description = error.to_string();
                    let cause = description.rsplit("error: ").next().unwrap_or_default();
                    let help = "the syntax is that of https://docs.rs/regex, which has no \
                                look-around and no backreferences";
                    return Err(Diagnostic::new(format!("the regex is invalid: {cause}"), help));
                }
            }
        }
        let message = "the regex compiles to more than the limit of 10 MiB";
        Err(Diagnostic::new(message, "use smaller repetition counts"))
    }

    pub fn is_match(&self, field: &[u8]) -> bool {
        self.regex.is_match(field)
    }

    /// Returns the first match, or its first named group if the regex has one.
    pub fn find<'a>(&self, field: &'a [u8]) -> Option<&'a [u8]> {
        let found = match self.result_group {
            Some(group) => self.regex.captures(field)?.get(group),
            None => self.regex.find(field),
        };
        found.map(|found| found.as_bytes())
    }
}

/// Returns a part of `source` that is an operator in standard syntax but literal text in Wapiti's.
/// An operator that would be invalid or useless, such as an unpaired bracket, is taken as text.
pub(super) fn find_standard_syntax(source: &[u8]) -> Option<&[u8]> {
    let body = source.strip_prefix(b"^").unwrap_or(source);
    // The offset and the byte of each unescaped symbol.
    let (mut symbols, mut offset) = (Vec::new(), 0);
    while let Some(&byte) = body.get(offset) {
        match (byte, body.get(offset + 1)) {
            (b'\\', Some(escaped))
                if escaped.is_ascii_alphanumeric()
                    && !b"adlpsuw".contains(&escaped.to_ascii_lowercase()) =>
            {
                return Some(&body[offset..offset + 2]);
            }
            (b'\\', _) => offset += 1,
            _ => symbols.push((offset, byte)),
        }
        offset += 1;
    }
    symbols.iter().enumerate().find_map(|(index, &(offset, byte))| {
        let closing_byte = match byte {
            b'+' if offset > 0 => return Some(&body[offset..=offset]),
            b'|' if offset > 0 && !matches!(&body[offset + 1..], b"" | b"$") => {
                return Some(&body[offset..=offset]);
            }
            b'[' => b']',
            b'(' => b')',
            b'{' if offset > 0 => b'}',
            _ => return None,
        };
        let &(end, _) =
            symbols[index..].iter().find(|it| it.1 == closing_byte && it.0 > offset + 1)?;
        Some(&body[offset..=end])
    })
}
