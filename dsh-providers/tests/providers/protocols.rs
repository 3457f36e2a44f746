//! The rules that hold for all four protocols, and how each one's replies are read.

use dsh_core::compaction::Compaction;
use dsh_core::prelude::*;
use dsh_core::session::{ErrorCode, Usage};
use dsh_core::testing::{Canned, FakeProvider, ScriptedModel, check_adapter, say};
use dsh_core::{HarnessBuilder, model::Chunk};
use dsh_providers::Protocol::{self, Anthropic, Gemini, Responses};
use dsh_providers::Provider;
use serde_json::Value;

use crate::Reading;
use crate::fakes::{Fake, PROTOCOLS, SEAL, end, reply, sse};
use crate::requests::echo;
use crate::server::Response;

const HI: &str = r#"{"text":"hi"}"#;

fn builder(fake: &Fake) -> HarnessBuilder {
    Harness::builder().plugin(fake.plugin()).tool(echo)
}

#[tokio::test]
async fn every_protocol_keeps_the_adapters_contract() {
    for protocol in PROTOCOLS {
        check_adapter(async |answers| Fake::start(protocol, answers).await).await;
    }
}

#[tokio::test]
async fn signatures_return_after_a_resume_a_fork_and_a_compaction_in_a_stable_prefix() -> Result<()>
{
    for protocol in PROTOCOLS {
        let said = |text| reply("", text, &[]);
        let signed = reply("Hm.", "Echoing.", &[("c1", "echo", HI)]);
        let answers = [said("A"), signed, said("B"), said("C"), said("D"), reply("Hm.", "E", &[])];
        let fake =
            Fake::start(protocol, answers.into_iter().chain([said("In short."), said("F")])).await;
        let folder = tempfile::tempdir()?;
        let start = || builder(&fake).store(jsonl_store(folder.path())).start();
        let harness = start().await?;
        let agent = harness.agent("test/model").open("s").await?;
        agent.run("word ".repeat(200)).await?;
        agent.run("Two").await?;
        harness.shutdown().await?;

        let harness = start().await?;
        harness.agent("test/model").open("s").await?.run("Three").await?;
        let fork = harness.agent("test/model").fork("s").create().await?;
        fork.run("Four").await?;
        fork.run("Five").await?;
        let bodies = fake.received();
        for pair in bodies.windows(2) {
            assert!(
                pair[1].starts_with(pair[0].trim_end_matches([']', '}'])),
                "{protocol:?}: {pair:#?}"
            );
        }
        assert_eq!(
            Vec::from_iter(bodies.iter().map(|it| it.matches(SEAL).count())),
            [0, 0, 1, 1, 1, 1]
        );

        assert!(Compaction::new().compact(&fork.local().unwrap()).await?);
        fork.run("Six").await?;
        let last = fake.last().to_string();
        assert_eq!((last.matches(SEAL).count(), last.contains("word word")), (1, false), "{last}");
    }
    Ok(())
}

#[tokio::test]
async fn a_session_goes_from_any_protocol_to_any_other_with_ids_that_each_accepts() -> Result<()> {
    for (from, to) in PROTOCOLS.into_iter().flat_map(|from| PROTOCOLS.map(|to| (from, to))) {
        let first =
            Fake::start(from, [reply("Private.", "", &[("functions.echo:0", "echo", HI)])]).await;
        let second = Fake::start(to, [reply("", "Done.", &[])]).await;
        let harness = builder(&first)
            .plugin(second.server.provider().protocol(to).rename("next"))
            .start()
            .await?;
        let switch = async |turn: &mut Turn| {
            while let Some(mut step) = turn.step().await? {
                if step.number().step == 2 {
                    step.use_model("next/model")?;
                }
                let reply = step.request().await?;
                step.call_tools(&reply).await?;
            }
            Ok(())
        };
        let agent = harness.agent("test/model").run_loop(switch).create().await?;
        assert_eq!(agent.run("Go.").await?.text(), "Done.");
        let sent = second.last().to_string();
        assert!(
            [SEAL, "Private", "functions.echo", "fc_"].iter().all(|it| !sent.contains(it)),
            "{sent}"
        );
        assert_eq!(sent.matches("fpewuuly1").count(), 2, "{sent}");
        assert_eq!(sent.contains("skip_thought_signature_validator"), to == Gemini);
        assert_eq!(
            agent.history().await?.get(1).unwrap().tool_calls().next().unwrap().id.as_str(),
            "functions.echo:0"
        );
    }
    Ok(())
}

