// The factors on the SGD steps of frequent weights, which apply under SCALED_STEPS.

// SCALED_ROWS node attributes, as many edge attributes, and then [S + 2, S] for the transitions and
// boundaries.
@group(0) @binding(9) var<storage, read> step_scales: array<f32>;

fn get_step_scale(index: u32) -> f32 {
    if has_flag(SCALED_STEPS) {
        return step_scales[index];
    }
    return 1.0;
}
