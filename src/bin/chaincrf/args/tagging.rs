//! The flags and functions that `tag` and `eval` share.

use std::io;
use std::path::{Path, PathBuf};

use chaincrf::backend::Scalar;
use chaincrf::corpus::Reader;
use chaincrf::decode::{OUTPUT_PATH, Printer, Request, Tagger};
use chaincrf::model::Model;
use chaincrf::{Error, OutputFile};

use super::compute::{BackendName, ComputeArgs};
use super::reader::ReaderArgs;
use crate::error::{CliError, CliResult};

#[derive(Debug, clap::Args)]
pub struct TaggingArgs {
    /// The input file; `-` or no file reads standard input
    #[arg(value_name = "FILE", default_value = "-", hide_default_value = true)]
    pub input: PathBuf,
    /// The model file
    #[arg(short, long, value_name = "MODEL")]
    pub model: PathBuf,
    /// Use posterior decoding: rank labels by marginal probability, instead of paths by score
    #[arg(long)]
    pub posterior: bool,
    /// Constrain decoding to spans that are valid in this scheme [default: as the model was
    /// trained]
    #[arg(long, value_name = "NAME", value_parser = ["bio", "bioes", "bmes", "grobid", "none"])]
    scheme: Option<String>,
    #[command(flatten)]
    pub reader_args: ReaderArgs,
    #[command(flatten)]
    compute_args: ComputeArgs,
}

impl TaggingArgs {
    /// Validates standard output, starts the thread pool, and opens the model.
    pub fn open_tagger(&self) -> CliResult<Tagger> {
        OutputFile::from_stdout([&self.input, &self.model])?;
        self.compute_args.initialise_threads()?;
        if self.compute_args.device.is_some() && self.compute_args.backend == BackendName::Auto {
            return Err(CliError::from_invalid_flag(
                "device",
                "tagging uses a GPU only with --backend gpu",
            ));
        }
        let open_on_cpu = || {
            let model = Model::open(&self.model)?;
            match self.scheme.as_deref() {
                None => Tagger::new(&model),
                Some("none") => Tagger::with_scheme(&model, None),
                Some(name) => Tagger::with_scheme(&model, Some(name.parse()?)),
            }
        };
        Ok(match self.compute_args.backend {
            BackendName::Auto | BackendName::Cpu => open_on_cpu(),
            BackendName::Scalar => open_on_cpu()?.with_backend(Scalar),
            #[cfg(feature = "gpu")]
            BackendName::Gpu => {
                use chaincrf::backend::gpu::{Gpu, Options};
                let options = Options {
                    device: self.compute_args.device,
                    allow_software: true,
                    ..Options::default()
                };
                let (gpu, tagger) = rayon::join(|| Gpu::open(&options), open_on_cpu);
                tagger?.with_backend(gpu?)
            }
            #[cfg(not(feature = "gpu"))]
            BackendName::Gpu => {
                Err(Error::Device("this build has no GPU backend; enable the `gpu` feature".into()))
            }
        }?)
    }
}

/// Tags every sequence of `reader`, and prints the results to standard output. Returns the workers'
/// clones of `printer`.
pub fn tag_to_stdout<P: Printer>(
    tagger: &Tagger,
    reader: Reader,
    request: &Request,
    printer: P,
) -> CliResult<Vec<P>> {
    tagger.stream(reader, request, printer, io::stdout()).map_err(convert_stream_error)
}

/// Maps a tagging stream's write error to [`CliError::Output`], and any other error as usual.
pub fn convert_stream_error(error: Error) -> CliError {
    match error {
        Error::Io { path, source } if path == Path::new(OUTPUT_PATH) => CliError::Output(source),
        error => error.into(),
    }
}
