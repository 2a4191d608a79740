// Each workgroup's part of x . y. The host adds the parts in f64. Under SUM_LOSS, `x` holds the
// token terms of `marginals`, and the result is the sum of their first two components.

@group(0) @binding(1) var<storage, read> x: array<vec4f>;
@group(0) @binding(2) var<storage, read> y: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> sums: array<vec4f>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    var sum = vec4f();
    let stride = params.workgroup_count * WORKGROUP_SIZE;
    for (var k = id.x * WORKGROUP_SIZE + lane; k < params.quad_count; k += stride) {
        sum += select(x[k] * y[k], vec4f(x[k].xy, 0.0, 0.0), has_flag(SUM_LOSS));
    }
    sum = sum_workgroup(lane, sum);
    if lane == 0u {
        sums[params.sums_offset + id.x] = sum;
    }
}
