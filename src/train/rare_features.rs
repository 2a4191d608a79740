//! The frequency threshold on features, which CRFsuite calls `feature.minfreq`.

use super::WarmStart;
use crate::corpus::Sequences;
use crate::model::{Layout, Table};
use crate::{Error, Parameter, Result};

/// Removes from `layout` the features whose frequency is below `min_frequency`. Each occurrence
/// adds its sequence's weight to the frequency, regardless of the attribute value. The features
/// that have a weight in `prior` are kept.
pub(super) fn remove_rare_features(
    layout: Layout,
    sequences: &Sequences,
    min_frequency: f64,
    prior: Option<&WarmStart>,
) -> Result<Layout> {
    if min_frequency <= 0.0 {
        return Ok(layout);
    }
    let mut frequencies = vec![0.0; layout.get_weight_count()];
    for (frequency, weight) in
        frequencies.iter_mut().zip(prior.iter().flat_map(|it| it.build_weights(&layout)))
    {
        *frequency = if weight == 0.0 { 0.0 } else { min_frequency };
    }
    for sequence_index in 0..sequences.len() {
        let mut add_occurrence = |table: &Table, row: usize, cell: usize| {
            if let Some(index) = table.get_row(row).find_weight_index(cell) {
                frequencies[index] += f64::from(sequences.get_weight(sequence_index));
            }
        };
        let mut previous_labels: &[u32] = &[];
        for token in sequences.get_token_range(sequence_index) {
            let labels = sequences.get_candidate_labels(token);
            for label in labels.iter().map(|&label| label as usize) {
                sequences
                    .nodes
                    .iter_row(token)
                    .for_each(|(id, _)| add_occurrence(layout.get_node_table(), id, label));
                for &from in previous_labels {
                    add_occurrence(
                        layout.get_transition_table(),
                        0,
                        from as usize * layout.get_label_count() + label,
                    );
                }
            }
            previous_labels = labels;
        }
    }
    let filter_table = |table: &Table| {
        let (mut row_starts, mut cells) = (vec![0], Vec::new());
        for row in 0..table.get_row_count() {
            let retained = table
                .get_row(row)
                .iter_entries()
                .filter(|&(_, index)| frequencies[index] >= min_frequency);
            cells.extend(retained.map(|(cell, _)| cell as u32));
            row_starts.push(cells.len() as u32);
        }
        Table::new(table.get_width(), 0, row_starts.into(), cells.into())
    };
    let [transitions, boundaries, edges, nodes] = layout.get_tables();
    let node_frequencies = frequencies[nodes.get_weight_range()].iter().copied();
    if let Some(max_frequency) = node_frequencies.reduce(f64::max).filter(|&it| it < min_frequency)
    {
        let message = format!(
            "{min_frequency} removes every attribute; the highest frequency of an attribute with a \
             label is {max_frequency}"
        );
        return Err(Error::setting(Parameter::MinCount, message));
    }
    Layout::new(
        layout.get_kind(),
        filter_table(transitions)?,
        boundaries.clone(),
        edges.clone(),
        filter_table(nodes)?,
    )
}
