//! The compiled corpus file format.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use bytemuck::Pod;
use serde::{Deserialize, Serialize};

use crate::corpus::reader::column_selection::ColumnNames;
use crate::corpus::{Corpus, Format, ReadOptions, Rows, Sequences, Vocabulary, VocabularyHeader};
use crate::support::container::{Container, Signature, Writer, map_file};
use crate::support::limits::{MAX_ATTRIBUTES, MAX_LABELS};
use crate::support::message::message;
use crate::{Array, Communicator, Error, MemoryLimit, Message, OutputFile, Parameter, Result};

const SIGNATURE: Signature = Signature { kind: "corpus", version: 2 };

/// The stored array name prefixes, in the order of [`Sequences::get_all_rows`].
const ROW_ARRAY_NAMES: [&str; 3] = ["node_rows", "edge_rows", "allowed"];

#[derive(Serialize, Deserialize)]
struct Header {
    vocabulary: VocabularyHeader,
    min_count: usize,
    partial_labels: bool,
    /// The columns as the options named them; the schema may name them differently.
    #[serde(default)]
    requested_columns: ColumnNames,
}

impl Corpus {
    /// Reads text as [`Self::read_with_memory_limit`] does, and writes the corpus to `output`,
    /// replacing any existing file. The bytes written depend on neither `memory_limit` nor the
    /// thread count.
    pub fn compile(
        paths: impl IntoIterator<Item: AsRef<Path>>,
        options: &ReadOptions,
        memory_limit: &MemoryLimit,
        output: &OutputFile,
    ) -> Result<Self> {
        let paths = Vec::from_iter(paths);
        if let Some(path) = paths.iter().map(AsRef::as_ref).find(|path| Self::is_compiled(path)) {
            return Err(Error::file(path, "the file is compiled already; `compile` expects text"));
        }
        let corpus = Self::read_with_memory_limit(paths, options, memory_limit)?;
        output.write(|writer| corpus.write(options, writer))?;
        Ok(corpus)
    }

    /// Returns whether `path` is a regular file with the compiled corpus signature. Never reads
    /// from a pipe.
    pub fn is_compiled(path: &Path) -> bool {
        let mut prefix = Vec::new();
        path != "-"
            && path.is_file()
            && File::open(path).and_then(|file| file.take(64).read_to_end(&mut prefix)).is_ok()
            && SIGNATURE.matches_kind(&prefix)
    }

