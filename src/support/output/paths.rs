//! What an output path refers to: its link target, its identity, and who has it open.

use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use super::OutputFile;

/// The maximum number of symbolic links to follow, the same as on Linux.
const MAX_LINKS: usize = 40;

pub(super) fn read_optional_metadata(path: &Path) -> io::Result<Option<Metadata>> {
    match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Iterates over `path` and the targets of its symbolic links. The last need not exist.
fn iter_link_chain(path: &Path) -> impl Iterator<Item = PathBuf> {
    let follow = |path: &PathBuf| Some(path.parent()?.join(fs::read_link(path).ok()?));
    std::iter::successors(Some(path.to_owned()), follow).take(MAX_LINKS)
}

/// Follows symbolic links from `path`. The final target need not exist.
pub(crate) fn resolve_symlinks(path: &Path) -> PathBuf {
    iter_link_chain(path).last().unwrap_or_default()
}

pub(super) fn get_parent_directory(target: &Path) -> &Path {
    target.parent().filter(|parent| !parent.is_empty()).unwrap_or(".".as_ref())
}

/// Returns whether `path` names an open file descriptor, as `/dev/stdout` and `/dev/fd/3` do. Such
/// a file may have no directory entry to replace.
pub(super) fn is_descriptor_path(path: &Path) -> bool {
    iter_link_chain(path).any(|link| {
        get_parent_directory(&link).canonicalize().is_ok_and(|directory| {
            directory == Path::new("/dev/fd")
                || directory.starts_with("/proc") && directory.ends_with("fd")
        })
    })
}

/// Returns whether this process or an ancestor has `path` open for writing, as with Python's
/// `NamedTemporaryFile`. After a rename, that descriptor would still refer to the old contents.
#[cfg(target_os = "linux")]
pub(super) fn is_open_in_caller(path: &Path) -> bool {
    let Ok(path) = path.canonicalize() else { return false };
    let find_parent = |process_id: &u32| {
        let status = fs::read(format!("/proc/{process_id}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(std::process::id()), find_parent)
        .filter_map(|process_id| fs::read_dir(format!("/proc/{process_id}/fd")).ok())
        .flatten()
        .flatten()
        .any(|link| {
            // The permissions of the link itself give the access mode of the descriptor.
            fs::read_link(link.path()).is_ok_and(|target| target == path)
                && link.metadata().is_ok_and(|metadata| !metadata.permissions().readonly())
        })
}

#[cfg(not(target_os = "linux"))]
pub(super) fn is_open_in_caller(_: &Path) -> bool {
    false
}

/// Returns whether `path` is a regular file, and its device and inode numbers. If `path` is `-`,
/// `standard_stream` is examined instead.
#[cfg(unix)]
pub(super) fn get_file_identity(
    path: &Path,
    standard_stream: impl std::os::fd::AsFd,
) -> Option<(bool, (u64, u64))> {
    use std::os::unix::fs::MetadataExt;
    let metadata = match path == OutputFile::STDIO_PATH {
        true => standard_stream
            .as_fd()
            .try_clone_to_owned()
            .and_then(|fd| fs::File::from(fd).metadata()),
        false => fs::metadata(path),
    };
    metadata.ok().map(|metadata| (metadata.is_file(), (metadata.dev(), metadata.ino())))
}

#[cfg(not(unix))]
pub(super) fn get_file_identity<S>(path: &Path, _: S) -> Option<(bool, PathBuf)> {
    let path = fs::canonicalize(path).ok().filter(|_| path != OutputFile::STDIO_PATH)?;
    Some((path.is_file(), path))
}
