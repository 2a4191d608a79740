//! The double-array trie (Aoe, 1989) in which CRF++ stores its attributes.
//!
//! The trie is an array of (base, check) units. A state is a base `s`; the root state is the base
//! of unit 0. There is a transition on byte `c` if unit `s + c + 1` has the check `s`, and that
//! unit's base is the next state. A key ends at `s` if unit `s` has the check `s`, and that unit's
//! base is `-value - 1`.

use crate::Result;
use crate::interop::make_format_error;

/// The number of units that a state may use: one for the end of a key, and one per byte value.
const CODE_COUNT: usize = 257;

/// The limit on the total key length, as a multiple of the trie size. It is above 1 because keys
/// share prefixes.
const MAX_EXPANSION_RATIO: usize = 256;

/// Decodes each key into `key_buffer`, and returns the keys with their values. Keys are traced
/// backwards from their terminal units, because enumerating a state's transitions takes 256 probes.
pub(super) fn read_keys<'a>(
    trie: &[u8],
    key_buffer: &'a mut Vec<u8>,
) -> Result<impl Iterator<Item = (&'a [u8], usize)> + use<'a>> {
    let make_error = || make_format_error("the attribute trie is malformed");
    let (units @ [_, ..], []) = trie.as_chunks::<8>() else { return Err(make_error()) };
    let get_unit = |index: usize| {
        let word = u64::from_le_bytes(units[index]);
        (word as i32, (word >> 32) as usize)
    };
    // For each state except the root, the index of the unit that transitions to it.
    let (mut incoming_units, root) = (vec![0_u32; units.len()], get_unit(0).0 as usize);
    let iter_used_units = || {
        (1..units.len()).map(|index| (index, get_unit(index))).filter(|(_, (_, check))| *check != 0)
    };
    for (index, (base, check)) in iter_used_units().filter(|(index, (_, check))| index != check) {
        let incoming_unit =
            incoming_units.get_mut(base as usize).filter(|incoming_unit| **incoming_unit == 0);
        *incoming_unit
            .filter(|_| index.wrapping_sub(check) < CODE_COUNT)
            .ok_or_else(make_error)? = index as u32;
    }
    let (mut remaining_bytes, mut keys) =
        (trie.len().saturating_mul(MAX_EXPANSION_RATIO), Vec::new());
    for (mut state, (base, _)) in iter_used_units().filter(|(index, (_, check))| index == check) {
        let start = key_buffer.len();
        while state != root {
            let index = incoming_units[state] as usize;
            remaining_bytes =
                remaining_bytes.checked_sub(1).filter(|_| index != 0).ok_or_else(make_error)?;
            state = get_unit(index).1;
            key_buffer.push((index - state - 1) as u8);
            if key_buffer.len() - start > units.len() {
                return Err(make_error());
            }
        }
        key_buffer[start..].reverse();
        keys.push((start..key_buffer.len(), usize::try_from(!base).map_err(|_| make_error())?));
    }
    let key_buffer = &*key_buffer;
    Ok(keys.into_iter().map(move |(key_range, value)| (&key_buffer[key_range], value)))
}

/// Builds the trie of `keys`, which must be in ascending order.
pub(super) fn build_trie(keys: &[(impl AsRef<[u8]>, usize)]) -> Vec<[u32; 2]> {
    let (mut units, mut is_base) = (vec![[0_u32; 2]; 1 + CODE_COUNT], vec![false; 1 + CODE_COUNT]);
    units[0][0] = 1;
    // Each task is a unit that needs a base, the keys in its subtree, and its depth.
    let mut tasks = Vec::from_iter((!keys.is_empty()).then_some((0, keys, 0)));
    let (mut children, mut first_free) = (Vec::new(), 1);
    while let Some((parent, keys, depth)) = tasks.pop() {
        let get_code = |key: &[u8]| key.get(depth).map_or(0, |&byte| usize::from(byte) + 1);
        let groups = keys.chunk_by(|a, b| get_code(a.0.as_ref()) == get_code(b.0.as_ref()));
        children.clear();
        children.extend(groups.map(|group| (get_code(group[0].0.as_ref()), group)));
        let is_free = |index: usize| units.get(index).is_none_or(|unit| unit[1] == 0);
        // Skip free units far before the end of the array, which bounds each search.
        first_free = first_free.max(units.len().saturating_sub(2 * CODE_COUNT));
        while !is_free(first_free) {
            first_free += 1;
        }
        let mut base = first_free.saturating_sub(children[0].0).max(1);
        while !children.iter().all(|child| is_free(base + child.0))
            || is_base.get(base) == Some(&true)
        {
            base += 1;
        }
        // CRF++ probes a state's units without checking the array's length.
        let length = units.len().max(base + CODE_COUNT);
        units.resize(length, [0; 2]);
        is_base.resize(length, false);
        (units[parent][0], is_base[base]) = (base as u32, true);
        for &(code, group) in children.iter().rev() {
            units[base + code] = [!(group[0].1 as u32), base as u32];
            tasks.extend((code != 0).then_some((base + code, group, depth + 1)));
        }
    }
    units
}
