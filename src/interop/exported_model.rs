//! A model in the form that Wapiti and CRF++ store: template lines, and weights keyed only by
//! attribute.
//!
//! Neither format has start weights s or end weights e. For a CRF they are folded into a bias
//! attribute that every token has and into the transitions, which changes no path's score:
//!
//! ```text
//! bias[j] = s[j] + e[j]        transition'[i, j] = transition[i, j] - e[i] - s[j]
//! ```
//!
//! A MEMM normalises each token separately, which would cancel the `e[i]` term. For a MEMM, two
//! template lines that match the sequence boundaries hold s and e instead.
//!
//! Neither format has label schemes. The transitions that a scheme forbids get a weight of
//! [`FORBIDDEN_WEIGHT`], and so do the forbidden first and last labels, in two such lines.

use std::borrow::Cow;

use super::ModelFormat;
use super::imported_model::{has_nonzero_weights, iter_nonzero_weights};
use crate::corpus::{Dialect, Format, Template};
use crate::labels::Constraints;
use crate::model::{Model, ModelKind, Table};
use crate::support::error::escape_for_display;
use crate::support::message::message;
use crate::{Parameter, Result};

/// Far below any score that training produces, so that a path with it has a probability of zero.
const FORBIDDEN_WEIGHT: f64 = -1e4;

/// An attribute and its weights: Y of them, or Y × Y if `is_edge` is set.
pub(super) struct Entry<'a> {
    pub name: Cow<'a, [u8]>,
    pub is_edge: bool,
    source: WeightSource,
}

enum WeightSource {
    Row(usize),
    Computed(Box<[f64]>),
}

/// The intermediate form of a model that is exported to Wapiti or CRF++.
pub(super) struct ExportedModel<'a> {
    model: &'a Model,
    format: ModelFormat,
    /// The template lines; empty in Wapiti's raw mode.
    pub lines: Vec<Vec<u8>>,
    /// Names are unique among the node entries and among the edge entries.
    pub entries: Vec<Entry<'a>>,
}

fn expand_row(model: &Model, table: &Table, row: usize) -> Box<[f64]> {
    let mut weights = vec![0.0; table.get_width()];
    iter_nonzero_weights(model, table, row)
        .for_each(|(cell, weight)| weights[cell] = weight.into());
    weights.into()
}

impl<'a> ExportedModel<'a> {
    /// Converts `model` for `format`, which must be Wapiti or CRF++.
    pub fn new(model: &'a Model, format: ModelFormat) -> Result<Self> {
        let mut exported = Self { model, format, lines: Vec::new(), entries: Vec::new() };
        exported.check_exportable()?;
        let vocabulary = model.get_vocabulary();
        // If every sequence has one token, there are no transitions, so edges are omitted.
        let dictionaries = [(&vocabulary.nodes, false), (&vocabulary.edges, true)].into_iter();
        let dictionaries =
            dictionaries.filter(|&(_, is_edge)| !(is_edge && vocabulary.schema.isolated));
        let rows = dictionaries
            .flat_map(|(names, is_edge)| names.iter().enumerate().map(move |row| (row, is_edge)));
        let Some(template) = &vocabulary.template else {
            let make_entry = |((row, name), is_edge)| Entry {
                name: Cow::Borrowed(name),
                is_edge,
                source: WeightSource::Row(row),
            };
            exported.entries.extend(rows.map(make_entry));
            return Ok(exported);
        };
        let make_error = |unsupported| {
            format.make_export_error(
                unsupported,
                message!["train with ", Parameter::Dialect.with_value(format.get_name())],
            )
        };
        let translation = template.translate_dialect(exported.get_dialect()).map_err(make_error)?;
        let (has_whitespace, mut translated_names) =
            (template.make_whitespace_predicate(exported.get_whitespace()), Vec::new());
        // Skip an empty name: no template line generates it, and it has no first byte to mark it as
        // a node or an edge attribute.
        for ((row, name), is_edge) in rows.filter(|((_, name), _)| !name.is_empty()) {
            if has_whitespace(name) {
                return Err(exported.make_whitespace_error(name));
            }
            translation
                .translate_attribute(name, is_edge, &mut translated_names)
                .map_err(make_error)?;
            let make_entry = |name| Entry { name, is_edge, source: WeightSource::Row(row) };
            exported.entries.extend(translated_names.drain(..).map(make_entry));
        }
        let transition_line =
            template.get_transition_line().map(|line| translation.translate_prefix(line, true));
        exported.lines = translation.lines;
        exported.add_boundaries_and_transitions(transition_line)?;
        Ok(exported)
    }

