// Computes each token's marginals P from its messages, with LANES invocations for a token.
//   writes  residual [tokens, QUADS]: weight * (P - gold), or weight * P (1 - P) under CURVATURE.
//                                     The CONSTRAINED pass, over the allowed labels, subtracts.
//           token_terms [tokens]: adds the token's part of log Z minus the gold score to the first
//                                 two words, in the form of `add_split`. The third is its labels,
//                                 or NONE if no arc leads into it, and the fourth its weight.
//           forward, backward: under TRAINING, the operands of `transition_gradient`. The marginal
//                              of an arc is exp(left[t - 1, i] + A[i, j] + right[t, j]).
// An invocation reads only the elements of `forward` and `backward` that it writes.

@group(0) @binding(3) var<storage, read> wide_range_stamp: u32;
@group(0) @binding(6) var<storage, read> scores: array<vec4f>;
@group(0) @binding(7) var<storage, read_write> forward: array<vec4f>;
@group(0) @binding(8) var<storage, read_write> backward: array<vec4f>;
@group(0) @binding(9) var<storage, read_write> residual: array<vec4f>;
@group(0) @binding(10) var<storage, read_write> token_terms: array<vec4u>;

const LANE_QUADS = (QUADS + LANES - 1u) / LANES;

// The maximum of alpha, the maximum of alpha + beta, and the sum of exp(alpha + beta - maximum).
var<workgroup> lane_statistics: array<vec3f, LANE_GROUPS * LANES>;

fn get_loss_weight(token: u32) -> f32 {
    var weight = 1.0;
    if has_flag(TRAINING) && params.weights_offset != NONE {
        weight = bitcast<f32>(corpus[params.weights_offset + token]);
    }
    return select(weight, -weight, has_flag(CONSTRAINED));
}

@compute @workgroup_size(LANE_GROUPS * LANES)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) invocation: u32) {
    let t = get_workgroup_index(id) * LANE_GROUPS + invocation / LANES;
    let lane = invocation % LANES;
    let is_live = t < params.token_count;
    let row = t * QUADS;

    var messages: array<vec4f, LANE_QUADS>;
    var alphas: array<vec4f, LANE_QUADS>;
    var joints: array<vec4f, LANE_QUADS>;
    var maxima = vec2f(FORBIDDEN_SCORE);
    for (var k = 0u; k < LANE_QUADS; k++) {
        let quad = k * LANES + lane;
        joints[k] = vec4f(FORBIDDEN_SCORE);
        if is_live && quad < QUADS {
            messages[k] = forward[row + quad];
            alphas[k] = messages[k] + scores[row + quad];
            joints[k] = alphas[k] + backward[row + quad];
            maxima = max(maxima, vec2f(max4(alphas[k]), max4(joints[k])));
        }
    }

    // Of a token that two slices share, the first slice takes the residual and the arcs, and the
    // second the maximum of alpha. The gold score in the second includes the message from the
    // first, which the first adds back.
    let token = get_corpus_token(min(t, params.token_count - 1u));
    let token_info = get_token_info(token);
    let weight = get_loss_weight(token);
    let continues_slice = t == 0u && (token_info & SEQUENCE_START) == 0u;
    let ends_slice = t + 1u == params.token_count && (token_info & SEQUENCE_END) == 0u;
    let has_arc = t > 0u && (token_info & SEQUENCE_START) == 0u;
    let gold = select(NONE, get_label(token_info), has_flag(GOLD));
    let computes_term = is_live && lane == select(0u, gold / 4u % LANES, has_flag(GOLD));
    var term = 0.0;
    if computes_term && has_flag(GOLD) {
        if ends_slice {
            term = forward[row + gold / 4u][gold % 4u];
        } else {
            term = -scores[row + gold / 4u][gold % 4u];
        }
    }

    var sum = 0.0;
    for (var k = 0u; k < LANE_QUADS; k++) {
        sum += sum4(exp(joints[k] - maxima.y));
    }
    lane_statistics[invocation] = vec3f(maxima, sum);
    workgroupBarrier();
    if !is_live {
        return;
    }
    for (var k = 0u; k < LANES; k++) {
        maxima = max(maxima, lane_statistics[invocation - lane + k].xy);
    }
    sum = 0.0;
    for (var k = 0u; k < LANES; k++) {
        let statistics = lane_statistics[invocation - lane + k];
        sum += statistics.z * exp(statistics.y - maxima.y);
    }

    let is_linear = !has_flag(EDGE_ATTRIBUTES | CURVATURE) && wide_range_stamp != params.stamp;
    for (var k = 0u; k < LANE_QUADS; k++) {
        let quad = k * LANES + lane;
        if quad < QUADS {
            let joint = joints[k] - maxima.y;
            let marginal = exp(joint) / sum;
            var difference = marginal - vec4f(4u * quad + IOTA == vec4u(gold));
            if has_flag(CURVATURE) {
                difference = marginal * max(1.0 - marginal, vec4f());
            }
            difference *= select(weight, 0.0, continues_slice);
            if has_flag(CONSTRAINED) {
                difference += residual[row + quad];
            }
            residual[row + quad] = difference;

            if has_flag(TRAINING) && is_linear {
                let shift = tables[get_shift_index(FORWARD, quad)];
                forward[row + quad] = exp(alphas[k] - maxima.x);
                backward[row + quad] = select(vec4f(), weight * marginal * exp(shift - messages[k]), has_arc);
            } else if has_flag(TRAINING) {
                forward[row + quad] = alphas[k] - maxima.x;
                backward[row + quad] = joint - log(sum) - messages[k];
            }
        }
    }

    if computes_term {
        term += select(maxima.x, 0.0, ends_slice);
        if has_flag(GOLD) && has_arc {
            term -= get_arc_score(t, get_previous_label(token_info), gold);
        }
        if (token_info & SEQUENCE_END) != 0u {
            term += log(sum);
        }
        let total = add_split(bitcast<vec2f>(token_terms[t].xy), weight * term);
        let labels = select(NONE, token_info & ~(SEQUENCE_START | SEQUENCE_END), has_arc);
        token_terms[t] = vec4u(bitcast<vec2u>(total), labels, bitcast<u32>(weight));
    }
}
