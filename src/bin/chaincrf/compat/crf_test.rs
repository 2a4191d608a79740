//! `crf_test`

use std::io::{self, Write};
use std::path::PathBuf;

use chaincrf::corpus::{Format, Gold};
use chaincrf::decode::{Printer, Request, Sink, TaggedSequence, Tagger};
use chaincrf::model::Model;

use super::io::{
    OutputDestination, make_read_options, tag_file, write_all_marginals, write_fixed_point,
    write_parts,
};
use super::start_tool_thread_pool;
use crate::error::{CliError, CliResult};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The model file
    #[arg(short, long, value_name = "FILE")]
    model: PathBuf,
    /// Print the best N paths, with their ranks and probabilities
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    nbest: usize,
    /// Verbosity: 1 adds the probabilities of the path and its labels; 2 adds those of all labels
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    verbose: u32,
    /// Multiply every weight by X
    #[arg(short, long, value_name = "X", default_value_t = 1.0)]
    cost_factor: f32,
    /// The output file [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The input files [default: standard input]
    #[arg(default_value = "-", hide_default_value = true)]
    files: Vec<PathBuf>,
}

pub fn run_command(args: &Args) -> CliResult {
    if !(args.cost_factor > 0.0 && args.cost_factor.is_finite()) {
        let message =
            format!("found {}; expected a finite number greater than 0", args.cost_factor);
        return Err(CliError::from_invalid_flag("cost-factor", message));
    }
    let output =
        OutputDestination::new(args.output.as_ref(), args.files.iter().chain([&args.model]))?;
    start_tool_thread_pool(0)?;
    let mut model = Model::open(&args.model)?;
    if args.cost_factor != 1.0 {
        let weights =
            Vec::from_iter(model.get_weights().iter().map(|weight| weight * args.cost_factor));
        model = Model::new(
            model.get_vocabulary(),
            model.get_layout(),
            &weights,
            model.get_settings().clone(),
        )?;
    }
    let (tagger, options) =
        (Tagger::new(&model)?, make_read_options(Format::Columns, Gold::Ignored));
    let request = Request {
        paths: args.nbest.max(1),
        probabilities: args.nbest > 0,
        marginals: args.verbose > 0,
        ..Request::default()
    };
    output.write(|writer| {
        args.files.iter().try_for_each(|path| {
            tag_file(&tagger, path, &options, &request, args, writer).map(drop)
        })
    })
}

impl Printer for &Args {
    fn print_sequence(
        &mut self,
        tagged: &TaggedSequence<'_>,
        writer: &mut Sink<'_>,
    ) -> io::Result<()> {
        for (rank, path) in tagged.decoded.paths().enumerate() {
            if let Some(probability) = path.probability {
                if self.nbest > 0 {
                    write!(writer, "# {rank}")?
                } else {
                    writer.write_all(b"#")?
                }
                write_fixed_point(writer, b" ", probability)?;
                writer.write_all(b"\n")?;
            }
            for (token_index, &label) in path.labels.iter().enumerate() {
                tagged
                    .get_columns(token_index)
                    .try_for_each(|column| write_parts(writer, [column, b"\t"]))?;
                writer.write_all(tagged.get_label_name(label))?;
                if self.verbose >= 1 {
                    write_fixed_point(
                        writer,
                        b"/",
                        tagged.decoded.get_marginals(token_index)[label as usize],
                    )?;
                }
                if self.verbose >= 2 {
                    write_all_marginals(writer, tagged, token_index, b"/")?;
                }
                writer.write_all(b"\n")?;
            }
            writer.write_all(b"\n")?;
        }
        Ok(())
    }
}