#[tokio::test]
async fn mistral_gets_ids_of_nine_letters_and_digits() -> Result<()> {
    let fake = Fake::start(Protocol::ChatCompletions, [reply("", "Done.", &[])]).await;
    let call = Chunk::ToolCall {
        index: 0,
        id: "call_1".into(),
        name: "echo".into(),
        arguments: HI.into(),
    };
    let harness = Harness::builder().plugin(Provider::named("mistral").base_url(&fake.server.url));
    let harness =
        harness.plugin(ScriptedModel::new([say("").chunk(call), say("Ok.")])).start().await?;
    let first = harness.agent("scripted/model").create().await?;
    first.run("Go.").await?;
    harness.agent("mistral/large").fork(first.id()).create().await?.run("Again.").await?;
    let body = fake.last();
    let id = body["messages"][2]["tool_call_id"].as_str().unwrap();
    assert!(id.len() == 9 && id.chars().all(|c| c.is_ascii_alphanumeric()), "{id}");
    assert_eq!(
        (&body["messages"][1]["tool_calls"][0]["id"], &body["stream_options"]),
        (&json!(id), &Value::Null)
    );
    Ok(())
}

fn has_empty_part(value: &Value) -> bool {
    match value {
        Value::String(text) => text.trim().is_empty(),
        Value::Array(items) => items.is_empty() || items.iter().any(has_empty_part),
        Value::Object(fields) => {
            fields.iter().any(|(name, it)| name != "annotations" && has_empty_part(it))
        }
        _ => false,
    }
}

