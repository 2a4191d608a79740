//! Tests `axpy`, `dot`, `compute_norm`, and vector upload and download.

use chaincrf::backend::TrainingBackend;
use chaincrf::random::Random;

use crate::case::sample_multiple;
use crate::outputs::{allocate_nonzero, assert_all_near, assert_near, download_f64, upload_f64};

/// Lengths just below and above the sizes of a SIMD vector, a GPU workgroup and a CPU chunk.
pub const LENGTHS: [usize; 13] = [0, 1, 3, 4, 7, 16, 17, 63, 65, 257, 1023, 4097, 70_001];

/// A step size small enough that sampled values use the full f32 mantissa.
pub const FULL_PRECISION_STEP: f64 = 1e-7;

pub fn sample_vector(random: &mut Random, len: usize, step: f64) -> Vec<f64> {
    (0..len).map(|_| sample_multiple(random, step, 2.0)).collect()
}

/// Asserts that `actual` is the sum of `terms`. Partial sums may be in f32, so the tolerance is a
/// few dozen rounding errors relative to the sum of the terms' magnitudes.
#[track_caller]
pub fn assert_sum(description: &str, actual: f64, terms: impl Iterator<Item = f64>) {
    let (sum, magnitude_sum) =
        terms.fold((0.0, 0.0), |(sum, magnitude_sum), x| (sum + x, magnitude_sum + x.abs()));
    assert_near(description, actual, sum, 2e-6 * magnitude_sum);
}

pub fn axpy_dot_and_norm(backends: &[impl TrainingBackend]) {
    for len in LENGTHS {
        let [x, y] = [0, 1]
            .map(|stream| sample_vector(&mut Random::new(5, stream), len, FULL_PRECISION_STEP));
        for backend in backends {
            let context = format!("{}, length {len}", backend.describe_device());
            assert_eq!(
                download_f64(backend, &backend.allocate_vector(len).unwrap()),
                vec![0.0; len],
                "{context}"
            );
            let (device_x, device_y) = (upload_f64(backend, &x), upload_f64(backend, &y));
            let dot = backend.dot(&device_x, &device_y).unwrap();
            assert_sum(&format!("{context}: dot"), dot, x.iter().zip(&y).map(|(x, y)| x * y));
            let norm = backend.compute_norm(&device_x).unwrap();
            assert_sum(&format!("{context}: norm"), norm * norm, x.iter().map(|x| x * x));

            let mut sum = allocate_nonzero(backend, len);
            backend.copy_vector(&device_y, &mut sum).unwrap();
            backend.axpy(-0.3, &device_x, &mut sum).unwrap();
            backend.wait_for_device().unwrap();
            let expected: Vec<_> = x.iter().zip(&y).map(|(x, y)| y - 0.3 * x).collect();
            // Three rounding errors on values below 4.
            assert_all_near(
                format_args!("{context}: axpy"),
                &download_f64(backend, &sum),
                &expected,
                |_| 4e-7,
            );
            assert!(
                download_f64(backend, &device_y) == y,
                "{context}: a copy shares its source's storage"
            );
        }
    }
}

/// A sequential f32 sum of these equal terms has a relative error of order 1e-3, or 1e-4 with 16
/// lanes. Partial sums of a few thousand terms stay within the tolerance.
pub fn long_dot_product_has_bounded_rounding_error(backends: &[impl TrainingBackend]) {
    let (len, value) = (3_000_001, 0.3_f32);
    let expected = len as f64 * f64::from(value).powi(2);
    for backend in backends {
        let x = backend.upload_vector(&vec![value; len]).unwrap();
        assert_near(
            backend.describe_device(),
            backend.dot(&x, &x).unwrap(),
            expected,
            2e-5 * expected,
        );
    }
}
