// Copies the weights and the gradient at `element_count` indices of the history's subset, from
// `first_quad` onwards, for the host. One workgroup.
//   writes  sums [element_count]: (w, g, 0, 0)

@group(0) @binding(1) var<storage, read> indices: array<u32>;
@group(0) @binding(2) var<storage, read> weights: array<f32>;
@group(0) @binding(3) var<storage, read> gradient: array<f32>;
@group(0) @binding(4) var<storage, read_write> sums: array<vec4f>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(local_invocation_index) lane: u32) {
    for (var k = lane; k < params.element_count; k += WORKGROUP_SIZE) {
        let index = indices[params.first_quad + k];
        sums[params.sums_offset + k] = vec4f(weights[index], gradient[index], 0.0, 0.0);
    }
}
