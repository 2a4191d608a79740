//! Grid search over the penalties, by the score on held-out data.
//!
//! The grid is traversed by increasing L1 penalty. The L2 penalties are visited from the strongest
//! to the weakest at first, and in alternating order after that, so each fit is warm-started from
//! an adjacent point. The score converges long before the objective, so these fits use a loose
//! tolerance; only the best candidate is trained to convergence.
//!
//! While the best candidate is on the boundary of the grid, one more is tried beyond it.

use std::ops::ControlFlow;

use serde::Serialize;

use super::cross_validation::Summary;
use super::event::{Event, EventHandler, Note};
use super::folds::{FoldCallback, Folds, make_handler, validate_fold_count};
use super::trainer::{Job, Trainer, TrainingResult};
use crate::backend::Penalty;
use crate::corpus::{Corpus, LabelledCorpus};
use crate::eval::{Metric, Report};
use crate::optimiser::core::options::{Algorithm, Options};
use crate::support::error::format_count;
use crate::support::message::message;
use crate::{Error, Parameter, Result};

/// The default `tolerance` and `period` of a candidate fit.
const CANDIDATE_TOLERANCE: f64 = 3e-3;
const CANDIDATE_PERIOD: usize = 3;

/// Up to this token count, all five folds are used by default: the score of one fold is too noisy,
/// and five fits are cheap.
const MAX_SMALL_CORPUS_TOKENS: usize = 30_000;

/// The penalties to search, and the validation method.
#[derive(Debug, Clone, PartialEq)]
pub struct Grid {
    /// The L1 penalties.
    pub l1: Vec<f64>,
    /// The L2 penalties. Each is combined with every L1 penalty.
    pub l2: Vec<f64>,
    /// The number of cross-validation folds. If `None`, candidates are scored on the trainer's
    /// development data. Without development data, a small corpus uses five folds and a large one
    /// holds out one fifth.
    pub fold_count: Option<usize>,
    /// The maximum number of candidates to add beyond the grid. One is added while the best has the
    /// highest or the lowest positive value of a penalty, and scores above those with other values.
    pub max_extension_count: usize,
}

impl Default for Grid {
    fn default() -> Self {
        Self {
            l1: vec![0.0, 0.03, 0.15],
            l2: vec![1.0, 0.3, 0.1, 0.03],
            fold_count: None,
            max_extension_count: 6,
        }
    }
}

/// One point of a [`Grid`].
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Candidate {
    /// The penalties.
    #[serde(flatten)]
    pub penalty: Penalty,
    /// The value of [`TuningResult::metric`], averaged over the folds.
    pub score: f64,
    /// The sample standard deviation of the score over the folds, if there are several.
    #[serde(rename = "spread")]
    pub standard_deviation: Option<f64>,
    /// The number of nonzero weights, averaged over the folds.
    #[serde(rename = "active")]
    pub nonzero_count: usize,
    /// The number of iterations, summed over the folds.
    #[serde(rename = "iterations")]
    pub iteration_count: usize,
}

/// The data on which candidates are scored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HoldoutMethod {
    /// The trainer's development data.
    Dev,
    /// The first of this many folds.
    OneFold(usize),
    /// Each of this many folds.
    AllFolds(usize),
}

impl HoldoutMethod {
    /// Returns the number of scores of each candidate.
    pub fn get_score_count(self) -> usize {
        if let Self::AllFolds(fold_count) = self { fold_count } else { 1 }
    }
}

/// The result of [`Trainer::tune`], or with `T = ()` of [`Trainer::search_penalties`].
#[derive(Debug)]
pub struct TuningResult<T = TrainingResult> {
    /// All candidates, in search order.
    pub candidates: Vec<Candidate>,
    /// The index of the best candidate; the first one in case of a tie.
    pub best_index: usize,
    /// The score that ranks the candidates.
    pub metric: Metric,
    /// The data on which they were scored.
    pub holdout: HoldoutMethod,
    /// The model trained on the whole corpus with the best penalties.
    pub trained: T,
}

impl<T> TuningResult<T> {
    fn with_trained<U>(self, trained: U) -> TuningResult<U> {
        let Self { candidates, best_index, metric, holdout, .. } = self;
        TuningResult { candidates, best_index, metric, holdout, trained }
    }

