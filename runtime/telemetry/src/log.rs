//! The log. A thread of its own writes standard error, so a blocked pipe loses lines and stalls nobody.
//!
//! Every event also goes to the flight recorder. Those at the debug level, one for each request, go only there.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io::{IsTerminal, Write};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use tracing::field::{Field, Visit};
use tracing::{Level, Subscriber};
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

use crate::record::{Entry, Event, Kind, Record, timestamp};
use crate::trace::{self, Exporter};

const BUFFERED_LINES: usize = 4096;
const ALARM_INTERVAL: Duration = Duration::from_secs(5);

type Sink = Box<dyn Fn(Record) + Send + Sync>;

/// Dropping it flushes the log and the traces, within a deadline.
pub struct Guard {
    _exporter: Option<Exporter>,
    _writer: WorkerGuard,
}

/// `source` is the kind of process that this is.
pub fn start(
    source: &'static str,
    traces: Option<&trace::TraceConfig>,
    sink: impl Fn(Record) + Send + Sync + 'static,
) -> anyhow::Result<Guard> {
    let (stderr, guard) = NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).finish(std::io::stderr());
    let is_ours = |target: &str| target.starts_with("bulkhead") || target.starts_with("clusterctl");
    let lines = Lines { source, stderr, has_colour: std::io::stderr().is_terminal(), sink: Box::new(sink) };
    let exporter = traces.map(|config| Exporter::start(source, config)).transpose()?;
    let spans = exporter.as_ref().map(Exporter::layer);
    tracing_subscriber::registry()
        .with(lines.with_filter(filter_fn(|it| it.is_event())))
        .with(spans.map(|layer| layer.with_filter(filter_fn(|it| it.is_span()))))
        // For all layers at once: behind one layer's filter, the registry would still keep h2's spans for every frame.
        // Only the outermost layer's refusal is cached at the call site.
        .with(filter_fn(move |it| is_ours(it.target())))
        .init();
    Ok(Guard { _exporter: exporter, _writer: guard })
}

/// Logs something that a diagnosis goes by, and that had been going on for `lasted`.
pub fn notable(kind: Kind, group: Option<&str>, lasted: Duration, message: &str) {
    let name = serde_json::to_value(kind).unwrap_or_default();
    let name = name.as_str();
    let lasted_s = Some(lasted.as_secs_f64()).filter(|seconds| *seconds > 0.0);
    let about = group.map(|group| format!("group {group}: ")).unwrap_or_default();
    match kind {
        Kind::Launched | Kind::Stopped | Kind::CannotStart => tracing::debug!(kind = name, "{message}"),
        Kind::Drill | Kind::Recovered => tracing::info!(kind = name, group, "{about}{message}"),
        _ => tracing::warn!(kind = name, group, lasted_s, "{about}{message}"),
    }
}

/// The same, for something that may come in floods: each kind is logged once in a while for each group.
pub fn alarm(kind: Kind, group: Option<&str>, lasted: Duration, message: impl FnOnce() -> String) {
    static RAISED: Mutex<BTreeMap<(Kind, String), Instant>> = Mutex::new(BTreeMap::new());
    let mut raised = RAISED.lock().unwrap_or_else(PoisonError::into_inner);
    let key = (kind, group.unwrap_or_default().to_owned());
    if raised.get(&key).is_none_or(|then| then.elapsed() >= ALARM_INTERVAL) {
        raised.insert(key, Instant::now());
        drop(raised);
        notable(kind, group, lasted, &message());
    }
}

/// One line, whatever the event's text has in it.
pub fn to_line(at_us: u64, event: &Event) -> String {
    let tenant = event.tenant.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
    let about = event.request.as_ref().map(|id| format!("request {id}{tenant}: ")).unwrap_or_default();
    printable(&format!(
        "{} {:5} {:6} {about}{}",
        timestamp(at_us),
        event.level.to_uppercase(),
        event.source,
        event.message
    ))
}

/// Text that cannot break a line or drive a terminal.
pub fn printable(text: &str) -> String {
    let escape =
        |letter: char| if letter.is_control() { letter.escape_default().collect() } else { letter.to_string() };
    if text.contains(char::is_control) { text.chars().map(escape).collect() } else { text.into() }
}

struct Lines {
    source: &'static str,
    stderr: NonBlocking,
    has_colour: bool,
    sink: Sink,
}

impl<S: Subscriber> tracing_subscriber::Layer<S> for Lines {
    fn on_event(&self, given: &tracing::Event<'_>, _: Context<'_, S>) {
        let level = *given.metadata().level();
        let mut event = Event { level: level.as_str().to_lowercase(), source: self.source.into(), ..Event::default() };
        given.record(&mut event);
        let record = Record::now(Entry::Event(event));
        if let Some(event) = record.event().filter(|_| level <= Level::INFO) {
            let (on, off) = if self.has_colour && level <= Level::WARN { ("\x1b[33m", "\x1b[0m") } else { ("", "") };
            let _ = self.stderr.clone().write_all(format!("{on}{}{off}\n", to_line(record.at_us, event)).as_bytes());
        }
        (self.sink)(record);
    }
}

impl Visit for Event {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => self.message = value.into(),
            "kind" => self.kind = serde_json::from_value(value.into()).ok(),
            "group" => self.group = Some(value.into()),
            "request" => self.request = Some(value.into()),
            "tenant" => self.tenant = Some(value.into()),
            "summary" => self.summary = serde_json::from_str(value).ok(),
            "lasted_s" => self.lasted_s = value.parse().ok(),
            _ => {}
        }
    }
}
