// Follows the back-pointers, with one invocation for each segment. Under BASIS it instead records
// the first label that each last label of a segment leads to, so that every segment of a long
// sequence can then find its own last label with one load for each later segment.
//   writes  paths [2, tokens]: the labels, and then the bits of the scores

@group(0) @binding(6) var<storage, read> scores: array<vec4f>;
@group(0) @binding(7) var<storage, read> forward: array<vec4f>;
@group(0) @binding(8) var<storage, read> pointers: array<f32>;
@group(0) @binding(9) var<storage, read_write> first_labels: array<u32>;
@group(0) @binding(10) var<storage, read_write> paths: array<u32>;

// The clamp keeps the index in range even if the scores were not finite.
fn follow_pointer(t: u32, label: u32) -> u32 {
    return min(u32(pointers[t * STRIDE + label]), params.label_count - 1u);
}

fn find_last_label(t: u32) -> u32 {
    var maxima = vec4f(FORBIDDEN_SCORE);
    var labels = vec4u();
    for (var quad = 0u; quad < QUADS; quad++) {
        let state = forward[t * QUADS + quad] + scores[t * QUADS + quad];
        labels = select(labels, 4u * quad + IOTA, state > maxima);
        maxima = max(maxima, state);
    }
    let tied = select(vec4u(NONE), labels, maxima == vec4f(max4(maxima)));
    return min(min(min(tied.x, tied.y), min(tied.z, tied.w)), params.label_count - 1u);
}

fn store_step(t: u32, label: u32, arc_score: f32) {
    paths[t] = label;
    paths[params.token_count + t] = bitcast<u32>(scores[t * QUADS + label / 4u][label % 4u] + arc_score);
}

@compute @workgroup_size(BACKTRACK_WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    let item = get_workgroup_index(id) * BACKTRACK_WORKGROUP_SIZE + lane;
    if item >= params.item_count {
        return;
    }
    if has_flag(BASIS) {
        let job = get_job(item / params.label_count);
        var label = item % params.label_count;
        for (var t = job.start + job.step_count; t > job.start; t--) {
            label = follow_pointer(t, label);
        }
        first_labels[item] = label;
        return;
    }

    let job = get_job(item);
    let last_job = get_job(item + job.segments_after);
    var label = find_last_label(last_job.start + last_job.step_count);
    for (var later = item + job.segments_after; later > item; later--) {
        label = first_labels[later * params.label_count + label];
    }
    for (var t = job.start + job.step_count; t > job.start; t--) {
        let previous = follow_pointer(t, label);
        store_step(t, label, get_arc_score(t, previous, label));
        label = previous;
    }
    if job.segments_before == 0u {
        store_step(job.start, label, 0.0);
    }
}
