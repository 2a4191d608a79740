// Runs steps `begin..end` of the forward and backward recursions, for jobs `first_item..item_count`.
//
//   state[t, i]       = message[t, i] + score[t, i]
//   message[t + 1, j] = log sum_i exp(state[t, i] - max(state[t]) + A[i, j])
//
// The backward recursion is the same over the transpose of A, and runs in other workgroups of the
// same dispatch. Under MAXIMUM the sum is a maximum, only the forward recursion runs, and
// `backward` receives the best i.
//
// A step multiplies exp(state) by the table of exponentials, and repeats in log space only the
// sums that are below MIN_SUM. With edge attributes every token has its own arcs, so every sum is
// in log space. Under BASIS each segment is run once from every label, which gives the transfer
// matrix that `join_segments` needs.
//
// A lane group of LANES invocations computes ROWS jobs, and a workgroup holds LANE_GROUPS of them.
// An invocation owns a quad of labels in each of its jobs, so it uses each loaded transition ROWS
// times.
//
// Under SPARSE_TRANSITIONS, every transition without a weight has the factor c = exp(-shift). A sum
// is then c times the total of the states, plus the product with the listed blocks of factors - c.

@group(0) @binding(4) var<storage, read> tables: array<vec4f>;
@group(0) @binding(5) var<storage, read> scores: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> forward: array<vec4f>;
@group(0) @binding(7) var<storage, read_write> backward: array<vec4f>;
@group(0) @binding(8) var<storage, read> arc_scores: array<vec4f>;
@group(0) @binding(9) var<storage, read_write> segment_data: array<vec4f>;

const JOBS = LANE_GROUPS * ROWS;
const LANE_QUADS = (QUADS + LANES - 1u) / LANES;
const IS_MAXIMUM = (STATIC_FLAGS & MAXIMUM) != 0u;
const DIRECTIONS = select(2u, 1u, (STATIC_FLAGS & (MAXIMUM | BASIS)) != 0u);
const IS_LINEAR = (STATIC_FLAGS & (MAXIMUM | EDGE_ATTRIBUTES)) == 0u;
// Whether an invocation keeps its columns of the table in registers.
const CACHES_TABLE = QUADS <= 8u && ROWS == 1u && (STATIC_FLAGS & EDGE_ATTRIBUTES) == 0u;
// With one quad an invocation, a step is shorter than a load from memory, so scores are prefetched.
const PREFETCHES = ROWS * LANE_QUADS == 1u;
const PREFETCH_STEPS = 2u;

// With one job for a lane group, the latency of the totals would outweigh the saving.
const IS_SPARSE = IS_LINEAR && ROWS > 1u && (STATIC_FLAGS & SPARSE_TRANSITIONS) != 0u;
// A quad of targets that has a lower transition takes the dense product, because the two parts of
// its sum would cancel. Above it, they amplify rounding errors by at most 16.
const MIN_SPARSE_TRANSITION = -2.77;

// Each term that `encode_state` does not exponentiate changes a sum by under 4e-33, which is
// negligible in a sum above MIN_SUM.
const MIN_EXPONENT = -75.0;
const RECIPROCAL_SCALE = 1e-31f;
const MIN_SUM = 1e-22f;

// Under IS_SPARSE, these two hold the sums of the states in the second half of a step.
var<workgroup> lane_maxima: array<f32, JOBS * LANES>;
var<workgroup> job_maxima: array<f32, JOBS>;
var<workgroup> shared_states: array<vec4f, JOBS * QUADS>;

var<private> cached_table: array<mat4x4f, select(1u, QUADS, CACHES_TABLE)>;
var<private> direction: u32;
// The job that `get_state` and `get_arcs` read: its index in the workgroup, and its arcs' token.
var<private> current_job: u32;
var<private> arc_token: u32;

// Returns exp(state). Where that is negligible, it returns a negative number that is negligible too
// and from which `get_state` recovers the state, so one array serves both kinds of sum.
fn encode_state(state: vec4f) -> vec4f {
    if !IS_LINEAR {
        return state;
    }
    let reciprocal = RECIPROCAL_SCALE / min(state, vec4f(MIN_EXPONENT));
    return select(reciprocal, exp(state), state > vec4f(MIN_EXPONENT));
}

