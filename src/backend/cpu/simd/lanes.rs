//! Run-time dispatch to an instruction set, and the SIMD helpers that all kernels share.
//!
//! A kernel is generic over [`Lanes`] and is called through [`dispatch!`]. It operates on rows of Y
//! labels, padded to a `stride` that is a multiple of the vector length. Short strides are
//! compile-time constants, so that a row stays in registers. Inside a kernel, helpers are
//! `#[inline(always)]` and loops are `for` loops, because a closure that is not inlined is compiled
//! without the kernel's target features.

use std::marker::PhantomData;

use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::buffer::CACHE_LINE_FLOATS;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
type Baseline = fearless_simd::Fallback;
#[cfg(target_arch = "aarch64")]
type Baseline = fearless_simd::Neon;
#[cfg(target_arch = "x86_64")]
type Baseline = fearless_simd::Sse2;

/// An instruction set that this machine supports, and the vector width used with it.
#[derive(Debug, Clone, Copy)]
pub(crate) enum InstructionSet {
    /// 4 lanes.
    Baseline(Baseline),
    /// 4 lanes with fused multiply-add, for rows of at most 4 labels.
    #[cfg(target_arch = "x86_64")]
    Avx2Narrow(fearless_simd::Avx2),
    /// 8 lanes.
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    /// 16 lanes.
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
}

impl InstructionSet {
    /// Returns the supported instruction sets and their names, narrowest first.
    pub(crate) fn detect_available() -> Vec<(Self, &'static str)> {
        let level = Level::new();
        #[cfg(target_arch = "x86_64")]
        let detected = [
            level.as_sse2().map(|simd| (Self::Baseline(simd), "SSE2")),
            level.as_avx2().map(|simd| (Self::Avx2(simd), "AVX2")),
            level.as_avx512().map(|simd| (Self::Avx512(simd), "AVX-512")),
        ];
        #[cfg(target_arch = "aarch64")]
        let detected = [level.as_neon().map(|simd| (Self::Baseline(simd), "NEON"))];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let detected = [Some(level).map(|_| (Self::Baseline(Baseline::new()), "portable"))];
        detected.into_iter().flatten().collect()
    }

    pub(crate) fn get_lane_count(self) -> usize {
        match self {
            Self::Baseline(_) => 4,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2Narrow(_) => 4,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => 8,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => 16,
        }
    }

    /// Returns the narrowest variant with at least `label_count` lanes, or `self` if there is none.
    #[cfg(target_arch = "x86_64")]
    fn fit_to_labels(self, label_count: usize) -> Self {
        let avx2 = match self {
            Self::Avx2(simd) => Some(simd),
            Self::Avx512(simd) => simd.level().as_avx2(),
            Self::Baseline(_) | Self::Avx2Narrow(_) => None,
        };
        match (avx2, label_count) {
            (Some(simd), ..=4) => Self::Avx2Narrow(simd),
            (Some(simd), 5..=8) => Self::Avx2(simd),
            _ => self,
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn fit_to_labels(self, _label_count: usize) -> Self {
        self
    }
}

/// The layout of a row: `label_count` values, then padding up to `stride`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RowShape {
    pub(crate) instruction_set: InstructionSet,
    pub(crate) label_count: usize,
    pub(crate) stride: usize,
}

impl RowShape {
    pub(crate) fn new(widest: InstructionSet, label_count: usize) -> Self {
        let instruction_set = widest.fit_to_labels(label_count);
        Self {
            instruction_set,
            label_count,
            stride: label_count.next_multiple_of(instruction_set.get_lane_count()),
        }
    }

    /// Returns the shape for flat arrays, which use full-width vectors even if rows are short.
    pub(crate) fn to_flat(self) -> Self {
        match self.instruction_set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2Narrow(simd) => {
                Self { instruction_set: InstructionSet::Avx2(simd), ..self }
            }
            _ => self,
        }
    }

    /// Returns the shape that treats `row_count` consecutive rows as one row.
    pub(crate) fn stack_rows(self, row_count: usize) -> Self {
        Self { stride: self.stride * row_count, ..self }
    }

    /// Returns the length of a `[Y, stride]` matrix.
    pub(crate) fn get_matrix_len(self) -> usize {
        self.label_count * self.stride
    }
}

/// A [`RowShape`] whose vector type is known at compile time.
pub(crate) trait Lanes: ExtractToken + Copy {
    type V: SimdFloat<Self::S, Element = f32, Bits: SimdInt<Self::S, Element = u32>>;
    const LEN: usize = Self::V::LEN;

