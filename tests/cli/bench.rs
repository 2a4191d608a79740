//! Tests of `bench`. They check the reported results, and never assert on speed.

use serde_json::Value;

use crate::test_directory::TestDirectory;

const DATA: &str = "in O\nNew B-LOC\nYork I-LOC\n\nYork B-LOC\nin O\n\n";

/// Sets a time limit that every backend meets on `DATA`, and skips the optional measurements.
const CORPUS_ONLY_FLAGS: &str = "--seconds 600 --repeats 2 --skip labels,sizes,kernels";

fn get_number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("expected a number, found {value}"))
}

fn make_test_directory() -> TestDirectory {
    let directory = TestDirectory::new();
    directory.write_file("data", DATA.repeat(5));
    directory
}

#[test]
fn every_backend_reaches_train_objective() {
    let directory = make_test_directory();
    let log = directory.run_command("train data --l2 2 -o m --log-json -").parse_json_lines();
    let report = directory
        .run_command(&format!("bench data --l2 2 --json --threads 2 {CORPUS_ONLY_FLAGS}"))
        .parse_json_lines()
        .remove(0);
    let (target_objective, trained_objective) =
        (get_number(&report["goal"]["objective"]), &log.last().unwrap()["objective"]);
    assert!(
        (target_objective / get_number(trained_objective) - 1.0001).abs() < 2e-5,
        "{target_objective} {trained_objective}"
    );
    for key in ["sequences", "tokens", "labels", "attributes", "weights"] {
        assert_eq!(report["corpus"][key], log[0][key]);
    }
    assert_eq!(report["hardware"]["threads"], 2);
    assert_eq!(report["versions"]["chaincrf"], env!("CARGO_PKG_VERSION"));

    let backends = report["backends"].as_array().unwrap();
    let names = Vec::from_iter(backends.iter().map(|backend| backend["name"].as_str().unwrap()));
    assert_eq!(names[..3], ["cpu", "cpu, 1 thread", "scalar"]);
    assert!(backends[1]["device"].as_str().unwrap().ends_with("1 thread"));
    for backend in backends {
        assert_eq!(backend["notes"], serde_json::json!([]));
        assert!(get_number(&backend["training"]["objective"]) <= target_objective);
        for timing in [&backend["training"]["seconds"], &backend["iteration_seconds"]] {
            let times = ["min", "median", "max"].map(|key| get_number(&timing[key]));
            assert!(times[0] > 0.0 && times.is_sorted() && timing["repeats"] == 2, "{timing}");
        }
        let passes = &backend["passes"];
        let rate = get_number(&passes["gradient_tokens_per_second"]);
        assert!((rate * get_number(&passes["gradient_seconds"]["median"]) - 25.0).abs() < 1e-9);
        assert!(backend["peak_memory_bytes"].is_u64());
        // The f32 backends have a small but nonzero error.
        let error = backend["error"]["gradient"].as_f64();
        assert_eq!(
            error.is_some_and(|error| error > 0.0 && error < 1e-4),
            backend["name"] != "scalar"
        );
    }
}

#[test]
fn software_adapter_is_not_reported_as_gpu() {
    let directory = make_test_directory();
    let adapters =
        directory.run_command("devices --json").parse_json_lines().remove(0)["adapters"].take();
    let run_bench = |flags: &str| {
        directory.run_command(&format!("bench data --backend gpu {CORPUS_ONLY_FLAGS} {flags}"))
    };
    run_bench("--device 99").assert_failure(1, "GPU");
    let Some(adapter) =
        adapters.as_array().unwrap().iter().find(|adapter| adapter["software"] == true)
    else {
        return eprintln!("skipped: there is no software adapter");
    };
    let device = format!("--device {}", adapter["index"]);
    let report = run_bench(&format!("{device} --json")).parse_json_lines().remove(0);
    assert_eq!(report["crossover"]["status"], "software");
    assert_eq!(report["backends"][0]["software"], true);
    let table = run_bench(&device);
    assert!(table.stdout.contains("software adapter") && table.stdout.contains("not a GPU"));
    assert!(!table.stdout.contains("gpu") && !table.stderr.contains("gpu"), "{table:?}");
}

