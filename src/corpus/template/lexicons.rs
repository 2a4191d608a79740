//! Binds lexicons to the `%lexicon` macros of a template.

use super::Template;
use crate::corpus::lexicon::Lexicon;
use crate::support::error::Diagnostic;
use crate::support::message::message;
use crate::{Error, Parameter, Result};

impl Template {
    /// Returns the lexicons of a corpus's or a model's template, in order of name.
    pub fn get_lexicons(&self) -> &[Lexicon] {
        &self.lexicons
    }

    pub(crate) fn find_lexicon(&self, name: &str) -> Option<&Lexicon> {
        self.lexicons.iter().find(|lexicon| lexicon.get_name() == name)
    }

    /// Returns whether a macro reads the lexicon `name`.
    pub(crate) fn reads_lexicon(&self, name: &str) -> bool {
        let mut macros = self.lines.iter().flat_map(|line| &line.macros);
        macros.any(|macro_call| macro_call.lexicon.as_deref() == Some(name))
    }

    /// Adds `lexicons`, which replace any of the same names. Fails unless the macros read exactly
    /// the resulting lexicons.
    pub(crate) fn bind_lexicons(mut self, lexicons: &[Lexicon]) -> Result<Self> {
        for (index, lexicon) in lexicons.iter().enumerate() {
            let name = lexicon.get_name();
            if lexicons[..index].iter().any(|earlier| earlier.get_name() == name) {
                let message = format!("two lexicons have the name {name:?}; rename one");
                return Err(Error::setting(Parameter::Lexicon, message));
            }
            self.lexicons.retain(|bound| bound.get_name() != name);
            self.lexicons.push(lexicon.clone());
        }
        self.lexicons.sort_by(|left, right| left.get_name().cmp(right.get_name()));
        for line in self.lines.iter() {
            let mut names = line.macros.iter().filter_map(|it| it.lexicon.as_deref());
            if let Some(name) = names.find(|name| self.find_lexicon(name).is_none()) {
                let known_names = Vec::from_iter(self.lexicons.iter().map(Lexicon::get_name));
                let message =
                    format!("there is no lexicon {name:?}; the lexicons are {known_names:?}");
                let help =
                    message!["pass a file such as ", format!("{name}.txt to "), Parameter::Lexicon];
                return Err(Diagnostic::new(message, help).into_template_error(
                    &self.path,
                    line.line_number,
                    &line.text,
                ));
            }
        }
        if let Some(name) =
            lexicons.iter().map(Lexicon::get_name).find(|it| !self.reads_lexicon(it))
        {
            let message = format!(
                "the template does not read the lexicon {name:?}; add a line such as \
                 U{name}:%lexicon[0,0,\"{name}\"]"
            );
            return Err(Error::setting(Parameter::Lexicon, message));
        }
        Ok(self)
    }
}
