//! Compares every likelihood-based algorithm with the optimum, which the f64 gradient verifies.

use std::ops::ControlFlow;

use chaincrf::backend::{Cpu, InferenceBackend, Penalty, Scalar, TrainingBackend};
use chaincrf::corpus::{Sequences, UNKNOWN};
use chaincrf::model::{Layout, ModelKind, Pairs, Space};
use chaincrf::synthetic::SyntheticConfig;
use chaincrf::train::{Algorithm, Options, Problem, Reason, minimise};

use crate::{options, solve};

pub struct TestProblem {
    pub layout: Layout,
    pub sequences: Sequences,
}

impl TestProblem {
    pub fn with_defaults() -> Self {
        Self::new(Self::make_config(), Space::default(), |_| {})
    }

    fn make_config() -> SyntheticConfig {
        SyntheticConfig {
            token_count: 1500,
            label_count: 5,
            length_range: 1..=12,
            attributes_per_token: 4,
            max_node_count: Some(120),
            ..SyntheticConfig::default()
        }
    }

    fn new(config: SyntheticConfig, space: Space, modify: impl Fn(&mut Sequences)) -> Self {
        let mut corpus = config.generate_corpus().unwrap();
        modify(&mut corpus.sequences);
        let layout = space
            .build_layout(
                &corpus.sequences,
                corpus.label_count,
                corpus.node_count,
                corpus.edge_count,
            )
            .unwrap();
        Self { layout, sequences: corpus.sequences }
    }

    /// Returns convex problems that cover every kind of weight.
    fn make_convex_cases() -> Vec<Self> {
        let (config, space) = (Self::make_config(), Space::default());
        let set_weights = |data: &mut Sequences| {
            data.weights =
                Some((0..data.len()).map(|sequence| [1.0, 0.0, 2.0][sequence % 3]).collect())
        };
        vec![
            Self::with_defaults(),
            Self::new(
                SyntheticConfig { label_count: 3, has_values: true, ..config.clone() },
                Space { features: Pairs::All, ..space },
                set_weights,
            ),
            Self::new(
                SyntheticConfig { edge_attributes_per_token: 1, ..config.clone() },
                Space { transitions: Some(Pairs::Seen), ..space },
                |_| {},
            ),
            Self::new(config.clone(), Space { kind: ModelKind::Memm, ..space }, |_| {}),
            Self::new(config, Space { kind: ModelKind::Maxent, ..space }, |_| {}),
        ]
    }

    pub fn as_problem(&self) -> Problem<'_> {
        Problem { layout: &self.layout, sequences: &self.sequences, initial_weights: None }
    }

    /// Returns the objective at `weights`, and the largest magnitude in its pseudo-gradient.
    fn evaluate_weights(&self, weights: &[f32], penalty: Penalty) -> (f64, f64) {
        let Penalty { l1, l2 } = penalty;
        let (weights, mut gradient) =
            (Scalar.upload_vector(weights).unwrap(), vec![0.0; weights.len()]);
        let mut batch = Scalar.prepare_batch(&self.layout, &self.sequences).unwrap();
        let loss = Scalar.compute_gradient(&mut batch, &weights, &mut gradient).unwrap();
        let pseudo_gradient_magnitude = |(&w, &g): (&f64, &f64)| {
            if w == 0.0 { g.abs() - l1 } else { (g + l2 * w + l1 * w.signum()).abs() }
        };
        let penalty: f64 = weights.iter().map(|w| l1 * w.abs() + l2 * w * w / 2.0).sum();
        (
            loss + penalty,
            weights.iter().zip(&gradient).map(pseudo_gradient_magnitude).fold(0.0, f64::max),
        )
    }

    fn compute_optimum(&self, penalty: Penalty) -> f64 {
        let options =
            options!("algorithm": "lbfgs", "l1": penalty.l1, "l2": penalty.l2, "tolerance": 1e-9);
        let (objective, max_gradient) = self
            .evaluate_weights(&solve(&Cpu::new(), self.as_problem(), &options).weights, penalty);
        assert!(
            max_gradient < 0.01,
            "the pseudo-gradient has an element of magnitude {max_gradient}"
        );
        objective
    }

    /// Asserts that training converges to within the relative gap `max_gap` of the optimum, and
    /// reports its objective correctly.
    #[track_caller]
    fn assert_converges(&self, backend: &impl TrainingBackend, options: &Options, max_gap: f64) {
        let gap = (options.algorithm == Algorithm::Auto).then_some(0.2 * max_gap);
        let solution = solve(backend, self.as_problem(), &Options { gap, ..options.clone() });
        let (objective, _) = self.evaluate_weights(&solution.weights, options.get_penalty());
        let gap = objective / self.compute_optimum(options.get_penalty()) - 1.0;
        let context = format!(
            "{} on {}, {:?}, {:?}",
            options.algorithm,
            backend.get_name(),
            options.get_penalty(),
            self.layout.get_kind()
        );
        assert_eq!(solution.reason, Reason::Converged, "{context}");
        assert!(gap < max_gap, "{context}: the relative gap to the optimum is {gap}");
        assert!(
            (solution.objective / objective - 1.0).abs() < 1e-5,
            "{context}: the reported objective is incorrect"
        );
    }
}