fn get_state(source_quad: u32) -> vec4f {
    let code = shared_states[current_job * QUADS + source_quad];
    if !IS_LINEAR {
        return code;
    }
    let is_representable = code < vec4f(-2e-38);
    let reciprocal = RECIPROCAL_SCALE / min(code, vec4f(-2e-38));
    let small_state = select(vec4f(FORBIDDEN_SCORE), reciprocal, is_representable);
    return select(small_state, log(max(code, vec4f(1e-37))), code > vec4f());
}

fn load_table(index: u32) -> mat4x4f {
    return mat4x4f(tables[index], tables[index + QUADS], tables[index + 2u * QUADS], tables[index + 3u * QUADS]);
}

fn load_arc_scores(row_quad: u32, column_quad: u32) -> mat4x4f {
    let index = (arc_token * STRIDE + 4u * row_quad) * QUADS + column_quad;
    return mat4x4f(
        arc_scores[index],
        arc_scores[index + QUADS],
        arc_scores[index + 2u * QUADS],
        arc_scores[index + 3u * QUADS],
    );
}

fn get_arcs(source_quad: u32, quad: u32) -> mat4x4f {
    if !has_flag(EDGE_ATTRIBUTES) {
        return load_table(get_transition_index(direction, 4u * source_quad, quad));
    }
    if direction == BACKWARD {
        return transpose(load_arc_scores(quad, source_quad));
    }
    return load_arc_scores(source_quad, quad);
}

// The right operand of a step: exponentials for a linear sum, and otherwise logarithms.
fn load_operand(source_quad: u32, quad: u32) -> mat4x4f {
    if IS_LINEAR {
        return load_table(get_factor_index(direction, 4u * source_quad, quad));
    }
    return get_arcs(source_quad, quad);
}

// The results of four consecutive jobs. Unlike an array that is later indexed by a variable, named
// fields stay in registers.
struct Results4 {
    first: Maximum,
    second: Maximum,
    third: Maximum,
    fourth: Maximum,
}

// Adds a quad of source labels to one job's maximum or, in `score`, to its linear sum.
fn accumulate(result: Maximum, job: u32, source_quad: u32, operand: mat4x4f) -> Maximum {
    let state = shared_states[job * QUADS + source_quad];
    if IS_MAXIMUM {
        return update_maximum4(result, source_quad, state, operand);
    }
    let sum = result.score + operand[0] * state.x + operand[1] * state.y + operand[2] * state.z
        + operand[3] * state.w;
    return Maximum(sum, result.source);
}

fn accumulate4(previous: Results4, first_job: u32, source_quad: u32, operand: mat4x4f) -> Results4 {
    var results = previous;
    results.first = accumulate(results.first, first_job, source_quad, operand);
    if ROWS > 1u {
        results.second = accumulate(results.second, first_job + 1u, source_quad, operand);
    }
    if ROWS > 2u {
        results.third = accumulate(results.third, first_job + 2u, source_quad, operand);
        results.fourth = accumulate(results.fourth, first_job + 3u, source_quad, operand);
    }
    return results;
}

// The result of each job of the lane group. ROWS is a power of two, up to 16.
fn multiply_states(lane_group: u32, quad: u32) -> array<Maximum, ROWS> {
    let initial = Maximum(select(vec4f(), NO_MAXIMUM.score, IS_MAXIMUM), vec4f());
    var rows0 = Results4(initial, initial, initial, initial);
    var rows4 = rows0;
    var rows8 = rows0;
    var rows12 = rows0;
    var blocks = vec2u(0u, QUADS);
    var background = vec4f();
    let is_sparse =
        IS_SPARSE && all(tables[get_minimum_index(direction, quad)] > vec4f(MIN_SPARSE_TRANSITION));
    if is_sparse {
        blocks = vec2u(get_first_block(direction, quad), get_first_block(direction, quad + 1u));
        background = exp(-tables[get_shift_index(direction, quad)]);
    }
    for (var block = blocks.x; block < blocks.y; block++) {
        var source_quad = block;
        if is_sparse {
            source_quad = get_block_quads(block).x;
        }
        var operand: mat4x4f;
        if CACHES_TABLE {
            operand = cached_table[source_quad];
        } else {
            operand = load_operand(source_quad, quad);
        }
        if IS_SPARSE {
            operand -= mat4x4f(background, background, background, background);
        }
        rows0 = accumulate4(rows0, lane_group * ROWS, source_quad, operand);
        if ROWS > 4u {
            rows4 = accumulate4(rows4, lane_group * ROWS + 4u, source_quad, operand);
        }
        if ROWS > 8u {
            rows8 = accumulate4(rows8, lane_group * ROWS + 8u, source_quad, operand);
            rows12 = accumulate4(rows12, lane_group * ROWS + 12u, source_quad, operand);
        }
    }
    var all_rows = array(
        rows0.first, rows0.second, rows0.third, rows0.fourth,
        rows4.first, rows4.second, rows4.third, rows4.fourth,
        rows8.first, rows8.second, rows8.third, rows8.fourth,
        rows12.first, rows12.second, rows12.third, rows12.fourth,
    );
    var results: array<Maximum, ROWS>;
    for (var row = 0u; row < ROWS; row++) {
        results[row] = all_rows[row];
        if IS_SPARSE {
            results[row].score += background * job_maxima[lane_group * ROWS + row];
        }
    }
    return results;
}