    fn get_label_count(self) -> usize;

    fn get_stride(self) -> usize;

    #[inline(always)]
    fn splat(self, x: f32) -> Self::V {
        Self::V::splat(self.token(), x)
    }

    #[inline(always)]
    fn load(self, input: &[f32], offset: usize) -> Self::V {
        Self::V::from_slice(self.token(), &input[offset..offset + Self::LEN])
    }

    #[inline(always)]
    fn store(self, x: Self::V, output: &mut [f32], offset: usize) {
        x.store_slice(&mut output[offset..offset + Self::LEN]);
    }

    /// Like [`Self::load`], but lanes past the end of `input` are zero.
    #[inline(always)]
    fn load_clipped(self, input: &[f32], offset: usize) -> Self::V {
        match input.get(offset..offset + Self::LEN) {
            Some(lanes) => self.load(lanes, 0),
            None => self.load(&pad_with_zeros(&input[offset..]), 0),
        }
    }

    /// Like [`Self::store`], but lanes past the end of `output` are discarded.
    #[inline(always)]
    fn store_clipped(self, x: Self::V, output: &mut [f32], offset: usize) {
        match output[offset..].len() {
            remaining if remaining >= Self::LEN => self.store(x, output, offset),
            remaining => output[offset..].copy_from_slice(&x.as_slice()[..remaining]),
        }
    }

    /// Iterates over the offset of each vector in a row.
    #[inline(always)]
    fn iter_offsets(self) -> impl Iterator<Item = usize> {
        (0..self.get_stride() / Self::LEN).map(|index| index * Self::LEN)
    }

    #[inline(always)]
    fn get_row(self, rows: &[f32], row: usize) -> &[f32] {
        &rows[row * self.get_stride()..][..self.get_stride()]
    }

    #[inline(always)]
    fn get_row_mut(self, rows: &mut [f32], row: usize) -> &mut [f32] {
        &mut rows[row * self.get_stride()..][..self.get_stride()]
    }

    /// Returns the maximum of `row`, clamped below to `f32::MIN`.
    #[inline(always)]
    fn find_max(self, row: &[f32]) -> f32 {
        let mut maximum = self.splat(f32::MIN);
        for offset in self.iter_offsets() {
            maximum = maximum.max(self.load(row, offset));
        }
        maximum.reduce_max()
    }

    /// `e^x` for `x <= 0`, with a relative error below 3e-7. Returns exactly 0 for `x <= -86`, to
    /// avoid subnormals.
    ///
    /// With `x = n ln 2 + r` and `|r| <= ln 2 / 2`, `e^r` is evaluated as a Taylor series and `n`
    /// is added to the exponent bits. Adding 1.5 × 2^23 rounds `n` to an integer in the low
    /// mantissa bits.
    #[inline(always)]
    fn exp(self, x: Self::V) -> Self::V {
        const ROUNDING_BIAS: f32 = 12_582_912.0;
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let rounded = x.mul_add(self.splat(std::f32::consts::LOG2_E), self.splat(ROUNDING_BIAS));
        let n = rounded - self.splat(ROUNDING_BIAS);
        let r = n.mul_add(self.splat(-LN_2_LOW), n.mul_add(self.splat(-LN_2_HIGH), x));
        let mut series = self.splat(1.0 / 720.0);
        for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = series.mul_add(r, self.splat(1.0 / factorial));
        }
        let power = Self::V::from_bits(series.to_bits() + (rounded.to_bits() << 23u32));
        x.simd_gt(self.splat(-86.0)).select(power, self.splat(0.0))
    }
}

#[cold]
fn pad_with_zeros(values: &[f32]) -> [f32; CACHE_LINE_FLOATS] {
    std::array::from_fn(|index| values.get(index).copied().unwrap_or(0.0))
}

/// Rows of `N` vectors of type `V`. If `N` is 0, the stride is read at run time.
pub(crate) struct TypedLanes<S, V, const N: usize>(S, RowShape, PhantomData<V>);

impl<S, V, const N: usize> TypedLanes<S, V, N> {
    #[inline(always)]
    pub(crate) fn new(simd: S, shape: RowShape) -> Self {
        Self(simd, shape, PhantomData)
    }
}

impl<S: Copy, V, const N: usize> Copy for TypedLanes<S, V, N> {}

impl<S: Copy, V, const N: usize> Clone for TypedLanes<S, V, N> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Simd, V, const N: usize> ExtractToken for TypedLanes<S, V, N> {
    type S = S;

