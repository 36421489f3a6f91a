//! Keeps a web page on another origin from driving the server through its visitor's browser.
//!
//! A browser says where a request comes from. A page can also point its own name at this machine, which makes its
//! requests look like the server's own, so a server with no keys also checks the name that it is called by.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_REQUEST_HEADERS, ORIGIN, VARY,
};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::errors::response_for;
use crate::auth::Access;
use crate::error::{Error, Kind};
use crate::server::Server;

const EXPOSED: &str = "retry-after, x-request-id, x-ignored-tools, x-model-version, x-ratelimit-limit-tokens, \
    x-ratelimit-remaining-tokens, x-ratelimit-reset-tokens, x-ratelimit-limit-requests, x-ratelimit-remaining-requests";

pub async fn guard(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let access = &server.config.access;
    let origin = request.headers().get(ORIGIN).cloned();
    let is_listed = |origin: &HeaderValue| {
        access.allowed_origins.iter().any(|listed| listed.as_bytes().eq_ignore_ascii_case(origin.as_bytes()))
    };
    let Some(origin) = origin.filter(is_listed) else {
        return match objection(access, &request) {
            Some(why) => response_for(request.uri(), &Error::new(Kind::Forbidden, "cross_origin", why)),
            None => next.run(request).await,
        };
    };
    let mut response = if request.method() == Method::OPTIONS {
        let asked = request.headers().get(ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let allowed = asked.map(|names| [(ACCESS_CONTROL_ALLOW_HEADERS, names)]);
        (StatusCode::NO_CONTENT, allowed, [(ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE")], ()).into_response()
    } else {
        next.run(request).await
    };
    response.headers_mut().extend([
        (ACCESS_CONTROL_ALLOW_ORIGIN, origin),
        (ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(EXPOSED)),
        (VARY, HeaderValue::from_static("origin")),
    ]);
    response
}

/// Over TLS a browser can reach the gRPC port. No gRPC client sends an origin.
pub async fn guard_grpc(request: Request, next: Next) -> Response {
    if request.headers().contains_key(ORIGIN) { StatusCode::FORBIDDEN.into_response() } else { next.run(request).await }
}

fn objection(access: &Access, request: &Request) -> Option<String> {
    let header =
        |name| request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).to_lowercase());
    let host = header("host").or(request.uri().authority().map(|it| it.as_str().to_lowercase())).unwrap_or_default();
    let origin = header("origin");
    if let Some(origin) = origin.as_ref().filter(|origin| origin.split_once("://").is_none_or(|(_, it)| it != host)) {
        return Some(format!("a page on {origin:?} may not call this server, unless router.allowed_origins lists it"));
    }
    // An image or a link sends no origin. A link to the live page does no harm.
    if header("sec-fetch-site").is_some_and(|site| site.ends_with("-site"))
        && request.uri().path().trim_end_matches('/') != "/ui"
    {
        return Some("a page on another site may not call this server".into());
    }
    let name = host.parse::<Authority>().map_or(host.clone(), |it| it.host().trim_end_matches('.').to_owned());
    let cannot_be_rebound = ["", "localhost"].contains(&&*name)
        || name.ends_with(".localhost")
        || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || access.allowed_hosts.contains(&name);
    let is_exposed = !access.has_api_keys() && (access.is_local || origin.is_some());
    (is_exposed && !cannot_be_rebound).then(|| {
        format!("this server has no API keys, so it does not answer to the name {name:?} unless router.allowed_hosts lists it")
    })
}
