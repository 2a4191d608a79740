//! The evaluation report, with its JSON and terminal formats.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// The scores of one label or one entity type. A ratio of 0 / 0 is defined as 0.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Scores {
    /// The fraction of the predictions that are correct.
    pub precision: f64,
    /// The fraction of the gold occurrences that were predicted.
    pub recall: f64,
    /// The harmonic mean of `precision` and `recall`.
    pub f1: f64,
    /// The number of gold occurrences.
    pub support: u64,
    /// The number of predictions.
    #[serde(rename = "predicted")]
    pub predicted_count: u64,
    /// The number of correct predictions.
    #[serde(rename = "matched")]
    pub matched_count: u64,
}

/// Scores of whole spans, as conlleval counts them: start, end and type must all match.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EntityScores {
    /// The micro-average over all entity types.
    #[serde(flatten)]
    pub overall: Scores,
    /// The scores per entity type. A label that is only a prefix, such as `B`, has the empty type.
    pub types: BTreeMap<String, Scores>,
}

/// The result of an [`Evaluation`](super::Evaluation). Every score is between 0 and 1; `Display`
/// prints a table of percentages.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The number of evaluated sequences, excluding empty ones.
    #[serde(rename = "sequences")]
    pub sequence_count: u64,
    /// The number of evaluated tokens.
    #[serde(rename = "tokens")]
    pub token_count: u64,
    /// The fraction of tokens whose predicted label is correct.
    pub token_accuracy: f64,
    /// The fraction of sequences in which every predicted label is correct.
    pub sequence_accuracy: f64,
    /// The scores of each label that occurs as a gold label or as a prediction.
    pub labels: BTreeMap<String, Scores>,
    /// The entity scores, present if the labels are span labels, such as `B-PER`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entities: Option<EntityScores>,
}

/// Escapes the control characters in `name`, so that a terminal does not interpret them.
pub(crate) fn escape_control_characters(name: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    name.chars().map(escape).collect()
}

fn write_table<'a>(
    f: &mut fmt::Formatter<'_>,
    heading: &str,
    rows: impl Iterator<Item = (&'a str, &'a Scores)>,
) -> fmt::Result {
    let rows: Vec<_> =
        rows.map(|(name, scores)| (escape_control_characters(name), scores)).collect();
    // The limit prevents one very long label from widening every row.
    let width =
        rows.iter().map(|row| row.0.chars().count()).fold(heading.len(), usize::max).min(60);
    writeln!(f, "{heading:width$}  precision  recall      F1   support")?;
    for (name, scores) in rows {
        let [precision, recall, f1] =
            [scores.precision, scores.recall, scores.f1].map(|x| 100.0 * x);
        writeln!(
            f,
            "{name:width$}  {precision:9.2}  {recall:6.2}  {f1:6.2}  {:8}",
            scores.support
        )?;
    }
    writeln!(f)
}

/// The score by which models are compared.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    /// The F1 of [`Report::entities`].
    EntityF1,
    /// [`Report::token_accuracy`]
    TokenAccuracy,
}

impl Metric {
    /// Returns entity F1 if all of `reports` have it, and otherwise token accuracy.
    pub fn from_reports<'a>(reports: impl IntoIterator<Item = &'a Report>) -> Self {
        let has_entities = reports.into_iter().all(|report| report.entities.is_some());
        if has_entities { Self::EntityF1 } else { Self::TokenAccuracy }
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::EntityF1 => "entity F1",
            Self::TokenAccuracy => "token accuracy",
        })
    }
}

impl Report {
    /// Returns the value of `metric`. The entity F1 of a report without entity scores is 0.
    pub fn get_score(&self, metric: Metric) -> f64 {
        match metric {
            Metric::EntityF1 => self.entities.as_ref().map_or(0.0, |entities| entities.overall.f1),
            Metric::TokenAccuracy => self.token_accuracy,
        }
    }

    /// Returns the score used for model selection: entity F1 if present, otherwise token accuracy.
    pub fn get_primary_score(&self) -> f64 {
        self.get_score(Metric::from_reports([self]))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_table(f, "label", self.labels.iter().map(|(name, scores)| (name.as_str(), scores)))?;
        if let Some(EntityScores { overall, types }) = &self.entities {
            let type_rows = types.iter().map(|(name, scores)| (name.as_str(), scores));
            let visible_rows = type_rows.filter(|(name, _)| !name.is_empty() || types.len() > 1);
            write_table(f, "entity", visible_rows.chain([("(all)", overall)]))?;
        }
        let [token_percent, sequence_percent] =
            [self.token_accuracy, self.sequence_accuracy].map(|x| 100.0 * x);
        writeln!(f, "token accuracy     {token_percent:6.2}% of {}", self.token_count)?;
        write!(f, "sequence accuracy  {sequence_percent:6.2}% of {}", self.sequence_count)?;
        match &self.entities {
            Some(entities) => write!(f, "\nentity F1          {:6.2}", 100.0 * entities.overall.f1),
            None => Ok(()),
        }
    }
}
