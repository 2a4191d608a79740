// The sequences that share the lattice, whose layout is defined in `plan.rs`.

@group(0) @binding(2) var<storage, read> plan: array<u32>;

// The tokens `start` to `start + step_count`: a whole sequence, or one segment of a sequence.
// Adjacent segments share a token.
struct Job {
    start: u32,
    step_count: u32,
    segments_before: u32,
    segments_after: u32,
}

fn get_job(index: u32) -> Job {
    let offset = params.jobs_offset + 4u * index;
    return Job(plan[offset], plan[offset + 1u], plan[offset + 2u], plan[offset + 3u]);
}

// The token at which the recursion over `job` starts.
fn get_first_token(job: Job, direction: u32) -> u32 {
    return job.start + select(0u, job.step_count, direction == BACKWARD);
}

// The number of segments that the recursion passes before it reaches `job`.
fn count_preceding_segments(job: Job, direction: u32) -> u32 {
    return select(job.segments_before, job.segments_after, direction == BACKWARD);
}

// The index in the corpus of token `t` of the lattice.
fn get_corpus_token(t: u32) -> u32 {
    if params.origins_offset == NONE {
        return t;
    }
    return plan[params.origins_offset + t];
}

// `segment_data` starts with a transfer matrix [S, QUADS + 1] for each segment. Row `source`
// holds the messages that this label at the first token sends to the last token, and then their
// common offset in the form of `add_split`.
fn get_transfer_index(segment: u32, source: u32) -> u32 {
    return (segment * STRIDE + source) * (QUADS + 1u);
}

// The messages [segments, direction, QUADS] at which the recursion enters each segment follow.
fn get_entry_index(segment: u32, direction: u32) -> u32 {
    return params.entries_offset + (2u * segment + direction) * QUADS;
}
