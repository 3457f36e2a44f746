//! Request bodies that use every feature, in each protocol.

use std::io::{Seek, Write};
use std::process::Command;
use std::sync::Arc;

use dsh_core::prelude::*;
use dsh_core::session::{Image, Settings, ToolChoice};
use dsh_providers::Protocol::{self, Anthropic, ChatCompletions, Gemini, Responses};
use dsh_providers::Provider;
use serde_json::Value;

use crate::fakes::{Fake, PROTOCOLS, SEAL, reply};
use crate::requests::echo;

/// Takes a picture.
#[tool]
async fn snap() -> ToolOutput {
    ToolOutput::new(Image::from_bytes("image/png", b"png"))
}

#[derive(serde::Deserialize, JsonSchema)]
struct Score {
    #[schemars(range(max = 5))]
    stars: Option<u8>,
}

/// The last request of a turn with images, reasoning, a failed call and a good one.
async fn body(
    protocol: Protocol,
    edit: impl Fn(&mut Settings) + Send + Sync + 'static,
) -> Result<Value> {
    // OpenAI's own Chat Completions has no reasoning.
    let reasoning = if protocol == ChatCompletions { "" } else { "Hm." };
    let calls = [("c1", "snap", "{}"), ("c2", "echo", "{}")];
    let fake =
        Fake::start(protocol, [reply(reasoning, "Looking.", &calls), reply("", "Done.", &[])])
            .await;
    let provider = Provider::named("openai").protocol(protocol).base_url(&fake.server.url);
    let harness = Harness::builder().plugin(provider).start().await?;
    let agent =
        harness.agent("openai/model").system("Be brief.").tool(snap).tool(echo).settings(edit);
    let prompt = Prompt::new("Look.").and(Image::Url { url: "https://example.com/a.png".into() });
    agent.create().await?.run(prompt).await?;
    Ok(fake.last())
}

fn everything(
    protocol: Protocol,
    choice: ToolChoice,
    effort: &'static str,
) -> impl Fn(&mut Settings) {
    move |settings| {
        // Anthropic's SDK has no temperature, though other servers of its protocol take one.
        (settings.temperature, settings.max_tokens) =
            ((protocol != Anthropic).then_some(0.5), Some(4096));
        (settings.tool_choice, settings.reasoning_effort) =
            (Some(choice.clone()), Some(effort.into()));
        settings.stop.extend((protocol != Responses).then(|| "END".into()));
        settings.output_schema = Some(Arc::new(json!({ "type": "object", "properties": {} })));
    }
}

