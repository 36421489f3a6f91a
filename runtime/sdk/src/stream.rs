//! An admitted request's output. It keeps the seed and the tokens so far, which is all that it takes to resume.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use tonic::Streaming;

use crate::routers::Service;
use crate::v1::{FinishReason, GenerateRequest, GenerateResponse};
use crate::{Client, Error, Request, wait_out};

/// A stream that has been broken for this long, with no new token, is given up.
const RESUME_FOR: Duration = Duration::from_secs(60);

/// Dropping it cancels the request.
#[derive(Debug)]
pub struct Stream {
    /// Its metadata has the request's id and trace.
    client: Client,
    request: GenerateRequest,
    deadline: Option<Instant>,
    /// The first response.
    admitted: GenerateResponse,
    /// Each choice's last, or else the stream's.
    receipts: Vec<Vec<u8>>,
    /// Each choice's tokens, until it ends.
    choices: Vec<Option<Vec<u32>>>,
    /// With the choice that the call's first one is. After a break, each choice has a call of its own, in turn.
    call: Option<(Streaming<GenerateResponse>, u32)>,
}

impl Stream {
    pub(crate) async fn open(
        client: &Client,
        Request { message, timeout, traceparent, id }: Request,
    ) -> Result<Self, Error> {
        let mut client = Client { metadata: client.wrap(()).into_parts().0, ..client.clone() };
        if let Some(id) = id.and_then(|text| text.parse().ok()) {
            client.metadata.insert("x-request-id", id);
        }
        if let Some(traceparent) = traceparent.and_then(|text| text.parse().ok()) {
            client.metadata.insert("traceparent", traceparent);
        }
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let (responses, admitted) =
            client.retrying(deadline, |service| call(service, &client, message.clone(), deadline)).await?;
        if let Ok(id) = admitted.id.parse() {
            client.metadata.insert("x-request-id", id);
        }
        let choices = vec![Some(message.resume_token_ids.clone()); message.n.unwrap_or(1) as usize];
        let receipts = vec![admitted.receipt.clone(); choices.len()];
        let call = Some((responses, 0));
        Ok(Self { client, request: message, deadline, admitted, receipts, choices, call })
    }

    /// What the server's logs know it by.
    pub fn id(&self) -> &str {
        &self.admitted.id
    }

    pub fn seed(&self) -> u64 {
        self.admitted.seed()
    }

    /// The name and the version of the model or the adapter that serves it.
    pub fn model(&self) -> (&str, &str) {
        (&self.admitted.model, &self.admitted.model_version)
    }

    /// `None` once every choice has ended. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<GenerateResponse>, Error> {
        let mut give_up_at = None;
        while let Some(choice) = self.choices.iter().position(Option::is_some) {
            match self.read(choice).await {
                Ok(Some(response)) => return Ok(Some(response)),
                Ok(None) => {}
                Err(error) => {
                    self.call = None;
                    let limit = *give_up_at.get_or_insert(Instant::now() + RESUME_FOR);
                    wait_out(error, Some(self.deadline.map_or(limit, |deadline| deadline.min(limit)))).await?;
                }
            }
        }
        Ok(None)
    }

    /// The rest of each choice, as one response.
    pub async fn collect(mut self) -> Result<Vec<GenerateResponse>, Error> {
        let blank = |index| GenerateResponse { index, receipt: Vec::new(), ..self.admitted.clone() };
        let mut wholes: Vec<_> = (0..self.choices.len() as u32).map(blank).collect();
        while let Some(part) = self.next().await? {
            let whole = &mut wholes[part.index as usize];
            whole.text += &part.text;
            whole.reasoning += &part.reasoning;
            whole.tokens.extend(part.tokens);
            whole.prompt_tokens.extend(part.prompt_tokens);
            for call in part.tool_calls {
                match whole.tool_calls.last_mut() {
                    Some(last) if last.index == call.index => last.arguments += &call.arguments,
                    _ => whole.tool_calls.push(call),
                }
            }
            whole.finish_reason = part.finish_reason;
            whole.usage = part.usage;
        }
        Ok(wholes)
    }

    /// `choice` is the first that has not ended. `None` means that the call has had all of its own.
    async fn read(&mut self, choice: usize) -> Result<Option<GenerateResponse>, Error> {
        let (responses, first) = match &mut self.call {
            Some(call) => call,
            None => {
                let resume_token_ids = self.choices[choice].clone().unwrap_or_default();
                let echo = self.request.echo && resume_token_ids.is_empty();
                let resume_receipt = self.receipts[choice].clone();
                let mut request =
                    GenerateRequest { n: None, echo, resume_token_ids, resume_receipt, ..self.request.clone() };
                request.sampling.get_or_insert_default().seed = Some(self.admitted.seed().wrapping_add(choice as u64));
                let resume = |service| call(service, &self.client, request.clone(), self.deadline);
                self.call.insert((self.client.routers.ask(resume).await?.0, choice as u32))
            }
        };
        let Some(mut response) = within(self.deadline, responses.message()).await? else {
            let was_whole = self.choices[*first as usize].is_none();
            self.call = None;
            return if was_whole { Ok(None) } else { Err(cut_short()) };
        };
        response.index += *first;
        let unknown = || Error::Failed("the server sent a choice that was not asked for".into());
        let tokens = self.choices.get_mut(response.index as usize).ok_or_else(unknown)?;
        tokens.iter_mut().for_each(|tokens| tokens.extend(response.tokens.iter().map(|token| token.id)));
        tokens.take_if(|_| response.finish_reason() != FinishReason::Unspecified);
        // A choice that has not begun shares the prompt that the others have paid for.
        for (index, (receipt, tokens)) in self.receipts.iter_mut().zip(&self.choices).enumerate() {
            if index == response.index as usize || tokens.as_ref().is_some_and(Vec::is_empty) {
                receipt.clone_from(&response.receipt);
            }
        }
        Ok(Some(response))
    }
}

/// Returns the rest of the call, and its first response.
async fn call(
    mut service: Service,
    client: &Client,
    message: GenerateRequest,
    deadline: Option<Instant>,
) -> Result<(Streaming<GenerateResponse>, GenerateResponse), Error> {
    let mut request = tonic::Request::from_parts(client.metadata.clone(), tonic::Extensions::new(), message);
    deadline.into_iter().for_each(|deadline| request.set_timeout(deadline - Instant::now()));
    let mut responses = within(deadline, service.inference.generate(request)).await?.into_inner();
    let admitted = within(deadline, responses.message()).await?.ok_or_else(cut_short)?;
    Ok((responses, admitted))
}

async fn within<T>(
    deadline: Option<Instant>,
    work: impl Future<Output = Result<T, tonic::Status>>,
) -> Result<T, Error> {
    Ok(match deadline {
        Some(deadline) if Instant::now() >= deadline => return Err(Error::DeadlineExceeded),
        Some(deadline) => timeout_at(deadline, work).await.map_err(|_| Error::DeadlineExceeded)?,
        None => work.await,
    }?)
}

fn cut_short() -> Error {
    Error::Unavailable { message: "the stream ended before its last response".into(), retry_after: None }
}
