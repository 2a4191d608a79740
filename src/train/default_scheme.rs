//! Infers the labelling scheme that the training labels follow.

use crate::Communicator;
use crate::corpus::{Corpus, Sequences, UNKNOWN};
use crate::labels::{Constraints, Scheme};
use crate::support::communicator::ReduceOp;

/// Annotation errors leave some ill-formed spans in real data. IOB1 data has them in nearly every
/// sequence.
const MAX_VIOLATING_PERCENT: usize = 1;

/// Returns the scheme that the gold labels on all ranks of `communicator` follow, if any.
pub(super) fn infer_scheme(corpus: &Corpus, communicator: Communicator) -> Option<Scheme> {
    let labels = &corpus.vocabulary.labels;
    // These two have the same rules.
    let has_middle_label = labels.iter().any(|label| label == b"M" || label.starts_with(b"M-"));
    let skipped_scheme = if has_middle_label { Scheme::Bioes } else { Scheme::Bmes };
    Scheme::ALL.into_iter().filter(|&scheme| scheme != skipped_scheme).find(|&scheme| {
        Constraints::from_scheme(scheme, labels.iter()).is_ok_and(|constraints| {
            allows_every_length(&constraints)
                && are_constraints_followed(&constraints, &corpus.sequences, communicator)
        })
    })
}

fn is_boundary_free(constraints: &Constraints, label: u32) -> bool {
    constraints.is_allowed(None, Some(label)) && constraints.is_allowed(Some(label), None)
}

/// Returns whether some label can be repeated for a whole sequence, so that decoding cannot fail.
fn allows_every_length(constraints: &Constraints) -> bool {
    (0..constraints.label_count as u32).any(|label| {
        is_boundary_free(constraints, label) && constraints.is_allowed(Some(label), Some(label))
    })
}

/// Returns whether `constraints` hold in nearly all the sequences that have a constrained label,
/// and each label occurs in a sequence in which they hold. Pairs with a partial label are ignored.
fn are_constraints_followed(
    constraints: &Constraints,
    sequences: &Sequences,
    communicator: Communicator,
) -> bool {
    let is_constrained = Vec::from_iter(
        (0..constraints.label_count as u32).map(|it| !is_boundary_free(constraints, it)),
    );
    // The number of tokens with each label, in the sequences that violate the constraints and in
    // those that do not.
    let mut label_counts = [false, true].map(|_| vec![0_usize; constraints.label_count]);
    let mut sequence_counts = [0_usize; 2];
    for sequence in 0..sequences.len() {
        let path = sequences.labels.get(sequences.get_token_range(sequence)).unwrap_or_default();
        let is_valid = usize::from(constraints.is_path_allowed(path));
        let mut has_constrained_label = false;
        for &label in path.iter().filter(|&&label| label != UNKNOWN) {
            label_counts[is_valid][label as usize] += 1;
            has_constrained_label |= is_constrained[label as usize];
        }
        sequence_counts[is_valid] += usize::from(has_constrained_label);
    }
    communicator.all_reduce(ReduceOp::Sum, &mut sequence_counts);
    label_counts.iter_mut().for_each(|counts| communicator.all_reduce(ReduceOp::Sum, counts));
    let [violating_count, valid_count] = sequence_counts;
    let mut count_pairs = label_counts[0].iter().zip(&label_counts[1]);
    valid_count > 0
        && 100 * violating_count <= MAX_VIOLATING_PERCENT * (violating_count + valid_count)
        && count_pairs.all(|(&violating, &valid)| violating == 0 || valid > 0)
}
