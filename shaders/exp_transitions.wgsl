// Copies the transition and boundary weights into `tables`, and exponentiates the transitions.
// One workgroup for each direction and quad of target labels.
//   reads   weight_indices [S + 2, S]: for each transition, first label and last label, the index
//           of its weight, or NONE if it has none
//   writes  wide_range_stamp: `params.stamp`, if the transitions span more than MAX_RANGE

@group(0) @binding(1) var<storage, read> weight_indices: array<u32>;
@group(0) @binding(2) var<storage, read> weights: array<f32>;
@group(0) @binding(3) var<storage, read_write> wide_range_stamp: atomic<u32>;
@group(0) @binding(4) var<storage, read_write> tables: array<vec4f>;

const LANES = min(STRIDE, 64u);
// Up to this range, `transition_gradient` divides by at least e^-40, so a product that underflows
// is below e^-47.
const MAX_RANGE = 40.0;

var<workgroup> lane_maxima: array<vec4f, LANES>;
var<workgroup> lane_minima: array<vec4f, LANES>;

fn load_weight(cell: u32) -> f32 {
    let index = weight_indices[cell];
    if index == NONE {
        return 0.0;
    }
    return weights[index] * get_weight_scale();
}

fn load_weights(cells: vec4u) -> vec4f {
    return vec4f(load_weight(cells.x), load_weight(cells.y), load_weight(cells.z), load_weight(cells.w));
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    let direction = id.x / QUADS;
    let quad = id.x % QUADS;
    let labels = 4u * quad + IOTA;
    var maximum = vec4f(FORBIDDEN_SCORE);
    var minimum = -maximum;
    for (var source = lane; source < STRIDE; source += LANES) {
        let cells = select(source * STRIDE + labels, labels * STRIDE + source, direction == BACKWARD);
        let transitions = load_weights(cells);
        tables[get_transition_index(direction, source, quad)] = transitions;
        if source < params.label_count {
            maximum = max(maximum, transitions);
            minimum = min(minimum, transitions);
        }
    }
    lane_maxima[lane] = maximum;
    lane_minima[lane] = minimum;
    workgroupBarrier();
    for (var k = 0u; k < LANES; k++) {
        maximum = max(maximum, lane_maxima[k]);
        minimum = min(minimum, lane_minima[k]);
    }
    for (var source = lane; source < STRIDE; source += LANES) {
        let shifted = tables[get_transition_index(direction, source, quad)] - maximum;
        tables[get_factor_index(direction, source, quad)] = exp(min(shifted, vec4f()));
    }
    if lane == 0u {
        tables[get_shift_index(direction, quad)] = maximum;
        tables[get_minimum_index(direction, quad)] = minimum;
        tables[get_boundary_index(direction, quad)] = load_weights((STRIDE + direction) * STRIDE + labels);
        if direction == FORWARD && max4(maximum - minimum) > MAX_RANGE {
            atomicStore(&wide_range_stamp, params.stamp);
        }
    }
}
