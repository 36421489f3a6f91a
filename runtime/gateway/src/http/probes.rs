//! The routes that monitors call. They need no key, and answer when the server is full.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use axum::{Json, Router};
use bulkhead_core::router::Submission;
use bulkhead_core::{Generation, ModelId, Salt, Tag, Tenant};
use bulkhead_telemetry::METRICS_CONTENT_TYPE;
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::Shared;
use crate::catalog::ServedModel;
use crate::error::{Error, Kind};
use crate::server::Server;
use crate::submission::{RouterSubmission, SiblingChoices};

/// SGLang's too.
const GENERATE_TIMEOUT: Duration = Duration::from_secs(20);
/// Anyone may ask, so one run of the model serves all who do within this time.
const GENERATE_INTERVAL: Duration = Duration::from_secs(5);

/// As a tenant of its own it has its share, and passes the others' backlog.
const PROBE_TENANT: Tenant = Tenant(0);

pub fn routes() -> Router<Arc<Server>> {
    let metrics = async |State(server): Shared| {
        let tenants = Vec::from_iter(server.config.access.tenants().iter().map(|rules| rules.name.clone()));
        ([(CONTENT_TYPE, METRICS_CONTENT_TYPE)], server.reporter.metrics(&tenants).await)
    };
    Router::new()
        .route("/health", get(async |State(server): Shared| answer(server.router.health().borrow().trouble.clone())))
        .route("/ready", get(async |State(server): Shared| answer(server.router.health().borrow().not_ready.clone())))
        .route("/health_generate", get(health_generate))
        .route("/metrics", get(metrics))
}

fn answer(problem: Option<String>) -> (StatusCode, Json<Value>) {
    match problem {
        None => (StatusCode::OK, Json(json!({"status": "ok"}))),
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": "unavailable", "reason": reason}))),
    }
}

async fn health_generate(State(server): Shared) -> (StatusCode, Json<Value>) {
    let health = server.router.health().borrow().clone();
    if health.problem().is_some() || health.holds_requests {
        return answer(health.problem());
    }
    let mut last = server.last_probe.lock().await;
    if last.as_ref().is_none_or(|(then, _)| then.elapsed() > GENERATE_INTERVAL) {
        // It stands if the client leaves, so that leaving is no way to have the model run again.
        let standing = last.take().and_then(|(_, problem)| problem);
        *last = Some((Instant::now(), standing));
        let problem = match tokio::time::timeout(GENERATE_TIMEOUT, generate_with_each(&server)).await {
            Ok(Ok(())) => None,
            // Being busy is not being unwell.
            Ok(Err(Error { kind: Kind::Overloaded { .. }, .. })) => server.router.health().borrow().trouble.clone(),
            Ok(Err(error)) => Some(error.message),
            Err(_) if server.router.health().borrow().holds_requests => None,
            Err(_) => Some(format!("a short request did not finish in {GENERATE_TIMEOUT:?}")),
        };
        *last = Some((Instant::now(), problem));
    }
    answer(last.as_ref().and_then(|(_, problem)| problem.clone()))
}

/// A model that is still loading, or that is being replaced, is left out.
async fn generate_with_each(server: &Server) -> Result<(), Error> {
    let (catalog, serving) = (server.catalog(), server.router.health().borrow().serving_groups.clone());
    let models = catalog.models.iter().filter(|model| model.is_wanted && serving.contains_key(&model.key));
    try_join_all(models.map(|model| generate(server, model))).await.map(drop)
}

/// It is long enough to be handed off, and no cache has it.
async fn generate(server: &Server, model: &ServedModel) -> Result<(), Error> {
    let prompt_length = (model.page_tokens + 2).min(model.max_context - 1);
    let wanted = if model.language.pooling().is_some() { 0 } else { 2 };
    let generation = Generation {
        tokens: vec![0; prompt_length as usize],
        prompt_length,
        max_tokens: wanted.min(model.max_context - prompt_length),
        salt: Salt(fastrand::u64(..)),
        ..Generation::default()
    };
    let deadline = Some(GENERATE_TIMEOUT / 2);
    let tag = Tag { id: "health_generate".into(), ..Tag::default() };
    let mut submission = RouterSubmission::new(
        server.router.clone(),
        SiblingChoices::holding(None),
        Submission {
            model: ModelId(model.id),
            generation,
            tenant: PROBE_TENANT,
            deadline,
            tag,
            ..Submission::default()
        },
    );
    submission.submit().await?;
    while submission.next().await.transpose()?.is_some_and(|output| output.finish.is_none()) {}
    Ok(())
}
