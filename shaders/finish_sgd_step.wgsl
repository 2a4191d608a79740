// Ends an SGD update, in one workgroup. Under PROJECT it sums the changes of |theta|^2 and projects
// the weights onto the ball. It then sets the factor that `transform` multiplies theta by: the
// whole scale under APPLY_SCALE, and otherwise the projections' part once that is below 1e-2.

@group(0) @binding(1) var<storage, read_write> state: SgdState;
@group(0) @binding(2) var<storage, read_write> norm_changes: array<f32>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(local_invocation_index) lane: u32) {
    var change = vec4f();
    for (var k = lane; k < params.item_count; k += WORKGROUP_SIZE) {
        change.x += norm_changes[k];
    }
    for (var k = lane; k < params.item_count; k += WORKGROUP_SIZE) {
        norm_changes[k] = 0.0;
    }
    change = sum_workgroup(lane, change);
    if lane != 0u {
        return;
    }
    let squared_norm = max(state.squared_norm + change.x, 0.0);
    let norm = params.decay_scale * sqrt(squared_norm);
    var projection_scale = state.projection_scale;
    if has_flag(PROJECT) && projection_scale * norm > params.radius {
        projection_scale = params.radius / norm;
    }
    var pending_scale = 1.0;
    if has_flag(APPLY_SCALE) || projection_scale < 1e-2 {
        pending_scale = projection_scale * select(1.0, params.decay_scale, has_flag(APPLY_SCALE));
        projection_scale = 1.0;
    }
    state = SgdState(projection_scale, squared_norm * pending_scale * pending_scale, pending_scale);
}
