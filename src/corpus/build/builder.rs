//! Builds a training corpus from files or from memory.
//!
//! Each worker thread takes the next block and expands it with thread-local attribute ids. The
//! encoded blocks are concatenated in input order. Finally the workers' attribute counters are
//! merged to assign the final ids, which are written in place so that only one copy of the corpus
//! exists. Under a [`MemoryLimit`], the concatenated blocks and each worker's counters are spilled
//! to temporary files when they grow large.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use encoding_rs::{Encoding, UTF_8};
use rayon::prelude::*;

use super::attribute_counter::{AttributeCounter, merge_counters};
use super::column_kinds::{SAMPLE_TOKENS, detect_column_kinds};
use super::concatenation::{ConcatenatedBlocks, ReorderQueue, remap_block_ids};
use super::corpus::Corpus;
use super::dense_attributes::move_dense_attributes_first;
use super::external_merge::SpilledCounters;
use super::spill_buffer::SequenceSpillBuffer;
use super::worker::{CounterSpillStore, EncodedBlock, Worker};
use crate::corpus::features::encoder::make_no_sequences_error;
use crate::corpus::reader::RowFormat;
use crate::corpus::reader::conllu::reject_absent_misc_key;
use crate::corpus::storage::dictionary::Interner;
use crate::corpus::storage::sequences::{EDGES, NODES};
use crate::corpus::storage::short_string::ShortStringMap;
use crate::corpus::{
    Batch, Block, Dialect, Dictionary, Format, Lexicon, ReadOptions, Reader, Rows, Schema,
    Sequences, Template, Vocabulary,
};
use crate::support::error::{Diagnostic, format_count};
use crate::support::memory;
use crate::support::parallel::map_tasks;
use crate::support::sync::lock_ignoring_poison;
use crate::{Error, MemoryLimit, Parameter, Result};

/// Minimum input size per worker, since every worker regenerates the common attributes.
const MIN_INPUT_BYTES_PER_WORKER: usize = 256 << 10;

/// Minimum memory per worker, if there are more than two.
const MIN_MEMORY_BYTES_PER_WORKER: usize = 32 << 20;

/// A worker's counters and its expansion cache may each use its share of the memory limit divided
/// by this. The remainder covers reallocation peaks and the sequences.
const COUNTER_MEMORY_DIVISOR: usize = 6;

/// A block's size times the number of template lines is at most the memory limit divided by this.
/// A token of 8 bytes adds up to 80 bytes of counters for each line.
const BLOCK_MEMORY_DIVISOR: usize = 128;

/// The memory that counting and caching a new attribute takes, in addition to its name.
const NEW_ATTRIBUTE_BYTES: usize = 128;

/// The approximate size of an encoded block.
const ENCODED_BLOCK_BYTES: usize = 2 << 20;

/// Builds a [`Corpus`] from sequences in memory. Names may contain any bytes, and sequences may be
/// empty. A rejected sequence does not affect the others.
pub struct CorpusBuilder {
    min_count: usize,
    pub(crate) template: Option<Template>,
    lexicons: Vec<Lexicon>,
    pub(crate) schema: Schema,
    /// Whether `template` and `schema` have been initialised from the first token.
    is_schema_initialised: bool,
    workers: Vec<Worker>,
    concatenated: ConcatenatedBlocks,
    encoded: EncodedBlock,
    memory_limit: MemoryLimit,
    /// The size in bytes above which a worker spills its counters.
    counter_limit_bytes: usize,
    spill_store: CounterSpillStore,
    /// The approximate size of the sequences that were pushed from memory.
    pushed_bytes: usize,
}

impl CorpusBuilder {
    /// Creates a builder that uses `template`, `lexicons`, `min_count` and `lenient` from `options`. Without a
    /// template, token rows use the built-in one, which is selected by the first push.
    pub fn new(options: &ReadOptions) -> Self {
        Self::with_memory_limit(options, &MemoryLimit::unlimited())
    }

