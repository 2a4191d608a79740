//! The flags that select a template and its lexicons.

use std::path::PathBuf;

use chaincrf::corpus::{Dialect, Lexicon, ReadOptions, Template};

use super::reader::make_enum_parser;
use crate::error::CliResult;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Data")]
pub struct TemplateArgs {
    /// A CRF++ or Wapiti template [default: a built-in one]
    #[arg(short, long, value_name = "FILE")]
    pub template: Option<PathBuf>,
    /// The template dialect [default: native]
    #[arg(long, value_name = "NAME", requires = "template", value_parser = make_enum_parser::<Dialect>(&["native", "wapiti", "crfpp"]))]
    dialect: Option<Dialect>,
    /// A list of phrases, one a line, each optionally followed by a tab and a category. It is stored
    /// in the output. Repeat the flag for several lists
    #[arg(long = "lexicon", value_name = "FILE")]
    lexicons: Vec<PathBuf>,
}

impl TemplateArgs {
    /// Iterates over `(role, path)` for the template and each lexicon.
    pub fn iter_files(&self) -> impl Iterator<Item = (&'static str, &PathBuf)> {
        let lexicons = self.lexicons.iter().map(|path| ("lexicon", path));
        self.template.iter().map(|path| ("template", path)).chain(lexicons)
    }

    pub fn iter_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.iter_files().map(|(_, path)| path)
    }

    /// Reads the template and the lexicons, and returns `options` with them.
    pub fn load_into(&self, options: ReadOptions) -> CliResult<ReadOptions> {
        let open_template = |path| Template::open(path, self.dialect.unwrap_or_default());
        Ok(ReadOptions {
            template: self.template.as_ref().map(open_template).transpose()?,
            lexicons: self.lexicons.iter().map(Lexicon::open).collect::<Result<_, _>>()?,
            ..options
        })
    }
}
