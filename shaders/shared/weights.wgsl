// Loads weights from a window.

@group(0) @binding(6) var<storage, read> weights: array<f32>;

fn load_weight(index: u32) -> f32 {
    var weight = 0.0;
    if index != NONE {
        weight = weights[params.window_offset + index];
    }
    return weight;
}

// The weights at the result of `find_weights`.
fn load_weights(indices: vec4u) -> vec4f {
    return vec4f(
        load_weight(indices.x),
        load_weight(indices.y),
        load_weight(indices.z),
        load_weight(indices.w),
    );
}