    pub(super) fn with_memory_limit(options: &ReadOptions, memory_limit: &MemoryLimit) -> Self {
        let ReadOptions { lenient, isolated, partial_labels, .. } = *options;
        let encoding =
            options.encoding.as_ref().and_then(|label| Encoding::for_label(label.as_bytes()));
        let encoding = encoding.filter(|&it| it != UTF_8).map(|it| it.name().into());
        let is_native = options.template.iter().all(|it| it.get_dialect() == Dialect::Native);
        let is_normalised = is_native && !lenient && !options.skip_normalisation;
        Self {
            min_count: options.min_count,
            template: options.template.clone(),
            lexicons: options.lexicons.clone(),
            schema: Schema {
                lenient,
                isolated,
                partial_labels,
                encoding,
                min_count: (options.min_count > 1).then_some(options.min_count),
                tokenizer: options.tokenizer,
                is_normalised,
                ..Schema::default()
            },
            is_schema_initialised: false,
            workers: Vec::new(),
            concatenated: ConcatenatedBlocks {
                sequences: SequenceSpillBuffer::new(memory_limit),
                labels: Interner::default(),
                label_ids_by_nfc: is_normalised.then(BTreeMap::new),
                label_cache: ShortStringMap::default(),
                block_layouts: Vec::new(),
            },
            encoded: EncodedBlock::default(),
            memory_limit: memory_limit.clone(),
            counter_limit_bytes: usize::MAX,
            pushed_bytes: 0,
            spill_store: CounterSpillStore {
                by_kind: [SpilledCounters::new(memory_limit), SpilledCounters::new(memory_limit)],
                counter_count: 0,
            },
        }
    }

