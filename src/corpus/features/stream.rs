//! One node of a [stream graph](super::stream_graph): a key id for every position of a sequence.

use std::ops::Range;

use crate::corpus::lexicon::LexiconMatcher;
use crate::corpus::reader::batch::Token;
use crate::corpus::storage::dictionary::{Interner, StringArena};
use crate::corpus::storage::fixed_key_map::{FixedKeyMap, PREFETCH_BATCH_SIZE};
use crate::corpus::storage::sequences::NODES;
use crate::corpus::storage::short_string::ShortStringMap;
use crate::corpus::template::Function;
use crate::corpus::{Batch, Template};
use crate::support::memory::prefetch;

/// The number of token rows filled together, chosen so that they fit in the L1 cache.
pub(super) const TILE_TOKENS: usize = 64;

/// A stream with more keys than this is unlikely to be in the CPU cache, so it is prefetched.
const PREFETCH_THRESHOLD_KEYS: usize = 4096;

/// The input of a stream. Streams are identified by index, and depend only on earlier streams.
#[derive(Clone, PartialEq)]
pub(super) enum StreamInput {
    Constant,
    /// A column index, and the absolute position to read if the stream does not read every
    /// position.
    Field(usize, Option<isize>),
    /// An input stream, and the function applied to its texts.
    Mapped(usize, Function),
    /// A field stream, and the name of the lexicon whose phrases are searched in it.
    Lexicon(usize, String),
    /// The left stream, the right stream, and the offset of the right relative to the left.
    Pair(usize, usize, isize),
}

pub(super) struct Stream {
    pub input: StreamInput,
    /// The numbers of positions read before a sequence's first token and after its last.
    pub left_padding: usize,
    pub right_padding: usize,
    /// `[left_padding + T + right_padding]`: the key ids for the current sequence of `T` tokens.
    ids: Vec<u32>,
    /// The text of each id of a stream other than a pair or a constant.
    pub texts: Interner,
    /// A cache in front of `texts` for the short strings of a field stream.
    short_text_ids: ShortStringMap,
    /// For a field or lexicon stream, the ids of the `left_padding + right_padding` boundary
    /// tokens. For a mapped stream, the result id for each id of its input stream.
    pub cached_ids: Vec<u32>,
    /// Set for a lexicon stream.
    matcher: Option<Box<LexiconMatcher>>,
    /// The mapping from pair to id, and its inverse.
    pair_ids: FixedKeyMap<2>,
    pairs_by_id: Vec<[u32; 2]>,
    /// For each attribute kind, the template lines that read this stream, each identified by the id
    /// of its first literal.
    pub lines: [Vec<u32>; 2],
    /// For each attribute kind, `[key_count, line_count]`: the attribute ids.
    pub attributes: [Vec<u32>; 2],
    /// The number of keys whose attribute ids are in `attributes`.
    pub resolved_key_count: usize,
}

impl Stream {
    pub fn new(input: StreamInput, template: &Template) -> Self {
        let lexicon = match &input {
            StreamInput::Lexicon(_, name) => template.find_lexicon(name),
            _ => None,
        };
        Self {
            input,
            left_padding: 0,
            right_padding: 0,
            ids: Vec::new(),
            texts: Interner::default(),
            short_text_ids: ShortStringMap::default(),
            cached_ids: Vec::new(),
            matcher: lexicon.map(|lexicon| LexiconMatcher::new(lexicon).into()),
            pair_ids: FixedKeyMap::default(),
            pairs_by_id: Vec::new(),
            lines: Default::default(),
            attributes: Default::default(),
            resolved_key_count: 0,
        }
    }

    /// Returns whether the stream reads a lexicon that its template does not have.
    pub fn lacks_lexicon(&self) -> bool {
        matches!(self.input, StreamInput::Lexicon(..)) && self.matcher.is_none()
    }

    pub fn get_key_count(&self) -> usize {
        match self.input {
            StreamInput::Constant => 1,
            StreamInput::Field(..) | StreamInput::Mapped(..) | StreamInput::Lexicon(..) => {
                self.texts.as_strings().len()
            }
            StreamInput::Pair(..) => self.pairs_by_id.len(),
        }
    }

    /// Returns the key ids from `position` onwards; 0 is the first token.
    pub fn get_ids_from(&self, position: isize) -> &[u32] {
        &self.ids[self.left_padding.wrapping_add_signed(position)..]
    }

    /// Extends the padding so that offsets `min_offset..=max_offset` from each token can be read.
    pub fn extend_padding(&mut self, min_offset: isize, max_offset: isize) {
        self.left_padding = self.left_padding.max((-min_offset).max(0) as usize);
        self.right_padding = self.right_padding.max(max_offset.max(0) as usize);
    }

