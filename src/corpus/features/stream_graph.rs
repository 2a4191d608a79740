//! Template expansion.
//!
//! Formatting and hashing an attribute name costs far more than an array access, so it is done once
//! per distinct key, and keys are shared between template lines. A template is compiled to a graph
//! of streams, each of which assigns a small key id to every position of a sequence:
//!
//! ```text
//! field   the distinct texts of a column
//! mapped  the distinct results of a function of a field, computed once for each field id
//! lexicon the distinct tags that a lexicon gives to the tokens of a field
//! pair    the distinct (a[p], b[p + gap]) of two earlier streams
//! ```
//!
//! A template line reads one stream at an offset: `%x[-1,0]/%x[0,0]` and `%x[0,0]/%x[1,0]` read the
//! same pair stream at -1 and 0. For each new key of a stream, the attribute names of all its lines
//! are formatted and passed to the [`AttributeResolver`]. The resolver receives complete names, so
//! different keys that produce the same name get the same attribute id.

use std::ops::Range;

use foldhash::HashMap;

use super::resolver::AttributeResolver;
use super::stream::{Stream, StreamInput, TILE_TOKENS, collect_key_parts};
use super::values::ValueReader;
use crate::corpus::lexicon::Lexicon;
use crate::corpus::reader::batch::Token;
use crate::corpus::storage::dictionary::StringArena;
use crate::corpus::storage::sequences::{EDGES, NODES};
use crate::corpus::template::{Macro, Position};
use crate::corpus::{Batch, Rows, Sequences, Template};
use crate::support::error::{Diagnostic, format_count};
use crate::support::limits::MAX_EXPANDED_BYTES;
use crate::support::memory::check_sequence_memory;
use crate::{Error, Result};

/// A long sequence is expanded in windows of about this many attributes, so that the streams and
/// the names of their new keys take bounded memory.
const WINDOW_ATTRIBUTES: usize = 1 << 16;

/// The stream and offset from which one template line reads its attribute.
struct LineOutput {
    stream: usize,
    offset: isize,
    /// The index of the template line in the stream's `lines`.
    line_index: usize,
}

pub(super) struct StreamGraph {
    template: Template,
    streams: Vec<Stream>,
    outputs: [Vec<LineOutput>; 2],
    value_reader: Option<ValueReader>,
    /// The number of macros that read each column.
    macro_counts_by_column: HashMap<usize, usize>,
    /// The approximate size of the streams' caches.
    cache_bytes: usize,
    /// The number of tokens in a window, and the largest distance from a token that a stream reads.
    window_tokens: usize,
    context_tokens: usize,
    /// The text between the macros of every line.
    literals: StringArena,
    names: StringArena,
    resolved_ids: Vec<u32>,
    scratch: Vec<u8>,
}