    /// Adds a sequence whose tokens are rows of columns, without the label.
    pub fn push_rows<R>(
        &mut self,
        rows: impl IntoIterator<Item = R>,
        labels: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<()>
    where
        R: IntoIterator<Item: AsRef<[u8]>>,
    {
        self.push_with(|batch| batch.push_rows(rows).and_then(|()| batch.set_labels(labels)))
    }

    /// Adds a sequence whose tokens are lists of attributes with their values.
    pub fn push_items<I, K>(
        &mut self,
        items: impl IntoIterator<Item = I>,
        labels: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<()>
    where
        I: IntoIterator<Item = (K, f32)>,
        K: AsRef<[u8]>,
    {
        self.push_with(|batch| batch.push_items(items).and_then(|()| batch.set_labels(labels)))
    }

    /// Adds the sequences that `fill` pushes onto an empty batch. `fill` can also set their weights
    /// and label sets.
    pub fn push_with(&mut self, fill: impl FnOnce(&mut Batch) -> Result<()>) -> Result<()> {
        let mut encoded = std::mem::take(&mut self.encoded);
        encoded.batch.clear();
        encoded.batch.first_sequence_index = self.concatenated.sequences.len();
        let result = fill(&mut encoded.batch).and_then(|()| self.push_batch(&mut encoded));
        self.encoded = encoded;
        result
    }

    fn push_batch(&mut self, encoded: &mut EncodedBlock) -> Result<()> {
        let batch = &encoded.batch;
        if batch.get_token_count() == 0 {
            let starts = vec![0; batch.len() + 1].into();
            return self
                .concatenated
                .sequences
                .append(&Sequences { starts, ..Sequences::default() });
        }
        if !self.is_schema_initialised {
            let column_count = batch.iter_columns(0).len();
            match batch.has_items {
                true => self.initialise_schema(Format::Items, 0, None, &[])?,
                false => self.initialise_schema(
                    Format::Columns,
                    column_count,
                    None,
                    std::slice::from_ref(batch),
                )?,
            }
        }
        let column_count = self.schema.column_count;
        if self.template.is_some() && !batch.has_items && !self.schema.lenient {
            let mismatched_token = (0..batch.get_token_count())
                .find(|&token| batch.iter_columns(token).len() != column_count);
            if let Some(token) = mismatched_token {
                let found = format_count(batch.iter_columns(token).len(), "column");
                let message = format!("found {found}, but earlier tokens have {column_count}");
                return Err(batch
                    .make_token_error(token, Diagnostic::new(message, "add the missing columns")));
            }
        }
        self.add_workers(1);
        let line_count =
            self.template.as_ref().map_or(0, |template| template.get_parsed_lines().len());
        let attribute_count = batch.fields.len() + line_count * batch.get_token_count();
        // A long sequence repeats most of its attributes, so only their ids are counted in full.
        let new_name_bytes =
            NEW_ATTRIBUTE_BYTES * attribute_count.min(1 << 20) + 2 * batch.text.len();
        let id_bytes =
            16 * (attribute_count + batch.indexed.indices.len() + 2 * batch.get_token_count());
        self.check_growth_memory(new_name_bytes + id_bytes)?;
        self.pushed_bytes += id_bytes / 2;
        self.workers[0].expand_and_count(self.concatenated.block_layouts.len(), encoded)?;
        self.concatenated.append(0, encoded)
    }

    /// Checks that the counters and the sequences pushed from memory can be reallocated, and that
    /// `additional_bytes` more can be allocated.
    fn check_growth_memory(&self, additional_bytes: usize) -> Result<()> {
        let counters = self.workers.iter().flat_map(|worker| &worker.counters);
        let counter_bytes: usize = counters.map(AttributeCounter::get_resident_bytes).sum();
        memory::check_available_memory(2 * counter_bytes + self.pushed_bytes + additional_bytes)
    }

    /// Initialises the template and the schema for data with `column_count` input columns, which
    /// starts with `first_batches`.
    fn initialise_schema(
        &mut self,
        format: Format,
        mut column_count: usize,
        label_column: Option<usize>,
        first_batches: &[Batch],
    ) -> Result<()> {
        if format.is_templated() {
            let template = match &self.template {
                Some(template) => template.clone(),
                None => Template::make_builtin_for(
                    &detect_column_kinds(first_batches, column_count),
                    &self.lexicons,
                )?,
            };
            let template = template.bind_lexicons(&self.lexicons)?;
            if format == Format::Conllu {
                column_count = template.get_column_count().max(1);
            }
            template.validate_columns(column_count, label_column)?;
            self.template = Some(template);
        } else if self.template.is_some() {
            return Err(Error::data("a template needs token rows, not attribute lists"));
        } else if !self.lexicons.is_empty() {
            let message = "a lexicon needs token rows, not attribute lists";
            return Err(Error::setting(Parameter::Lexicon, message));
        }
        (self.schema.format, self.schema.column_count, self.is_schema_initialised) =
            (format, column_count, true);
        Ok(())
    }

    /// Opens a training file. Its columns default to those of the first file.
    pub(super) fn open_reader(&self, path: &Path, options: &ReadOptions) -> Result<Reader> {
        let schema = self.is_schema_initialised.then(|| self.schema.clone());
        let inherited_schema = schema.or_else(|| options.inherited_schema.clone());
        Reader::open_labelled(path, &ReadOptions { inherited_schema, ..options.clone() })
    }

    /// Returns the first blocks of a file, after validating its format. If the built-in template is
    /// yet to be selected, they contain the tokens that determine it.
    pub(super) fn read_first_blocks(&mut self, reader: &mut Reader) -> Result<Vec<Block>> {
        let needs_sample = self.template.is_none() && reader.get_format().is_templated();
        let (mut blocks, mut batches, mut token_count) = (Vec::new(), Vec::new(), 0);
        while (blocks.is_empty() || needs_sample && token_count < SAMPLE_TOKENS)
            && let Some(block) = reader.next().transpose()?
        {
            if block.row_format.is_detected {
                if needs_sample {
                    let batch = batches.push_mut(Batch::default());
                    batch.parse(&block)?;
                    token_count += batch.get_token_count();
                }
                blocks.push(block);
            }
        }
        let first_block =
            blocks.first().ok_or_else(|| make_no_sequences_error(reader.get_path()))?;
        self.validate_row_format(&first_block.row_format, &batches)?;
        Ok(blocks)
    }

    /// Initialises the schema from the first file's `row_format`, and checks that later files match
    /// it.
    fn validate_row_format(
        &mut self,
        row_format: &RowFormat,
        first_batches: &[Batch],
    ) -> Result<()> {
        if !self.is_schema_initialised {
            row_format.update_schema(&mut self.schema);
            let label_column = (row_format.format == Format::Columns
                && row_format.selection.is_none())
            .then_some(row_format.input_column_count);
            return self.initialise_schema(
                row_format.format,
                row_format.input_column_count,
                label_column,
                first_batches,
            );
        }
        let Schema { format, column_count, lenient, .. } = self.schema;
        if row_format.format != format {
            return Err(Error::file(
                &row_format.path,
                "its format differs from that of the first file; use one format for all files",
            ));
        }
        let has_columns = matches!(format, Format::Columns | Format::Table | Format::Jsonl);
        if has_columns && row_format.input_column_count != column_count && !lenient {
            let found = format_count(row_format.input_column_count + 1, "column");
            let message =
                format!("its rows have {found}, but the first file's have {}", column_count + 1);
            return Err(Error::file(&row_format.path, message));
        }
        Ok(())
    }

    fn add_workers(&mut self, worker_count: usize) {
        while self.workers.len() < worker_count {
            let counter_id = self.spill_store.allocate_counter_id();
            self.workers.push(Worker::new(
                self.template.as_ref(),
                &self.schema,
                self.counter_limit_bytes,
                counter_id,
            ));
        }
    }

    pub(super) fn get_sequence_count(&self) -> usize {
        self.concatenated.sequences.len()
    }

    pub(super) fn read_file(&mut self, reader: &mut Reader) -> Result<()> {
        reader.limit_block_expansion(self.memory_limit.get_fraction_bytes(BLOCK_MEMORY_DIVISOR));
        let first_blocks = self.read_first_blocks(reader)?;
        let max_useful_workers = reader
            .source
            .get_size_bytes()
            .map_or(usize::MAX, |input_bytes| input_bytes.div_ceil(MIN_INPUT_BYTES_PER_WORKER));
        let thread_count = rayon::current_num_threads()
            .min(self.memory_limit.get_fraction_bytes(MIN_MEMORY_BYTES_PER_WORKER).max(2));
        self.counter_limit_bytes =
            self.memory_limit.get_fraction_bytes(COUNTER_MEMORY_DIVISOR * thread_count);
        self.add_workers(thread_count.min(max_useful_workers));
        let (initial_sequence_count, first_block_index) =
            (self.concatenated.sequences.len(), self.concatenated.block_layouts.len());
        let blocks = Mutex::new(
            (first_block_index..).zip(first_blocks.into_iter().map(Ok).chain(&mut *reader)),
        );
        let Self {
            template, schema, workers, concatenated, spill_store, counter_limit_bytes, ..
        } = self;
        let max_backlog = (*counter_limit_bytes / ENCODED_BLOCK_BYTES).clamp(1, 64) * workers.len();
        let queue = Mutex::new(ReorderQueue {
            concatenated,
            pending: BTreeMap::new(),
            free_buffers: Vec::new(),
            error: None,
            is_backlogged: false,
        });
        let (spill_store, is_input_exhausted) = (Mutex::new(spill_store), AtomicBool::new(false));
        let run_worker = |worker: &mut Worker| {
            let mut available = lock_ignoring_poison(&queue).acquire_buffers(max_backlog);
            while let Some(mut encoded) = available {
                let Some((block_index, block)) = lock_ignoring_poison(&blocks).next() else {
                    is_input_exhausted.store(true, Ordering::Relaxed);
                    break;
                };
                let result =
                    block.and_then(|block| worker.encode_block(block_index, &block, &mut encoded));
                lock_ignoring_poison(&queue)
                    .submit_block(block_index, result.map(|()| (worker.counter_id, encoded)));
                if worker.counters.iter().map(AttributeCounter::get_resident_bytes).sum::<usize>()
                    > *counter_limit_bytes
                {
                    let counter_id = lock_ignoring_poison(&spill_store).allocate_counter_id();
                    let new_worker =
                        Worker::new(template.as_ref(), schema, *counter_limit_bytes, counter_id);
                    std::mem::replace(worker, new_worker).spill_counters(&spill_store)?;
                }
                available = lock_ignoring_poison(&queue).acquire_buffers(max_backlog);
            }
            Ok(())
        };
        // A round ends early if one worker is so slow that the reorder queue exceeds `max_backlog`.
        while !is_input_exhausted.load(Ordering::Relaxed) {
            let result: Result<()> =
                workers.par_iter_mut().with_max_len(1).try_for_each(run_worker);
            lock_ignoring_poison(&queue).error.take().map_or(result, Err)?;
            lock_ignoring_poison(&queue).is_backlogged = false;
        }
        drop((queue, blocks));
        if self.concatenated.sequences.len() == initial_sequence_count {
            return Err(make_no_sequences_error(reader.get_path()));
        }
        Ok(())
    }

    /// Assigns the final attribute ids and returns the corpus. Fails if there is no token, no
    /// label, no sequence weight above 0, or no attribute that occurs `min_count` times.
    pub fn finish(self) -> Result<Corpus> {
        if self.pushed_bytes > 0 {
            self.check_growth_memory(0)?;
        }
        let Self {
            min_count,
            template,
            schema,
            mut workers,
            concatenated,
            memory_limit,
            mut spill_store,
            ..
        } = self;
        let ConcatenatedBlocks { sequences, labels, block_layouts, .. } = concatenated;
        let mut sequences = sequences.finish()?;
        if sequences.get_token_count() == 0 {
            return Err(Error::data("the corpus contains no sequences"));
        }
        if labels.as_strings().len() == 0 {
            return Err(Error::data("no token has a label"));
        }
        reject_absent_misc_key(&schema, labels.as_strings().iter())?;
        if (0..sequences.len()).all(|sequence| {
            sequences.get_weight(sequence) == 0.0 || sequences.get_token_range(sequence).is_empty()
        }) {
            return Err(Error::data(
                "every sequence has a weight of 0, so there is nothing to train on",
            ));
        }
        let has_attributes = |sequences: &Sequences| {
            std::iter::once(&sequences.nodes)
                .chain(&sequences.edges)
                .any(|rows| !rows.ids.is_empty())
        };
        let had_attributes = has_attributes(&sequences);
        if !spill_store.by_kind[NODES].is_empty() {
            let spill_store = Mutex::new(&mut spill_store);
            workers.par_drain(..).try_for_each(|worker| worker.spill_counters(&spill_store))?;
        }
        let [spilled_nodes, spilled_edges] = spill_store.by_kind;
        let (node_counters, edge_counters): (Vec<_>, Vec<_>) =
            map_tasks(workers, |worker| worker.counters.into()).into_iter().unzip::<_, _, _, _>();
        // Return the dropped expanders' memory to the OS, to lower the peak usage of the merge.
        memory::release_free_memory();
        let assign_final_ids = |counters, spilled: SpilledCounters, rows: &mut Rows, kind| {
            let remap_ids =
                |id_maps: &[&[u32]]| remap_block_ids(rows, &block_layouts, kind, id_maps);
            let names = match spilled.is_empty() {
                true => merge_counters(counters, min_count, remap_ids)?,
                false => spilled.merge(min_count, &memory_limit, remap_ids)?,
            };
            if min_count > 1 {
                rows.drop_unknown();
            }
            rows.values.take_if(|values| values.iter().all(|&value| value == 1.0));
            move_dense_attributes_first(rows);
            rows.ids.shrink_to_fit();
            Ok(names)
        };
        let nodes = assign_final_ids(node_counters, spilled_nodes, &mut sequences.nodes, NODES)?;
        let edges = sequences
            .edges
            .as_mut()
            .map(|rows| assign_final_ids(edge_counters, spilled_edges, rows, EDGES));
        let edges = edges.transpose()?.unwrap_or_default();
        sequences.edges.take_if(|_| edges.is_empty());
        if had_attributes && !has_attributes(&sequences) {
            let message =
                format!("no attribute occurs {min_count} times, so there is nothing to train on");
            return Err(Error::setting(Parameter::MinCount, message));
        }
        let labels = Dictionary::from_distinct(labels.into_strings());
        memory::release_free_memory();
        Ok(Corpus { sequences, vocabulary: Vocabulary { labels, nodes, edges, template, schema } })
    }
}