    /// Memory-maps and validates a compiled corpus, and selects the shard for this rank of
    /// `communicator`. Each rank reads only its part of the file. Fails if `options` conflict with
    /// those that the corpus was compiled with.
    pub fn open(
        path: &Path,
        options: &ReadOptions,
        memory_limit: &MemoryLimit,
        communicator: Communicator,
    ) -> Result<Self> {
        let map = map_file(path).map_err(Error::io(path))?;
        let (file, header) =
            Container::open_distributed::<Header>(path, map, SIGNATURE, communicator)?;
        let mut vocabulary = Vocabulary::read(&file, header.vocabulary)?;
        vocabulary.schema.partial_labels = header.partial_labels;
        let make_mismatch_error = |parameter, difference: Message| {
            let prefix = format!("{} was compiled ", path.display());
            Err(Error::setting(parameter, message![prefix, difference, "; compile it again"]))
        };
        let stored_template = vocabulary.template.as_ref();
        if let Some(template) = &options.template
            && !stored_template.is_some_and(|stored| stored.has_same_lines(template))
        {
            return make_mismatch_error(Parameter::Template, "with another template".into());
        }
        for lexicon in &options.lexicons {
            let name = lexicon.get_name();
            if stored_template.and_then(|stored| stored.find_lexicon(name)) != Some(lexicon) {
                let difference = format!("without this version of the lexicon {name:?}");
                return make_mismatch_error(Parameter::Lexicon, difference.into());
            }
        }
        if options.min_count > 0 && options.min_count != header.min_count {
            return make_mismatch_error(
                Parameter::MinCount,
                message!["with ", Parameter::MinCount.with_value(header.min_count)],
            );
        }
        if options.partial_labels && !header.partial_labels {
            return make_mismatch_error(
                Parameter::PartialLabels,
                message!["without ", Parameter::PartialLabels],
            );
        }
        let (schema, given) = (&vocabulary.schema, ColumnNames::from_options(options));
        let mut selected = ColumnNames::from_schema(schema);
        selected.label.get_or_insert_with(|| match schema.format {
            Format::Conllu => "upos".into(),
            _ => schema.column_count.to_string(),
        });
        let [selected, requested, given] =
            [selected, header.requested_columns, given].map(|it| it.list_by_parameter());
        for (index, (parameter, names)) in given.iter().enumerate() {
            if !names.is_empty()
                && ![&selected, &requested].iter().any(|it| it[index].1.eq_ignore_ascii_case(names))
            {
                return make_mismatch_error(*parameter, "with other columns".into());
            }
        }
        if !options.label_names.is_empty() && options.label_names != schema.label_names {
            return make_mismatch_error(Parameter::LabelNames, "with other label names".into());
        }
        if options.comments && !schema.comments && schema.format != Format::Conllu {
            return make_mismatch_error(
                Parameter::Comments,
                message!["without ", Parameter::Comments],
            );
        }
        if options.tokenizer.is_some_and(|tokenizer| tokenizer != schema.get_tokenizer()) {
            return make_mismatch_error(Parameter::Tokenizer, "with another tokenizer".into());
        }

        let [nodes, edges, allowed] = ROW_ARRAY_NAMES.map(|name| read_rows(&file, name));
        let all_sequences = Sequences {
            starts: file.get_array("starts")?,
            nodes: nodes?.unwrap_or_default(),
            edges: edges?,
            labels: file.get_array("gold")?,
            allowed: allowed?,
            weights: read_optional_array(&file, "weights")?,
        };
        let Vocabulary { labels, nodes, edges, .. } = &vocabulary;
        if !(1..=MAX_LABELS).contains(&labels.len())
            || nodes.len().max(edges.len()) > MAX_ATTRIBUTES
        {
            return Err(file
                .make_corruption_error("the label count or the attribute count is out of range"));
        }
        let to_corruption_error = |error| {
            if let Error::Data(_) = error { file.make_corruption_error(error) } else { error }
        };
        let sequences =
            all_sequences.select_shard(communicator, memory_limit).map_err(to_corruption_error)?;
        sequences.validate(labels.len(), nodes.len(), edges.len()).map_err(to_corruption_error)?;
        Ok(Self { sequences, vocabulary })
    }

    fn write(&self, options: &ReadOptions, writer: &mut dyn Write) -> io::Result<()> {
        let (sequences, mut file) = (&self.sequences, Writer::new(writer, SIGNATURE)?);
        let vocabulary = self.vocabulary.write(&mut file)?;
        file.write_array("starts", &sequences.starts)?;
        file.write_array("gold", &sequences.labels)?;
        if let Some(weights) = &sequences.weights {
            file.write_array("weights", weights)?;
        }
        for (name, rows) in ROW_ARRAY_NAMES.into_iter().zip(sequences.get_all_rows()) {
            let Some(Rows { starts, ids, values }) = rows else { continue };
            file.write_array(&format!("{name}.starts"), starts)?;
            file.write_array(&format!("{name}.ids"), ids)?;
            if let Some(values) = values {
                file.write_array(&format!("{name}.values"), values)?;
            }
        }
        let (min_count, partial_labels) = (options.min_count.max(1), options.partial_labels);
        let requested_columns = ColumnNames::from_options(options);
        file.finish(&Header { vocabulary, min_count, partial_labels, requested_columns })
    }
}

fn read_optional_array<T: Pod>(file: &Container, name: &str) -> Result<Option<Array<T>>> {
    file.has_array(name).then(|| file.get_array(name)).transpose()
}

fn read_rows(file: &Container, name: &str) -> Result<Option<Rows>> {
    let Some(starts) = read_optional_array(file, &format!("{name}.starts"))? else {
        return Ok(None);
    };
    let (ids, values_name) = (file.get_array(&format!("{name}.ids"))?, format!("{name}.values"));
    Ok(Some(Rows { starts, ids, values: read_optional_array(file, &values_name)? }))
}
