//! Exports an agent's spans to an OpenTelemetry collector, over HTTP.
//!
//! The collector is at `OTEL_EXPORTER_OTLP_ENDPOINT`, or else at `http://localhost:4318`. The model is
//! scripted, so no key is needed.

use dsh_core::prelude::*;
use dsh_core::testing::{ScriptedModel, call, say};
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

/// Current weather in a city.
#[tool]
async fn weather(city: String) -> String {
    format!("18 °C and clear in {city}")
}

#[tokio::main]
async fn ask() -> Result<()> {
    let replies =
        [call("weather", json!({ "city": "Oslo" })).usage(52, 9), say("No coat.").usage(75, 3)];
    let harness = Harness::builder().plugin(ScriptedModel::new(replies)).start().await?;
    let agent = harness.agent("scripted/model").tool(weather).create().await?;
    println!("{}", agent.run("Do I need a coat in Oslo?").await?.text());
    Ok(harness.shutdown().await?)
}

fn main() -> Result<()> {
    let traces = SdkTracerProvider::builder()
        .with_resource(Resource::builder().with_service_name("weather-agent").build())
        .with_batch_exporter(SpanExporter::builder().with_http().build()?)
        .build();
    let layer = tracing_opentelemetry::layer().with_tracer(traces.tracer("dsh"));
    // Below `INFO` the kernel has a span for each listener and task.
    tracing_subscriber::registry().with(layer.with_filter(LevelFilter::INFO)).try_init()?;
    ask()?;
    Ok(traces
        .shutdown()
        .map_err(|error| format!("the spans were not exported; is a collector running? {error}"))?)
}
