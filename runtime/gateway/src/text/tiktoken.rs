//! Kimi's checkpoints have tiktoken's list of tokens, with code in place of a tokenizer.json.

use std::collections::HashMap;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

/// It cuts a text into words, and is in that code.
const KIMI_WORDS: &str = concat!(
    r"\p{Han}+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const RESERVED_TOKENS: usize = 256;

/// The same tokenizer, as a tokenizer.json. Each line of the list has a token's bytes in base64, and its rank.
pub fn convert(list: &str, tokenizer_config: &Value) -> anyhow::Result<String> {
    let parse = |(index, line): (usize, &str)| {
        let (token, rank) = line.split_once(' ').with_context(|| format!("line {} has no rank", index + 1))?;
        ensure!(rank.trim().parse() == Ok(index), "line {} does not have the rank {index}", index + 1);
        Ok(STANDARD.decode(token)?)
    };
    let tokens: Vec<_> = list.trim().lines().enumerate().map(parse).collect::<anyhow::Result<_>>()?;
    let ranks = HashMap::<&[u8], _>::from_iter(tokens.iter().map(Vec::as_slice).zip(0..));
    let letters = letters();
    let spell = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| letters[usize::from(*byte)]));
    let mut merges = Vec::new();
    for token in &tokens {
        let halves = (1..token.len()).map(|cut| <[_; 2]>::from(token.split_at(cut)));
        let mut pairs = Vec::from_iter(halves.filter(|pair| pair.iter().all(|half| ranks.contains_key(half))));
        pairs.sort_by_key(|pair| pair.map(|half| ranks[half]));
        merges.extend(pairs.into_iter().map(|pair| pair.map(spell)));
    }
    let added = |id: usize| {
        let listed = &tokenizer_config["added_tokens_decoder"][id.to_string()];
        let content = listed["content"].as_str().map_or_else(|| format!("<|reserved_token_{id}|>"), String::from);
        json!({
            "id": id, "content": content, "special": listed["special"] != false,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let bytes = ByteLevel::new(false, false, false);
    let words = json!({"type": "Split", "pattern": {"Regex": KIMI_WORDS}, "behavior": "Isolated", "invert": false});
    let vocabulary = Map::from_iter(tokens.iter().map(|token| spell(token)).zip((0..).map(Value::from)));
    let tokenizer = json!({
        "added_tokens": Value::from_iter((tokens.len()..tokens.len() + RESERVED_TOKENS).map(added)),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, bytes]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": true},
        "decoder": bytes,
    });
    Ok(tokenizer.to_string())
}

/// For each byte. One that is not printable takes the next letter beyond Latin-1.
fn letters() -> Vec<char> {
    let alphabet = ByteLevel::alphabet();
    let mut others = '\u{100}'..;
    let letter = |byte| Some(char::from(byte)).filter(|own| alphabet.contains(own)).or_else(|| others.next());
    (0..=u8::MAX).filter_map(letter).collect()
}
