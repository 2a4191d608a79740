//! A device failure or an invalid call returns an error, and never panics.

use chaincrf::backend::gpu::{self, Gpu, Limits, Options};
use chaincrf::backend::{Decoding, InferenceBackend, SgdEpoch, SgdStep, TrainingBackend};
use chaincrf::corpus::Sequences;
use chaincrf::model::Space;
use chaincrf::{Error, Result};

use crate::case::{Case, CaseConfig, generate_mixed_lengths};
use crate::open_gpu;
use crate::outputs::{allocate_nonzero, upload_f64};

#[track_caller]
fn expect_device_error<T>(result: Result<T>) -> String {
    match result.map(drop) {
        Err(Error::Device(message)) => message.to_string(),
        other => panic!("expected a device error, got {other:?}"),
    }
}

#[test]
fn every_call_fails_on_a_lost_device() {
    let case = Case::new(CaseConfig::with_defaults(3), &generate_mixed_lengths(30, 9));
    let steps = &[SgdStep { learning_rate: 0.1, decay: 1.0 }];
    let epoch = SgdEpoch { order: &[0, 1], batch_size: 2, steps, radius: None };
    for stream in [false, true] {
        let Some(gpu) = open_gpu(Limits { stream, ..Limits::default() }, None) else { return };
        let mut batch = gpu.prepare_batch(&case.layout, &case.sequences).unwrap();
        let (mut w, mut g) =
            (upload_f64(&gpu, &case.weights), allocate_nonzero(&gpu, case.weights.len()));
        gpu.compute_gradient(&mut batch, &w, &mut g).unwrap();
        gpu.lose_device();
        for message in [
            expect_device_error(gpu.compute_gradient(&mut batch, &w, &mut g)),
            expect_device_error(gpu.compute_hessian_diagonal(&mut batch, &w, &mut g)),
            expect_device_error(gpu.run_sgd_epoch(&mut batch, &mut w, &epoch)),
            expect_device_error(gpu.run_viterbi(&mut batch, &w, Decoding::Free)),
            expect_device_error(gpu.compute_marginals(&mut batch, &w, Decoding::Forced)),
            expect_device_error(gpu.prepare_batch(&case.layout, &case.sequences)),
            expect_device_error(gpu.axpy(1.0, &w, &mut g)),
            expect_device_error(gpu.copy_vector(&w, &mut g)),
            expect_device_error(gpu.dot(&w, &g)),
            expect_device_error(gpu.download_vector(&w)),
            expect_device_error(gpu.upload_vector(&[1.0])),
            expect_device_error(gpu.allocate_history(9, 2)),
            expect_device_error(gpu.wait_for_device()),
        ] {
            assert!(message.contains("lost"), "{message}");
        }
    }
}

#[test]
fn device_loss_during_a_pass_returns_an_error() {
    let case = Case::new(CaseConfig::with_defaults(3), &generate_mixed_lengths(300, 20));
    let limits = Limits { stream: true, block_tokens: Some(50), ..Limits::default() };
    let Some(gpu) = open_gpu(limits, None) else { return };
    let mut batch = gpu.prepare_batch(&case.layout, &case.sequences).unwrap();
    let (w, mut g) = (upload_f64(&gpu, &case.weights), allocate_nonzero(&gpu, case.weights.len()));
    let first = gpu.compute_gradient(&mut batch, &w, &mut g).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(std::time::Duration::from_millis(20));
            gpu.lose_device();
        });
        let mut losses = std::iter::repeat_with(|| gpu.compute_gradient(&mut batch, &w, &mut g));
        expect_device_error(losses.find(|loss| loss.as_ref().ok() != Some(&first)).unwrap());
    });
}

#[test]
fn failed_allocation_reports_the_size_and_leaves_the_device_usable() {
    let Some(gpu) = open_gpu(Limits::default(), Some(4 << 20)) else { return };
    let allocated = gpu.upload_vector(&vec![0.5; 1 << 18]).unwrap();
    for (result, required_size) in [
        (gpu.allocate_vector(1 << 20).map(drop), "5.0 MiB"),
        (gpu.allocate_history(1 << 18, 7).map(drop), "8.0 MiB"),
    ] {
        let message = expect_device_error(result);
        for fragment in [required_size, "allows 4.0 MiB", "features=seen", "min_count", "history"] {
            assert!(message.contains(fragment), "{message}");
        }
    }
    assert_eq!(gpu.compute_norm(&allocated).unwrap(), 256.0);
    drop(allocated);
    gpu.allocate_vector(1_000_000).unwrap();
}

