//! Writes labels into the lines of CoNLL-U.

use std::io::{self, Write};

use super::conllu::{ConlluLabel, MISC_FIELD, strip_key};
use crate::corpus::text::trim_blanks;

impl ConlluLabel {
    /// Writes a word's `line` with `label` in this field, and no terminator. Each of `annotations` is
    /// a key and a value to set in the MISC field.
    pub fn write_line(
        &self,
        writer: &mut impl Write,
        line: &[u8],
        label: &[u8],
        annotations: &[(&str, &[u8])],
    ) -> io::Result<()> {
        let get_field = |index, field| {
            if index == self.field && self.misc_key.is_none() { label } else { field }
        };
        let fields = trim_blanks(line).split(|&byte| byte == b'\t');
        let entries =
            self.misc_key.iter().map(|key| (&**key, label)).chain(annotations.iter().copied());
        for (index, field) in fields.enumerate() {
            writer.write_all(if index > 0 { b"\t" } else { b"" })?;
            match index == MISC_FIELD && entries.clone().next().is_some() {
                true => write_misc_field(writer, get_field(index, field), entries.clone())?,
                false => writer.write_all(get_field(index, field))?,
            }
        }
        Ok(())
    }
}

/// Writes the MISC `field` with each of `new_entries` set. A `|` in a value is written as `%7C`.
fn write_misc_field<'a>(
    writer: &mut impl Write,
    field: &[u8],
    new_entries: impl Iterator<Item = (&'a str, &'a [u8])>,
) -> io::Result<()> {
    let entries = trim_blanks(field).split(|&byte| byte == b'|').filter(|&entry| entry != b"_");
    let mut entries = Vec::from_iter(entries.map(<[u8]>::to_vec));
    for (key, value) in new_entries {
        let value = Vec::from_iter(value.split(|&byte| byte == b'|')).join(&b"%7C"[..]);
        let new_entry = [key.as_bytes(), b"=", &value].concat();
        match entries.iter_mut().find(|entry| strip_key(entry, key).is_some()) {
            Some(entry) => *entry = new_entry,
            None => entries.push(new_entry),
        }
    }
    writer.write_all(&entries.join(&b'|'))
}
