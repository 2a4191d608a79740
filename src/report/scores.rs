//! The scores and the confusion matrix of a trained model on labelled data.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};
use rayon::prelude::*;

use super::matrix::LabelMatrix;
use super::page::{render_cell, render_name, render_table};
use crate::Result;
use crate::corpus::{Dictionary, Rows, Sequences, UNKNOWN, Vocabulary};
use crate::decode::{Decoder, Request, Scratch};
use crate::eval::{Evaluation, Report, Scores, format_name, select_gold_label};
use crate::labels::{Constraints, SpanEncoding};
use crate::model::Model;

/// The number of sequences that are copied and decoded together.
const SEQUENCES_PER_CHUNK: usize = 64;

const MAX_LISTED_ERRORS: usize = 20;

/// Labelled sequences whose attribute ids refer to the training corpus's `vocabulary`.
#[derive(Clone, Copy)]
pub struct EvaluationData<'a> {
    pub vocabulary: &'a Vocabulary,
    pub sequences: &'a Sequences,
    /// The model's labels, followed by any that occur only in this data.
    pub labels: &'a Dictionary,
    pub gold: &'a [u32],
}

/// The token count of each `(gold, predicted)` label pair.
type ConfusionCounts = BTreeMap<(u32, u32), u64>;

pub struct EvaluationResults {
    labels: Dictionary,
    report: Report,
    confusion: ConfusionCounts,
    /// Shape `[labels]`: the number of tokens with each gold label.
    support: Vec<u64>,
}

/// Replaces each id in `rows` with `id_map[id]`, and drops those that map to `UNKNOWN`.
fn remap_ids(rows: &mut Rows, id_map: &[u32]) {
    rows.ids.make_mut_slice().iter_mut().for_each(|id| *id = id_map[*id as usize]);
    rows.drop_unknown();
}

impl EvaluationResults {
    pub fn new(model: &Model, data: EvaluationData<'_>) -> Result<Self> {
        let (model_vocabulary, scheme) = (model.get_vocabulary(), model.get_settings().scheme);
        let constraints =
            scheme.map(|scheme| Constraints::from_scheme(scheme, model_vocabulary.labels.iter()));
        let decoder = Decoder::new(
            model.get_layout(),
            model.get_weights(),
            constraints.transpose()?.as_ref(),
        )?;
        // Map corpus ids to model ids: a model stores only the attributes that have a weight, and
        // renumbers them.
        let [node_id_map, edge_id_map] = [
            (&data.vocabulary.nodes, &model_vocabulary.nodes),
            (&data.vocabulary.edges, &model_vocabulary.edges),
        ]
        .map(|(corpus_names, model_names)| {
            Vec::from_iter(
                corpus_names.iter().map(|name| model_names.find(name).unwrap_or(UNKNOWN)),
            )
        });
        let encoding = SpanEncoding::new(model_vocabulary.labels.iter(), scheme);
        let make_accumulator = || Evaluation::with_encoding(data.labels.iter(), &encoding);
        let evaluate_chunk = |mut evaluation: Evaluation, sequence_indices: Vec<usize>| {
            let (mut chunk, mut scratch) =
                (data.sequences.select(&sequence_indices), Scratch::default());
            remap_ids(&mut chunk.nodes, &node_id_map);
            chunk.edges.iter_mut().for_each(|rows| remap_ids(rows, &edge_id_map));
            let lattices = decoder.bind_sequences(&chunk)?;
            for (index_in_chunk, &sequence_index) in sequence_indices.iter().enumerate() {
                let path = lattices
                    .decode(index_in_chunk, &Request::default(), &mut scratch)?
                    .get_best_path()
                    .labels;
                let gold = data.sequences.get_token_range(sequence_index).zip(path).map(
                    |(token_index, &predicted)| match data.gold.get(token_index) {
                        None | Some(&UNKNOWN) => select_gold_label(
                            data.sequences.get_candidate_labels(token_index),
                            predicted,
                        ),
                        Some(&label) => label,
                    },
                );
                let gold = Vec::from_iter(gold);
                evaluation.add_sequence_ids(&gold, path)?;
            }
            Result::Ok(evaluation)
        };
        let partial_results = (0..data.sequences.len())
            .into_par_iter()
            .chunks(SEQUENCES_PER_CHUNK)
            .try_fold(make_accumulator, evaluate_chunk);
        let evaluation = partial_results.try_reduce(make_accumulator, |mut total, part| {
            total.merge(&part);
            Ok(total)
        })?;
        Ok(Self::from_evaluation(&evaluation))
    }

    pub fn from_evaluation(evaluation: &Evaluation) -> Self {
        let (labels, confusion) =
            (Dictionary::from_iter(evaluation.iter_labels()), evaluation.get_confusion());
        let mut support = vec![0; labels.len()];
        confusion.iter().for_each(|(&(gold, _), count)| support[gold as usize] += count);
        Self { labels, report: evaluation.build_report(), confusion, support }
    }

