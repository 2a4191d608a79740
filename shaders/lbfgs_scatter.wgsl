// Writes `values` to `x` at `element_count` indices of the history's subset, from `first_quad`
// onwards. The host has checked that the indices are distinct and within `x`.

@group(0) @binding(1) var<storage, read> indices: array<u32>;
@group(0) @binding(2) var<storage, read> values: array<f32>;
@group(0) @binding(3) var<storage, read_write> x: array<f32>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < params.element_count {
        let position = params.first_quad + id.x;
        x[indices[position]] = values[position];
    }
}
