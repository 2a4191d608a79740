//! The built-in template of format version 1. A checkpoint stores only a hash of its template, so
//! resuming one of that version needs these lines.

use super::{DEFAULT_WINDOWS, TAG_WINDOWS, format_window_lines};
use crate::corpus::template::{Dialect, Template};

/// The search takes quadratic time.
const MAX_SEARCHED_COLUMNS: usize = 128;

impl Template {
    /// Returns the template for the first column count for which `predicate` accepts its lines.
    pub(crate) fn find_version_1_builtin(predicate: impl Fn(&[String]) -> bool) -> Option<Self> {
        let mut lines =
            Vec::from_iter(include_str!("words_version_1.txt").lines().map(String::from));
        let tag_windows = [&[&[-2][..]], &TAG_WINDOWS[..3], &[&[2]], &TAG_WINDOWS[3..10]].concat();
        for column in 1..=MAX_SEARCHED_COLUMNS {
            if predicate(&lines) {
                return Self::from_lines(lines, Dialect::Native).ok();
            }
            let windows = if column == 1 { &tag_windows[..] } else { &DEFAULT_WINDOWS };
            lines.extend(format_window_lines(column, windows).lines().map(String::from));
        }
        None
    }
}
