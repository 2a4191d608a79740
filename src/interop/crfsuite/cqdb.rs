//! CQDB, the chunk in which CRFsuite stores a list of strings with a hash index.
//!
//! ```text
//! "CQDB", size, flags, byte-order mark, count, id array offset
//! 256 × (table offset, slot count)
//! records      id, length, string, NUL
//! tables       slots of (hash, record offset)
//! id array     the offset of each record
//! ```

use crate::Result;
use crate::interop::cursor::{Cursor, append_u32s, make_truncation_error, overwrite_u32s};
use crate::interop::make_format_error;

const BYTE_ORDER_MARK: usize = 0x6244_5371;
const HEADER_BYTES: usize = 24;
const TABLE_COUNT: usize = 256;

/// Reads the `name_count` strings of the chunk at the start of `bytes`, in id order.
pub(super) fn read_names(bytes: &[u8], name_count: usize) -> Result<Vec<&[u8]>> {
    let mut header = Cursor(bytes);
    let (tag, [size, _, byte_order, stored_count, ids_offset]) =
        (header.read_bytes(4)?, header.read_u32_array()?);
    if tag != b"CQDB" || byte_order != BYTE_ORDER_MARK || stored_count != name_count {
        return Err(make_format_error(format!(
            "expected a little-endian CQDB chunk of {name_count} names"
        )));
    }
    let chunk = Cursor(bytes).read_bytes(size)?;
    // Bound the total name length by the chunk size; overlapping records could far exceed it.
    let mut remaining_bytes = size;
    let read_record = |(id, offset)| {
        let mut record = Cursor::from_offset(chunk, offset)?;
        let [stored_id, length] = record.read_u32_array()?;
        remaining_bytes = remaining_bytes.checked_sub(length).ok_or_else(make_truncation_error)?;
        let name = record.read_bytes(length)?.strip_suffix(b"\0").filter(|_| stored_id == id);
        name.ok_or_else(|| make_format_error(format!("the record of name {id} is malformed")))
    };
    Cursor::from_offset(chunk, ids_offset)?
        .read_u32_list(name_count)?
        .enumerate()
        .map(read_record)
        .collect()
}

/// Appends a chunk of `names`.
pub(super) fn write_names<'a>(names: impl Iterator<Item = &'a [u8]>, out: &mut Vec<u8>) {
    let chunk_start = out.len();
    out.extend(b"CQDB");
    out.resize(chunk_start + HEADER_BYTES + 8 * TABLE_COUNT, 0);
    let (mut tables, mut record_offsets) = (vec![Vec::new(); TABLE_COUNT], Vec::new());
    for (id, name) in names.enumerate() {
        let record_offset = out.len() - chunk_start;
        append_u32s(out, [id, name.len() + 1]);
        out.extend(name);
        out.push(0);
        let hash = jhash::jhash(&out[chunk_start + record_offset + 8..], 0) as usize;
        tables[hash % TABLE_COUNT].push([hash, record_offset]);
        record_offsets.push(record_offset);
    }
    for (table_index, keys) in tables.iter().enumerate().filter(|(_, keys)| !keys.is_empty()) {
        let mut slots = vec![[0, 0]; 2 * keys.len()];
        for &key in keys {
            let mut slot_index = (key[0] >> 8) % slots.len();
            while slots[slot_index][1] != 0 {
                slot_index = (slot_index + 1) % slots.len();
            }
            slots[slot_index] = key;
        }
        let table_offset = out.len() - chunk_start;
        overwrite_u32s(
            out,
            chunk_start + HEADER_BYTES + 8 * table_index,
            [table_offset, slots.len()],
        );
        append_u32s(out, slots.into_iter().flatten());
    }
    let (name_count, ids_offset) =
        (record_offsets.len(), if record_offsets.is_empty() { 0 } else { out.len() - chunk_start });
    append_u32s(out, record_offsets);
    let size = out.len() - chunk_start;
    overwrite_u32s(out, chunk_start + 4, [size, 0, BYTE_ORDER_MARK, name_count, ids_offset]);
}

#[cfg(test)]
mod tests {
    #[test]
    fn hash_matches_crfsuite() {
        let hashes =
            ["O\0", "B-NP\0", "word.lower:hello\0"].map(|key| jhash::jhash(key.as_bytes(), 0));
        assert_eq!(hashes, [0xc877_80e6, 0xe10b_a755, 0x3f18_7a27]);
    }
}
