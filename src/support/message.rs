//! Text for the user that refers to parameters by identifier, so that each front end can print its
//! own names for them.

use std::fmt;

use super::parameter::{Parameter, ParameterFormatter};

/// The text of an error or a warning. `Display` uses the parameter names of the Rust API.
///
/// ```
/// use chaincrf::train::Options;
///
/// let error = Options { l2: Some(-1.0), ..Options::default() }.validate().unwrap_err();
/// assert!(error.to_string().starts_with("l2: -1 is out of range"));
/// let text = error.to_message().render(|parameter, _| parameter.get_name().to_uppercase());
/// assert!(text.starts_with("L2: -1 is out of range"));
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Message(Vec<Part>);

#[derive(Debug, Clone, PartialEq, Eq)]
enum Part {
    Text(String),
    /// A parameter, and optionally a value for it.
    Parameter(Parameter, Option<String>),
}

/// Concatenates strings, [`Parameter`]s and [`Message`]s into a [`Message`].
macro_rules! message {
    ($($part:expr),+ $(,)?) => {
        $crate::Message::join(vec![$($crate::Message::from($part)),+], "")
    };
}
pub(crate) use message;

impl Message {
    /// Returns the text, with each parameter formatted by `format_parameter`.
    pub fn render(&self, format_parameter: ParameterFormatter) -> String {
        let mut rendered = String::new();
        for part in &self.0 {
            match part {
                Part::Text(text) => rendered += text,
                Part::Parameter(parameter, value) => {
                    rendered += &format_parameter(*parameter, value.as_deref());
                }
            }
        }
        rendered
    }

    /// Concatenates `messages`, with `separator` between them.
    pub(crate) fn join(messages: Vec<Self>, separator: &str) -> Self {
        let mut parts = Vec::new();
        for (index, message) in messages.into_iter().enumerate() {
            if index > 0 && !separator.is_empty() {
                parts.push(Part::Text(separator.into()));
            }
            parts.extend(message.0);
        }
        Self(parts)
    }
}

impl Parameter {
    /// Returns a message that refers to this parameter set to `value`.
    pub(crate) fn with_value(self, value: impl ToString) -> Message {
        Message(vec![Part::Parameter(self, Some(value.to_string()))])
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(Parameter::format_for_rust))
    }
}

impl From<String> for Message {
    fn from(text: String) -> Self {
        Self(vec![Part::Text(text)])
    }
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<Parameter> for Message {
    fn from(parameter: Parameter) -> Self {
        Self(vec![Part::Parameter(parameter, None)])
    }
}