#[tokio::test]
async fn no_request_holds_anything_empty_malformed_or_cut_off() -> Result<()> {
    for protocol in PROTOCOLS {
        let calls =
            [("c1", "echo", r#"{"text":""}"#), ("c1", "echo", "{broken"), ("", "no such", "[1]")];
        let mut cut = reply("Cut.", "", &[("c9", "echo", r#"{"text":"cut"}"#)]);
        if let Canned::Reply { cut_off, .. } = &mut cut {
            *cut_off = true;
        }
        let answers = [
            reply("", " ", &calls),
            reply("Only thought.", " ", &[]),
            cut,
            reply("", "Done.", &[]),
        ];
        let fake = Fake::start(protocol, answers).await;
        let agent = builder(&fake).start().await?.agent("test/model").create().await?;
        for prompt in ["One", "Two", "Three"] {
            agent.run(prompt).await?;
        }
        let (body, sent) = (fake.last(), fake.last().to_string());
        let conversation =
            ["messages", "input", "contents"].iter().find_map(|it| body.get(it)).unwrap();
        assert!(
            !has_empty_part(&serde_json::from_str(
                &conversation.to_string().replace(r#""text":"""#, r#""a":1"#)
            )?),
            "{sent}"
        );
        assert!(
            ["{broken", "no such\",", "c9", SEAL].iter().all(|it| !sent.contains(it)),
            "{sent}"
        );
        assert_eq!(
            (sent.matches("\"c1\"").count(), sent.matches("(no output)").count()),
            (2, 1),
            "{sent}"
        );
    }
    Ok(())
}

async fn read(
    protocol: Protocol,
    events: impl IntoIterator<Item = Value>,
    then_end: bool,
) -> Reading {
    let end = if then_end { end(protocol, false, (1, 1)) } else { String::new() };
    Reading::over(protocol, Response::events(sse(events) + &end)).await
}

#[tokio::test]
async fn a_failure_inside_a_200_has_the_code_of_its_http_twin() {
    use ErrorCode::{ContentFilter, ContextWindowExceeded, RateLimit, Server};
    let stopped = |reason| json!({ "type": "message_delta", "delta": { "stop_reason": reason } });
    let finished = |reason| json!({ "candidates": [{ "finishReason": reason }] });
    let filtered = json!({ "incomplete_details": { "reason": "content_filter" } });
    for (protocol, event, code) in [
        (Anthropic, json!({ "type": "error", "error": { "type": "overloaded_error" } }), Server),
        (Anthropic, json!({ "type": "error", "error": { "type": "rate_limit_error" } }), RateLimit),
        (Anthropic, stopped("refusal"), ContentFilter),
        (
            Responses,
            json!({ "type": "error", "code": "rate_limit_exceeded", "message": "Slow" }),
            RateLimit,
        ),
        (
            Responses,
            json!({ "type": "error", "error": { "code": "context_length_exceeded" } }),
            ContextWindowExceeded,
        ),
        (
            Responses,
            json!({ "type": "response.failed", "response": { "error": { "code": "server_error" } } }),
            Server,
        ),
        (Responses, json!({ "type": "response.incomplete", "response": filtered }), ContentFilter),
        (Gemini, json!([{ "error": { "code": 429, "message": "Slow" } }]), RateLimit),
        (Gemini, json!({ "promptFeedback": { "blockReason": "OTHER" } }), ContentFilter),
        (Gemini, finished("RECITATION"), ContentFilter),
        (Gemini, finished("MALFORMED_FUNCTION_CALL"), Server),
    ] {
        assert_eq!(
            read(protocol, [event.clone()], true).await.reply.unwrap_err().code,
            code,
            "{event}"
        );
    }
}

#[tokio::test]
async fn unknown_events_are_passed_over_but_not_broken_ones_nor_a_missing_end() {
    for protocol in PROTOCOLS {
        let odd = [
            json!({}),
            json!({ "type": "new_kind", "delta": { "x": 1 }, "usage": null, "error": null }),
        ];
        assert_eq!(
            read(protocol, odd.clone(), true).await.reply.unwrap_err().code,
            ErrorCode::EmptyResponse
        );
        assert_eq!(read(protocol, odd, false).await.reply.unwrap_err().code, ErrorCode::Transport);
        let broken = Response::events("data: {oops\n\n".to_owned() + &end(protocol, false, (1, 1)));
        assert_eq!(
            Reading::over(protocol, broken).await.reply.unwrap_err().code,
            ErrorCode::InvalidResponse
        );
    }
}

#[tokio::test]
async fn cached_tokens_are_part_of_the_input_in_every_protocol() {
    let start = json!({ "input_tokens": 10, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 10, "output_tokens": 1 });
    let anthropic = vec![
        json!({ "type": "message_start", "message": { "usage": start } }),
        json!({ "type": "content_block_start", "content_block": { "type": "text", "text": "A" } }),
        json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" }, "usage": { "output_tokens": 5 } }),
    ];
    let usage = json!({ "input_tokens": 100, "output_tokens": 5, "input_tokens_details": { "cached_tokens": 80 } });
    let item = json!({ "type": "message", "content": [{ "type": "output_text", "text": "A" }] });
    let responses = vec![
        json!({ "type": "response.output_item.done", "item": item }),
        json!({ "type": "response.completed", "response": { "usage": usage } }),
    ];
    let gemini = vec![json!({
        "candidates": [{ "content": { "parts": [{ "text": "A" }] }, "finishReason": "STOP" }],
        "usageMetadata": { "promptTokenCount": 100, "cachedContentTokenCount": 80, "candidatesTokenCount": 2, "thoughtsTokenCount": 3 },
    })];
    for (protocol, events) in [(Anthropic, anthropic), (Responses, responses), (Gemini, gemini)] {
        let reply = read(protocol, events, false).await.reply.unwrap();
        let Usage { input_tokens, output_tokens, cache_read_tokens, .. } = reply.usage;
        assert_eq!(
            (input_tokens, output_tokens, cache_read_tokens),
            (Some(100), Some(5), Some(80))
        );
        assert_eq!(reply.text(), "A");
    }
}

/// The conversation that is sent after a reply with these events.
async fn sent_back(
    protocol: Protocol,
    events: impl IntoIterator<Item = Value>,
    cut_off: bool,
) -> Result<Value> {
    let first = Response::events(sse(events) + &end(protocol, cut_off, (1, 1)));
    let server =
        crate::Server::start([first, crate::fakes::respond(protocol, reply("", "Ok.", &[]))]).await;
    let agent = crate::agent_on(server.provider().protocol(protocol)).await;
    agent.run("One").await?;
    agent.run("Two").await?;
    let mut body = server.received()[1].json();
    Ok(body[if protocol == Gemini { "contents" } else { "messages" }][1].take())
}

#[tokio::test]
async fn anthropics_thinking_returns_in_order_unless_it_has_no_signature() -> Result<()> {
    let blocks = json!([
        { "type": "thinking", "thinking": "", "signature": "omitted" },
        { "type": "redacted_thinking", "data": "sealed" },
        { "type": "thinking", "thinking": " Hm. ", "signature": "shown" },
        { "type": "text", "text": "Well" },
    ]);
    let cut = json!({ "type": "thinking", "thinking": "And th", "signature": "" });
    let all = blocks.as_array().unwrap().iter().chain([&cut]);
    let events = all.map(|block| json!({ "type": "content_block_start", "content_block": block }));
    assert_eq!(sent_back(Anthropic, events, true).await?["content"], blocks);
    Ok(())
}

#[tokio::test]
async fn geminis_signatures_return_on_their_own_parts() -> Result<()> {
    let parts = json!([
        { "text": "Hm.", "thought": true, "thoughtSignature": "YQ==" },
        { "text": "Grü" },
        { "text": "ße", "thoughtSignature": "Yg==" },
        { "text": "!" },
        { "text": "", "thoughtSignature": "Yw==" },
    ]);
    let event = json!({ "candidates": [{ "content": { "parts": parts } }] });
    assert_eq!(sent_back(Gemini, [event], false).await?["parts"], parts);
    Ok(())
}
