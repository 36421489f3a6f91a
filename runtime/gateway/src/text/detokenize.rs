//! Turns tokens into text one at a time. A token is bytes, and may end in the middle of a character.

use anyhow::bail;
use serde_json::Value;

const REPLACEMENT: &str = "\u{fffd}";

/// How a vocabulary writes its tokens' bytes.
#[derive(Clone, Copy, Debug)]
pub enum Alphabet {
    /// GPT-2's: one printable character for each byte.
    ByteLevel,
    /// SentencePiece's: `▁` for a space, and `<0xNN>` for a stray byte. It may put a space before the text.
    Pieces { adds_space: bool },
    /// BERT's: `##` before a token that goes on a word.
    WordPieces,
}

#[derive(Debug, Default)]
pub struct Spelling {
    pub bytes: Vec<u8>,
    /// It is markup, and is left out of the output.
    pub is_special: bool,
    /// At the start of a text, its first byte is a space that the tokenizer added.
    has_added_space: bool,
}

impl Spelling {
    pub fn plain(bytes: Vec<u8>) -> Self {
        Self { bytes, ..Self::default() }
    }

    pub fn added(content: &str, is_special: bool) -> Self {
        Self { is_special, ..Self::plain(content.into()) }
    }

    /// Part of a character is spelt as OpenAI spells it, so that two such tokens do not read the same.
    pub fn to_name(&self) -> String {
        let escaped = || self.bytes.iter().fold("bytes:".to_owned(), |name, byte| name + &format!("\\x{byte:02x}"));
        str::from_utf8(&self.bytes).map_or_else(|_| escaped(), String::from)
    }

    pub fn to_text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }
}

impl Alphabet {
    /// From the `decoder` of a tokenizer.json.
    pub fn of(decoder: &Value) -> anyhow::Result<Self> {
        let steps = decoder["decoders"].as_array().map_or(std::slice::from_ref(decoder), Vec::as_slice);
        let step = |kind: &str| steps.iter().find(|step| step["type"] == kind);
        Ok(match (step("ByteLevel"), step("Metaspace"), step("ByteFallback").or(step("Replace"))) {
            (Some(_), ..) => Self::ByteLevel,
            (_, Some(metaspace), _) => Self::Pieces { adds_space: metaspace["prepend_scheme"] != "never" },
            (.., Some(_)) => Self::Pieces { adds_space: step("Strip").is_some() },
            _ if step("WordPiece").is_some() => Self::WordPieces,
            _ => bail!(
                "its decoder is {}, and only byte-level, SentencePiece and WordPiece ones are supported",
                decoder["type"]
            ),
        })
    }

    pub fn spell(self, token: &str) -> Spelling {
        let (bytes, has_added_space) = match self {
            Self::ByteLevel => {
                (token.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| token.into()), false)
            }
            Self::Pieces { adds_space } => match stray_byte(token) {
                Some(byte) => (vec![byte], false),
                None => (token.replace('▁', " ").into(), adds_space && token.starts_with('▁')),
            },
            Self::WordPieces => {
                token.strip_prefix("##").map_or_else(|| (format!(" {token}").into(), true), |rest| (rest.into(), false))
            }
        };
        Spelling { bytes, is_special: false, has_added_space }
    }
}

/// Printable bytes stand for themselves, and the others take the characters from U+0100 on, in order.
fn byte_of(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}

fn stray_byte(token: &str) -> Option<u8> {
    u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>').filter(|hex| hex.len() == 2)?, 16).ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The tokens begin a text.
    Fresh,
    /// They go on from a prompt.
    Continued,
}

/// All that it returns, joined, is the lossy UTF-8 reading of all the bytes.
#[derive(Debug)]
pub struct Detokenizer {
    start: Start,
    unfinished: Vec<u8>,
}

impl Detokenizer {
    pub fn new(start: Start) -> Self {
        Self { start, unfinished: Vec::new() }
    }

    pub fn push(&mut self, token: &Spelling) -> String {
        let skipped = usize::from(self.start == Start::Fresh && token.has_added_space);
        if !token.is_special {
            self.start = Start::Continued;
        }
        self.unfinished.extend(&token.bytes[skipped..]);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_be_completed = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let settled = self.unfinished.len() - if may_be_completed { tail.len() } else { 0 };
        String::from_utf8_lossy(self.unfinished.drain(..settled).as_slice()).into_owned()
    }

    pub fn finish(&mut self) -> &'static str {
        if std::mem::take(&mut self.unfinished).is_empty() { "" } else { REPLACEMENT }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;
    use tokenizers::pre_tokenizers::byte_level::ByteLevel;
    use tokenizers::{Decoder, decoders::DecoderWrapper};

    use super::*;

    fn read(alphabet: Alphabet, start: Start, tokens: &[String]) -> String {
        let mut detokenizer = Detokenizer::new(start);
        tokens.iter().map(|token| detokenizer.push(&alphabet.spell(token))).collect::<String>() + detokenizer.finish()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_bytes_cut_anywhere_read_as_the_tokenizer_reads_them_whole(
            tokens in prop::collection::vec(prop::collection::vec(0..256_usize, 0..4), 0..200),
        ) {
            let mut letters = Vec::from_iter(ByteLevel::alphabet());
            letters.sort_unstable();
            let tokens: Vec<String> = tokens.iter().map(|token| token.iter().map(|&at| letters[at]).collect()).collect();
            let whole = ByteLevel::default().decode(tokens.clone()).unwrap();
            prop_assert_eq!(read(Alphabet::ByteLevel, Start::Fresh, &tokens), whole);
        }
    }

    #[test]
    fn sentencepiece_tokens_lose_their_added_space_only_at_the_start_of_a_text() {
        let decoder = json!({"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]});
        let tokens = ["▁A", "▁crab", "<0xF0>", "<0x9F>", "<0xA6>", "<0x80>", "<0x0A>", "<0x1>"].map(String::from);
        let whole =
            serde_json::from_str::<DecoderWrapper>(&decoder.to_string()).unwrap().decode(tokens.to_vec()).unwrap();
        let alphabet = Alphabet::of(&decoder).unwrap();
        assert_eq!(read(alphabet, Start::Fresh, &tokens), whole);
        assert_eq!(read(alphabet, Start::Continued, &tokens), " A crab🦀\n<0x1>");
    }
}
