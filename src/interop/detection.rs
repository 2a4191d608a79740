//! Opens a model file of any format, which is detected from its content.

use std::io::{self, Read};
use std::path::Path;

use memmap2::Mmap;

use super::{ModelFormat, add_file_context, crfpp, crfsuite, export_model, wapiti};
use crate::corpus::decode_stream;
use crate::model::Model;
use crate::support::container::{map_bytes, read_file};
use crate::support::limits::MAX_UNPACKED_BYTES;
use crate::{Error, Result};

impl Model {
    /// Reads and validates a model file; `-` is standard input. The model is a copy, so the file may
    /// be overwritten while the model is in use.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::read_any_format(path, read_file(path).map_err(Error::io(path))?)
    }

    /// Reads a model from a copy of `bytes`, the contents of a model file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::from_named_bytes(Path::new("<model bytes>"), bytes)
    }

    /// Like [`Self::from_bytes`], but errors name `path`, the file that `bytes` were read from.
    pub fn from_named_bytes(path: &Path, bytes: &[u8]) -> Result<Self> {
        Self::read_any_format(path, map_bytes(bytes).map_err(Error::io(path))?)
    }

    /// Reads a native or foreign model file, detecting the format from its content.
    fn read_any_format(path: &Path, map: Mmap) -> Result<Self> {
        if Self::has_native_signature(&map) {
            return Self::read_native(path, map);
        }
        import_model(path, &map)
    }
}

/// Reads the model at `path` (`-` is standard input) and returns it in `format`: the decompressed
/// file if it is already in that format, and otherwise the result of [`export_model`].
pub fn read_model_as(path: &Path, format: ModelFormat) -> Result<Vec<u8>> {
    let map = read_file(path).map_err(Error::io(path))?;
    let bytes = decompress_foreign_model(path, &map)?.unwrap_or_else(|| map.to_vec());
    if ModelFormat::detect(&bytes) == Some(format) {
        return Ok(bytes);
    }
    export_model(&Model::read_any_format(path, map)?, format)
        .map_err(|cause| Error::file(path, cause))
}

/// Decodes `bytes` if they are a foreign model that is compressed or starts with a byte-order mark.
/// Returns `None` otherwise.
fn decompress_foreign_model(path: &Path, bytes: &[u8]) -> Result<Option<Vec<u8>>> {
    let read_decoded = || {
        let (mut stream, mut decoded_bytes) =
            (decode_stream(Box::new(io::Cursor::new(bytes.to_vec())))?, Vec::new());
        stream.by_ref().take(64).read_to_end(&mut decoded_bytes)?;
        if ModelFormat::detect(&decoded_bytes).is_none() {
            return Ok(None);
        }
        if stream.take(MAX_UNPACKED_BYTES).read_to_end(&mut decoded_bytes)? as u64
            == MAX_UNPACKED_BYTES
        {
            return Err(io::Error::other(format!(
                "the decompressed size exceeds the limit of {MAX_UNPACKED_BYTES} bytes"
            )));
        }
        Ok(Some(decoded_bytes))
    };
    if ModelFormat::detect(bytes).is_some() {
        Ok(None)
    } else {
        read_decoded().map_err(Error::io(path))
    }
}

/// Reads a foreign model from `bytes`. `path` is used only in error messages.
fn import_model(path: &Path, bytes: &[u8]) -> Result<Model> {
    let decoded_bytes = decompress_foreign_model(path, bytes)?;
    let bytes = decoded_bytes.as_deref().unwrap_or(bytes);
    let cause = if bytes.is_empty() { "the file is empty" } else { "this is not a model file" };
    let format = ModelFormat::detect(bytes).ok_or_else(|| Error::file(path, cause))?;
    let import_format = match format {
        ModelFormat::Wapiti => wapiti::import_model,
        ModelFormat::Crfsuite => crfsuite::import_model,
        _ => crfpp::import_model,
    };
    import_format(bytes).map_err(add_file_context(path, format))
}
