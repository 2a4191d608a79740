//! `chaincrf convert`

use std::path::PathBuf;

use chaincrf::interop::{ModelFormat, export_model};
use chaincrf::model::Model;
use chaincrf::{Error, FileKind, OutputFile};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::error::CliResult;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A chaincrf, Wapiti, CRFsuite or CRF++ model
    #[arg(value_name = "MODEL")]
    model: PathBuf,
    /// The output path
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// The output format. Conversion fails if the target tool would predict different labels
    #[arg(long, value_name = "NAME", default_value = "chaincrf")]
    #[arg(value_parser = PossibleValuesParser::new(ModelFormat::NAMES.map(|(_, name)| name)).try_map(|name| name.parse::<ModelFormat>()))]
    to: ModelFormat,
}

pub fn run_command(args: &Args) -> CliResult {
    let output = OutputFile::new(&args.output, FileKind::Model, [&args.model])?;
    let model = Model::open(&args.model)?;
    let bytes = export_model(&model, args.to).map_err(|error| Error::file(&args.model, error))?;
    Ok(output.write(|writer| writer.write_all(&bytes))?)
}
