// Joins the slices of a sequence whose lattice is too large for the device. Adjacent slices share
// a token. Adding the messages from outside a slice to the scores of its first and last tokens
// makes it an ordinary sequence with the correct marginals. Under MAXIMUM the last label is instead
// forced to the one that the next slice chose. Under STORE the slice saves what its neighbours need.
//   slice_messages [slices + 1, 2, QUADS]: row 0 passes backward, and row n forward into slice n.
//                                          The CONSTRAINED pass uses the second half of each row.

@group(0) @binding(1) var<storage, read> forward: array<vec4f>;
@group(0) @binding(2) var<storage, read> backward: array<vec4f>;
@group(0) @binding(3) var<storage, read> paths: array<u32>;
@group(0) @binding(4) var<storage, read_write> scores: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> slice_messages: array<vec4f>;

fn get_message_index(row: u32, quad: u32) -> u32 {
    return (2u * row + u32(has_flag(CONSTRAINED))) * QUADS + quad;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let quad = id.x;
    if quad >= QUADS {
        return;
    }
    let last = (params.token_count - 1u) * QUADS + quad;
    if has_flag(STORE) {
        let forced = select(vec4f(FORBIDDEN_SCORE), vec4f(), 4u * quad + IOTA == vec4u(paths[0]));
        slice_messages[get_message_index(0u, quad)] = select(backward[quad], forced, has_flag(MAXIMUM));
        slice_messages[get_message_index(params.slice_index + 1u, quad)] = forward[last];
        return;
    }
    if params.slice_index > 0u {
        scores[quad] += slice_messages[get_message_index(params.slice_index, quad)];
    }
    if has_flag(HAS_NEXT_SLICE) {
        scores[last] += slice_messages[get_message_index(0u, quad)];
    }
}
