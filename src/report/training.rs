//! The HTML report of `chaincrf train --report` and `chaincrf tune --report`.

use std::path::Path;

use maud::{Markup, html};

use super::page::{render_metadata, render_page};
use super::plot::{Axis, Plot, Series};
use super::scores::{EvaluationData, EvaluationResults};
use super::{tuning, weights};
use crate::corpus::Corpus;
use crate::train::curve::CurvePoint;
use crate::train::{Event, Note, StartInfo, Trainer, TrainingResult, TuningResult};
use crate::{Message, Parameter, ParameterFormatter, Result};

/// The events of a training run, recorded for its report.
#[derive(Debug, Clone, Default)]
pub struct History {
    start: Option<StartInfo>,
    iterations: Vec<CurvePoint>,
    notes: Vec<Message>,
}

impl History {
    /// Records an `event` that [`Trainer::train_with`] or [`Trainer::tune`] passed to its callback.
    pub fn record_event(&mut self, event: Event<'_>) {
        match event {
            Event::Start(start) => self.start = Some(start.clone()),
            Event::Warning(warning) => self.notes.push(warning.to_message()),
            Event::Note(Note::CandidateScored { .. }) => {}
            Event::Note(note) => self.notes.push(note.to_string().into()),
            Event::Iteration(progress, dev) => {
                // Tuning reports several fits, of which the last is the model's.
                self.iterations.truncate(progress.iteration.saturating_sub(1));
                self.iterations.push(CurvePoint::new(progress, dev));
            }
        }
    }

    /// Renders the report for `trained`, the result of running `trainer` on the given corpus. The
    /// model is evaluated on `trainer.dev` if set, and otherwise on the corpus. `files` lists the
    /// run's files as `(role, path)`, and `format_parameter` names the parameters in its text.
    pub fn render_page(
        &self,
        trainer: &Trainer,
        corpus: &Corpus,
        trained: &TrainingResult,
        files: &[(&str, &Path)],
        format_parameter: ParameterFormatter,
    ) -> Result<String> {
        let body = self.render_body(trainer, corpus, trained, format_parameter)?;
        let metadata = render_metadata(files, &self.list_metadata(trainer, trained));
        Ok(render_page("chaincrf training report", html! { (metadata) (body) }))
    }

    /// Like [`Self::render_page`] for the best model of `tuned`, after the scores of all candidates.
    pub fn render_tuning_page(
        &self,
        trainer: &Trainer,
        corpus: &Corpus,
        tuned: &TuningResult,
        files: &[(&str, &Path)],
        format_parameter: ParameterFormatter,
    ) -> Result<String> {
        let body = self.render_body(trainer, corpus, &tuned.trained, format_parameter)?;
        let metadata = render_metadata(files, &self.list_metadata(trainer, &tuned.trained));
        let candidates = tuning::render_candidates(tuned);
        Ok(render_page("chaincrf tuning report", html! { (metadata) (candidates) (body) }))
    }

    fn render_body(
        &self,
        trainer: &Trainer,
        corpus: &Corpus,
        trained: &TrainingResult,
        format_parameter: ParameterFormatter,
    ) -> Result<Markup> {
        let Corpus { sequences, vocabulary } = corpus;
        let (sequences, labels, gold, data_description) = match &trainer.dev {
            Some(dev) => (&dev.sequences, &dev.labels, &dev.gold[..], "the development data"),
            None => {
                let is_distributed = trainer.hardware.communicator.get_rank_count() > 1;
                let data_description =
                    if is_distributed { "one rank's training data" } else { "the training data" };
                (sequences, &vocabulary.labels, &sequences.labels[..], data_description)
            }
        };
        let model = &trained.model;
        let evaluation =
            EvaluationResults::new(model, EvaluationData { vocabulary, sequences, labels, gold })?;
        let mut labels_by_frequency = evaluation.sort_labels_by_frequency();
        labels_by_frequency
            .retain(|&label| (label as usize) < model.get_layout().get_label_count());
        Ok(html! {
            ul.aside { @for note in &self.notes { li { (note.render(format_parameter)) } } }
            h2 { "Learning curves" }
            (self.render_learning_curves(trained))
            h2 { "Scores on " (data_description) }
            @if trainer.dev.is_none() {
                p.warning {
                    "These scores are on the training data, and overestimate accuracy. Train with "
                    code { (format_parameter(Parameter::Dev, None)) } " to evaluate on held-out data."
                }
            }
            (evaluation.render_scores())
            h2 { "Confusion on " (data_description) }
            (evaluation.render_confusion())
            h2 { "Transitions" }
            (weights::render_transitions(model, &labels_by_frequency))
            h2 { "Strongest features" }
            (weights::render_features(model, &labels_by_frequency))
        })
    }

