//! Span labels, labelling schemes, and the transition constraints that a scheme implies.

mod confusable;
mod constraints;
mod encoding;
mod span;

pub use confusable::ConfusableLabels;
pub use constraints::{Constraints, Scheme};
pub use encoding::SpanEncoding;
pub(crate) use span::{Notation, Prefix, SpanLabel, is_outside_name, is_span_label_set};
