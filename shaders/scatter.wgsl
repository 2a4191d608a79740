// Adds the residuals of an SGD mini-batch to one window's accumulators. These are in fixed point,
// so the order of the atomic additions does not change the result: two words for each weight, in
// units of 1 / coarse_scale and 1 / (coarse_scale * fine_scale).
//
// It also records, for each attribute, the largest owner id among the invocations that have it.
// That owner applies the attribute's sums in `apply_sgd_update`.

@group(0) @binding(4) var<storage, read> residual: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> accumulators: array<atomic<i32>>;
@group(0) @binding(6) var<storage, read_write> owners: array<atomic<u32>>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    let assignment = get_assignment(get_workgroup_index(id) * WORKGROUP_SIZE + lane);
    if assignment.first_posting >= assignment.end_posting {
        return;
    }
    let cells = get_cells(assignment.quad);
    let scaled_residual = residual[assignment.t * ROW_QUADS + assignment.quad] * params.coarse_scale;
    for (var k = assignment.first_posting; k < assignment.end_posting; k += POSTING_LANES) {
        let attribute_id = corpus[params.ids_offset + k];
        let row = attribute_id - params.first_row;
        if assignment.quad == 0u && row < params.row_count {
            atomicMax(&owners[row], assignment.owner_id);
        }
        let addend = scaled_residual * get_value(k);
        let high = round(addend);
        let low = round((addend - high) * params.fine_scale);
        if all((high == vec4f()) & (low == vec4f())) {
            continue;
        }
        let indices = find_weights(attribute_id, cells);
        for (var c = 0u; c < 4u; c++) {
            if indices[c] != NONE && high[c] != 0.0 {
                atomicAdd(&accumulators[2u * indices[c]], i32(high[c]));
            }
            if indices[c] != NONE && low[c] != 0.0 {
                atomicAdd(&accumulators[2u * indices[c] + 1u], i32(low[c]));
            }
        }
    }
}