fn store_message(index: u32, message: vec4f) {
    if direction == FORWARD {
        forward[index] = message;
    } else {
        backward[index] = message;
    }
}

// The token that the recursion reaches after `step` steps, given its first token and step count.
fn get_token(extent: vec2u, step: u32) -> u32 {
    let distance = min(step, extent.y);
    return select(extent.x + distance, extent.x - distance, direction == BACKWARD);
}

// Under BASIS, an item is a segment and a source label. Otherwise it is a job.
fn get_job_index(item: u32) -> u32 {
    return min(item, params.item_count - 1u) / select(1u, STRIDE, has_flag(BASIS));
}

fn load_initial_state(item: u32, job: Job, quad: u32) -> vec4f {
    if has_flag(BASIS) {
        return select(vec4f(FORBIDDEN_SCORE), vec4f(), 4u * quad + IOTA == vec4u(item % STRIDE));
    }
    let extent = vec2u(get_first_token(job, direction), job.step_count);
    let index = get_token(extent, params.begin) * QUADS + quad;
    var message = vec4f();
    if params.begin > 0u && direction == FORWARD {
        message = forward[index];
    } else if params.begin > 0u {
        message = backward[index];
    } else if count_preceding_segments(job, direction) > 0u {
        message = segment_data[get_entry_index(item, direction) + quad];
    } else {
        store_message(index, message);
    }
    return message + scores[index];
}

fn find_job_maximum(job: u32) -> f32 {
    var maximum = FORBIDDEN_SCORE;
    for (var lane = 0u; lane < LANES; lane++) {
        maximum = max(maximum, lane_maxima[job * LANES + lane]);
    }
    return maximum;
}

fn sum_job_states(job: u32) -> f32 {
    var sum = 0.0;
    for (var lane = 0u; lane < LANES; lane++) {
        sum += lane_maxima[job * LANES + lane];
    }
    return sum;
}

fn prefetch_scores(extent: vec2u, step: u32, quad: u32) -> array<vec4f, PREFETCH_STEPS> {
    var rows: array<vec4f, PREFETCH_STEPS>;
    for (var k = 0u; k < PREFETCH_STEPS && PREFETCHES; k++) {
        rows[k] = scores[get_token(extent, step + k + 1u) * QUADS + quad];
    }
    return rows;
}

