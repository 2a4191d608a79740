// Sums residual rows through the inverted index. A task is (row, first posting, end posting), and
// an invocation computes one quad of it. Under PARTIAL_SUM the sum is stored as a further residual
// row, which a later task reads. Otherwise it is added to the attribute's weights in the window.
// Every output has one writer, so the order of additions is fixed.

@group(0) @binding(4) var<storage, read_write> residual: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> gradient: array<f32>;

fn load_term(posting: u32, quad: u32) -> vec4f {
    let value = get_value(posting);
    let row = corpus[params.ids_offset + posting];
    return select(value, value * value, has_flag(CURVATURE)) * residual[row * ROW_QUADS + quad];
}

fn sum_terms4(first: u32, quad: u32) -> vec4f {
    return (load_term(first, quad) + load_term(first + 1u, quad))
        + (load_term(first + 2u, quad) + load_term(first + 3u, quad));
}

// Several postings at a time, so that their loads are in flight together.
fn sum_terms(first: u32, end: u32, quad: u32) -> vec4f {
    var sum = vec4f();
    var posting = first;
    for (; posting + 8u <= end; posting += 8u) {
        sum += sum_terms4(posting, quad) + sum_terms4(posting + 4u, quad);
    }
    if posting + 4u <= end {
        sum += sum_terms4(posting, quad);
        posting += 4u;
    }
    for (; posting < end; posting++) {
        sum += load_term(posting, quad);
    }
    return sum;
}

fn load_gradient(index: u32) -> f32 {
    var value = 0.0;
    if index != NONE {
        value = gradient[params.window_offset + index];
    }
    return value;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    let invocation = get_workgroup_index(id) * WORKGROUP_SIZE + lane;
    if invocation >= params.item_count * ROW_QUADS {
        return;
    }
    let task = params.tasks_offset + 3u * (params.first_item + invocation / ROW_QUADS);
    let quad = invocation % ROW_QUADS;
    let row = corpus[task];
    let first = corpus[task + 1u];
    let end = corpus[task + 2u];
    var indices = vec4u(NONE);
    if !has_flag(PARTIAL_SUM) {
        indices = find_weights(row, get_cells(quad));
        if all(indices == vec4u(NONE)) {
            return;
        }
    }
    let previous = vec4f(
        load_gradient(indices.x),
        load_gradient(indices.y),
        load_gradient(indices.z),
        load_gradient(indices.w),
    );
    let sum = previous + sum_terms(first, end, quad);
    if has_flag(PARTIAL_SUM) {
        residual[row * ROW_QUADS + quad] = sum;
    }
    for (var k = 0u; k < 4u; k++) {
        if indices[k] != NONE {
            gradient[params.window_offset + indices[k]] = sum[k];
        }
    }
}
