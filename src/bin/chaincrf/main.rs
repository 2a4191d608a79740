//! The `chaincrf` command: argument parsing, progress reporting and output. Each subcommand is a
//! module with an `Args` struct and a `run_command` function.

mod allocator;
mod args;
mod bench;
mod compat;
mod compile;
mod convert;
mod devices;
mod error;
mod eval;
mod expand;
mod forced_labels;
mod inspect;
mod manual;
mod mapped_inputs;
mod signals;
mod table;
mod tag;
mod train;
mod tune;
mod validate;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

pub use self::compat::run_embedded_wapiti;

/// Trains and runs linear-chain conditional random fields.
#[derive(Debug, Parser)]
#[command(name = "chaincrf", version, propagate_version = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Train a model on labelled data
    Train(Box<train::Args>),
    /// Label the tokens of a file
    Tag(tag::Args),
    /// Evaluate a model on a labelled file
    Eval(eval::Args),
    /// Show a model's settings and largest weights, or explain a token's predicted label
    Inspect(inspect::Args),
    /// Print the attributes of labelled data as CRFsuite items
    Expand(expand::Args),
    /// Compile labelled text into a corpus file that train and tune memory-map
    Compile(compile::Args),
    /// Search for the best penalties, and train a model with them
    Tune(Box<tune::Args>),
    /// Estimate the accuracy of a configuration by cross-validation
    Validate(Box<validate::Args>),
    /// Convert a model to the format of chaincrf, Wapiti, CRFsuite or CRF++
    Convert(convert::Args),
    /// List the backends, vector widths and GPU adapters of this machine
    Devices(devices::Args),
    /// Compare the backends' speed, memory use and numerical error, on a given or generated corpus
    Bench(Box<bench::Args>),
    /// Print a shell completion script
    Completions(manual::CompletionsArgs),
    /// Print the main man page, or write all man pages to a directory
    Man(manual::ManArgs),
    #[command(flatten)]
    Tool(compat::Tool),
}

/// Runs the command with this process's arguments.
pub fn main() -> ExitCode {
    // Without a desktop session, Mesa's device selection layer prints "error:" even on success.
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: this is the first statement of `main`, so no other thread exists.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
    run_cli(std::env::args_os().collect())
}

/// Runs the command with `arguments`, of which the first is the program name. This is the entry
/// point of the Python package.
pub fn run_cli(arguments: Vec<OsString>) -> ExitCode {
    std::sync::LazyLock::force(&train::progress::PROCESS_START_TIME);
    allocator::enable_exit_on_failure();
    mapped_inputs::install_bus_error_handler();
    let exit_code =
        compat::run_compatibility_tool(&arguments).unwrap_or_else(|| run_subcommand(arguments));
    signals::raise_pending_signal();
    exit_code
}

fn run_subcommand(arguments: Vec<OsString>) -> ExitCode {
    let result = match Cli::parse_from(arguments).command {
        Command::Tag(args) => tag::run_command(&args),
        Command::Eval(args) => eval::run_command(&args),
        Command::Inspect(args) => inspect::run_command(&args),
        Command::Expand(args) => expand::run_command(&args),
        Command::Train(args) => train::run_command(&args),
        Command::Compile(args) => compile::run_command(&args),
        Command::Tune(args) => tune::run_command(&args),
        Command::Validate(args) => validate::run_command(&args),
        Command::Convert(args) => convert::run_command(&args),
        Command::Tool(tool) => tool.run_command(),
        Command::Devices(args) => devices::run_command(&args),
        Command::Bench(args) => bench::run_command(&args),
        Command::Completions(args) => manual::print_completions(&args, Cli::command()),
        Command::Man(args) => manual::generate_man_pages(&args, Cli::command()),
    };
    result.map_or_else(error::CliError::report_error, |()| ExitCode::SUCCESS)
}
