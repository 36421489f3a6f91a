//! llguidance, set up for one model's tokens.

use std::sync::Arc;

use anyhow::Context;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Vocabulary {
    /// Each token's bytes, or `None` for markup, which no grammar allows.
    pub spellings: Vec<Option<Vec<u8>>>,
    /// These are allowed where a grammar may end.
    pub end_tokens: Vec<u32>,
}

/// A grammar's first line may be this comment, with a JSON string after it.
const PREFIX_COMMENT: &str = "// prefix: ";

pub struct Compiler(ParserFactory);

/// One output's place in its grammar.
pub struct Cursor {
    matcher: Matcher,
    /// A bit for each token that may come next.
    mask: Vec<u32>,
}

impl Compiler {
    pub fn new(Vocabulary { spellings, mut end_tokens }: Vocabulary) -> anyhow::Result<Self> {
        let size = spellings.len() as u32;
        end_tokens.retain(|token| *token < size);
        let first_end = *end_tokens.first().context("this model has no end-of-sequence token")?;
        let word = |(id, spelling): (u32, Option<Vec<u8>>)| {
            let is_text =
                |bytes: &Vec<u8>| !end_tokens.contains(&id) && bytes.first().is_some_and(|first| *first != 0xff);
            let markup = || [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{id}]>").as_bytes()].concat();
            spelling.filter(is_text).unwrap_or_else(markup)
        };
        let words: Vec<_> = (0..).zip(spellings).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(size, first_end), &words).with_eos_tokens(&end_tokens);
        // It forces no tokens, so the model chooses among all the ways to spell what must come next.
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens)?;
        let limits = factory.quiet().limits_mut();
        // Some 70 ms for one token at the worst. The defaults are too low for a few hundred optional properties.
        limits.step_lexer_fuel = 1_000_000;
        limits.step_max_items = 250_000;
        limits.max_items_in_row = 20_000;
        limits.verbose_errors = false;
        Ok(Self(factory))
    }

    /// A grammar for what may follow `prefix` in this one.
    pub fn with_prefix(prefix: &str, lark: String) -> String {
        if prefix.is_empty() { lark } else { format!("{PREFIX_COMMENT}{}\n{lark}", serde_json::Value::from(prefix)) }
    }

    /// `None` if no output could match it.
    pub fn compile(&self, lark: &str) -> Result<Option<Cursor>, String> {
        let parser = self.0.create_parser(TopLevelGrammar::from_lark(lark.into()));
        let mut cursor = Cursor { matcher: Matcher::new(parser), mask: Vec::new() };
        let prefix = lark
            .strip_prefix(PREFIX_COMMENT)
            .and_then(|rest| serde_json::from_str::<String>(rest.lines().next()?).ok());
        if let Some(prefix) = prefix.filter(|_| !cursor.matcher.is_error()) {
            let tokens = self.0.tok_env().tok_trie().greedy_tokenize(prefix.as_bytes());
            cursor
                .matcher
                .consume_tokens(&tokens)
                .map_err(|_| "the message that is to be continued does not match it")?;
        }
        match cursor.compute_mask().map_err(|error| gist(&error.to_string())) {
            Ok(()) => Ok(Some(cursor).filter(Cursor::can_go_on)),
            Err(error) if error.contains("Unsatisfiable") || error.contains("NoExtension") => Ok(None),
            Err(error) if ["fuel", "too many expressions", "too many states"].iter().any(|it| error.contains(it)) => {
                Err("it takes more than the limit of work on patterns; use fewer, or simpler ones".into())
            }
            Err(error) => Err(error),
        }
    }
}

impl Cursor {
    /// The copy has a lexer of its own, so what it may spend does not depend on any other output.
    pub fn fork(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), mask: self.mask.clone() }
    }

    pub fn mask(&self) -> &[u32] {
        &self.mask
    }

    /// Its mask, and those that it would have after each of these tokens, up to the first that fails. A fork does the
    /// very work that it would, so the masks are the same, and its own limits are not touched.
    pub fn masks_along(&self, tokens: &[u32]) -> Vec<Vec<u32>> {
        let mut masks = vec![self.mask.clone()];
        if tokens.first().is_some_and(|first| self.allows(*first)) {
            let mut ahead = self.fork();
            masks.extend(tokens.iter().map_while(|token| ahead.advance(*token).then(|| ahead.mask.clone())));
        }
        masks
    }

    pub fn allows(&self, token: u32) -> bool {
        self.mask.get(token as usize / 32).is_some_and(|bits| bits >> (token % 32) & 1 == 1)
    }

    /// Returns whether the output can go on. Each mask leaves the lexer with less to do for the next, so a replay gives
    /// the same answer only because it computes every one too.
    pub fn advance(&mut self, token: u32) -> bool {
        self.allows(token)
            && self.matcher.consume_token(token).is_ok()
            && self.compute_mask().is_ok()
            && self.can_go_on()
    }

    fn compute_mask(&mut self) -> anyhow::Result<()> {
        self.mask = self.matcher.compute_mask_or_eos()?.as_slice().to_vec();
        Ok(())
    }

    fn can_go_on(&self) -> bool {
        self.mask.iter().any(|bits| *bits != 0)
    }
}

/// llguidance's errors quote the grammar, which the client never saw.
pub(crate) fn gist(error: &str) -> String {
    let error = error.split("<backtrace>").next().unwrap_or(error);
    let is_quoted = |line: &&str| {
        line.trim_start().trim_start_matches(|it: char| it.is_ascii_digit()).trim_start().starts_with(['|', '^'])
    };
    let words =
        error.lines().filter(|line| !is_quoted(line)).flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
    words.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(&*words, |(_, rest)| rest).into()
}
