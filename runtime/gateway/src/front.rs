//! What the two fronts share.

use std::sync::Arc;
use std::time::Instant;

use bulkhead_actors::router::RouterHandle;
use bulkhead_telemetry::Reporter;
use futures::future::join_all;
use tokio::sync::{Mutex, watch};

use crate::ask::{Batch, Job};
use crate::call::Call;
use crate::completion::Completion;
use crate::error::{Error, require};
use crate::grammar::Grammar;
use crate::lanes::Lanes;
use crate::seat::Party;
use crate::{Config, limits};

pub struct Front {
    pub config: Config,
    pub router: RouterHandle,
    pub reporter: Reporter,
    pub lanes: Lanes,
    pub started: i64,
    /// Each request of several choices has a receiver.
    pub batches: watch::Sender<()>,
    /// When `/health_generate` last sent a request through, and what came of it.
    pub last_probe: Mutex<Option<(Instant, Option<String>)>>,
}

impl Front {
    pub fn new(config: Config, router: RouterHandle, reporter: Reporter) -> Self {
        Self {
            config,
            router,
            reporter,
            lanes: Lanes::new(),
            batches: watch::Sender::new(()),
            last_probe: Mutex::default(),
            started: chrono::Utc::now().timestamp(),
        }
    }

    /// Ends the requests with this id, or all. A reply's id has a prefix before its request's.
    pub async fn abort(&self, id: Option<String>) -> usize {
        let bare =
            id.as_ref().and_then(|id| id.strip_prefix("chat").unwrap_or(id).strip_prefix("cmpl-")).map(String::from);
        match (self.router.abort(id).await, bare) {
            (0, Some(bare)) => self.router.abort(Some(bare)).await,
            (count, _) => count,
        }
    }

    /// A request is admitted or refused with its first choice, so a refusal never comes inside a reply that has begun.
    /// The others get in as room allows, since together they may be more than any budget.
    pub async fn admit(self: &Arc<Self>, call: &Arc<Call>, batches: Vec<Batch>) -> Result<Vec<Completion>, Error> {
        let jobs = self.compile(call, batches).await?;
        let _span = call.part("admission");
        let party = Party::holding((jobs.len() > 1).then(|| self.batches.subscribe()));
        let start = |job| Completion::new(Arc::clone(self), Arc::clone(call), Arc::clone(&party), job);
        let mut completions = jobs.into_iter().map(start).collect::<Result<Vec<_>, _>>()?;
        let (first, others) = completions.split_first_mut().expect("a request has a choice");
        first.seat.take().await?;
        // Half of the queue's places are left to other clients.
        let places = self.config.terms.borrow().max_queued_requests as usize / 2;
        let at_once = others.iter_mut().take(places.saturating_sub(1));
        join_all(at_once.map(|other| other.seat.take())).await;
        others.iter_mut().for_each(|other| other.seat.follow_if_waiting());
        call.admitted(completions.len());
        Ok(completions)
    }

    async fn compile(&self, call: &Call, batches: Vec<Batch>) -> Result<Vec<Job>, Error> {
        let (mut all, mut bytes, most) = (Vec::new(), 0, limits::CHOICES_GRAMMAR_BYTES);
        for Batch { mut jobs, grammar } in batches {
            if let Some(wanted) = grammar {
                let _span = call.part("compile");
                let Grammar { lark, suspect } =
                    wanted.compile(&self.config.grammar_workers, jobs[0].submission.tenant).await?;
                bytes += jobs.len() * lark.len();
                require!(
                    bytes <= most,
                    "n",
                    "the choices' grammars are over {} MiB together; ask for fewer",
                    most >> 20
                );
                for job in &mut jobs {
                    (job.submission.generation.sampling.grammar, job.suspect) =
                        (Some(Arc::clone(&lark)), Some(suspect.clone()));
                }
            }
            all.append(&mut jobs);
        }
        Ok(all)
    }
}