const PENALTIES: [(f64, f64); 3] = [(0.0, 1.0), (0.3, 0.3), (0.5, 0.0)];

/// Returns the options of `algorithm` for each entry of `PENALTIES` that it supports.
fn list_options(algorithm: &str) -> impl Iterator<Item = Options> {
    let all_options =
        PENALTIES.map(|(l1, l2)| options!("algorithm": algorithm, "l1": l1, "l2": l2));
    all_options.into_iter().filter(|options| options.validate().is_ok())
}

#[test]
fn quasi_newton_methods_converge_within_1e_minus_4() {
    for case in TestProblem::make_convex_cases() {
        list_options("auto")
            .chain(list_options("lbfgs"))
            .for_each(|options| case.assert_converges(&Cpu::new(), &options, 1e-4));
    }
    list_options("auto")
        .chain(list_options("owlqn"))
        .for_each(|options| TestProblem::with_defaults().assert_converges(&Scalar, &options, 1e-4));
}

#[test]
fn other_likelihood_algorithms_converge_within_two_percent() {
    for case in TestProblem::make_convex_cases() {
        for options in
            ["sgd", "asgd", "sgd-l1", "adagrad", "rprop", "bcd"].into_iter().flat_map(list_options)
        {
            case.assert_converges(&Cpu::new(), &options, 0.02);
        }
    }
    let case = TestProblem::with_defaults();
    case.assert_converges(
        &Cpu::new(),
        &options!("algorithm": "rprop", "l2": 1, "backtrack": false),
        0.02,
    );
    case.assert_converges(
        &Cpu::new(),
        &options!("algorithm": "sgd", "l2": 1, "batch_size": 64),
        0.02,
    );
    case.assert_converges(&Scalar, &options!("algorithm": "sgd", "l2": 1), 0.02);
}

#[test]
fn auto_converges_when_long_sequences_are_chunked() {
    let case = TestProblem::new(
        SyntheticConfig {
            token_count: 6000,
            length_range: 500..=1500,
            ..TestProblem::make_config()
        },
        Space::default(),
        |_| {},
    );
    case.assert_converges(&Cpu::new(), &options!("l2": 1), 1e-4);
}

/// The loss is not convex with partial labels, so this test requires only a stationary point.
#[test]
fn partial_labels_are_trained_by_marginal_likelihood() {
    let hide_labels = |data: &mut Sequences| {
        data.labels.to_mut().iter_mut().step_by(3).for_each(|label| *label = UNKNOWN)
    };
    let (case, options) = (
        TestProblem::new(TestProblem::make_config(), Space::default(), hide_labels),
        options!("l2": 1, "tolerance": 1e-9),
    );
    let solution = solve(&Cpu::new(), case.as_problem(), &options);
    let (objective, max_gradient) = case.evaluate_weights(&solution.weights, options.get_penalty());
    assert!(
        max_gradient < 0.01
            && objective
                < 0.9 * TestProblem::with_defaults().compute_optimum(options.get_penalty())
    );
}

#[test]
fn l1_penalty_produces_exact_zeros() {
    let case = TestProblem::with_defaults();
    for algorithm in ["auto", "owlqn", "sgd-l1", "rprop", "bcd"] {
        let weights =
            solve(&Cpu::new(), case.as_problem(), &options!("algorithm": algorithm, "l1": 3))
                .weights;
        let nonzero_count = weights.iter().filter(|&&w| w != 0.0).count();
        assert!(
            (1..weights.len() / 2).contains(&nonzero_count),
            "{algorithm}: {nonzero_count} of {} weights are nonzero",
            weights.len()
        );
    }
}

#[test]
fn interruption_returns_last_accepted_point() {
    let case = TestProblem::with_defaults();
    for (algorithm, _) in Algorithm::NAMES {
        let (options, mut last_weights) = (Options { algorithm, ..Options::default() }, Vec::new());
        let solution = minimise(&Cpu::new(), case.as_problem(), &options, |progress| {
            last_weights = progress.copy_weights()?;
            Ok(if progress.iteration == 3 {
                ControlFlow::Break(Reason::Interrupted)
            } else {
                ControlFlow::Continue(())
            })
        })
        .unwrap();
        assert_eq!((solution.reason, solution.iteration_count), (Reason::Interrupted, 3));
        assert!(
            solution.weights == last_weights && last_weights.iter().any(|&w| w != 0.0),
            "{algorithm}"
        );
    }
}