    fn list_metadata(
        &self,
        trainer: &Trainer,
        trained: &TrainingResult,
    ) -> Vec<(&'static str, String)> {
        let mut metadata = Vec::new();
        if let Some(StartInfo {
            sequence_count,
            token_count,
            label_count,
            attribute_count,
            weight_count,
            backend,
            device,
            ..
        }) = &self.start
        {
            let corpus_size = format!(
                "{sequence_count} sequences, {token_count} tokens, {label_count} labels, {attribute_count} attributes, \
                 {weight_count} weights"
            );
            metadata
                .extend([("corpus", corpus_size), ("backend", format!("{backend} ({device})"))]);
        }
        let [l1, l2] = ["l1", "l2"]
            .map(|key| trained.model.get_settings().training[key].as_f64().unwrap_or_default());
        let TrainingResult { reason, iterations, objective, .. } = trained;
        let reason = serde_json::json!(reason).as_str().unwrap_or_default().replace('_', " ");
        metadata.extend([
            ("trainer", format!("{}, with l1 = {l1} and l2 = {l2}", trainer.options.algorithm)),
            ("end", format!("{reason}, after iteration {iterations}, at objective {objective:.3}")),
            ("chaincrf", env!("CARGO_PKG_VERSION").into()),
        ]);
        metadata
    }

    fn render_learning_curves(&self, trained: &TrainingResult) -> Markup {
        let iterations = if trained.curve.is_empty() { &self.iterations } else { &trained.curve };
        let make_series = |name, colour_index, get_value: fn(&CurvePoint) -> f64| {
            let points = iterations.iter().map(|point| [point.iteration as f64, get_value(point)]);
            Series::new(name, colour_index, points.filter(|[_, value]| !value.is_nan()))
        };
        let render_plot = |title, y_axis, series, caption| {
            Plot { title, axes: [Axis::Count("iteration"), y_axis], series, caption }
                .render_figure()
        };
        let objective = make_series("", 0, |point| point.objective);
        // Use a logarithmic axis if the first objective would otherwise dominate the range.
        let objective_axis = match (objective.points.first(), objective.points.last()) {
            (Some([_, first]), Some([_, last])) if *first > 10.0 * last && *last > 0.0 => {
                Axis::Log("objective", 10.0)
            }
            _ => Axis::Linear("objective"),
        };
        let dev_series = vec![
            make_series("token accuracy", 0, |point| 100.0 * point.dev_accuracy),
            make_series("entity F1", 3, |point| 100.0 * point.dev_f1),
        ];
        let norm_series = vec![make_series("", 0, |point| point.gradient_norm)];
        let mut nonzero_series = vec![make_series("", 0, |point| point.nonzero_count as f64)];
        // Omit the series if it is constant, as it usually is without an L1 penalty.
        nonzero_series
            .retain(|series| series.points.windows(2).any(|pair| pair[0][1] != pair[1][1]));
        let objective_caption = "After a stochastic epoch, the objective is the running loss.";
        let is_resumed = iterations.first().is_none_or(|first| first.iteration > 1);
        html! {
            @if is_resumed { p.aside { "Only the iterations of this run are shown." } }
            div.row {
                (render_plot("Objective", objective_axis, vec![objective], objective_caption))
                (render_plot("Development scores", Axis::Linear("percent"), dev_series, ""))
                (render_plot("Gradient", Axis::Log("norm", 10.0), norm_series, ""))
                (render_plot("Nonzero weights", Axis::Count("weights"), nonzero_series, ""))
            }
        }
    }
}
