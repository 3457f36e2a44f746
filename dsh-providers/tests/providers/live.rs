//! Against a real model server.

use dsh_core::compaction::Compaction;
use dsh_core::prelude::*;
use dsh_core::session::import::Chat;
use dsh_core::session::{ErrorCode, LogEvent};
use dsh_providers::{Protocol, Provider};

async fn agent_from(chat: Chat) -> Result<Agent> {
    let provider = Provider::compatible("local", std::env::var("LOCAL_MODEL_BASE_URL")?);
    let harness = Harness::builder().plugin(provider).start().await?;
    let agent = harness.agent(format!("local/{}", std::env::var("LOCAL_MODEL_NAME")?));
    let agent = agent.settings(|settings| settings.max_tokens = Some(64));
    Ok(agent.chat(chat).plugin(Compaction::new()).create().await?)
}

#[tokio::test]
#[ignore = "needs a model server at LOCAL_MODEL_BASE_URL"]
async fn a_server_takes_an_imported_chat_with_a_call_and_summarises_it() -> Result<()> {
    let call = json!({ "id": "c1", "function": { "name": "read", "arguments": "{}" } });
    let chat = json!([
        { "role": "user", "content": "Tell me of kelp. ".repeat(150) },
        { "role": "assistant", "tool_calls": [call] },
        { "role": "tool", "tool_call_id": "c1", "content": "Kelp is a seaweed." },
        { "role": "assistant", "content": "Kelp is a seaweed." },
    ]);
    let agent = agent_from(Chat::from_openai(&chat.to_string())?).await?;
    assert!(Compaction::new().compact(&agent.local().ok_or("not local")?).await?);
    let history = agent.history().await?;
    assert_eq!(history.len(), 2);
    assert!(history.get(0).unwrap().text().starts_with("<compacted-summary>"));
    assert!(!agent.run("What is kelp?").await?.text().is_empty());
    Ok(())
}

#[tokio::test]
#[ignore = "needs a model server at LOCAL_MODEL_BASE_URL"]
async fn a_session_goes_on_after_a_server_refuses_a_prompt_as_too_long() -> Result<()> {
    let agent = agent_from(Chat::default()).await?;
    assert!(agent.run("Kelp grows quickly. ".repeat(10_000)).await.is_err());
    assert!(agent.log().await?.records().any(|record| matches!(
        &record.event,
        LogEvent::RequestError(error) if error.failure.code == ErrorCode::ContextWindowExceeded
    )));
    assert!(!agent.run("What is kelp?").await?.text().is_empty());
    assert!(agent.history().await?.get(0).unwrap().text().contains("bytes pruned"));
    Ok(())
}

/// Get the current weather in a city.
#[tool]
async fn get_weather(city: String) -> String {
    format!("18 degrees and clear in {city}")
}

#[tokio::test]
#[ignore = "needs a model server at LOCAL_MODEL_BASE_URL"]
async fn a_turn_with_a_tool_runs_over_each_protocol_of_the_server() -> Result<()> {
    for protocol in [Protocol::ChatCompletions, Protocol::Responses, Protocol::Anthropic] {
        let provider =
            Provider::new("local", protocol).base_url(std::env::var("LOCAL_MODEL_BASE_URL")?);
        let harness = Harness::builder().plugin(provider).start().await?;
        let agent = || {
            harness
                .agent("local/model")
                .settings(|it| (it.max_tokens, it.temperature) = (Some(64), Some(0.0)))
        };
        let with_tool =
            agent().tool(get_weather).limits(|limits| limits.steps = 2).create().await?;
        let outcome =
            with_tool.run("What is the weather in Paris? Use the get_weather tool.").await?;
        let history = with_tool.history().await?;
        let result = history.iter().find_map(|message| message.tool_result());
        assert_eq!(
            result.map(|it| it.text()).as_deref(),
            Some("18 degrees and clear in Paris"),
            "{history:?}"
        );
        assert!(
            outcome.steps == 2 && outcome.usage.input_tokens > Some(100),
            "{protocol:?}: {outcome:?}"
        );
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a model server at LOCAL_MODEL_BASE_URL"]
async fn a_server_holds_its_model_to_a_schema() -> Result<()> {
    let agent = agent_from(Chat::default()).await?;
    agent.run("Is kelp a seaweed?").typed::<bool>().repairs(0).await?;
    assert!(agent.history().await?.last().unwrap().text().contains("\"value\""));
    Ok(())
}
