//! `chaincrf inspect`

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use chaincrf::OutputFile;
use chaincrf::corpus::{Batch, Dictionary, LineLayout};
use chaincrf::decode::{Request, ScoreTerm, TaggedSequence, Tagger, Weight, find_largest_weights};
use chaincrf::model::Model;
use serde_json::{Map, Value, json};

use crate::args::reader::ReaderArgs;
use crate::error::{CliError, CliResult};
use crate::table::{Table, format_value};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The model file
    #[arg(value_name = "MODEL")]
    model: PathBuf,
    /// The number of weights of each kind to list
    #[arg(long, value_name = "N", default_value = "20")]
    top: usize,
    /// List only the weights that score this label
    #[arg(long, value_name = "LABEL", conflicts_with = "explain")]
    label: Option<String>,
    /// List only the weights of attributes that contain this text
    #[arg(long, value_name = "TEXT", conflicts_with = "explain")]
    attribute: Option<String>,
    /// Explain the predicted labels of one sequence in this file; `-` is standard input
    #[arg(long, value_name = "FILE")]
    explain: Option<PathBuf>,
    /// The sequence to explain, counted from 1 [default: 1]
    #[arg(long, value_name = "N", requires = "explain", value_parser = clap::value_parser!(u64).range(1..))]
    sequence: Option<u64>,
    /// The token of that sequence to explain, counted from 1 [default: all]
    #[arg(long, value_name = "N", requires = "explain", value_parser = clap::value_parser!(u32).range(1..))]
    token: Option<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reader_args: ReaderArgs,
}

pub fn run_command(args: &Args) -> CliResult {
    if let (Some(flag), None) = (args.reader_args.find_first_given_flag(), &args.explain) {
        return Err(CliError::from_invalid_flag(
            flag,
            "applies only to the file of --explain, which is not given",
        ));
    }
    OutputFile::from_stdout(args.explain.iter().chain([&args.model]))?;
    let (model, mut writer) = (Model::open(&args.model)?, io::BufWriter::new(io::stdout().lock()));
    match &args.explain {
        Some(path) => explain_file(args, &Tagger::new(&model)?, path, &mut writer)?,
        None => print_model_summary(args, &model, &mut writer)?,
    }
    Ok(writer.flush()?)
}

fn bytes_to_json(bytes: &[u8]) -> Value {
    chaincrf::eval::format_name(bytes).into()
}

fn get_name_as_json(dictionary: &Dictionary, id: usize) -> Value {
    bytes_to_json(dictionary.get(id as u32))
}

fn summarise_model(model: &Model) -> Vec<(&'static str, Value)> {
    let (vocabulary, settings) = (model.get_vocabulary(), model.get_settings());
    let lexicons = vocabulary.template.iter().flat_map(|template| template.get_lexicons());
    vec![
        ("kind", json!(model.get_layout().get_kind())),
        ("labels", vocabulary.labels.iter().map(bytes_to_json).collect()),
        ("attributes", vocabulary.nodes.len().into()),
        ("edge_attributes", vocabulary.edges.len().into()),
        (
            "nonzero_weights",
            model.get_weights().iter().filter(|&&weight| weight != 0.0).count().into(),
        ),
        ("scheme", json!(settings.scheme)),
        ("space", json!(settings.space)),
        ("data", json!(vocabulary.schema)),
        ("training", settings.training.clone()),
        ("lexicons", lexicons.map(|it| (it.get_name(), it.get_phrase_count())).collect()),
        ("dialect", json!(vocabulary.template.as_ref().map(|template| template.get_dialect()))),
    ]
}

