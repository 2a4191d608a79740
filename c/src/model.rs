//! `chaincrf_model`: opening a model, and its labels.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::path::Path;
use std::sync::Arc;

use chaincrf::decode::Tagger;
use chaincrf::model::Model;

use crate::arguments::{ByteString, borrow_slice, make_argument_error, require_pointer};
use crate::error::{CallError, CallResult, Status, run_guarded};

/// A model. Any number of threads may use one at the same time.
pub struct ModelHandle {
    pub(crate) tagger: Arc<Tagger>,
    /// Each label's name, with a terminator.
    label_names: Vec<Vec<u8>>,
}

/// Stores in `output` the model that `open` returns, or null.
fn create_model(
    output: Option<&mut MaybeUninit<Option<Box<ModelHandle>>>>,
    open: impl FnOnce() -> CallResult<Box<ModelHandle>>,
) -> Status {
    run_guarded(|| {
        let output = require_pointer("model", output)?.write(None);
        *output = Some(open()?);
        Ok(())
    })
}

impl ModelHandle {
    fn load(read: impl FnOnce() -> chaincrf::Result<Model> + Send) -> CallResult<Box<Self>> {
        // Rayon's global pool would outlive the call, and would lack its threads after a fork.
        let tagger = rayon::ThreadPoolBuilder::new()
            .num_threads(1)
            .build_scoped(|thread| thread.run(), |pool| pool.install(|| Tagger::new(&read()?)))
            .map_err(|error| {
                CallError(Status::OutOfMemory, format!("cannot start a thread: {error}"))
            })??;
        let labels = &tagger.get_model().get_vocabulary().labels;
        let label_names = labels.iter().map(|name| [name, b"\0"].concat()).collect();
        Ok(Box::new(Self { tagger: Arc::new(tagger), label_names }))
    }
}

#[cfg(unix)]
fn convert_path(path: &CStr) -> CallResult<&Path> {
    use std::os::unix::ffi::OsStrExt;
    Ok(std::ffi::OsStr::from_bytes(path.to_bytes()).as_ref())
}

#[cfg(not(unix))]
fn convert_path(path: &CStr) -> CallResult<&Path> {
    path.to_str().map(Path::new).map_err(|_| make_argument_error("path", "is not UTF-8"))
}

/// Opens a chaincrf, Wapiti, CRFsuite or CRF++ model file, and stores the model in `*model`, or
/// null on failure. The file is copied into memory.
///
/// # Safety
///
/// `path` must be NUL-terminated. On Windows it is UTF-8.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chaincrf_model_open(
    path: *const c_char,
    model: Option<&mut MaybeUninit<Option<Box<ModelHandle>>>>,
) -> Status {
    create_model(model, || {
        if path.is_null() {
            return Err(make_argument_error("path", "is null"));
        }
        // SAFETY: `path` is not null, and the caller guarantees its terminator.
        let path = convert_path(unsafe { CStr::from_ptr(path) })?;
        ModelHandle::load(|| Model::open(path))
    })
}

/// Like `chaincrf_model_open`, but copies the contents of a model file from memory.
///
/// # Safety
///
/// `data` must point to `length` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chaincrf_model_open_bytes(
    data: *const c_void,
    length: usize,
    model: Option<&mut MaybeUninit<Option<Box<ModelHandle>>>>,
) -> Status {
    create_model(model, || {
        // SAFETY: the caller guarantees `data` and `length`.
        let bytes = unsafe { borrow_slice("data", data.cast::<u8>(), length) }?;
        ModelHandle::load(|| Model::from_bytes(bytes))
    })
}

/// Releases `model`, which may be null. Its taggers remain usable.
#[unsafe(no_mangle)]
pub extern "C" fn chaincrf_model_free(model: Option<Box<ModelHandle>>) {
    drop(model);
}

/// Returns the number of labels, or 0 if `model` is null.
#[unsafe(no_mangle)]
pub extern "C" fn chaincrf_model_get_label_count(model: Option<&ModelHandle>) -> usize {
    model.map_or(0, |model| model.label_names.len())
}

/// Returns the name of the label with the id `label`, which is valid until `model` is released.
/// Its `data` is null if there is no such label.
#[unsafe(no_mangle)]
pub extern "C" fn chaincrf_model_get_label_name(
    model: Option<&ModelHandle>,
    label: u32,
) -> ByteString {
    let name = model.and_then(|model| model.label_names.get(label as usize));
    name.map_or(ByteString { data: std::ptr::null(), length: 0 }, |name| {
        ByteString::from_terminated(name)
    })
}
