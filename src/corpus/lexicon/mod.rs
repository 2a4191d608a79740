//! Lexicons (gazetteers): lists of phrases that a template can look for in a sequence.
//!
//! A phrase is stored as a path of [units](units) in a trie, so it matches however the data is
//! tokenised. The trie consists of dictionaries and an array, which a model file stores as they are.

mod file;
mod matcher;
mod units;

use std::{fmt, io};

use rayon::prelude::*;

pub(super) use self::matcher::LexiconMatcher;
use self::units::visit_units;
use super::storage::dictionary::{Dictionary, Interner};
use super::storage::sequences::UNKNOWN;
use crate::support::container::{Container, Writer};
use crate::support::error::{Diagnostic, escape_for_display};
use crate::support::limits::{MAX_LEXICON_BYTES, MAX_LEXICON_CATEGORIES, MAX_PHRASE_UNITS};
use crate::support::message::message;
use crate::{Array, Error, Parameter, Result};

/// The root of the trie. Edge `id` leads to node `id + 1`.
const ROOT: u32 = 0;

/// Separates the categories of a phrase that has several.
const CATEGORY_SEPARATOR: &str = "|";

/// A named set of phrases, each with optional categories. Clones share the storage.
///
/// A phrase matches consecutive whole tokens. Case is ignored, and a blank or a token boundary is
/// significant only between two cased letters, so `St. Louis` also matches `ST . LOUIS`, and `北京`
/// matches `北 京`.
///
/// ```
/// use chaincrf::corpus::{CorpusBuilder, Dialect, Lexicon, ReadOptions, Template};
///
/// let mut builder = CorpusBuilder::new(&ReadOptions {
///     template: Some(Template::parse(r#"U:%lexicon[0,0,"places"]"#, Dialect::Native)?),
///     lexicons: vec![Lexicon::new("places", ["New York\tcity", "Peru\tcountry"])?],
///     ..Default::default()
/// });
/// builder.push_rows([["new"], ["york"]], ["B-LOC", "I-LOC"])?;
/// assert_eq!(builder.finish()?.vocabulary.nodes.get(0), b"U:B-city");
/// # Ok::<(), chaincrf::Error>(())
/// ```
#[derive(Clone, PartialEq)]
pub struct Lexicon {
    name: String,
    units: Dictionary,
    /// The trie's edges, as by [`encode_edge`].
    edges: Dictionary,
    /// The distinct category sets. It holds the empty string if the phrases have no categories.
    categories: Dictionary,
    /// For each edge, the category set of the phrase that ends with it, or [`UNKNOWN`].
    edge_categories: Array<u32>,
    /// The number of units of the longest phrase.
    max_unit_count: usize,
}

fn encode_edge(parent: u32, unit: u32) -> [u8; 8] {
    bytemuck::cast([parent, unit])
}

fn decode_edge(edge: &[u8]) -> Option<[u32; 2]> {
    bytemuck::try_pod_read_unaligned(edge).ok()
}

fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || matches!(character, '-' | '_')
}

impl Lexicon {
    /// Creates a lexicon. Each entry is a phrase, optionally followed by a tab and a category.
    /// `name` consists of letters, digits, `-` and `_`. The order of the entries is irrelevant.
    pub fn new(name: &str, entries: impl IntoIterator<Item: AsRef<str>>) -> Result<Self> {
        let make_error = |cause| {
            Error::setting(Parameter::Lexicon, message![format!("lexicon {name:?}: "), cause])
        };
        if name.is_empty() || !name.chars().all(is_name_character) {
            return Err(make_error("the name must consist of letters, digits, - and _".into()));
        }
        let mut builder = LexiconBuilder::default();
        for (index, entry) in entries.into_iter().enumerate() {
            let (phrase, category) = split_entry(entry.as_ref());
            builder.add_entry(phrase, category).map_err(
                |Diagnostic { message, help, .. }| {
                    make_error(message![format!("entry {index}: "), message, "; ", help])
                },
            )?;
        }
        builder.finish(name.into()).ok_or_else(|| make_error("it has no entries".into()))
    }

