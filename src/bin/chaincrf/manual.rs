//! `chaincrf completions` and `chaincrf man`, both generated from the clap definitions.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use chaincrf::{Error, FileKind, OutputFile};
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::error::CliResult;

#[derive(Debug, clap::Args)]
pub struct CompletionsArgs {
    /// The target shell
    #[arg(value_name = "SHELL")]
    shell: Shell,
}

#[derive(Debug, clap::Args)]
pub struct ManArgs {
    /// Write the man pages of the command and of each subcommand to this directory [default: print
    /// the main page]
    #[arg(short, long, value_name = "DIRECTORY")]
    output: Option<PathBuf>,
}

pub fn print_completions(args: &CompletionsArgs, mut command: Command) -> CliResult {
    // The generator panics on a write error, so generate into a buffer.
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(args.shell, &mut command, name, &mut script);
    Ok(io::stdout().write_all(&script)?)
}

pub fn generate_man_pages(args: &ManArgs, command: Command) -> CliResult {
    let mut command = command.disable_help_subcommand(true);
    let Some(output_directory) = &args.output else {
        return Ok(Man::new(command).render(&mut io::stdout().lock())?);
    };
    command.build();
    std::fs::create_dir_all(output_directory).map_err(Error::io(output_directory))?;
    write_man_pages(&command, output_directory)
}

fn write_man_pages(command: &Command, output_directory: &Path) -> CliResult {
    let page = Man::new(command.clone()).source(concat!("chaincrf ", env!("CARGO_PKG_VERSION")));
    OutputFile::new(output_directory.join(page.get_filename()), FileKind::Text, None::<&Path>)?
        .write(|writer| page.render(writer))?;
    let mut visible_subcommands =
        command.get_subcommands().filter(|command| !command.is_hide_set());
    visible_subcommands.try_for_each(|command| write_man_pages(command, output_directory))
}
