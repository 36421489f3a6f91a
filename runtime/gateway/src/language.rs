//! Between text and tokens, with the model's own tokenizer and chat template.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use bulkhead_core::{Image, Sampling};
use bulkhead_grammar::Vocabulary;
use bulkhead_models::{Pooling, TIKTOKEN_FILE, Vision};
use serde_json::{Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, Encoding, PostProcessor, Tokenizer};

use crate::error::Error;
use crate::images::{ImageFormat, Placeholder};
use crate::markup::Markup;
use crate::prompt::{ChatFormat, FormatNames};
use crate::text::{self, Alphabet, ChatTemplate, Detokenizer, Spelling, Start};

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
    /// The names of formats, in place of those that the template shows.
    pub tool_format: Option<String>,
    pub reasoning_format: Option<String>,
    /// The number of tokens that the weights have a row for.
    pub vocabulary: u32,
    pub pooling: Option<Pooling>,
}

pub struct Language {
    tokenizer: Tokenizer,
    alphabet: Alphabet,
    chat: Option<ChatFormat>,
    end_tokens: Vec<u32>,
    vocabulary: u32,
    longest_token_bytes: usize,
    pooling: Option<Pooling>,
    /// The error says why it reads only text.
    pub(crate) images: Result<ImageFormat, String>,
    /// From generation_config.json.
    pub(crate) default_sampling: Sampling,
    pub(crate) default_max_tokens: Option<u32>,
}

