// The shape of the lattice, and the layout of the transition tables.
//
// A row of Y labels is padded to STRIDE (S), a multiple of 4. A padding label has the score
// FORBIDDEN_SCORE and transitions of 0, so no loop treats it as a special case.

const QUADS = STRIDE / 4u;

const FORWARD = 0u;
const BACKWARD = 1u;

// `tables` starts with the transitions A, as [direction, S, QUADS]: the arcs from label `source`
// into a quad of labels. The backward direction holds the transpose of A.
fn get_transition_index(direction: u32, source: u32, quad: u32) -> u32 {
    return (direction * STRIDE + source) * QUADS + quad;
}

// exp(A - shift) follows, with one shift for each target label.
fn get_factor_index(direction: u32, source: u32, quad: u32) -> u32 {
    return get_transition_index(direction + 2u, source, quad);
}

fn get_shift_index(direction: u32, quad: u32) -> u32 {
    return (4u * STRIDE + direction) * QUADS + quad;
}

// The scores of a sequence's first label (forward) or last label (backward).
fn get_boundary_index(direction: u32, quad: u32) -> u32 {
    return get_shift_index(direction + 2u, quad);
}

// The lowest transition into each target label.
fn get_minimum_index(direction: u32, quad: u32) -> u32 {
    return get_shift_index(direction + 4u, quad);
}

// Under SPARSE_TRANSITIONS, `tables` ends with a list of words: for each direction and target quad
// the index of its first block, then the total count, and then each block of 4 x 4 transitions that
// has a weight, as target quad * QUADS + source quad.
const BLOCK_LIST_INDEX = (4u * STRIDE + 6u) * QUADS;
const FIRST_BLOCK_WORD = 2u * QUADS + 1u;

// Adds `x` to a total that is stored as an integer part and a remainder, so that its precision
// does not fall as it grows. Unlike a Kahan sum, this survives a compiler that reassociates.
fn add_split(total: vec2f, x: f32) -> vec2f {
    let integer_part = round(x);
    let remainder = total.y + (x - integer_part);
    let carry = round(remainder);
    return vec2f(total.x + (integer_part + carry), remainder - carry);
}
