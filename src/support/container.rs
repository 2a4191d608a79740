//! The container format of all stored files: named arrays, an index and a checksum.
//!
//! ```text
//! "chaincrf KIND VERSION\n"   padded with zeros to 64 bytes
//! the arrays                  little-endian, each starting at a multiple of 64 bytes
//! the index                   JSON: {"header": ..., "arrays": {NAME: {"start", "end"}}}
//! u64                         the byte offset of the index
//! u64                         the checksum of every byte before it
//! ```
//!
//! The index comes last so that a file can be written in one pass, including to a pipe. The
//! checksum is the wrapping sum of the XXH3 hash of each chunk of [`CHECKSUM_CHUNK_BYTES`], seeded
//! with the chunk's index, so that threads and MPI ranks can verify it in parallel.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::Hasher;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::Pod;
use memmap2::{Mmap, MmapMut};
use rayon::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::limits::MAX_UNPACKED_BYTES;
use crate::{Array, Communicator, Error, Result};

const _: () = assert!(cfg!(target_endian = "little"), "files are mapped as little-endian arrays");

const ALIGNMENT: usize = 64;
const CHECKSUM_CHUNK_BYTES: usize = 4 << 20;

fn hash_chunk(index: usize, chunk: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(index as u64, chunk)
}

/// Returns this rank's term of the checksum of `bytes`, computed on the thread pool. The checksum
/// is the wrapping sum of the terms of all ranks of `communicator`.
pub(crate) fn compute_partial_checksum(bytes: &[u8], communicator: Communicator) -> u64 {
    let first_chunk_of_rank = |rank: usize| {
        bytes.len().div_ceil(CHECKSUM_CHUNK_BYTES) * rank / communicator.get_rank_count()
    };
    let chunks = bytes.par_chunks(CHECKSUM_CHUNK_BYTES).enumerate();
    let local_chunks = chunks
        .take(first_chunk_of_rank(communicator.get_rank() + 1))
        .skip(first_chunk_of_rank(communicator.get_rank()));
    local_chunks.map(|(index, chunk)| hash_chunk(index, chunk)).reduce(|| 0, u64::wrapping_add)
}

/// The kind of a file, and the format version that is written. Every earlier version is read too.
#[derive(Clone, Copy)]
pub(crate) struct Signature {
    pub kind: &'static str,
    pub version: u32,
}

impl Signature {
    fn format_prefix(self) -> String {
        format!("chaincrf {} ", self.kind)
    }

    fn format_line(self) -> String {
        format!("{}{}\n", self.format_prefix(), self.version)
    }

    /// Returns whether `bytes` starts with the signature of this kind of file, in any version.
    pub fn matches_kind(self, bytes: &[u8]) -> bool {
        bytes.starts_with(self.format_prefix().as_bytes())
    }
}

/// Returns the kind of container whose signature starts `bytes`, if any.
pub(crate) fn detect_container_kind(bytes: &[u8]) -> Option<&'static str> {
    let mut kinds = ["model", "corpus", "checkpoint"].into_iter();
    let is_padded = bytes.get(ALIGNMENT - 1) == Some(&0);
    kinds.find(|&kind| is_padded && Signature { kind, version: 0 }.matches_kind(bytes))
}

#[derive(Serialize, Deserialize)]
struct Index<H> {
    header: H,
    arrays: BTreeMap<String, Range<usize>>,
}

/// Writes a container, one array after another.
pub(crate) struct Writer<'a> {
    output: &'a mut dyn Write,
    /// The hash state of the current chunk.
    hasher: XxHash3_64,
    /// The wrapping sum of the hashes of all completed chunks.
    checksum: u64,
    position: usize,
    arrays: BTreeMap<String, Range<usize>>,
}

impl<'a> Writer<'a> {
    pub fn new(output: &'a mut dyn Write, signature: Signature) -> io::Result<Self> {
        let mut writer = Self {
            output,
            hasher: XxHash3_64::new(),
            checksum: 0,
            position: 0,
            arrays: BTreeMap::new(),
        };
        writer.write(signature.format_line().as_bytes())?;
        Ok(writer)
    }

    pub fn write_array<T: Pod>(&mut self, name: &str, elements: &[T]) -> io::Result<()> {
        let start = self.position.next_multiple_of(ALIGNMENT);
        self.write(&[0; ALIGNMENT][..start - self.position])?;
        self.write(bytemuck::cast_slice(elements))?;
        self.arrays.insert(name.into(), start..self.position);
        Ok(())
    }

    pub fn finish(mut self, header: &impl Serialize) -> io::Result<()> {
        let start = self.position as u64;
        let index = Index { header, arrays: std::mem::take(&mut self.arrays) };
        self.write(&serde_json::to_vec(&index)?)?;
        self.write(&start.to_le_bytes())?;
        self.output.write_all(&self.checksum.wrapping_add(self.hasher.finish()).to_le_bytes())
    }

    fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.position > 0 && self.position.is_multiple_of(CHECKSUM_CHUNK_BYTES) {
                self.checksum = self.checksum.wrapping_add(self.hasher.finish());
                self.hasher = XxHash3_64::with_seed((self.position / CHECKSUM_CHUNK_BYTES) as u64);
            }
            let segment;
            (segment, bytes) = bytes.split_at(
                bytes.len().min(CHECKSUM_CHUNK_BYTES - self.position % CHECKSUM_CHUNK_BYTES),
            );
            self.hasher.write(segment);
            self.position += segment.len();
            self.output.write_all(segment)?;
        }
        Ok(())
    }
}

