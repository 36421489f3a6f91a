//! Asks about the machine's cards from a short-lived child, so that the node agent itself never loads a driver
//! that could hang it or crash it.

use std::io::Read;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bulkhead_cuda::{Card, Device, Preflight};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cuda_environment::CudaEnvironment;

/// Beyond any timeout of the question's own. Waking eight cards takes far less.
const TIMEOUT: Duration = Duration::from_secs(180);

type Answer<T> = Result<T, String>;

#[derive(Serialize, Deserialize)]
enum Question {
    Driver,
    /// What this card's tuning is kept under.
    Identity(usize),
    /// `None` asks about every card.
    Cards(Option<Vec<usize>>),
    Preflight {
        cards: Vec<usize>,
        timeout: Duration,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Survey {
    /// By ordinal.
    pub cards: Vec<Answer<Card>>,
    pub nvrtc: Answer<(i32, i32)>,
    pub nccl: Answer<String>,
}

/// The version of CUDA that it is for, which decides the libraries that the other questions load.
pub fn driver() -> anyhow::Result<(i32, i32)> {
    ask(&CudaEnvironment::default(), &Question::Driver, TIMEOUT)
}

pub fn cards(environment: &CudaEnvironment, wanted: Option<Vec<usize>>) -> anyhow::Result<Survey> {
    ask(environment, &Question::Cards(wanted), TIMEOUT)
}

pub fn tuning_identity(environment: &CudaEnvironment, card: usize) -> anyhow::Result<String> {
    ask(environment, &Question::Identity(card), TIMEOUT)
}

pub fn preflight(environment: &CudaEnvironment, cards: Vec<usize>, timeout: Duration) -> anyhow::Result<Preflight> {
    ask(environment, &Question::Preflight { cards, timeout }, 2 * timeout)
}

fn ask<T: DeserializeOwned>(
    environment: &CudaEnvironment,
    question: &Question,
    timeout: Duration,
) -> anyhow::Result<T> {
    let mut command = environment.child_command("gpu-probe")?;
    command.arg(serde_json::to_string(question)?).stdout(Stdio::piped());
    let mut child = command.spawn().context("cannot start a process to look at the cards")?;
    let mut output = child.stdout.take().expect("it was piped");
    let (done, read) = mpsc::channel();
    std::thread::spawn(move || {
        let mut text = String::new();
        done.send(output.read_to_string(&mut text).map(|_| text))
    });
    let text = read.recv_timeout(timeout);
    // It has nothing left to do but a driver's slow goodbyes.
    child.kill()?;
    let text = text.map_err(|_| anyhow!("the NVIDIA driver gave no answer in {timeout:?}"))??;
    let status = child.wait()?;
    let answer: Answer<T> =
        serde_json::from_str(&text).map_err(|_| anyhow!("looking at the cards failed ({status})"))?;
    answer.map_err(anyhow::Error::msg)
}

/// The child's side.
pub fn answer(question: &str) -> anyhow::Result<()> {
    fn plain<T>(outcome: Result<T, bulkhead_ops::Halt>) -> Answer<T> {
        outcome.map_err(|halt| halt.to_string())
    }
    let parent = bulkhead_platform::become_child()?;
    Ok(match serde_json::from_str(question)? {
        Question::Driver => serde_json::to_writer(parent, &plain(bulkhead_cuda::driver_version())),
        Question::Identity(card) => {
            let identity =
                Device::open(card).and_then(Device::card).and_then(|card| bulkhead_cuda::tuning_identity(&card));
            serde_json::to_writer(parent, &plain(identity))
        }
        Question::Cards(wanted) => {
            let card = |ordinal, count| match &wanted {
                Some(wanted) if !wanted.contains(&ordinal) => {
                    Err(format!("no group lists a card that the driver shows; it shows {count}, from cuda:0 on"))
                }
                _ => plain(
                    Device::open(ordinal)
                        .and_then(Device::card)
                        .and_then(|card| bulkhead_cuda::nvrtc_for(card.architecture).map(|_| card)),
                ),
            };
            let survey = bulkhead_cuda::card_count().map(|count| Survey {
                cards: (0..count).map(|ordinal| card(ordinal, count)).collect(),
                nvrtc: plain(bulkhead_cuda::nvrtc_version()),
                nccl: plain(bulkhead_cuda::nccl_version()),
            });
            serde_json::to_writer(parent, &plain(survey))
        }
        Question::Preflight { cards, timeout } => {
            serde_json::to_writer(parent, &plain(bulkhead_cuda::preflight(&cards, timeout)))
        }
    }?)
}
