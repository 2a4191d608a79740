// Sums the first `item_count` chunks of `transition_gradient`; a workgroup takes COLUMNS quads.
// The sums are the gradient of the transitions and boundaries. Under APPLY_UPDATE they are instead
// applied to the weights as an SGD update, and the chunks are zeroed.

@group(0) @binding(1) var<storage, read> weight_indices: array<vec4u>;
@group(0) @binding(2) var<storage, read> sgd_state: SgdState;
@group(0) @binding(3) var<storage, read_write> partial_sums: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;
@group(0) @binding(5) var<storage, read_write> norm_changes: array<f32>;

const CHUNK_QUADS = (STRIDE + 2u) * QUADS;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    let quad = get_workgroup_index(id) * COLUMNS + lane % COLUMNS;
    let has_weights = any(weight_indices[min(quad, CHUNK_QUADS - 1u)] != vec4u(NONE));
    let chunk_count = select(0u, params.item_count, quad < CHUNK_QUADS && has_weights);
    var sum = vec4f();
    for (var chunk = lane / COLUMNS; chunk < chunk_count; chunk += WORKGROUP_SIZE / COLUMNS) {
        sum += partial_sums[chunk * CHUNK_QUADS + quad];
    }
    if has_flag(APPLY_UPDATE) {
        for (var chunk = lane / COLUMNS; chunk < chunk_count; chunk += WORKGROUP_SIZE / COLUMNS) {
            partial_sums[chunk * CHUNK_QUADS + quad] = vec4f();
        }
    }
    sum = sum_columns(lane, sum, COLUMNS);

    var norm_change = vec4f();
    for (var k = 0u; k < 4u && lane < COLUMNS && quad < CHUNK_QUADS; k++) {
        let index = weight_indices[quad][k];
        if index != NONE && has_flag(APPLY_UPDATE) {
            let scale = get_step_scale(2u * SCALED_ROWS + 4u * quad + k);
            let delta = -params.learning_rate / sgd_state.projection_scale * scale * sum[k];
            norm_change.x += delta * (2.0 * output[index] + delta);
            output[index] += delta;
        } else if index != NONE {
            output[index] = sum[k];
        }
    }
    if has_flag(PROJECT) {
        norm_change = sum_workgroup(lane, norm_change);
        if lane == 0u && quad < CHUNK_QUADS {
            norm_changes[get_workgroup_index(id)] += norm_change.x;
        }
    }
}
