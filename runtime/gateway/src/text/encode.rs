//! Tokenizes a long text a window at a time, since the tokenizer takes some 200 bytes of memory for each of text.
//!
//! A window starts at a token of the one before, and takes over only where the two give the same tokens. So the result
//! is that of the whole text.

use std::ops::Range;

use tokenizers::{Error, Tokenizer};

const WINDOW_BYTES: usize = 256 << 10;
/// How far before a window's end the next one starts. Each is tried until the two agree.
const OVERLAPS: [usize; 4] = [8 << 10, 24 << 10, 72 << 10, 200 << 10];
/// From the start of the later window. Its first tokens lack the text before them.
const COMPARED: Range<usize> = 1 << 10..4 << 10;

#[derive(Clone, Copy)]
struct Token {
    id: u32,
    start: usize,
    starts_word: bool,
}

/// It may stop once it has more than `most`.
pub fn encode(tokenizer: &Tokenizer, text: &str, add_special_tokens: bool, most: usize) -> Result<Vec<u32>, Error> {
    if text.len() <= WINDOW_BYTES {
        return Ok(tokenizer.encode_fast(text, add_special_tokens)?.get_ids().to_vec());
    }
    let (mut ids, after) = if add_special_tokens { added_round(tokenizer)? } else { Default::default() };
    let (mut tokens, mut end) = window(tokenizer, text, 0)?;
    while end < text.len() && ids.len() <= most {
        let (kept, next, next_end) = OVERLAPS
            .iter()
            .find_map(|overlap| follow(tokenizer, text, &tokens, end - overlap).transpose())
            .ok_or("the text has 200 KiB that the tokenizer cannot cut anywhere")??;
        ids.extend(tokens[..kept].iter().map(|token| token.id));
        tokens = next;
        end = next_end;
    }
    ids.extend(tokens.iter().map(|token| token.id).chain(after));
    Ok(ids)
}

/// How many of `tokens` stand, the next window's tokens from there on, and its end.
fn follow(
    tokenizer: &Tokenizer,
    text: &str,
    tokens: &[Token],
    near: usize,
) -> Result<Option<(usize, Vec<Token>, usize)>, Error> {
    let before = &tokens[..tokens.partition_point(|token| token.start <= near)];
    let word = before.iter().rev().take(COMPARED.start).find(|token| token.starts_word);
    let Some(start) = word.or(before.last()).map(|token| text.floor_char_boundary(token.start)) else {
        return Ok(None);
    };
    let (mut next, end) = window(tokenizer, text, start)?;
    let compared = |tokens: &[Token]| {
        let [first, last] = [COMPARED.start, COMPARED.end].map(|at| tokens.partition_point(|it| it.start < start + at));
        (first, Vec::from_iter(tokens[first..last].iter().map(|token| (token.id, token.start))))
    };
    let (kept, own) = compared(tokens);
    let (skipped, theirs) = compared(&next);
    Ok((own == theirs && !own.is_empty()).then(|| (kept, next.split_off(skipped), end)))
}

fn window(tokenizer: &Tokenizer, text: &str, start: usize) -> Result<(Vec<Token>, usize), Error> {
    let end = text.floor_char_boundary(start + WINDOW_BYTES);
    let encoding = tokenizer.encode(&text[start..end], false)?;
    let words = encoding.get_word_ids();
    let offsets = encoding.get_offsets();
    let token = |(at, id): (usize, &u32)| Token {
        id: *id,
        start: start + offsets[at].0,
        starts_word: at == 0 || words[at] != words[at - 1],
    };
    Ok((encoding.get_ids().iter().enumerate().map(token).collect(), end))
}

/// The tokens that go before a text, and after it.
fn added_round(tokenizer: &Tokenizer) -> Result<(Vec<u32>, Vec<u32>), Error> {
    let sample = tokenizer.encode_fast("a", true)?;
    let ids = sample.get_ids();
    let is_added = sample.get_special_tokens_mask();
    let before = is_added.iter().take_while(|it| **it == 1).count();
    let after = is_added[before..].iter().rev().take_while(|it| **it == 1).count();
    Ok((ids[..before].to_vec(), ids[ids.len() - after..].to_vec()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value, json};

    use super::*;

    /// In SentencePiece's manner it has no words, and puts a space before the text.
    fn tokenizer(is_in_words: bool) -> Tokenizer {
        let merges =
            [["▁", "a"], ["a", "a"], ["aa", "aa"], ["1", "1"], ["11", "1"], ["a", "b"], ["▁", "▁"], ["é", "ab"]];
        let tokens =
            ["<s>", "▁", "a", "b", "1", "é"].map(String::from).into_iter().chain(merges.map(|pair| pair.concat()));
        let mut steps =
            vec![json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": is_in_words})];
        steps.extend(is_in_words.then(
            || json!({"type": "Split", "pattern": {"Regex": "1{1,3}"}, "behavior": "Isolated", "invert": false}),
        ));
        let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        let json = json!({
            "model": {"type": "BPE", "vocab": Map::from_iter(tokens.zip((0..).map(Value::from))), "merges": merges},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "post_processor": {
                "type": "TemplateProcessing", "single": single, "pair": single,
                "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
            },
        });
        json.to_string().parse().unwrap()
    }

    #[test]
    fn windows_give_the_tokens_of_the_whole_text() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = String::new();
        while text.len() < 3 * WINDOW_BYTES {
            let times = if random.u8(..100) == 0 { random.usize(..12_000) } else { 1 };
            text += &random.choice(["a", "b", " ", "1", "é", "ab "]).unwrap().repeat(times);
        }
        for tokenizer in [true, false].map(tokenizer) {
            assert!(
                encode(&tokenizer, &text, true, usize::MAX).unwrap()
                    == tokenizer.encode_fast(&*text, true).unwrap().get_ids()
            );
        }
    }
}
