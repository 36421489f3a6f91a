//! Builds a request. The methods cover what is common, and [`Request::message`] has everything.

use std::time::Duration;

use crate::v1::generate_request::{Format, Input};
use crate::v1::{Chat, ChatMessage, GenerateRequest, TokenIds};

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub message: GenerateRequest,
    pub(crate) timeout: Option<Duration>,
    pub(crate) traceparent: Option<String>,
    pub(crate) id: Option<String>,
}

impl From<GenerateRequest> for Request {
    fn from(message: GenerateRequest) -> Self {
        Self { message, ..Self::default() }
    }
}

impl From<Input> for Request {
    fn from(input: Input) -> Self {
        GenerateRequest { input: Some(input), ..GenerateRequest::default() }.into()
    }
}

impl Request {
    pub fn prompt(text: impl Into<String>) -> Self {
        Input::Prompt(text.into()).into()
    }

    pub fn tokens(ids: impl Into<Vec<u32>>) -> Self {
        Input::PromptTokenIds(TokenIds { ids: ids.into() }).into()
    }

    /// From each message's role and content. For tools, make the request from an [`Input::Chat`].
    pub fn chat(messages: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        let messages = messages.into_iter().map(|(role, content)| ChatMessage {
            role: role.into(),
            content: content.into(),
            ..ChatMessage::default()
        });
        Input::Chat(Chat { messages: messages.collect(), ..Chat::default() }).into()
    }

    /// A model, an alias or an adapter.
    pub fn model(mut self, name: impl Into<String>) -> Self {
        self.message.model = name.into();
        self
    }

    pub fn max_tokens(mut self, most: u32) -> Self {
        self.message.max_tokens = Some(most);
        self
    }

    pub fn temperature(mut self, temperature: f32) -> Self {
        self.message.sampling.get_or_insert_default().temperature = Some(temperature);
        self
    }

    pub fn seed(mut self, seed: u64) -> Self {
        self.message.sampling.get_or_insert_default().seed = Some(seed);
        self
    }

    pub fn choices(mut self, n: u32) -> Self {
        self.message.n = Some(n);
        self
    }

    pub fn stop(mut self, string: impl Into<String>) -> Self {
        self.message.stop.push(string.into());
        self
    }

    pub fn json_schema(mut self, schema: impl ToString) -> Self {
        self.message.format = Some(Format::JsonSchema(schema.to_string()));
        self
    }

    pub fn regex(mut self, regex: impl Into<String>) -> Self {
        self.message.format = Some(Format::Regex(regex.into()));
        self
    }

    /// In EBNF or in Lark.
    pub fn grammar(mut self, grammar: impl Into<String>) -> Self {
        self.message.format = Some(Format::Grammar(grammar.into()));
        self
    }

    /// What logs and [`crate::Client::abort`] know it by.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// For the whole of it, with any retries. The server refuses it at once if even its first token would be late.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// In place of the present OpenTelemetry context.
    pub fn traceparent(self, traceparent: impl Into<String>) -> Self {
        Self { traceparent: Some(traceparent.into()), ..self }
    }
}