    /// Calls `visit(cell, weight)` for each nonzero weight of `entry`, in ascending cell order.
    pub fn visit_weights(&self, entry: &Entry<'_>, mut visit: impl FnMut(usize, f64)) {
        let layout = self.model.get_layout();
        match &entry.source {
            WeightSource::Row(row) => {
                let table =
                    if entry.is_edge { layout.get_edge_table() } else { layout.get_node_table() };
                iter_nonzero_weights(self.model, table, *row)
                    .for_each(|(cell, weight)| visit(cell, weight.into()));
            }
            WeightSource::Computed(weights) => {
                let weights = weights.iter().enumerate().filter(|&(_, &weight)| weight != 0.0);
                weights.for_each(|(cell, &weight)| visit(cell, weight));
            }
        }
    }

    /// Returns one more than the highest column index that the template lines read.
    pub fn get_column_count(&self) -> usize {
        Template::from_lines(&self.lines, self.get_dialect())
            .map_or(0, |template| template.get_column_count())
    }

    fn get_dialect(&self) -> Dialect {
        if self.format == ModelFormat::Wapiti { Dialect::Wapiti } else { Dialect::Crfpp }
    }

    /// Returns the bytes at which the target tool splits its input.
    fn get_whitespace(&self) -> &'static [u8] {
        if self.format == ModelFormat::Wapiti { b" \t\n\x0b\x0c" } else { b" \t\n" }
    }

    fn make_whitespace_error(&self, name: &[u8]) -> crate::Error {
        let limitation =
            format!("would split a column at the whitespace in `{}`", escape_for_display(name));
        self.format.make_export_error(
            limitation,
            message![
                "replace the whitespace within columns, and train with ",
                Parameter::Separator.with_value("blank")
            ],
        )
    }

    fn check_exportable(&self) -> Result<()> {
        let (model, format) = (self.model, self.format);
        let (layout, vocabulary, is_crfpp) =
            (model.get_layout(), model.get_vocabulary(), format == ModelFormat::Crfpp);
        let has_no_template = vocabulary.template.is_none();
        let all_have_prefix = |names: &crate::corpus::Dictionary, prefix: u8| {
            names.iter().all(|name| name.starts_with(&[prefix]) || name.starts_with(b"*"))
        };
        let is_raw = || {
            vocabulary.schema.format == Format::Raw
                && !has_nonzero_weights(model, layout.get_transition_table())
                && all_have_prefix(&vocabulary.nodes, b'u')
                && all_have_prefix(&vocabulary.edges, b'b')
        };
        let has_transitions = has_nonzero_weights(model, layout.get_transition_table())
            || has_nonzero_weights(model, layout.get_edge_table());
        format.check_exportable(
            model,
            &[
                (
                    has_no_template && (is_crfpp || !is_raw()),
                    "does not support items with values",
                    message!["train on columns with ", Parameter::Template],
                ),
                (
                    has_no_template && has_nonzero_weights(model, layout.get_boundary_table()),
                    "does not support start or end weights without a template",
                    message!["train with ", Parameter::Boundaries.with_value("off")],
                ),
                (
                    is_crfpp && layout.get_kind() == ModelKind::Memm && has_transitions,
                    "does not support MEMMs",
                    message!["train with ", Parameter::Kind.with_value("crf")],
                ),
                (
                    is_crfpp && vocabulary.schema.isolated,
                    "cannot treat each line as a sequence, as this Wapiti model does",
                    message!["train with ", Parameter::Kind.with_value("maxent")],
                ),
            ],
        )?;
        let has_whitespace =
            |label: &&[u8]| label.iter().any(|byte| self.get_whitespace().contains(byte));
        vocabulary
            .labels
            .iter()
            .find(has_whitespace)
            .map_or(Ok(()), |label| Err(self.make_whitespace_error(label)))
    }

    /// Adds a template line, and an entry with `weights`. The line is a prefix derived from `stem`,
    /// followed by `line_suffix`; the entry's name is the same prefix followed by
    /// `attribute_suffix`. The prefix is extended until no other line can generate that name.
    fn add_line(
        &mut self,
        stem: &str,
        is_edge: bool,
        line_suffix: &str,
        attribute_suffix: &str,
        weights: Box<[f64]>,
    ) -> Result<()> {
        if weights.iter().all(|&weight| weight == 0.0) {
            return Ok(());
        }
        let (template, type_prefix) = (
            Template::from_lines(&self.lines, self.get_dialect())?,
            if is_edge { "b" } else { "u" },
        );
        let type_prefix = if self.format == ModelFormat::Wapiti {
            type_prefix.into()
        } else {
            type_prefix.to_uppercase()
        };
        let mut name = format!("{type_prefix}_{stem}");
        while template.count_generating_lines(format!("{name}{attribute_suffix}").as_bytes()) > 0 {
            name += " _";
        }
        self.lines.push(format!("{name}{line_suffix}").into_bytes());
        let name = format!("{name}{attribute_suffix}").into_bytes().into();
        self.entries.push(Entry { name, is_edge, source: WeightSource::Computed(weights) });
        Ok(())
    }

    /// Adds lines that give the weights `start` to the first token and `end` to the last.
    fn add_boundary_lines(&mut self, start: Box<[f64]>, end: Box<[f64]>) -> Result<()> {
        [("start", -1, start), ("end", 1, end)].into_iter().try_for_each(|(stem, row, weights)| {
            // One real token may equal a boundary token, so each line reads two.
            let rows = [row, 2 * row];
            let macros = rows.map(|row| format!(":%x[{row},0]")).concat();
            let tokens =
                rows.map(|row| format!(":{}", self.get_dialect().format_boundary_token(row)));
            self.add_line(stem, false, &macros, &tokens.concat(), weights)
        })
    }

    /// Adds the start, end and transition weights. `transition_line` is the template's line for
    /// plain transitions, if it has one.
    fn add_boundaries_and_transitions(
        &mut self,
        transition_line: Option<Cow<'a, [u8]>>,
    ) -> Result<()> {
        let (model, layout) = (self.model, self.model.get_layout());
        let [start, end] = [0, 1].map(|row| expand_row(model, layout.get_boundary_table(), row));
        let mut transitions = expand_row(model, layout.get_transition_table(), 0);
        if layout.get_kind() == ModelKind::Memm && self.format == ModelFormat::Wapiti {
            self.add_boundary_lines(start, end)?;
        } else {
            for (cell, weight) in transitions.iter_mut().enumerate() {
                *weight -= end[cell / end.len()] + start[cell % start.len()];
            }
            let bias = start.iter().zip(&end).map(|(start, end)| start + end).collect();
            self.add_line("bias", false, "", "", bias)?;
        }
        if let Some(scheme) = model.get_settings().scheme {
            let constraints =
                Constraints::from_scheme(scheme, model.get_vocabulary().labels.iter())?;
            let allowed = constraints.allowed.iter();
            let penalties =
                Vec::from_iter(allowed.map(|&it| if it { 0.0 } else { FORBIDDEN_WEIGHT }));
            transitions.iter_mut().zip(&penalties).for_each(|(weight, penalty)| *weight += penalty);
            let (start, end) = penalties[transitions.len()..].split_at(layout.get_label_count());
            self.add_boundary_lines(start.into(), end.into())?;
        }
        if model.get_vocabulary().schema.isolated {
            return Ok(());
        }
        if let Some(name) = transition_line {
            if Template::from_lines(&self.lines, self.get_dialect())?.count_generating_lines(&name)
                == 1
            {
                self.entries.push(Entry {
                    name,
                    is_edge: true,
                    source: WeightSource::Computed(transitions),
                });
                return Ok(());
            }
            // Another line can generate the same name, so the weights stored under it are that
            // line's. `transition_line` also adds them at every token, so subtract them.
            if let Some(entry) =
                self.entries.iter().find(|entry| entry.is_edge && entry.name == name)
            {
                self.visit_weights(entry, |cell, weight| transitions[cell] -= weight);
            }
        }
        self.add_line("chain", true, "", "", transitions)
    }
}