async fn typed_body(protocol: Protocol) -> Result<Value> {
    let fake = Fake::start(protocol, [reply("", r#"{"stars": 4}"#, &[])]).await;
    let agent = crate::agent_on(fake.server.provider().protocol(protocol)).await;
    assert_eq!(agent.run("Rate it.").typed::<Score>().await?.stars, Some(4));
    Ok(fake.last())
}

#[tokio::test]
#[ignore = "needs the providers' SDKs, in the Python at DSH_TEST_PYTHON"]
async fn bodies_fit_the_types_of_the_official_sdks() -> Result<()> {
    let mut lines = String::new();
    for protocol in PROTOCOLS {
        let budget = if [Anthropic, Gemini].contains(&protocol) { "2048" } else { "high" };
        let cases = [
            (ToolChoice::None, "none"),
            (ToolChoice::Required, "low"),
            (ToolChoice::Tool("snap".into()), budget),
        ];
        let mut bodies = vec![body(protocol, |_| {}).await?, typed_body(protocol).await?];
        for (choice, effort) in cases {
            bodies.push(body(protocol, everything(protocol, choice, effort)).await?);
        }
        lines.extend(
            bodies.iter().map(|body| format!("{}\n", json!([format!("{protocol:?}"), body]))),
        );
    }
    let check = |lines: &str| -> Result<(bool, String)> {
        let mut input = tempfile::tempfile()?;
        input.write_all(lines.as_bytes()).and_then(|()| input.rewind())?;
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/check_bodies.py");
        let ran =
            Command::new(std::env::var("DSH_TEST_PYTHON")?).arg(script).stdin(input).output()?;
        Ok((ran.status.success(), String::from_utf8(ran.stderr)?))
    };
    assert_eq!(check(&lines)?, (true, String::new()));
    for field in ["tool_call_id", "call_id", "tool_use_id", "functionResponse"] {
        let (fits, problems) = check(&lines.replace(&format!("\"{field}\""), "\"misspelt\""))?;
        assert!(!fits && problems.contains("misspelt"), "the check misses `{field}`");
    }
    Ok(())
}

#[tokio::test]
async fn anthropic_gets_cache_marks_and_all_results_first_in_one_message() -> Result<()> {
    let body = body(Anthropic, everything(Anthropic, ToolChoice::Required, "low")).await?;
    let mark = json!({ "type": "ephemeral" });
    assert_eq!([&body["cache_control"], &body["system"][0]["cache_control"]], [&mark; 2]);
    assert_eq!(
        [&body["tool_choice"]["type"], &body["thinking"]["type"], &body["output_config"]["effort"]],
        ["any", "adaptive", "low"]
    );
    let kinds = |at: usize| {
        Value::from_iter(
            body["messages"][at]["content"].as_array().unwrap().iter().map(|it| it["type"].clone()),
        )
    };
    assert_eq!(kinds(1), json!(["thinking", "text", "tool_use", "tool_use"]));
    assert_eq!(kinds(2), json!(["tool_result", "tool_result", "text", "image"]));
    assert_eq!(body["messages"][2]["content"][1]["is_error"], true);

    let stars = json!({ "stars": { "type": ["integer", "null"] } });
    let closed = json!({ "type": "object", "properties": stars, "additionalProperties": false });
    assert_eq!(typed_body(Anthropic).await?["output_config"]["format"]["schema"], closed);
    Ok(())
}

#[tokio::test]
async fn responses_gets_its_items_back_as_they_were_and_stores_nothing() -> Result<()> {
    let sent =
        body(Responses, everything(Responses, ToolChoice::Tool("snap".into()), "low")).await?;
    assert_eq!((&sent["store"], &sent["tool_choice"]["name"]), (&json!(false), &json!("snap")));
    let items = sent["input"].as_array().unwrap();
    let ids = Value::from_iter(items.iter().map(|it| json!([it["id"], it["call_id"]])));
    let expected = json!([
        [null, null],
        ["rs_1", null],
        ["msg_1", null],
        ["fc_2", "c1"],
        ["fc_3", "c2"],
        [null, "c1"],
        [null, "c2"],
        [null, null]
    ]);
    assert_eq!(
        (ids, &items[1]["encrypted_content"], &items[2]["phase"]),
        (expected, &json!(SEAL), &json!("commentary"))
    );
    assert_eq!(items[7]["content"][1]["image_url"], "data:image/png;base64,cG5n");

    let refused = body(Responses, |settings| settings.stop = vec!["END".into()]).await.unwrap_err();
    assert!(refused.to_string().contains("no stop texts"));
    Ok(())
}

#[tokio::test]
async fn gemini_gets_results_by_name_and_a_schema_only_without_tools() -> Result<()> {
    let body = body(Gemini, everything(Gemini, ToolChoice::Required, "low")).await?;
    let signatures = body["contents"][1]["parts"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["thoughtSignature"].clone());
    assert_eq!(Value::from_iter(signatures), json!([null, SEAL, null]));
    let results = &body["contents"][2]["parts"];
    assert_eq!(
        [&results[0]["functionResponse"]["name"], &results[1]["functionResponse"]["name"]],
        ["snap", "echo"]
    );
    assert!(results[1]["functionResponse"]["response"]["error"].is_string());
    assert_eq!(results[3]["inlineData"], json!({ "mimeType": "image/png", "data": "cG5n" }));
    assert!(body["generationConfig"]["responseJsonSchema"].is_null());
    assert!(typed_body(Gemini).await?["generationConfig"]["responseJsonSchema"].is_object());
    Ok(())
}

#[tokio::test]
async fn a_tool_with_a_refused_name_and_schema_is_offered_legally_and_reached() -> Result<()> {
    #[derive(serde::Deserialize, JsonSchema)]
    #[serde(tag = "op")]
    #[schemars(extend("type" = "object", "$schema" = "https://json-schema.org/draft/2020-12/schema"))]
    enum Edit {
        Add { line: String },
        Clear,
    }
    let name = dsh_core::tool::legal_name("notes.edit");
    for protocol in PROTOCOLS {
        let call = reply("", "", &[("c1", &name, r#"{"op":"Add","line":"kelp"}"#)]);
        let fake = Fake::start(protocol, [call, reply("", "Done.", &[])]).await;
        let edit = |edit: Edit| async {
            Ok(if let Edit::Add { line } = edit { line.to_uppercase() } else { String::new() })
        };
        let harness =
            Harness::builder().plugin(fake.server.provider().protocol(protocol)).start().await?;
        harness
            .agent("test/model")
            .tool(Tool::new(&name, "Edits.", edit))
            .create()
            .await?
            .run("Go.")
            .await?;
        let tools = fake.last()["tools"].to_string();
        assert!(
            !tools.contains("$schema") && !tools.contains("oneOf") && tools.contains("Clear"),
            "{tools}"
        );
        assert!(fake.last().to_string().contains("KELP"));
    }
    Ok(())
}
