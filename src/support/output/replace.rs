//! Replacing a regular file: atomically where possible, and otherwise in place.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::paths::get_parent_directory;

/// A failure after which the complete contents remain in another file.
#[derive(Debug)]
pub(super) struct KeptFileError {
    pub cause: io::Error,
    pub kept_path: PathBuf,
}

impl std::fmt::Display for KeptFileError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}; the complete file is kept as {}", self.cause, self.kept_path.display())
    }
}

impl std::error::Error for KeptFileError {}

impl From<KeptFileError> for io::Error {
    fn from(error: KeptFileError) -> Self {
        Self::new(error.cause.kind(), error)
    }
}

/// Writes the contents of a file. It is called at most once.
pub(super) type ContentsWriter<'a> = dyn FnMut(&mut (dyn Write + Send)) -> io::Result<()> + 'a;

fn write_and_sync(file: &File, write_contents: &mut ContentsWriter<'_>) -> io::Result<()> {
    write_contents(&mut WritebackWriter { file, pending_bytes: 0 })?;
    file.sync_all()
}

/// Fills the empty file at `path`. On failure it is left empty.
pub(super) fn fill_empty_file(
    path: &Path,
    write_contents: &mut ContentsWriter<'_>,
) -> io::Result<()> {
    let file = OpenOptions::new().write(true).open(path)?;
    write_and_sync(&file, write_contents).inspect_err(|_| _ = file.set_len(0))
}

/// Writes a complete temporary file, and then renames it to `target`. If `target` exists and either
/// `keeps_inode` is set or the rename fails, the contents are copied into it instead.
pub(super) fn replace_file(
    target: &Path,
    old_metadata: Option<&Metadata>,
    keeps_inode: bool,
    write_contents: &mut ContentsWriter<'_>,
) -> io::Result<()> {
    let directory = get_parent_directory(target);
    let (staged, can_rename) = match StagedFile::create(directory) {
        Ok(staged) => (staged, !keeps_inode),
        Err(error) if old_metadata.is_none() => return Err(error),
        Err(_) => (StagedFile::create(&std::env::temp_dir())?, false),
    };
    old_metadata.into_iter().for_each(|metadata| copy_ownership(staged.as_file(), metadata));
    write_and_sync(staged.as_file(), write_contents)?;
    let mut temporary_file = staged.into_named_file()?;
    let mut rename_error = None;
    if can_rename {
        match temporary_file.persist(target) {
            Ok(_) => {
                // Ignore errors: not every system can sync a directory.
                let _ = File::open(directory).and_then(|directory| directory.sync_all());
                return Ok(());
            }
            Err(failure) => (temporary_file, rename_error) = (failure.file, Some(failure.error)),
        }
    }
    copy_in_place(temporary_file.as_file(), target).map_err(|copy_error| {
        temporary_file.disable_cleanup(true);
        let (cause, kept_path) = (rename_error.unwrap_or(copy_error), temporary_file.path().into());
        KeptFileError { cause, kept_path }.into()
    })
}

fn copy_in_place(mut source: &File, target: &Path) -> io::Result<()> {
    let mut target = OpenOptions::new().write(true).truncate(true).open(target)?;
    source.rewind()?;
    io::copy(&mut source, &mut target)?;
    target.sync_all()
}

/// Gives `file` the owner, group and permissions of `metadata`, as far as that is permitted.
fn copy_ownership(file: &File, metadata: &Metadata) {
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        let _ = fchown(file, Some(metadata.uid()), Some(metadata.gid()))
            .or_else(|_| fchown(file, None, Some(metadata.gid())));
    }
    let _ = file.set_permissions(metadata.permissions());
}

/// A temporary file that is still being written.
pub(super) enum StagedFile {
    /// An `O_TMPFILE` file and its directory. It is linked only when complete, so a killed process
    /// leaves no partial file.
    #[cfg(target_os = "linux")]
    Anonymous(File, PathBuf),
    Named(NamedTempFile),
}

impl StagedFile {
    pub fn create(directory: &Path) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        {
            use rustix::fs::{Mode, OFlags, open};
            let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
            if Path::new("/proc/self/fd").is_dir()
                && let Ok(descriptor) = open(directory, flags, Mode::from(0o666))
            {
                return Ok(Self::Anonymous(descriptor.into(), directory.into()));
            }
        }
        create_temporary_file(directory, |path| File::create_new(path)).map(Self::Named)
    }

    fn as_file(&self) -> &File {
        match self {
            #[cfg(target_os = "linux")]
            Self::Anonymous(file, _) => file,
            Self::Named(file) => file.as_file(),
        }
    }

    fn into_named_file(self) -> io::Result<NamedTempFile> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Anonymous(file, directory) => {
                use std::os::fd::AsRawFd;

                use rustix::fs::{AtFlags, CWD, linkat};
                let descriptor_path = format!("/proc/self/fd/{}", file.as_raw_fd());
                create_temporary_file(&directory, |path| {
                    linkat(CWD, &descriptor_path, CWD, path, AtFlags::SYMLINK_FOLLOW)?;
                    file.try_clone()
                })
            }
            Self::Named(file) => Ok(file),
        }
    }
}

/// Calls `create_file` with an unused name in `directory`, and returns the file.
fn create_temporary_file(
    directory: &Path,
    create_file: impl FnMut(&Path) -> io::Result<File>,
) -> io::Result<NamedTempFile> {
    tempfile::Builder::new().prefix(".chaincrf-").suffix(".tmp").make_in(directory, create_file)
}

/// A writer that starts writeback periodically, so that the final sync has few dirty pages to
/// flush.
struct WritebackWriter<'a> {
    file: &'a File,
    pending_bytes: usize,
}

impl Write for WritebackWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        const WRITEBACK_INTERVAL_BYTES: usize = 8 << 20;
        let written_bytes = self.file.write(bytes)?;
        self.pending_bytes += written_bytes;
        if self.pending_bytes >= WRITEBACK_INTERVAL_BYTES {
            self.pending_bytes = 0;
            #[cfg(target_os = "linux")]
            // SAFETY: the call takes no pointer, and the descriptor is open. It is only a hint.
            unsafe {
                let descriptor = std::os::fd::AsRawFd::as_raw_fd(self.file);
                libc::sync_file_range(descriptor, 0, 0, libc::SYNC_FILE_RANGE_WRITE);
            }
        }
        Ok(written_bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
