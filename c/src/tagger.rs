//! `chaincrf_tagger`: tagging rows, attributes and text.

use std::mem::MaybeUninit;
use std::sync::Arc;

use chaincrf::corpus::Batch;
use chaincrf::decode::Tagger;

use crate::arguments::{Attribute, ByteString, borrow_slice, make_argument_error, require_pointer};
use crate::error::{CallError, CallResult, Status, run_guarded};
use crate::model::ModelHandle;
use crate::result::{ByteRange, ResultBuffers, TagResult, parse_flags};

/// A model, with the buffers of one call and of its result. Only one thread may use it at a time,
/// so create one for each thread.
pub struct TaggerHandle {
    tagger: Arc<Tagger>,
    batch: Batch,
    buffers: ResultBuffers,
}

/// Tags the sequence that `push_sequence` adds to the batch of `tagger`.
#[inline]
fn tag_sequence(
    tagger: Option<&mut TaggerHandle>,
    flags: u32,
    result: Option<&mut MaybeUninit<TagResult>>,
    push_sequence: impl FnOnce(&mut TaggerHandle) -> CallResult,
) -> Status {
    run_guarded(|| {
        let result = require_pointer("result", result)?.write(TagResult::EMPTY);
        let (handle, request) = (require_pointer("tagger", tagger)?, parse_flags(flags)?);
        handle.batch.clear();
        handle.buffers.token_ranges.clear();
        push_sequence(handle)?;
        handle.tagger.decode(&handle.batch, &request, |tagged| {
            *result = handle.buffers.store_result(tagged.decoded, &request);
        })?;
        Ok(())
    })
}

/// Creates a tagger for `model`, and stores it in `*tagger`, or null on failure.
#[unsafe(no_mangle)]
pub extern "C" fn chaincrf_tagger_create(
    model: Option<&ModelHandle>,
    tagger: Option<&mut MaybeUninit<Option<Box<TaggerHandle>>>>,
) -> Status {
    run_guarded(|| {
        let output = require_pointer("tagger", tagger)?.write(None);
        *output = Some(Box::new(TaggerHandle {
            tagger: Arc::clone(&require_pointer("model", model)?.tagger),
            batch: Batch::default(),
            buffers: ResultBuffers::default(),
        }));
        Ok(())
    })
}

/// Releases `tagger`, which may be null, and the arrays of its latest result.
#[unsafe(no_mangle)]
pub extern "C" fn chaincrf_tagger_free(tagger: Option<Box<TaggerHandle>>) {
    drop(tagger);
}

/// Tags one sequence of rows, for a model with a template. Column `c` of token `t` is
/// `fields[t * column_count + c]`. `flags` is 0 or a union of the `CHAINCRF_` flags.
///
/// # Safety
///
/// `fields` must point to `token_count * column_count` valid strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chaincrf_tag_rows(
    tagger: Option<&mut TaggerHandle>,
    fields: *const ByteString,
    token_count: usize,
    column_count: usize,
    flags: u32,
    result: Option<&mut MaybeUninit<TagResult>>,
) -> Status {
    tag_sequence(tagger, flags, result, |handle| {
        if column_count == 0 {
            return Err(make_argument_error("column_count", "is 0"));
        }
        let field_count = token_count.saturating_mul(column_count);
        // SAFETY: the caller guarantees `fields` and the counts.
        let fields = unsafe { borrow_slice("fields", fields, field_count) }?;
        let mut builder = handle.batch.begin_rows()?;
        for row in fields.chunks_exact(column_count) {
            for field in row {
                // SAFETY: the caller guarantees each string.
                builder.push_field(&[unsafe { field.borrow_bytes("a field's data") }?], 1.0)?;
            }
            builder.end_token()?;
        }
        builder.finish();
        Ok(())
    })
}

/// Tags one sequence of attribute lists, for a model without a template. `attributes` has the
/// `attribute_counts[0]` attributes of the first token, then those of the second, and so on.
///
/// # Safety
///
/// `attribute_counts` must point to `token_count` values, and `attributes` to as many valid
/// attributes as their sum.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chaincrf_tag_items(
    tagger: Option<&mut TaggerHandle>,
    attributes: *const Attribute,
    attribute_counts: *const usize,
    token_count: usize,
    flags: u32,
    result: Option<&mut MaybeUninit<TagResult>>,
) -> Status {
    tag_sequence(tagger, flags, result, |handle| {
        // SAFETY: the caller guarantees `attribute_counts` and `token_count`.
        let counts = unsafe { borrow_slice("attribute_counts", attribute_counts, token_count) }?;
        let total_count = counts.iter().copied().fold(0, usize::saturating_add);
        // SAFETY: the caller guarantees `total_count` attributes.
        let mut remaining = unsafe { borrow_slice("attributes", attributes, total_count) }?;
        let mut builder = handle.batch.begin_items()?;
        for token in counts.iter().filter_map(|&count| remaining.split_off(..count)) {
            for Attribute { name, value } in token {
                // SAFETY: the caller guarantees each name.
                builder.push_field(&[unsafe { name.borrow_bytes("a name's data") }?], *value)?;
            }
            builder.end_token()?;
        }
        builder.finish();
        Ok(())
    })
}

/// Splits the UTF-8 `text` with the model's tokenizer, and tags it as one sequence. The model's
/// template must read only the first column.
///
/// # Safety
///
/// `text` must be a valid string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chaincrf_tag_text(
    tagger: Option<&mut TaggerHandle>,
    text: ByteString,
    flags: u32,
    result: Option<&mut MaybeUninit<TagResult>>,
) -> Status {
    tag_sequence(tagger, flags, result, |handle| {
        // SAFETY: the caller guarantees `text`.
        let text = str::from_utf8(unsafe { text.borrow_bytes("text.data") }?).map_err(|error| {
            let message = format!("text is not UTF-8 at byte {}", error.valid_up_to());
            CallError(Status::InvalidData, message)
        })?;
        let tokenizer = handle.tagger.get_model().get_vocabulary().schema.get_tokenizer();
        let rows = tokenizer.split(text).map(|token| {
            let (start, end) = (token.byte_range.start, token.byte_range.end);
            handle.buffers.token_ranges.push(ByteRange { start, end });
            [token.text]
        });
        Ok(handle.batch.push_rows(rows)?)
    })
}
