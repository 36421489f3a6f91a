//! Between text and tokens, with the model's own tokenizer and chat template.

mod detokenize;
mod python_json;
mod stop;
mod template;

use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::{Context, anyhow, ensure};
use bulkhead_core::Sampling;
use bulkhead_grammar::{Compiler, Vocabulary};
use detokenize::Alphabet;
pub use detokenize::{Detokenizer, Spelling, Start};
pub use python_json::python_json;
use serde_json::{Value, json};
pub use stop::{StopStrings, StopWatch};
pub use template::ChatTemplate;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, Tokenizer};

/// What a checkpoint says about text. A JSON file that it lacks is null.
pub struct LanguageFiles {
    /// Without one, each byte is a token. That is for a model with random weights.
    pub tokenizer: Option<PathBuf>,
    pub config: Value,
    pub generation_config: Value,
    pub tokenizer_config: Value,
    /// chat_template.jinja, which takes the place of the template in `tokenizer_config`.
    pub chat_template: Option<String>,
    /// For a checkpoint with neither.
    pub fallback_template: Option<String>,
    /// The number of tokens that the weights have a row for.
    pub vocabulary: u32,
}

pub struct Language {
    tokenizer: Tokenizer,
    alphabet: Alphabet,
    template: Option<ChatTemplate>,
    end_tokens: Vec<u32>,
    vocabulary: u32,
    longest_token_bytes: usize,
    /// From generation_config.json.
    pub(crate) default_sampling: Sampling,
    pub(crate) default_max_tokens: Option<u32>,
    /// Made when the first grammar comes.
    compiler: OnceLock<Result<Compiler, String>>,
}

impl Language {
    pub fn load(files: LanguageFiles) -> anyhow::Result<Self> {
        let cannot_use = || format!("cannot use {}", files.tokenizer.clone().unwrap_or_default().display());
        let json = files.tokenizer.as_ref().map_or_else(|| Ok(byte_tokenizer()), std::fs::read_to_string);
        let mut tokenizer: Tokenizer =
            serde_json::from_str(json.with_context(cannot_use)?.trim_start_matches('\u{feff}'))
                .with_context(cannot_use)?;
        // Settings left over from training would cut a prompt short without a word.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        let alphabet = Alphabet::of(&serde_json::to_value(tokenizer.get_decoder())?).with_context(cannot_use)?;
        let mut language = Self {
            template: match ChatTemplate::find(files.chat_template, &files.tokenizer_config)? {
                None => ChatTemplate::find(files.fallback_template, &files.tokenizer_config)?,
                own => own,
            },
            end_tokens: Vec::new(),
            vocabulary: files.vocabulary,
            longest_token_bytes: 1,
            default_sampling: default_sampling(&files.generation_config)
                .context("cannot use generation_config.json")?,
            default_max_tokens: files.generation_config["max_new_tokens"]
                .as_u64()
                .and_then(|most| most.try_into().ok()),
            compiler: OnceLock::new(),
            tokenizer,
            alphabet,
        };
        for listed in [&files.config["eos_token_id"], &files.generation_config["eos_token_id"]] {
            let ids = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
            language.end_tokens.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        let named = template::special_token(&files.tokenizer_config["eos_token"]);
        language.end_tokens.extend(named.and_then(|name| language.tokenizer.token_to_id(name)));
        language.end_tokens.sort_unstable();
        language.end_tokens.dedup();
        language.longest_token_bytes =
            (0..files.vocabulary).map(|id| language.spell(id).bytes.len()).max().unwrap_or(0);
        ensure!(language.longest_token_bytes > 0, "{}: it has no tokens", cannot_use());
        Ok(language)
    }

    pub(crate) fn vocabulary(&self) -> u32 {
        self.vocabulary
    }

    pub(crate) fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// A bound that costs nothing, so that a prompt that cannot fit is not tokenized.
    pub(crate) fn fewest_tokens(&self, text: &str) -> usize {
        text.len() / self.longest_token_bytes
    }

    pub(crate) fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, tokenizers::Error> {
        Ok(self.tokenizer.encode_fast(text, add_special_tokens)?.get_ids().to_vec())
    }

    pub(crate) fn decode(&self, ids: &[u32], keeps_special_tokens: bool) -> String {
        let mut detokenizer = Detokenizer::new(Start::Fresh);
        let shown =
            ids.iter().map(|id| self.spell(*id)).filter(|spelling| keeps_special_tokens || !spelling.is_special);
        shown.map(|spelling| detokenizer.push(&spelling)).collect::<String>() + detokenizer.finish()
    }

    pub(crate) fn template(&self) -> anyhow::Result<&ChatTemplate> {
        self.template.as_ref().context("this model has no chat template; send a prompt instead")
    }

    pub fn for_grammars(&self) -> Vocabulary {
        let text =
            |id| Some(self.spell(id)).filter(|it| !it.is_special || crate::reader::is_tag(it)).map(|it| it.bytes);
        Vocabulary { spellings: (0..self.vocabulary).map(text).collect(), end_tokens: self.end_tokens.clone() }
    }

    pub(crate) fn compiler(&self) -> anyhow::Result<&Compiler> {
        let made = self.compiler.get_or_init(|| Compiler::new(self.for_grammars()).map_err(|error| error.to_string()));
        made.as_ref().map_err(|error| anyhow!("{error}"))
    }

    /// Weights often have rows beyond the tokenizer's last token. Those spell nothing.
    pub(crate) fn spell(&self, id: u32) -> Spelling {
        match self.tokenizer.get_added_vocabulary().get_added_tokens_decoder().get(&id) {
            Some(AddedToken { content, special, .. }) => Spelling::added(content, *special),
            None => self.alphabet.spell(&self.tokenizer.id_to_token(id).unwrap_or_default()),
        }
    }
}

fn default_sampling(config: &Value) -> anyhow::Result<Sampling> {
    let plain = Sampling::default();
    let number = |name: &str, otherwise| config[name].as_f64().map_or(otherwise, |value| value as f32);
    let sampling = Sampling {
        temperature: if config["do_sample"] == false { 0.0 } else { number("temperature", plain.temperature) },
        top_k: config["top_k"].as_u64().and_then(|count| count.try_into().ok()).filter(|count| *count > 0),
        top_p: number("top_p", plain.top_p),
        min_p: number("min_p", plain.min_p),
        presence_penalty: number("presence_penalty", plain.presence_penalty),
        frequency_penalty: number("frequency_penalty", plain.frequency_penalty),
        repetition_penalty: number("repetition_penalty", plain.repetition_penalty),
        ..plain
    };
    Ok(crate::ask::check_ranges(&sampling).map(|()| sampling)?)
}

fn byte_tokenizer() -> String {
    let mut letters = Vec::from_iter(ByteLevel::alphabet());
    letters.sort_unstable();
    let vocabulary: serde_json::Map<_, _> =
        letters.into_iter().zip(0..).map(|(it, id)| (it.into(), id.into())).collect();
    let bytes = ByteLevel::new(false, false, false);
    json!({"model": {"type": "BPE", "vocab": vocabulary, "merges": []}, "pre_tokenizer": bytes, "decoder": bytes})
        .to_string()
}
