//! Bodies from outside the project, each beside a JSON file with its right reading.

use std::fs;
use std::path::PathBuf;

use dsh_providers::Protocol::{self, Anthropic, ChatCompletions, Gemini, Responses};
use serde_json::{Value, json};

use crate::Reading;
use crate::server::Response;

/// Reads each body whole, and in pieces down to single bytes. Returns how many there were.
async fn check_folder(folder: &str, protocol: Protocol, more: impl Fn(&Reading, &Value)) -> usize {
    let data =
        std::env::var_os("DSH_TEST_DATA").expect("DSH_TEST_DATA names the test data's folder");
    let paths =
        fs::read_dir(PathBuf::from(data).join(folder)).unwrap().map(|entry| entry.unwrap().path());
    let bodies: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|end| end == "sse")).collect();
    for path in &bodies {
        let right: Value =
            serde_json::from_slice(&fs::read(path.with_extension("json")).unwrap()).unwrap();
        let calls = right["tool_calls"].as_array().unwrap().iter();
        let calls =
            calls.map(|call| json!({ "name": call["name"], "arguments": call["arguments"] }));
        let expected = json!({
            "text": right["text"],
            "reasoning": right["reasoning"],
            "tool_calls": calls.collect::<Vec<_>>(),
            "outcome": right["outcome"],
        });
        for piece in [usize::MAX, 1024, 61, 7, 3, 2, 1] {
            let reading =
                Reading::over(protocol, Response::events(fs::read(path).unwrap()).in_pieces(piece))
                    .await;
            assert_eq!(reading.summary(), expected, "{} in pieces of {piece}", path.display());
            more(&reading, &right);
        }
    }
    bodies.len()
}

#[tokio::test]
#[ignore = "reads outside data from DSH_TEST_DATA"]
async fn quirky_streams_give_their_right_readings() {
    assert!(check_folder("streams", ChatCompletions, |_, _| {}).await >= 14);
}

#[tokio::test]
#[ignore = "reads outside data from DSH_TEST_DATA"]
async fn recorded_replies_give_their_right_readings_with_ids_usage_and_signatures() {
    let details = |reading: &Reading, right: &Value| {
        let Ok(reply) = &reading.reply else { return };
        for (call, right) in reply.tool_calls().zip(right["tool_calls"].as_array().unwrap()) {
            assert!(right["id"].is_null() || right["id"] == call.id.as_str());
        }
        let usage = json!({
            "input_tokens": reply.usage.input_tokens,
            "output_tokens": reply.usage.output_tokens,
            "cache_read_tokens": reply.usage.cache_read_tokens.unwrap_or(0),
            "cache_write_tokens": reply.usage.cache_write_tokens.unwrap_or(0),
            "reasoning_tokens": reply.usage.reasoning_tokens,
        });
        assert_eq!(usage, right["usage"]);
        let logged = serde_json::to_string(&reply.message).unwrap();
        for signature in right["signatures"].as_array().unwrap() {
            assert!(logged.contains(&signature.to_string()));
        }
    };
    for (folder, protocol, count) in [
        ("openai", ChatCompletions, 5),
        ("deepseek", ChatCompletions, 3),
        ("responses", Responses, 4),
        ("anthropic", Anthropic, 4),
        ("gemini", Gemini, 3),
    ] {
        assert!(check_folder(&format!("recorded/{folder}"), protocol, details).await >= count);
    }
}
