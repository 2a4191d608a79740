// Definitions for every kernel. The host prepends its constants, the parameter struct of the
// kernel as `params`, and the specialisation constants; see `kernels.rs`.
//
// A quad is four consecutive elements, which an invocation loads as one `vec4f`.

// The score of a forbidden label. WGSL does not guarantee infinities, and the sum of a few
// hundred of these is still finite.
const FORBIDDEN_SCORE = -1e30f;
const IOTA = vec4u(0u, 1u, 2u, 3u);

// Workgroups are laid out in rows, since one dimension holds at most 65,535.
fn get_workgroup_index(id: vec3u) -> u32 {
    return id.y * GRID_WIDTH + id.x;
}

// Whether any of `flags` is set. For static flags this is a compile-time constant.
fn has_flag(flags: u32) -> bool {
    return (STATIC_FLAGS & flags) != 0u || (params.flags & (flags & DYNAMIC_FLAG_MASK)) != 0u;
}

fn max4(x: vec4f) -> f32 {
    return max(max(x.x, x.y), max(x.z, x.w));
}

fn sum4(x: vec4f) -> f32 {
    return (x.x + x.y) + (x.z + x.w);
}
