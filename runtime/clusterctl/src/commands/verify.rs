//! `clusterctl verify`: compares the running cluster with the server that it is to replace.
//!
//! Both get the same token ids. Log-probabilities show wrong weights or arithmetic. Recall shows what only goes wrong
//! far into a context, such as RoPE scaling or a cache of too few bits.

use anyhow::{Context, ensure};
use bulkhead_sdk::{Client, Request};
use serde::Serialize;
use serde_json::{Value, json};

use super::table;
use crate::json_api::JsonApi;
use bulkhead_agent::say;
use bulkhead_control::running::Running;

const PASSAGES: [(&str, &str); 4] = [
    (
        "prose",
        "The harbour master kept two ledgers, one for the ships that had come in and one for those that were only \
         expected. By the end of the winter the second was much the thicker, and he began to wonder whether the \
         lighthouse, which nobody had visited since the autumn storms, was still showing any light at all.",
    ),
    (
        "code",
        "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    if len(ordered) % 2:\n        \
         return ordered[middle]\n    return (ordered[middle - 1] + ordered[middle]) / 2\n\n\nprint(median([3, 1, 4, 1, 5]))\n",
    ),
    (
        "arithmetic",
        "A tank holds 240 litres. One pipe fills it at 12 litres a minute, and a leak loses 4. So it gains 12 - 4 = 8 \
         litres a minute, and is full after 240 / 8 = 30 minutes, by which time 30 * 4 = 120 litres have been lost.",
    ),
    (
        "other languages",
        "Le train de nuit arrive à sept heures. Der Nachtzug kommt um sieben Uhr an. El tren nocturno llega a las \
         siete. Ночной поезд прибывает в семь часов. 夜行列車は七時に到着します。夜班火车七点到达。",
    ),
];
const QUESTION: &str = "Why is the sky blue?";
const SHORTEST_RECALL: u32 = 512;
/// Where in the context the number is.
const DEPTHS: [f64; 3] = [0.1, 0.5, 0.9];
const ANSWER_TOKENS: u32 = 12;

#[derive(clap::Args)]
pub struct Options {
    /// The other server, which must speak OpenAI's API. Its key, if it has one, goes in OPENAI_API_KEY
    #[arg(long, value_name = "URL")]
    against: String,
    /// The largest mean difference of log-probabilities that passes
    #[arg(long, default_value_t = 0.08)]
    tolerance: f64,
    /// The longest context to try
    #[arg(long, default_value_t = 32_768, value_name = "TOKENS")]
    longest: u32,
    /// Print JSON, for programs
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    result: String,
    /// `None` if the check could not tell.
    passes: Option<bool>,
}

struct Pair {
    own: Client,
    other: JsonApi,
    /// The other server's entry in its list of models.
    model: Value,
}

pub async fn run(name: &str, options: &Options) -> anyhow::Result<()> {
    let own = Running::find(name).await?.client()?;
    let other = JsonApi::new(options.against.trim_end_matches('/').trim_end_matches("/v1"), "OPENAI_API_KEY")?;
    let model = other.get("/v1/models")?["data"].get(0).cloned().context("the other server lists no model")?;
    let pair = Pair { own, other, model };
    let mut findings = Vec::new();
    findings.push(pair.compare_templates().await?);
    for (kind, text) in PASSAGES {
        findings.push(pair.compare_scores(kind, text, options.tolerance).await?);
    }
    let theirs = pair.model["max_model_len"].as_u64().map_or(u32::MAX, |most| most.try_into().unwrap_or(u32::MAX));
    let longest = pair.own.model().await?.max_context.min(theirs).min(options.longest);
    let shorter = std::iter::successors(Some(SHORTEST_RECALL), |length| length.checked_mul(4));
    for length in shorter.take_while(|length| *length < longest).chain([longest]) {
        findings.push(pair.compare_recall(length).await?);
    }

    let failures = findings.iter().filter(|finding| finding.passes == Some(false)).count();
    if options.json {
        say!("{:#}", json!({"agrees": failures == 0, "findings": findings}))?;
    } else {
        let row = |it: Finding| {
            [it.passes.map_or("unsure", |passes| if passes { "ok" } else { "DIFFERS" }).into(), it.check, it.result]
        };
        say!("{}", table(["", "CHECK", "RESULT"], findings.into_iter().map(row)))?;
    }
    ensure!(failures == 0, "the servers differ in {failures} checks");
    Ok(())
}

