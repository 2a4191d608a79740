// The two reductions over i of state[i] + arcs[i, j] in log space, for a quad of labels j.
//
// The kernel defines `get_state(source_quad)`, and `get_arcs(source_quad, quad)`, whose columns
// are the four source labels.

fn compute_log_sum(quad: u32) -> vec4f {
    // The initial term keeps the result finite when every other term is below FORBIDDEN_SCORE.
    var maximum = vec4f(FORBIDDEN_SCORE);
    var sum = vec4f(1.0);
    // A run-time bound prevents unrolling, which would double the registers that `recursion` uses.
    for (var source_quad = 0u; 4u * source_quad < params.label_count; source_quad++) {
        let state = get_state(source_quad);
        let arcs = get_arcs(source_quad, quad);
        let a = arcs[0] + state.x;
        let b = arcs[1] + state.y;
        let c = arcs[2] + state.z;
        let d = arcs[3] + state.w;
        let next = max(maximum, max(max(a, b), max(c, d)));
        sum = sum * exp(maximum - next)
            + ((exp(a - next) + exp(b - next)) + (exp(c - next) + exp(d - next)));
        maximum = next;
    }
    return maximum + log(sum);
}

// For each label of a quad, the largest term so far and the lowest source label that gives it.
struct Maximum {
    score: vec4f,
    source: vec4f,
}

const NO_MAXIMUM = Maximum(vec4f(FORBIDDEN_SCORE), vec4f());

fn update_maximum(maximum: Maximum, score: vec4f, source: f32) -> Maximum {
    let best_source = select(maximum.source, vec4f(source), score > maximum.score);
    return Maximum(max(maximum.score, score), best_source);
}

fn update_maximum4(maximum: Maximum, source_quad: u32, state: vec4f, arcs: mat4x4f) -> Maximum {
    let source = f32(4u * source_quad);
    var result = update_maximum(maximum, arcs[0] + state.x, source);
    result = update_maximum(result, arcs[1] + state.y, source + 1.0);
    result = update_maximum(result, arcs[2] + state.z, source + 2.0);
    return update_maximum(result, arcs[3] + state.w, source + 3.0);
}
