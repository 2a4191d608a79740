// Sums over a workgroup of WORKGROUP_SIZE invocations, in a fixed order.

var<workgroup> addends: array<vec4f, WORKGROUP_SIZE>;

// Each lane below `column_count` gets the sum over the lanes that equal it modulo `column_count`,
// which must be a power of two.
fn sum_columns(lane: u32, value: vec4f, column_count: u32) -> vec4f {
    let middle_count = max(column_count, 16u);
    workgroupBarrier();
    addends[lane] = value;
    workgroupBarrier();
    var sum = vec4f();
    if lane < middle_count {
        for (var k = lane; k < WORKGROUP_SIZE; k += middle_count) {
            sum += addends[k];
        }
        addends[lane] = sum;
    }
    workgroupBarrier();
    if lane < column_count {
        for (var k = lane + column_count; k < middle_count; k += column_count) {
            sum += addends[k];
        }
    }
    return sum;
}

// Lane 0 gets the sum over all lanes.
fn sum_workgroup(lane: u32, value: vec4f) -> vec4f {
    return sum_columns(lane, value, 1u);
}
