//! Splits running text into tokens.
//!
//! A token never ends inside a grapheme cluster, so canonically equivalent texts have equivalent
//! tokens. Models store the name of their tokenizer, so a change to these rules needs a new name.

use std::ops::Range;
use std::str::Chars;

use serde::{Deserialize, Serialize};
use unicode_segmentation::UnicodeSegmentation;

/// The rule that splits text into tokens. Whitespace separates tokens, and is part of none.
///
/// ```
/// use chaincrf::corpus::Tokenizer;
///
/// let tokens = Vec::from_iter(Tokenizer::Words.split("Zoë's 2nd"));
/// assert_eq!(Vec::from_iter(tokens.iter().map(|token| token.text)), ["Zoë", "'", "s", "2nd"]);
/// assert_eq!((&tokens[3].char_range, &tokens[3].byte_range), (&(6..9), &(7..10)));
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tokenizer {
    /// A run of letters and digits, or any other character. In the scripts that put no spaces
    /// between words, such as Han, kana and Thai, each character is a token.
    #[default]
    Words,
    /// A run of anything but whitespace.
    Blanks,
    /// One character with its combining marks: a grapheme cluster.
    Characters,
}

/// A token and its offsets in the text that it was split from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TextToken<'a> {
    /// The token.
    pub text: &'a str,
    /// Its offsets in bytes.
    pub byte_range: Range<usize>,
    /// Its offsets in code points.
    pub char_range: Range<usize>,
}

impl Tokenizer {
    /// Iterates over the tokens of `text`, in order.
    pub fn split(self, text: &str) -> impl Iterator<Item = TextToken<'_>> {
        let mut cursor = TextCursor::new(text);
        std::iter::from_fn(
            #[inline(always)]
            move || {
                while cursor.current?.is_whitespace() {
                    cursor.skip_character();
                }
                let first = cursor.current?;
                let (byte_start, char_start) = (cursor.byte_offset, cursor.char_offset);
                cursor.skip_grapheme();
                while self != Self::Characters
                    && cursor
                        .current
                        .is_some_and(|next| self.can_join(next) && self.can_join(first))
                {
                    cursor.skip_grapheme();
                }
                Some(TextToken {
                    text: &text[byte_start..cursor.byte_offset],
                    byte_range: byte_start..cursor.byte_offset,
                    char_range: char_start..cursor.char_offset,
                })
            },
        )
    }

    /// Returns whether a grapheme cluster that starts with `character` can share a token.
    #[inline]
    fn can_join(self, character: char) -> bool {
        match self {
            Self::Words if character.is_ascii() => character.is_ascii_alphanumeric(),
            Self::Words => !is_in_unspaced_script(character) && character.is_alphanumeric(),
            Self::Blanks => !character.is_whitespace(),
            Self::Characters => false,
        }
    }
}

/// A position in a text. Each character is decoded once.
struct TextCursor<'a> {
    text: &'a str,
    /// The character at the offsets, and the characters after it.
    current: Option<char>,
    rest: Chars<'a>,
    byte_offset: usize,
    char_offset: usize,
}

impl<'a> TextCursor<'a> {
    #[inline]
    fn new(text: &'a str) -> Self {
        let mut rest = text.chars();
        Self { text, current: rest.next(), rest, byte_offset: 0, char_offset: 0 }
    }

    #[inline(always)]
    fn skip_character(&mut self) {
        self.byte_offset = self.text.len() - self.rest.as_str().len();
        self.char_offset += 1;
        self.current = self.rest.next();
    }

    /// Skips a grapheme cluster, up to any whitespace. It must not start with whitespace.
    #[inline(always)]
    fn skip_grapheme(&mut self) {
        let (first, byte_start) = (self.current, self.byte_offset);
        self.skip_character();
        if !(first.is_some_and(is_standalone) && self.current.is_none_or(is_standalone)) {
            let byte_end = byte_start + measure_grapheme(&self.text[byte_start..]);
            while self.byte_offset < byte_end {
                self.skip_character();
            }
        }
    }
}

