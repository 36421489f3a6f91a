//! A JSON line on standard output for each request that ends. If nobody reads them, they are dropped.

use std::fs::File;
use std::io::{IsTerminal, Write};

use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};

use crate::record::Record;

const BUFFERED_LINES: usize = 4096;

pub struct RequestLines {
    output: NonBlocking,
    is_terminal: bool,
    _writer: WorkerGuard,
}

impl RequestLines {
    pub fn new(output: File) -> Self {
        let is_terminal = output.is_terminal();
        let (output, writer) = NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).finish(output);
        Self { output, is_terminal, _writer: writer }
    }

    /// `are_wanted` is `telemetry.log_requests`.
    pub(crate) fn offer(&self, record: &Record, are_wanted: Option<bool>) {
        let is_summary = record.event().is_some_and(|event| event.summary.is_some());
        if let Some(line) =
            (is_summary && are_wanted.unwrap_or(!self.is_terminal)).then(|| record.to_log_json()).flatten()
        {
            let _ = self.output.clone().write_all(format!("{line}\n").as_bytes());
        }
    }
}
