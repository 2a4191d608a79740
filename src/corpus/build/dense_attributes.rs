//! Reorders the attributes that every token has, such as the elements of an embedding.

use crate::corpus::Rows;

/// Minimum number of attributes common to all tokens for a dense matrix product to be faster.
const MIN_DENSE_ATTRIBUTES: usize = 16;

/// If every token has the attributes `0..K`, moves them to the front of each row in id order, so
/// that a backend can treat their values as a row of a dense matrix.
pub(super) fn move_dense_attributes_first(rows: &mut Rows) {
    let token_count = rows.starts.len() - 1;
    let min_row_length =
        (0..token_count).map(|token| rows.get_id_range(token).len()).min().unwrap_or(0);
    let Some(values) = rows.values.as_mut().filter(|_| min_row_length >= MIN_DENSE_ATTRIBUTES)
    else {
        return;
    };
    let mut counts = vec![0; min_row_length + 1];
    rows.ids.iter().for_each(|&id| counts[min_row_length.min(id as usize)] += 1);
    let dense_count =
        counts[..min_row_length].iter().take_while(|&&count| count == token_count).count();
    if dense_count < MIN_DENSE_ATTRIBUTES {
        return;
    }
    let (ids, values, mut row) = (rows.ids.make_mut_slice(), values.make_mut_slice(), Vec::new());
    for range in rows.starts.windows(2).map(|bounds| bounds[0] as usize..bounds[1] as usize) {
        let (ids, values) = (&mut ids[range.clone()], &mut values[range]);
        if !ids[..dense_count].iter().copied().eq(0..dense_count as u32) {
            row.clear();
            row.extend(ids.iter().copied().zip(values.iter().copied()));
            row.sort_by_key(|&(id, _)| id.min(dense_count as u32));
            ids.iter_mut()
                .zip(values)
                .zip(&row)
                .for_each(|((id, value), &sorted)| (*id, *value) = sorted);
        }
    }
}
