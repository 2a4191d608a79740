//! `--init-as`.

use crate::scale::read_log;
use crate::test_directory::TestDirectory;

/// Creates a directory with `old.model`, and the data sets `new`, `corrections` and `held-out`.
fn make_test_directory() -> TestDirectory {
    let directory = TestDirectory::new();
    let text = std::fs::read_to_string("datasets/references/train.txt").unwrap();
    let sequences = Vec::from_iter(text.split_inclusive("\n\n"));
    directory.write_file("old", sequences[..400].concat());
    directory.write_file("corrections", sequences[400..403].concat() + "Zanzibar B-new\n");
    directory.write_file("new", sequences[400..700].concat());
    directory.write_file("held-out", sequences[700..].concat());
    directory.run_command("train old -o old.model --max-iterations 15").assert_success();
    directory
}

#[test]
fn prior_learns_new_sentences_and_keeps_held_out_accuracy() {
    let directory = make_test_directory();
    directory.run_command("train new --init old.model -o m --max-iterations 30").assert_success();
    let compute_gain = |data: &str| {
        directory.compute_accuracy(&format!("-m m {data}"))
            - directory.compute_accuracy(&format!("-m old.model {data}"))
    };
    assert!(compute_gain("new") > 0.0 && compute_gain("held-out") > -0.01);
}

#[test]
fn only_a_prior_learns_corrections_without_forgetting() {
    let directory = make_test_directory();
    let initial_accuracy = directory.compute_accuracy("-m old.model held-out");
    let train_model = |flags: &str| {
        let arguments = format!("train corrections --init old.model -o m --log-json log {flags}");
        directory.run_command(&arguments).assert_success();
        assert_eq!(directory.compute_accuracy("-m m corrections"), 1.0, "{flags}");
        let objective = read_log(&directory).last().unwrap()["objective"].as_f64().unwrap();
        (objective, initial_accuracy - directory.compute_accuracy("-m m held-out"))
    };
    let optimum = train_model("").0;
    for flags in
        ["-a lbfgs", "-a rprop", "-a sgd", "--backend scalar", "--dev corrections --patience 99"]
    {
        let (objective, accuracy_loss) = train_model(flags);
        assert!(accuracy_loss < 0.1, "{flags}: {accuracy_loss}");
        assert!(
            flags.contains("--dev") || (objective / optimum - 1.0).abs() < 0.1,
            "{flags}: {objective}"
        );
    }
    assert!(train_model("--init-as start").1 > 0.2);
    let run = directory
        .run_command("train corrections --init old.model -o m -a adagrad --max-iterations 1");
    assert!(run.stderr.contains("does not support --init-as prior"), "{run:?}");
}