impl StreamGraph {
    pub fn new(template: &Template) -> Self {
        let mut graph = Self {
            template: template.clone(),
            streams: Vec::new(),
            outputs: Default::default(),
            value_reader: ValueReader::from_template(template),
            macro_counts_by_column: HashMap::default(),
            cache_bytes: 0,
            window_tokens: 0,
            context_tokens: 0,
            literals: StringArena::default(),
            names: StringArena::default(),
            resolved_ids: Vec::new(),
            scratch: Vec::new(),
        };
        for line in template.get_parsed_lines() {
            for macro_call in &line.macros {
                *graph.macro_counts_by_column.entry(macro_call.column).or_default() += 1;
            }
            if line.has_kind == [false; 2] {
                continue;
            }
            let first_literal_id = graph.literals.len() as u32;
            line.literals.iter().for_each(|literal| graph.literals.push(literal));
            let mut combined = None;
            for macro_call in &line.macros {
                let (macro_stream, row) = graph.add_macro_streams(macro_call);
                combined = Some(match combined {
                    None => (macro_stream, row),
                    Some((left, first_row)) => (
                        graph.get_or_add_stream(StreamInput::Pair(
                            left,
                            macro_stream,
                            row - first_row,
                        )),
                        first_row,
                    ),
                });
            }
            let (stream, offset) =
                combined.unwrap_or_else(|| (graph.get_or_add_stream(StreamInput::Constant), 0));
            graph.streams[stream].extend_padding(offset, offset);
            for kind in [NODES, EDGES].into_iter().filter(|&kind| line.has_kind[kind]) {
                let lines = &mut graph.streams[stream].lines[kind];
                graph.outputs[kind].push(LineOutput { stream, offset, line_index: lines.len() });
                lines.push(first_literal_id);
            }
        }
        // Padding, so that the last literals also use the fixed-width copy.
        graph.literals.push(&[0; 16]);
        for index in (0..graph.streams.len()).rev() {
            let (earlier_streams, [stream, ..]) = graph.streams.split_at_mut(index) else {
                continue;
            };
            let (min_offset, max_offset) =
                (-(stream.left_padding as isize), stream.right_padding as isize);
            match stream.input {
                StreamInput::Mapped(field, _) => {
                    earlier_streams[field].extend_padding(min_offset, max_offset);
                }
                StreamInput::Pair(left, right, gap) => {
                    earlier_streams[left].extend_padding(min_offset, max_offset);
                    earlier_streams[right].extend_padding(min_offset + gap, max_offset + gap);
                }
                StreamInput::Field(_, None) | StreamInput::Lexicon(..) => {
                    let boundary_tokens = (min_offset..0)
                        .chain(1..=max_offset)
                        .map(|distance| template.get_dialect().format_boundary_token(distance));
                    stream.cached_ids =
                        boundary_tokens.map(|text| stream.texts.intern(text.as_bytes())).collect();
                }
                StreamInput::Field(..) | StreamInput::Constant => {}
            }
        }
        let paddings = graph.streams.iter().map(|it| it.left_padding.max(it.right_padding));
        let phrase_lengths = template.get_lexicons().iter().map(Lexicon::get_max_token_count);
        graph.context_tokens = paddings.max().unwrap_or(0) + phrase_lengths.max().unwrap_or(0);
        graph.window_tokens = (WINDOW_ATTRIBUTES / template.get_parsed_lines().len())
            .max(8 * graph.context_tokens)
            .max(16);
        graph
    }

    /// Appends the node and edge rows of `batch` to `output`. The graph is reset between windows if
    /// its cache exceeds `cache_limit_bytes`.
    pub fn expand(
        &mut self,
        batch: &Batch,
        cache_limit_bytes: usize,
        resolver: &mut impl AttributeResolver,
        output: &mut Sequences,
    ) -> Result<()> {
        if self.streams.iter().any(Stream::lacks_lexicon) {
            return Err(Error::data("the template reads a lexicon that the vocabulary lacks"));
        }
        let required_column_count = self.template.get_column_count();
        if let Some(token) = batch
            .tokens
            .iter()
            .position(|token| token.fields.to_range().len() < required_column_count)
        {
            let found = format_count(batch.iter_columns(token).len(), "column");
            let message = format!("found {found}, but the template reads {required_column_count}");
            return Err(
                batch.make_token_error(token, Diagnostic::new(message, "add the missing columns"))
            );
        }
        self.check_expansion_size(batch)?;
        self.reserve_rows(batch, output)?;
        if self.streams.is_empty() {
            output.nodes.pad_rows(batch.get_token_count());
            return Ok(());
        }
        for sequence in (0..batch.len()).map(|index| batch.get_token_range(index)) {
            for start in sequence.clone().step_by(self.window_tokens) {
                if self.cache_bytes > cache_limit_bytes {
                    *self = Self::new(&self.template);
                }
                let window = start..sequence.end.min(start + self.window_tokens);
                self.expand_window(batch, sequence.clone(), window, resolver, output);
            }
        }
        self.value_reader.as_mut().map_or(Ok(()), |reader| reader.fill_values(batch, output))
    }