    /// Returns all label ids, most frequent first.
    pub fn sort_labels_by_frequency(&self) -> Vec<u32> {
        let mut labels_by_frequency = Vec::from_iter(0..self.labels.len() as u32);
        labels_by_frequency
            .sort_by_key(|&id| (Reverse(self.support[id as usize]), self.labels.get(id)));
        labels_by_frequency
    }

    /// Returns the labels that occur as a gold or a predicted label, most frequent first.
    fn iterate_used_labels(&self) -> impl Iterator<Item = (u32, &Scores)> {
        let get_scores =
            |id| Some((id, self.report.labels.get(&format_name(self.labels.get(id)))?));
        self.sort_labels_by_frequency().into_iter().filter_map(get_scores)
    }

    pub fn render_scores(&self) -> Markup {
        let Report {
            token_count, sequence_count, token_accuracy, sequence_accuracy, entities, ..
        } = &self.report;
        let make_row = |label_name: &[u8], scores: &Scores| {
            let bar = html! {
                (format_percent(scores.f1))
                span.bar { i style={ "width:" (format_percent(scores.f1)) "%" } {} }
            };
            let [precision, recall] =
                [scores.precision, scores.recall].map(format_percent).map(render_cell);
            vec![render_name(label_name), precision, recall, bar, render_cell(scores.support)]
        };
        let labels = self.iterate_used_labels().map(|(id, scores)| {
            let errors = self
                .confusion
                .range((id, 0)..=(id, u32::MAX))
                .filter(|((_, predicted), _)| *predicted != id);
            let top_error = html! {
                @if let Some((&(_, predicted), count)) = errors.max_by_key(|(_, count)| *count) {
                    (render_name(self.labels.get(predicted))) span.aside { " " (count) }
                }
            };
            [make_row(self.labels.get(id), scores), vec![top_error]].concat()
        });
        let mut types = Vec::from_iter(entities.iter().flat_map(|entities| &entities.types));
        types.sort_by_key(|(_, scores)| Reverse(scores.support));
        let types =
            types.into_iter().map(|(entity_type, scores)| make_row(entity_type.as_bytes(), scores));
        let columns = ["label", "precision", "recall", "F1", "support", "most often predicted as"];
        html! {
            div.cards {
                div { b { (format_percent(*token_accuracy)) "%" } "of " (token_count) " tokens correct" }
                div {
                    b { (format_percent(*sequence_accuracy)) "%" }
                    "of " (sequence_count) " sequences correct"
                }
                @if let Some(entities) = entities {
                    div { b { (format_percent(entities.overall.f1)) } "entity F1" }
                }
            }
            div.row {
                (render_table("Labels", &columns, &columns[5..], labels))
                (render_table("Entities", &[&["type"], &columns[1..5]].concat(), &[], types))
            }
        }
    }

    pub fn render_confusion(&self) -> Markup {
        let get_row_fraction =
            |gold: u32, count: u64| count as f64 / self.support[gold as usize].max(1) as f64;
        let matrix = LabelMatrix {
            label_names: &self.labels,
            labels_by_frequency: &Vec::from_iter(self.iterate_used_labels().map(|(id, _)| id)),
            axis_names: ["gold", "predicted"],
            decimal_places: 0,
            get_cell: &|gold, predicted| {
                let count = self.confusion.get(&(gold, predicted)).copied().unwrap_or(0);
                // The square root makes small error fractions visible.
                let intensity = if gold == predicted {
                    get_row_fraction(gold, count)
                } else {
                    -get_row_fraction(gold, count).sqrt()
                };
                (count as f64, intensity)
            },
        };
        let mut errors = Vec::from_iter(self.confusion.iter().filter(|(pair, _)| pair.0 != pair.1));
        errors.sort_by_key(|(_, count)| Reverse(**count));
        let errors =
            errors.into_iter().take(MAX_LISTED_ERRORS).map(|(&(gold, predicted), &count)| {
                let [from, to] = [gold, predicted].map(|id| render_name(self.labels.get(id)));
                vec![
                    from,
                    to,
                    render_cell(count),
                    render_cell(format_percent(get_row_fraction(gold, count))),
                ]
            });
        let columns = ["gold", "predicted", "tokens", "% of gold"];
        let error_table = render_table("Most frequent errors", &columns, &columns[..2], errors);
        html! {
            p.aside {
                "Token counts, shaded by fraction of the row: blue if correct, orange if incorrect."
            }
            (matrix.render_with_list(error_table, 0.0))
        }
    }
}

pub fn format_percent(fraction: f64) -> String {
    format!("{:.2}", 100.0 * fraction)
}
