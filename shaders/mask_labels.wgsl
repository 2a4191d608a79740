// Forbids the labels that the data does not allow. One invocation for each token and quad.

@group(0) @binding(3) var<storage, read_write> scores: array<vec4f>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    let index = get_workgroup_index(id) * WORKGROUP_SIZE + lane;
    if index >= params.token_count * QUADS {
        return;
    }
    let token = get_corpus_token(index / QUADS);
    let labels = 4u * (index % QUADS) + IOTA;
    let label = get_label(get_token_info(token));
    var is_allowed = (labels == vec4u(label)) | vec4(label == UNLABELLED);
    if params.allowed_offset != NONE {
        let mask = corpus[params.allowed_offset + token * ((STRIDE + 31u) / 32u) + labels.x / 32u];
        is_allowed = ((vec4u(mask) >> (labels % 32u)) & vec4u(1u)) == vec4u(1u);
    }
    scores[index] = select(vec4f(FORBIDDEN_SCORE), scores[index], is_allowed);
}
