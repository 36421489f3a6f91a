//! Tokenizes a text, or a query and a document, as sentence-transformers does for the same checkpoint.

use std::borrow::Cow;

use bulkhead_models::Pooling;

use crate::checks::check_tokens;
use crate::chosen_model::ChosenModel;
use crate::error::{Error, Kind, require};

/// What becomes of an input that is longer than the model takes.
#[derive(Clone, Copy)]
pub enum Overflow {
    Refuse,
    /// Its start is kept, up to this many tokens or the model's limit.
    Cut(u32),
}

pub struct InputTokenizer<'a> {
    model: &'a ChosenModel,
    pooling: &'a Pooling,
    prompt: &'a str,
    most: usize,
    cuts: bool,
}

impl<'a> InputTokenizer<'a> {
    pub fn new(model: &'a ChosenModel, prompt_name: Option<&str>, overflow: Overflow) -> Result<Self, Error> {
        let pooling = pooling(model)?;
        let name = prompt_name.or(pooling.default_prompt.as_deref());
        let prompt = name.map_or(Some(""), |name| pooling.prompts.get(name).map(String::as_str));
        let unknown = || {
            let known = Vec::from_iter(pooling.prompts.keys());
            Error::invalid(
                "prompt_name",
                format!("prompt_name must be one of the model's prompts, which are {known:?}"),
            )
        };
        let context = model.max_context;
        let (most, cuts) =
            if let Overflow::Cut(most) = overflow { (most.min(context), true) } else { (context, false) };
        Ok(Self { model, pooling, prompt: prompt.ok_or_else(unknown)?, most: most as usize, cuts })
    }

    pub fn single(&self, param: &str, text: &str) -> Result<Vec<u32>, Error> {
        if self.pooling.template_variables.is_some() {
            return self.by_template(param, &[("user", text)]);
        }
        self.join(param, self.encode(param, &format!("{}{text}", self.prompt))?, None)
    }

    /// They are taken as they are, with nothing put round them.
    pub fn given(&self, param: &str, mut tokens: Vec<u32>) -> Result<Vec<u32>, Error> {
        check_tokens(param, &tokens, self.model.language.vocabulary())?;
        tokens.truncate(self.room(param, tokens.len(), 0)?);
        Ok(tokens)
    }

    /// Gives the tokens of the query with each document in turn.
    pub fn pairs(&self, query: &'a str) -> Result<impl Fn(&str, &str) -> Result<Vec<u32>, Error>, Error> {
        let first = self.encode("query", &format!("{}{query}", self.prompt))?;
        let is_templated = self.pooling.template_variables.is_some();
        if is_templated && first.len() > self.most {
            return Err(self.model.too_long("query", &format!("the query has at least {} tokens", first.len())));
        }
        Ok(move |param: &str, document: &str| match is_templated {
            true => self.by_template(param, &[("query", query), ("document", document)]),
            false => {
                self.join(param, first[..first.len().min(2 * self.most)].into(), Some(self.encode(param, document)?))
            }
        })
    }

    fn encode(&self, param: &str, text: &str) -> Result<Vec<u32>, Error> {
        let text = if self.pooling.lowercases { Cow::Owned(text.to_lowercase()) } else { text.into() };
        let tokens = self.model.language.encode(&text, false, self.most).map_err(|it| Error::invalid(param, it))?;
        check_tokens(param, &tokens, self.model.language.vocabulary()).map(|()| tokens)
    }

    /// How many tokens of text can be kept, beside the `fixed` ones.
    fn room(&self, param: &str, text: usize, fixed: usize) -> Result<usize, Error> {
        if text + fixed > self.most && !self.cuts {
            let what =
                format!("{param} has at least {} tokens, with no truncate_prompt_tokens to cut it", text + fixed);
            return Err(self.model.too_long(param, &what));
        }
        let leaves_text = text == 0 || fixed < self.most;
        require!(leaves_text, param, "{} tokens leave no room for {param} beside the model's own {fixed}", self.most);
        Ok(self.most.saturating_sub(fixed))
    }

    /// The longer of two is cut first.
    fn join(&self, param: &str, mut first: Vec<u32>, mut second: Option<Vec<u32>>) -> Result<Vec<u32>, Error> {
        let language = &self.model.language;
        let second_length = second.as_ref().map_or(0, Vec::len);
        let room = self.room(param, first.len() + second_length, language.added_round(second.is_some()))?;
        let half = if first.len() > second_length { room.div_ceil(2) } else { room / 2 };
        first.truncate(room.saturating_sub(second_length).max(half));
        second.iter_mut().for_each(|second| second.truncate(room - first.len()));
        let joined = language.join(first, second).map_err(|it| Error::invalid(param, it))?;
        // See `bulkhead_ops::Embeddings`.
        let per_segment = if self.pooling.has_segments { language.vocabulary() } else { 0 };
        Ok(joined.into_iter().map(|(id, segment)| id + segment.min(1) * per_segment).collect())
    }

    /// The last message is cut, so that what the template puts after it stays.
    fn by_template(&self, param: &str, messages: &[(&str, &str)]) -> Result<Vec<u32>, Error> {
        let format = self.model.language.chat()?;
        let variables = self.pooling.template_variables.clone().unwrap_or_default();
        let mut all = Vec::from_iter((!self.prompt.is_empty()).then_some(("system", self.prompt)));
        all.extend(messages);
        let render = |all: &[_]| format.render_roles(all, variables.clone()).map_err(|it| Error::invalid(param, it));
        let mut tokens = self.encode(param, &render(&all)?)?;
        if tokens.len() > self.most {
            const MARK: &str = "\u{e000}";
            all.last_mut().expect("there is a message").1 = MARK;
            let ending = self.encode(param, render(&all)?.rsplit(MARK).next().unwrap_or_default())?;
            tokens.truncate(self.room(param, tokens.len().saturating_sub(ending.len()), ending.len())?);
            tokens.extend(ending);
        }
        Ok(tokens)
    }
}

pub fn pooling(model: &ChosenModel) -> Result<&Pooling, Error> {
    model.language.pooling().ok_or_else(|| wrong_route(model))
}

/// Says what the model is for.
pub fn wrong_route(model: &ChosenModel) -> Error {
    let purpose = match model.language.pooling() {
        None => "generates text, and has no pooling files to embed or rerank by",
        Some(pooling) if pooling.is_reranker => "is a reranker, and serves only /v1/rerank",
        Some(_) => "is an embedding model, and serves only /v1/embeddings and /v1/rerank",
    };
    let message = format!("{} {purpose}", model.name);
    Error { param: Some("model".into()), ..Error::new(Kind::Invalid, "wrong_model_kind", message) }
}
