//! Sends the requests. Each has a new random prompt, so no cache helps, and none is tried again. A client that
//! is refused waits as it is told before its next.

use std::fmt;
use std::time::Duration;

use bulkhead_sdk::{Client, Error, Request};
use futures::stream::{FuturesUnordered, StreamExt};
use serde::Serialize;
use tokio::time::{Instant, sleep, sleep_until};

use bulkhead_control::running::Running;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Rate(f64),
    Concurrency(u32),
}

pub struct Workload {
    /// One for each router, in turn.
    clients: Vec<Client>,
    prompt_tokens: u32,
    output_tokens: u32,
    vocabulary: u32,
}

pub struct Reply {
    pub first_token: Duration,
    /// Tokens that come together share the wait for them.
    pub gaps_s: Vec<f32>,
}

impl Level {
    pub fn value(self) -> f64 {
        match self {
            Self::Rate(rate) => rate,
            Self::Concurrency(clients) => clients.into(),
        }
    }

    pub fn usual_requests(self) -> u32 {
        (self.value() * if matches!(self, Self::Rate(_)) { 30.0 } else { 4.0 }).ceil() as u32
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Rate(rate) => write!(f, "{rate} a second"),
            Self::Concurrency(clients) => write!(f, "{clients} at once"),
        }
    }
}

impl Workload {
    pub fn new(cluster: &Running, prompt_tokens: u32, output_tokens: u32, vocabulary: u32) -> anyhow::Result<Self> {
        let clients = (0..cluster.routers().count()).map(|first| Ok(cluster.client_from(first)?.retries(0)));
        Ok(Self { clients: clients.collect::<anyhow::Result<_>>()?, prompt_tokens, output_tokens, vocabulary })
    }

    /// Also returns how long it took.
    pub async fn run(&self, level: Level, requests: u32) -> anyhow::Result<(Vec<Result<Reply, Error>>, Duration)> {
        let started = Instant::now();
        let mut replies = Vec::new();
        let mut open = FuturesUnordered::new();
        // Poisson arrivals, given how many come in all, so that the rate is exactly the one that is stated.
        let mut moments = Vec::from_iter((0..requests).map(|_| fastrand::f64()));
        moments.sort_unstable_by(f64::total_cmp);
        let span = if let Level::Rate(rate) = level {
            Duration::from_secs_f64(f64::from(requests) / rate)
        } else {
            Duration::ZERO
        };
        for (moment, client) in moments.into_iter().zip(self.clients.iter().cycle()) {
            match level {
                Level::Rate(_) => sleep_until(started + span.mul_f64(moment)).await,
                Level::Concurrency(clients) if open.len() == clients as usize => {
                    replies.extend(open.next().await.transpose()?)
                }
                Level::Concurrency(_) => {}
            }
            let mut request =
                Request::tokens(Vec::from_iter((0..self.prompt_tokens).map(|_| fastrand::u32(..self.vocabulary))));
            request.message.ignore_eos = true;
            let client = client.clone();
            let request = request.max_tokens(self.output_tokens).temperature(0.0);
            open.push(tokio::spawn(async move {
                let reply = ask(client, request).await;
                if let (Err(Error::Overloaded { retry_after, .. }), Level::Concurrency(_)) = (&reply, level) {
                    sleep(*retry_after).await;
                }
                reply
            }));
        }
        while let Some(reply) = open.next().await {
            replies.push(reply?);
        }
        Ok((replies, started.elapsed().max(span)))
    }
}

async fn ask(client: Client, request: Request) -> Result<Reply, Error> {
    let mut last = Instant::now();
    let mut first_token = None;
    let mut gaps_s = Vec::new();
    let mut stream = client.stream(request).await?;
    while let Some(part) = stream.next().await? {
        if let count @ 1.. = part.tokens.len() {
            let waited = std::mem::replace(&mut last, Instant::now()).elapsed();
            match first_token {
                Some(_) => gaps_s.extend(std::iter::repeat_n(waited.as_secs_f32() / count as f32, count)),
                None => (first_token, gaps_s) = (Some(waited), vec![0.0; count - 1]),
            }
        }
    }
    Ok(Reply { first_token: first_token.ok_or(Error::Failed("it ended with no token".into()))?, gaps_s })
}
