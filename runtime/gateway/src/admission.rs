//! Compiles a request's grammar, and submits its choices to the router.

use std::sync::Arc;

use futures::future::join_all;

use crate::choice::ChoiceStream;
use crate::chosen_model::ChosenModel;
use crate::error::{Error, require};
use crate::grammar::{Grammar, GrammarSpec};
use crate::limits;
use crate::prepare::{PreparedChoice, PreparedRequest};
use crate::quota::Estimate;
use crate::server::Server;
use crate::submission::SiblingChoices;
use crate::trace::RequestTrace;

/// A request is admitted or refused with its first choice, so a refusal never comes inside a reply that has begun.
/// The others get in as room allows, since together they may be more than any budget.
pub async fn admit(
    server: &Arc<Server>,
    trace: &Arc<RequestTrace>,
    model: &Arc<ChosenModel>,
    requests: Vec<PreparedRequest>,
) -> Result<Vec<ChoiceStream>, Error> {
    trace.check_quota(estimate(&requests)).await?;
    let choices = compile(model, trace, requests).await?;
    let _span = trace.child_span("admission");
    let siblings = SiblingChoices::holding((choices.len() > 1).then(|| server.batches.subscribe()));
    let start = |choice| ChoiceStream::new(server, Arc::clone(model), Arc::clone(trace), Arc::clone(&siblings), choice);
    let mut streams = choices.into_iter().map(start).collect::<Result<Vec<_>, _>>()?;
    let (first, others) = streams.split_first_mut().expect("a request has a choice");
    first.submission.submit().await?;
    // Half of the queue's places are left to other clients.
    let places = server.config.terms.borrow().max_queued_requests as usize / 2;
    let at_once = others.iter_mut().take(places.saturating_sub(1));
    join_all(at_once.map(|other| other.submission.submit())).await;
    others.iter_mut().for_each(|other| other.submission.follow_if_waiting());
    trace.admitted(streams.len());
    Ok(streams)
}

fn estimate(requests: &[PreparedRequest]) -> Estimate {
    let mut all = Estimate::default();
    for PreparedChoice { submission, counted_tokens, is_resumed, .. } in requests.iter().flat_map(|it| &it.choices) {
        all.prompt_tokens += u64::from(*counted_tokens);
        all.is_resumed |= is_resumed;
        if !submission.is_open_ended && !is_resumed {
            all.output_tokens += u64::from(submission.generation.max_tokens - submission.generation.generated());
        }
    }
    all
}

async fn compile(
    model: &ChosenModel,
    trace: &RequestTrace,
    requests: Vec<PreparedRequest>,
) -> Result<Vec<PreparedChoice>, Error> {
    let mut specs = Vec::<GrammarSpec>::new();
    let mut choices = Vec::new();
    for request in requests {
        let spec_index = request.grammar.map(|spec| {
            specs.iter().position(|known| known.is_same_as(&spec)).unwrap_or_else(|| {
                specs.push(spec);
                specs.len() - 1
            })
        });
        choices.extend(request.choices.into_iter().map(|choice| (choice, spec_index)));
    }
    GrammarSpec::check_together(&specs)?;
    let mut bytes = 0;
    for (index, spec) in specs.into_iter().enumerate() {
        let _span = trace.child_span("compile");
        let Grammar { lark, suspect } = spec.compile(&model.grammar_workers, model.caller.id).await?;
        for (choice, _) in choices.iter_mut().filter(|(_, own)| *own == Some(index)) {
            bytes += lark.len();
            choice.submission.generation.sampling.grammar = Some(Arc::clone(&lark));
            choice.suspect = Some(suspect.clone());
        }
        let most = limits::CHOICES_GRAMMAR_BYTES;
        require!(bytes <= most, "n", "the choices' grammars are over {} MiB together; ask for fewer", most >> 20);
    }
    Ok(choices.into_iter().map(|(choice, _)| choice).collect())
}