    /// Reserves the rows of `batch`, after checking that they fit in memory.
    fn reserve_rows(&self, batch: &Batch, output: &mut Sequences) -> Result<()> {
        let edges = (!self.outputs[EDGES].is_empty()).then(|| output.edges.get_or_insert_default());
        for (rows, outputs) in std::iter::once(&mut output.nodes).chain(edges).zip(&self.outputs) {
            let (ids, token_count) = (rows.ids.to_mut(), batch.get_token_count());
            let id_count = token_count.saturating_mul(outputs.len());
            if id_count > ids.capacity() {
                // An id, and with real values also a parsed field and its copy.
                let attribute_bytes = if self.value_reader.is_some() { 12 } else { 4 };
                let (longest, required_bytes) =
                    (batch.find_longest_sequence(), attribute_bytes * id_count + 8 * token_count);
                check_sequence_memory(required_bytes, 4 * ids.capacity(), longest.len())
                    .map_err(|diagnostic| batch.make_token_error(longest.start, diagnostic))?;
                ids.reserve_exact(id_count);
                rows.starts.to_mut().reserve_exact(token_count);
            }
        }
        Ok(())
    }

    /// Rejects a token whose expansion would exceed `MAX_EXPANDED_BYTES`. Every token must have the
    /// columns that the template reads.
    fn check_expansion_size(&self, batch: &Batch) -> Result<()> {
        let max_macro_count = self.macro_counts_by_column.values().copied().max().unwrap_or(0);
        if batch.text.len().saturating_mul(max_macro_count) <= MAX_EXPANDED_BYTES {
            return Ok(());
        }
        let exceeds_limit = |token: &Token| {
            let fields = &batch.fields[token.fields.to_range()];
            let sizes = self.macro_counts_by_column.iter().map(|(&column, &macro_count)| {
                fields[column].to_range().len().saturating_mul(macro_count)
            });
            sizes.fold(0, usize::saturating_add) > MAX_EXPANDED_BYTES
        };
        batch.tokens.iter().position(exceeds_limit).map_or(Ok(()), |token| {
            let message =
                format!("the token's expansion exceeds the limit of {MAX_EXPANDED_BYTES} bytes");
            Err(batch.make_token_error(
                token,
                Diagnostic::new(message, "shorten the token, or use fewer macros that read it"),
            ))
        })
    }

    /// Adds the streams of `macro_call`, and returns its result stream and the offset to read it
    /// at.
    fn add_macro_streams(&mut self, macro_call: &Macro) -> (usize, isize) {
        let (absolute_position, row) = match macro_call.position {
            Position::Relative(row) => (None, row),
            Position::Absolute(absolute_position) => (Some(absolute_position), 0),
        };
        let mut stream =
            self.get_or_add_stream(StreamInput::Field(macro_call.column, absolute_position));
        if let Some(name) = &macro_call.lexicon {
            stream = self.get_or_add_stream(StreamInput::Lexicon(stream, name.clone()));
        }
        if !macro_call.function.is_identity() {
            stream =
                self.get_or_add_stream(StreamInput::Mapped(stream, macro_call.function.clone()));
        }
        (stream, row)
    }

    fn get_or_add_stream(&mut self, input: StreamInput) -> usize {
        self.streams.iter().position(|stream| stream.input == input).unwrap_or_else(|| {
            self.streams.push(Stream::new(input, &self.template));
            self.streams.len() - 1
        })
    }

