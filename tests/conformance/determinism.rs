//! Results must be bit-identical for any thread count.

use chaincrf::backend::{DirectionRequest, HistoryUpdate, Orthant, Penalty, TrainingBackend};
use rayon::ThreadPoolBuilder;

use crate::case::{Case, CaseConfig, CellPattern, generate_mixed_lengths};
use crate::outputs::{BackendOutputs, allocate_nonzero, download_f64};
use crate::passes::{make_full_precision_point, upload_point};
use crate::sgd::SgdSchedule;
use crate::vectors::FULL_PRECISION_STEP;

fn assert_deterministic<T: PartialEq + Send>(description: &str, operation: impl Fn() -> T + Sync) {
    let run_with_threads = |thread_count| {
        ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap().install(&operation)
    };
    let single_threaded = run_with_threads(1);
    for thread_count in [2, 5] {
        assert!(
            run_with_threads(thread_count) == single_threaded,
            "{description}: results differ between 1 and {thread_count} threads"
        );
    }
}

fn run_vector_passes<B: TrainingBackend>(backend: &B) -> impl PartialEq + Send + use<B> {
    let (len, penalty, orthant) = (200_003, Penalty { l1: 0.1, l2: 0.2 }, Orthant::Relaxed);
    let [before, point] =
        &[0, 1].map(|stream| upload_point(backend, &make_full_precision_point(stream, len)));
    let (mut history, slots) = (backend.allocate_history(len, 1).unwrap(), &[0]);
    let update =
        HistoryUpdate { point, previous: Some(before), slots, scale: None, penalty, orthant };
    let products = backend.update_history(&mut history, &update).unwrap();
    let request = DirectionRequest {
        origin: point,
        slots,
        s_factors: &[0.3],
        y_factors: &[-0.1],
        v_factor: -0.7,
        subset_direction: &[],
        scale: None,
        penalty,
        orthant,
        step_size: 0.9,
    };
    let (mut direction, mut trial) =
        (allocate_nonzero(backend, len), allocate_nonzero(backend, len));
    let statistics =
        backend.compute_direction(&history, &request, &mut direction, &mut trial).unwrap();
    (products, statistics, backend.dot(&direction, &trial).unwrap(), download_f64(backend, &trial))
}

/// The inputs use the full f32 mantissa, so that any change in summation order changes the result.
pub fn results_are_independent_of_thread_count(backends: &[impl TrainingBackend + Sync]) {
    let cases = [
        (CaseConfig { nodes: CellPattern::Seen, ..CaseConfig::with_defaults(3) }, 1500),
        (CaseConfig::with_defaults(22), 300),
        (CaseConfig::with_all_options(7), 200),
    ]
    .map(|(config, sequence_count)| {
        Case::new(
            CaseConfig { weight_step: FULL_PRECISION_STEP, attribute_count: 3000, ..config },
            &generate_mixed_lengths(sequence_count, 60),
        )
    });
    for backend in backends {
        assert_deterministic(&backend.describe_device(), || run_vector_passes(backend));
        for case in &cases {
            let context = format!("{}, {:?}", backend.describe_device(), case.config);
            assert_deterministic(&context, || BackendOutputs::from_backend(backend, case).unwrap());
            let schedule = SgdSchedule::new(case, 64, 0.99, Some(20.0));
            assert_deterministic(&format!("{context}: SGD"), || {
                schedule.run_two_epochs(backend, case).unwrap()
            });
        }
    }
}
