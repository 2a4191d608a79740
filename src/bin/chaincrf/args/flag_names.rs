//! The command's names for the library's parameters.

use chaincrf::Parameter;

/// Returns the long flag that sets `parameter`, without its leading dashes.
pub fn get_flag_name(parameter: Parameter) -> String {
    match parameter {
        Parameter::AdapterIndex => "device",
        Parameter::CheckpointInterval => "checkpoint-every",
        Parameter::Communicator => "mpi",
        Parameter::FoldCount => "folds",
        Parameter::Forcing => "force",
        Parameter::MaxRepeatCount => "repeats",
        Parameter::MemoryLimit => "memory",
        Parameter::ModelFormat => "to",
        Parameter::Paths => "nbest",
        Parameter::ThreadCount => "threads",
        Parameter::TimeLimitSeconds => "seconds",
        _ => parameter.get_name(),
    }
    .replace('_', "-")
}

/// Formats `parameter` as `--flag` or `--flag value`.
pub fn format_flag(parameter: Parameter, value: Option<&str>) -> String {
    format_tool_flag(&[], parameter, value)
}

/// Like [`format_flag`], but prefers the name in `tool_flags`.
pub fn format_tool_flag(
    tool_flags: &[(Parameter, &str)],
    parameter: Parameter,
    value: Option<&str>,
) -> String {
    let tool_flag = tool_flags.iter().find(|(known, _)| *known == parameter);
    let name = tool_flag.map_or_else(|| get_flag_name(parameter), |(_, name)| (*name).into());
    value.map_or_else(|| format!("--{name}"), |value| format!("--{name} {value}"))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_parameter_is_a_flag_of_some_subcommand() {
        let command = crate::Cli::command();
        let arguments = command.get_subcommands().flat_map(clap::Command::get_arguments);
        let flags = Vec::from_iter(arguments.filter_map(clap::Arg::get_long));
        for &parameter in Parameter::ALL {
            assert!(flags.contains(&&*get_flag_name(parameter)), "{parameter:?}");
        }
    }
}
