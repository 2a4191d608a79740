// Adds one window's weights to the padded copy of the hot rows, which starts from zero under
// OVERWRITE. One invocation for each row and quad.
//   writes  hot_weights [hot_row_count, QUADS]

@group(0) @binding(7) var<storage, read_write> hot_weights: array<vec4f>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    let index = get_workgroup_index(id) * WORKGROUP_SIZE + lane;
    if index >= params.hot_row_count * QUADS {
        return;
    }
    var sum = load_weights(find_weights(index / QUADS, get_cells(index % QUADS)));
    if !has_flag(OVERWRITE) {
        sum += hot_weights[index];
    }
    hot_weights[index] = sum;
}
