//! One choice on its way back from the router.

use std::sync::Arc;
use std::time::Instant;

use bulkhead_core::protocol::Output;
use bulkhead_core::{Finish, Token};
use futures::stream::{self, BoxStream, SelectAll, StreamExt};

use crate::ask::Job;
use crate::call::Call;
use crate::error::Error;
use crate::front::Front;
use crate::grammar::{Source, no_worker};
use crate::reader::{Piece, Reader};
use crate::seat::{Party, Seat};

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub prompt_tokens: u32,
    pub completion_tokens: u32,
    pub cached_tokens: u32,
}

/// A choice's index, its next piece or its error, and its usage so far.
pub type Progress = (usize, Result<Piece, Error>, Usage);

pub struct Completion {
    front: Arc<Front>,
    call: Arc<Call>,
    pub seat: Seat,
    reader: Reader,
    to_echo: Option<Vec<u32>>,
    last_output: Option<Instant>,
    is_first_choice: bool,
    suspect: Option<Source>,
    pub usage: Usage,
}

impl Completion {
    pub fn new(front: Arc<Front>, call: Arc<Call>, party: Arc<Party>, job: Job) -> Result<Self, Error> {
        let Job { mut submission, reading, echo, is_first_choice, suspect } = job;
        let generation = &submission.generation;
        let (prompt, resumed) = generation.tokens.split_at(generation.prompt_length as usize);
        let key = fastrand::Rng::with_seed(generation.sampling.seed ^ (prompt.len() as u64) << 40).u64(..);
        // This rebuilds what was held back when the client lost its stream.
        let (mut reader, mut seen) = (Reader::new(reading, key), Piece::default());
        let tokens = resumed.iter().map(|&id| Token { id, ..Token::default() }).collect();
        let finish = generation.finish().filter(|_| !resumed.is_empty());
        reader.read(tokens, finish, |id| front.config.language.spell(id), &mut seen);
        if seen.ending.is_some() {
            return Err(Error::invalid("resume_token_ids", "resume_token_ids is already the whole output"));
        }
        let usage =
            Usage { prompt_tokens: generation.prompt_length, completion_tokens: reader.tokens_read, cached_tokens: 0 };
        let to_echo = echo.then(|| prompt.to_vec());
        submission.tag = call.tag();
        // The client's clock ran while its prompt was being read and tokenized.
        submission.deadline = submission.deadline.map(|deadline| deadline.saturating_sub(call.age()));
        Ok(Self {
            seat: Seat::new(front.router.clone(), party, submission),
            front,
            call,
            reader,
            to_echo,
            last_output: None,
            is_first_choice,
            suspect,
            usage,
        })
    }

    /// All of a request's choices, as they come. Each ends after an ending or an error.
    pub fn merge(choices: Vec<Self>) -> SelectAll<BoxStream<'static, Progress>> {
        let each = choices.into_iter().enumerate().map(|(index, choice)| {
            stream::unfold(choice, move |mut choice| async move {
                Some(((index, choice.next().await?, choice.usage), choice))
            })
        });
        each.map(StreamExt::boxed).collect()
    }

    async fn next(&mut self) -> Option<Result<Piece, Error>> {
        let piece = self.seat.next().await?.and_then(|output| self.read(output));
        let gap = self.last_output.replace(Instant::now()).map(|then| then.elapsed());
        match &piece {
            Ok(piece) => self.call.output(piece.tokens.len(), gap, piece.ending.as_ref()),
            Err(error) => self.call.fail(error),
        }
        if !matches!(piece, Ok(Piece { ending: None, .. })) {
            self.seat.leave();
        }
        Some(piece)
    }

    fn read(&mut self, Output { tokens, prompt_scores, finish, cached_tokens, .. }: Output) -> Result<Piece, Error> {
        finish.map_or(Ok(()), |finish| self.check_format(finish))?;
        let spell = |id| self.front.config.language.spell(id);
        let mut piece =
            self.to_echo.take().map(|prompt| self.reader.echo(prompt, prompt_scores, spell)).unwrap_or_default();
        if self.last_output.is_none() {
            self.usage.cached_tokens = cached_tokens.min(self.usage.prompt_tokens);
            let tokens = [self.usage.prompt_tokens, self.usage.cached_tokens, self.seat.repeated_tokens];
            self.call.first_token(tokens, self.is_first_choice);
        }
        self.reader.read(tokens, finish, spell, &mut piece);
        self.usage.completion_tokens = self.reader.tokens_read;
        Ok(piece)
    }

    fn check_format(&self, finish: Finish) -> Result<(), Error> {
        let Some(Source { param, name }) = &self.suspect else { return Ok(()) };
        let (code, message) = match finish {
            Finish::Stop | Finish::Length => return Ok(()),
            Finish::Unguided => return Err(no_worker("they are being killed")),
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
