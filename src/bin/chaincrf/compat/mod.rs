//! The compatibility commands for Wapiti, CRFsuite and CRF++.

mod crf_learn;
mod crf_test;
mod crfsuite;
mod io;
mod monitor;
mod wapiti;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use chaincrf::ParameterFormatter;
use chaincrf::compat::crfsuite::find_parameter_name;
use clap::{Parser, Subcommand};

use crate::args::compute::{BackendName, ComputeArgs};
use crate::args::flag_names::{format_flag, format_tool_flag};
use crate::error::{CliError, CliResult};

#[derive(Debug, Parser)]
#[command(multicall = true, propagate_version = true, args_override_self = true)]
#[command(version = concat!("(chaincrf ", env!("CARGO_PKG_VERSION"), ")"))]
struct ToolCli {
    #[command(subcommand)]
    tool: Tool,
}

// The programs whose command lines chaincrf emulates.
#[derive(Debug, Subcommand)]
pub enum Tool {
    /// Wapiti-compatible commands
    #[command(subcommand)]
    Wapiti(wapiti::Mode),
    /// CRFsuite-compatible commands
    #[command(subcommand)]
    Crfsuite(crfsuite::Command),
    /// The CRF++-compatible training command
    #[command(name = "crf_learn")]
    CrfLearn(crf_learn::Args),
    /// The CRF++-compatible tagging command
    #[command(name = "crf_test")]
    CrfTest(crf_test::Args),
}

impl Tool {
    /// Returns the function that names the library's parameters in this tool's error messages.
    fn get_parameter_formatter(&self) -> ParameterFormatter {
        match self {
            Self::Wapiti(_) => {
                |parameter, value| format_tool_flag(wapiti::train::TOOL_FLAGS, parameter, value)
            }
            Self::Crfsuite(_) => |parameter, value| match (find_parameter_name(parameter), value) {
                (Some(name), Some(value)) => format!("the parameter {name}={value}"),
                (Some(name), None) => format!("the parameter {name}"),
                (None, _) => format_flag(parameter, value),
            },
            Self::CrfLearn(_) | Self::CrfTest(_) => {
                |parameter, value| format_tool_flag(crf_learn::TOOL_FLAGS, parameter, value)
            }
        }
    }

    pub fn run_command(self) -> CliResult {
        match self {
            Self::Wapiti(mode) => {
                start_tool_thread_pool(mode.get_thread_count())?;
                wapiti::run_command(&mode)
            }
            Self::Crfsuite(command) => crfsuite::run_command(&command),
            Self::CrfLearn(args) => crf_learn::run_command(&args),
            Self::CrfTest(args) => crf_test::run_command(&args),
        }
    }
}

/// Runs the tool selected by the program name or the first argument, and returns the exit code that
/// the original tool would. Returns `None` if neither is a tool name.
pub fn run_compatibility_tool(arguments: &[OsString]) -> Option<ExitCode> {
    let get_file_stem =
        |argument: &OsString| Some(Path::new(argument).file_stem()?.to_str()?.to_owned());
    let names = [
        get_file_stem(arguments.first()?),
        arguments.get(1).and_then(|first| first.to_str().map(String::from)),
    ];
    let (tool_index, name) = names.into_iter().enumerate().find_map(|(tool_index, name)| {
        Some((tool_index, name.filter(|name| Tool::has_subcommand(name))?))
    })?;
    let failure_exit_code = ExitCode::from(if name.starts_with("crf_") { 255 } else { 1 });
    Some(parse_and_run(&arguments[tool_index..], failure_exit_code, Tool::run_command))
}

/// Runs `wapiti` with `arguments` inside another program, any number of times. It uses a thread
/// pool of its own, and leaves signals to that program.
#[allow(dead_code, reason = "only the GROBID library calls it")]
pub fn run_embedded_wapiti(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    crate::signals::disable_stop_handlers();
    let arguments = Vec::from_iter(["wapiti".into()].into_iter().chain(arguments));
    parse_and_run(&arguments, ExitCode::FAILURE, |tool| {
        let Tool::Wapiti(mode) = tool else { unreachable!("the program name selects the tool") };
        let thread_count = limit_to_core_count(mode.get_thread_count()).map_or(0, usize::from);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build();
        let pool = pool.map_err(|error| {
            CliError::from_invalid_flag("nthread", format!("cannot start the threads: {error}"))
        })?;
        pool.install(|| wapiti::run_command(&mode))
    })
}

/// Parses `arguments`, of which the first is a tool's name, calls `run` and reports its error.
fn parse_and_run(
    arguments: &[OsString],
    failure_exit_code: ExitCode,
    run: fn(Tool) -> CliResult,
) -> ExitCode {
    let tool = match ToolCli::try_parse_from(arguments) {
        Ok(cli) => cli.tool,
        Err(parse_error) => {
            let is_help = parse_error.print().is_ok() && !parse_error.use_stderr();
            return if is_help { ExitCode::SUCCESS } else { failure_exit_code };
        }
    };
    let format_parameter = tool.get_parameter_formatter();
    match run(tool) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error @ CliError::Interrupted) => error.report_error(),
        Err(error) => match error.report_error_with(format_parameter) {
            ExitCode::SUCCESS => ExitCode::SUCCESS,
            _ => failure_exit_code,
        },
    }
}

/// Returns `requested_count`, or `None` for one thread per core if it is 0 or exceeds the core
/// count. Oversubscription is slower and gives the same result.
fn limit_to_core_count(requested_count: u16) -> Option<u16> {
    let core_count = std::thread::available_parallelism().map_or(1, usize::from);
    (1..=core_count).contains(&requested_count.into()).then_some(requested_count)
}

/// Starts a pool of `requested_count` threads; 0 means one per core.
fn start_tool_thread_pool(requested_count: u16) -> CliResult {
    let threads = limit_to_core_count(requested_count);
    ComputeArgs { backend: BackendName::Auto, device: None, threads }.initialise_threads()
}
