//! The fixed limits on a request. docs/api.md lists them for users.

use std::time::Duration;

/// Some four million tokens of text.
pub const BODY_BYTES: usize = 16 << 20;
/// For all the requests that are being received or tokenized at one time.
pub const BUFFERED_BYTES: usize = 16 * BODY_BYTES;
/// Once `router.slow_client_timeout` is used up, a body must have come at this rate.
pub const MIN_BODY_BYTES_PER_SECOND: f64 = 65_536.0;
pub const HEADER_BYTES: usize = 64 << 10;
pub const REQUEST_ID_BYTES: usize = 128;
pub const JSON_DEPTH: usize = 64;
/// The strings, keys, lists and objects of a body.
pub const BODY_ALLOCATIONS: usize = 1 << 20;
/// The JSON values of a request's messages, and of its schemas.
pub const MESSAGE_VALUES: usize = 1 << 18;
pub const SCHEMA_VALUES: usize = 1 << 16;
/// What one reply or event holds: a token counts once, and once more for each of its top log-probabilities.
pub const REPLY_ENTRIES: usize = 1 << 20;
/// For `/tokenize` and `/detokenize`.
pub const CONVERTED_TOKENS: usize = 1 << 22;
/// Each choice carries its grammar to its group.
pub const CHOICES_GRAMMAR_BYTES: usize = 32 << 20;
/// `n`, times the number of prompts.
pub const CHOICES: usize = 256;
/// The texts to embed, or the documents to rerank. It is OpenAI's limit too.
pub const POOLED_INPUTS: usize = 2048;
/// Over all of a request's choices.
pub const REQUEST_TOKENS: u64 = 1 << 24;
/// The schemas of a request's tools and format together, or its regex.
pub const GRAMMAR_BYTES: usize = 512 << 10;
pub const OBJECT_PROPERTIES: usize = 1000;
/// Over all of a request's schemas.
pub const SCHEMA_PROPERTIES: usize = 10_000;
pub const TOOLS: usize = 1024;
pub const MESSAGES: usize = 16_384;
pub const IMAGES: usize = 256;
/// One image's. It is 55 million pixels of RGB.
pub const DECODED_IMAGE_BYTES: u64 = 160 << 20;
/// Over all of a request's images, as they are given.
pub const GIVEN_PIXELS: u64 = 500_000_000;
/// The same at the model's size, and over all the choices, since each carries them to its group.
pub const RESIZED_PIXELS: u64 = 40_000_000;
/// For all the images that a request names by URL.
pub const FETCHED_BYTES: usize = 64 << 20;
pub const FETCH_TIME: Duration = Duration::from_secs(20);
pub const STOP_STRINGS: usize = 64;
pub const STOP_STRING_BYTES: usize = 1024;
pub const STOP_TOKENS: usize = 1024;
/// Over all of a request's `bad_words`.
pub const BAD_WORD_BYTES: usize = 16 << 10;
/// What a router keeps for `previous_response_id`, over all keys.
pub const STORED_RESPONSE_BYTES: usize = 256 << 20;
pub const LOGIT_BIASES: usize = 16_384;
pub const TOP_LOGPROBS: u32 = 20;
pub const GRPC_STREAMS_PER_CONNECTION: u32 = 1024;

/// For a request's id and a tool's name, which go into logs, headers and grammars as they are.
pub fn is_plain_id(id: &str) -> bool {
    (1..=REQUEST_ID_BYTES).contains(&id.len()) && id.bytes().all(is_plain_byte)
}

pub(crate) fn is_plain_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte)
}
