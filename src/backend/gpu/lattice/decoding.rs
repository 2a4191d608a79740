//! Viterbi and marginals, whose results are read back one block at a time.

use rayon::prelude::*;

use super::batch::Batch;
use super::corpus::SequenceRange;
use super::stages::Stages;
use crate::Result;
use crate::backend::gpu::runtime::memory::Buffer;
use crate::backend::gpu::runtime::recorder::Recorder;
use crate::backend::gpu::runtime::transfer::{MappedWords, Readback};
use crate::backend::gpu::vector::Vector;
use crate::backend::{Decoding, Marginals, Paths};
use crate::support::memory;

/// The number of words that a thread copies at a time.
const TASK_WORDS: usize = 1 << 15;

/// A block's sequences in the order of the corpus, each with its first token in the lattice.
struct BlockOrder {
    ranges: Vec<(SequenceRange, usize)>,
    token_count: usize,
}

impl BlockOrder {
    fn new(ranges: &[SequenceRange]) -> Self {
        let mut token_count = 0;
        let mut ranges = Vec::from_iter(ranges.iter().map(|range| {
            token_count += range.tokens.len();
            (range.clone(), token_count - range.tokens.len())
        }));
        // Sequences of one length are already in order, and this sort merges such runs.
        ranges.sort_by_key(|(range, _)| range.sequence);
        Self { ranges, token_count }
    }

    /// Calls `copy` with each sequence's first token in the lattice and its rows of `output`, which
    /// has `width` elements for each token of the corpus. The first write to each page costs more
    /// than the device's work, so a large block uses every thread.
    fn copy_rows<T: Send>(
        &self,
        mut output: &mut [T],
        width: usize,
        copy: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let task_count = (self.token_count * width / TASK_WORDS).max(1);
        let mut tasks = Vec::new();
        for task in self.ranges.chunks(self.ranges.len().div_ceil(task_count)).rev() {
            let (earlier, rows) = output.split_at_mut(task[0].0.tokens.start * width);
            tasks.push((task, rows));
            output = earlier;
        }
        tasks.into_par_iter().for_each(|(task, rows)| {
            for (SequenceRange { tokens, .. }, first_token) in task {
                let start = (tokens.start - task[0].0.tokens.start) * width;
                copy(*first_token, &mut rows[start..][..tokens.len() * width]);
            }
        });
    }
}

impl Batch<'_> {
    /// Runs `work` on each block, and reads back `outputs`: buffers, each with its words for each
    /// token. `consume` receives the index and the words of each, while the next block runs.
    fn decode(
        &mut self,
        weights: &Vector,
        decoding: Decoding,
        work: impl Fn(&mut Stages) -> Result<()>,
        outputs: &[(&Buffer, usize)],
        mut consume: impl FnMut(&BlockOrder, usize, &MappedWords),
    ) -> Result<()> {
        let device = std::sync::Arc::clone(&self.device);
        let mut receive = |block: Option<(Vec<Readback>, BlockOrder)>| {
            let Some((readbacks, order)) = block else { return Ok(()) };
            readbacks.into_iter().enumerate().try_for_each(|(index, readback)| {
                device.receive(readback, |words| consume(&order, index, words))
            })
        };
        let (mut recorder, mut pass) = (Recorder::new(&device), self.begin_pass(weights)?);
        self.prepare_blocks(false)?;
        pass.load_weights(&mut recorder, &mut self.stamp, self.sequences.get_token_count())?;
        let mut pending = None;
        self.visit_blocks(&mut recorder, &pass, false, |stages, block, ranges| {
            if decoding == Decoding::Forced {
                stages.mask_labels()?;
            }
            work(stages)?;
            if stages.is_forward_only {
                return Ok(());
            }
            let sources =
                outputs.iter().map(|&(buffer, width)| (buffer, width * block.batch.token_count));
            let readbacks = stages.recorder.submit_readbacks(&Vec::from_iter(sources))?;
            receive(pending.replace((readbacks, BlockOrder::new(ranges))))
        })?;
        receive(pending)?;
        device.check_status()
    }

    /// Without `needs_probabilities`, only log Z is read back.
    pub(in crate::backend::gpu) fn compute_marginals(
        &mut self,
        weights: &Vector,
        decoding: Decoding,
        needs_probabilities: bool,
    ) -> Result<Marginals> {
        let (label_count, stride) = (self.layout.label_count, self.layout.stride);
        let workspace = std::sync::Arc::clone(&self.workspace);
        let outputs = [(&workspace.token_terms, 4), (&workspace.residual, stride)];
        let outputs = &outputs[..1 + usize::from(needs_probabilities)];
        let mut log_z = vec![0.0; self.sequences.len()];
        let probability_count =
            usize::from(needs_probabilities) * self.sequences.get_token_count() * label_count;
        let mut probabilities = memory::allocate_zeroed::<f32>(probability_count);
        let work = |stages: &mut Stages| {
            stages.recorder.clear_prefix(&workspace.token_terms, 4 * stages.batch.token_count);
            stages.compute_marginals(0)
        };
        let mut terms = Vec::<[f32; 4]>::new();
        self.decode(weights, decoding, work, outputs, |order, output_index, words| {
            if output_index == 1 {
                return order.copy_rows(&mut probabilities, label_count, |first_token, rows| {
                    let rows = (first_token..).zip(rows.chunks_exact_mut(label_count));
                    rows.for_each(|(token, row)| words.copy_to(token * stride, row));
                });
            }
            for (range, first_token) in &order.ranges {
                terms.resize(range.tokens.len(), [0.0; 4]);
                words.copy_to(4 * first_token, &mut terms);
                log_z[range.sequence] +=
                    terms.iter().map(|it| f64::from(it[0]) + f64::from(it[1])).sum::<f64>();
            }
        })?;
        Ok(Marginals { log_z, probabilities })
    }

    pub(in crate::backend::gpu) fn run_viterbi(
        &mut self,
        weights: &Vector,
        decoding: Decoding,
    ) -> Result<Paths> {
        let token_terms = self.workspace.token_terms.clone();
        let mut labels = memory::allocate_zeroed::<u32>(self.sequences.get_token_count());
        let mut scores = memory::allocate_zeroed::<f32>(self.sequences.get_token_count());
        let work = |stages: &mut Stages| stages.run_viterbi();
        self.decode(weights, decoding, work, &[(&token_terms, 2)], |order, _, words| {
            order.copy_rows(&mut labels, 1, |token, rows| words.copy_to(token, rows));
            order.copy_rows(&mut scores, 1, |token, rows| {
                words.copy_to(order.token_count + token, rows)
            });
        })?;
        Ok(Paths { labels, scores })
    }
}
