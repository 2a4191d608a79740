//! Labels that are distinct, but look the same when printed.

use std::collections::BTreeMap;

use crate::Message;

/// Two labels that differ only in invisible characters.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfusableLabels([String; 2]);

impl ConfusableLabels {
    /// Finds such a pair among `labels`, which may contain duplicates.
    pub fn find<'a>(labels: impl IntoIterator<Item = &'a [u8]>) -> Option<Self> {
        let labels = Vec::from_iter(labels.into_iter().filter_map(|it| str::from_utf8(it).ok()));
        if labels.iter().flat_map(|label| label.bytes()).all(|byte| byte.is_ascii_graphic()) {
            return None;
        }
        let invisible = regex::Regex::new(r"[\p{Default_Ignorable_Code_Point}\p{Cc}]").ok()?;
        let mut labels_by_appearance = BTreeMap::new();
        labels.into_iter().find_map(|label| {
            let visible = invisible.replace_all(label, "");
            let appearance = Vec::from_iter(visible.split_whitespace()).join(" ");
            let first = *labels_by_appearance.entry(appearance).or_insert(label);
            (first != label).then(|| Self([first.into(), label.into()]))
        })
    }

    /// Returns the text of the warning, in which non-ASCII characters are escaped.
    pub fn to_message(&self) -> Message {
        let [first, second] = self.0.each_ref().map(|label| label.escape_default());
        format!(
            "the labels `{first}` and `{second}` differ only in invisible characters, but count \
             as two labels"
        )
        .into()
    }
}