impl Pair {
    async fn compare_templates(&self) -> anyhow::Result<Finding> {
        let body =
            json!({"model": self.model["id"], "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 1});
        let theirs =
            self.other.state("/v1/chat/completions", &body).map(|reply| reply["usage"]["prompt_tokens"].as_u64());
        let own = self.own.generate(Request::chat([("user", QUESTION)]).max_tokens(1)).await;
        let [own, theirs] = [own.ok().and_then(|it| Some(it.usage?.prompt_tokens.into())), theirs.ok().flatten()];
        let show = |count: Option<u64>| count.map_or("no answer".into(), |count| format!("{count} prompt tokens"));
        let result = format!("{} here, {} there", show(own), show(theirs));
        Ok(Finding { check: "chat template".into(), result, passes: Some(own == theirs) })
    }

    async fn compare_scores(&self, kind: &str, text: &str, tolerance: f64) -> anyhow::Result<Finding> {
        let ids = self.own.tokenize(text).await?;
        let mut request = Request::tokens(ids.clone()).max_tokens(0);
        request.message.echo = true;
        request.message.logprobs = Some(0);
        let own = self.own.generate(request).await?.prompt_tokens;
        let gaps = own[1..]
            .iter()
            .zip(self.other_scores(&ids)?)
            .map(|(own, theirs)| (f64::from(own.logprob()) - theirs).abs());
        let mean = gaps.clone().sum::<f64>() / gaps.len() as f64;
        let worst = gaps.fold(0.0, f64::max);
        Ok(Finding {
            check: format!("log-probabilities, {kind}"),
            result: format!("they differ by {mean:.4} on average, and by {worst:.3} at most"),
            passes: Some(mean <= tolerance),
        })
    }

    /// For each token after the first. Some versions of SGLang score a prompt only on their own route.
    fn other_scores(&self, ids: &[u32]) -> anyhow::Result<Vec<f64>> {
        let scores = |list: &Value, of: fn(&Value) -> &Value| -> Option<Vec<f64>> {
            list.as_array()?.get(1..ids.len())?.iter().map(|entry| of(entry).as_f64()).collect()
        };
        let body = json!({"model": self.model["id"], "prompt": ids, "max_tokens": 1, "temperature": 0, "echo": true, "logprobs": 1});
        let echoed = self.other.state("/v1/completions", &body);
        let native = || {
            let sampling = json!({"max_new_tokens": 1, "temperature": 0});
            let body =
                json!({"input_ids": ids, "sampling_params": sampling, "return_logprob": true, "logprob_start_len": 0});
            scores(&self.other.state("/generate", &body).ok()?["meta_info"]["input_token_logprobs"], |entry| &entry[0])
        };
        let found =
            echoed.as_ref().ok().and_then(|it| scores(&it["choices"][0]["logprobs"]["token_logprobs"], |entry| entry));
        match found.or_else(native) {
            Some(scores) => Ok(scores),
            None => echoed.and(Err(anyhow::anyhow!("the other server does not give a prompt's log-probabilities"))),
        }
    }

    async fn compare_recall(&self, length: u32) -> anyhow::Result<Finding> {
        let mut own = 0;
        let mut theirs = 0;
        for (seed, depth) in (u64::from(length)..).zip(DEPTHS) {
            let (ids, number) = self.haystack(length.saturating_sub(2 * ANSWER_TOKENS), depth, seed).await?;
            let body = json!({"model": self.model["id"], "prompt": ids, "max_tokens": ANSWER_TOKENS, "temperature": 0});
            let reply = self.other.state("/v1/completions", &body)?;
            theirs += u32::from(reply["choices"][0]["text"].as_str().is_some_and(|text| text.contains(&number)));
            let reply = self.own.generate(Request::tokens(ids).max_tokens(ANSWER_TOKENS).temperature(0.0)).await?;
            own += u32::from(reply.text.contains(&number));
        }
        let result = format!("{own} of {} numbers found here, {theirs} there", DEPTHS.len());
        Ok(Finding {
            check: format!("recall, {length} tokens"),
            result,
            passes: (own + theirs > 0).then_some(own >= theirs),
        })
    }

    /// Dull text of at most `length` tokens that gives a number once, and ends just where it would come again.
    async fn haystack(&self, length: u32, depth: f64, seed: u64) -> anyhow::Result<(Vec<u32>, String)> {
        const WHO: [&str; 5] = ["The cook", "A passenger", "The mate", "Nobody", "The engineer"];
        const WHAT: [&str; 5] = ["looked at the sea", "slept", "mended a rope", "counted the gulls", "wrote a letter"];
        const WHEN: [&str; 4] = ["at dawn", "all afternoon", "before supper", "in the rain"];
        let mut random = fastrand::Rng::with_seed(seed);
        let number = random.u32(10_000..100_000).to_string();
        let cue = "The code of the ship's safe is";
        let mut pick = |words: &[&'static str]| words[random.usize(..words.len())];
        let all: Vec<_> =
            (0..length / 4).map(|_| format!("{} {} {}. ", pick(&WHO), pick(&WHAT), pick(&WHEN))).collect();
        let mut count = all.len();
        loop {
            let (before, after) = all[..count].split_at((count as f64 * depth) as usize);
            let ids = self.own.tokenize(&format!("{}{cue} {number}. {}{cue}", before.concat(), after.concat())).await?;
            if ids.len() <= length as usize || count == 0 {
                return Ok((ids, number));
            }
            count = count * length as usize / (ids.len() + 1);
        }
    }
}
