//! Dumping, patching and compacting the weights of a Wapiti model.

use std::io::{self, BufRead, Read, Write};
use std::path::Path;

use foldhash::HashMap;

use super::text::parse_float;
use super::{AttributeBlock, ModelFile, compute_index_ranges};
use crate::corpus::Dictionary;
use crate::interop::cursor::Cursor;
use crate::support::error::{Diagnostic, escape_for_display};
use crate::support::limits::MAX_LINE_BYTES;
use crate::{Error, Result};

impl ModelFile<'_> {
    /// Writes the output of `wapiti dump`: attribute, previous label or `#`, label, and weight with
    /// `precision` decimal digits. Zero weights are written only if `include_zeros` is set.
    pub fn write_dump(
        &self,
        precision: u16,
        include_zeros: bool,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let (label_count, precision) = (self.labels.len(), usize::from(precision));
        for AttributeBlock { name, nodes, edges, weights } in self.iter_blocks() {
            let mut write_entry = |(index, weight): (u64, f64)| {
                let (previous_label, label) = match index.checked_sub(edges.start) {
                    Some(cell) => {
                        (self.labels[cell as usize / label_count], cell as usize % label_count)
                    }
                    None => (&b"#"[..], (index - nodes.start) as usize),
                };
                out.write_all(&[name, previous_label, self.labels[label]].join(&b'\t'))?;
                writeln!(out, "\t{weight:.precision$}")
            };
            let mut stored_weights = weights.iter().copied().peekable();
            if include_zeros {
                let mut next_entry = |index| {
                    stored_weights
                        .next_if(|&(stored_index, _)| stored_index == index)
                        .unwrap_or((index, 0.0))
                };
                (nodes.start..edges.end).try_for_each(|index| write_entry(next_entry(index)))?;
            } else {
                stored_weights.try_for_each(write_entry)?;
            }
            if !weights.is_empty() || (include_zeros && nodes.start < edges.end) {
                writeln!(out)?;
            }
        }
        Ok(())
    }

    /// Replaces one weight per line of `patch`, which has the format of [`Self::write_dump`].
    /// `path` is used only in error messages. On error, the model is unchanged.
    pub fn apply_patch(&mut self, path: &Path, patch: impl Read + Send + 'static) -> Result<()> {
        let blocks = HashMap::from_iter(
            self.iter_blocks().map(|block| (block.name, (block.nodes, block.edges))),
        );
        let labels = Dictionary::from_iter(&self.labels);
        let make_not_found_error = |item_name: &str, name: &[u8]| {
            Diagnostic::new(
                format!("the model has no {item_name} `{}`", escape_for_display(name)),
                "a dump that includes the zero weights lists every valid entry",
            )
        };
        let find_label = |name: &[u8]| {
            labels.find(name).map(u64::from).ok_or_else(|| make_not_found_error("label", name))
        };
        let parse_change = |line: &[u8]| {
            // An attribute may contain whitespace, so split the fields from the right.
            let (mut name, mut fields) = (line, [&line[..0]; 3]);
            for field in fields.iter_mut().rev() {
                let start =
                    name.iter().rposition(u8::is_ascii_whitespace).map_or(0, |index| index + 1);
                (name, *field) = (name[..start].trim_ascii_end(), &name[start..]);
            }
            let [previous_label, next_label, weight] = fields;
            let rest = &mut Cursor(weight);
            let weight = parse_float(rest).filter(|weight| {
                rest.0.is_empty() && !name.is_empty() && (*weight as f32).is_finite()
            });
            let help =
                "write the attribute, the previous label or #, the label and a finite weight";
            let weight = weight
                .ok_or_else(|| Diagnostic::new("the line is not a valid weight entry", help))?;
            let (nodes, edges) =
                blocks.get(name).ok_or_else(|| make_not_found_error("attribute", name))?;
            let index = match previous_label {
                b"#" if !nodes.is_empty() => nodes.start + find_label(next_label)?,
                _ if edges.is_empty() => return Err(make_not_found_error("transitions for", name)),
                _ => {
                    edges.start
                        + find_label(previous_label)? * self.labels.len() as u64
                        + find_label(next_label)?
                }
            };
            Ok((index, weight))
        };
        let patch = crate::corpus::decode_stream(Box::new(patch)).map_err(Error::io(path))?;
        let (mut patch, mut line, mut changes) =
            (io::BufReader::new(patch), Vec::new(), Vec::new());
        for line_number in 1.. {
            line.clear();
            let mut limited_reader = patch.by_ref().take(MAX_LINE_BYTES as u64);
            if limited_reader.read_until(b'\n', &mut line).map_err(Error::io(path))? == 0 {
                break;
            }
            if let text @ [_, ..] = line.trim_ascii() {
                changes.push(
                    parse_change(text).map_err(|diagnostic| {
                        diagnostic.into_line_error(path, line_number, text)
                    })?,
                );
            }
        }
        self.weights.extend(changes);
        self.normalise_weights();
        Ok(())
    }

    /// Removes the attributes whose weights are all zero.
    pub fn remove_zero_attributes(&mut self) {
        let (mut weights, mut keep_flags, mut end) =
            (Vec::with_capacity(self.weights.len()), Vec::new(), 0);
        for block in self.iter_blocks() {
            keep_flags.push(!block.weights.is_empty());
            if !block.weights.is_empty() {
                weights.extend(
                    block
                        .weights
                        .iter()
                        .map(|&(index, weight)| (index - block.nodes.start + end, weight)),
                );
                end = compute_index_ranges(block.name, end, self.labels.len()).1.end;
            }
        }
        let mut keep_flags = keep_flags.into_iter();
        self.attributes.retain(|_| keep_flags.next() == Some(true));
        self.weights = weights;
    }
}
