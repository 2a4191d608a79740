//! The synthetic corpora that the suites share.

use std::fmt;

use chaincrf::bench::Workload;
use chaincrf::model::Pairs;
use chaincrf::synthetic::SyntheticConfig;
use criterion::Throughput;

use crate::runner::WorkloadScale;

/// The mean lengths of sentences and of documents.
const SENTENCE_LENGTH: usize = 24;
const DOCUMENT_LENGTH: usize = 2000;

/// The dimensions of a workload, displayed in the form `y22-t24-seen-200000`.
#[derive(Debug, Clone, Copy)]
pub struct ProblemSize {
    label_count: usize,
    /// The mean length of a sequence.
    mean_length: usize,
    features: Pairs,
    token_count: usize,
}

/// Returns sizes with 2 to 1,024 labels, at sentence length and at document length.
pub fn list_lattice_sizes(scale: WorkloadScale) -> impl Iterator<Item = ProblemSize> {
    let make_sizes = move |power: u32| {
        [SENTENCE_LENGTH, DOCUMENT_LENGTH]
            .map(|mean_length| ProblemSize::new(2usize.pow(power), mean_length, Pairs::Seen, scale))
    };
    (1..=10).flat_map(make_sizes)
}

/// Returns representative sizes: few labels, CoNLL-2000's dimensions with `Seen` and `All`
/// features, document-length sequences, and many labels.
pub fn list_typical_sizes(scale: WorkloadScale) -> [ProblemSize; 6] {
    use Pairs::{All, Seen};
    [
        (4, SENTENCE_LENGTH, Seen),
        (22, SENTENCE_LENGTH, Seen),
        (22, SENTENCE_LENGTH, All),
        (22, DOCUMENT_LENGTH, Seen),
        (130, SENTENCE_LENGTH, Seen),
        (460, SENTENCE_LENGTH, Seen),
    ]
    .map(|(label_count, mean_length, features)| {
        ProblemSize::new(label_count, mean_length, features, scale)
    })
}

impl ProblemSize {
    /// The token count is inversely proportional to `label_count` squared, to bound the pass time.
    fn new(label_count: usize, mean_length: usize, features: Pairs, scale: WorkloadScale) -> Self {
        let (max_arc_count, min_token_count, max_token_count) = match scale {
            WorkloadScale::Full => (1 << 31, 10_000, 200_000),
            WorkloadScale::Reduced => (1 << 24, mean_length.max(100), 20_000),
            WorkloadScale::SmokeTest => (1 << 22, 16, 4000),
        };
        let token_count = usize::clamp(
            max_arc_count / (label_count * label_count),
            min_token_count,
            max_token_count,
        );
        Self { label_count, mean_length, features, token_count }
    }

    pub fn get_throughput(self, pass_count: usize) -> Throughput {
        Throughput::Elements((pass_count * self.token_count) as u64)
    }

    pub fn generate_workload(self) -> Workload {
        let Self { label_count, mean_length, features, token_count } = self;
        let length_range = mean_length / 4..=mean_length * 7 / 4;
        Workload::generate(
            &SyntheticConfig {
                token_count,
                label_count,
                length_range,
                ..SyntheticConfig::default()
            },
            features,
        )
        .unwrap()
    }
}

impl fmt::Display for ProblemSize {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let features = if self.features == Pairs::Seen { "seen" } else { "all" };
        write!(
            formatter,
            "y{}-t{}-{features}-{}",
            self.label_count, self.mean_length, self.token_count
        )
    }
}
