//! Sends admitted choices' output, whole or as server-sent events. If the client leaves, all of it is dropped, and
//! that cancels the work.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures::stream::{self, BoxStream, SelectAll, StreamExt};

use super::error_json;
use crate::ask::reply_too_large;
use crate::completion::{Completion, Progress, Usage};
use crate::error::{Error, Kind};
use crate::front::Front;
use crate::limits::REPLY_ENTRIES;
use crate::reader::{Ending, Piece};

/// Well under the idle timeouts that proxies have by default.
const KEEP_ALIVE: Duration = Duration::from_secs(5);
/// Roughly what a token or a log-probability comes to in JSON.
const ENTRY_BYTES: usize = 32;

/// One API's JSON. `usages` has an entry for each choice.
pub trait Form: Send {
    fn whole(&self, choices: Vec<Piece>, usages: &[Usage]) -> String;

    fn event(&mut self, index: usize, piece: Piece, usages: &[Usage]) -> String;

    fn last_event(&self, _usages: &[Usage]) -> Option<String> {
        None
    }

    /// Whether each event has all the output so far.
    fn repeats_output(&self) -> bool {
        false
    }

    /// Whether an abort is one of its finish reasons. Otherwise it is an error.
    fn reports_aborts(&self) -> bool {
        false
    }
}

pub struct Reply {
    pub streams: bool,
    pub form: Box<dyn Form>,
}

struct Choices {
    progress: SelectAll<BoxStream<'static, Progress>>,
    usages: Vec<Usage>,
    form: Box<dyn Form>,
    /// The entries so far, if all are kept.
    held: Option<usize>,
}

impl Reply {
    pub fn holds_all(&self) -> bool {
        !self.streams || self.form.repeats_output()
    }

    pub async fn send(self, front: &Front, completions: Vec<Completion>) -> Result<Response, Error> {
        let usages = completions.iter().map(|completion| completion.usage).collect();
        let held = self.holds_all().then_some(0);
        let mut choices = Choices { progress: Completion::merge(completions), usages, form: self.form, held };
        if self.streams {
            let events = stream::unfold(Some(choices), Choices::next_event).map(Ok::<_, Infallible>);
            let headers = [
                (CONTENT_TYPE.as_str(), "text/event-stream"),
                (CACHE_CONTROL.as_str(), "no-cache"),
                ("x-accel-buffering", "no"),
            ];
            return Ok((headers, Body::from_stream(events)).into_response());
        }
        let mut wholes: Vec<_> = choices.usages.iter().map(|_| Piece::default()).collect();
        while let Some((index, piece)) = choices.next().await? {
            wholes[index].append(piece);
        }
        let bytes = ENTRY_BYTES * choices.held.unwrap_or(0);
        let write = move || choices.form.whole(wholes, &choices.usages);
        Ok(([(CONTENT_TYPE, "application/json")], front.lanes.write_reply(bytes, write).await?).into_response())
    }
}

impl Choices {
    async fn next(&mut self) -> Result<Option<(usize, Piece)>, Error> {
        let Some((index, piece, usage)) = self.progress.next().await else { return Ok(None) };
        self.usages[index] = usage;
        self.held = self.held.map(|held| held + piece.as_ref().map_or(0, Piece::entries));
        match piece {
            _ if self.held > Some(REPLY_ENTRIES) => Err(reply_too_large()),
            Err(Error { kind: Kind::Aborted, .. }) if self.form.reports_aborts() => {
                Ok(Some((index, Piece { ending: Some(Ending::Aborted), ..Piece::default() })))
            }
            piece => Ok(Some((index, piece?))),
        }
    }

    /// A stream that fails ends with the error and without `[DONE]`, so that no client takes it for a whole one.
    async fn next_event(choices: Option<Self>) -> Option<(String, Option<Self>)> {
        let (mut choices, data) = (choices?, |json: String| format!("data: {json}\n\n"));
        Some(match tokio::time::timeout(KEEP_ALIVE, choices.next()).await {
            // Not a comment, since SGLang's clients and benchmarks take every line that is not blank for JSON.
            Err(_) => ("\n".into(), Some(choices)),
            Ok(Ok(Some((index, piece)))) => (data(choices.form.event(index, piece, &choices.usages)), Some(choices)),
            Ok(Ok(None)) => {
                (choices.form.last_event(&choices.usages).map(data).unwrap_or_default() + "data: [DONE]\n\n", None)
            }
            Ok(Err(error)) => (data(error_json(&error).to_string()), None),
        })
    }
}
