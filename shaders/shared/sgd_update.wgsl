// The work distribution that `scatter` and `apply_sgd_update` share: one invocation for each
// token, each of POSTING_LANES interleaved subsets of its postings, and each quad of a row.

struct Assignment {
    t: u32,
    quad: u32,
    // The invocation takes every POSTING_LANES-th posting from `first_posting`.
    first_posting: u32,
    end_posting: u32,
    // Identifies the token and the subset. It is larger than any id of an earlier update.
    owner_id: u32,
}

// The posting range is empty if the invocation has no work.
fn get_assignment(invocation: u32) -> Assignment {
    let subset = invocation / ROW_QUADS;
    let t = subset / POSTING_LANES;
    var range = vec2u();
    if t < params.token_count {
        range = get_posting_range(get_corpus_token(t));
    }
    let first_posting = range.x + subset % POSTING_LANES;
    return Assignment(t, invocation % ROW_QUADS, first_posting, range.y, params.first_owner_id + subset);
}
