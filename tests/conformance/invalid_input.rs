//! Kernels index without bounds checks, so `prepare_batch` must reject invalid sequences.

use chaincrf::Error;
use chaincrf::backend::TrainingBackend;
use chaincrf::corpus::{Rows, Sequences};

use crate::case::{Case, CaseConfig};

type Corruption = fn(&mut Sequences);

fn get_edges_mut(sequences: &mut Sequences) -> &mut Rows {
    sequences.edges.as_mut().unwrap()
}

pub fn prepare_batch_rejects_invalid_sequences(backends: &[impl TrainingBackend]) {
    let case = Case::new(CaseConfig::with_all_options(3), &[9, 8, 7]);
    assert_eq!(
        (
            case.layout.get_node_table().get_row_count(),
            case.layout.get_edge_table().get_row_count()
        ),
        (12, 5)
    );
    let corruptions: [(&str, Corruption); 13] = [
        ("a node attribute id out of range", |data| data.nodes.ids.to_mut()[0] = 12),
        ("an edge attribute id out of range", |data| get_edges_mut(data).ids.to_mut()[0] = 5),
        ("a label out of range", |data| data.labels.to_mut()[0] = 3),
        ("an allowed label out of range", |data| {
            data.allowed.as_mut().unwrap().ids.to_mut()[0] = 3
        }),
        ("too few labels", |data| data.labels.to_mut().truncate(5)),
        ("unsorted sequence offsets", |data| data.starts.to_mut().swap(1, 2)),
        ("a sequence offset out of range", |data| data.starts.to_mut()[3] += 1),
        ("a row offset out of range", |data| data.nodes.starts.to_mut()[1] = u64::MAX),
        ("too few rows", |data| get_edges_mut(data).starts.to_mut().truncate(4)),
        ("too few values", |data| data.nodes.values.as_mut().unwrap().to_mut().truncate(1)),
        ("a value that is NaN", |data| data.nodes.values.as_mut().unwrap().to_mut()[0] = f32::NAN),
        ("a negative sequence weight", |data| data.weights = Some(vec![1.0, -1.0, 1.0].into())),
        ("too few sequence weights", |data| data.weights = Some(vec![1.0].into())),
    ];
    for backend in backends {
        assert!(backend.prepare_batch(&case.layout, &case.sequences).is_ok());
        for (description, corrupt) in corruptions {
            let mut sequences = case.sequences.clone();
            corrupt(&mut sequences);
            let is_rejected =
                matches!(backend.prepare_batch(&case.layout, &sequences), Err(Error::Data(_)));
            assert!(is_rejected, "{} accepted {description}", backend.describe_device());
        }
    }
}
