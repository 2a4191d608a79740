//! Compares with the optima and scores that CRFsuite, Wapiti and CRF++ reach on public corpora.
//! `CHAINCRF_SHARED` is the directory that contains `corpora/NAME/{train,test}.txt.xz`.

use std::io::Write;
use std::path::{Path, PathBuf};

use chaincrf::backend::Cpu;
use chaincrf::corpus::{Corpus, Dialect, LabelledCorpus, ReadOptions, Template};
use chaincrf::eval::Report;
use chaincrf::model::{Layout, Pairs, Space};
use chaincrf::train::{BackendPreference, DeviceConfig};
use chaincrf::train::{Options, Problem, Reason, Trainer};

use crate::{options, solve};

fn find_corpus_directory(corpus_name: &str) -> Option<PathBuf> {
    let shared_directory = std::env::var_os("CHAINCRF_SHARED");
    if shared_directory.is_none() {
        // The test harness captures `eprintln!`, but not direct writes to stderr.
        let _ = writeln!(std::io::stderr(), "skipped: CHAINCRF_SHARED is not set");
    }
    Some(Path::new(&shared_directory?).join("corpora").join(corpus_name))
}

fn read_training_corpus(directory: &Path, template: Option<&str>) -> Corpus {
    let open_template = |name| {
        Template::open(
            format!("{}/datasets/templates/{name}.txt", env!("CARGO_MANIFEST_DIR")),
            Dialect::Native,
        )
        .unwrap()
    };
    Corpus::read(
        [directory.join("train.txt.xz")],
        &ReadOptions { template: template.map(open_template), ..ReadOptions::default() },
    )
    .unwrap()
}

fn train_and_evaluate(
    directory: &Path,
    corpus: &Corpus,
    space: Space,
    options: Options,
) -> (f64, Report) {
    let dev = LabelledCorpus::read(
        directory.join("test.txt.xz"),
        &corpus.vocabulary,
        &ReadOptions::default(),
    );
    let trainer = Trainer {
        options,
        space,
        dev: Some(dev.unwrap()),
        hardware: DeviceConfig::new(BackendPreference::Cpu),
        ..Trainer::default()
    };
    let trained = trainer.train(corpus).unwrap();
    assert!(matches!(trained.reason, Reason::Converged | Reason::MaxIterations));
    (trained.objective, trained.dev.unwrap())
}

fn make_reference_space(features: Pairs) -> Space {
    Space { features, boundaries: false, ..Space::default() }
}

fn build_layout(corpus: &Corpus, features: Pairs) -> Layout {
    let vocabulary = &corpus.vocabulary;
    make_reference_space(features)
        .build_layout(
            &corpus.sequences,
            vocabulary.labels.len(),
            vocabulary.nodes.len(),
            vocabulary.edges.len(),
        )
        .unwrap()
}

/// With an L1 penalty, CRFsuite stops slightly above the optimum. Standard OWL-QN goes below
/// CRFsuite's objective within this test's iteration limit, and would need four times as many
/// iterations to converge.
#[test]
fn conll2000_objectives_match_crfsuite() {
    let Some(directory) = find_corpus_directory("conll2000") else { return };
    let corpus = read_training_corpus(&directory, Some("window"));
    assert_eq!(
        [Pairs::Seen, Pairs::All].map(|pairs| build_layout(&corpus, pairs).get_weight_count()),
        [456_807, 7_448_606]
    );
    for (l1, l2, optimum, max_undershoot, accuracy, f1) in
        [(0.0, 2.0, 12_769.026, 1e-4, 0.9595, 0.9359), (0.1, 0.2, 6387.671, 1e-3, 0.9610, 0.9389)]
    {
        for algorithm in ["auto", "lbfgs"] {
            let (objective, report) = train_and_evaluate(
                &directory,
                &corpus,
                make_reference_space(Pairs::Seen),
                options!("algorithm": algorithm, "l1": l1, "l2": l2, "gap": 2e-5, "max_iterations": 750),
            );
            assert!(
                (-max_undershoot..1e-4).contains(&(objective / optimum - 1.0)),
                "{algorithm}: {objective}"
            );
            assert!(
                (report.token_accuracy - accuracy).abs() < 1e-3
                    && (report.get_primary_score() - f1).abs() < 1e-3
            );
        }
    }
}

#[test]
fn edge_attributes_reach_the_optimum_of_wapiti_and_crfpp() {
    let Some(directory) = find_corpus_directory("conll2000") else { return };
    let mut text = String::new();
    let compressed = std::fs::File::open(directory.join("train.txt.xz")).unwrap();
    std::io::Read::read_to_string(&mut lzma_rust2::XzReader::new(compressed, true), &mut text)
        .unwrap();
    let subset_directory = tempfile::tempdir().unwrap();
    std::fs::write(
        subset_directory.path().join("train.txt.xz"),
        String::from_iter(text.split_inclusive("\n\n").take(1000)),
    )
    .unwrap();
    let corpus = read_training_corpus(subset_directory.path(), Some("edges"));
    let layout = build_layout(&corpus, Pairs::All);
    assert_eq!(
        (corpus.sequences.get_token_count(), layout.get_weight_count()),
        (23_719, 1_722_020)
    );
    let solution = solve(
        &Cpu::new(),
        Problem { layout: &layout, sequences: &corpus.sequences, initial_weights: None },
        &options!("l2": 2, "gap": 2e-5),
    );
    assert!((solution.objective / 1930.400 - 1.0).abs() < 1e-4, "{}", solution.objective);
}

#[test]
fn default_options_reach_minimum_scores() {
    for (name, min_score) in [("conll2000", 0.94), ("ud-en-ewt-xpos", 0.935)] {
        let Some(directory) = find_corpus_directory(name) else { return };
        let (_, report) = train_and_evaluate(
            &directory,
            &read_training_corpus(&directory, None),
            Space::default(),
            Options::default(),
        );
        assert!(report.get_primary_score() >= min_score, "{name}: {}", report.get_primary_score());
    }
}

/// The CPU backend stores its history in reduced precision, so the iterates diverge slowly.
#[cfg(feature = "gpu")]
#[test]
fn gpu_matches_cpu_in_first_conll2000_iterations() {
    let (Some(directory), Some(gpu)) =
        (find_corpus_directory("conll2000"), crate::convergence::open_gpu())
    else {
        return;
    };
    let corpus = read_training_corpus(&directory, Some("window"));
    let layout = build_layout(&corpus, Pairs::Seen);
    let problem = Problem { layout: &layout, sequences: &corpus.sequences, initial_weights: None };
    let options = options!("algorithm": "lbfgs", "l2": 2, "max_iterations": 3);
    let (cpu_objective, gpu_objective) =
        (solve(&Cpu::new(), problem, &options).objective, solve(&gpu, problem, &options).objective);
    assert!(
        (gpu_objective / cpu_objective - 1.0).abs() < 5e-3,
        "GPU objective {gpu_objective}, CPU objective {cpu_objective}"
    );
    let options = Options { max_iterations: Some(1), ..options };
    let (cpu_objective, gpu_objective) =
        (solve(&Cpu::new(), problem, &options).objective, solve(&gpu, problem, &options).objective);
    assert!(
        (gpu_objective / cpu_objective - 1.0).abs() < 1e-5,
        "GPU objective {gpu_objective}, CPU objective {cpu_objective}"
    );
}
