//! Splits text into the units in which phrases are compared.

use unicode_normalization::UnicodeNormalization;

/// Calls `visit` with each unit of `text`, case-folded and in NFC. A unit is a maximal run of cased
/// letters, or any other single character except whitespace.
pub(super) fn visit_units(text: &[u8], mut visit: impl FnMut(&str)) {
    let folded = fold_case(text);
    let mut rest = folded.trim_start();
    while let Some(first) = rest.chars().next() {
        let cased_length = rest.find(|it: char| !it.is_lowercase()).unwrap_or(rest.len());
        let (unit, remainder) = rest.split_at(cased_length.max(first.len_utf8()));
        visit(unit);
        rest = remainder.trim_start();
    }
}

fn fold_case(text: &[u8]) -> String {
    if text.is_ascii() {
        return String::from_utf8_lossy(text).to_ascii_lowercase();
    }
    // The pass through upper case equates `ß` with `ss`, and `ς` with `σ`.
    let uppercase = String::from_utf8_lossy(text).to_lowercase().to_uppercase();
    let lowercase = uppercase.chars().flat_map(char::to_lowercase);
    // Word processors substitute the typographic apostrophe. U+FEFF starts a concatenated file.
    lowercase
        .filter(|&it| it != '\u{feff}')
        .map(|it| if it == '’' { '\'' } else { it })
        .nfc()
        .collect()
}