#[cfg(target_os = "linux")]
#[test]
fn other_backends_are_measured_without_gpu_adapter() {
    let directory = make_test_directory();
    let mut command =
        directory.build_command(&format!("bench data --threads 1 {CORPUS_ONLY_FLAGS}"));
    let output = command.env("VK_ICD_FILENAMES", "none").env_remove("VK_DRIVER_FILES").output();
    let table = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(table.contains("scalar") && table.contains("note: no GPU was opened: "), "{table}");
}

#[test]
fn backend_timeout_is_reported() {
    let command = "bench --tokens 8000 --labels 60 --backend scalar --seconds 0.001 -a lbfgs";
    let report =
        TestDirectory::new().run_command(&format!("{command} --json")).parse_json_lines().remove(0);
    let scalar = &report["backends"][0];
    assert!(report["corpus"]["generated"] == true && report["goal"]["converged"] == false);
    assert!(scalar["training"]["seconds"].is_null());
    assert!(scalar["notes"][0].as_str().unwrap().contains("time limit"), "{scalar}");
    for sweep in ["labels", "sizes"] {
        assert_eq!(scalar[sweep]["cut_short"], "time limit reached");
    }
    assert_eq!(scalar["sizes"]["points"][0]["tokens"], 1000);
}

#[test]
fn roofline_reports_kernel_counts_and_timings() {
    let command = "bench data --backend cpu --threads 1 --seconds 0.01 --skip labels,sizes --json";
    let roofline =
        make_test_directory().run_command(command).parse_json_lines().remove(0)["backends"][0]["roofline"].take();
    let kernels = roofline["kernels"].as_array().unwrap();
    let names = Vec::from_iter(kernels.iter().map(|kernel| kernel["name"].as_str().unwrap()));
    assert_eq!(names, ["axpy", "dot", "update", "direction", "gradient", "viterbi"]);
    // Per element, `axpy` reads 8 bytes and writes 4, for two operations.
    assert_eq!(get_number(&kernels[0]["bytes"]), 6.0 * get_number(&kernels[0]["flops"]));
    let rate = get_number(&kernels[0]["bytes"]) / get_number(&kernels[0]["seconds"]);
    assert!(rate <= get_number(&roofline["bytes_per_second"]));
    assert!(get_number(&roofline["flops_per_second"]) > 0.0);
}

#[test]
fn file_stdin_and_compiled_corpus_give_same_objective() {
    let directory = make_test_directory();
    directory.write_file("template", "U:%x[0,0]\n");
    directory.run_command("compile data -t template -o corpus").assert_success();
    let target_objectives = ["data -t template", "- -t template", "corpus"].map(|data| {
        let command = format!("bench {data} --backend cpu --threads 1 --json {CORPUS_ONLY_FLAGS}");
        let report =
            directory.run_with_stdin(&command, DATA.repeat(5)).parse_json_lines().remove(0);
        assert_eq!(report["corpus"]["attributes"], 3);
        get_number(&report["goal"]["objective"])
    });
    assert_eq!(target_objectives, [target_objectives[0]; 3]);
}

#[test]
fn single_token_corpus_gives_finite_results() {
    let command = format!("bench - --backend cpu,scalar {CORPUS_ONLY_FLAGS}");
    let table = TestDirectory::new().run_with_stdin(&command, "word X\n").assert_success();
    assert!(
        table.contains("No GPU") && !table.contains("NaN") && !table.contains("inf"),
        "{table}"
    );
}

#[test]
fn invalid_flags_are_rejected() {
    let directory = make_test_directory();
    for (flags, expected_message) in [
        ("--seconds 0", "--seconds"),
        ("--seconds NaN", "--seconds"),
        ("--repeats 0", "--repeats"),
        ("--l2 -1", "--l2"),
        ("--backend cpu --device 0", "--device"),
        ("data --tokens 5", "--tokens"),
        ("--min-count 2", "DATA"),
        ("-a sgd", "--algorithm"),
    ] {
        directory.run_command(&format!("bench {flags}")).assert_failure(2, expected_message);
    }
    directory.run_command("bench missing").assert_failure(1, "missing");
}
