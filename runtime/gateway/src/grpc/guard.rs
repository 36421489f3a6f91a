//! Looks at a request before it is decoded: two bytes of protobuf can stand for a message of two hundred.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use prost::encoding::{WireType, decode_key, decode_varint};
use tonic::Status;

use crate::body;
use crate::error::{Error, Kind, require};
use crate::limits::MESSAGE_VALUES;
use crate::server::Server;

/// A flag and a length come before each message.
const HEADER_BYTES: usize = 5;
/// For each method, the fields that lead from its request to a chat, and from there to a message.
const METHODS: [(&str, &[u32]); 4] =
    [("Generate", &[3, 1]), ("Tokenize", &[2, 1]), ("Detokenize", &[]), ("GetModel", &[])];

pub async fn guard(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let method = request.uri().path().strip_prefix("/bulkhead.v1.InferenceService/");
    let Some((_, nested)) = METHODS.into_iter().find(|(name, _)| Some(*name) == method) else {
        return next.run(request).await;
    };
    let (head, incoming) = request.into_parts();
    let checked = body::read_if(server.config.access.identify(&head.headers), incoming, &server).await;
    let checked = checked.and_then(|(_, bytes, _)| {
        // A decoder would go on to any second message.
        let stated =
            bytes.get(1..).and_then(|rest| rest.first_chunk()).map_or(0, |length| u32::from_be_bytes(*length) as usize);
        require!(bytes.len() <= HEADER_BYTES + stated, "request", "the call has more than one request message");
        let is_small = fields(bytes.get(HEADER_BYTES..).unwrap_or_default(), nested) <= MESSAGE_VALUES;
        let message = format!("the request has more than {MESSAGE_VALUES} strings and messages");
        is_small.then_some(bytes).ok_or_else(|| Error::new(Kind::TooLarge, "body_too_large", message))
    });
    match checked {
        Ok(bytes) => next.run(Request::from_parts(head, Body::from(bytes))).await,
        Err(error) => Status::from(error).into_http(),
    }
}

/// The strings and messages that a decoder would get to.
fn fields(mut bytes: &[u8], nested: &[u32]) -> usize {
    let count = |(field, inner): (u32, Option<&[u8]>)| match (inner, nested.split_first()) {
        (Some(inner), Some((own, deeper))) if *own == field => 1 + fields(inner, deeper),
        (inner, _) => usize::from(inner.is_some()),
    };
    std::iter::from_fn(|| next_field(&mut bytes)).map(count).sum()
}

/// Its number, and its bytes if it has a length.
fn next_field<'a>(bytes: &mut &'a [u8]) -> Option<(u32, Option<&'a [u8]>)> {
    let (field, kind) = decode_key(bytes).ok()?;
    let length = match kind {
        WireType::Varint => decode_varint(bytes).ok().map(|_| 0)?,
        WireType::StartGroup | WireType::EndGroup => 0,
        WireType::ThirtyTwoBit => 4,
        WireType::SixtyFourBit => 8,
        WireType::LengthDelimited => decode_varint(bytes).ok()? as usize,
    };
    Some((field, Some(bytes.split_off(..length)?).filter(|_| kind == WireType::LengthDelimited)))
}