/// Returns `(JSON key, title, table)` for the `--top` weights of largest magnitude of each kind.
fn list_largest_weights(
    args: &Args,
    model: &Model,
) -> CliResult<[(&'static str, &'static str, Table); 4]> {
    let (vocabulary, layout, label_count) =
        (model.get_vocabulary(), model.get_layout(), model.get_layout().get_label_count());
    let make_unknown_label_error =
        |label| CliError::from_invalid_flag("label", format!("the model has no label {label:?}"));
    let find_label = |label: &String| {
        vocabulary
            .labels
            .find(label.as_bytes())
            .ok_or_else(|| make_unknown_label_error(label.clone()))
    };
    let label = args.label.as_ref().map(find_label).transpose()?.map(|label| label as usize);
    let attribute_finder = args.attribute.as_ref().map(memchr::memmem::Finder::new);
    let boundary_names = Dictionary::from_iter(["start", "end"]);
    let make_table = |table: &chaincrf::model::Table,
                      row_names: Option<&Dictionary>,
                      columns: &'static [&str]| {
        let has_label_pairs = columns.contains(&"from");
        let get_label_ids = |weight: &Weight| {
            has_label_pairs
                .then_some(weight.cell / label_count)
                .into_iter()
                .chain([weight.cell % label_count])
        };
        let get_attribute = |weight: &Weight| {
            row_names
                .filter(|_| columns[0] == "attribute")
                .map(|names| names.get(weight.row as u32))
        };
        let matches_filters = |weight: &Weight| {
            label.is_none_or(|label| get_label_ids(weight).any(|id| id == label))
                && attribute_finder.as_ref().is_none_or(|finder| {
                    get_attribute(weight).is_some_and(|name| finder.find(name).is_some())
                })
        };
        let make_row = |weight: &Weight| {
            let row_name = row_names.map(|names| get_name_as_json(names, weight.row)).into_iter();
            row_name
                .chain(get_label_ids(weight).map(|id| get_name_as_json(&vocabulary.labels, id)))
                .chain([weight.value.into()])
                .collect()
        };
        Table {
            columns,
            rows: find_largest_weights(table, model.get_weights(), args.top, matches_filters)
                .iter()
                .map(make_row)
                .collect(),
        }
    };
    let nodes = make_table(
        layout.get_node_table(),
        Some(&vocabulary.nodes),
        &["attribute", "label", "weight"],
    );
    let edges = make_table(
        layout.get_edge_table(),
        Some(&vocabulary.edges),
        &["attribute", "from", "to", "weight"],
    );
    let transitions = make_table(layout.get_transition_table(), None, &["from", "to", "weight"]);
    let boundaries = make_table(
        layout.get_boundary_table(),
        Some(&boundary_names),
        &["place", "label", "weight"],
    );
    Ok([
        ("weights", "Strongest weights", nodes),
        ("edge_weights", "Strongest weights of edge attributes", edges),
        ("transitions", "Strongest transitions", transitions),
        ("boundaries", "Strongest start and end weights", boundaries),
    ])
}

fn print_model_summary(args: &Args, model: &Model, writer: &mut impl Write) -> CliResult {
    let template = model
        .get_vocabulary()
        .template
        .iter()
        .flat_map(|template| template.iter_lines())
        .map(bytes_to_json);
    let tables = list_largest_weights(args, model)?;
    if args.json {
        let fields = summarise_model(model).into_iter().chain([("template", template.collect())]);
        let tables = tables.into_iter().map(|(key, _, table)| (key, table.into_json()));
        return Ok(writeln!(writer, "{}", Value::from_iter(fields.chain(tables)))?);
    }
    let format_entries = |object: &Map<_, _>| {
        Vec::from_iter(
            object.iter().map(|(key, value)| json!(format!("{key}={}", format_value(value)))),
        )
    };
    for (key, value) in summarise_model(model) {
        let entries = value.as_object().map(|object| format_entries(object).into());
        let count_prefix =
            value.as_array().map_or(String::new(), |items| format!("{}: ", items.len()));
        writeln!(
            writer,
            "{:17}{count_prefix}{}",
            key.replace('_', " "),
            format_value(&entries.unwrap_or(value))
        )?;
    }
    for (line_index, line) in template.enumerate() {
        writeln!(
            writer,
            "{:17}{}",
            if line_index == 0 { "template" } else { "" },
            format_value(&line)
        )?;
    }
    Ok(tables.iter().try_for_each(|(_, title, table)| table.write_text(title, writer))?)
}