/// A container with a verified checksum. The caller must still validate the array contents.
pub(crate) struct Container {
    path: PathBuf,
    signature: Signature,
    map: Arc<Mmap>,
    arrays: BTreeMap<String, Range<usize>>,
}

impl Container {
    /// Verifies `map` and returns the container and its header. `path` is used in error messages.
    pub fn open<H: DeserializeOwned>(
        path: &Path,
        map: Mmap,
        signature: Signature,
    ) -> Result<(Self, H)> {
        Self::open_with_checksum(path, map, signature, |body| {
            body.chunks(CHECKSUM_CHUNK_BYTES)
                .enumerate()
                .map(|(index, chunk)| hash_chunk(index, chunk))
                .fold(0, u64::wrapping_add)
        })
    }

    /// Like [`Self::open`], but verifies the checksum on all threads of all ranks of
    /// `communicator`.
    pub fn open_distributed<H: DeserializeOwned>(
        path: &Path,
        map: Mmap,
        signature: Signature,
        communicator: Communicator,
    ) -> Result<(Self, H)> {
        Self::open_with_checksum(path, map, signature, |body| {
            communicator.all_reduce_wrapping_sum(compute_partial_checksum(body, communicator))
        })
    }

    fn open_with_checksum<H: DeserializeOwned>(
        path: &Path,
        map: Mmap,
        signature: Signature,
        compute_checksum: impl FnOnce(&[u8]) -> u64,
    ) -> Result<(Self, H)> {
        let mut file =
            Self { path: path.into(), signature, map: map.into(), arrays: BTreeMap::new() };
        let (bytes, Signature { kind, version }) = (&file.map[..], signature);
        if !signature.matches_kind(bytes) {
            return Err(Error::file(path, format!("this is not a chaincrf {kind} file")));
        }
        let body_and_checksum = bytes.split_last_chunk();
        let body = body_and_checksum.filter(|(body, stored_checksum)| {
            compute_checksum(body) == u64::from_le_bytes(**stored_checksum)
        });
        let (body, _) = body.ok_or_else(|| {
            file.make_corruption_error("checksum mismatch; it was truncated or modified")
        })?;
        let has_version =
            |version| body.starts_with(Signature { kind, version }.format_line().as_bytes());
        if !(1..=version).any(has_version) {
            let message = format!(
                "unsupported {kind} file version (expected at most {version}); upgrade chaincrf"
            );
            return Err(Error::file(path, message));
        }
        let index = body.split_last_chunk().and_then(|(rest, start)| {
            serde_json::from_slice(rest.get(usize::try_from(u64::from_le_bytes(*start)).ok()?..)?)
                .ok()
        });
        let Index { header, arrays } =
            index.ok_or_else(|| file.make_corruption_error("its index is invalid"))?;
        file.arrays = arrays;
        Ok((file, header))
    }

    pub fn has_array(&self, name: &str) -> bool {
        self.arrays.contains_key(name)
    }

    pub fn get_array<T: Pod>(&self, name: &str) -> Result<Array<T>> {
        let array = self
            .arrays
            .get(name)
            .and_then(|bytes| Array::from_mapped_range(&self.map, bytes.clone()));
        array.ok_or_else(|| {
            self.make_corruption_error(format!(
                "its array `{name}` is missing, misaligned or out of bounds"
            ))
        })
    }

    pub fn make_corruption_error(&self, message: impl std::fmt::Display) -> Error {
        Error::file(&self.path, format!("the {} file is damaged: {message}", self.signature.kind))
    }
}

/// Maps the regular file at `path` into memory.
pub(crate) fn map_file(path: &Path) -> io::Result<Mmap> {
    // SAFETY: the map is read-only, and chaincrf replaces files by renaming, which leaves mapped
    // files unchanged. Other programs must not write to the file while it is mapped.
    unsafe { Mmap::map(&File::open(path)?) }
}

/// Copies the file at `path` into an anonymous mapping, which later writes to the file cannot
/// affect. `-` is standard input.
pub(crate) fn read_file(path: &Path) -> io::Result<Mmap> {
    let stream: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        let mut file = File::open(path)?;
        let metadata = file.metadata()?;
        if metadata.is_file() {
            let mut map = MmapMut::map_anon(metadata.len().try_into().map_err(io::Error::other)?)?;
            // With small pages, page faults take most of the time.
            #[cfg(target_os = "linux")]
            let _ = map.advise(memmap2::Advice::HugePage);
            file.read_exact(&mut map)?;
            return map.make_read_only();
        }
        Box::new(file)
    };
    let mut bytes = Vec::new();
    if stream.take(MAX_UNPACKED_BYTES).read_to_end(&mut bytes)? as u64 == MAX_UNPACKED_BYTES {
        let message = format!(
            "piped input must be smaller than {MAX_UNPACKED_BYTES} bytes; use a regular file"
        );
        return Err(io::Error::other(message));
    }
    map_bytes(&bytes)
}

/// Copies `bytes` into a page-aligned anonymous mapping.
pub(crate) fn map_bytes(bytes: &[u8]) -> io::Result<Mmap> {
    let mut map = MmapMut::map_anon(bytes.len())?;
    map.copy_from_slice(bytes);
    map.make_read_only()
}
