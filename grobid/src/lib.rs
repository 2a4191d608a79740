//! `libwapiti`: the native methods of `fr.limsi.wapiti.WapitiJNI`, which GROBID calls.
//!
//! The methods throw no exception. They print the cause of a failure to standard error, and return
//! 0, `null` or a nonzero exit status.

#![deny(missing_docs, clippy::undocumented_unsafe_blocks)]

mod java_string;
mod labeller;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use jni_sys::{JNIEnv, jclass, jint, jlong, jstring};

use crate::java_string::{create_string, read_string};
use crate::labeller::Labeller;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The loaded models. A handle is a key rather than a pointer, so that a stale handle is an error
/// and a model outlives the calls that are using it.
static MODELS: RwLock<BTreeMap<jlong, Arc<Labeller>>> = RwLock::new(BTreeMap::new());
static NEXT_HANDLE: AtomicI64 = AtomicI64::new(1);

/// Returns the result of `operation`, or `failure_value` if it fails or panics.
fn run_guarded<T>(method_name: &str, failure_value: T, operation: impl FnOnce() -> Result<T>) -> T {
    // The panic hook has printed the message of a panic.
    let result = catch_unwind(AssertUnwindSafe(operation));
    result.unwrap_or_else(|_| Err("internal error".into())).unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "error: libwapiti (chaincrf): {method_name}: {error}");
        failure_value
    })
}

/// `long loadModel(String)`: opens the model of `label [--check] -m PATH`. Returns its handle, or 0.
///
/// # Safety
///
/// Only the JVM may call it.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn Java_fr_limsi_wapiti_WapitiJNI_loadModel(
    env: *mut JNIEnv,
    _: jclass,
    arguments: jstring,
) -> jlong {
    run_guarded("loadModel", 0, || {
        // SAFETY: the JVM passed `env` and `arguments` to this call.
        let arguments = String::from_utf16(&unsafe { read_string(env, arguments) }?)?;
        let labeller = Arc::new(Labeller::from_arguments(&arguments)?);
        let handle = NEXT_HANDLE.fetch_add(1, Ordering::Relaxed);
        MODELS.write().unwrap_or_else(PoisonError::into_inner).insert(handle, labeller);
        Ok(handle)
    })
}

/// `String labelFromModel(long, String)`: returns each row with a tab and its label, or `null`.
///
/// # Safety
///
/// Only the JVM may call it.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn Java_fr_limsi_wapiti_WapitiJNI_labelFromModel(
    env: *mut JNIEnv,
    _: jclass,
    handle: jlong,
    rows: jstring,
) -> jstring {
    run_guarded("labelFromModel", null_mut(), || {
        let labeller = MODELS.read().unwrap_or_else(PoisonError::into_inner).get(&handle).cloned();
        let labeller =
            labeller.ok_or_else(|| format!("no loaded model has the handle {handle}"))?;
        // SAFETY: the JVM passed `env` and `rows` to this call.
        let output = labeller.label_text(&unsafe { read_string(env, rows) }?)?;
        // SAFETY: the JVM passed `env` to this call.
        unsafe { create_string(env, &output) }
    })
}

/// `void freeModel(long)`: releases a model. An unknown handle is ignored.
#[unsafe(no_mangle)]
pub extern "system" fn Java_fr_limsi_wapiti_WapitiJNI_freeModel(
    _: *mut JNIEnv,
    _: jclass,
    handle: jlong,
) {
    // The guard is released before the model is deallocated.
    let _labeller = MODELS.write().unwrap_or_else(PoisonError::into_inner).remove(&handle);
}

/// `int runWapiti(String)`: runs a `wapiti` command line, and returns its exit status.
///
/// # Safety
///
/// Only the JVM may call it.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn Java_fr_limsi_wapiti_WapitiJNI_runWapiti(
    env: *mut JNIEnv,
    _: jclass,
    arguments: jstring,
) -> jint {
    run_guarded("runWapiti", 1, || {
        // SAFETY: the JVM passed `env` and `arguments` to this call.
        let arguments = String::from_utf16(&unsafe { read_string(env, arguments) }?)?;
        let arguments = arguments.split_ascii_whitespace().map(OsString::from);
        Ok(jint::from(chaincrf_command::run_embedded_wapiti(arguments) != ExitCode::SUCCESS))
    })
}