    /// Names the metric and the held-out data, as in "entity F1 on the development data".
    pub fn describe_score(&self) -> String {
        let metric = self.metric;
        match self.holdout {
            HoldoutMethod::Dev => format!("{metric} on the development data"),
            HoldoutMethod::OneFold(count) => format!("{metric} on 1 of {count} folds"),
            HoldoutMethod::AllFolds(count) => {
                format!("{metric} over {count} folds, as mean and standard deviation")
            }
        }
    }

    /// Returns everything except the model, with the keys of `chaincrf tune --json`.
    pub fn to_json(&self) -> serde_json::Value {
        serde_json::json!({
            "metric": self.metric,
            "holdout": if self.holdout == HoldoutMethod::Dev { "dev" } else { "folds" },
            "folds": self.holdout.get_score_count(),
            "candidates": self.candidates,
            "best": self.candidates[self.best_index],
        })
    }
}

impl Grid {
    /// Creates a grid of the given penalties. If only one list is given, the other penalty is 0. If
    /// neither is, the grid has the default values of the penalties that `algorithm` supports.
    pub fn new(algorithm: Algorithm, l1: Option<Vec<f64>>, l2: Option<Vec<f64>>) -> Self {
        let (default, uses_defaults) = (Self::default(), l1.is_none() && l2.is_none());
        let select_values =
            |is_supported, values| if is_supported && uses_defaults { values } else { vec![0.0] };
        Self {
            l1: l1.unwrap_or(select_values(algorithm.supports_l1(), default.l1)),
            l2: l2.unwrap_or(select_values(algorithm.supports_l2(), default.l2)),
            ..default
        }
    }

    /// Returns the grid points in search order, after validating each with `options`.
    pub fn build_points(&self, options: &Options) -> Result<Vec<Penalty>> {
        let sort_values = |parameter, values: &[f64]| {
            let mut values = values.to_vec();
            values.sort_by(f64::total_cmp);
            values.dedup();
            if values.is_empty() {
                Err(Error::setting(parameter, "requires at least one value"))
            } else {
                Ok(values)
            }
        };
        let (l1_values, mut l2_values) =
            (sort_values(Parameter::L1, &self.l1)?, sort_values(Parameter::L2, &self.l2)?);
        if !options.algorithm.is_likelihood_based() {
            return Err(Error::setting(
                Parameter::Algorithm,
                format!("{} has no penalties to search", options.algorithm),
            ));
        }
        self.fold_count.map(validate_fold_count).transpose()?;
        let mut points = Vec::new();
        for l1 in l1_values {
            l2_values.reverse();
            points.extend(l2_values.iter().map(|&l2| Penalty { l1, l2 }));
        }
        points.iter().try_for_each(|&point| options.with_penalty(point).validate())?;
        Ok(points)
    }
}

/// The result of one candidate on one fold.
struct Fit {
    report: Report,
    nonzero_count: usize,
    iteration_count: usize,
}

impl Candidate {
    /// Combines the `fits` of `penalty` on each fold.
    fn from_fits(penalty: Penalty, fits: &[Fit], metric: Metric) -> Self {
        let summary = Summary::from_scores(fits.iter().map(|fit| fit.report.get_score(metric)));
        Self {
            penalty,
            score: summary.mean,
            standard_deviation: summary.standard_deviation,
            nonzero_count: fits.iter().map(|fit| fit.nonzero_count).sum::<usize>() / fits.len(),
            iteration_count: fits.iter().map(|fit| fit.iteration_count).sum(),
        }
    }
}

/// Returns the point beyond `best`, if `best` has the highest or the lowest positive value of a
/// penalty, and a higher score than every candidate with another value.
fn find_extension(candidates: &[Candidate], best: &Candidate) -> Option<Penalty> {
    let axes: [fn(&mut Penalty) -> &mut f64; 2] = [|it| &mut it.l2, |it| &mut it.l1];
    axes.into_iter().find_map(|select_axis| {
        let get_value = |candidate: &Candidate| *select_axis(&mut { candidate.penalty });
        let value = get_value(best);
        let others = Vec::from_iter(candidates.iter().filter(|it| get_value(it) != value));
        if value == 0.0 || others.is_empty() || others.iter().any(|it| it.score >= best.score) {
            return None;
        }
        // Rounded to one digit, these factors step through 0.1, 0.3, 1, 3, 10 in both directions.
        let factor = match others.iter().filter(|it| get_value(it) < value).count() {
            0 => 1.0 / 3.0,
            lower_count if lower_count == others.len() => 3.2,
            _ => return None,
        };
        let mut point = best.penalty;
        *select_axis(&mut point) = format!("{:.0e}", factor * value).parse().ok()?;
        Some(point)
    })
}

