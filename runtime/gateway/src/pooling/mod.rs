//! Has a model that embeds or reranks make a vector of each input.
//!
//! An input is a request with a prompt and no output, so it is admitted, batched and replayed as any other is.

mod inputs;

use std::sync::Arc;

use bulkhead_core::Generation;
use bulkhead_core::router::Submission;
use futures::stream::{self, StreamExt, TryStreamExt};
pub use inputs::{InputTokenizer, Overflow, pooling, wrong_route};

use crate::chosen_model::ChosenModel;
use crate::error::{Error, Kind, require};
use crate::limits;
use crate::output::FinishReason;
use crate::quota::Estimate;
use crate::request::GenerateRequest;
use crate::server::Server;
use crate::submission::{RouterSubmission, SiblingChoices};
use crate::trace::RequestTrace;

/// Of one request's inputs. It fills a large step.
const AT_ONCE: usize = 256;

pub struct PoolRequest {
    inputs: Vec<Submission>,
    pub tokens: u64,
}

impl PoolRequest {
    /// `terms` has its salt and its place in the queue. Inputs are tokenized as they are taken.
    pub fn new(
        param: &str,
        inputs: impl Iterator<Item = Result<Vec<u32>, Error>>,
        terms: &GenerateRequest,
        model: &ChosenModel,
    ) -> Result<Self, Error> {
        let mut request = Self { inputs: Vec::new(), tokens: 0 };
        let cap = model.max_queued_tokens;
        for tokens in inputs {
            let tokens = tokens?;
            require!(!tokens.is_empty(), param, "{param} has a text with no tokens");
            require!(
                tokens.len() as u64 <= cap,
                param,
                "{param} is over admission.max_queued_tokens ({cap} for this router)"
            );
            request.tokens += tokens.len() as u64;
            let most = limits::REQUEST_TOKENS;
            require!(request.tokens <= most, param, "{param} has over {most} tokens in all");
            let generation = Generation { prompt_length: tokens.len() as u32, tokens, ..Generation::default() };
            request
                .inputs
                .push(Submission { follows: !request.inputs.is_empty(), ..model.submission(generation, terms)? });
        }
        Ok(request)
    }

    /// It is admitted or refused with its first input. The others get in as room allows.
    pub async fn vectors(self, server: &Server, trace: &Arc<RequestTrace>) -> Result<Vec<Vec<f32>>, Error> {
        let count = self.inputs.len();
        trace.check_quota(Estimate { prompt_tokens: self.tokens, ..Estimate::default() }).await?;
        let siblings = SiblingChoices::holding((count > 1).then(|| server.batches.subscribe()));
        let mut inputs = self.inputs.into_iter().map(|mut input| {
            input.tag = trace.tag();
            input.deadline = input.deadline.map(|deadline| deadline.saturating_sub(trace.age()));
            (input.generation.prompt_length, RouterSubmission::new(server.router.clone(), Arc::clone(&siblings), input))
        });
        let mut first = inputs.next().expect("a request has an input");
        first.1.submit().await?;
        trace.admitted(count);
        // Half of the queue's places are left to other clients.
        let places = (server.config.terms.borrow().max_queued_requests as usize / 2).clamp(1, AT_ONCE);
        let all = Vec::from_iter([first].into_iter().chain(inputs).map(|(length, input)| vector(input, length, trace)));
        stream::iter(all).buffered(places).try_collect().await
    }
}

pub fn check_count(param: &str, count: usize) -> Result<(), Error> {
    let most = limits::POOLED_INPUTS;
    require!(count > 0, param, "{param} is empty");
    require!(count <= most, param, "{param} has {count} items, and the limit is {most}");
    Ok(())
}

async fn vector(mut input: RouterSubmission, length: u32, trace: &RequestTrace) -> Result<Vec<f32>, Error> {
    match input.submit().await {
        // It tries again as it waits for its output.
        Ok(()) | Err(Error { kind: Kind::Overloaded { .. }, .. }) => {}
        Err(error) => return Err(error),
    }
    let output = input.next().await.expect("it has not been cancelled")?;
    trace.first_token([length, output.cached_tokens.min(length), input.repeated_tokens], true, length);
    trace.output(0, None, Some(&FinishReason::Length));
    Ok(output.pooled)
}

pub fn dot(first: &[f32], second: &[f32]) -> f64 {
    first.iter().zip(second).map(|(first, second)| f64::from(*first) * f64::from(*second)).sum()
}

/// It is never 0, so that it can be divided by.
pub fn norm(vector: &[f32]) -> f64 {
    dot(vector, vector).sqrt().max(1e-12)
}
