//! Finds the phrases of a lexicon in a sequence of tokens.

use super::units::visit_units;
use super::{Lexicon, ROOT};
use crate::corpus::storage::dictionary::{Interner, StringArena};
use crate::corpus::storage::sequences::UNKNOWN;

/// The tag of a token that no phrase covers.
const OUTSIDE_TAG: &[u8] = b"O";

/// The tag prefixes of a phrase's only, first, last and other tokens.
const TAG_PREFIXES: [&[u8]; 4] = [b"S", b"B", b"E", b"I"];

/// The cached analysis of one distinct token.
struct TokenEntry {
    /// The trie node of a phrase that starts with the token, if there is one.
    first_node: Option<u32>,
    /// The token's range of [`LexiconMatcher::units`]. It is empty if no phrase contains the token.
    unit_range: [u32; 2],
}

/// Tags each token with its position in the longest phrase that covers it; the leftmost phrase
/// wins a tie. A tag therefore depends only on tokens within the length of a phrase.
pub(crate) struct LexiconMatcher {
    lexicon: Lexicon,
    /// Indexed by token id.
    tokens: Vec<TokenEntry>,
    units: Vec<u32>,
    /// `[category_count, 4]`: the cached id of each tag, or [`UNKNOWN`].
    tag_ids: Vec<u32>,
    /// For each position, the token count of the longest phrase that covers it so far.
    covering_lengths: Vec<usize>,
}

impl LexiconMatcher {
    pub fn new(lexicon: &Lexicon) -> Self {
        Self {
            lexicon: lexicon.clone(),
            tokens: Vec::new(),
            units: Vec::new(),
            tag_ids: vec![UNKNOWN; TAG_PREFIXES.len() * lexicon.categories.len()],
            covering_lengths: Vec::new(),
        }
    }

    /// Returns the size of the cache of distinct tokens.
    pub fn get_cache_bytes(&self) -> usize {
        size_of_val(&self.tokens[..]) + size_of_val(&self.units[..])
    }

    /// Appends to `output` the tag of each of `token_ids`, as an id of `tags`. `token_ids` index
    /// `token_texts`. Every call must pass the same `token_texts` and `tags`, which may only grow.
    pub fn append_tags(
        &mut self,
        token_ids: &[u32],
        token_texts: &StringArena,
        tags: &mut Interner,
        output: &mut Vec<u32>,
    ) {
        (self.tokens.len()..token_texts.len())
            .for_each(|id| self.add_token(token_texts.get(id as u32)));
        let first_index = output.len();
        output.resize(first_index + token_ids.len(), tags.intern(OUTSIDE_TAG));
        self.covering_lengths.clear();
        self.covering_lengths.resize(token_ids.len(), 0);
        for start in 0..token_ids.len() {
            let Some((length, category)) = self.find_longest_phrase(&token_ids[start..]) else {
                continue;
            };
            for offset in 0..length {
                if self.covering_lengths[start + offset] < length {
                    self.covering_lengths[start + offset] = length;
                    let prefix_index =
                        usize::from(offset < length - 1) + 2 * usize::from(offset > 0);
                    output[first_index + start + offset] =
                        self.get_tag_id(category, prefix_index, tags);
                }
            }
        }
    }

    fn add_token(&mut self, text: &[u8]) {
        let start = self.units.len();
        visit_units(text, |unit| {
            self.units.push(self.lexicon.units.find(unit.as_bytes()).unwrap_or(UNKNOWN));
        });
        if self.units[start..].contains(&UNKNOWN) {
            self.units.truncate(start);
        }
        let first_node = self.lexicon.find_descendant(ROOT, &self.units[start..]);
        self.tokens.push(TokenEntry {
            first_node: first_node.filter(|&node| node != ROOT),
            unit_range: [start as u32, self.units.len() as u32],
        });
    }

    /// Returns the token count and the category set of the longest phrase that starts `token_ids`.
    #[inline]
    fn find_longest_phrase(&self, token_ids: &[u32]) -> Option<(usize, u32)> {
        let mut node = self.tokens[token_ids[0] as usize].first_node?;
        let mut longest = None;
        for length in 1.. {
            let category = self.lexicon.edge_categories[node as usize - 1];
            if category != UNKNOWN {
                longest = Some((length, category));
            }
            let next_node = token_ids.get(length).and_then(|&id| {
                let [start, end] = self.tokens[id as usize].unit_range.map(|it| it as usize);
                // A token without units leaves `node` unchanged, and ends the phrase.
                self.lexicon.find_descendant(node, &self.units[start..end]).filter(|&it| it > node)
            });
            let Some(next_node) = next_node else { break };
            node = next_node;
        }
        longest
    }

    fn get_tag_id(&mut self, category: u32, prefix_index: usize, tags: &mut Interner) -> u32 {
        let tag_id = &mut self.tag_ids[category as usize * TAG_PREFIXES.len() + prefix_index];
        if *tag_id == UNKNOWN {
            *tag_id = match (TAG_PREFIXES[prefix_index], self.lexicon.categories.get(category)) {
                (prefix, b"") => tags.intern(prefix),
                (prefix, category) => tags.intern(&[prefix, category].join(&b'-')),
            };
        }
        *tag_id
    }
}
