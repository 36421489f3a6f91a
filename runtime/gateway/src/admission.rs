//! Compiles a request's grammar, and submits its choices to the router.

use std::sync::Arc;

use futures::future::join_all;

use crate::choice::ChoiceStream;
use crate::error::{Error, require};
use crate::grammar::Grammar;
use crate::limits;
use crate::prepare::{PreparedChoice, PreparedRequest};
use crate::server::Server;
use crate::submission::SiblingChoices;
use crate::trace::RequestTrace;

/// A request is admitted or refused with its first choice, so a refusal never comes inside a reply that has begun.
/// The others get in as room allows, since together they may be more than any budget.
pub async fn admit(
    server: &Arc<Server>,
    trace: &Arc<RequestTrace>,
    requests: Vec<PreparedRequest>,
) -> Result<Vec<ChoiceStream>, Error> {
    let choices = compile(server, trace, requests).await?;
    let _span = trace.child_span("admission");
    let siblings = SiblingChoices::holding((choices.len() > 1).then(|| server.batches.subscribe()));
    let start = |choice| ChoiceStream::new(Arc::clone(server), Arc::clone(trace), Arc::clone(&siblings), choice);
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

async fn compile(
    server: &Server,
    trace: &RequestTrace,
    requests: Vec<PreparedRequest>,
) -> Result<Vec<PreparedChoice>, Error> {
    let (mut all, mut bytes, most) = (Vec::new(), 0, limits::CHOICES_GRAMMAR_BYTES);
    for PreparedRequest { mut choices, grammar } in requests {
        if let Some(spec) = grammar {
            let _span = trace.child_span("compile");
            let Grammar { lark, suspect } =
                spec.compile(&server.config.grammar_workers, choices[0].submission.tenant).await?;
            bytes += choices.len() * lark.len();
            require!(bytes <= most, "n", "the choices' grammars are over {} MiB together; ask for fewer", most >> 20);
            for choice in &mut choices {
                (choice.submission.generation.sampling.grammar, choice.suspect) =
                    (Some(Arc::clone(&lark)), Some(suspect.clone()));
            }
        }
        all.append(&mut choices);
    }
    Ok(all)
}
