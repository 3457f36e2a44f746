//! What single providers refuse, or report in their own way.

use dsh_core::prelude::*;
use dsh_core::session::{Settings, ToolChoice, Usd};
use dsh_providers::Protocol::{Anthropic, Responses};
use dsh_providers::Provider;
use serde_json::Value;

use crate::fakes::{reply, respond, sse};
use crate::requests::echo;
use crate::server::{End, Response, Server};
use crate::{DONE, Reading, agent_on, delta, finish, says};

#[tokio::test]
async fn the_reasoning_of_a_cancelled_reply_returns_in_its_own_field() -> Result<()> {
    let parts = json!({ "content": [{ "type": "thinking", "thinking": [{ "type": "text", "text": "Hm." }] }] });
    for (thought, reasoning) in
        [(json!({ "reasoning": "Hm." }), json!("Hm.")), (parts, Value::Null)]
    {
        let stalled =
            Response::events(delta(thought) + &delta(json!({ "content": "So" }))).then(End::Hang);
        let server = Server::start([stalled, says("Ok.")]).await;
        let agent = agent_on(server.provider()).await;
        let mut run = agent.run("One");
        while !matches!(run.next().await.unwrap(), RunEvent::Text { .. }) {}
        run.cancel();
        agent.run("Two").await?;
        let sent = server.received()[1].json()["messages"][1].take();
        assert_eq!([&sent["reasoning"], &sent["reasoning_content"]], [&reasoning, &Value::Null]);
    }
    Ok(())
}

/// The last request of two prompts, each with room for one step, after a first reply of `first`.
async fn second_request(
    name: &str,
    path: &str,
    first: Response,
    edit: fn(&mut Settings),
) -> Result<Value> {
    let server = Server::start([first, Response::status(400, "")]).await;
    let provider = Provider::named(name).base_url(format!("{}{path}", server.url));
    let harness = Harness::builder().plugin(provider).start().await?;
    let agent =
        harness.agent(format!("{name}/model")).tool(echo).settings(edit).limits(|it| it.steps = 1);
    let agent = agent.create().await?;
    agent.run("One").await?;
    agent.run("Two").await.unwrap_err();
    Ok(server.received()[1].json())
}

#[tokio::test]
async fn mistral_gets_no_user_message_right_after_a_result() -> Result<()> {
    let call =
        respond(dsh_providers::Protocol::ChatCompletions, reply("", "", &[("c1", "echo", "{}")]));
    let sent = second_request("mistral", "", call, |_| {}).await?;
    let roles = Vec::from_iter(sent["messages"].as_array().unwrap().iter().map(|it| &it["role"]));
    assert_eq!(roles, ["user", "assistant", "tool", "assistant", "user"]);
    Ok(())
}

#[tokio::test]
async fn defaults_give_way_to_the_settings_that_they_would_break() -> Result<()> {
    let sent =
        second_request("deepseek", "", says("A"), |it| it.tool_choice = Some(ToolChoice::Required))
            .await?;
    assert_eq!([&sent["tool_choice"], &sent["thinking"]["type"]], ["required", "disabled"]);
    let first = respond(Anthropic, reply("", "A", &[]));
    let sent =
        second_request("anthropic", "", first, |it| it.reasoning_effort = Some("32000".into()))
            .await?;
    assert_eq!([&sent["thinking"]["budget_tokens"], &sent["max_tokens"]], [32_000, 48_000]);
    Ok(())
}

#[tokio::test]
async fn reasoning_that_would_be_refused_stays_behind() -> Result<()> {
    let detail = json!({ "type": "reasoning.text", "format": "anthropic-claude-v1", "text": "Hm", "signature": null });
    let cut =
        delta(json!({ "content": "So", "reasoning_details": [detail] })) + &finish("length") + DONE;
    let sent = second_request("openrouter", "", Response::events(cut), |_| {}).await?;
    assert_eq!(sent["messages"][1], json!({ "role": "assistant", "content": "So" }));

    let blank = respond(Responses, reply("Hm.", " ", &[("c1", "echo", "{}")]));
    let sent = second_request("openai", "/responses", blank, |_| {}).await?;
    assert_eq!(
        sent["input"][1],
        json!({ "type": "function_call", "call_id": "c1", "name": "echo", "arguments": "{}" })
    );
    Ok(())
}

#[tokio::test]
async fn a_reported_cost_is_whole_or_is_not_used() {
    let upstream = json!({ "upstream_inference_cost": 0.3 });
    for (usage, cost) in [
        (json!({ "cost": 0.015, "is_byok": false, "cost_details": upstream }), Some(0.015)),
        (json!({ "cost": 0.015, "is_byok": true, "cost_details": upstream }), Some(0.315)),
        (json!({ "cost": 0.015, "is_byok": true }), None),
        (json!({ "cost": 1500 }), None),
    ] {
        let body = delta(json!({ "content": "A" })) + &sse([json!({ "usage": usage })]) + DONE;
        assert_eq!(
            Reading::of(Response::events(body)).await.reply.unwrap().usage.cost,
            cost.map(Usd::from)
        );
    }
}
