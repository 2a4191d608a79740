// Applies an elementwise function in place.
//   SOFT_THRESHOLD  x = sign(x) * max(|x| - l1, 0)
//   APPLY_SCALE     x *= the factor that `finish_sgd_step` stored, which is usually 1
//   otherwise       x = 1 / (max(x, 0) + l2)

@group(0) @binding(1) var<storage, read> sgd_state: SgdState;
@group(0) @binding(2) var<storage, read_write> x: array<vec4f>;

fn transform(value: vec4f) -> vec4f {
    if has_flag(APPLY_SCALE) {
        return value * sgd_state.pending_scale;
    }
    if has_flag(SOFT_THRESHOLD) {
        return sign(value) * max(abs(value) - params.l1, vec4f());
    }
    return 1.0 / (max(value, vec4f()) + params.l2);
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if has_flag(APPLY_SCALE) && sgd_state.pending_scale == 1.0 {
        return;
    }
    for (var k = id.x; k < params.quad_count; k += params.workgroup_count * WORKGROUP_SIZE) {
        x[k] = select(vec4f(), transform(x[k]), 4u * k + IOTA < vec4u(params.element_count));
    }
}
