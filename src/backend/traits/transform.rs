//! Elementwise functions that a backend applies to a vector in place.

/// The function of
/// [`TrainingBackend::apply_transform`](crate::backend::TrainingBackend::apply_transform).
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Transform {
    /// Moves each element towards zero by `threshold`, without crossing zero.
    SoftThreshold {
        /// A non-negative distance.
        threshold: f32,
    },
    /// Replaces `x` with `1 / (max(x, 0) + offset)`.
    Reciprocal {
        /// A positive constant that bounds the result.
        offset: f32,
    },
}

impl Transform {
    #[inline]
    pub(super) fn apply(self, value: f32) -> f32 {
        match self {
            Self::SoftThreshold { threshold } => soft_threshold(value, threshold),
            Self::Reciprocal { offset } => (value.max(0.0) + offset).recip(),
        }
    }
}

/// Returns `value` moved towards zero by `threshold`, without crossing zero.
#[inline]
pub(crate) fn soft_threshold(value: f32, threshold: f32) -> f32 {
    value - value.max(-threshold).min(threshold)
}