    #[inline(always)]
    fn token(&self) -> S {
        self.0
    }
}

impl<S: Simd, V, const N: usize> Lanes for TypedLanes<S, V, N>
where
    V: SimdFloat<S, Element = f32, Bits: SimdInt<S, Element = u32>>,
{
    type V = V;

    #[inline(always)]
    fn get_label_count(self) -> usize {
        self.1.label_count
    }

    #[inline(always)]
    fn get_stride(self) -> usize {
        if N == 0 { self.1.stride } else { N * V::LEN }
    }
}

/// `dispatch!(shape, kernel(arguments))` calls `kernel(lanes, arguments)`. With `any` before the
/// shape, the kernel is compiled once per instruction set, without specialisation for short
/// strides.
macro_rules! dispatch {
    (any $shape:expr, $($call:tt)+) => {
        dispatch!(@sets $shape, [] [] [] [], $($call)+)
    };
    (@sets $shape:expr, $base:tt $narrow:tt $avx2:tt $avx512:tt, $($call:tt)+) => {{
        use $crate::backend::cpu::simd::lanes::InstructionSet;
        let shape = $shape;
        match shape.instruction_set {
            InstructionSet::Baseline(simd) => {
                dispatch!(@strides simd, shape, f32x4, $base, ($($call)+))
            }
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2Narrow(simd) => {
                dispatch!(@strides simd, shape, f32x4, $narrow, ($($call)+))
            }
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2(simd) => {
                dispatch!(@strides simd, shape, f32x8, $avx2, ($($call)+))
            }
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512(simd) => {
                dispatch!(@strides simd, shape, f32x16, $avx512, ($($call)+))
            }
        }
    }};
    (@strides $simd:ident, $shape:ident, $vector:ident, [$($n:literal)*], $call:tt) => {
        match $shape.stride / $shape.instruction_set.get_lane_count() {
            $($n => dispatch!(@call $simd, $shape, $vector, $n, $call),)*
            _ => dispatch!(@call $simd, $shape, $vector, 0, $call),
        }
    };
    (@call $simd:ident, $shape:ident, $vector:ident, $n:literal, ($kernel:ident($($argument:expr),* $(,)?))) => {
        $kernel($crate::backend::cpu::simd::lanes::TypedLanes::<_, fearless_simd::$vector<_>, $n>::new($simd, $shape), $($argument),*)
    };
    ($shape:expr, $($call:tt)+) => {
        dispatch!(@sets $shape, [1] [1] [1 2 3 4] [1 2], $($call)+)
    };
}
pub(crate) use dispatch;

/// `for_each_tile!(lanes, max_width, |W, column| body)` splits a row into tiles of at most
/// `max_width` vectors (3 or 4), and runs `body` for each. The constant `W` is the tile's width in
/// vectors, and `column` is its offset.
macro_rules! for_each_tile {
    ($lanes:expr, $max_width:literal, |$width:ident, $column:ident| $body:expr) => {{
        let mut $column = 0;
        while $column < $lanes.get_stride() {
            let remaining = ($lanes.get_stride() - $column) / L::LEN;
            // Avoid a last tile of one vector, which would be bound by addition latency.
            let width = if remaining == $max_width + 1 {
                $max_width - 1
            } else {
                remaining.min($max_width)
            };
            match width {
                1 => {
                    const $width: usize = 1;
                    $body
                }
                2 => {
                    const $width: usize = 2;
                    $body
                }
                3 => {
                    const $width: usize = 3;
                    $body
                }
                _ => {
                    const $width: usize = $max_width;
                    $body
                }
            }
            $column += width * L::LEN;
        }
    }};
}
pub(crate) use for_each_tile;

#[cfg(test)]
mod tests {
    use fearless_simd_macros::simd;

    use super::*;

    #[simd]
    fn exp<L: Lanes>(lanes: L, x: f32) -> f32 {
        lanes.exp(lanes.splat(x))[0]
    }

    #[test]
    fn exp_relative_error_is_below_tolerance() {
        for (instruction_set, name) in InstructionSet::detect_available() {
            let exp = |x| dispatch!(any RowShape::new(instruction_set, 64), exp(x));
            for x in (0..85_000).map(|index| index as f32 * -0.001) {
                let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
                assert!(error.abs() < 3e-7, "{name}: exp({x}) has relative error {error}");
            }
            assert_eq!([0.0, -90.0, f32::MIN, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0, 0.0]);
        }
    }
}