/// Returns the length in bytes of the first grapheme cluster of `text`, up to any whitespace.
fn measure_grapheme(text: &str) -> usize {
    let grapheme = text.graphemes(true).next().unwrap_or(text);
    grapheme.find(char::is_whitespace).unwrap_or(grapheme.len())
}

/// Returns whether `character` is in a common range whose characters share no grapheme cluster with
/// each other, except for CR LF.
#[inline(always)]
fn is_standalone(character: char) -> bool {
    matches!(character, '\u{3400}'..='\u{9fff}' | '\0'..='\u{2ff}') // Han; Latin
        || matches!(
            character,
            '\u{370}'..='\u{482}' // Greek and Cyrillic
                | '\u{2010}'..='\u{2027}' // Dashes and quotation marks
                | '\u{3000}'..='\u{3029}' // CJK punctuation
                | '\u{3041}'..='\u{3096}' // Hiragana
                | '\u{30a0}'..='\u{30ff}' // Katakana
                | '\u{ac00}'..='\u{d7a3}' // Hangul syllables
                | '\u{ff01}'..='\u{ff9d}' // Full-width forms
        )
}

fn is_in_unspaced_script(character: char) -> bool {
    matches!(
        character,
        '\u{e00}'..='\u{eff}' // Thai and Lao
            | '\u{1000}'..='\u{109f}' // Myanmar
            | '\u{1780}'..='\u{17ff}' // Khmer
            | '\u{2e80}'..='\u{312f}' // Han radicals and marks, kana and Bopomofo
            | '\u{31f0}'..='\u{9fff}' // Katakana extensions and Han
            | '\u{f900}'..='\u{faff}' // Han compatibility ideographs
            | '\u{ff66}'..='\u{ff9f}' // Half-width katakana
            | '\u{20000}'..='\u{3ffff}' // The ideographic planes
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use unicode_normalization::UnicodeNormalization;

    use super::*;

    const TOKENIZERS: [Tokenizer; 3] = [Tokenizer::Words, Tokenizer::Blanks, Tokenizer::Characters];

    #[test]
    fn each_tokenizer_splits_by_its_rule() {
        let text = " Oslo-Zoe\u{308}\u{a0}p53, 東京 🇳🇴\n";
        let expected = [
            "Oslo|-|Zoe\u{308}|p53|,|東|京|🇳🇴",
            "Oslo-Zoe\u{308}|p53,|東京|🇳🇴",
            "O|s|l|o|-|Z|o|e\u{308}|p|5|3|,|東|京|🇳🇴",
        ];
        for (tokenizer, expected) in TOKENIZERS.into_iter().zip(expected) {
            assert_eq!(Vec::from_iter(tokenizer.split(text).map(|it| it.text)).join("|"), expected);
        }
    }

    #[test]
    fn standalone_characters_do_not_join_a_grapheme_cluster() {
        for character in ('\0'..=char::MAX).filter(|&character| is_standalone(character)) {
            let text = String::from_iter(['a', character, character, '한', character, 'a']);
            assert_eq!(text.graphemes(true).count(), 6, "{character:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]
        #[test]
        fn tokens_cover_the_text_in_either_normal_form(
            text in "[a-c é≠.한がक़\u{301}\u{600}\u{200d}🙂\r\n]{0,12}",
        ) {
            for tokenizer in TOKENIZERS {
                let tokens = Vec::from_iter(tokenizer.split(&text));
                let joined = String::from_iter(tokens.iter().map(|token| token.text));
                prop_assert_eq!(joined, text.replace(char::is_whitespace, ""));
                for TextToken { text: token, char_range, .. } in tokens {
                    let characters = text.chars().take(char_range.end).skip(char_range.start);
                    prop_assert_eq!(String::from_iter(characters), token);
                }
                let [composed, decomposed] = [String::from_iter(text.nfc()), text.nfd().collect()]
                    .map(|text| Vec::from_iter(tokenizer.split(&text).map(|it| it.text.nfc().to_string())));
                prop_assert_eq!(composed, decomposed);
            }
        }
    }
}
