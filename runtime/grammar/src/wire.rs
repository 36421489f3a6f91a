//! What a worker and its owner say to each other: one job, then its answer. Each has its length in four bytes before
//! it.

use prost::Message;

#[derive(Clone, PartialEq, Message)]
pub struct WorkerJob {
    /// Of processor time.
    #[prost(uint64, tag = 1)]
    pub limit_us: u64,
    #[prost(oneof = "Task", tags = "2, 3, 4")]
    pub task: Option<Task>,
    /// Outputs that have ended since the last job.
    #[prost(fixed64, repeated, tag = 5)]
    pub closed: Vec<u64>,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Task {
    /// A [`crate::Outline`], as JSON.
    #[prost(string, tag = 2)]
    Write(String),
    /// The grammar of all later steps.
    #[prost(string, tag = 3)]
    Compile(String),
    #[prost(message, tag = 4)]
    Step(Step),
}

#[derive(Clone, PartialEq, Message)]
pub struct Step {
    #[prost(fixed64, tag = 1)]
    pub output: u64,
    /// An output begins with a step that has none.
    #[prost(uint32, optional, tag = 2)]
    pub token: Option<u32>,
    #[prost(bool, tag = 3)]
    pub wants_mask: bool,
    /// Masks are also wanted after each of these, as far as the grammar allows them.
    #[prost(uint32, repeated, tag = 4)]
    pub draft: Vec<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Answer {
    #[prost(enumeration = "Verdict", tag = 1)]
    pub verdict: i32,
    #[prost(string, tag = 2)]
    pub lark: String,
    /// As JSON. For a grammar that was written, it is the costliest place.
    #[prost(string, tag = 6)]
    pub flaw: String,
    #[prost(message, repeated, tag = 3)]
    pub masks: Vec<Mask>,
    #[prost(uint64, tag = 4)]
    pub took_us: u64,
    /// The most memory that the worker has had of its own.
    #[prost(uint64, tag = 5)]
    pub memory_bytes: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Mask {
    #[prost(fixed32, repeated, tag = 1)]
    pub bits: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Verdict {
    Done = 0,
    /// Any worker would find the same.
    Failed = 1,
    /// After these two the worker has ended.
    OverTime = 2,
    OverMemory = 3,
}

pub fn frame(message: &impl Message) -> Vec<u8> {
    let mut bytes = (message.encoded_len() as u32).to_le_bytes().to_vec();
    message.encode(&mut bytes).expect("a vector has room");
    bytes
}
