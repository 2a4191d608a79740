// The score of one arc.

@group(0) @binding(4) var<storage, read> tables: array<vec4f>;
@group(0) @binding(5) var<storage, read> arc_scores: array<vec4f>;

// The score of the transition from `source` to `label` at token `t`.
fn get_arc_score(t: u32, source: u32, label: u32) -> f32 {
    if has_flag(EDGE_ATTRIBUTES) {
        return arc_scores[(t * STRIDE + source) * QUADS + label / 4u][label % 4u];
    }
    return tables[get_transition_index(FORWARD, source, label / 4u)][label % 4u];
}
