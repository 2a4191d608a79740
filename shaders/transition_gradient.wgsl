// Sums (marginal - gold) of the arcs over chunks of `chunk_token_count` tokens from `begin`, and
// the residuals of the sequences' first and last tokens.
//
// Where `marginals` stored exponentials, the sum is a matrix product that is multiplied by exp(A)
// once. Otherwise each arc takes its own exponential. An invocation owns one block of 4 x 4 arcs
// in one chunk or, if TILE_QUADS is 2, four blocks that are TILES quads apart. Under
// SPARSE_TRANSITIONS only the blocks that have a weight get an invocation.
//   writes  partial_sums [chunks, S + 2, QUADS], by addition
//           arc_residual [tokens, S, QUADS], under EDGE_ATTRIBUTES

@group(0) @binding(1) var<storage, read> token_terms: array<vec4u>;
@group(0) @binding(3) var<storage, read> wide_range_stamp: u32;
@group(0) @binding(4) var<storage, read> tables: array<vec4f>;
@group(0) @binding(5) var<storage, read> arc_scores: array<vec4f>;
@group(0) @binding(6) var<storage, read> lefts: array<vec4f>;
@group(0) @binding(7) var<storage, read> rights: array<vec4f>;
@group(0) @binding(8) var<storage, read> residual: array<vec4f>;
@group(0) @binding(9) var<storage, read_write> arc_residual: array<vec4f>;
@group(0) @binding(10) var<storage, read_write> partial_sums: array<vec4f>;

const TILES = (QUADS + TILE_QUADS - 1u) / TILE_QUADS;
const IS_WIDE = TILE_QUADS == 2u;

// In a block, column k holds the arcs from the k-th source label.
struct Tile {
    block00: mat4x4f,
    block01: mat4x4f,
    block10: mat4x4f,
    block11: mat4x4f,
}

var<private> chunk: u32;
var<private> tile: Tile;

fn add_outer_product(sum: mat4x4f, left: vec4f, right: vec4f) -> mat4x4f {
    return mat4x4f(
        sum[0] + left.x * right,
        sum[1] + left.y * right,
        sum[2] + left.z * right,
        sum[3] + left.w * right,
    );
}

// The operands of one token: two quads of source labels, and two quads of target labels.
struct Operands {
    left0: vec4f,
    left1: vec4f,
    right0: vec4f,
    right1: vec4f,
}

fn accumulate(operands: Operands) {
    tile.block00 = add_outer_product(tile.block00, operands.left0, operands.right0);
    if IS_WIDE {
        tile.block01 = add_outer_product(tile.block01, operands.left0, operands.right1);
        tile.block10 = add_outer_product(tile.block10, operands.left1, operands.right0);
        tile.block11 = add_outer_product(tile.block11, operands.left1, operands.right1);
    }
}

fn load_operands(t: u32, sources: vec2u, targets: vec2u) -> Operands {
    let left = (t - 1u) * QUADS + sources;
    let right = t * QUADS + targets;
    return Operands(lefts[left.x], lefts[left.y], rights[right.x], rights[right.y]);
}

fn make_one_hot(quad: u32, label: u32) -> vec4f {
    return vec4f(4u * quad + IOTA == vec4u(label));
}

// `term` holds a token's labels and weight. The labels of NONE are in no quad.
fn subtract_gold(term: vec2u, sources: vec2u, targets: vec2u) {
    let previous = get_previous_label(term.x);
    let label = get_label(term.x);
    if !IS_WIDE || (any(sources == vec2u(previous / 4u)) && any(targets == vec2u(label / 4u))) {
        let weight = -bitcast<f32>(term.y);
        accumulate(Operands(
            weight * make_one_hot(sources.x, previous),
            weight * make_one_hot(sources.y, previous),
            make_one_hot(targets.x, label),
            make_one_hot(targets.y, label),
        ));
    }
}

fn multiply_by_factors(block: mat4x4f, source_quad: u32, quad: u32) -> mat4x4f {
    let index = get_factor_index(FORWARD, 4u * source_quad, quad);
    return mat4x4f(
        block[0] * tables[index],
        block[1] * tables[index + QUADS],
        block[2] * tables[index + 2u * QUADS],
        block[3] * tables[index + 3u * QUADS],
    );
}

// The loops take several tokens at a time, so that their loads are in flight together.
fn sum_tile(sources: vec2u, targets: vec2u, begin: u32, end: u32) {
    var t = begin;
    for (; t + 4u / TILE_QUADS <= end; t += 4u / TILE_QUADS) {
        for (var k = 0u; k < 4u / TILE_QUADS; k++) {
            accumulate(load_operands(t + k, sources, targets));
        }
    }
    for (; t < end; t++) {
        accumulate(load_operands(t, sources, targets));
    }
    tile = Tile(
        multiply_by_factors(tile.block00, sources.x, targets.x),
        multiply_by_factors(tile.block01, sources.x, targets.y),
        multiply_by_factors(tile.block10, sources.y, targets.x),
        multiply_by_factors(tile.block11, sources.y, targets.y),
    );
    if !has_flag(GOLD) {
        return;
    }
    for (t = begin; t + 4u <= end; t += 4u) {
        let a = token_terms[t].zw;
        let b = token_terms[t + 1u].zw;
        let c = token_terms[t + 2u].zw;
        let d = token_terms[t + 3u].zw;
        subtract_gold(a, sources, targets);
        subtract_gold(b, sources, targets);
        subtract_gold(c, sources, targets);
        subtract_gold(d, sources, targets);
    }
    for (; t < end; t++) {
        subtract_gold(token_terms[t].zw, sources, targets);
    }
}

