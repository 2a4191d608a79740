//! Groups the lines of a template by the tokens that they read, for tagging.
//!
//! Lines that read the same texts, up to a shift, form a group: `%x[-1,0]/%x[0,0]` and
//! `%x[0,0]/%x[1,0]` both read a bigram, at offsets -1 and 0. Those texts are the group's key. A key
//! determines the attribute of every line of its group, so a tagger sums their weights once, into
//! one row for each offset.
//!
//! A function of one token can be folded into the group of its field, so that the word, its
//! affixes and its shape are one key.

use std::ops::Range;

use crate::corpus::storage::sequences::NODES;
use crate::corpus::template::{Function, Line, Macro, Position};
use crate::corpus::{Template, Vocabulary};

/// The largest offset of a merged line. Every sequence is padded by the largest offset in use.
const MAX_MERGED_OFFSET: usize = 8;

/// The largest number of texts in a key.
pub(super) const MAX_KEY_PARTS: usize = 4;

/// The width of the copy that appends a short text to a name. Its buffers are padded by as much.
pub(super) const COPY_BYTES: usize = 16;

/// A text at every position.
#[derive(Debug, PartialEq)]
pub(super) enum Source {
    /// The field in the column with this index.
    Field(usize),
    /// A function of the field source with this index.
    Mapped(usize, Function),
}

/// The lines that share a key.
#[derive(Debug)]
pub(crate) struct LineGroup {
    /// For each text of the key, its distance from the key's position and its source index.
    /// Ascending, and the first distance is 0.
    pub(super) parts: Vec<(usize, usize)>,
    /// The functions that folded lines apply to the key's only text.
    pub(super) functions: Vec<Function>,
    pub(super) lines: Vec<MergedLine>,
    /// For each summed row, the position of the key relative to the token that the row scores.
    pub row_offsets: Vec<isize>,
    /// For each line, its index in `row_offsets`.
    pub line_rows: Vec<usize>,
}

/// The name format of one line's attribute.
#[derive(Debug)]
pub(super) struct MergedLine {
    /// The range of the line's first literal in [`MergePlan::literals`].
    pub prefix: Range<usize>,
    /// For each macro, an index into the group's `parts` followed by its `functions`, and the range
    /// of the literal after it.
    pub macros: Vec<(usize, Range<usize>)>,
}

/// The groups of a template, and the lines that are in none.
pub(crate) struct MergePlan {
    /// The vocabulary, with a template that lacks the node attributes of the merged lines.
    pub residual_vocabulary: Vocabulary,
    /// Whether that template generates any attribute.
    pub has_residual_lines: bool,
    pub(super) template: Template,
    /// Whether fields are converted to NFC.
    pub(super) is_normalised: bool,
    pub groups: Vec<LineGroup>,
    /// The numbers of positions that are read before a token and after it.
    pub left_context: usize,
    pub right_context: usize,
    /// A source depends only on earlier sources.
    pub(super) sources: Vec<Source>,
    pub(super) literals: Vec<u8>,
}

/// Returns the offset that `macro_call` reads, if it can be merged.
fn get_mergeable_offset(macro_call: &Macro) -> Option<isize> {
    match macro_call.position {
        Position::Relative(offset) if offset.unsigned_abs() <= MAX_MERGED_OFFSET => Some(offset),
        _ => None,
    }
}

/// Returns the offset of each macro of `line`, if its node attribute can be merged.
fn get_mergeable_offsets(line: &Line) -> Option<Vec<isize>> {
    let is_mergeable =
        line.has_kind[NODES] && line.is_field_local() && line.macros.len() <= MAX_KEY_PARTS;
    is_mergeable.then(|| line.macros.iter().map(get_mergeable_offset).collect())?
}

/// Returns the index of `item` in `items`, after appending it if it is absent.
fn find_or_push<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|existing| *existing == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}

