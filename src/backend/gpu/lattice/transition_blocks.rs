//! The list of the blocks of 4 × 4 transitions that have a weight, for the exact sparse step.

use crate::model::Layout;

/// With fewer labels, the dense product is as fast.
const MIN_LABELS: usize = 64;

/// The blocks of the diagonal are always listed, so there is at least one for each quad.
#[derive(Debug)]
pub struct TransitionBlocks {
    pub block_count: usize,
    /// The end of `tables`; see `lattice.wgsl`. The integers are stored as exact floats.
    pub words: Vec<f32>,
}

impl TransitionBlocks {
    /// Returns `None` if the model has edge attributes, or if most blocks have a weight.
    pub fn new(layout: &Layout) -> Option<Self> {
        let (label_count, table) = (layout.get_label_count(), layout.get_transition_table());
        let quad_count = label_count.div_ceil(4);
        if label_count < MIN_LABELS || layout.get_edge_table().get_row_count() > 0 {
            return None;
        }
        let get_block =
            |&cell: &u32| [cell as usize % label_count / 4, cell as usize / label_count / 4];
        let diagonal = (0..quad_count).map(|quad| [quad, quad]);
        // Each block as its target quad and its source quad.
        let mut forward =
            Vec::from_iter(table.get_row(0).cells?.iter().map(get_block).chain(diagonal));
        forward.sort_unstable();
        forward.dedup();
        if 2 * forward.len() > quad_count * quad_count {
            return None;
        }
        let mut backward = Vec::from_iter(forward.iter().map(|&[target, source]| [source, target]));
        backward.sort_unstable();

        let block_count = forward.len();
        let mut words = Vec::new();
        for (blocks, offset) in [(&forward, 0), (&backward, block_count)] {
            let find_start = |quad| offset + blocks.partition_point(|block| block[0] < quad);
            words.extend((0..quad_count).map(find_start));
        }
        words.push(2 * block_count);
        let encode_block = |[target, source]: &[usize; 2]| target * quad_count + source;
        words.extend(forward.iter().chain(&backward).map(encode_block));
        words.resize(words.len().next_multiple_of(4), 0);
        Some(Self { block_count, words: words.into_iter().map(|word| word as f32).collect() })
    }
}
