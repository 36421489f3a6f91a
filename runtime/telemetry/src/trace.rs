//! OpenTelemetry traces. A span's parent is always named by a W3C `traceparent`, since it is usually in another
//! process.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Status, TraceContextExt, TracerProvider};
use opentelemetry::{Array, KeyValue, Value};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{BatchConfigBuilder, BatchSpanProcessor, Sampler, SdkTracerProvider};
use tonic::transport::ClientTlsConfig;
use tracing::Subscriber;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::registry::LookupSpan;

/// A process that is killed loses the spans that ended within this time.
const BATCH_DELAY: Duration = Duration::from_millis(250);
const QUEUED_SPANS: usize = 16_384;
const EXPORT_TIMEOUT: Duration = Duration::from_secs(5);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// OpenTelemetry's own, which [`TraceConfig::new`] heeds.
pub const VARIABLES: [&str; 4] =
    ["OTEL_SDK_DISABLED", "OTEL_SERVICE_NAME", "OTEL_TRACES_SAMPLER", "OTEL_TRACES_SAMPLER_ARG"];

#[derive(Clone, Debug)]
pub struct TraceConfig {
    cluster: String,
    otlp: String,
    service_name: Option<String>,
    sampler: Sampler,
}

impl TraceConfig {
    /// `sample_ratio` is the share that is traced of the requests whose caller has not decided. `None` if tracing is
    /// off.
    pub fn new(
        cluster: String,
        otlp: String,
        sample_ratio: f64,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Option<Self> {
        let [disabled, service_name, sampler, argument] =
            VARIABLES.map(|name| variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty()));
        let sampler = sampler.unwrap_or_default().to_lowercase();
        let own = match sampler.trim_start_matches("parentbased_") {
            "always_on" => Some(Sampler::AlwaysOn),
            "always_off" => Some(Sampler::AlwaysOff),
            "traceidratio" => {
                Some(Sampler::TraceIdRatioBased(argument.and_then(|it| it.parse().ok()).unwrap_or(sample_ratio)))
            }
            _ => None,
        };
        let sampler = match own {
            Some(own) if !sampler.starts_with("parentbased_") => own,
            own => Sampler::ParentBased(Box::new(own.unwrap_or(Sampler::TraceIdRatioBased(sample_ratio)))),
        };
        disabled.is_none_or(|it| !it.eq_ignore_ascii_case("true")).then_some(Self {
            cluster,
            otlp,
            service_name,
            sampler,
        })
    }
}

pub(crate) struct Exporter {
    provider: SdkTracerProvider,
    runtime: Option<tokio::runtime::Runtime>,
}

impl Exporter {
    pub fn start(source: &str, config: &TraceConfig) -> anyhow::Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).thread_name("otlp").enable_all().build()?;
        let exporter = {
            let _inside = runtime.enter();
            let mut builder = SpanExporter::builder().with_tonic().with_endpoint(&config.otlp);
            if config.otlp.starts_with("https:") {
                builder = builder.with_tls_config(ClientTlsConfig::new().with_native_roots());
            }
            builder.with_timeout(EXPORT_TIMEOUT).build().context("cannot use telemetry.otlp")?
        };
        let batches = BatchConfigBuilder::default().with_scheduled_delay(BATCH_DELAY).with_max_queue_size(QUEUED_SPANS);
        let name = config.service_name.clone().unwrap_or_else(|| format!("bulkhead-{source}"));
        let resource = Resource::builder().with_service_name(name).with_attributes([
            KeyValue::new("bulkhead.process", source.to_owned()),
            KeyValue::new("service.namespace", config.cluster.clone()),
            KeyValue::new("process.pid", i64::from(std::process::id())),
        ]);
        let provider = SdkTracerProvider::builder()
            .with_span_processor(BatchSpanProcessor::builder(exporter).with_batch_config(batches.build()).build())
            .with_sampler(config.sampler.clone())
            .with_resource(resource.build());
        Ok(Self { provider: provider.build(), runtime: Some(runtime) })
    }

    pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl tracing_subscriber::Layer<S> + use<S> {
        let layer = tracing_opentelemetry::layer().with_tracer(self.provider.tracer("bulkhead"));
        layer.with_location(false).with_threads(false).with_target(false).with_tracked_inactivity(false)
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        let _ = self.provider.shutdown_with_timeout(FLUSH_TIMEOUT);
        self.runtime.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
    }
}

/// It ends when it is dropped. One that is not sampled does nothing.
#[derive(Debug, Default)]
pub struct Span(Option<tracing::Span>);

impl Span {
    /// A request's own span, under its caller's if the headers name one.
    pub fn serve<'a>(name: &str, header: impl Fn(&str) -> Option<&'a str>) -> Self {
        let span = tracing::info_span!(parent: None, "request", otel.name = name, otel.kind = "server");
        if span.is_disabled() {
            return Self(None);
        }
        let given = ["traceparent", "tracestate"].into_iter().filter_map(|name| Some((name, header(name)?)));
        let _ = span.set_parent(extract(given));
        Self(Some(span).filter(|span| span.context().span().span_context().is_sampled()))
    }

    /// `parent` is from [`Self::traceparent`].
    pub fn under(parent: &str, name: &str) -> Self {
        let span = (!parent.is_empty()).then(|| tracing::info_span!(parent: None, "part", otel.name = name));
        Self(span.inspect(|span| _ = span.set_parent(extract([("traceparent", parent)]))))
    }

    /// Empty if it is not sampled.
    pub fn traceparent(&self) -> String {
        let mut headers = HashMap::new();
        self.0.iter().for_each(|span| TraceContextPropagator::new().inject_context(&span.context(), &mut headers));
        headers.remove("traceparent").unwrap_or_default()
    }

    pub fn is_sampled(&self) -> bool {
        self.0.is_some()
    }

    pub fn set(&self, key: &'static str, value: impl Into<Value>) -> &Self {
        if let Some(span) = &self.0 {
            span.set_attribute(key, value);
        }
        self
    }

    pub fn rename(&self, name: String) {
        self.0.iter().for_each(|span| span.context().span().update_name(name.clone()));
    }

    pub fn set_list(&self, key: &'static str, values: impl IntoIterator<Item = &'static str>) -> &Self {
        self.set(key, Value::Array(Array::String(values.into_iter().map(Into::into).collect())))
    }

    pub fn fail(&self, why: &str) {
        self.0.iter().for_each(|span| span.set_status(Status::error(why.to_owned())));
    }
}

fn extract<'a>(headers: impl IntoIterator<Item = (&'a str, &'a str)>) -> opentelemetry::Context {
    let headers: HashMap<String, String> = headers.into_iter().map(|(name, text)| (name.into(), text.into())).collect();
    TraceContextPropagator::new().extract_with_context(&opentelemetry::Context::new(), &headers)
}
