//! Reads files and pipes in blocks of whole sequences, with decompression and transcoding.

use std::fs::File;
use std::io::{self, BufRead, Cursor, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use memmap2::Mmap;

use crate::support::container::detect_container_kind;
use crate::support::error::Diagnostic;
use crate::support::limits::{MAX_LINE_BYTES, MAX_SEQUENCE_BYTES, MAX_SEQUENCE_TOKENS};
use crate::support::message::message;
use crate::{Array, Error, Parameter, Result};

/// The default number of bytes per read. At this size an expanded block fits in a core's private cache.
pub(super) const READ_BYTES: usize = 64 << 10;

pub(super) const BOM: &[u8] = "\u{feff}".as_bytes();

pub(super) type Stream = Box<dyn Read + Send>;

/// The base-2 logarithm of the largest window that `zstd --long` produces.
const MAX_ZSTD_WINDOW_LOG: u32 = if usize::BITS == 64 { 31 } else { 30 };

/// The encoding of text that has no byte-order mark.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum TextEncoding {
    /// The bytes are not transcoded.
    Unspecified,
    Specified(&'static Encoding),
    /// This encoding, unless the text is UTF-8. A stream decides that only for UTF-16; the reader
    /// decides it for the encodings in which ASCII is unchanged.
    Fallback(&'static Encoding),
}

impl TextEncoding {
    fn is_utf16_fallback(self) -> bool {
        matches!(self, Self::Fallback(encoding) if encoding == UTF_16LE || encoding == UTF_16BE)
    }
}

/// Returns whether `byte` is a space, a tab or part of a line terminator. Other control characters
/// are text.
#[inline]
pub(super) fn is_blank(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}

/// Removes the [blanks](is_blank) at both ends of `text`.
pub(super) fn trim_blanks(text: &[u8]) -> &[u8] {
    let text = &text[text.iter().take_while(|byte| is_blank(byte)).count()..];
    &text[..text.len() - text.iter().rev().take_while(|byte| is_blank(byte)).count()]
}

/// Returns whether `text` has more valid multibyte UTF-8 characters than invalid sequences.
pub(super) fn is_mostly_utf8(text: &[u8]) -> bool {
    let count_excess = |chunk: std::str::Utf8Chunk<'_>| {
        chunk.valid().bytes().filter(|&byte| byte >= 0xc0).count() as isize
            - isize::from(!chunk.invalid().is_empty())
    };
    text.utf8_chunks().map(count_excess).sum::<isize>() > 0
}

/// Describes a file that starts with `prefix`, if it has a known format that is not text.
fn describe_binary_file(prefix: &[u8]) -> Option<String> {
    let archive_format = match prefix {
        [b'B', b'Z', b'h', b'1'..=b'9', rest @ ..] if rest.starts_with(b"1AY&SY") => "bzip2",
        [b'P', b'K', 3, 4, ..] => "zip",
        [b'7', b'z', 0xbc, 0xaf, ..] => "7z",
        [0x04, 0x22, 0x4d, 0x18, ..] => "lz4",
        _ => {
            let kind = detect_container_kind(prefix)?;
            let help = match kind {
                "corpus" => "; only training reads one, given the path of the uncompressed file",
                _ => "",
            };
            return Some(format!(
                "this is a chaincrf {kind} file, but a text file is expected{help}"
            ));
        }
    };
    Some(format!(
        "this is a {archive_format} file; extract the text, or compress it with gzip, xz or zstd"
    ))
}

#[derive(Clone, Copy)]
enum Compression {
    Gzip,
    Zstd,
    Xz,
}

impl Compression {
    const MAGIC_BYTES: usize = 6;

    fn from_magic_bytes(prefix: &[u8]) -> Option<Self> {
        match prefix {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            _ => None,
        }
    }
}

/// Returns the result of `detect` on the first `byte_count` bytes of `stream`, and a stream that
/// still yields those bytes.
fn peek_prefix<T>(
    mut stream: Stream,
    byte_count: usize,
    detect: fn(&[u8]) -> T,
) -> io::Result<(T, Stream)> {
    // Stop at a newline: no signature contains one, and a co-process may block after writing a very
    // short line.
    let mut prefix = Vec::new();
    while prefix.len() < byte_count
        && prefix.last() != Some(&b'\n')
        && stream.by_ref().take(1).read_to_end(&mut prefix)? == 1
    {}
    Ok((detect(&prefix), Box::new(Cursor::new(prefix).chain(stream))))
}

/// Wraps `raw` in a stream that decompresses it and transcodes it to UTF-8.
pub(crate) fn decode_stream(raw: Stream) -> io::Result<Stream> {
    Ok(decode_stream_with_encoding(raw, TextEncoding::Unspecified)?.0)
}

/// Like [`decode_stream`], but also returns the source encoding, or `None` for UTF-8.
pub(super) fn decode_stream_with_encoding(
    raw: Stream,
    text_encoding: TextEncoding,
) -> io::Result<(Stream, Option<&'static Encoding>)> {
    let (compression, raw) =
        peek_prefix(raw, Compression::MAGIC_BYTES, Compression::from_magic_bytes)?;
    let decompressed: Stream = match compression {
        None => raw,
        Some(Compression::Gzip) => Box::new(flate2::read::MultiGzDecoder::new(raw)),
        Some(Compression::Zstd) => {
            let mut decoder = zstd::Decoder::new(raw)?;
            decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
            Box::new(decoder)
        }
        Some(Compression::Xz) => Box::new(lzma_rust2::XzReader::new(io::BufReader::new(raw), true)),
    };
    let (detected_bom, decompressed) = peek_prefix(decompressed, BOM.len(), Encoding::for_bom)?;
    let (requested_encoding, decompressed) = match text_encoding {
        TextEncoding::Specified(encoding) => (Some(encoding), decompressed),
        TextEncoding::Fallback(encoding) if text_encoding.is_utf16_fallback() => {
            // In UTF-16, every separator contains a NUL byte.
            let (has_nul, stream) = peek_prefix(decompressed, 256, |prefix| prefix.contains(&0))?;
            (has_nul.then_some(encoding), stream)
        }
        _ => (None, decompressed),
    };
    let encoding =
        detected_bom.map(|bom| bom.0).or(requested_encoding).filter(|&encoding| encoding != UTF_8);
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.encoding(encoding).utf8_passthru(true).strip_bom(true);
    Ok((Box::new(decoder.build(decompressed)), encoding))
}

/// Reads a whole file of at most `max_bytes`, decompressed and transcoded as by [`decode_stream`].
/// `role` names the file in errors, and `locate_error` adds a line to them.
pub(super) fn read_text_file(
    path: &Path,
    role: &str,
    max_bytes: usize,
    locate_error: fn(Diagnostic, &Path, u64, &[u8]) -> Error,
) -> Result<Vec<u8>> {
    let decoded = File::open(path)
        .and_then(|file| decode_stream_with_encoding(Box::new(file), TextEncoding::Unspecified));
    let ((stream, encoding), mut text) = (decoded.map_err(Error::io(path))?, Vec::new());
    // Buffered, because with very small reads the decoder truncates its last character.
    let mut stream = io::BufReader::new(stream).take(max_bytes as u64 + 1);
    stream.read_to_end(&mut text).map_err(Error::io(path))?;
    if let Some(description) = describe_binary_file(&text) {
        return Err(Error::file(path, description));
    }
    if text.len() > max_bytes {
        return Err(Error::file(
            path,
            format!("the {role} exceeds the limit of {max_bytes} bytes"),
        ));
    }
    for (line_number, line) in (1..).zip(text.split(|&byte| byte == b'\n')) {
        check_transcoded_text(line, encoding).map_err(|(_, diagnostic)| {
            let help = format!("save the {role} as UTF-8").into();
            locate_error(Diagnostic { help, ..diagnostic }, path, line_number, line)
        })?;
    }
    Ok(text)
}

/// Fails with the offset of the first U+FFFD if `text` was transcoded from `encoding`. The decoder
/// substitutes U+FFFD for malformed input.
pub(super) fn check_transcoded_text(
    text: &[u8],
    encoding: Option<&'static Encoding>,
) -> Result<(), (usize, Diagnostic)> {
    let Some(encoding) = encoding else { return Ok(()) };
    memchr::memmem::find(text, "\u{fffd}".as_bytes()).map_or(Ok(()), |offset| {
        let message = format!("the line is not valid {}, or contains U+FFFD", encoding.name());
        Err((
            offset,
            Diagnostic::new(
                message,
                message![
                    "save the file as UTF-8, or specify its encoding with ",
                    Parameter::Encoding
                ],
            ),
        ))
    })
}

enum Input {
    Mapped(Arc<Mmap>),
    Stream(Stream, Vec<u8>),
}

/// Yields blocks of text that end at sequence boundaries.
pub(super) struct Source {
    pub path: PathBuf,
    /// The source encoding; `None` for UTF-8.
    pub encoding: Option<&'static Encoding>,
    /// The number of bytes per read, which must not exceed [`MAX_LINE_BYTES`].
    pub read_bytes: usize,
    /// Whether a block can end at any line, rather than only at a blank one.
    pub ends_block_at_any_line: bool,
    input: Input,
    /// `start..end` is the byte range that has been read but not yet returned.
    start: usize,
    end: usize,
    /// The byte and line counts of the complete lines in that range that have been scanned.
    scanned_bytes: usize,
    pending_line_count: usize,
    /// The line number at `start`.
    line_number: u64,
    is_exhausted: bool,
}

impl Source {
    /// Opens `path`, where `-` is standard input.
    pub fn open(path: &Path, encoding: TextEncoding) -> Result<Self> {
        if path == Path::new("-") {
            return Self::from_stream(Path::new("<stdin>"), Box::new(io::stdin()), encoding);
        }
        let file = File::open(path).map_err(Error::io(path))?;
        // SAFETY: the map is only read. As with any mapped file, another process must not
        // truncate it or write into it meanwhile.
        match unsafe { Mmap::map(&file) } {
            Ok(map)
                if !map.is_empty()
                    && !matches!(encoding, TextEncoding::Specified(_))
                    && !encoding.is_utf16_fallback()
                    && Encoding::for_bom(&map).is_none()
                    && Compression::from_magic_bytes(&map).is_none() =>
            {
                Ok(Self::new(path, Input::Mapped(Arc::new(map))))
            }
            _ => Self::from_stream(path, Box::new(file), encoding),
        }
    }

    pub fn from_stream(path: &Path, raw: Stream, encoding: TextEncoding) -> Result<Self> {
        let (stream, encoding) =
            decode_stream_with_encoding(raw, encoding).map_err(Error::io(path))?;
        Ok(Self { encoding, ..Self::new(path, Input::Stream(stream, Vec::new())) })
    }

    fn new(path: &Path, input: Input) -> Self {
        let path = path.to_owned();
        let (start, end, scanned_bytes, pending_line_count) = (0, 0, 0, 0);
        Self {
            path,
            encoding: None,
            read_bytes: READ_BYTES,
            input,
            ends_block_at_any_line: false,
            start,
            end,
            scanned_bytes,
            pending_line_count,
            line_number: 1,
            is_exhausted: false,
        }
    }

    /// Returns the input size in bytes, or `None` for a stream.
    pub fn get_size_bytes(&self) -> Option<usize> {
        match &self.input {
            Input::Mapped(map) => Some(map.len()),
            Input::Stream(..) => None,
        }
    }

    /// Returns the first line that is not blank, trimmed, without consuming it. The search ends after
    /// about [`MAX_LINE_BYTES`].
    pub fn peek_first_line(&mut self) -> Result<Vec<u8>> {
        let find_line = |text: &[u8]| {
            let mut lines = text.split(|&byte| byte == b'\n').map(trim_blanks);
            lines.find(|line| !line.is_empty()).unwrap_or_default().to_vec()
        };
        let stream = match &mut self.input {
            Input::Mapped(map) => return Ok(find_line(&map[..map.len().min(MAX_LINE_BYTES)])),
            Input::Stream(stream, _) => stream,
        };
        let mut reader = io::BufReader::with_capacity(
            READ_BYTES,
            std::mem::replace(stream, Box::new(io::empty())),
        );
        let (mut prefix, mut limited) = (Vec::new(), reader.by_ref().take(MAX_LINE_BYTES as u64));
        let mut line_start = 0;
        while limited.read_until(b'\n', &mut prefix).map_err(Error::io(&self.path))? > 0
            && prefix[std::mem::replace(&mut line_start, prefix.len())..].iter().all(is_blank)
        {
        }
        let line = find_line(&prefix);
        prefix.extend_from_slice(reader.buffer());
        *stream = Box::new(Cursor::new(prefix).chain(reader.into_inner()));
        Ok(line)
    }

    /// Returns the next block and its first line number. Never blocks on input while a complete
    /// sequence is buffered.
    pub fn read_block(&mut self) -> Result<Option<(Array<u8>, u64)>> {
        while !self.is_exhausted {
            let read_count = self.fill_buffer().map_err(Error::io(&self.path))?;
            self.is_exhausted = read_count == 0;
            if self.line_number == 1
                && let Some(description) = describe_binary_file(self.get_buffered_bytes())
            {
                return Err(Error::file(&self.path, description));
            }
            let (byte_count, line_count) =
                if self.is_exhausted { (self.end - self.start, 0) } else { self.scan_lines()? };
            if byte_count > 0 {
                let line_number = self.line_number;
                self.line_number += line_count as u64;
                return Ok(Some((self.take_bytes(byte_count), line_number)));
            }
        }
        Ok(None)
    }

    fn fill_buffer(&mut self) -> io::Result<usize> {
        let read_count = match &mut self.input {
            Input::Mapped(map) => self.read_bytes.min(map.len() - self.end),
            Input::Stream(stream, buffer) => {
                buffer.resize(buffer.len().max(self.end + self.read_bytes), 0);
                loop {
                    match stream.read(&mut buffer[self.end..self.end + self.read_bytes]) {
                        Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                        result => break result?,
                    }
                }
            }
        };
        self.end += read_count;
        Ok(read_count)
    }

    fn get_buffered_bytes(&self) -> &[u8] {
        match &self.input {
            Input::Mapped(map) => &map[self.start..self.end],
            Input::Stream(_, buffer) => &buffer[..self.end],
        }
    }

    /// Scans the newly read lines, and returns the byte and line counts up to the last sequence
    /// boundary.
    fn scan_lines(&mut self) -> Result<(usize, usize)> {
        let buffered = self.get_buffered_bytes();
        let (scan_start, mut offset, mut line_count) =
            (self.scanned_bytes, self.scanned_bytes, self.pending_line_count);
        let (mut boundary_offset, mut boundary_line_count) = (0, 0);
        let make_line_error = |diagnostic: Diagnostic, line_count: usize, offset: usize| {
            let text = buffered[offset..].split(|&byte| byte == b'\n').next().unwrap_or_default();
            Err(diagnostic.into_line_error(&self.path, self.line_number + line_count as u64, text))
        };
        let make_length_diagnostic = |limit: usize, unit: &str| {
            let message = format!("the sequence is longer than the limit of {limit} {unit}");
            Diagnostic::new(message, "leave a blank line after each sequence")
        };
        // Only the first of the new lines can be longer than `read_bytes`.
        if memchr::memchr(b'\n', &buffered[offset..]).unwrap_or(buffered.len() - offset)
            > MAX_LINE_BYTES
        {
            let message = format!("the line is longer than the limit of {MAX_LINE_BYTES} bytes");
            return make_line_error(
                Diagnostic::new(message, "put each token, sentence or JSON record on its own line"),
                line_count,
                offset,
            );
        }
        for newline in memchr::memchr_iter(b'\n', &buffered[scan_start..]) {
            let line_end = scan_start + newline + 1;
            if self.ends_block_at_any_line || buffered[offset..line_end].iter().all(is_blank) {
                (boundary_offset, boundary_line_count) = (line_end, line_count + 1);
            } else if line_count - boundary_line_count >= MAX_SEQUENCE_TOKENS {
                return make_line_error(
                    make_length_diagnostic(MAX_SEQUENCE_TOKENS, "tokens"),
                    line_count,
                    offset,
                );
            } else if line_end - boundary_offset > MAX_SEQUENCE_BYTES {
                return make_line_error(
                    make_length_diagnostic(MAX_SEQUENCE_BYTES, "bytes"),
                    line_count,
                    offset,
                );
            }
            (offset, line_count) = (line_end, line_count + 1);
        }
        (self.scanned_bytes, self.pending_line_count) =
            (offset - boundary_offset, line_count - boundary_line_count);
        Ok((boundary_offset, boundary_line_count))
    }

    fn take_bytes(&mut self, byte_count: usize) -> Array<u8> {
        match &mut self.input {
            Input::Mapped(map) => {
                self.start += byte_count;
                Array::from_mapped_range(map, self.start - byte_count..self.start)
                    .unwrap_or_default()
            }
            Input::Stream(_, buffer) => {
                let block = buffer[..byte_count].to_vec();
                buffer.copy_within(byte_count..self.end, 0);
                self.end -= byte_count;
                buffer.truncate(self.end + self.read_bytes);
                buffer.shrink_to(4 * READ_BYTES.max(buffer.len()));
                block.into()
            }
        }
    }
}