    /// Computes the key ids for the tokens `token_range` of `sequence`. Returns the growth of the
    /// stream's caches in bytes.
    pub fn compute_key_ids(
        &mut self,
        earlier_streams: &[Self],
        template: &Template,
        batch: &Batch,
        sequence: Range<usize>,
        token_range: Range<usize>,
        scratch: &mut Vec<u8>,
    ) -> usize {
        let Self {
            input,
            left_padding,
            right_padding,
            ids,
            texts,
            short_text_ids,
            cached_ids,
            matcher,
            pair_ids,
            pairs_by_id,
            ..
        } = self;
        let mut added_bytes = 0;
        let tokens = &batch.tokens[token_range];
        let (first_position, padded_length) =
            (-(*left_padding as isize), *left_padding + tokens.len() + *right_padding);
        let get_field_range = |token: &Token, column: usize| {
            batch.fields[token.fields.start as usize + column].to_range()
        };
        let previous_text_bytes = texts.as_strings().get_size_bytes();
        ids.clear();
        match *input {
            StreamInput::Constant => ids.resize(padded_length, 0),
            StreamInput::Field(column, None) => {
                ids.extend_from_slice(&cached_ids[..*left_padding]);
                for tokens in tokens.chunks(PREFETCH_BATCH_SIZE) {
                    let fields = tokens.iter().map(|token| get_field_range(token, column));
                    if texts.as_strings().len() > PREFETCH_THRESHOLD_KEYS {
                        fields
                            .clone()
                            .for_each(|range| short_text_ids.prefetch(&batch.text, range));
                    }
                    ids.extend(fields.map(|range| {
                        short_text_ids
                            .get_or_insert_with(&batch.text, range, |text| texts.intern(text))
                    }));
                }
                ids.extend_from_slice(&cached_ids[*left_padding..]);
            }
            StreamInput::Field(column, Some(absolute_position)) => {
                let (tokens, token_count) =
                    (&batch.tokens[sequence.clone()], sequence.len() as isize);
                let token_index = if absolute_position < 0 {
                    token_count + absolute_position
                } else {
                    absolute_position - 1
                };
                let id = if (0..token_count).contains(&token_index) {
                    texts
                        .intern(&batch.text[get_field_range(&tokens[token_index as usize], column)])
                } else {
                    let distance =
                        if token_index < 0 { token_index } else { token_index - token_count + 1 };
                    texts.intern(template.get_dialect().format_boundary_token(distance).as_bytes())
                };
                ids.resize(padded_length, id);
            }
            StreamInput::Mapped(field, ref function) => {
                let field = &earlier_streams[field];
                for id in cached_ids.len()..field.get_key_count() {
                    function.apply(field.texts.as_strings().get(id as u32), scratch);
                    cached_ids.push(texts.intern(scratch));
                    added_bytes += size_of::<u32>();
                }
                ids.extend(
                    field.get_ids_from(first_position)[..padded_length]
                        .iter()
                        .map(|&id| cached_ids[id as usize]),
                );
            }
            StreamInput::Lexicon(field, _) => {
                let (field, matcher) = (
                    &earlier_streams[field],
                    matcher.as_mut().expect("the graph checks `lacks_lexicon`"),
                );
                let previous_cache_bytes = matcher.get_cache_bytes();
                ids.extend_from_slice(&cached_ids[..*left_padding]);
                let token_ids = &field.get_ids_from(0)[..tokens.len()];
                matcher.append_tags(token_ids, field.texts.as_strings(), texts, ids);
                ids.extend_from_slice(&cached_ids[*left_padding..]);
                added_bytes += matcher.get_cache_bytes() - previous_cache_bytes;
            }
            StreamInput::Pair(left, right, gap) => {
                let left_ids = earlier_streams[left].get_ids_from(first_position)[..padded_length]
                    .chunks(PREFETCH_BATCH_SIZE);
                for (left_ids, right_ids) in left_ids.zip(
                    earlier_streams[right]
                        .get_ids_from(first_position + gap)
                        .chunks(PREFETCH_BATCH_SIZE),
                ) {
                    let keys = left_ids.iter().zip(right_ids).map(|(&left, &right)| [left, right]);
                    if pairs_by_id.len() > PREFETCH_THRESHOLD_KEYS {
                        keys.clone().for_each(|key| pair_ids.prefetch(key));
                    }
                    ids.extend(keys.map(|key| {
                        pair_ids.get_or_insert_with(key, || {
                            pairs_by_id.push(key);
                            pairs_by_id.len() as u32 - 1
                        })
                    }));
                }
            }
        }
        added_bytes += texts.as_strings().get_size_bytes() - previous_text_bytes;
        if self.get_key_count() > PREFETCH_THRESHOLD_KEYS {
            let (attributes, line_count) = (&self.attributes[NODES], self.lines[NODES].len());
            self.ids
                .iter()
                .take(TILE_TOKENS)
                .for_each(|&key| prefetch(attributes, key as usize * line_count));
        }
        added_bytes
    }
}

/// Replaces `parts` with the component texts of `key`, in reverse order.
#[inline]
pub(super) fn collect_key_parts<'a>(
    streams: &'a [Stream],
    mut stream: &'a Stream,
    mut key: u32,
    parts: &mut Vec<(&'a StringArena, u32)>,
) {
    parts.clear();
    while let StreamInput::Pair(left, right, _) = stream.input {
        let [left_key, right_key] = stream.pairs_by_id[key as usize];
        parts.push((streams[right].texts.as_strings(), right_key));
        (stream, key) = (&streams[left], left_key);
    }
    if !matches!(stream.input, StreamInput::Constant) {
        parts.push((stream.texts.as_strings(), key));
    }
}
