// The factor between the stored weights and the true ones, which is 1 except during SGD.

@group(0) @binding(5) var<storage, read> sgd_state: SgdState;

fn get_weight_scale() -> f32 {
    if has_flag(SCALED_WEIGHTS) {
        return params.decay_scale * sgd_state.projection_scale;
    }
    return 1.0;
}