// The arcs from label `source` into a quad at token `t`, whose labels and weight are in `term`.
fn compute_arc_residual(t: u32, term: vec2u, source: u32, quad: u32, log_operands: vec4f) -> vec4f {
    let index = (t * STRIDE + source) * QUADS + quad;
    var difference = vec4f();
    if term.x != NONE {
        var arcs = tables[get_transition_index(FORWARD, source, quad)];
        if has_flag(EDGE_ATTRIBUTES) {
            arcs = arc_scores[index];
        }
        difference = exp(min(log_operands + arcs, vec4f()));
        if has_flag(CURVATURE) {
            difference *= 1.0 - difference;
        }
        if has_flag(GOLD) && get_previous_label(term.x) == source {
            difference -= make_one_hot(quad, get_label(term.x));
        }
        difference *= bitcast<f32>(term.y);
    }
    if has_flag(EDGE_ATTRIBUTES) && has_flag(CONSTRAINED) {
        arc_residual[index] += difference;
    } else if has_flag(EDGE_ATTRIBUTES) {
        arc_residual[index] = difference;
    }
    return difference;
}

fn sum_block_in_log_space(source_quad: u32, quad: u32, begin: u32, end: u32) -> mat4x4f {
    var sum = mat4x4f();
    let source = 4u * source_quad;
    for (var t = begin; t < end; t++) {
        let term = token_terms[t].zw;
        let left = lefts[(max(t, 1u) - 1u) * QUADS + source_quad];
        let right = rights[t * QUADS + quad];
        sum += mat4x4f(
            compute_arc_residual(t, term, source, quad, left.x + right),
            compute_arc_residual(t, term, source + 1u, quad, left.y + right),
            compute_arc_residual(t, term, source + 2u, quad, left.z + right),
            compute_arc_residual(t, term, source + 3u, quad, left.w + right),
        );
    }
    return sum;
}

fn get_output_index(row: u32, quad: u32) -> u32 {
    return (chunk * (STRIDE + 2u) + row) * QUADS + quad;
}

fn store_block(block: mat4x4f, source_quad: u32, quad: u32) {
    if max(source_quad, quad) < QUADS {
        let index = get_output_index(4u * source_quad, quad) + QUADS * IOTA;
        let sum = block + mat4x4f(
            partial_sums[index.x],
            partial_sums[index.y],
            partial_sums[index.z],
            partial_sums[index.w],
        );
        partial_sums[index.x] = sum[0];
        partial_sums[index.y] = sum[1];
        partial_sums[index.z] = sum[2];
        partial_sums[index.w] = sum[3];
    }
}

// The sequences are distributed over the dispatches like the tokens, which are at least as many.
fn sum_boundaries(quad: u32) {
    var starts = vec4f();
    var ends = vec4f();
    let end = min(params.end, params.sequence_count);
    for (var sequence = params.begin + chunk; sequence < end; sequence += params.item_count) {
        let job = get_job(sequence);
        if has_flag(SUM_STARTS) {
            starts += residual[job.start * QUADS + quad];
        }
        if has_flag(SUM_ENDS) {
            ends += residual[(job.start + job.step_count) * QUADS + quad];
        }
    }
    partial_sums[get_output_index(STRIDE, quad)] += starts;
    partial_sums[get_output_index(STRIDE + 1u, quad)] += ends;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    let index = get_workgroup_index(id) * WORKGROUP_SIZE + lane;
    var tile_count = TILES * TILES;
    if has_flag(SPARSE_TRANSITIONS) {
        tile_count = get_first_block(BACKWARD, 0u);
    }
    chunk = index / tile_count;
    if chunk >= params.item_count {
        return;
    }
    let tile_index = index % tile_count;
    var quads = vec2u(tile_index / TILES, tile_index % TILES);
    if has_flag(SPARSE_TRANSITIONS) {
        quads = get_block_quads(tile_index);
    }
    let sources = quads.x + vec2u(0u, select(0u, TILES, IS_WIDE));
    let targets = quads.y + vec2u(0u, select(0u, TILES, IS_WIDE));
    let begin = params.begin + chunk * params.chunk_token_count;
    let end = min(begin + params.chunk_token_count, params.token_count);

    if !has_flag(EDGE_ATTRIBUTES | CURVATURE) && wide_range_stamp != params.stamp {
        sum_tile(min(sources, vec2u(QUADS - 1u)), min(targets, vec2u(QUADS - 1u)), max(begin, 1u), end);
        store_block(tile.block00, sources.x, targets.x);
        if IS_WIDE {
            store_block(tile.block01, sources.x, targets.y);
            store_block(tile.block10, sources.y, targets.x);
            store_block(tile.block11, sources.y, targets.y);
        }
    } else {
        for (var source_quad = sources.x; source_quad < QUADS; source_quad += TILES) {
            for (var quad = targets.x; quad < QUADS; quad += TILES) {
                store_block(sum_block_in_log_space(source_quad, quad, begin, end), source_quad, quad);
            }
        }
    }
    if tile_index < QUADS && has_flag(SUM_STARTS | SUM_ENDS) {
        sum_boundaries(tile_index);
    }
}
