//! Output files. An existing file is replaced only by a complete file of its own kind.

mod kind;
mod paths;
mod replace;

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

pub use kind::FileKind;
pub(crate) use paths::resolve_symlinks;
use paths::{
    get_file_identity, get_parent_directory, is_descriptor_path, is_open_in_caller,
    read_optional_metadata,
};
use replace::{ContentsWriter, KeptFileError, StagedFile, fill_empty_file, replace_file};

use crate::{Error, Result};

/// An output path that was verified to be writable. Create it before a long computation and call
/// [`Self::write`] afterwards; no file is created in between.
#[derive(Debug, Clone)]
pub struct OutputFile {
    path: PathBuf,
    kind: FileKind,
}

impl OutputFile {
    /// The path that denotes standard output, or standard input among the inputs.
    pub const STDIO_PATH: &str = "-";

    /// Checks that `path` is writable, is not the same file as any of `inputs`, and does not
    /// contain a file of a kind other than `kind`. `-` denotes standard output as `path`, and
    /// standard input in `inputs`.
    pub fn new(
        path: impl AsRef<Path>,
        kind: FileKind,
        inputs: impl IntoIterator<Item: AsRef<Path>>,
    ) -> Result<Self> {
        let output = Self { path: path.as_ref().into(), kind };
        output.validate(&Vec::from_iter(inputs.into_iter().map(|path| path.as_ref().into())))?;
        Ok(output)
    }

    /// Returns standard output, after checking that it is not redirected to any of `inputs`.
    pub fn from_stdout(inputs: impl IntoIterator<Item: AsRef<Path>>) -> Result<Self> {
        Self::new(Self::STDIO_PATH, FileKind::Text, inputs)
    }

    fn validate(&self, inputs: &[PathBuf]) -> Result<()> {
        if inputs.iter().filter(|&input| input == Self::STDIO_PATH).count() > 1 {
            let message = "standard input can be read only once; give a path for the other inputs";
            return Err(Error::file("<stdin>".as_ref(), message));
        }
        let (path, identity) =
            (self.get_display_path(), get_file_identity(&self.path, io::stdout()));
        if identity.as_ref().is_some_and(|(is_regular, _)| *is_regular)
            && inputs.iter().any(|input| get_file_identity(input, io::stdin()) == identity)
        {
            return Err(Error::file(path, "the output is also an input; choose another path"));
        }
        if self.is_stdout() {
            return Ok(());
        }
        let metadata = read_optional_metadata(path).map_err(Error::io(path))?;
        let ends_with_separator = path.to_string_lossy().ends_with(std::path::is_separator);
        if ends_with_separator
            || path.file_name().is_none()
            || metadata.as_ref().is_some_and(Metadata::is_dir)
        {
            return Err(Error::file(path, "the output must be a file, not a directory"));
        }
        match metadata {
            None => StagedFile::create(get_parent_directory(&resolve_symlinks(path))).map(drop),
            // A rename would silently replace a read-only file, so check its permissions.
            Some(metadata) if metadata.is_file() => {
                OpenOptions::new().write(true).open(path).and_then(|_| self.check_kind())
            }
            Some(_) => Ok(()),
        }
        .map_err(|error| self.make_error(error))
    }

    /// Fails if the path has contents of another kind.
    fn check_kind(&self) -> io::Result<()> {
        if !self.has_contents() || self.is_appended_stream() {
            return Ok(());
        }
        let found = match FileKind::detect(&self.path)? {
            Some(kind) if kind == self.kind => return Ok(()),
            kind => kind.map_or("file of another format", FileKind::get_name),
        };
        let message = format!(
            "refusing to replace a {found} with a {}; choose another path, or delete the file",
            self.kind.get_name()
        );
        Err(io::Error::new(io::ErrorKind::AlreadyExists, message))
    }

    /// Returns whether this is a log on a descriptor such as `/dev/stderr`. It is appended to,
    /// since other writers may share it.
    fn is_appended_stream(&self) -> bool {
        self.kind == FileKind::Log && is_descriptor_path(&self.path)
    }

    fn make_error(&self, error: io::Error) -> Error {
        Error::io(self.get_display_path())(error)
    }

    /// Returns the path as passed to [`Self::new`].
    pub fn get_path(&self) -> &Path {
        &self.path
    }

    /// Returns the path as messages show it, with `<stdout>` for `-`.
    pub fn get_display_path(&self) -> &Path {
        if self.is_stdout() { "<stdout>".as_ref() } else { &self.path }
    }

    /// Returns whether the path is `-`.
    pub fn is_stdout(&self) -> bool {
        self.path == Path::new(Self::STDIO_PATH)
    }

    /// Returns whether the path is a regular file that is not empty.
    pub fn has_contents(&self) -> bool {
        !self.is_stdout() && is_nonempty_file(&self.path)
    }

