//! Converts the tokens of a batch to attribute ids, whether a template generates the attributes or
//! the data lists them.

use super::attribute_id_cache::AttributeIdCache;
pub(crate) use super::resolver::AttributeResolver;
use super::stream_graph::StreamGraph;
use crate::corpus::storage::dictionary::StringArena;
use crate::corpus::storage::sequences::{EDGES, NODES};
use crate::corpus::{Batch, Format, Rows, Schema, Sequences, Template};
use crate::support::error::{Diagnostic, escape_for_display};
use crate::{Error, Result};

/// Expands batches and caches the resolved attribute ids. Valid for a single resolver only.
pub(crate) struct Expander {
    graph: Option<StreamGraph>,
    indexed_cache: AttributeIdCache,
    is_raw: bool,
    isolated: bool,
    is_normalised: bool,
    /// The graph is reset between windows if its cache exceeds this size.
    cache_limit_bytes: usize,
}

impl Expander {
    pub fn new(template: Option<&Template>, schema: &Schema, cache_limit_bytes: usize) -> Self {
        let is_raw = schema.format == Format::Raw;
        Self {
            graph: template.map(StreamGraph::new),
            indexed_cache: AttributeIdCache::default(),
            is_raw,
            isolated: schema.isolated,
            is_normalised: schema.is_normalised,
            cache_limit_bytes,
        }
    }

    /// Fills every field of `output` except `labels` and `allowed`.
    pub fn expand(
        &mut self,
        batch: &Batch,
        resolver: &mut impl AttributeResolver,
        output: &mut Sequences,
    ) -> Result<()> {
        let batch = &*batch.normalise_if(self.is_normalised)?;
        let starts = output.starts.to_mut();
        starts.truncate(1);
        starts.extend(batch.sequences.iter().map(|sequence| sequence.0 as u64));
        output.weights = collect_multipliers(batch.sequences.iter().map(|sequence| sequence.1));
        output.nodes.clear();
        output.edges.iter_mut().for_each(Rows::clear);
        match &mut self.graph {
            _ if batch.is_empty() => {}
            Some(_) if batch.has_items => {
                return Err(Error::data("a template needs token rows, not attribute lists"));
            }
            Some(graph) => graph.expand(batch, self.cache_limit_bytes, resolver, output)?,
            None if !batch.indexed.runs.is_empty() => {
                self.indexed_cache.expand(batch, resolver, &mut output.nodes);
            }
            None if batch.has_items => {
                let names = batch.fields.iter().map(|&range| batch.get_text(range));
                resolver.resolve(NODES, names, output.nodes.ids.to_mut());
                output
                    .nodes
                    .starts
                    .to_mut()
                    .extend(batch.tokens.iter().map(|token| u64::from(token.fields.end)));
                output.nodes.values = collect_multipliers(batch.values.iter().copied());
            }
            None if self.is_raw => self.expand_raw(batch, resolver, output)?,
            None => return Err(Error::data("token rows need a template")),
        }
        output.edges.iter_mut().for_each(|edges| edges.pad_rows(batch.get_token_count()));
        Ok(())
    }

    /// Expands Wapiti's raw mode, where a field's first byte selects its attribute kinds.
    fn expand_raw(
        &self,
        batch: &Batch,
        resolver: &mut impl AttributeResolver,
        output: &mut Sequences,
    ) -> Result<()> {
        let prefix: &[u8] = if self.isolated { b"u" } else { b"" };
        let mut names = [StringArena::default(), StringArena::default()];
        let mut edges = output.edges.take().unwrap_or_default();
        for range in (0..batch.len()).map(|sequence| batch.get_token_range(sequence)) {
            for token in range.clone() {
                for field in batch.iter_columns(token) {
                    let has_kind = match prefix.first().or(field.first()) {
                        Some(b'u') => [true, false],
                        Some(marker @ (b'b' | b'*')) => [*marker == b'*', token > range.start],
                        _ => {
                            let message = format!(
                                "`{}` does not start with u, b or *",
                                escape_for_display(field)
                            );
                            return Err(batch.make_token_error(
                                token,
                                Diagnostic::new(message, "specify a template"),
                            ));
                        }
                    };
                    for (names, _) in names.iter_mut().zip(has_kind).filter(|entry| entry.1) {
                        names.append_part(prefix);
                        names.append_part(field);
                        names.end_string();
                    }
                }
                output.nodes.starts.to_mut().push(names[NODES].len() as u64);
                edges.starts.to_mut().push(names[EDGES].len() as u64);
            }
        }
        resolver.resolve(NODES, names[NODES].iter(), output.nodes.ids.to_mut());
        resolver.resolve(EDGES, names[EDGES].iter(), edges.ids.to_mut());
        output.edges = (!edges.ids.is_empty()).then_some(edges);
        Ok(())
    }
}

/// Collects `values`, or returns `None` if all are 1.
fn collect_multipliers(values: impl Iterator<Item = f32> + Clone) -> Option<crate::Array<f32>> {
    values.clone().any(|value| value != 1.0).then(|| values.collect())
}
