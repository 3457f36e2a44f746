//! Sessions that start from a conversation held elsewhere.

use dsh_core::prelude::*;
use dsh_core::session::import::{Chat, deepseek_harness};
use dsh_core::testing::{ScriptedModel, assert_logged, call, say};
use serde_json::Value;

use crate::support::*;

#[tokio::test]
async fn a_session_starts_from_a_chat_with_nothing_run_and_only_once() -> Result<()> {
    let chat = json!([
        { "role": "user", "content": "Go" },
        { "role": "assistant", "tool_calls": [{ "id": "dsh000001", "function": { "name": "noop" } }] },
        { "role": "tool", "tool_call_id": "dsh000001", "content": "long ago" },
    ]);
    let chat = Chat::from_openai(&chat.to_string())?;
    let model = ScriptedModel::new([call("noop", "{}"), say("Done.")]);
    let harness = start(&model).await?;
    let open = || harness.agent(MODEL).tool(noop).chat(chat.clone()).open("a");
    open().await?.dispose().await?;
    assert_eq!((harness.read_session("a").await?.history().len(), model.requests().len()), (3, 0));

    let agent = open().await?;
    agent.run("Again").await?;
    let expected = ["Go", "noop()", "-> long ago", "Again", "noop()", "-> done", "Done."];
    assert_eq!(transcript(&agent).await?, expected);
    let history = agent.history().await?;
    let ids: Vec<_> = history
        .iter()
        .flat_map(|message| message.tool_calls())
        .map(|call| call.id.as_str())
        .collect();
    assert_eq!(ids, ["dsh000001", "dsh000002"]);
    assert_logged(&harness, &model).await;
    Ok(())
}

/// Roles and blocks, without what two right readings may differ in.
fn essentials(message: &Value) -> Value {
    fn block(it: &Value) -> Value {
        let nested: Vec<_> = it["content"].as_array().into_iter().flatten().map(block).collect();
        let fields =
            ["type", "text", "id", "name", "arguments", "toolCallId"].map(|field| &it[field]);
        json!([fields, it["isError"] == true, nested])
    }
    json!([
        message["role"],
        message["content"].as_array().into_iter().flatten().map(block).collect::<Vec<_>>()
    ])
}

#[tokio::test]
#[ignore = "reads outside data from DSH_TEST_DATA"]
async fn every_deepseek_harness_log_derives_its_messages_and_can_be_continued() -> Result<()> {
    let logs = std::path::PathBuf::from(std::env::var("DSH_TEST_DATA")?).join("upstream-logs");
    let (model, folder) = (echo(), tempfile::tempdir()?);
    let harness =
        Harness::builder().plugin(model.clone()).store(jsonl_store(folder.path())).start().await?;
    for entry in std::fs::read_dir(logs)? {
        let path = entry?.path();
        let Some(name) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jsonl"))
        else {
            continue;
        };
        let log = deepseek_harness(&std::fs::read(&path)?, name.parse()?)
            .map_err(|error| format!("{name}: {error}"))?;
        harness.import_session(&log, Some("ada".into())).await?;

        let agent = harness.agent(MODEL).owner("ada").open(name).await?;
        let expected: Vec<Value> =
            serde_json::from_slice(&std::fs::read(path.with_extension("messages.json"))?)?;
        let derived: Vec<Value> =
            serde_json::from_value(serde_json::to_value(agent.history().await?)?)?;
        assert_eq!(
            derived.iter().map(essentials).collect::<Vec<_>>(),
            expected.iter().map(essentials).collect::<Vec<_>>(),
            "{name}"
        );
        assert_eq!(agent.run("more").await?.text(), "re: more");
    }
    assert!(model.requests().len() >= 27);
    assert_logged(&harness, &model).await;
    Ok(())
}
