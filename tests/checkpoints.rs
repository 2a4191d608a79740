//! Tests that interrupted and resumed runs match uninterrupted ones.

use std::ops::ControlFlow;
use std::path::Path;

use chaincrf::corpus::{Corpus, Dialect, LabelledCorpus, ReadOptions, Template};
use chaincrf::train::{
    Algorithm, CheckpointConfig, Event, Options, Reason, Trainer, TrainingResult,
};
use chaincrf::train::{BackendPreference, DeviceConfig};
use chaincrf::{Error, Result};
use twox_hash::XxHash3_64;

const TEMPLATE: &str = "U0:%x[0,0]\nU1:%x[-1,0]\nB\n";

/// Reads the first `sequence_count` sequences of the sample corpus.
fn read_corpus(sequence_count: usize) -> Corpus {
    let text = std::fs::read_to_string("datasets/references/test.txt").unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, String::from_iter(text.split_inclusive("\n\n").take(sequence_count)))
        .unwrap();
    let template = Some(Template::parse(TEMPLATE, Dialect::Native).unwrap());
    Corpus::read([&file], &ReadOptions { template, ..Default::default() }).unwrap()
}

fn make_trainer(
    algorithm: Algorithm,
    backend: BackendPreference,
    max_iterations: usize,
) -> Trainer {
    let options = Options { algorithm, max_iterations: Some(max_iterations), ..Default::default() };
    Trainer { options, hardware: DeviceConfig::new(backend), ..Default::default() }
}

fn with_checkpoint(trainer: Trainer, path: &Path) -> Trainer {
    let checkpoint = Some(CheckpointConfig { path: path.into(), interval: None, resume: true });
    Trainer { checkpoint, ..trainer }
}

/// Runs at most one iteration. Returns the result and the number of that iteration, if one ran.
fn run_one_iteration(
    trainer: &Trainer,
    corpus: &Corpus,
) -> Result<(TrainingResult, Option<usize>)> {
    let mut last_iteration = None;
    let trained = trainer.train_with(corpus, |event| {
        let Event::Iteration(progress, _) = event else { return ControlFlow::Continue(()) };
        last_iteration = Some(progress.iteration);
        ControlFlow::Break(())
    })?;
    Ok((trained, last_iteration))
}

/// Interrupts and resumes a run after every iteration, and asserts that the model equals that of an
/// uninterrupted run.
fn assert_resumes(trainer: Trainer, corpus: &Corpus) -> Reason {
    let (uninterrupted, directory) = (trainer.train(corpus).unwrap(), tempfile::tempdir().unwrap());
    let trainer = with_checkpoint(trainer, &directory.path().join("state"));
    let name = (trainer.options.algorithm, trainer.hardware.preference);
    for iteration in 1..=uninterrupted.iterations {
        assert_eq!(run_one_iteration(&trainer, corpus).unwrap().1, Some(iteration), "{name:?}");
    }
    let (last, last_iteration) = run_one_iteration(&trainer, corpus).unwrap();
    assert!(
        last_iteration.is_none() && last.model.to_bytes() == uninterrupted.model.to_bytes(),
        "{name:?}"
    );
    last.reason
}

#[test]
fn every_algorithm_resumes_to_identical_model() {
    let corpus = read_corpus(12);
    for (algorithm, _) in Algorithm::NAMES {
        let max_iterations = if algorithm == Algorithm::Auto { 22 } else { 9 };
        assert_resumes(make_trainer(algorithm, BackendPreference::Cpu, max_iterations), &corpus);
    }
    for algorithm in [Algorithm::Auto, Algorithm::Sgd] {
        assert_resumes(make_trainer(algorithm, BackendPreference::Scalar, 9), &corpus);
    }
}

#[cfg(feature = "gpu")]
#[test]
fn gpu_run_resumes_to_identical_model() {
    match make_trainer(Algorithm::Lbfgs, BackendPreference::Gpu, 1).train(&read_corpus(1)) {
        Err(Error::Device(message)) if std::env::var_os("CHAINCRF_REQUIRE_GPU").is_none() => {
            use std::io::Write;
            let _ = writeln!(std::io::stderr(), "skipped: {message}");
        }
        _ => {
            _ = assert_resumes(
                make_trainer(Algorithm::Auto, BackendPreference::Gpu, 6),
                &read_corpus(2),
            )
        }
    }
}

#[test]
fn convergence_and_early_stopping_state_is_restored() {
    let corpus = read_corpus(12);
    let mut loose_tolerance = make_trainer(Algorithm::Sgd, BackendPreference::Cpu, 100);
    (loose_tolerance.options.tolerance, loose_tolerance.options.period) = (Some(0.05), Some(3));
    assert_eq!(assert_resumes(loose_tolerance, &corpus), Reason::ToleranceReached);

    let path = "datasets/references/test.txt";
    let dev = Some(LabelledCorpus::read(path, &corpus.vocabulary, &Default::default()).unwrap());
    let early_stopping = Trainer {
        dev,
        patience: Some(3),
        ..make_trainer(Algorithm::Lbfgs, BackendPreference::Cpu, 100)
    };
    assert_eq!(assert_resumes(early_stopping, &corpus), Reason::EarlyStopping);
}

