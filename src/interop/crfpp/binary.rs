//! The binary format, which `crf_test` reads:
//!
//! ```text
//! version, type, f64 cost factor, weight count, column count, trie size
//! size, labels; size, template lines       each ends in NUL
//! the trie
//! the weights, as f32
//! ```

use std::borrow::Cow;
use std::io::{self, Write};

use super::{ModelFile, VERSIONS, darts};
use crate::Result;
use crate::interop::cursor::{Cursor, append_u32s};
use crate::interop::make_format_error;

pub(super) fn has_signature(bytes: &[u8]) -> bool {
    Cursor(bytes)
        .read_u32_array()
        .is_ok_and(|[version, kind]| VERSIONS.contains(&version) && kind == 0)
}

fn read_strings<'a, T: From<&'a [u8]>>(cursor: &mut Cursor<'a>) -> Result<Vec<T>> {
    let [size] = cursor.read_u32_array()?;
    let strings = cursor.read_bytes(size)?.split(|&byte| byte == 0);
    Ok(strings.filter(|string| !string.is_empty()).map(T::from).collect())
}

/// Parses a binary model. The attribute names are decoded into `name_buffer`.
pub(super) fn parse_model<'a>(
    file: &'a [u8],
    name_buffer: &'a mut Vec<u8>,
) -> Result<ModelFile<'a>> {
    // `crf_test` ignores the stored cost factor.
    let cursor = &mut Cursor::from_offset(file, 16)?;
    let [weight_count, column_count, trie_size] = cursor.read_u32_array()?;
    let (labels, lines) = (read_strings(cursor)?, read_strings::<Cow<'_, _>>(cursor)?);
    let (trie, weight_bytes) = (cursor.read_bytes(trie_size)?, cursor.read_records(weight_count)?);
    if !cursor.0.is_empty() {
        return Err(make_format_error(format!(
            "found {} unexpected bytes after the weights",
            cursor.0.len()
        )));
    }
    let attributes =
        darts::read_keys(trie, name_buffer)?.map(|(key, value)| (key.into(), value)).collect();
    let weights = bytemuck::try_cast_slice(weight_bytes.as_flattened()).map_or_else(
        |_| weight_bytes.iter().copied().map(f32::from_le_bytes).collect(),
        Cow::Borrowed,
    );
    Ok(ModelFile { column_count, labels, lines, attributes, weights })
}

fn join_with_nul(strings: &[impl AsRef<[u8]>]) -> Vec<u8> {
    strings.iter().flat_map(|string| [string.as_ref(), b"\0"].concat()).collect()
}

impl ModelFile<'_> {
    /// Writes the binary format.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let trie = darts::build_trie(&self.attributes);
        let trie: &[u8] = bytemuck::cast_slice(&trie);
        u32::try_from(trie.len())
            .map_err(|_| io::Error::other("the attribute trie exceeds CRF++'s limit of 4 GiB"))?;
        let (labels, mut lines) = (join_with_nul(&self.labels), join_with_nul(&self.lines));
        lines.resize((labels.len() + lines.len()).next_multiple_of(4) - labels.len(), 0);
        let mut header = Vec::new();
        append_u32s(&mut header, [VERSIONS.start, 0]);
        header.extend(1f64.to_le_bytes());
        append_u32s(&mut header, [self.weights.len(), self.column_count, trie.len()]);
        for strings in [labels, lines] {
            append_u32s(&mut header, [strings.len()]);
            header.extend(strings);
        }
        [&header, trie, bytemuck::cast_slice(&self.weights)]
            .iter()
            .try_for_each(|part| out.write_all(part))
    }
}
