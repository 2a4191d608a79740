//! Tests specific to the GPU backend: shapes, splitting, streaming, the memory limit and errors.
//!
//! The conformance suite runs it with the adapter's own limits. These tests reuse its cases with
//! lower limits, so that small inputs take the code paths of large ones.

#![cfg(feature = "gpu")]

/// Declares modules of the conformance suite, of which these tests use a part.
macro_rules! include_conformance_modules {
    ($($name:ident = $path:literal,)*) => {
        $(#[allow(dead_code)]
        #[path = $path]
        mod $name;)*
    };
}

include_conformance_modules! {
    adapter = "../conformance/adapter.rs",
    case = "../conformance/case.rs",
    outputs = "../conformance/outputs.rs",
    passes = "../conformance/passes.rs",
    sgd = "../conformance/sgd.rs",
    vectors = "../conformance/vectors.rs",
}

mod errors;
mod shapes;
mod sizes;
mod training;

use chaincrf::backend::gpu::{Gpu, Limits, Options, Shape};
use chaincrf::backend::{InferenceBackend, Scalar, TrainingBackend};

use crate::case::Case;
use crate::outputs::{BackendOutputs, allocate_nonzero, assert_near, upload_f64};

/// Opens a separate device, or returns `None` if the test is to be skipped.
fn open_gpu(limits: Limits, memory: Option<u64>) -> Option<Gpu> {
    let options = Options { limits, memory, allow_software: true, ..Options::default() };
    adapter::unwrap_or_skip(Gpu::open(&options)).pop()
}

/// Requires the error of `actual` to be at most `tolerance` times the norm of `expected`.
#[track_caller]
fn assert_close(context: &str, actual: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len(), "{context}");
    let error = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
    assert_near(
        context,
        error,
        0.0,
        tolerance * expected.iter().map(|x| x * x).sum::<f64>().sqrt(),
    );
}

/// Requires every result to agree with `Scalar`'s: element by element as in the conformance suite,
/// and also the objective to 1e-5 and the gradient to 1e-4 of its norm. Returns the shape of each
/// block, and how many were streamed.
fn assert_matches_scalar(gpu: &Gpu, case: &Case) -> (Vec<Shape>, usize) {
    let expected = BackendOutputs::from_scalar(case);
    expected.assert_backends_match(std::slice::from_ref(gpu), case);

    let mut batch = gpu.prepare_batch(&case.layout, &case.sequences).unwrap();
    let mut gradient = allocate_nonzero(gpu, case.weights.len());
    let loss =
        gpu.compute_gradient(&mut batch, &upload_f64(gpu, &case.weights), &mut gradient).unwrap();
    let context = format!("{:?}", case.config);
    assert_near(&context, loss, expected.loss, 1e-5 * expected.loss);
    assert_close(&context, &outputs::download_f64(gpu, &gradient), &expected.gradient, 1e-4);
    (batch.list_shapes(), batch.count_streamed_blocks())
}

/// Requires two epochs of SGD to agree with `Scalar`'s.
fn assert_sgd_matches_scalar(gpu: &Gpu, case: &Case, batch_size: usize, radius: Option<f64>) {
    let schedule = sgd::SgdSchedule::new(case, batch_size, 0.9, radius);
    let (expected, actual) = (
        schedule.run_two_epochs(&Scalar, case).unwrap(),
        schedule.run_two_epochs(gpu, case).unwrap(),
    );
    let context = format!("SGD in batches of {batch_size}, {:?}", case.config);
    assert_near(&context, actual.0, expected.0, 1e-5 * expected.0);
    assert_close(&context, &actual.1, &expected.1, 1e-4);
}
