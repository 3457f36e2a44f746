//! What the server is sent.

use dsh_core::prelude::*;
use dsh_core::session::Image;
use dsh_providers::Provider;
use serde_json::Value;

use crate::server::{Response, Server};
use crate::{DONE, KEY, agent_on, delta, finish, says};

/// Repeats the text.
#[tool]
pub async fn echo(text: String) -> String {
    text
}

fn calls(first: Value, calls: &[(&str, &str, &str)]) -> Response {
    let calls = calls.iter().enumerate().map(|(index, (id, name, arguments))| {
        json!({ "index": index, "id": id, "function": { "name": name, "arguments": arguments } })
    });
    let calls = delta(json!({ "tool_calls": calls.collect::<Vec<_>>() }));
    Response::events(delta(first) + &calls + &finish("tool_calls") + DONE)
}

fn wire_call(id: &str, name: &str, arguments: &str) -> Value {
    json!({ "type": "function", "id": id, "function": { "name": name, "arguments": arguments } })
}

#[tokio::test]
async fn a_turn_with_a_tool_sends_the_whole_conversation_on_one_connection() {
    let first = calls(json!({ "content": "Echoing." }), &[("c1", "echo", r#"{"text": "hi"}"#)]);
    let server = Server::start([first, says("Done.")]).await;
    let harness = Harness::builder().plugin(server.provider()).start().await.unwrap();
    let agent =
        harness.agent("test/org/model").system("Be brief.").tool(echo).settings(|settings| {
            (settings.temperature, settings.max_tokens) = (Some(0.7), Some(99));
            settings.stop = vec!["END".into()];
        });
    agent.create().await.unwrap().run("Say hi.").await.unwrap();

    let [first, second] = &server.received()[..] else { panic!("there are two requests") };
    assert!(second.head.starts_with("POST /v1/chat/completions HTTP/1.1\r\n"));
    assert!(second.head.contains(&format!("authorization: Bearer {KEY}\r\n")));
    assert_eq!(first.connection, second.connection);
    let function = json!({
        "name": "echo",
        "description": "Repeats the text.",
        "parameters": echo().schema().parameters,
    });
    let call = wire_call("c1", "echo", r#"{"text": "hi"}"#);
    let expected = json!({
        "model": "org/model",
        "stream": true,
        "stream_options": { "include_usage": true },
        "temperature": 0.7,
        "max_tokens": 99,
        "stop": ["END"],
        "tools": [{ "type": "function", "function": function }],
        "messages": [
            { "role": "system", "content": "Be brief." },
            { "role": "user", "content": "Say hi." },
            { "role": "assistant", "content": "Echoing.", "tool_calls": [call] },
            { "role": "tool", "tool_call_id": "c1", "content": "hi" },
        ],
    });
    assert_eq!(second.json(), expected);
}

#[tokio::test]
async fn each_request_begins_with_the_bytes_of_the_one_before_however_long() {
    let long = "é\"".repeat(15_000);
    let server = Server::start((0..8).map(|_| says(&long))).await;
    let agent = agent_on(server.provider()).await;
    for turn in 0..8 {
        agent.run(format!("Turn {turn}")).await.unwrap();
    }
    let received = server.received();
    for pair in received.windows(2) {
        assert!(pair[1].body.starts_with(pair[0].body.strip_suffix("]}").unwrap()));
    }
    let messages = received[7].json()["messages"].take();
    assert_eq!((messages.as_array().unwrap().len(), &messages[13]["content"]), (15, &json!(long)));
}

#[tokio::test]
async fn no_request_holds_a_malformed_call_or_an_empty_message() {
    let only_reasoning = Response::events(delta(json!({ "reasoning_content": "Hm." })) + DONE);
    let bad = calls(
        json!({}),
        &[("a", "echo", "{oops"), ("a", "no.such", ""), ("", "echo", r#"{"text":""}"#)],
    );
    let server = Server::start([only_reasoning, bad, says("Done.")]).await;
    let harness = Harness::builder().plugin(server.provider()).start().await.unwrap();
    let agent = harness.agent("test/model").tool(echo).create().await.unwrap();
    agent.run("One").await.unwrap();
    agent.run("Two").await.unwrap();

    let body = server.received()[2].json();
    let [one, two, reply, results @ ..] = &body["messages"].as_array().unwrap()[..] else {
        panic!()
    };
    assert_eq!([&one["content"], &two["content"]], ["One", "Two"]);
    let sent = [
        wire_call("a", "echo", "{}"),
        wire_call("dsh000000", "unknown_tool", "{}"),
        wire_call("dsh000001", "echo", r#"{"text":""}"#),
    ];
    assert_eq!(*reply, json!({ "role": "assistant", "content": null, "tool_calls": sent }));
    let ids: Vec<_> = results.iter().map(|result| &result["tool_call_id"]).collect();
    assert_eq!(ids, ["a", "dsh000000", "dsh000001"]);
    assert!(results[0]["content"].as_str().unwrap().starts_with("Error: Invalid arguments"));
    assert_eq!(results[2]["content"], "(no output)");
}

#[tokio::test]
async fn a_tools_images_follow_the_last_result_of_their_reply() {
    let picture = || Image::from_bytes("image/png", b"png");
    let draw =
        Tool::new("draw", "Draws.", move |_: NoArgs| async move { Ok(ToolOutput::new(picture())) });
    let first = calls(json!({}), &[("a", "draw", ""), ("b", "echo", r#"{"text":"x"}"#)]);
    let server = Server::start([first, says("Done.")]).await;
    let harness = Harness::builder().plugin(server.provider()).start().await.unwrap();
    let agent = harness.agent("test/model").tool(draw).tool(echo).create().await.unwrap();
    agent.run(Prompt::new("Like this:").and(picture())).await.unwrap();

    let messages = server.received()[1].json()["messages"].take();
    let with_picture = |text: &str| {
        let image =
            json!({ "type": "image_url", "image_url": { "url": "data:image/png;base64,cG5n" } });
        json!({ "role": "user", "content": [{ "type": "text", "text": text }, image] })
    };
    assert_eq!(messages[0], with_picture("Like this:"));
    assert_eq!([&messages[2]["content"], &messages[3]["content"]], ["(the image follows)", "x"]);
    assert_eq!(messages[4], with_picture("The output of the call a:"));
}

#[tokio::test]
async fn reasoning_returns_in_its_own_form_and_only_to_the_model_that_made_it() {
    let detail = |fields: Value| {
        let mut detail = json!({ "type": "reasoning.text", "index": 0 });
        detail.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        detail
    };
    let signed = Response::events(
        delta(
            json!({ "reasoning": "H", "reasoning_details": [detail(json!({ "text": "H", "signature": "" }))] }),
        ) + &delta(
            json!({ "reasoning": "m", "reasoning_details": [detail(json!({ "text": "m" }))] }),
        ) + &delta(
            json!({ "content": "Yes", "reasoning_details": [detail(json!({ "signature": "S=" }))] }),
        ) + DONE,
    );
    let server = Server::start([signed, says("Same."), says("Other.")]).await;
    let harness = Harness::builder().plugin(server.provider()).start().await.unwrap();
    for model in ["test/a", "test/a", "test/b"] {
        let agent = harness.agent(model).open("chat").await.unwrap();
        agent.run("Well?").await.unwrap();
        agent.dispose().await.unwrap();
    }
    let details = [detail(json!({ "text": "Hm", "signature": "S=" }))];
    let own = json!({ "role": "assistant", "content": "Yes", "reasoning": "Hm", "reasoning_details": details });
    assert_eq!(server.received()[1].json()["messages"][1], own);
    assert_eq!(
        server.received()[2].json()["messages"][1],
        json!({ "role": "assistant", "content": "Yes" })
    );
}

#[tokio::test]
async fn deepseek_and_openai_each_get_their_own_dialect() {
    let thought =
        Response::events(delta(json!({ "reasoning_content": "Hm.", "content": "B" })) + DONE);
    let server = Server::start([says("A"), thought, says("C")]).await;
    let harness = Harness::builder()
        .plugin(Provider::named("openai").base_url(&server.url).api_key(KEY))
        .plugin(
            Provider::named("deepseek")
                .base_url(format!("{}/chat/completions/", server.url))
                .api_key(KEY),
        );
    let harness = harness.start().await.unwrap();
    for model in ["openai/gpt", "deepseek/flash", "deepseek/flash"] {
        let agent = harness.agent(model).settings(|settings| {
            (settings.max_tokens, settings.reasoning_effort) = (Some(5), Some("none".into()));
        });
        let agent = agent.open("chat").await.unwrap();
        agent.run("Well?").await.unwrap();
        agent.dispose().await.unwrap();
    }
    let [openai, _, deepseek] = &server.received()[..] else { panic!("there are three requests") };
    assert!(deepseek.head.starts_with("POST /v1/chat/completions "));
    let fields = ["max_completion_tokens", "max_tokens", "reasoning_effort", "thinking"];
    let pick = |body: Value| Value::from_iter(fields.map(|field| body[field].clone()));
    assert_eq!(pick(openai.json()), json!([5, null, "none", null]));
    assert_eq!(pick(deepseek.json()), json!([null, 5, null, { "type": "disabled" }]));
    let messages = deepseek.json()["messages"].take();
    assert_eq!([&messages[1]["reasoning_content"], &messages[3]["reasoning_content"]], ["", "Hm."]);
}