#[test]
fn mismatched_run_is_rejected_and_error_names_the_difference() {
    let (data, directory) = (read_corpus(5), tempfile::tempdir().unwrap());
    let path = directory.path().join("state");
    let make_original =
        || with_checkpoint(make_trainer(Algorithm::Auto, BackendPreference::Cpu, 3), &path);
    make_original().train(&data).unwrap();
    let get_resume_error = |change: fn(&mut Trainer), data: &Corpus| {
        let mut trainer = make_original();
        change(&mut trainer);
        trainer.train(data).unwrap_err().to_string()
    };
    for (expected_message, error_message) in [
        ("and is now 2.0", get_resume_error(|trainer| trainer.options.l2 = Some(2.0), &data)),
        ("seed was 0 and is now 1", get_resume_error(|trainer| trainer.options.seed = 1, &data)),
        (
            "history was not set and is now 3",
            get_resume_error(|trainer| trainer.options.history = Some(3), &data),
        ),
        (
            "boundaries was on and is now off",
            get_resume_error(|trainer| trainer.space.boundaries = false, &data),
        ),
        (
            "backend was cpu",
            get_resume_error(
                |trainer| trainer.hardware.preference = BackendPreference::Scalar,
                &data,
            ),
        ),
        (
            "max_iterations below 11",
            get_resume_error(|trainer| trainer.options.max_iterations = None, &data),
        ),
        ("the training data", get_resume_error(|_| (), &read_corpus(6))),
    ] {
        assert!(error_message.contains(expected_message), "{error_message}");
    }
    let mut relabelled_data = data.clone();
    relabelled_data.sequences.labels.to_mut()[0] += 1;
    assert!(get_resume_error(|_| (), &relabelled_data).contains("the training data"));
}

#[test]
fn corrupt_checkpoint_is_rejected_or_gives_finite_objective() {
    let (corpus, directory) = (read_corpus(1), tempfile::tempdir().unwrap());
    let path = directory.path().join("state");
    with_checkpoint(make_trainer(Algorithm::Lbfgs, BackendPreference::Cpu, 3), &path)
        .train(&corpus)
        .unwrap();
    let (bytes, extended) =
        (std::fs::read(&path).unwrap(), make_trainer(Algorithm::Lbfgs, BackendPreference::Cpu, 4));
    let extended = with_checkpoint(extended, &path);
    let resume = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        extended.train(&corpus)
    };
    // An empty file is a placeholder, and one without the signature is of another kind.
    let is_rejected = |bytes: &[u8]| {
        bytes.is_empty() || matches!(resume(bytes), Err(Error::File { .. } | Error::Io { .. }))
    };
    // The scalars and the index are at the two ends of the file.
    for offset in (0..600).chain(bytes.len() - 2400..bytes.len() - 8).step_by(29) {
        let mut corrupted = bytes.clone();
        corrupted[offset] ^= 0x41;
        assert!(is_rejected(&bytes[..offset]) && is_rejected(&corrupted));
        let (body, checksum) = corrupted.split_last_chunk_mut().unwrap();
        *checksum = XxHash3_64::oneshot(body).to_le_bytes();
        assert!(resume(&corrupted).map_or(true, |trained| trained.objective.is_finite()));
    }
}

#[test]
fn out_of_range_counts_do_not_panic() {
    let (corpus, directory) = (read_corpus(5), tempfile::tempdir().unwrap());
    for (algorithm, array) in
        [(Algorithm::Adagrad, "paid"), (Algorithm::Adagrad, "epochs"), (Algorithm::Pa, "epochs")]
    {
        let path = directory.path().join(format!("{algorithm}.{array}"));
        with_checkpoint(make_trainer(algorithm, BackendPreference::Cpu, 1), &path)
            .train(&corpus)
            .unwrap();
        let mut bytes = std::fs::read(&path).unwrap();
        let (body, checksum) = bytes.split_last_chunk_mut().unwrap();
        let (rest, start) = body.split_last_chunk().unwrap();
        let index: serde_json::Value =
            serde_json::from_slice(&rest[u64::from_le_bytes(*start) as usize..]).unwrap();
        body[index["arrays"][array]["start"].as_u64().unwrap() as usize + 7] = 0x3f;
        *checksum = XxHash3_64::oneshot(body).to_le_bytes();
        std::fs::write(&path, bytes).unwrap();
        let resumed = with_checkpoint(make_trainer(algorithm, BackendPreference::Cpu, 2), &path)
            .train(&corpus);
        assert_eq!(matches!(resumed, Err(Error::File { .. })), array == "epochs");
    }
}

/// The fixtures were written with version 1 of each format, and must never be regenerated.
#[test]
fn version_1_corpus_and_checkpoint_are_readable() {
    let corpus = Corpus::read(["tests/fixtures/version-1.corpus"], &Default::default()).unwrap();
    assert_eq!((corpus.sequences.len(), corpus.sequences.get_token_count()), (3, 9));
    assert_eq!(corpus.vocabulary.nodes.get(0), b"U1:_B-1");
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("state");
    std::fs::copy("tests/fixtures/version-1.checkpoint", &path).unwrap();
    let mut trainer = make_trainer(Algorithm::Lbfgs, BackendPreference::Cpu, 4);
    (trainer.options.l2, trainer.options.history) = (Some(0.1), Some(2));
    let (uninterrupted, resuming) =
        (trainer.train(&corpus).unwrap(), with_checkpoint(trainer, &path));
    let (resumed, last_iteration) = run_one_iteration(&resuming, &corpus).unwrap();
    assert_eq!(last_iteration, Some(4));
    assert!((resumed.objective / uninterrupted.objective - 1.0).abs() < 1e-4);
}
