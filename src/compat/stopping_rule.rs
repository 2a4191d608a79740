//! Training as Wapiti and CRF++ do: they measure error rates after each iteration, and stop by their
//! own rules.

use std::ops::ControlFlow;

use crate::Result;
use crate::corpus::{Corpus, LabelledCorpus};
use crate::model::{Model, ModelKind, Pairs};
use crate::train::{
    Algorithm, BackendPreference, DeviceConfig, Event, InitAs, Iteration, ModelOptions, Options,
    Reason, Trainer, TrainingResult, Warning,
};

/// A run is reported as far from the optimum if the relative decrease of its objective over the
/// last `DECREASE_WINDOW` iterations exceeds `MAX_RELATIVE_DECREASE`.
const DECREASE_WINDOW: usize = 2;
const MAX_RELATIVE_DECREASE: f64 = 1e-3;

/// The results of one iteration that a [`StoppingRule`] tests.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct IterationSample {
    /// The objective.
    pub objective: f64,
    /// The fraction of the evaluated tokens that have an incorrect label.
    pub token_error_rate: f64,
}

/// A tool's convergence test.
pub trait StoppingRule {
    /// Returns whether to stop after the iteration with `metrics`. `history` has the iterations so
    /// far, oldest first, except for the initial stochastic epochs of [`Algorithm::Auto`].
    fn should_stop(&mut self, metrics: &Iteration, history: &[IterationSample]) -> bool;
}

/// Creates a trainer configured like both tools: a weight for every attribute-label pair, no
/// boundary weights, no prior, and the CPU backend. See [`Trainer::new`] for `initial_model`.
pub fn make_trainer(
    corpus: &mut Corpus,
    kind: ModelKind,
    options: Options,
    initial_model: Option<&Model>,
) -> Result<Trainer> {
    let model_options = ModelOptions {
        kind: Some(kind),
        features: Some(Pairs::All),
        transitions: None,
        boundaries: Some(false),
        scheme: Some(None),
    };
    let mut trainer = Trainer::new(corpus, &model_options, initial_model)?;
    trainer.init.iter_mut().for_each(|init| init.init_as = InitAs::Start);
    trainer.space.transitions = Some(Pairs::All);
    Ok(Trainer { options, hardware: DeviceConfig::new(BackendPreference::Cpu), ..trainer })
}

/// Trains on `corpus` until `rule` stops the run, which gives [`Reason::Converged`]. Every
/// [`Event::Iteration`] has a report, on `trainer.dev` if it is set and otherwise on `corpus`.
pub fn train_with_rule(
    mut trainer: Trainer,
    corpus: &Corpus,
    rule: &mut dyn StoppingRule,
    callback: &mut dyn FnMut(Event<'_>) -> ControlFlow<()>,
) -> Result<TrainingResult> {
    trainer.evaluates_every_iteration = true;
    trainer.dev.get_or_insert_with(|| LabelledCorpus {
        sequences: corpus.sequences.clone(),
        labels: corpus.vocabulary.labels.clone(),
        gold: corpus.sequences.labels.to_vec(),
    });
    let (algorithm, mut history, mut has_converged) =
        (trainer.options.algorithm, Vec::new(), false);
    let trained = trainer.try_train_with(corpus, |event| {
        let flow = callback(event).map_break(|()| Reason::Interrupted);
        if let Event::Iteration(progress, Some(report)) = event {
            let metrics = &progress.metrics;
            if algorithm != Algorithm::Auto || metrics.gradient_norm.is_some() {
                let token_error_rate = 1.0 - report.token_accuracy;
                history.push(IterationSample { objective: metrics.objective, token_error_rate });
            }
            has_converged = rule.should_stop(metrics, &history);
        }
        Ok(if has_converged { ControlFlow::Break(Reason::Converged) } else { flow })
    })?;
    if let [previous, .., current] = history[history.len().saturating_sub(DECREASE_WINDOW + 1)..]
        && has_converged
        && algorithm.is_likelihood_based()
        && previous.objective - current.objective > MAX_RELATIVE_DECREASE * current.objective
    {
        let relative_decrease = (previous.objective - current.objective) / previous.objective;
        let _ = callback(Event::Warning(&Warning::StoppedBeforeOptimum { relative_decrease }));
    }
    Ok(trained)
}
