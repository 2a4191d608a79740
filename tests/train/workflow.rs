//! Tests of warm starts, early stopping and penalty tuning.

use std::ops::ControlFlow;

use chaincrf::corpus::{Corpus, LabelledCorpus, ReadOptions};
use chaincrf::decode::{Decoder, Request, Scratch};
use chaincrf::model::Model;
use chaincrf::train::{Event, Grid, InitAs, ModelOptions, Reason, Trainer, WarmStart};

use crate::{options, parse_corpus};

/// Reads 30 training sequences and the whole test set of the sample corpus.
fn read_reference_data() -> (Corpus, LabelledCorpus) {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/datasets/references");
    let text = std::fs::read_to_string(format!("{directory}/train.txt")).unwrap();
    let corpus =
        parse_corpus("data.txt", &String::from_iter(text.split_inclusive("\n\n").take(30)));
    let dev = LabelledCorpus::read(
        format!("{directory}/test.txt"),
        &corpus.vocabulary,
        &ReadOptions::default(),
    )
    .unwrap();
    (corpus, dev)
}

/// Returns the score of the best path for the tokens `x y`.
fn compute_best_score(model: &Model) -> f64 {
    let mut batch = chaincrf::corpus::Batch::default();
    batch.push_rows([["x"], ["y"]]).unwrap();
    let mut encoder = chaincrf::corpus::Encoder::new(model.get_vocabulary());
    let decoder = Decoder::new(model.get_layout(), model.get_weights(), None).unwrap();
    let lattices = decoder.bind_sequences(encoder.encode(&batch).unwrap()).unwrap();
    lattices.decode(0, &Request::default(), &mut Scratch::default()).unwrap().get_best_path().score
}

#[test]
fn warm_start_copies_all_weights_into_larger_model() {
    let first_model =
        Trainer::default().train(&parse_corpus("a.txt", "x A\ny B\n\ny B\nz C\n")).unwrap().model;
    let mut new_corpus = parse_corpus("b.txt", "w D\nz C\nq B\n");
    let init = Some(WarmStart::new(&first_model, &mut new_corpus).unwrap());
    // One epoch with a negligible learning rate preserves the initial weights.
    let options = options!("algorithm": "sgd", "eta": 1e-12, "max_iterations": 1);
    let second_model =
        Trainer { init, options, ..Trainer::default() }.train(&new_corpus).unwrap().model;
    assert_eq!(
        Vec::from_iter(second_model.get_vocabulary().labels.iter()),
        [b"D", b"C", b"B", b"A"]
    );
    assert!(
        compute_best_score(&first_model) > 1.0
            && (compute_best_score(&second_model) - compute_best_score(&first_model)).abs() < 1e-5
    );
}

#[test]
fn warm_start_reaches_cold_start_optimum() {
    let (mut corpus, _) = read_reference_data();
    let make_trainer =
        |init| Trainer { options: options!("gap": 2e-5), init, ..Trainer::default() };
    let cold_start = make_trainer(None).train(&corpus).unwrap();
    let unrelated_model =
        Trainer::default().train(&crate::parse_corpus("a.txt", "x O\ny O\n")).unwrap().model;
    for (model, iteration_bound) in
        [(&unrelated_model, usize::MAX), (&cold_start.model, cold_start.iterations / 2)]
    {
        let mut init = WarmStart::new(model, &mut corpus).unwrap();
        init.init_as = InitAs::Start;
        let warm_start = make_trainer(Some(init)).train(&corpus).unwrap();
        assert!(
            (warm_start.objective / cold_start.objective - 1.0).abs() < 2e-4
                && warm_start.iterations < iteration_bound
        );
    }
}

#[test]
fn early_stopping_returns_best_scoring_weights() {
    let ((corpus, dev), mut scores) = (read_reference_data(), Vec::new());
    let options = options!("algorithm": "lbfgs", "l2": 0.001);
    let trainer = Trainer { options, dev: Some(dev), patience: Some(4), ..Trainer::default() };
    let trained = trainer.train_with(&corpus, |event| {
        if let Event::Iteration(progress, report) = event {
            scores.push((report.unwrap().get_primary_score(), progress.metrics.objective));
        }
        ControlFlow::Continue(())
    });
    let (trained, (best_score, best_objective)) = (trained.unwrap(), scores[scores.len() - 5]);
    assert!(
        trained.reason == Reason::EarlyStopping
            && scores.iter().all(|&(score, _)| score <= best_score)
    );
    assert_eq!(trained.dev.unwrap().get_primary_score(), best_score);
    assert!((trained.objective / best_objective - 1.0).abs() < 1e-5);
}

#[test]
fn tuning_selects_best_candidate_and_trains_to_convergence() {
    for (with_dev, fold_count) in [(true, None), (false, None), (true, Some(3))] {
        let (corpus, dev) = read_reference_data();
        let grid =
            Grid { l1: vec![0.0, 20.0], l2: vec![0.3, 300.0], fold_count, max_extension_count: 0 };
        let trainer = Trainer { dev: with_dev.then_some(dev), ..Trainer::default() };
        let tuned = trainer.tune(&corpus, &grid, |_| ControlFlow::Continue(())).unwrap().unwrap();
        let best = tuned.candidates[tuned.best_index];
        assert_eq!((tuned.candidates.len(), best.penalty.l1, best.penalty.l2), (4, 0.0, 0.3));
        assert!(best.score < 0.99, "held-out data leaked into training");
        let direct =
            Trainer { options: options!("l2": 0.3), ..Trainer::default() }.train(&corpus).unwrap();
        assert!((tuned.trained.objective / direct.objective - 1.0).abs() < 3e-2);
    }
}

#[test]
fn handler_reason_ends_run_without_continuation() {
    // The large attribute value makes the problem ill-conditioned, so `auto` may continue the run.
    let corpus = parse_corpus("a.items", "A\ta:1e6\nB\tb\n\nB\tb\nA\tc\n");
    let trained = Trainer::default()
        .try_train_with(&corpus, |_| Ok(ControlFlow::Break(Reason::Converged)))
        .unwrap();
    assert_eq!((trained.reason, trained.iterations), (Reason::Converged, 1));
    assert_eq!(trained.model.get_settings().training["reason"], "converged");
}

#[test]
fn new_trainer_inherits_unset_model_options() {
    let mut corpus = parse_corpus("a.txt", "x A\ny B\n");
    let model_options = ModelOptions { boundaries: Some(false), ..ModelOptions::default() };
    let first = Trainer::new(&mut corpus, &model_options, None).unwrap();
    assert_eq!(first.space.features, chaincrf::model::Pairs::All);
    let model = first.train(&corpus).unwrap().model;
    let second = Trainer::new(&mut corpus, &ModelOptions::default(), Some(&model)).unwrap();
    assert_eq!((second.space, second.init.is_some()), (first.space, true));
}
