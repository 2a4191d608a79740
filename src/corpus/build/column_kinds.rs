//! Classifies the input columns, so that the built-in template suits them.

use std::collections::BTreeSet;

use unicode_segmentation::UnicodeSegmentation;

use crate::corpus::Batch;
use crate::corpus::template::ColumnKind;

/// The number of tokens that are examined. With fewer, every column is text.
pub(super) const SAMPLE_TOKENS: usize = 64;

/// A column of characters has at least this many distinct fields in the sample, and a column of
/// real numbers has this many that are not integers. With fewer, it is a column of categories.
const MIN_DISTINCT_FIELDS: usize = 12;

/// Returns the kind of each of the first `column_count` columns of the data that starts with
/// `first_batches`.
pub(super) fn detect_column_kinds(first_batches: &[Batch], column_count: usize) -> Vec<ColumnKind> {
    let tokens =
        first_batches.iter().flat_map(|batch| batch.tokens.iter().map(move |it| (batch, it)));
    let tokens = Vec::from_iter(tokens.take(SAMPLE_TOKENS));
    if tokens.len() < SAMPLE_TOKENS {
        return vec![ColumnKind::Text; column_count];
    }
    let detect_kind = |column| {
        let fields = tokens.iter().map(|(batch, token)| {
            let range = batch.fields[token.fields.to_range()].get(column)?;
            str::from_utf8(batch.get_text(*range)).ok()
        });
        fields.collect::<Option<_>>().map_or(ColumnKind::Text, |fields| classify_fields(&fields))
    };
    (0..column_count).map(detect_kind).collect()
}

fn classify_fields(fields: &BTreeSet<&str>) -> ColumnKind {
    let numbers: Option<Vec<f32>> =
        fields.iter().map(|it| fast_float2::parse(it.trim_ascii()).ok()).collect();
    let count_fractions =
        |numbers: Vec<f32>| numbers.iter().filter(|it| it.fract().abs() > 0.0).count();
    if numbers.map_or(0, count_fractions) >= MIN_DISTINCT_FIELDS {
        ColumnKind::Real
    } else if fields.len() >= MIN_DISTINCT_FIELDS
        && fields.iter().all(|it| it.graphemes(true).nth(1).is_none())
    {
        ColumnKind::Character
    } else {
        ColumnKind::Text
    }
}
