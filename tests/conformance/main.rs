//! The conformance suite for every backend and every SIMD width that the machine supports.
//!
//! Each check takes a slice of backends, so that its expected values are computed once for all of
//! them. To test one backend, use a filter: `cargo test --test conformance cpu::`.

mod adapter;
mod approximate_marginals;
mod case;
mod determinism;
mod enumeration;
mod invalid_input;
mod large;
mod outputs;
mod passes;
mod sgd;
mod small;
mod vectors;

/// Declares a module that runs every check on `$backends`. A backend that needs a GPU adapter is
/// opened through [`adapter::unwrap_or_skip`].
macro_rules! suite {
    ($name:ident, $backends:expr) => {
        suite!($name, $backends;
            small::matches_enumeration_for_all_label_counts,
            small::matches_enumeration_for_all_table_layouts,
            small::supports_values_weights_and_repeated_attributes,
            small::sparse_transitions_match_enumeration,
            small::large_scores_do_not_overflow,
            small::wide_transition_ranges_do_not_underflow,
            small::ties_resolve_to_lowest_label,
            small::supports_partial_labels,
            small::supports_memm_and_maxent,
            small::supports_empty_batches,
            large::zero_weights_match_closed_form_on_100_000_tokens,
            large::matches_scalar_on_mixed_lengths,
            large::matches_scalar_with_all_options,
            large::matches_scalar_with_extreme_weights,
            large::matches_scalar_with_sparse_transitions,
            large::matches_scalar_on_long_sequences,
            sgd::sgd_matches_dense_updates,
            sgd::sgd_applies_projection_and_decay,
            vectors::axpy_dot_and_norm,
            vectors::long_dot_product_has_bounded_rounding_error,
            passes::fused_passes,
            passes::inner_products_use_rounded_pairs,
            passes::orthant_projection_preserves_signs_of_tiny_values,
            determinism::results_are_independent_of_thread_count,
            invalid_input::prepare_batch_rejects_invalid_sequences,
        );
    };
    ($name:ident, $backends:expr; $($module:ident::$check:ident,)*) => {
        mod $name {
            $(#[test]
            fn $check() {
                let backends: &[_] = &$backends;
                if !backends.is_empty() {
                    crate::$module::$check(backends);
                }
            })*
        }
    };
}

suite!(scalar, [chaincrf::backend::Scalar]);
suite!(cpu, chaincrf::backend::Cpu::detect_available());
#[cfg(feature = "gpu")]
suite!(
    gpu,
    crate::adapter::unwrap_or_skip({
        use chaincrf::backend::gpu::{Gpu, Options};
        Gpu::open(&Options { allow_software: true, ..Options::default() })
    })
);
