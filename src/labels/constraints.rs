//! Constraints on the first label, the label transitions and the last label of a sequence.

use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Notation, Prefix, SpanLabel};
use crate::{Error, Parameter, Result};

/// A span encoding whose transition rules decoding can enforce.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    /// `I-X` may only follow `B-X` or `I-X`.
    Bio,
    /// Like `Bio`, but `E-X` must end the span, and a one-token span is `S-X`. Also covers BILOU.
    Bioes,
    /// The rules of `Bioes`, with `M` for `I`.
    Bmes,
    /// GROBID's labels: `I-X` starts a field, and `X` may only follow `I-X` or `X`.
    Grobid,
}

impl Scheme {
    /// Every scheme.
    pub const ALL: [Self; 4] = [Self::Bio, Self::Bioes, Self::Bmes, Self::Grobid];

    /// Returns the name used in flags and in model files.
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Bio => "bio",
            Self::Bioes => "bioes",
            Self::Bmes => "bmes",
            Self::Grobid => "grobid",
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.get_name())
    }
}

impl FromStr for Scheme {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let scheme = Self::ALL.into_iter().find(|scheme| scheme.get_name() == name);
        scheme.ok_or_else(|| {
            make_scheme_error(format!(
                "unknown scheme {name:?}; expected bio, bioes, bmes or grobid"
            ))
        })
    }
}

fn make_scheme_error(message: String) -> Error {
    Error::setting(Parameter::Scheme, message)
}

/// The first labels, transitions and last labels that a decoder may use.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Constraints {
    pub(crate) label_count: usize,
    /// `[Y + 2, Y]`: one row per previous label, then the row of start labels and the row of end
    /// labels.
    pub(crate) allowed: Vec<bool>,
}

impl Constraints {
    /// Allows label `next` after `previous` if `predicate(previous, next)` is true. `None`
    /// represents the start or the end of the sequence.
    pub fn new(label_count: usize, predicate: impl Fn(Option<u32>, Option<u32>) -> bool) -> Self {
        let label_ids = (0..label_count as u32).map(Some);
        let mut allowed = Vec::with_capacity((label_count + 2) * label_count);
        for previous in label_ids.clone().chain([None]) {
            allowed.extend(label_ids.clone().map(|next| predicate(previous, next)));
        }
        allowed.extend(label_ids.map(|previous| predicate(previous, None)));
        Self { label_count, allowed }
    }

    /// Builds the constraints of `scheme` for `label_names`. A label that is not a span label is
    /// treated as `O`. Fails if the label prefixes do not match `scheme`.
    pub fn from_scheme<'a>(
        scheme: Scheme,
        label_names: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<Self> {
        let names = Vec::from_iter(label_names);
        let (notation, outside) = (Notation::detect(&names, Some(scheme)), SpanLabel::OUTSIDE);
        let mut labels =
            Vec::from_iter(names.iter().map(|name| notation.parse_label(name).unwrap_or(outside)));
        if scheme == Scheme::Grobid {
            if names.iter().any(|name| name.starts_with(b"B-")) {
                let message = "the labels have B prefixes, so they are not grobid; try bio";
                return Err(make_scheme_error(message.into()));
            }
            // A label `X` without an `I-X` is unconstrained, since no path could reach it otherwise.
            let first_labels = labels.iter().filter(|label| label.prefix == Prefix::Begin);
            let types: HashSet<_> = first_labels.map(|label| label.entity_type).collect();
            let orphans = labels.iter_mut().filter(|label| !types.contains(label.entity_type));
            orphans.for_each(|label| *label = outside);
        }
        let has_prefix = |prefix| labels.iter().any(|label| label.prefix == prefix);
        let (requires_end_labels, has_end_labels) = (
            matches!(scheme, Scheme::Bioes | Scheme::Bmes),
            has_prefix(Prefix::End) || has_prefix(Prefix::Single),
        );
        if !(has_prefix(Prefix::Begin) || requires_end_labels && has_prefix(Prefix::Single)) {
            let example = if scheme == Scheme::Grobid { "I-<title>" } else { "B or B-X" };
            return Err(make_scheme_error(format!(
                "no label starts a {scheme} span; expected a label such as {example}"
            )));
        }
        if requires_end_labels != has_end_labels {
            let (relation, suggestion) =
                if has_end_labels { ("have", "bioes") } else { ("lack", "bio") };
            return Err(make_scheme_error(format!(
                "the labels {relation} E and S prefixes, so they are not {scheme}; try {suggestion}"
            )));
        }
        let get_label = |id: Option<u32>| id.map_or(outside, |id| labels[id as usize]);
        Ok(Self::new(labels.len(), |previous, next| {
            let (previous, next) = (get_label(previous), get_label(next));
            let is_in_span = matches!(previous.prefix, Prefix::Begin | Prefix::Inside);
            match next.prefix {
                Prefix::Inside | Prefix::End => {
                    is_in_span && previous.entity_type == next.entity_type
                }
                Prefix::Begin | Prefix::Single | Prefix::Outside => {
                    !(is_in_span && requires_end_labels)
                }
            }
        }))
    }

    /// Returns whether `next` may follow `previous`, with `None` as in [`Self::new`]. Returns
    /// `false` for a label id that is out of range.
    pub fn is_allowed(&self, previous: Option<u32>, next: Option<u32>) -> bool {
        let (row, label) = match (previous, next) {
            (None, None) => return true,
            (Some(previous), Some(_)) if previous as usize >= self.label_count => return false,
            (Some(previous), Some(next)) => (previous as usize, next as usize),
            (None, Some(next)) => (self.label_count, next as usize),
            (Some(previous), None) => (self.label_count + 1, previous as usize),
        };
        label < self.label_count && self.allowed[row * self.label_count + label]
    }

    /// Returns whether the first label, every transition and the last label of `path` are allowed.
    /// An id of `u32::MAX` is an unknown label, and the transitions into and out of it are ignored.
    pub(crate) fn is_path_allowed(&self, path: &[u32]) -> bool {
        let labels = path.iter().copied().map(Some);
        let mut pairs = [None].into_iter().chain(labels.clone()).zip(labels.chain([None]));
        pairs.all(|(previous, next)| {
            self.is_allowed(previous, next) || [previous, next].contains(&Some(u32::MAX))
        })
    }
}
