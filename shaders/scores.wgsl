// Adds the weights of each token's attributes to the scores of its labels or, under ARC_ROWS, of
// its arcs. One invocation for each token and quad. Under OVERWRITE the scores start from the
// boundary weights or the transitions.
//
// Attributes below `hot_row_count` are read from the padded copy, under HOT_ROWS, with one aligned
// load. The others are looked up in the window.
//   writes  scores [tokens, ROW_QUADS]

@group(0) @binding(4) var<storage, read> tables: array<vec4f>;
@group(0) @binding(7) var<storage, read> hot_weights: array<vec4f>;
@group(0) @binding(8) var<storage, read_write> scores: array<vec4f>;

fn get_initial_scores(token: u32, quad: u32) -> vec4f {
    if has_flag(ARC_ROWS) {
        return tables[get_transition_index(FORWARD, 0u, quad)];
    }
    let token_info = get_token_info(token);
    var score = select(vec4f(FORBIDDEN_SCORE), vec4f(), 4u * quad + IOTA < vec4u(params.label_count));
    if (token_info & SEQUENCE_START) != 0u {
        score += tables[get_boundary_index(FORWARD, quad)];
    }
    if (token_info & SEQUENCE_END) != 0u {
        score += tables[get_boundary_index(BACKWARD, quad)];
    }
    return score;
}

fn load_hot_weights(attribute_id: u32, quad: u32) -> vec4f {
    var row = vec4f();
    if has_flag(HOT_ROWS) && attribute_id < params.hot_row_count {
        row = hot_weights[attribute_id * QUADS + quad];
    }
    return row;
}

// Four attributes at a time, so that their loads are in flight together.
fn sum_attributes(token: u32, quad: u32) -> vec4f {
    let range = get_posting_range(token);
    let cells = get_cells(quad);
    var sum = vec4f();
    for (var first = range.x; first < range.y; first += 4u) {
        let is_present = first + IOTA < vec4u(range.y);
        let k = min(first + IOTA, vec4u(range.y - 1u));
        let words = params.ids_offset + k;
        let loaded_ids = vec4u(corpus[words.x], corpus[words.y], corpus[words.z], corpus[words.w]);
        let values = vec4f(get_value(k.x), get_value(k.y), get_value(k.z), get_value(k.w));
        let ids = select(vec4u(NONE), loaded_ids, is_present);
        sum += mat4x4f(
            load_hot_weights(ids.x, quad),
            load_hot_weights(ids.y, quad),
            load_hot_weights(ids.z, quad),
            load_hot_weights(ids.w, quad),
        ) * values;

        let is_cold = is_present & (ids >= vec4u(params.hot_row_count));
        if any(is_cold) {
            let cold_ids = select(vec4u(NONE), ids, is_cold);
            let a = find_weights(cold_ids.x, cells);
            let b = find_weights(cold_ids.y, cells);
            let c = find_weights(cold_ids.z, cells);
            let d = find_weights(cold_ids.w, cells);
            sum += mat4x4f(load_weights(a), load_weights(b), load_weights(c), load_weights(d)) * values;
        }
    }
    return sum * get_weight_scale();
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    let index = get_workgroup_index(id) * WORKGROUP_SIZE + lane;
    if index >= params.token_count * ROW_QUADS {
        return;
    }
    let token = get_corpus_token(index / ROW_QUADS);
    let quad = index % ROW_QUADS;
    let sum = sum_attributes(token, quad);
    if has_flag(OVERWRITE) {
        scores[index] = get_initial_scores(token, quad) + sum;
    } else {
        scores[index] += sum;
    }
}
