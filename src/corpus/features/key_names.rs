//! Formats the attribute names of the keys of a [`LineGroup`].

use std::ops::Range;

use super::merge_plan::{COPY_BYTES, LineGroup, MAX_KEY_PARTS, MergePlan};
use super::text_source::TextSource;
use crate::corpus::storage::dictionary::StringArena;

/// A call formats no more keys once their names can take this many bytes.
const MAX_NAME_BYTES: usize = 32 << 10;

/// Reusable buffers.
#[derive(Default)]
pub(super) struct NameFormatter {
    /// For each key, its parts and then the results of its group's functions.
    texts: StringArena,
    function_result: Vec<u8>,
    /// Name `i` is `names[name_starts[i]..name_starts[i + 1]]`.
    names: Vec<u8>,
    name_starts: Vec<usize>,
}

/// Copies `source[range]` to `output` at `start`, and returns the end of the copy. Both must have
/// `COPY_BYTES` of padding.
#[inline(always)]
fn copy_text(source: &[u8], range: &Range<usize>, output: &mut [u8], start: usize) -> usize {
    let len = range.end - range.start;
    if len <= COPY_BYTES {
        output[start..start + COPY_BYTES]
            .copy_from_slice(&source[range.start..range.start + COPY_BYTES]);
    } else {
        output[start..start + len].copy_from_slice(&source[range.clone()]);
    }
    start + len
}

impl NameFormatter {
    /// Returns the name of each line of `group`, for each key of a non-empty prefix of `keys`.
    pub fn format_names(
        &mut self,
        plan: &MergePlan,
        group: &LineGroup,
        sources: &[TextSource],
        keys: &[[u32; MAX_KEY_PARTS]],
    ) -> impl Iterator<Item = &[u8]> {
        let max_name_bytes = self.collect_texts(group, sources, keys);
        let Self { texts, names, name_starts, .. } = self;
        names.resize(names.len().max(max_name_bytes + COPY_BYTES), 0);
        let text_count = group.parts.len() + group.functions.len();
        name_starts.resize(1 + texts.len() / text_count * group.lines.len(), 0);
        let ((text_bytes, text_starts), literals) = (texts.as_arrays(), &plan.literals[..]);
        let (names, mut end) = (&mut names[..], 0);
        for (key_index, ends) in name_starts[1..].chunks_exact_mut(group.lines.len()).enumerate() {
            let text_starts = &text_starts[key_index * text_count..];
            for (line, name_end) in group.lines.iter().zip(ends) {
                end = copy_text(literals, &line.prefix, names, end);
                for (text, literal) in &line.macros {
                    let text = text_starts[*text] as usize..text_starts[text + 1] as usize;
                    end = copy_text(text_bytes, &text, names, end);
                    end = copy_text(literals, literal, names, end);
                }
                *name_end = end;
            }
        }
        let names = &*names;
        name_starts.array_windows().map(move |&[start, end]| &names[start..end])
    }

    /// Fills `texts` for a prefix of `keys`, and returns a bound on the size of their names.
    fn collect_texts(
        &mut self,
        group: &LineGroup,
        sources: &[TextSource],
        keys: &[[u32; MAX_KEY_PARTS]],
    ) -> usize {
        let Self { texts, function_result, .. } = self;
        let (mut macro_count, mut literal_bytes, mut max_name_bytes) = (0, 0, 0);
        for line in &group.lines {
            macro_count += line.macros.len();
            literal_bytes += line.macros.iter().fold(line.prefix.len(), |sum, it| sum + it.1.len());
        }
        texts.clear();
        for key in keys {
            let mut max_text_bytes = 0;
            for (&(_, source), &id) in group.parts.iter().zip(key) {
                let source_texts = sources[source].get_texts();
                texts.append_part_from(source_texts, id);
                texts.end_string();
                max_text_bytes = max_text_bytes.max(source_texts.get(id).len());
            }
            for function in &group.functions {
                function.apply(sources[group.parts[0].1].get_texts().get(key[0]), function_result);
                texts.push(function_result);
                max_text_bytes = max_text_bytes.max(function_result.len());
            }
            max_name_bytes += literal_bytes + macro_count * max_text_bytes;
            if max_name_bytes > MAX_NAME_BYTES {
                break;
            }
        }
        texts.append_part(&[0; COPY_BYTES]);
        max_name_bytes
    }
}