    /// Appends the rows of the tokens `window` of `sequence`. The streams also cover the context on
    /// both sides, so a row reads their padding only where the sequence ends.
    fn expand_window(
        &mut self,
        batch: &Batch,
        sequence: Range<usize>,
        window: Range<usize>,
        resolver: &mut impl AttributeResolver,
        output: &mut Sequences,
    ) {
        let start = window.start.saturating_sub(self.context_tokens).max(sequence.start);
        let end = sequence.end.min(window.end + self.context_tokens);
        for stream_index in 0..self.streams.len() {
            let (earlier_streams, later_streams) = self.streams.split_at_mut(stream_index);
            self.cache_bytes += later_streams[0].compute_key_ids(
                earlier_streams,
                &self.template,
                batch,
                sequence.clone(),
                start..end,
                &mut self.scratch,
            );
        }
        self.resolve_new_keys(resolver);
        self.append_rows(NODES, window.start - start..window.end - start, &mut output.nodes);
        if let Some(edges) = output.edges.as_mut().filter(|_| !self.outputs[EDGES].is_empty()) {
            // No transition leads into the first token.
            let first_token = window.start.max(sequence.start + 1);
            edges.pad_rows(first_token);
            self.append_rows(EDGES, first_token - start..window.end - start, edges);
        }
    }

    /// Formats the attribute names of all new keys, and resolves them in one call per attribute
    /// kind.
    fn resolve_new_keys(&mut self, resolver: &mut impl AttributeResolver) {
        for kind in [NODES, EDGES].into_iter().filter(|&kind| !self.outputs[kind].is_empty()) {
            let mut parts = Vec::new();
            self.names.clear();
            for stream in self.streams.iter().filter(|stream| !stream.lines[kind].is_empty()) {
                for key in stream.resolved_key_count..stream.get_key_count() {
                    collect_key_parts(&self.streams, stream, key as u32, &mut parts);
                    for &first_literal_id in &stream.lines[kind] {
                        self.names.append_part_from(&self.literals, first_literal_id);
                        for (&(texts, id), literal) in
                            parts.iter().rev().zip(first_literal_id + 1..)
                        {
                            self.names.append_part_from(texts, id);
                            self.names.append_part_from(&self.literals, literal);
                        }
                        self.names.end_string();
                    }
                }
            }
            self.resolved_ids.clear();
            if self.template.can_generate_nul() {
                let names =
                    self.names.iter().filter_map(|name| name.split(|&byte| byte == 0).next());
                resolver.resolve(kind, names, &mut self.resolved_ids);
            } else {
                resolver.resolve(kind, self.names.iter(), &mut self.resolved_ids);
            }
            let mut resolved_ids = &self.resolved_ids[..];
            for stream in &mut self.streams {
                let new_ids;
                (new_ids, resolved_ids) = resolved_ids.split_at(
                    (stream.get_key_count() - stream.resolved_key_count) * stream.lines[kind].len(),
                );
                stream.attributes[kind].extend_from_slice(new_ids);
            }
            self.cache_bytes += size_of_val(&self.resolved_ids[..]);
        }
        for stream in &mut self.streams {
            self.cache_bytes +=
                BYTES_PER_KEY * (stream.get_key_count() - stream.resolved_key_count);
            stream.resolved_key_count = stream.get_key_count();
        }
    }

    /// Appends one row for each token in `token_range`, which is relative to the streams.
    fn append_rows(&self, kind: usize, token_range: Range<usize>, rows: &mut Rows) {
        let (outputs, ids) = (&self.outputs[kind], rows.ids.to_mut());
        let (start, row_length) = (ids.len(), outputs.len());
        rows.starts.to_mut().extend(
            (1..=token_range.len()).map(|row_count| (start + row_count * row_length) as u64),
        );
        ids.resize(start + token_range.len() * row_length, 0);
        let tiles = ids[start..].chunks_mut(TILE_TOKENS * row_length.max(1));
        for (tile, first_token) in tiles.zip(token_range.step_by(TILE_TOKENS)) {
            for (column, output) in outputs.iter().enumerate() {
                let stream = &self.streams[output.stream];
                let (attributes, line_count) =
                    (&stream.attributes[kind][output.line_index..], stream.lines[kind].len());
                let keys = stream.get_ids_from(first_token as isize + output.offset);
                for (row, &key) in tile.chunks_exact_mut(row_length).zip(keys) {
                    row[column] = attributes[key as usize * line_count];
                }
            }
        }
    }
}

/// The approximate size of one key in its stream's tables.
const BYTES_PER_KEY: usize = 48;
