//! `train --mpi`, as three ranks of MPICH on this machine, over shared memory.

#![cfg(all(feature = "mpi", unix))]

use std::process::{Command, Stdio};

use crate::scale::{are_files_equal, make_sample_directory, read_log, wait_for_progress};
use crate::test_directory::TestDirectory;

/// Builds an `mpirun` command for `train` with `arguments`. Each rank writes its process id to
/// `pid.RANK`.
fn make_mpi_command(directory: &TestDirectory, arguments: &str) -> Command {
    let mut command = Command::new("mpirun.mpich");
    command.current_dir(directory.get_path(".")).env("UCX_TLS", "self,sm");
    command.args("-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1 -n 3 sh -c".split(' '));
    command
        .arg(format!("echo $$ > pid.$PMI_RANK; exec \"$0\" train --mpi --threads 1 {arguments}"));
    command.arg(env!("CARGO_BIN_EXE_chaincrf")).stdin(Stdio::null());
    command
}

#[track_caller]
fn train_with_mpi(directory: &TestDirectory, arguments: &str) {
    let output = make_mpi_command(directory, arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

fn read_final_objective(directory: &TestDirectory) -> f64 {
    read_log(directory).last().unwrap()["objective"].as_f64().unwrap()
}

#[test]
fn three_ranks_match_single_rank_objective() {
    let directory = make_sample_directory();
    directory.run_command("compile text -t template -o corpus").assert_success();
    // Extreme attribute values, and more than 64 labels, of which each rank's shard has a subset.
    let format_item = |index: usize| {
        format!(
            "L{}\ta{}:{}\tb{}\n{}",
            index / 4,
            index % 9,
            index * 9,
            index % 5,
            &"\n"[..index % 2]
        )
    };
    directory.write_file("a.items", String::from_iter((0..280).map(format_item)));
    for (arguments, tolerance) in [
        ("corpus --l2 5 --tolerance 1e-7", 1e-5),
        ("corpus --l2 5 --l1 0.5 -a lbfgs --max-iterations 6", 1e-5),
        ("corpus -a rprop --max-iterations 3 --transitions seen", 1e-3),
        ("corpus -a sgd --l2 5 --max-iterations 30", 0.05),
        // The preconditioner comes from the first shard, so only the optimum is the same.
        ("a.items -a lbfgs --l2 1 --gap 1e-3 --backend scalar --transitions seen", 2e-3),
    ] {
        let arguments = format!("{arguments} -o m --log-json log");
        directory.run_command(&format!("train {arguments}")).assert_success();
        let (start_event, single_rank_objective) =
            (read_log(&directory).remove(0), read_final_objective(&directory));
        train_with_mpi(&directory, &arguments);
        for key in ["sequences", "tokens", "weights"] {
            assert_eq!(read_log(&directory)[0][key], start_event[key], "{arguments}");
        }
        assert!(read_log(&directory)[0]["device"].as_str().unwrap().starts_with("3 ranks"));
        let mpi_objective = read_final_objective(&directory);
        assert!(
            (mpi_objective / single_rank_objective - 1.0).abs() < tolerance,
            "{arguments}: {mpi_objective} and {single_rank_objective}"
        );
    }
}

#[test]
fn killed_or_interrupted_rank_aborts_job_and_checkpoint_resumes() {
    let directory = make_sample_directory();
    directory.run_command("compile text -t template -o corpus").assert_success();
    let arguments = "corpus --max-iterations 30 --tolerance 0 --dev text --patience 30";
    train_with_mpi(&directory, &format!("{arguments} -o uninterrupted"));
    let arguments =
        format!("{arguments} -o m --checkpoint c --checkpoint-every 1 --resume --log-json log");
    for signal in ["KILL", "INT"] {
        directory.write_file("log", "");
        let mut job = make_mpi_command(&directory, &arguments);
        let mut job = job.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        wait_for_progress(&directory, &mut job);
        let mut kill = Command::new("sh");
        kill.current_dir(directory.get_path("."))
            .args(["-c", &format!("kill -{signal} $(cat pid.2)")]);
        // Under load, the job may exit before the signal is sent.
        let was_signalled = kill.status().unwrap().success();
        let succeeded = job.wait().unwrap().success();
        assert!(
            !was_signalled
                || !succeeded
                || read_log(&directory).last().unwrap()["reason"] == "max_iterations"
        );
    }
    train_with_mpi(&directory, &arguments);
    assert!(
        read_log(&directory)[1]["iteration"]
            .as_u64()
            .is_none_or(|first_iteration| first_iteration > 4)
    );
    assert!(are_files_equal(&directory, "uninterrupted", "m"));
    directory
        .run_command(&format!("train {arguments}"))
        .assert_failure(1, "the number of ranks was 3 and is now 1");
}

#[test]
fn error_on_any_rank_aborts_all_ranks() {
    let directory = make_sample_directory();
    directory.write_file("short", "a A\n\nb B\n");
    for (arguments, expected_message) in [
        ("text -o missing/m", "missing/m"),
        ("text -a perceptron -o m", "does not support multiple ranks"),
        ("short -o m", "3 ranks cannot share 2 sequences"),
    ] {
        let output = make_mpi_command(&directory, arguments).output().unwrap();
        let has_message = String::from_utf8_lossy(&output.stderr).contains(expected_message);
        assert!(has_message && !output.status.success(), "{output:?}");
    }
}
