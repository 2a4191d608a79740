// Applies the sums that `scatter` accumulated to one window's weights, and zeroes them. Only the
// owner of an attribute accesses its weights.
//   writes  norm_changes [workgroups]: under PROJECT, adds the change of |theta|^2

@group(0) @binding(4) var<storage, read> sgd_state: SgdState;
@group(0) @binding(5) var<storage, read_write> accumulators: array<vec2i>;
@group(0) @binding(6) var<storage, read> owners: array<u32>;
@group(0) @binding(7) var<storage, read_write> weights: array<f32>;
@group(0) @binding(8) var<storage, read_write> norm_changes: array<f32>;

// The weight at `index` and its change, or zeros.
fn load_update(index: u32, rate: f32) -> vec2f {
    if index == NONE {
        return vec2f();
    }
    let words = vec2f(accumulators[index]);
    let gradient = (words.x + words.y / params.fine_scale) / params.coarse_scale;
    return vec2f(weights[params.window_offset + index], -rate * gradient);
}

// Returns the change of |theta|^2.
fn store_update(index: u32, update: vec2f) -> f32 {
    if index != NONE {
        accumulators[index] = vec2i();
        weights[params.window_offset + index] = update.x + update.y;
    }
    return update.y * (2.0 * update.x + update.y);
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    let assignment = get_assignment(get_workgroup_index(id) * WORKGROUP_SIZE + lane);
    let cells = get_cells(assignment.quad);
    var norm_change = vec4f();
    for (var k = assignment.first_posting; k < assignment.end_posting; k += POSTING_LANES) {
        let attribute_id = corpus[params.ids_offset + k];
        let row = attribute_id - params.first_row;
        if row < params.row_count && owners[row] == assignment.owner_id {
            let indices = find_weights(attribute_id, cells);
            var rate = params.learning_rate / sgd_state.projection_scale;
            if attribute_id < SCALED_ROWS {
                rate *= get_step_scale(select(0u, SCALED_ROWS, has_flag(ARC_ROWS)) + attribute_id);
            }
            let a = load_update(indices.x, rate);
            let b = load_update(indices.y, rate);
            let c = load_update(indices.z, rate);
            let d = load_update(indices.w, rate);
            norm_change.x += (store_update(indices.x, a) + store_update(indices.y, b))
                + (store_update(indices.z, c) + store_update(indices.w, d));
        }
    }
    if has_flag(PROJECT) {
        norm_change = sum_workgroup(lane, norm_change);
        if lane == 0u && assignment.t < params.token_count {
            norm_changes[get_workgroup_index(id)] += norm_change.x;
        }
    }
}
