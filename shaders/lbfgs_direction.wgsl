// The fused pass before a gradient. Under STORE it adds up to MAX_PAIRS pairs to the direction,
// which starts from zero under OVERWRITE, except on the subset, where `lbfgs_scatter` has
// written it. Under STEP it masks the direction and computes the trial
// point. Without STORE the direction is bound read-only as `history`, since it may be the gradient.
//   writes  sums [workgroups]: (v . (trial - w), |trial|_1, |trial|^2, non-zero count)

@group(0) @binding(1) var<storage, read> weights: array<vec4f>;
@group(0) @binding(2) var<storage, read> gradient: array<vec4f>;
@group(0) @binding(3) var<storage, read> scales: array<vec4f>;
@group(0) @binding(4) var<storage, read> history: array<vec4u>;
@group(0) @binding(5) var<storage, read_write> direction: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> trial: array<vec4f>;
@group(0) @binding(7) var<storage, read_write> sums: array<vec4f>;

const ZERO = vec4f();

// The linear combination of the history and of `v` that this dispatch adds to the direction.
fn combine_pairs(quad: u32, v: vec4f, scale: vec4f) -> vec4f {
    var sum = Pair(ZERO, params.factor * v);
    // Four pairs at a time, so that their loads are in flight together.
    for (var i = 0u; 4u * i < params.pair_count; i++) {
        let slots = params.slots[i];
        let a = load_pair(slots.x, quad);
        let b = load_pair(slots.y, quad);
        let c = load_pair(slots.z, quad);
        let d = load_pair(slots.w, quad);
        sum.s += mat4x4f(a.s, b.s, c.s, d.s) * params.s_factors[i];
        sum.y += mat4x4f(a.y, b.y, c.y, d.y) * params.y_factors[i];
    }
    return sum.s + scale * sum.y;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    var sum = ZERO;
    let stride = params.workgroup_count * WORKGROUP_SIZE;
    for (var k = id.x * WORKGROUP_SIZE + lane; k < params.quad_count; k += stride) {
        let index = params.first_quad + k;
        let w = weights[index];
        let v = compute_pseudo_gradient(w, gradient[index]);
        var d: vec4f;
        if has_flag(STORE) {
            var scale = vec4f(1.0);
            if has_flag(PRECONDITIONED) {
                scale = scales[index];
            }
            d = combine_pairs(k, v, scale);
            if !has_flag(OVERWRITE) {
                d += direction[index];
            } else if any(scale == ZERO) {
                d = select(d, direction[index], scale == ZERO);
            }
            // The signs are multiplied, since the product of the values can underflow.
            if has_flag(STEP) && params.l1 > 0.0 {
                let is_constrained = (w == ZERO) | vec4(!has_flag(RELAXED_ORTHANT));
                d = select(d, ZERO, is_constrained & (sign(d) * sign(v) >= ZERO));
            }
            direction[index] = d;
        } else {
            d = bitcast<vec4f>(history[k]);
        }
        if has_flag(STEP) {
            var next = w + params.step * d;
            if params.l1 > 0.0 {
                next = select(next, ZERO, sign(next) * sign(select(w, -v, w == ZERO)) <= ZERO);
            }
            trial[index] = next;
            let nonzero_count = sum4(vec4f(next != ZERO));
            sum += vec4f(dot(v, next - w), sum4(abs(next)), dot(next, next), nonzero_count);
        }
    }
    sum = sum_workgroup(lane, sum);
    if lane == 0u {
        sums[params.sums_offset + id.x] = sum;
    }
}