/// Near the optimum, the first trial of unit length overshoots, and `max_linesearch` allows no
/// second.
#[test]
fn failed_line_search_is_reported_and_returns_initial_weights() {
    let case = TestProblem::with_defaults();
    let initial_weights =
        solve(&Cpu::new(), case.as_problem(), &options!("l2": 1, "max_iterations": 8)).weights;
    let options = options!("algorithm": "lbfgs", "l2": 1, "max_linesearch": 1, "tolerance": 0);
    let solution = solve(
        &Cpu::new(),
        Problem { initial_weights: Some(&initial_weights), ..case.as_problem() },
        &options,
    );
    assert_eq!((solution.reason, solution.weights), (Reason::Stalled, initial_weights));
}

#[test]
fn weights_are_identical_for_any_thread_count() {
    let case = TestProblem::new(
        SyntheticConfig { token_count: 6000, ..TestProblem::make_config() },
        Space::default(),
        |_| {},
    );
    let all_options = Algorithm::NAMES.map(|(_, name)| options!("algorithm": name, "max_iterations": if name == "auto" { 16 } else { 2 }));
    for options in all_options
        .into_iter()
        .chain([options!("algorithm": "sgd", "batch_size": 200, "max_iterations": 2)])
    {
        let train_on_threads = |thread_count, options: &Options| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap();
            pool.install(|| solve(&Cpu::new(), case.as_problem(), options).weights)
        };
        assert!(
            train_on_threads(1, &options) == train_on_threads(3, &options),
            "{}",
            options.algorithm
        );
        let uses_seed = !matches!(
            options.algorithm,
            Algorithm::Lbfgs | Algorithm::Owlqn | Algorithm::Rprop | Algorithm::Bcd
        );
        assert_eq!(
            train_on_threads(1, &options)
                != train_on_threads(1, &Options { seed: 1, ..options.clone() }),
            uses_seed
        );
    }
}

/// The corpus is large enough for a sharded warm start, and for blocks from a sample.
#[test]
fn default_weights_of_large_corpus_are_identical_for_any_thread_count() {
    for label_count in [3, 6] {
        let config = SyntheticConfig {
            token_count: 160_000,
            label_count,
            max_node_count: Some(3000),
            ..TestProblem::make_config()
        };
        let case = TestProblem::new(config, Space::default(), |_| {});
        let [first, second] = [1, 3].map(|thread_count| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap();
            pool.install(|| solve(&Cpu::new(), case.as_problem(), &options!("max_iterations": 6)))
        });
        assert!(first.weights == second.weights, "{label_count} labels");
    }
}

#[cfg(feature = "gpu")]
pub fn open_gpu() -> Option<chaincrf::backend::gpu::Gpu> {
    use chaincrf::backend::gpu::{Gpu, Options};
    crate::adapter::unwrap_or_skip(Gpu::open(&Options {
        allow_software: true,
        ..Options::default()
    }))
    .pop()
}

#[cfg(feature = "gpu")]
#[test]
fn gpu_converges_and_is_deterministic() {
    let (Some(gpu), case) = (open_gpu(), TestProblem::with_defaults()) else { return };
    let options = options!("l2": 1, "batch_size": 16);
    case.assert_converges(&gpu, &options, 1e-4);
    case.assert_converges(&gpu, &options!("algorithm": "owlqn", "l1": 0.3, "l2": 0.3), 1e-4);
    case.assert_converges(&gpu, &options!("algorithm": "sgd", "l2": 1, "batch_size": 32), 0.02);
    assert!(
        solve(&gpu, case.as_problem(), &options).weights
            == solve(&gpu, case.as_problem(), &options).weights
    );
}

#[cfg(feature = "gpu")]
#[test]
fn device_loss_returns_an_accepted_point() {
    let (Some(gpu), case) = (open_gpu(), TestProblem::with_defaults()) else { return };
    let mut objectives = Vec::new();
    let solution = minimise(&gpu, case.as_problem(), &options!("algorithm": "lbfgs"), |progress| {
        objectives.push(progress.metrics.objective);
        if progress.iteration == 3 {
            gpu.lose_device();
        }
        Ok(ControlFlow::Continue(()))
    })
    .unwrap();
    assert!(solution.reason == Reason::DeviceLost && solution.device_error.is_some());
    assert!((solution.objective / objectives[solution.iteration_count - 1] - 1.0).abs() < 1e-5);
}