#[test]
fn too_many_labels_return_a_device_error() {
    let Some(gpu) = open_gpu(Limits::default(), None) else { return };
    let (space, sequences) = (Space::default(), Sequences::default());
    let layout = space.build_layout(&sequences, 5000, 0, 0).unwrap();
    assert!(expect_device_error(gpu.prepare_batch(&layout, &sequences)).contains("5000 labels"));
}

#[test]
fn calls_that_would_index_out_of_bounds_are_rejected() {
    let Some(gpu) = open_gpu(Limits::default(), None) else { return };
    let case = Case::new(CaseConfig::with_defaults(3), &[4, 5]);
    let mut batch = gpu.prepare_batch(&case.layout, &case.sequences).unwrap();
    let (mut w, mut short) = (upload_f64(&gpu, &case.weights), allocate_nonzero(&gpu, 5));
    let steps = &[SgdStep { learning_rate: 0.1, decay: 1.0 }];
    let epoch = SgdEpoch { order: &[2], batch_size: 1, steps, radius: None };
    for result in [
        gpu.axpy(1.0, &w, &mut short),
        gpu.compute_gradient(&mut batch, &w, &mut short).map(drop),
        gpu.run_viterbi(&mut batch, &short, Decoding::Free).map(drop),
        gpu.run_sgd_epoch(&mut batch, &mut w, &epoch).map(drop),
    ] {
        assert!(matches!(result, Err(Error::Data(_))), "{result:?}");
    }
}

/// A line search can overshoot this far. The loss must show it, and later passes must be unaffected.
#[test]
fn overflowing_weights_do_not_affect_later_passes() {
    let Some(gpu) = open_gpu(Limits::default(), None) else { return };
    let case = Case::new(CaseConfig::with_all_options(5), &generate_mixed_lengths(20, 9));
    let mut batch = gpu.prepare_batch(&case.layout, &case.sequences).unwrap();
    let (w, mut g) = (upload_f64(&gpu, &case.weights), allocate_nonzero(&gpu, case.weights.len()));
    let before = gpu.compute_gradient(&mut batch, &w, &mut g).unwrap();
    for factor in [3e38, f64::NAN] {
        let overflowing =
            upload_f64(&gpu, &Vec::from_iter(case.weights.iter().map(|w| w * factor)));
        let loss = gpu.compute_gradient(&mut batch, &overflowing, &mut g).unwrap();
        assert!(loss.is_nan() || loss > before, "{loss}");
        let paths = gpu.run_viterbi(&mut batch, &overflowing, Decoding::Free).unwrap();
        assert!(paths.labels.iter().all(|&label| label < 5));
        assert_eq!(gpu.compute_gradient(&mut batch, &w, &mut g).unwrap(), before);
    }
}

#[test]
fn adapters_are_listed_and_selected() {
    let adapters = gpu::list_adapters();
    let open_gpu = |device, allow_software| {
        Gpu::open(&Options { device: Some(device), allow_software, ..Options::default() })
    };
    assert!(expect_device_error(open_gpu(adapters.len(), true)).contains("no adapter"));
    for adapter in adapters.iter().filter(|adapter| adapter.software) {
        assert!(expect_device_error(open_gpu(adapter.index, false)).contains("software"));
        let gpu = std::thread::scope(|s| s.spawn(|| open_gpu(adapter.index, true)).join())
            .unwrap()
            .unwrap();
        assert!(
            gpu.get_adapter().software
                && gpu.describe_device().contains("software")
                && gpu.get_adapter() == adapter
        );
    }
}

#[test]
fn a_profile_names_the_kernels_that_ran() {
    let Some(gpu) = open_gpu(Limits::default(), None) else { return };
    let case = Case::new(CaseConfig::with_defaults(3), &generate_mixed_lengths(30, 9));
    let mut batch = gpu.prepare_batch(&case.layout, &case.sequences).unwrap();
    let (w, mut g) = (upload_f64(&gpu, &case.weights), allocate_nonzero(&gpu, case.weights.len()));
    let unprofiled_loss = gpu.compute_gradient(&mut batch, &w, &mut g).unwrap();
    let result = gpu.profile(|| gpu.compute_gradient(&mut batch, &w, &mut g));
    if !gpu.get_adapter().timestamps {
        return assert!(matches!(result, Err(Error::Unsupported(_))));
    }
    let (loss, times) = result.unwrap();
    let mut kernels: Vec<_> = times.iter().map(|time| time.kernel).collect();
    kernels.sort_unstable();
    assert_eq!(
        kernels,
        [
            "dot",
            "exp_transitions",
            "gather",
            "marginals",
            "pad_weights",
            "recursion",
            "reduce_transition_gradient",
            "scores",
            "transition_gradient"
        ]
    );
    assert!(loss == unprofiled_loss && times[0].seconds > 0.0);
}
