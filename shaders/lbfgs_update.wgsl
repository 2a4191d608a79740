// The fused pass after a gradient. Stores the newest pair under STORE, and computes the inner
// products of up to MAX_PAIRS pairs.
//   writes  sums [workgroups, 1 + pairs]: (v.v, 0, 0, 0), then (s.newest, y.D newest, s.v, y.Dv)

@group(0) @binding(1) var<storage, read> weights: array<vec4f>;
@group(0) @binding(2) var<storage, read> gradient: array<vec4f>;
@group(0) @binding(3) var<storage, read> previous_weights: array<vec4f>;
@group(0) @binding(4) var<storage, read> previous_gradient: array<vec4f>;
@group(0) @binding(5) var<storage, read> scales: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> history: array<vec4u>;
@group(0) @binding(7) var<storage, read_write> sums: array<vec4f>;

// Rounds both vectors to the nearest bfloat16.
fn pack_pair(pair: Pair) -> vec4u {
    let s = bitcast<vec4u>(pair.s) + 0x8000u;
    let y = bitcast<vec4u>(pair.y) + 0x8000u;
    return (s & HIGH_HALF) | (y >> vec4u(16u));
}

fn compute_products(slot: u32, quad: u32, newest: Pair, v: vec4f, scale: vec4f) -> vec4f {
    let stored = load_pair(slot, quad);
    let is_newest = slot == params.newest_slot;
    let s = select(stored.s, newest.s, is_newest);
    let y = select(stored.y, newest.y, is_newest) * scale;
    return vec4f(dot(s, newest.y), dot(y, newest.y), dot(s, v), dot(y, v));
}

// Four pairs at a time, so that their loads are in flight together.
fn compute_products4(slots: vec4u, quad: u32, newest: Pair, v: vec4f, scale: vec4f) -> mat4x4f {
    return mat4x4f(
        compute_products(slots.x, quad, newest, v, scale),
        compute_products(slots.y, quad, newest, v, scale),
        compute_products(slots.z, quad, newest, v, scale),
        compute_products(slots.w, quad, newest, v, scale),
    );
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    var norms = vec4f();
    var products = array<mat4x4f, MAX_PAIRS / 4u>();
    let stride = params.workgroup_count * WORKGROUP_SIZE;
    for (var k = id.x * WORKGROUP_SIZE + lane; k < params.quad_count; k += stride) {
        let index = params.first_quad + k;
        let w = weights[index];
        let g = gradient[index];
        let v = compute_pseudo_gradient(w, g);
        var scale = vec4f(1.0);
        if has_flag(PRECONDITIONED) {
            scale = scales[index];
        }
        norms.x += dot(v, v);

        var newest = Pair();
        if has_flag(STORE) {
            newest.s = w - previous_weights[index];
            newest.y = (g - previous_gradient[index]) + params.l2 * newest.s;
            if has_flag(RELAXED_ORTHANT) {
                newest.y = select(newest.y, vec4f(), newest.s == vec4f());
            }
            newest = unpack_pair(select(pack_pair(newest), vec4u(), scale == vec4f()));
        } else if params.pair_count > 0u {
            newest = load_pair(params.newest_slot, k);
        }
        // `products` stays in registers only if every index into it is a constant after unrolling.
        for (var i = 0u; i < MAX_PAIRS / 4u; i++) {
            if 4u * i < params.pair_count {
                products[i] += compute_products4(params.slots[i], k, newest, v, scale);
            }
        }
        if has_flag(STORE) {
            history[get_history_index(params.newest_slot, k)] = pack_pair(newest);
        }
    }

    let output = params.sums_offset + id.x * (params.pair_count + 1u);
    var next = norms;
    for (var pair = 0u; pair <= params.pair_count; pair++) {
        let sum = sum_workgroup(lane, next);
        if lane == 0u {
            sums[output + pair] = sum;
        }
        // Rotates the array, to avoid a variable index.
        next = products[0][0];
        for (var i = 0u; i < MAX_PAIRS / 4u; i++) {
            let following = products[min(i + 1u, MAX_PAIRS / 4u - 1u)][0];
            products[i] = mat4x4f(products[i][1], products[i][2], products[i][3], following);
        }
    }
}