fn explain_file(args: &Args, tagger: &Tagger, path: &Path, writer: &mut impl Write) -> CliResult {
    let (sequence_number, mut sequence_count, mut batch) =
        (args.sequence.unwrap_or(1), 0, Batch::default());
    let request = Request { marginals: true, ..Request::default() };
    for block in tagger.open_reader(path, &args.reader_args.to_read_options())? {
        batch.parse(&block?)?;
        if sequence_count + (batch.len() as u64) < sequence_number {
            sequence_count += batch.len() as u64;
            continue;
        }
        let write_results = tagger.decode(&batch, &request, |tagged| {
            sequence_count += 1;
            if sequence_count == sequence_number {
                explain_sequence(args, tagged, writer)
            } else {
                Ok(())
            }
        })?;
        return write_results.into_iter().collect();
    }
    let message =
        format!("sequence {sequence_number} is out of range; the file has only {sequence_count}");
    Err(CliError::from_invalid_flag("sequence", message))
}

fn explain_sequence(
    args: &Args,
    tagged: &TaggedSequence<'_>,
    writer: &mut impl Write,
) -> CliResult {
    let token_range = args
        .token
        .map_or(0..tagged.get_token_count(), |number| number as usize - 1..number as usize);
    for token_index in token_range {
        let make_range_error = || {
            let (token_number, token_count) = (token_index + 1, tagged.get_token_count());
            let message = format!(
                "token {token_number} is out of range; the sequence has only {token_count}"
            );
            CliError::from_invalid_flag("token", message)
        };
        let explanation = tagged.explain_token(token_index).ok_or_else(make_range_error)?;
        let [label, rival] =
            explanation.labels.map(|label| bytes_to_json(tagged.get_label_name(label)));
        let [probability, rival_probability] = explanation
            .labels
            .map(|label| tagged.decoded.get_marginals(token_index)[label as usize]);
        let make_row = |source: Value, scores: [f64; 2]| {
            let [label_score, rival_score] = scores;
            vec![label_score.into(), rival_score.into(), (label_score - rival_score).into(), source]
        };
        let sum_scores = |terms: &[ScoreTerm]| {
            [0, 1].map(|index| terms.iter().map(|term| term.scores[index]).sum())
        };
        let (listed_terms, omitted_terms) =
            explanation.terms.split_at(args.top.min(explanation.terms.len()));
        let mut rows = Vec::from_iter(listed_terms.iter().map(|term| {
            make_row(bytes_to_json(&tagged.describe_source(token_index, term.source)), term.scores)
        }));
        rows.extend((!omitted_terms.is_empty()).then(|| {
            make_row(format!("({} more)", omitted_terms.len()).into(), sum_scores(omitted_terms))
        }));
        let mut table = Table { columns: &["label", "rival", "lead", "source"], rows };
        let line = bytes_to_json(&match tagged.get_line_layout() {
            LineLayout::Record => Vec::from_iter(tagged.get_columns(token_index)).join(&b'\t'),
            _ => tagged.get_line(token_index).into(),
        });
        if args.json {
            let object = json!({
                "token": token_index + 1, "line": line, "label": label, "probability": probability,
                "rival": rival, "rival_probability": rival_probability, "terms": table.into_json(),
            });
            writeln!(writer, "{object}")?;
        } else {
            table.rows.push(make_row("(total)".into(), sum_scores(&explanation.terms)));
            let line = line.as_str().unwrap_or_default().replace('\t', " ").into();
            let [line, label, rival] = [line, label, rival].map(|value| format_value(&value));
            let title = format!(
                "Token {}: {line}\n  label {label} ({probability:.4}), \
                 rival {rival} ({rival_probability:.4})",
                token_index + 1
            );
            table.write_text(&title, writer)?;
        }
    }
    Ok(())
}
