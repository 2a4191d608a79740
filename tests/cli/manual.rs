//! `completions` and `man`.

use crate::test_directory::TestDirectory;

#[test]
fn completions_include_subcommands_and_flags_for_each_shell() {
    let directory = TestDirectory::new();
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        let script = directory.run_command(&format!("completions {shell}")).assert_success();
        assert!(script.contains("crf_learn") && script.contains("max-iterations"), "{shell}");
    }
    directory.run_command("completions cmd").assert_failure(2, "bash");
}

#[cfg(unix)]
#[test]
fn bash_completes_flag_and_value() {
    let directory = TestDirectory::new();
    let script = directory.run_command("completions bash").assert_success();
    let get_completions = |command_line: &str| {
        let completion_request = format!(
            "COMP_WORDS=({command_line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _chaincrf chaincrf ${{COMP_WORDS[COMP_CWORD]}} ${{COMP_WORDS[COMP_CWORD - 1]}}
             echo ${{COMPREPLY[@]}}"
        );
        let mut bash = assert_cmd::Command::new("bash");
        String::from_utf8(
            bash.write_stdin(script.clone() + &completion_request).output().unwrap().stdout,
        )
        .unwrap()
    };
    assert_eq!(get_completions("chaincrf train --patie"), "--patience\n");
    assert_eq!(get_completions("chaincrf train --algorithm ow"), "owlqn\n");
}

#[test]
fn man_writes_page_for_each_subcommand() {
    let directory = TestDirectory::new();
    let main_page = directory.run_command("man").assert_success();
    assert!(main_page.contains(".TH chaincrf 1") && main_page.contains("chaincrf\\-bench(1)"));
    directory.run_command("man -o man/man1").assert_success();
    let read_page =
        |name| std::fs::read_to_string(directory.get_path(&format!("man/man1/{name}.1"))).unwrap();
    assert_eq!(read_page("chaincrf"), main_page);
    assert!(read_page("chaincrf-train").contains("\\-\\-max\\-iterations"));
    assert!(read_page("chaincrf-wapiti-label").contains("\\-\\-model"));
    directory.run_command("man -o man/man1/chaincrf.1").assert_failure(1, "chaincrf.1");
}
