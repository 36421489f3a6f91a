//! `clusterctl chat`.

use std::io::{IsTerminal, Write};

use bulkhead_sdk::{Client, Request};

use bulkhead_agent::say;
use bulkhead_control::running::Running;

#[derive(clap::Args)]
pub struct Options {
    /// Send this one message. Without it, each line of standard input is a turn
    message: Vec<String>,
    /// A system message to start with
    #[arg(long)]
    system: Option<String>,
    #[arg(long, default_value_t = 0.7)]
    temperature: f32,
    #[arg(long)]
    seed: Option<u64>,
    /// The most tokens in a reply [default: the rest of the context]
    #[arg(long)]
    max_tokens: Option<u32>,
}

pub async fn run(name: &str, options: Options) -> anyhow::Result<()> {
    let client = Running::find(name).await?.client()?;
    let mut messages = Vec::from_iter(options.system.clone().map(|content| ("system", content)));
    if !options.message.is_empty() {
        return take_turn(&client, &options, &mut messages, options.message.join(" ")).await;
    }
    let is_interactive = std::io::stdin().is_terminal();
    loop {
        if is_interactive {
            eprint!("> ");
        }
        // Off this thread, so that the connection stays alive while a person thinks.
        let Some(line) = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await?.transpose()? else {
            return Ok(());
        };
        if !line.trim().is_empty() {
            match take_turn(&client, &options, &mut messages, line).await {
                Err(error) if is_interactive => eprintln!("error: {error}"),
                outcome => outcome?,
            }
        }
    }
}

/// The conversation grows only if the turn succeeds.
async fn take_turn(
    client: &Client,
    options: &Options,
    history: &mut Vec<(&'static str, String)>,
    content: String,
) -> anyhow::Result<()> {
    let mut messages = history.clone();
    messages.push(("user", content));
    let mut request = Request::chat(messages.clone()).temperature(options.temperature);
    request.message.max_tokens = options.max_tokens;
    request.message.sampling.get_or_insert_default().seed = options.seed;
    let mut stream = client.stream(request).await?;
    let mut content = String::new();
    while let Some(response) = stream.next().await? {
        // A model's text must not be able to drive the terminal.
        let shown = (response.reasoning + &response.text)
            .replace(|character: char| character.is_control() && !"\n\t".contains(character), "");
        std::io::stdout().write_all(shown.as_bytes()).and_then(|()| std::io::stdout().flush())?;
        content.push_str(&response.text);
    }
    messages.push(("assistant", content));
    *history = messages;
    Ok(say!("")?)
}
