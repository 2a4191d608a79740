//! Import and export of the model files of Wapiti, CRFsuite and CRF++.
//!
//! [`Model::open`] detects the format from the file's content. [`export_model`] serialises a
//! [`Model`] in a given format, and fails if that tool would tag differently with the result.
//!
//! ```no_run
//! use chaincrf::interop::{ModelFormat, export_model};
//! use chaincrf::model::Model;
//!
//! let model = Model::open("address.model")?;
//! std::fs::write("address.crfsuite", export_model(&model, ModelFormat::Crfsuite)?)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[doc(hidden)]
pub mod crfpp;
#[doc(hidden)]
pub mod crfsuite;
mod cursor;
mod detection;
mod exported_model;
pub(crate) mod imported_model;
#[doc(hidden)]
pub mod wapiti;

use std::fmt;
use std::io;
use std::path::Path;
use std::str::FromStr;

#[doc(hidden)]
pub use self::detection::read_model_as;
use crate::corpus::{Dictionary, Template};
use crate::model::{Model, ModelKind};
use crate::support::error::escape_for_display;
use crate::support::message::message;
use crate::{Error, Message, Parameter, Result};

/// A model file format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ModelFormat {
    /// The native format, which is the fastest to open.
    Chaincrf,
    /// Wapiti's text format.
    Wapiti,
    /// CRFsuite's binary format.
    Crfsuite,
    /// CRF++'s binary format.
    Crfpp,
}

impl ModelFormat {
    /// Every format, with its name on the command line.
    pub const NAMES: [(Self, &'static str); 4] = [
        (Self::Chaincrf, "chaincrf"),
        (Self::Wapiti, "wapiti"),
        (Self::Crfsuite, "crfsuite"),
        (Self::Crfpp, "crfpp"),
    ];

    /// Creates the error for a model that cannot be exported because of this format's `limitation`.
    fn make_export_error(self, limitation: impl fmt::Display, remedy: impl Into<Message>) -> Error {
        Error::Data(message![
            format!("{self} {limitation}, so it would tag differently; "),
            remedy.into()
        ])
    }

    /// Returns the format's name on the command line.
    pub fn get_name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }

    /// Detects a foreign format from the first `bytes` of a model file.
    fn detect(bytes: &[u8]) -> Option<Self> {
        match bytes {
            _ if wapiti::has_signature(bytes) => Some(Self::Wapiti),
            _ if crfsuite::has_signature(bytes) => Some(Self::Crfsuite),
            _ => crfpp::has_signature(bytes).then_some(Self::Crfpp),
        }
    }

    /// Fails on the first of `checks`, each `(is_violated, limitation, remedy)`, that is violated,
    /// and then on a label scheme that the format cannot express, or NUL in a name.
    fn check_exportable(self, model: &Model, checks: &[(bool, &str, Message)]) -> Result<()> {
        // A scheme becomes weights of template lines, which would change a MEMM's normalisation.
        let can_express_scheme = self != Self::Crfsuite
            && model.get_vocabulary().template.is_some()
            && !model.get_vocabulary().schema.isolated
            && model.get_layout().get_kind() == ModelKind::Crf;
        let scheme_check = (
            model.get_settings().scheme.is_some() && !can_express_scheme,
            "does not support a label scheme for this model",
            message!["train with ", Parameter::Scheme.with_value("none")],
        );
        if let Some((_, limitation, remedy)) =
            checks.iter().chain([&scheme_check]).find(|(is_violated, ..)| *is_violated)
        {
            return Err(self.make_export_error(limitation, remedy.clone()));
        }
        let vocabulary = model.get_vocabulary();
        let dictionaries = [&vocabulary.labels, &vocabulary.nodes, &vocabulary.edges];
        let lines = vocabulary.template.iter().flat_map(Template::iter_lines);
        let mut names = dictionaries.into_iter().flat_map(Dictionary::iter).chain(lines);
        names.find(|name| name.contains(&0)).map_or(Ok(()), |name| {
            let limitation = format!("cannot store the NUL in `{}`", escape_for_display(name));
            Err(self.make_export_error(limitation, "remove it from the data or the template"))
        })
    }
}

/// Formats the name of the tool.
impl fmt::Display for ModelFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["chaincrf", "Wapiti", "CRFsuite", "CRF++"][*self as usize])
    }
}

impl FromStr for ModelFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::NAMES.iter().find(|(_, known)| *known == name);
        found.map(|&(format, _)| format).ok_or_else(|| {
            Error::setting(
                Parameter::ModelFormat,
                format!("{name:?} is not one of {}", Self::NAMES.map(|(_, name)| name).join(", ")),
            )
        })
    }
}

/// Serialises `model` in `format`. If that tool would tag differently with the result, the error
/// says how to train a compatible model.
pub fn export_model(model: &Model, format: ModelFormat) -> Result<Vec<u8>> {
    match format {
        ModelFormat::Chaincrf => Ok(model.to_bytes()),
        ModelFormat::Crfsuite => crfsuite::export_model(model),
        ModelFormat::Wapiti => {
            write_to_vec(wapiti::ModelFile::from_model(model)?, wapiti::ModelFile::write)
        }
        ModelFormat::Crfpp => {
            write_to_vec(crfpp::ModelFile::from_model(model)?, crfpp::ModelFile::write)
        }
    }
}

fn write_to_vec<C>(
    model_file: C,
    write: fn(&C, &mut dyn io::Write) -> io::Result<()>,
) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    write(&model_file, &mut bytes).map_err(|error| make_format_error(error.to_string()))?;
    Ok(bytes)
}

/// Returns a `map_err` adapter that adds `path` and `format` to a parse error.
fn add_file_context(path: &Path, format: ModelFormat) -> impl Fn(Error) -> Error {
    move |cause| Error::file(path, message![format!("the {format} model is damaged: "), cause])
}

/// Creates an error without a path. [`add_file_context`] adds the path to a parse error.
fn make_format_error(cause: impl Into<Message>) -> Error {
    Error::Data(cause.into())
}
