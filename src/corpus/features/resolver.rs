//! The interface between expansion and a dictionary of attributes.

/// Maps attribute names to ids.
pub(crate) trait AttributeResolver {
    /// Appends to `ids` the id of each of `keys` among the attributes of `kind` (`NODES` or
    /// `EDGES`).
    fn resolve<'a>(
        &mut self,
        kind: usize,
        keys: impl Iterator<Item = &'a [u8]>,
        ids: &mut Vec<u32>,
    );
}
