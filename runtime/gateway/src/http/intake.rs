//! Checks a request's key, reads its body, chooses its model, and works on that away from the threads that serve streams.

use std::ops::ControlFlow;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::HeaderMap;

use super::fields::{self, Fields};
use crate::catalog::Wish;
use crate::chosen_model::ChosenModel;
use crate::error::Error;
use crate::lanes::Reservation;
use crate::request::Input;
use crate::server::Server;
use crate::{body, images};

pub async fn with_body<T: Send + 'static>(
    server: &Arc<Server>,
    request: Request,
    work: impl FnOnce(Fields, HeaderMap, Arc<ChosenModel>) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    read_and_work(server, request, work).await.map(|(done, ..)| done)
}

/// For a request that may be a conversation, which is then its first input. Its images are fetched and decoded between
/// `decode` and `finish`.
pub async fn with_images<Decoded: Send + 'static, T: Send + 'static>(
    server: &Arc<Server>,
    request: Request,
    decode: impl FnOnce(Fields, HeaderMap, Arc<ChosenModel>) -> Result<Decoded, Error> + Send + 'static,
    inputs: fn(&mut Decoded) -> &mut [Input],
    finish: impl FnOnce(Decoded, &ChosenModel) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let begin = move |fields: Fields, headers, model: Arc<ChosenModel>| {
        let mut decoded = decode(fields, headers, Arc::clone(&model))?;
        if let [Input::Chat(chat), ..] = inputs(&mut decoded) {
            chat.check_images(&model.language.images)?;
            if !chat.images.is_empty() {
                return Ok(ControlFlow::Continue((std::mem::take(&mut chat.images), decoded, model, finish)));
            }
        }
        finish(decoded, &model).map(ControlFlow::Break)
    };
    let (begun, _room) = read_and_work(server, request, begin).await?;
    let (mut given, mut decoded, model, finish) = match begun {
        ControlFlow::Break(done) => return Ok(done),
        ControlFlow::Continue(unfinished) => unfinished,
    };
    let tenant = model.caller.id;
    let mut room = server.lanes.reserve(tenant);
    if given.has_urls() {
        let hosts = server.config.image_hosts.clone();
        let fetch = move || images::fetch_all(&mut given, &hosts, &mut room).map(|()| (given, room));
        (given, room) = server.lanes.fetch(tenant, fetch).await?;
    }
    let decode_and_finish = move || {
        let _room = room;
        if let ([Input::Chat(chat), ..], Ok(format)) = (inputs(&mut decoded), &model.language.images) {
            images::decode_all(&mut given, &format.processor)?;
            chat.images = given;
        }
        finish(decoded, &model)
    };
    server.lanes.decode_images(tenant, decode_and_finish).await
}

async fn read_and_work<T: Send + 'static>(
    server: &Arc<Server>,
    request: Request,
    work: impl FnOnce(Fields, HeaderMap, Arc<ChosenModel>) -> Result<T, Error> + Send + 'static,
) -> Result<(T, Reservation), Error> {
    let (head, incoming) = request.into_parts();
    let (caller, mut json, room) =
        body::read_if(server.config.access.identify(&head.headers), incoming, server).await?;
    let (tenant, shared) = (caller.id, Arc::clone(server));
    // A small request may continue a long stored response.
    let continues = head.uri.path().starts_with("/v1/responses");
    let bytes = json.len() + if continues { server.responses.largest_bytes(tenant) } else { 0 };
    let parse_and_work = move || {
        fields::replace_lone_surrogates(&mut json);
        let mut fields = Fields::parse(&json)?;
        let (model, adapter) = (fields.take::<String>("model")?, fields.take::<String>("lora_path")?);
        let path = head.uri.path();
        let wish = Wish {
            model: model.as_deref(),
            adapter: adapter.as_deref(),
            takes_any_name: continues || path.starts_with("/v1/messages") || path == "/generate",
            computes: !path.ends_with("tokens") && !path.ends_with("tokenize"),
            resumes_on: None,
        };
        work(fields, head.headers, shared.choose_model(wish, caller)?)
    };
    Ok((server.lanes.run(tenant, bytes, parse_and_work).await?, room))
}
