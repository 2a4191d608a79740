// y += factor * x

@group(0) @binding(1) var<storage, read> x: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> y: array<vec4f>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3u) {
    for (var k = id.x; k < params.quad_count; k += params.workgroup_count * WORKGROUP_SIZE) {
        y[k] += params.factor * x[k];
    }
}
