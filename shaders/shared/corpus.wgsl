// Access to the packed corpus, whose layout is defined in `corpus.rs`.

@group(0) @binding(1) var<storage, read> corpus: array<u32>;

fn get_value(posting: u32) -> f32 {
    if has_flag(REAL_VALUES) {
        return bitcast<f32>(corpus[params.values_offset + posting]);
    }
    return 1.0;
}

// The token's label, the previous label, and the bits SEQUENCE_START and SEQUENCE_END.
fn get_token_info(token: u32) -> u32 {
    return corpus[params.token_info_offset + token];
}

// The postings of `token` that this dispatch covers, as a start and an end.
fn get_posting_range(token: u32) -> vec2u {
    let start = corpus[params.starts_offset + token];
    let end = corpus[params.starts_offset + token + 1u];
    return vec2u(start + params.begin, min(start + params.end, end));
}
