//! `chaincrf tag`

mod json;
mod lines;

use std::io::{self, Write};

use chaincrf::corpus::{Format, ReadOptions};
use chaincrf::decode::{Forcing, Request, TaggedSequence};
use chaincrf::limits::MAX_PATHS;
use chaincrf::model::Model;
use serde::Serialize;

use self::json::JsonPrinter;
use self::lines::LinePrinter;
use crate::args::tagging::{TaggingArgs, tag_to_stdout};
use crate::error::{CliError, CliResult};
use crate::forced_labels::warn_about_unknown_labels;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print the labels without the input's lines
    #[arg(long, conflicts_with = "json")]
    labels_only: bool,
    /// Print one JSON object per sequence
    #[arg(long)]
    json: bool,
    /// Print each sequence's spans as JSON, with their offsets, text and probability [default: for
    /// running text, if the model was trained on character spans]
    #[arg(long, conflicts_with = "labels_only")]
    spans: bool,
    /// Print the best N paths
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_PATHS as i64))]
    nbest: Option<u32>,
    /// Print the probability of every label at every token
    #[arg(long)]
    marginals: bool,
    /// Print each path's score, and each token's contribution to it
    #[arg(long)]
    scores: bool,
    /// Constrain decoding to the input's labels; a label that is not in the model, such as `_`,
    /// leaves its token unconstrained
    #[arg(long)]
    force: bool,
    /// With --force, interpret the label `A|B` as either A or B [default: as the model was
    /// trained]
    #[arg(long, requires = "force")]
    partial_labels: bool,
    #[command(flatten)]
    tagging_args: TaggingArgs,
}

impl Args {
    /// Returns whether each path is preceded by a line with its rank, score and probability.
    fn has_headers(&self) -> bool {
        self.scores || self.nbest.is_some()
    }

    fn has_label_sets(&self, model: &Model) -> bool {
        self.force && (self.partial_labels || model.get_vocabulary().schema.partial_labels)
    }

    fn check_forced_labels(&self, tagged: &TaggedSequence<'_>) {
        if self.force {
            warn_about_unknown_labels(tagged, self.has_label_sets(tagged.model));
        }
    }
}

pub fn run_command(args: &Args) -> CliResult {
    let has_token_output = args.labels_only || args.marginals || args.has_headers();
    if args.spans && has_token_output && !args.json {
        let message = "add --json to combine it with --nbest, --marginals or --scores";
        return Err(CliError::from_invalid_flag("spans", message));
    }
    let (tagging_args, tagger) = (&args.tagging_args, args.tagging_args.open_tagger()?);
    if args.spans && tagger.get_label_names().iter().all(|name| name.parse::<i64>().is_ok()) {
        let message = "every label of the model is an integer, so span boundaries are unknown; \
                       train with --label-names, such as --label-names O,B-PER,I-PER";
        return Err(CliError::from_invalid_flag("spans", message));
    }
    let options = ReadOptions {
        partial_labels: args.has_label_sets(tagger.get_model()),
        ..tagging_args.reader_args.to_read_options()
    };
    let mut reader = tagger.open_reader(&tagging_args.input, &options)?;
    if args.force {
        reader.expect_forced_labels();
    }
    let defaults_to_spans = tagger.get_model().get_vocabulary().schema.has_character_spans
        && matches!(reader.get_format(), Format::Text | Format::Jsonl)
        && !args.json
        && !has_token_output;
    let request = Request {
        spans: args.spans || defaults_to_spans,
        paths: args.nbest.unwrap_or(1) as usize,
        posterior: tagging_args.posterior,
        forcing: if args.force { Forcing::Conditioned } else { Forcing::Free },
        scores: args.scores,
        probabilities: args.json || args.has_headers(),
        marginals: args.marginals,
    };
    if args.json || request.spans {
        let quote_label = |label: &String| serde_json::Value::from(&**label).to_string();
        let labels: Vec<_> = tagger.get_label_names().iter().map(quote_label).collect();
        tag_to_stdout(&tagger, reader, &request, JsonPrinter { args, labels: &labels })?;
    } else {
        tag_to_stdout(&tagger, reader, &request, LinePrinter::new(args, &tagger))?;
    }
    Ok(())
}

/// Writes `prefix`, then `value` as JSON. A number has its shortest representation that round-trips,
/// which may have an exponent.
fn write_value(writer: &mut impl Write, prefix: &str, value: impl Serialize) -> io::Result<()> {
    writer.write_all(prefix.as_bytes())?;
    Ok(serde_json::to_writer(writer, &value)?)
}
