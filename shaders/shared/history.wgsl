// Definitions for the two fused passes of L-BFGS.
//
// The history is [slots, quad_count], and each word holds s in its high half and y in its low
// half, as bfloat16. The scale is zero on the weights of the subset, whose pairs the host keeps.
// The kernel declares `history`.

struct Pair {
    s: vec4f,
    y: vec4f,
}

const HIGH_HALF = vec4u(0xffff0000u);

// The gradient of the whole objective: the pseudo-gradient of OWL-QN when l1 > 0.
fn compute_pseudo_gradient(w: vec4f, g: vec4f) -> vec4f {
    let at_zero = sign(g) * max(abs(g) - params.l1, vec4f());
    return select(g + params.l2 * w + params.l1 * sign(w), at_zero, w == vec4f());
}

fn get_history_index(slot: u32, quad: u32) -> u32 {
    return slot * params.quad_count + quad;
}

fn unpack_pair(words: vec4u) -> Pair {
    return Pair(bitcast<vec4f>(words & HIGH_HALF), bitcast<vec4f>(words << vec4u(16u)));
}

fn load_pair(slot: u32, quad: u32) -> Pair {
    return unpack_pair(history[get_history_index(slot, quad)]);
}
