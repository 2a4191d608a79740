//! Span labels such as `B-NP`: a prefix for the token's position in the span, and an entity type.

use super::Scheme;

/// A token's position in its span.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Prefix {
    /// `B`: the first token.
    Begin,
    /// `I` or `M`: a token after the first. In IOB1 it can also start a span.
    Inside,
    /// `E` or `L`: the last token.
    End,
    /// `S` or `U`: the only token.
    Single,
    /// `O`: in no span.
    Outside,
}

/// A parsed label.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct SpanLabel<'a> {
    /// The token's position in its span.
    pub prefix: Prefix,
    /// The label without its prefix. Empty if the label is only a prefix.
    pub entity_type: &'a [u8],
}

impl<'a> SpanLabel<'a> {
    pub const OUTSIDE: Self = Self { prefix: Prefix::Outside, entity_type: b"" };

    /// Parses `label` in [`Notation::Standard`]. Returns `None` if it is not a span label.
    pub fn parse(label: &'a [u8]) -> Option<Self> {
        Notation::Standard.parse_label(label)
    }
}

/// How a label set writes the prefix and the entity type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Notation {
    /// `B-PER`
    Standard,
    /// `B_PER`
    Underscore,
    /// `PER-B` or `PER_B`
    Suffix,
    /// `I-<title>` starts a span, and `<title>` continues it.
    Grobid,
    /// No prefixes: a span is a maximal run of one label.
    Runs,
}

/// Returns whether `label` is a conventional name for the tokens outside every span.
pub(crate) fn is_outside_name(label: &[u8]) -> bool {
    label == b"O" || label.eq_ignore_ascii_case(b"other") || label == b"<other>"
}

impl Notation {
    /// The notations with the letters of BIO, BIOES, BILOU and BMES.
    const LETTERED: [Self; 3] = [Self::Standard, Self::Underscore, Self::Suffix];

    /// Parses `label`. Returns `None` if it is not a span label of this notation.
    pub fn parse_label(self, label: &[u8]) -> Option<SpanLabel<'_>> {
        let (letter, entity_type) = match (self, label) {
            (_, b"O") => return Some(SpanLabel::OUTSIDE),
            (Self::Grobid, [b'I', b'-', name @ ..]) | (Self::Grobid | Self::Runs, name)
                if is_outside_name(name) =>
            {
                return Some(SpanLabel::OUTSIDE);
            }
            (Self::Grobid, [b'I', b'-', entity_type @ ..]) => (b'B', entity_type),
            (Self::Grobid | Self::Runs, _) => (b'I', label),
            (_, &[letter]) => (letter, &[][..]),
            (Self::Standard, &[letter, b'-', ref entity_type @ ..])
            | (Self::Underscore, &[letter, b'_', ref entity_type @ ..])
            | (Self::Suffix, &[ref entity_type @ .., b'-' | b'_', letter]) => (letter, entity_type),
            _ => return None,
        };
        let prefix = match letter {
            b'B' => Prefix::Begin,
            b'I' | b'M' => Prefix::Inside,
            b'E' | b'L' => Prefix::End,
            b'S' | b'U' => Prefix::Single,
            b'O' if entity_type.is_empty() => Prefix::Outside,
            _ => return None,
        };
        Some(SpanLabel { prefix, entity_type })
    }

    /// Returns the notation of `labels`. A `scheme` restricts the choice to its own notations.
    pub fn detect(labels: &[&[u8]], scheme: Option<Scheme>) -> Self {
        let count_parsed = |notation: &Self| {
            labels.iter().filter(|label| notation.parse_label(label).is_some()).count()
        };
        // `max_by_key` returns the last maximum, so reversing prefers `Standard`.
        let lettered = Self::LETTERED.into_iter().rev().max_by_key(count_parsed);
        let lettered = lettered.unwrap_or(Self::Standard);
        match scheme {
            Some(Scheme::Grobid) => Self::Grobid,
            Some(_) => lettered,
            None if has_grobid_labels(labels) => Self::Grobid,
            None if lettered.has_span_labels(labels) => lettered,
            None => Self::Runs,
        }
    }

    /// Returns whether `labels` encode spans in this lettered notation.
    fn has_span_labels(self, labels: &[&[u8]]) -> bool {
        let parsed = Vec::from_iter(labels.iter().filter_map(|label| self.parse_label(label)));
        let has_prefix = |prefix| parsed.iter().any(|label| label.prefix == prefix);
        let is_typed = |label: &SpanLabel<'_>| !label.entity_type.is_empty();
        let is_unparsed = |label: &&&[u8]| self.parse_label(label).is_none();
        let other_count =
            labels.iter().filter(is_unparsed).filter(|label| !is_outside_name(label)).count();
        // Letters such as `S`, `M` and `L` are ambiguous without a `B`, except in the form `S-X`.
        if other_count == 0 {
            return has_prefix(Prefix::Begin)
                || self == Self::Standard && parsed.iter().any(is_typed);
        }
        // Other labels count as outside if the span labels outnumber them and have a `B` that is
        // typed or continued.
        other_count < parsed.len()
            && parsed.iter().any(|label| {
                label.prefix == Prefix::Begin && (is_typed(label) || has_prefix(Prefix::Inside))
            })
    }
}

/// Returns whether no label is `B-X`, and some label `I-X` has an `X` that is a label too or is in
/// angle brackets.
fn has_grobid_labels(labels: &[&[u8]]) -> bool {
    let mut sorted = labels.to_vec();
    sorted.sort_unstable();
    let is_field = |name: &[u8]| {
        matches!(name, [b'<', .., b'>']) || name != b"O" && sorted.binary_search(&name).is_ok()
    };
    !labels.iter().any(|label| label.starts_with(b"B-"))
        && labels.iter().filter_map(|label| label.strip_prefix(b"I-")).any(is_field)
}

/// Returns whether `labels` mark the boundaries of spans.
pub(crate) fn is_span_label_set<'a>(labels: impl IntoIterator<Item = &'a [u8]>) -> bool {
    Notation::detect(&Vec::from_iter(labels), None) != Notation::Runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_splits_label_at_first_hyphen() {
        let label = SpanLabel::parse(b"L-work-of-art").unwrap();
        assert_eq!((label.prefix, label.entity_type), (Prefix::End, &b"work-of-art"[..]));
        assert_eq!(SpanLabel::parse(b"IN"), None);
    }

    #[test]
    fn notation_is_detected_from_label_set() {
        for (expected, label_sets) in [
            (Notation::Standard, &["O B-X I-X", "I-X O", "B M E S", "B-X OTHER", "B I NONE"][..]),
            (Notation::Standard, &["B-X I-X O <pad> [CLS]", "B-E I-E B-S O", "B-X I-X X"]),
            (Notation::Underscore, &["B_PER I_PER O"]),
            (Notation::Suffix, &["PER-B PER-I O", "PER_B PER_I OTHER", "work-of-art-B O"]),
            (Notation::Grobid, &["I-<title> <title>", "I-<date> I-<author>", "I-name name O"]),
            (Notation::Runs, &["DT NN B-X", "S M L", "O", "A B", "A B I N V", "size-S size-M", ""]),
        ] {
            for labels in label_sets {
                let names = Vec::from_iter(labels.split_whitespace().map(str::as_bytes));
                assert_eq!(Notation::detect(&names, None), expected, "{labels}");
            }
        }
    }
}
