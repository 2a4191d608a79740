//! An advisory lock that reserves a path for one process.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use super::output::resolve_symlinks;

/// An exclusive lock on a path. The file at that path may be replaced by a rename, so the lock is
/// held on a hidden file beside it, which is removed on drop.
#[derive(Debug, Default)]
pub(crate) struct FileLock(Option<(File, PathBuf)>);

impl FileLock {
    /// Locks `path`. Returns `None` if it is locked already. A device, and a path whose directory
    /// is read-only or does not support locks, is used without a lock.
    pub fn try_acquire(path: &Path) -> Option<Self> {
        let target = resolve_symlinks(path);
        if target.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Some(Self::default());
        }
        let mut name = std::ffi::OsString::from(".");
        name.extend([target.file_name().unwrap_or_default(), ".chaincrf-lock".as_ref()]);
        let lock_path = target.with_file_name(name);
        loop {
            let Ok(file) = File::options().append(true).create(true).open(&lock_path) else {
                return Some(Self::default());
            };
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => return None,
                // The previous owner removed the file between the open and the lock.
                Ok(()) if is_unlinked(&file) => {}
                _ => return Some(Self(Some((file, lock_path)))),
            }
        }
    }
}

#[cfg(unix)]
fn is_unlinked(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| std::os::unix::fs::MetadataExt::nlink(&metadata) == 0)
}

#[cfg(not(unix))]
fn is_unlinked(_: &File) -> bool {
    false
}

impl Drop for FileLock {
    fn drop(&mut self) {
        if let Some((_, lock_path)) = &self.0 {
            let _ = fs::remove_file(lock_path);
        }
    }
}
