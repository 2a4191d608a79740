// Runs only multiply-adds, to measure the peak arithmetic rate: `quad_count` rounds over eight
// independent vectors. The result depends on all of them, so the compiler can remove none.

@group(0) @binding(1) var<storage, read_write> y: array<vec4f>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let factor = vec4f(params.factor);
    let term = vec4f(params.step);
    var a = y[id.x] + vec4f(IOTA);
    var b = a + 4.0;
    var c = a + 8.0;
    var d = a + 12.0;
    var e = a + 16.0;
    var f = a + 20.0;
    var g = a + 24.0;
    var h = a + 28.0;
    for (var k = 0u; k < params.quad_count; k++) {
        a = fma(a, factor, term);
        b = fma(b, factor, term);
        c = fma(c, factor, term);
        d = fma(d, factor, term);
        e = fma(e, factor, term);
        f = fma(f, factor, term);
        g = fma(g, factor, term);
        h = fma(h, factor, term);
    }
    y[id.x] = ((a + b) + (c + d)) + ((e + f) + (g + h));
}