impl MergePlan {
    /// Functions of the current token are always folded, and functions of another token only if
    /// `folds_neighbours`. Folding saves rows for each token, but stores more rows for each word.
    /// Returns `None` if `vocabulary` has no template.
    pub fn new(vocabulary: &Vocabulary, folds_neighbours: bool) -> Option<Self> {
        let template = vocabulary.template.as_ref()?;
        let mut residual_template = template.clone();
        let mut plan = Self {
            residual_vocabulary: vocabulary.clone(),
            has_residual_lines: false,
            template: template.clone(),
            is_normalised: vocabulary.schema.is_normalised,
            groups: Vec::new(),
            left_context: 0,
            right_context: 0,
            sources: Vec::new(),
            literals: Vec::new(),
        };
        let lines = template.get_parsed_lines();
        // A line without macros joins the group of any field of the current token.
        let default_column = lines.iter().find_map(|line| match &line.macros[..] {
            [only] if get_mergeable_offsets(line)? == [0] => Some(only.column),
            _ => None,
        });
        for (line_index, line) in lines.iter().enumerate() {
            let Some(offsets) = get_mergeable_offsets(line) else { continue };
            let Some(column) = line.macros.first().map(|it| it.column).or(default_column) else {
                continue;
            };
            let min_offset = offsets.iter().copied().min().unwrap_or(0);
            let max_offset = offsets.iter().copied().max().unwrap_or(0);
            plan.left_context = plan.left_context.max((-min_offset).max(0) as usize);
            plan.right_context = plan.right_context.max(max_offset.max(0) as usize);
            let reads_one_field =
                min_offset == max_offset && line.macros.iter().all(|it| it.column == column);
            let (group_index, text_indices) =
                if reads_one_field && (folds_neighbours || min_offset == 0) {
                    plan.add_folded_macros(column, &line.macros)
                } else {
                    let distances = offsets.iter().map(|offset| offset.abs_diff(min_offset));
                    plan.add_key_macros(distances.zip(&line.macros))
                };
            let group = &mut plan.groups[group_index];
            group.line_rows.push(find_or_push(&mut group.row_offsets, min_offset));
            let mut literal_ranges = line.literals.iter().map(|literal| {
                plan.literals.extend(literal);
                plan.literals.len() - literal.len()..plan.literals.len()
            });
            let prefix = literal_ranges.next().unwrap_or_default();
            let macros = text_indices.into_iter().zip(literal_ranges).collect();
            group.lines.push(MergedLine { prefix, macros });
            residual_template.disable_node_attribute(line_index);
        }
        plan.literals.extend([0; COPY_BYTES]);
        plan.has_residual_lines =
            residual_template.get_parsed_lines().iter().any(|line| line.has_kind != [false; 2]);
        // If no line remains, the encoder has no use for a normalised copy of a batch.
        plan.residual_vocabulary.schema.is_normalised &= plan.has_residual_lines;
        plan.residual_vocabulary.template = Some(residual_template);
        Some(plan)
    }

    /// Returns the number of summed rows that score each token.
    pub fn get_row_count(&self) -> usize {
        self.groups.iter().map(|group| group.row_offsets.len()).sum()
    }

    /// Returns the group whose key is the field in `column`, and the text index of each of `macros`.
    fn add_folded_macros(&mut self, column: usize, macros: &[Macro]) -> (usize, Vec<usize>) {
        let source = find_or_push(&mut self.sources, Source::Field(column));
        let group_index = self.find_or_add_group(vec![(0, source)]);
        let functions = &mut self.groups[group_index].functions;
        let text_indices = macros.iter().map(|Macro { function, .. }| {
            if function.is_identity() { 0 } else { 1 + find_or_push(functions, function.clone()) }
        });
        (group_index, text_indices.collect())
    }

    /// Returns the group whose key is the results of `macros`, and the text index of each. Each
    /// macro is paired with its distance from the key's position.
    fn add_key_macros<'a>(
        &mut self,
        macros: impl Iterator<Item = (usize, &'a Macro)>,
    ) -> (usize, Vec<usize>) {
        let macro_parts = Vec::from_iter(macros.map(|(distance, macro_call)| {
            let mut source = find_or_push(&mut self.sources, Source::Field(macro_call.column));
            if !macro_call.function.is_identity() {
                let mapped = Source::Mapped(source, macro_call.function.clone());
                source = find_or_push(&mut self.sources, mapped);
            }
            (distance, source)
        }));
        let mut parts = macro_parts.clone();
        parts.sort_unstable();
        parts.dedup();
        let text_indices =
            macro_parts.iter().map(|part| parts.partition_point(|other| other < part)).collect();
        (self.find_or_add_group(parts), text_indices)
    }

    fn find_or_add_group(&mut self, parts: Vec<(usize, usize)>) -> usize {
        self.groups.iter().position(|group| group.parts == parts).unwrap_or_else(|| {
            let (functions, lines, row_offsets, line_rows) = Default::default();
            self.groups.push(LineGroup { parts, functions, lines, row_offsets, line_rows });
            self.groups.len() - 1
        })
    }
}