    /// Returns the name by which a `%lexicon` macro refers to the lexicon.
    pub fn get_name(&self) -> &str {
        &self.name
    }

    /// Returns the number of distinct phrases.
    pub fn get_phrase_count(&self) -> usize {
        self.edge_categories.iter().filter(|&&category| category != UNKNOWN).count()
    }

    /// Iterates over the entries, case-folded. [`Self::new`] builds an equal lexicon from them.
    pub fn iter_entries(&self) -> impl Iterator<Item = String> {
        let phrase_ends = (1..).zip(self.edge_categories.iter()).filter(|it| *it.1 != UNKNOWN);
        phrase_ends.map(|(mut node, &category)| {
            let mut units = Vec::new();
            while node != ROOT
                && let Some([parent, unit]) = decode_edge(self.edges.get(node - 1))
            {
                units.push(self.units.get(unit));
                node = parent;
            }
            units.reverse();
            let entry = [&units.join(&b' '), self.categories.get(category)].join(&b'\t');
            String::from_utf8_lossy(entry.trim_ascii_end()).into_owned()
        })
    }

    /// Returns an upper bound on the number of tokens that a phrase matches.
    pub(super) fn get_max_token_count(&self) -> usize {
        self.max_unit_count
    }

    /// Returns the node that `units` lead to from `node`.
    fn find_descendant(&self, node: u32, units: &[u32]) -> Option<u32> {
        units
            .iter()
            .try_fold(node, |node, &unit| Some(self.edges.find(&encode_edge(node, unit))? + 1))
    }

    pub(super) fn write(&self, file: &mut Writer<'_>) -> io::Result<()> {
        let prefix = format!("lexicon.{}", self.name);
        self.units.write(file, &format!("{prefix}.units"))?;
        self.edges.write(file, &format!("{prefix}.edges"))?;
        self.categories.write(file, &format!("{prefix}.categories"))?;
        file.write_array(&format!("{prefix}.edge_categories"), &self.edge_categories)
    }

    /// Maps a stored lexicon, after validating that its edges form a tree of bounded depth.
    pub(super) fn read(file: &Container, name: String) -> Result<Self> {
        let prefix = format!("lexicon.{name}");
        let units = Dictionary::read(file, &format!("{prefix}.units"))?;
        let edges = Dictionary::read(file, &format!("{prefix}.edges"))?;
        let categories = Dictionary::read(file, &format!("{prefix}.categories"))?;
        let edge_categories = file.get_array::<u32>(&format!("{prefix}.edge_categories"))?;
        let are_categories_valid = edge_categories.len() == edges.len()
            && edge_categories.iter().all(|&id| id == UNKNOWN || (id as usize) < categories.len());
        let Some(max_unit_count) =
            compute_trie_depth(&edges, units.len()).filter(|_| are_categories_valid)
        else {
            return Err(file.make_corruption_error(format!("the lexicon {name:?} is invalid")));
        };
        Ok(Self { name, units, edges, categories, edge_categories, max_unit_count })
    }
}

/// Returns the depth of the trie. Returns `None` if it exceeds [`MAX_PHRASE_UNITS`], or if an edge
/// precedes its parent or has a unit that is not below `unit_count`.
fn compute_trie_depth(edges: &Dictionary, unit_count: usize) -> Option<usize> {
    let mut depths = vec![0_u16];
    for edge in edges.iter() {
        let [parent, _] = decode_edge(edge).filter(|&[_, unit]| (unit as usize) < unit_count)?;
        let depth =
            depths.get(parent as usize).filter(|&&it| usize::from(it) < MAX_PHRASE_UNITS)?;
        depths.push(depth + 1);
    }
    depths.into_iter().max().map(usize::from)
}

impl fmt::Debug for Lexicon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lexicon({:?}, {} phrases)", self.name, self.get_phrase_count())
    }
}

/// Splits `entry` into its phrase and its category, which is empty if there is none.
fn split_entry(entry: &str) -> (&str, &str) {
    let (phrase, category) = entry.trim().split_once('\t').unwrap_or((entry, ""));
    (phrase.trim(), category.trim())
}