@compute @workgroup_size(LANE_GROUPS * LANES)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) invocation: u32) {
    let workgroup_item = params.first_item + get_workgroup_index(id) / DIRECTIONS * JOBS;
    if workgroup_item >= params.item_count {
        return;
    }
    let lane_group = invocation / LANES;
    let lane = invocation % LANES;
    let group_item = workgroup_item + lane_group * ROWS;
    direction = get_workgroup_index(id) % DIRECTIONS;

    // Every invocation must reach every barrier, so all run as long as the longest job. That is the
    // first, except among the segments of long sequences.
    let first_job = get_job(get_job_index(workgroup_item));
    let is_segment = first_job.segments_before + first_job.segments_after > 0u;
    let end = min(select(first_job.step_count, SEGMENT_STEPS, is_segment), params.end);

    // For each job, its first token and its step count.
    var extents: array<vec2u, ROWS>;
    var states: array<vec4f, ROWS * LANE_QUADS>;
    for (var row = 0u; row < ROWS; row++) {
        let item = group_item + row;
        let job = get_job(get_job_index(item));
        let is_live = item < params.item_count;
        extents[row] = vec2u(get_first_token(job, direction), select(0u, job.step_count, is_live));
        for (var k = 0u; k < LANE_QUADS; k++) {
            let quad = k * LANES + lane;
            var state = vec4f(FORBIDDEN_SCORE);
            if is_live && quad < QUADS {
                state = load_initial_state(item, job, quad);
            }
            states[k * ROWS + row] = state;
        }
    }
    for (var source_quad = 0u; source_quad < QUADS && CACHES_TABLE; source_quad++) {
        cached_table[source_quad] = load_operand(source_quad, lane);
    }

    // Under BASIS, the sum of the maxima that the steps have subtracted. ROWS is then 1.
    var offset = vec2f();
    var upcoming_scores = prefetch_scores(extents[0], params.begin, lane);
    for (var first_step = params.begin; first_step < end; first_step += PREFETCH_STEPS) {
        var prefetched_scores = upcoming_scores;
        upcoming_scores = prefetch_scores(extents[0], first_step + PREFETCH_STEPS, lane);
        for (var step = first_step; step < min(first_step + PREFETCH_STEPS, end); step++) {
            for (var row = 0u; row < ROWS; row++) {
                var maximum = states[row];
                for (var k = 1u; k < LANE_QUADS; k++) {
                    maximum = max(maximum, states[k * ROWS + row]);
                }
                lane_maxima[(lane_group * ROWS + row) * LANES + lane] = max4(maximum);
            }
            workgroupBarrier();
            if ROWS > 1u {
                for (var job = invocation; job < JOBS; job += LANE_GROUPS * LANES) {
                    job_maxima[job] = find_job_maximum(job);
                }
                workgroupBarrier();
            }
            for (var row = 0u; row < ROWS; row++) {
                let job = lane_group * ROWS + row;
                var maximum: f32;
                if ROWS > 1u {
                    maximum = job_maxima[job];
                } else {
                    maximum = find_job_maximum(job);
                }
                if has_flag(BASIS) && step < extents[0].y {
                    offset = add_split(offset, maximum);
                }
                var state_sum = 0.0;
                for (var k = 0u; k < LANE_QUADS && k * LANES + lane < QUADS; k++) {
                    let state = encode_state(states[k * ROWS + row] - maximum);
                    shared_states[job * QUADS + k * LANES + lane] = state;
                    state_sum += sum4(state);
                }
                if IS_SPARSE {
                    lane_maxima[job * LANES + lane] = state_sum;
                }
            }
            workgroupBarrier();
            if IS_SPARSE {
                for (var job = invocation; job < JOBS; job += LANE_GROUPS * LANES) {
                    job_maxima[job] = sum_job_states(job);
                }
                workgroupBarrier();
            }

            for (var k = 0u; k < LANE_QUADS && k * LANES + lane < QUADS; k++) {
                let quad = k * LANES + lane;
                // With edge attributes ROWS is 1. An arc belongs to the later of its two tokens.
                arc_token = get_token(extents[0], step + 1u - direction);
                var results: array<Maximum, ROWS>;
                if IS_LINEAR || IS_MAXIMUM {
                    results = multiply_states(lane_group, quad);
                }
                for (var row = 0u; row < ROWS && step < extents[row].y; row++) {
                    var message = results[row].score;
                    let is_accurate = message > vec4f(MIN_SUM);
                    if IS_LINEAR {
                        message = log(max(message, vec4f(MIN_SUM))) + tables[get_shift_index(direction, quad)];
                    }
                    if !IS_MAXIMUM && !all(is_accurate) {
                        current_job = lane_group * ROWS + row;
                        message = select(compute_log_sum(quad), message, is_accurate);
                    }
                    let index = get_token(extents[row], step + 1u) * QUADS + quad;
                    if PREFETCHES {
                        states[0] = message + prefetched_scores[0];
                    } else {
                        states[k * ROWS + row] = message + scores[index];
                    }
                    if !has_flag(BASIS) {
                        store_message(index, message);
                        if IS_MAXIMUM {
                            backward[index] = results[row].source;
                        }
                    } else if step + 1u == extents[0].y {
                        let transfer = get_transfer_index(group_item / STRIDE, group_item % STRIDE);
                        segment_data[transfer + quad] = message;
                        if quad == 0u {
                            segment_data[transfer + QUADS] = vec4f(offset, 0.0, 0.0);
                        }
                    }
                }
            }
            for (var k = 1u; k < PREFETCH_STEPS; k++) {
                prefetched_scores[k - 1u] = prefetched_scores[k];
            }
        }
    }
}