impl Trainer {
    /// Evaluates every point of `grid`, then trains on all of `corpus` with the best one. Folds train
    /// concurrently, and `callback` receives the iterations of one at a time. Returns `None` if it
    /// stops a fit before the final one.
    pub fn tune(
        &self,
        corpus: &Corpus,
        grid: &Grid,
        mut callback: impl FnMut(Event<'_>) -> ControlFlow<()> + Send,
    ) -> Result<Option<TuningResult>> {
        let full_job = self.create_job(&corpus.vocabulary, &corpus.sequences)?;
        let Some(mut search) = self.search_grid(corpus, &full_job, grid, &mut callback)? else {
            return Ok(None);
        };
        let initial_weights = search.trained.take().or_else(|| full_job.build_initial_weights());
        let options = self.options.with_penalty(search.candidates[search.best_index].penalty);
        let handler = &mut make_handler(&mut callback);
        let trained =
            self.train_job(&full_job, &options, initial_weights.as_deref(), None, handler)?;
        Ok(Some(search.with_trained(trained)))
    }

    /// Like [`Self::tune`], but does not train the final model.
    pub fn search_penalties(
        &self,
        corpus: &Corpus,
        grid: &Grid,
        mut callback: impl FnMut(Event<'_>) -> ControlFlow<()> + Send,
    ) -> Result<Option<TuningResult<()>>> {
        let full_job = self.create_job(&corpus.vocabulary, &corpus.sequences)?;
        let search = self.search_grid(corpus, &full_job, grid, &mut callback)?;
        Ok(search.map(|search| search.with_trained(())))
    }

    fn select_holdout_method(&self, corpus: &Corpus, grid: &Grid) -> Result<HoldoutMethod> {
        let sequence_count = corpus.sequences.len();
        let is_small = corpus.sequences.get_token_count() <= MAX_SMALL_CORPUS_TOKENS;
        match (grid.fold_count, &self.dev) {
            (Some(fold_count), _) => Ok(HoldoutMethod::AllFolds(fold_count)),
            (None, Some(_)) => Ok(HoldoutMethod::Dev),
            (None, None) if sequence_count < 2 => {
                let count = format_count(sequence_count, "sequence");
                Err(Error::data(message![
                    format!("the corpus has only {count}, so none can be held out; pass "),
                    Parameter::Dev
                ]))
            }
            (None, None) if is_small => Ok(HoldoutMethod::AllFolds(sequence_count.min(5))),
            (None, None) => Ok(HoldoutMethod::OneFold(sequence_count.min(5))),
        }
    }

    /// If the candidates were fitted on `full_job`, the result has the weights of the best.
    fn search_grid(
        &self,
        corpus: &Corpus,
        full_job: &Job<'_>,
        grid: &Grid,
        callback: &mut FoldCallback<'_>,
    ) -> Result<Option<TuningResult<Option<Vec<f32>>>>> {
        let mut points = grid.build_points(&self.options)?;
        self.validate_for_folds()?;
        self.emit_warnings(full_job, &mut make_handler(callback))?;
        let holdout = self.select_holdout_method(corpus, grid)?;
        let folds = match holdout {
            HoldoutMethod::Dev => None,
            HoldoutMethod::OneFold(fold_count) | HoldoutMethod::AllFolds(fold_count) => {
                // The last point has the highest L1 penalty, and OWL-QN needs the most memory.
                let options = self.options.with_penalty(points[points.len() - 1]);
                Some(Folds::new(corpus, full_job, &options, fold_count)?)
            }
        };
        // On development data, the best score and its weights, from which the final fit starts.
        let mut best_fit: Option<(f64, Vec<f32>)> = None;
        let mut fit_on_holdout =
            |points: &[Penalty], callback: &mut FoldCallback<'_>| match (&folds, &self.dev) {
                (Some(folds), _) => folds.run_tasks(
                    holdout.get_score_count(),
                    callback,
                    &|_, job, holdout, handler| {
                        let initial_weights = job.build_initial_weights();
                        job.fit_candidates(points, initial_weights, holdout, handler, |_, _| {})
                    },
                ),
                (None, dev) => {
                    let dev =
                        dev.as_ref().expect("there are folds unless there is development data");
                    let best_weights = best_fit.as_ref().map(|(_, weights)| weights.clone());
                    let initial_weights = best_weights.or_else(|| full_job.build_initial_weights());
                    let handler = &mut make_handler(callback);
                    let fits = full_job.fit_candidates(
                        points,
                        initial_weights,
                        dev,
                        handler,
                        |score, weights| {
                            if best_fit.as_ref().is_none_or(|(best_score, _)| score > *best_score) {
                                best_fit = Some((score, weights.to_vec()));
                            }
                        },
                    );
                    Ok(fits?.map(|fits| vec![fits]))
                }
            };

        let max_candidate_count = points.len().saturating_add(grid.max_extension_count);
        let mut candidates = Vec::new();
        let (best_index, metric) = loop {
            let Some(fold_fits) = fit_on_holdout(&points, callback)? else { return Ok(None) };
            // The metric depends only on the labels of the data, so it is the same in each round.
            let metric = Metric::from_reports(fold_fits.iter().flatten().map(|fit| &fit.report));
            let mut fold_fits = Vec::from_iter(fold_fits.into_iter().map(Vec::into_iter));
            candidates.extend(points.iter().map(|&penalty| {
                let fits = Vec::from_iter(fold_fits.iter_mut().filter_map(Iterator::next));
                Candidate::from_fits(penalty, &fits, metric)
            }));
            let best_index = (0..candidates.len())
                .rev()
                .max_by(|&a, &b| candidates[a].score.total_cmp(&candidates[b].score))
                .unwrap_or(0);
            let extension = find_extension(&candidates, &candidates[best_index])
                .filter(|&point| self.options.with_penalty(point).validate().is_ok());
            let Some(point) = extension else { break (best_index, metric) };
            if candidates.len() >= max_candidate_count {
                let _ = callback(Event::Note(Note::BestOnBoundary));
                break (best_index, metric);
            }
            let _ = callback(Event::Note(Note::ExtendingGrid(point)));
            points = vec![point];
        };
        let trained = best_fit.map(|(_, weights)| weights);
        Ok(Some(TuningResult { candidates, best_index, metric, holdout, trained }))
    }
}

impl Job<'_> {
    /// Fits each of `points` from the weights of the one before, and calls `visit_weights` with its
    /// score on `holdout` and its weights. Returns `None` if a fit is interrupted.
    fn fit_candidates(
        &self,
        points: &[Penalty],
        mut initial_weights: Option<Vec<f32>>,
        holdout: &LabelledCorpus,
        handler: &mut EventHandler<'_>,
        mut visit_weights: impl FnMut(f64, &[f32]),
    ) -> Result<Option<Vec<Fit>>> {
        let mut fits = Vec::new();
        for &penalty in points {
            let mut options = self.trainer.options.with_penalty(penalty);
            options.tolerance.get_or_insert(CANDIDATE_TOLERANCE);
            options.period.get_or_insert(CANDIDATE_PERIOD);
            let fit =
                self.fit_and_evaluate(&options, initial_weights.as_deref(), holdout, handler)?;
            let Some((solution, report)) = fit else { return Ok(None) };
            let score = report.get_primary_score();
            let _ = handler(Event::Note(Note::CandidateScored { penalty, score }))?;
            visit_weights(score, &solution.weights);
            let weights = self.layout.add_base_weights(solution.weights[..].into());
            let nonzero_count = weights.iter().filter(|&&weight| weight != 0.0).count();
            fits.push(Fit { report, nonzero_count, iteration_count: solution.iteration_count });
            initial_weights = Some(solution.weights);
        }
        Ok(Some(fits))
    }
}