    /// Returns whether `path` resolves to the same file, which need not exist yet.
    pub fn is_same_file(&self, path: &Path) -> bool {
        let canonicalise = |path: &Path| {
            let target = resolve_symlinks(path);
            Some(get_parent_directory(&target).canonicalize().ok()?.join(target.file_name()?))
        };
        match get_file_identity(&self.path, io::stdout()) {
            None => canonicalise(&self.path).is_some_and(|own| Some(own) == canonicalise(path)),
            identity => identity == get_file_identity(path, io::stdout()),
        }
    }

    /// Opens the output for incremental writes. An existing file is truncated unless `appends`.
    pub fn open_stream(&self, appends: bool) -> Result<Box<dyn Write + Send>> {
        if self.is_stdout() {
            return Ok(Box::new(io::stdout()));
        }
        let appends = appends || self.is_appended_stream();
        let mut options = File::options();
        options.create(true).write(true).append(appends).truncate(!appends);
        let file = self.check_kind().and_then(|()| options.open(&self.path));
        Ok(Box::new(file.map_err(|error| self.make_error(error))?))
    }

    /// Replaces the file with the output of `write_contents`. If that call fails, the old file is
    /// unchanged.
    ///
    /// The replacement is a rename, except that a file is written in place if it is empty, if the
    /// caller has it open for writing, or if it cannot be renamed over. A device or a pipe is
    /// written directly. For a symbolic link, the target is replaced.
    pub fn write(
        &self,
        write_contents: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
    ) -> Result<()> {
        let mut write_contents = Some(write_contents);
        let mut write_once = |writer: &mut (dyn Write + Send)| {
            write_contents.take().map_or(Ok(()), |write_contents| write_contents(writer))
        };
        self.write_file(&mut write_once).map_err(|error| self.make_error(error))
    }

    fn write_file(&self, write_contents: &mut ContentsWriter<'_>) -> io::Result<()> {
        let (path, write_buffered) = (&self.path, &mut |writer: &mut (dyn Write + Send)| {
            let mut buffered = BufWriter::new(writer);
            write_contents(&mut buffered).and_then(|()| buffered.flush())
        });
        if self.is_stdout() {
            return write_buffered(&mut io::stdout());
        }
        // The path may have changed since it was validated.
        self.check_kind()?;
        match read_optional_metadata(path)? {
            None => replace_file(&resolve_symlinks(path), None, false, write_buffered),
            Some(old) if !old.is_file() => {
                write_buffered(&mut OpenOptions::new().write(true).open(path)?)
            }
            Some(old) if is_descriptor_path(path) || is_open_in_caller(path) => match old.len() {
                0 => fill_empty_file(path, write_buffered),
                _ => replace_file(path, Some(&old), true, write_buffered),
            },
            // An empty file is usually a placeholder, which its creator may read through an open
            // descriptor. A checkpoint must be atomic, because a killed run resumes from it.
            Some(old) if old.len() == 0 && self.kind != FileKind::Checkpoint => {
                fill_empty_file(path, write_buffered)
            }
            Some(old) => replace_file(&resolve_symlinks(path), Some(&old), false, write_buffered),
        }
    }

    /// Like [`Self::write`], for a model that was just trained. Returns the path that it wrote.
    ///
    /// A model that `is_partial` never replaces another: it gets the first unused suffix of
    /// `.partial`, `.partial.2` and so on. If the write fails, the model is saved in the temporary
    /// directory, and the error names that file.
    pub fn write_trained_model(
        &self,
        is_partial: bool,
        write_contents: &dyn Fn(&mut (dyn Write + Send)) -> io::Result<()>,
    ) -> Result<PathBuf> {
        let mut output = self.clone();
        if is_partial && self.has_contents() {
            output.path = self.find_unused_partial_path();
        }
        let cause = match output.write_file(&mut |writer| write_contents(writer)) {
            Ok(()) => return Ok(output.path),
            Err(error) if error.get_ref().is_some_and(|inner| inner.is::<KeptFileError>()) => {
                return Err(output.make_error(error));
            }
            Err(error) => error,
        };
        let write_fallback_file = || {
            let mut file =
                tempfile::Builder::new().prefix("chaincrf-").suffix(".model").tempfile()?;
            fill_empty_file(file.path(), &mut |writer| {
                let mut buffered = BufWriter::new(writer);
                write_contents(&mut buffered).and_then(|()| buffered.flush())
            })?;
            file.disable_cleanup(true);
            io::Result::Ok(file.path().to_owned())
        };
        Err(output.make_error(match write_fallback_file() {
            Ok(kept_path) => KeptFileError { cause, kept_path }.into(),
            Err(_) => cause,
        }))
    }

    fn find_unused_partial_path(&self) -> PathBuf {
        let first_path = match is_descriptor_path(&self.path) {
            true => std::env::temp_dir().join("chaincrf.model.partial"),
            false => self.path.with_added_extension("partial"),
        };
        let numbered_paths =
            (2u64..).map(|number| first_path.with_added_extension(number.to_string()));
        std::iter::once(first_path.clone())
            .chain(numbered_paths)
            .find(|path| path.symlink_metadata().is_err())
            .expect("the sequence of paths is unbounded")
    }
}

/// Returns whether `path` is a regular file that is not empty.
pub(crate) fn is_nonempty_file(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0)
}
