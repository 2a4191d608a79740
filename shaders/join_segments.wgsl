// Propagates the messages across whole segments of a long sequence, through the transfer matrices
// that `recursion` computed under BASIS. Every segment can then run from its exact entry message.
// One workgroup for each segment and direction; only that of a sequence's first segment in the
// direction has work, and it processes segments `begin..end`.

@group(0) @binding(3) var<storage, read> scores: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> segment_data: array<vec4f>;

const DIRECTIONS = select(2u, 1u, (STATIC_FLAGS & MAXIMUM) != 0u);

var<workgroup> states: array<vec4f, QUADS>;

var<private> direction: u32;
var<private> segment: u32;
var<private> state_maximum: f32;
var<private> offset_maximum: f32;

fn get_state(source_quad: u32) -> vec4f {
    return states[source_quad] - state_maximum;
}

// Offsets grow with the length of a segment, so their maximum is subtracted from the integer parts,
// which is exact. `round` changes no value, but keeps a compiler from reassociating the sum.
fn load_transfer(source: u32, quad: u32) -> vec4f {
    let index = get_transfer_index(segment, source);
    let offset = segment_data[index + QUADS];
    return segment_data[index + quad] + (round(offset.x - offset_maximum) + offset.y);
}

fn load_transfers(source_quad: u32, quad: u32) -> mat4x4f {
    let source = 4u * source_quad;
    return mat4x4f(
        load_transfer(source, quad),
        load_transfer(source + 1u, quad),
        load_transfer(source + 2u, quad),
        load_transfer(source + 3u, quad),
    );
}

fn get_arcs(source_quad: u32, quad: u32) -> mat4x4f {
    if direction == BACKWARD {
        return transpose(load_transfers(quad, source_quad));
    }
    return load_transfers(source_quad, quad);
}

fn compute_message(quad: u32) -> vec4f {
    if !has_flag(MAXIMUM) {
        return compute_log_sum(quad);
    }
    var maximum = NO_MAXIMUM;
    for (var source_quad = 0u; source_quad < QUADS; source_quad++) {
        maximum = update_maximum4(maximum, source_quad, get_state(source_quad), get_arcs(source_quad, quad));
    }
    return maximum.score;
}

@compute @workgroup_size(QUADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) quad: u32) {
    let first_segment = get_workgroup_index(id) / DIRECTIONS;
    let own_direction = get_workgroup_index(id) % DIRECTIONS;
    let job = get_job(min(first_segment, params.item_count - 1u));
    let end = min(job.segments_before + job.segments_after, params.end);
    let is_first = count_preceding_segments(job, own_direction) == 0u;
    if first_segment >= params.item_count || !is_first || params.begin >= end {
        return;
    }
    direction = own_direction;
    // The index of the next segment is one more or, by wrapping addition, one less.
    let increment = select(1u, NONE, direction == BACKWARD);
    segment = first_segment + params.begin * increment;

    var message = vec4f();
    if params.begin > 0u {
        message = segment_data[get_entry_index(segment, direction) + quad];
    }
    for (var k = params.begin; k < end; k++) {
        states[quad] = message + scores[get_first_token(get_job(segment), direction) * QUADS + quad];
        offset_maximum = segment_data[get_transfer_index(segment, 0u) + QUADS].x;
        for (var source = 1u; source < params.label_count; source++) {
            offset_maximum = max(offset_maximum, segment_data[get_transfer_index(segment, source) + QUADS].x);
        }
        workgroupBarrier();
        state_maximum = FORBIDDEN_SCORE;
        for (var source_quad = 0u; source_quad < QUADS; source_quad++) {
            state_maximum = max(state_maximum, max4(states[source_quad]));
        }
        message = compute_message(quad);
        segment += increment;
        segment_data[get_entry_index(segment, direction) + quad] = message;
        workgroupBarrier();
    }
}