impl Language {
    pub fn load(files: LanguageFiles) -> anyhow::Result<Self> {
        let cannot_use = || format!("cannot use {}", files.tokenizer.clone().unwrap_or_default().display());
        let read = |path: &PathBuf| {
            let text = std::fs::read_to_string(path)?.trim_start_matches('\u{feff}').to_owned();
            if path.to_string_lossy().ends_with(TIKTOKEN_FILE) {
                text::tiktoken::convert(&text, &files.tokenizer_config)
            } else {
                Ok(text)
            }
        };
        let json = files.tokenizer.as_ref().map_or_else(|| Ok(byte_tokenizer()), read);
        let mut tokenizer: Tokenizer =
            serde_json::from_str(&json.with_context(cannot_use)?).with_context(cannot_use)?;
        // Settings left over from training would cut a prompt short without a word.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        add_listed_tokens(&mut tokenizer, &files.tokenizer_config).context("cannot use tokenizer_config.json")?;
        let alphabet = Alphabet::of(&serde_json::to_value(tokenizer.get_decoder())?).with_context(cannot_use)?;
        let template = match ChatTemplate::find(files.chat_template, &files.tokenizer_config)? {
            None => ChatTemplate::find(files.fallback_template, &files.tokenizer_config)?,
            own => own,
        };
        let names = FormatNames { tools: files.tool_format.as_deref(), reasoning: files.reasoning_format.as_deref() };
        let mut language = Self {
            chat: template.map(|template| ChatFormat::new(template, names)),
            end_tokens: Vec::new(),
            vocabulary: files.vocabulary,
            longest_token_bytes: 1,
            pooling: files.pooling,
            images: image_format(&files.config, &tokenizer).map_err(|why| format!("{why:#}")),
            default_sampling: default_sampling(&files.generation_config)
                .context("cannot use generation_config.json")?,
            default_max_tokens: files.generation_config["max_new_tokens"]
                .as_u64()
                .and_then(|most| most.try_into().ok()),
            tokenizer,
            alphabet,
        };
        for listed in [&files.config["eos_token_id"], &files.generation_config["eos_token_id"]] {
            let ids = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
            language.end_tokens.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        let named = text::special_token(&files.tokenizer_config["eos_token"]);
        let named = named.into_iter().chain(language.markup().tools.end_token);
        language.end_tokens.extend(named.filter_map(|name| language.tokenizer.token_to_id(name)));
        // The model cannot write one beyond its vocabulary, and no logit is there to bar.
        language.end_tokens.retain(|token| *token < files.vocabulary);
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

    /// `None` for a model that generates.
    pub(crate) fn pooling(&self) -> Option<&Pooling> {
        self.pooling.as_ref()
    }

    /// How many tokens the tokenizer puts round one text, or round two.
    pub(crate) fn added_round(&self, is_pair: bool) -> usize {
        self.tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(is_pair))
    }

    /// Adds those tokens, and gives each token its segment.
    pub(crate) fn join(&self, first: Vec<u32>, second: Option<Vec<u32>>) -> Result<Vec<(u32, u32)>, tokenizers::Error> {
        let of = |ids: Vec<u32>, segment| {
            Encoding::from_iter(ids.into_iter().map(|id| (id, String::new(), (0, 0), None, segment)))
        };
        let joined = self.tokenizer.post_process(of(first, 0), second.map(|second| of(second, 1)), true)?;
        Ok(joined.get_ids().iter().copied().zip(joined.get_type_ids().iter().copied()).collect())
    }

    pub(crate) fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// A bound that costs nothing, so that a prompt that cannot fit is not tokenized.
    pub(crate) fn fewest_tokens(&self, text: &str) -> usize {
        text.len() / self.longest_token_bytes
    }

    /// It may stop once it has more than `most`.
    pub(crate) fn encode(
        &self,
        text: &str,
        add_special_tokens: bool,
        most: usize,
    ) -> Result<Vec<u32>, tokenizers::Error> {
        text::encode(&self.tokenizer, text, add_special_tokens, most)
    }

    /// `None` if it is longer than `most_bytes`.
    pub(crate) fn decode(&self, ids: &[u32], keeps_special_tokens: bool, most_bytes: usize) -> Option<String> {
        let mut detokenizer = Detokenizer::new(Start::Fresh);
        let mut text = String::new();
        for spelling in ids.iter().map(|id| self.spell(*id)).filter(|it| keeps_special_tokens || !it.is_special) {
            text += &detokenizer.push(&spelling);
            (text.len() <= most_bytes).then_some(())?;
        }
        Some(text + detokenizer.finish())
    }

    pub(crate) fn chat(&self) -> Result<&ChatFormat, Error> {
        let missing = || Error::invalid("messages", "this model has no chat template; send a prompt instead");
        self.chat.as_ref().ok_or_else(missing)
    }

    /// Gives the prompt's images their tokens, and returns them with their positions.
    pub(crate) fn place_images(
        &self,
        tokens: &mut Vec<u32>,
        placeholders: &[Placeholder],
        decoded: &[Image],
    ) -> Result<Vec<Image>, Error> {
        match &self.images {
            Ok(format) if !placeholders.is_empty() => format.expand(tokens, placeholders, decoded),
            _ => Ok(Vec::new()),
        }
    }

    pub(crate) fn markup(&self) -> Markup {
        self.chat.as_ref().map_or(Markup::PLAIN, ChatFormat::markup)
    }

    /// For an operator. It is an error if the template cannot render the simplest conversation.
    pub fn describe_chat(&self) -> anyhow::Result<String> {
        match &self.pooling {
            Some(pooling) if pooling.is_reranker => return Ok("It is a reranker, for /v1/rerank.".into()),
            Some(pooling) => {
                return Ok(format!("It makes embeddings of {} dimensions, for /v1/embeddings.", pooling.dimensions()));
            }
            None => {}
        }
        let none = "There is no chat template, so only prompts are served, unless model.chat_template gives one.";
        Ok(self.chat.as_ref().map_or(Ok(none.into()), ChatFormat::describe)?)
    }

    pub fn for_grammars(&self) -> Vocabulary {
        let markup = self.markup();
        let text =
            |id| Some(self.spell(id)).filter(|it| !it.is_special || markup.has_tag(&it.bytes)).map(|it| it.bytes);
        Vocabulary { spellings: (0..self.vocabulary).map(text).collect(), end_tokens: self.end_tokens.clone() }
    }

    /// Weights often have rows beyond the tokenizer's last token. Those spell nothing.
    pub(crate) fn spell(&self, id: u32) -> Spelling {
        match self.tokenizer.get_added_vocabulary().get_added_tokens_decoder().get(&id) {
            Some(AddedToken { content, special, .. }) => Spelling::added(content, *special),
            None => self.alphabet.spell(&self.tokenizer.id_to_token(id).unwrap_or_default()),
        }
    }
}

fn image_format(config: &Value, tokenizer: &Tokenizer) -> anyhow::Result<ImageFormat> {
    let processor = Vision::of(config)?.processor;
    let spell =
        |id| tokenizer.id_to_token(id).with_context(|| format!("its tokenizer lacks the token {id} for images"));
    let token = spell(processor.token)?;
    let [before, after] = processor.delimiters.map(spell);
    let as_in_template = if processor.template_has_delimiters { before? + &token + &after? } else { token.clone() };
    Ok(ImageFormat { processor, token, as_in_template })
}

/// transformers adds those that tokenizer.json lacks, in the order of their ids.
fn add_listed_tokens(tokenizer: &mut Tokenizer, config: &Value) -> anyhow::Result<()> {
    let listed = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let listed =
        listed.map(|(id, token)| anyhow::Ok((id.parse::<u32>()?, token))).collect::<Result<BTreeMap<_, _>, _>>()?;
    let mut missing = Vec::new();
    for (id, token) in listed {
        let content = token["content"].as_str().context("an added token has no content")?;
        let flag = |name: &str| token[name].as_bool();
        if !tokenizer.get_added_vocabulary().get_vocab().contains_key(content) {
            let special = flag("special").unwrap_or(false);
            let added = AddedToken::from(content, special).normalized(flag("normalized").unwrap_or(!special));
            let [left, right, single_word] =
                ["lstrip", "rstrip", "single_word"].map(|name| flag(name).unwrap_or(false));
            missing.push((id, added.lstrip(left).rstrip(right).single_word(single_word)));
        }
    }
    if !missing.is_empty() {
        tokenizer.add_tokens(missing.iter().map(|(_, token)| token.clone())).map_err(|error| anyhow!(error))?;
    }
    for (id, AddedToken { content, .. }) in missing {
        let given = tokenizer.token_to_id(&content);
        ensure!(
            given == Some(id),
            "added_tokens_decoder has {content:?} at {id}, and tokenizer.json leaves it {given:?}"
        );
    }
    Ok(())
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
    Ok(crate::checks::check_ranges(&sampling).map(|()| sampling)?)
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
