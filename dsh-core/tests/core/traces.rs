//! The spans of a turn.

use std::collections::BTreeMap;
use std::sync::Arc;

use dsh_core::HarnessBuilder;
use dsh_core::plugins::trace_content;
use dsh_core::prelude::*;
use dsh_core::session::ErrorCode;
use dsh_core::testing::{ScriptedModel, call, fail, say};
use dsh_core::tool::PostExecute;
use parking_lot::Mutex;
use tracing::span::{Attributes, Id, Record};
use tracing::{Instrument, field};
use tracing_subscriber::Registry;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{self, Layer, SubscriberExt};

use crate::support::*;

#[derive(Debug, Default, Clone)]
struct Fields(BTreeMap<&'static str, String>);

impl field::Visit for Fields {
    fn record_debug(&mut self, field: &field::Field, value: &dyn std::fmt::Debug) {
        self.0.insert(field.name(), format!("{value:?}"));
    }

    fn record_str(&mut self, field: &field::Field, value: &str) {
        self.0.insert(field.name(), value.to_owned());
    }
}

/// Each span that has closed, with the names above it.
#[derive(Default, Clone)]
struct Closed(Arc<Mutex<Vec<(String, Fields)>>>);

impl Layer<Registry> for Closed {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, ctx: layer::Context<'_, Registry>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        ctx.span(id).iter().for_each(|span| span.extensions_mut().insert(fields.clone()));
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, ctx: layer::Context<'_, Registry>) {
        ctx.span(id)
            .map(|span| span.extensions_mut().get_mut::<Fields>().map(|it| values.record(it)));
    }

    fn on_close(&self, id: Id, ctx: layer::Context<'_, Registry>) {
        let Some(span) = ctx.span(&id) else { return };
        let path = Vec::from_iter(span.scope().from_root().map(|it| it.name())).join("/");
        self.0.lock().push((path, span.extensions().get().cloned().unwrap_or_default()));
    }
}

async fn spans(builder: HarnessBuilder) -> Result<Vec<(String, Fields)>> {
    let closed = Closed::default();
    // With only one subscriber, `tracing` lets other tests' threads switch the spans off for this one.
    let _second = tracing::Dispatch::new(Registry::default());
    let _guard = tracing::subscriber::set_default(
        Registry::default().with(closed.clone().with_filter(LevelFilter::INFO)),
    );
    let replies = [
        fail(ErrorCode::Server, "secret"),
        call("peek", json!({ "at": "secret" })).usage(7, 3),
        say("secret"),
    ];
    let peek =
        Tool::new("peek", "Peeks.", |_: serde_json::Map<_, _>| async { Ok("secret result") });
    let harness = builder.plugin(ScriptedModel::new(replies)).start().await?;
    let agent = harness.agent(MODEL).system("secret").tool(peek).open("s1").await?;
    async { agent.run("secret").await }.instrument(tracing::info_span!("handler")).await?;
    settle().await;
    Ok(closed.0.lock().clone())
}

#[tokio::test(start_paused = true)]
async fn spans_nest_under_the_caller_and_hold_no_content() -> Result<()> {
    let spans = spans(Harness::builder()).await?;
    let paths =
        Vec::from_iter(spans.iter().map(|(path, _)| path.replace("handler/invoke_agent", "…")));
    assert_eq!(paths, ["…/chat", "…/chat", "…/execute_tool", "…/chat", "…", "handler"]);
    for (span, name, value) in [
        (0, "error.type", "SERVER"),
        (1, "otel.name", "chat model"),
        (1, "gen_ai.provider.name", "scripted"),
        (1, "gen_ai.usage.input_tokens", "7"),
        (1, "gen_ai.response.finish_reasons", r#"["tool_call"]"#),
        (2, "gen_ai.tool.name", "peek"),
        (4, "gen_ai.conversation.id", "s1"),
        (4, "dsh.turn.end", "completed"),
    ] {
        assert_eq!(spans[span].1.0[name], value);
    }
    assert!(!format!("{spans:?}").contains("secret"));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn content_is_added_on_request_but_not_what_a_policy_redacts() -> Result<()> {
    let with = spans(Harness::builder().plugin(trace_content)).await?;
    assert_eq!(with[2].1.0["gen_ai.tool.call.result"], "secret result");
    let output = json!([{ "role": "assistant", "parts": [{ "type": "text", "content": "secret" }], "finish_reason": "stop" }]);
    assert_eq!(with[3].1.0["gen_ai.output.messages"], output.to_string());
    assert!(with[3].1.0["gen_ai.input.messages"].contains("tool_call_response"));

    let redact = |ctx: Context| async move {
        ctx.on(|_: PostExecute, _: Next<PostExecute>| async { Ok(ToolOutput::new("hidden")) });
        Ok(())
    };
    let redacted = spans(Harness::builder().plugin(trace_content).plugin(redact)).await?;
    assert!(!format!("{redacted:?}").contains("secret result"));
    Ok(())
}