/// Validates and collects entries.
#[derive(Default)]
struct LexiconBuilder {
    /// The units of each phrase joined by spaces, and the id of one of its categories.
    entries: Vec<(Box<str>, u32)>,
    categories: Interner,
    total_bytes: usize,
}

impl LexiconBuilder {
    /// Adds an entry, unless it is blank.
    fn add_entry(&mut self, phrase: &str, category: &str) -> Result<(), Diagnostic> {
        self.total_bytes += phrase.len() + category.len() + 1;
        if self.total_bytes > MAX_LEXICON_BYTES {
            let message = format!("the lexicon exceeds the limit of {MAX_LEXICON_BYTES} bytes");
            return Err(Diagnostic::new(message, "remove entries"));
        }
        let (mut joined_units, mut unit_count) = (String::new(), 0);
        visit_units(phrase.as_bytes(), |unit| {
            joined_units.extend([if unit_count == 0 { "" } else { " " }, unit]);
            unit_count += 1;
        });
        if unit_count == 0 {
            return Ok(());
        }
        let layout_help = "write one phrase a line, with spaces between its words; optionally \
                           follow every phrase with a tab and a category";
        if unit_count > MAX_PHRASE_UNITS {
            let message =
                format!("the phrase exceeds the limit of {MAX_PHRASE_UNITS} words and symbols");
            return Err(Diagnostic::new(message, layout_help));
        }
        if category.contains(char::is_control) {
            let message = format!(
                "the category `{}` contains a tab or another control character",
                escape_for_display(category.as_bytes())
            );
            return Err(Diagnostic::new(message, layout_help));
        }
        let first_category = self.categories.as_strings().iter().next();
        if first_category.is_some_and(|first| first.is_empty() != category.is_empty()) {
            let message = match category {
                "" => "the entry has no category, but the first entry has one",
                _ => "the entry has a category after a tab, but the first entry has none",
            };
            return Err(Diagnostic::new(message, layout_help));
        }
        for category in category.split(CATEGORY_SEPARATOR) {
            let category_id = self.categories.intern(category.trim().as_bytes());
            if category_id as usize >= MAX_LEXICON_CATEGORIES {
                let message =
                    format!("the lexicon exceeds the limit of {MAX_LEXICON_CATEGORIES} categories");
                let help = "write the phrase first, and remove a column of counts or identifiers";
                return Err(Diagnostic::new(message, help));
            }
            self.entries.push((joined_units.as_str().into(), category_id));
        }
        Ok(())
    }

    /// Builds the trie in sorted order, so that equal sets of entries give equal lexicons. Returns
    /// `None` if there is no entry.
    fn finish(mut self, name: String) -> Option<Lexicon> {
        let get_category = |id| self.categories.as_strings().get(id);
        self.entries.par_sort_unstable_by(|left, right| {
            left.0.cmp(&right.0).then_with(|| get_category(left.1).cmp(get_category(right.1)))
        });
        self.entries.dedup();
        let [mut units, mut edges, mut categories] = <[Interner; 3]>::default();
        let mut edge_categories = Vec::new();
        for entries in self.entries.chunk_by(|left, right| left.0 == right.0) {
            let node = entries[0].0.split(' ').fold(ROOT, |node, unit| {
                edges.intern(&encode_edge(node, units.intern(unit.as_bytes()))) + 1
            });
            let names = Vec::from_iter(entries.iter().map(|entry| get_category(entry.1)));
            edge_categories.resize(edges.as_strings().len(), UNKNOWN);
            edge_categories[node as usize - 1] =
                categories.intern(&names.join(CATEGORY_SEPARATOR.as_bytes()));
        }
        let [units, edges, categories] =
            [units, edges, categories].map(|it| Dictionary::from_distinct(it.into_strings()));
        let max_unit_count = compute_trie_depth(&edges, units.len()).filter(|&depth| depth > 0)?;
        let edge_categories = edge_categories.into();
        Some(Lexicon { name, units, edges, categories, edge_categories, max_unit_count })
    }
}
