//! One choice on its way back from the router.

use std::sync::Arc;
use std::time::Instant;

use bulkhead_core::protocol::Output;
use bulkhead_core::{Finish, Token};
use futures::stream::{self, BoxStream, SelectAll, StreamExt};

use crate::chosen_model::ChosenModel;
use crate::error::Error;
use crate::grammar::{Source, no_worker};
use crate::output::{OutputChunk, OutputDecoder, Usage};
use crate::prepare::PreparedChoice;
use crate::server::Server;
use crate::submission::{RouterSubmission, SiblingChoices};
use crate::trace::RequestTrace;

/// A choice's index, its next chunk or its error, and its usage so far.
pub type Progress = (usize, Result<OutputChunk, Error>, Usage);

pub struct ChoiceStream {
    model: Arc<ChosenModel>,
    trace: Arc<RequestTrace>,
    pub submission: RouterSubmission,
    decoder: OutputDecoder,
    to_echo: Option<Vec<u32>>,
    last_output: Option<Instant>,
    is_first_choice: bool,
    counted_tokens: u32,
    suspect: Option<Source>,
    pub usage: Usage,
}

impl ChoiceStream {
    pub fn new(
        server: &Server,
        model: Arc<ChosenModel>,
        trace: Arc<RequestTrace>,
        siblings: Arc<SiblingChoices>,
        choice: PreparedChoice,
    ) -> Result<Self, Error> {
        let PreparedChoice { mut submission, options, echo, is_first_choice, counted_tokens, suspect, .. } = choice;
        let generation = &submission.generation;
        let (prompt, resumed) = generation.tokens.split_at(generation.prompt_length as usize);
        let id_seed = fastrand::Rng::with_seed(generation.sampling.seed ^ (prompt.len() as u64) << 40).u64(..);
        // This rebuilds what was held back when the client lost its stream.
        let mut decoder = OutputDecoder::new(options, id_seed);
        let mut seen = OutputChunk::default();
        let tokens = resumed.iter().map(|&id| Token { id, ..Token::default() }).collect();
        let finish = generation.finish().filter(|_| !resumed.is_empty());
        decoder.read(tokens, finish, |id| model.language.spell(id), &mut seen);
        if seen.finish_reason.is_some() {
            return Err(Error::invalid("resume_token_ids", "resume_token_ids is already the whole output"));
        }
        let usage = Usage {
            prompt_tokens: generation.prompt_length,
            completion_tokens: decoder.tokens_read,
            ..Usage::default()
        };
        let to_echo = echo.then(|| prompt.to_vec());
        submission.tag = trace.tag();
        // The client's clock ran while its prompt was being read and tokenized.
        submission.deadline = submission.deadline.map(|deadline| deadline.saturating_sub(trace.age()));
        Ok(Self {
            submission: RouterSubmission::new(server.router.clone(), siblings, submission),
            model,
            trace,
            decoder,
            to_echo,
            last_output: None,
            is_first_choice,
            counted_tokens,
            suspect,
            usage,
        })
    }

    /// All of a request's choices, as they come. Each ends after a finish reason or an error.
    pub fn merge(choices: Vec<Self>) -> SelectAll<BoxStream<'static, Progress>> {
        let each = choices.into_iter().enumerate().map(|(index, choice)| {
            stream::unfold(choice, move |mut choice| async move {
                Some(((index, choice.next().await?, choice.usage), choice))
            })
        });
        each.map(StreamExt::boxed).collect()
    }

    async fn next(&mut self) -> Option<Result<OutputChunk, Error>> {
        let chunk = self.submission.next().await?.and_then(|output| self.read(output));
        let gap = self.last_output.replace(Instant::now()).map(|then| then.elapsed());
        match &chunk {
            Ok(chunk) => self.trace.output(chunk.tokens.len(), gap, chunk.finish_reason.as_ref()),
            Err(error) => self.trace.fail(error),
        }
        if !matches!(chunk, Ok(OutputChunk { finish_reason: None, .. })) {
            self.submission.cancel();
        }
        Some(chunk)
    }

    fn read(
        &mut self,
        Output { tokens, prompt_scores, finish, cached_tokens, .. }: Output,
    ) -> Result<OutputChunk, Error> {
        finish.map_or(Ok(()), |finish| self.check_format(finish))?;
        let spell = |id| self.model.language.spell(id);
        let mut chunk =
            self.to_echo.take().map(|prompt| self.decoder.echo(prompt, prompt_scores, spell)).unwrap_or_default();
        if self.last_output.is_none() {
            self.usage.cached_tokens = cached_tokens.min(self.usage.prompt_tokens);
            let tokens = [self.usage.prompt_tokens, self.usage.cached_tokens, self.submission.repeated_tokens];
            self.trace.first_token(tokens, self.is_first_choice, self.counted_tokens);
        }
        self.decoder.read(tokens, finish, spell, &mut chunk);
        self.usage.completion_tokens = self.decoder.tokens_read;
        self.usage.reasoning_tokens = self.decoder.reasoning_tokens;
        Ok(chunk)
    }

    fn check_format(&self, finish: Finish) -> Result<(), Error> {
        let Some(Source { param, name }) = &self.suspect else { return Ok(()) };
        let (code, message) = match finish {
            Finish::Stop | Finish::Length => return Ok(()),
            Finish::MatcherLost => return Err(no_worker("they are being killed")),
            Finish::Stuck => (
                "format_failed",
                format!(
                    "the output cannot go on in {name}: that has too many possibilities at this point, so use fewer optional properties or a less ambiguous pattern; or resume_token_ids does not match it"
                ),
            ),
            Finish::TooCostly => (
                "format_too_costly",
                format!(
                    "{name} takes more time or memory than a request may; use a less ambiguous pattern, or fewer choices"
                ),
            ),
        };
        Err(Error { code, ..Error::invalid(param, message) })
    }
}
