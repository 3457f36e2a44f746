//! Requests that are made from the OpenAPI document, and ones that break it.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::*;

const TEXTS: [&str; 14] = [
    "",
    " ",
    "Hi",
    "pay {}",
    "helper",
    "scripted/model",
    "a/",
    "/help",
    "\0",
    "../..",
    "é😀\u{202e}",
    "%",
    "iVBORw==",
    "1-a",
];

fn anything() -> BoxedStrategy<Value> {
    let deep = (0..110).fold(json!(1), |inner, _| json!([inner]));
    select(vec![
        json!(null),
        json!(-1),
        json!(1e300),
        json!(true),
        json!([null]),
        json!({ "$serde_json::private::RawValue": 1 }),
        json!("x".repeat(5000)),
        deep,
    ])
    .boxed()
}

/// Nine in ten of its parts fit `schema`.
fn value_for(schema: &Value) -> BoxedStrategy<Value> {
    let kind = schema["type"].get(0).unwrap_or(&schema["type"]).as_str();
    let fitting = match kind {
        _ if let Some(all) = schema["oneOf"].as_array() => {
            proptest::strategy::Union::new(all.iter().map(value_for)).boxed()
        }
        _ if let Some(only) = schema.get("const") => Just(only.clone()).boxed(),
        Some("string") => select(&TEXTS[..]).prop_map(Value::from).boxed(),
        Some("integer") => {
            prop_oneof![4 => 0..30_u64, 1 => select(&[u64::MAX, 1 << 63, 1 << 32][..])]
                .prop_map(Value::from)
                .boxed()
        }
        Some("boolean") => any::<bool>().prop_map(Value::from).boxed(),
        Some("array") => {
            prop::collection::vec(value_for(&schema["items"]), 0..2).prop_map(Value::from).boxed()
        }
        Some("object") => {
            let fields = schema["properties"].as_object().into_iter().flatten();
            let fields = fields
                .map(|(name, it)| prop::option::weighted(0.7, (Just(name.clone()), value_for(it))));
            Vec::from_iter(fields).prop_map(|all| all.into_iter().flatten().collect()).boxed()
        }
        _ => anything(),
    };
    prop_oneof![9 => fitting, 1 => anything()].boxed()
}

#[tokio::test]
async fn no_request_gets_a_server_error_and_each_answer_fits_the_document() -> Result<()> {
    let app =
        App::of(harness(Server::new(["helper"]).models(["*"])).plugin(dsh_core::plugins::commands))
            .await;
    let mut runner = TestRunner::deterministic();
    let mut sample = |schema: &Value| value_for(schema).new_tree(&mut runner).unwrap().current();
    let escaped = |it: &Value| {
        String::from_iter(
            it.as_str()
                .map_or_else(|| it.to_string(), String::from)
                .bytes()
                .map(|it| format!("%{it:02X}")),
        )
    };
    for (method, template, operation) in app.operations().await {
        let validators = ["200", "default"].map(|status| {
            match &operation["responses"][status]["content"]["application/json"]["schema"] {
                schema if schema["$ref"].is_string() => {
                    Some(jsonschema::validator_for(&json!({ "required": ["error"] })).unwrap())
                }
                schema => jsonschema::validator_for(schema).ok(),
            }
        });
        // The token's caller is an operator, and so gets into every route.
        let caller = if template == "/owner" { app.clone() } else { app.by("") };
        let agent = app.harness.preset("helper").create().await?;
        agent.run(r#"subagent {"prompt":"Hi"}"#).await?;
        let ask = agent.run("pay {}").await?.asks[0].id.clone();
        for round in 0..60 {
            let (mut path, mut query, mut headers) = (template.clone(), String::new(), Vec::new());
            for parameter in operation["parameters"].as_array().unwrap() {
                let (name, value) =
                    (parameter["name"].as_str().unwrap(), escaped(&sample(&parameter["schema"])));
                let real =
                    [("id", agent.id().as_str()), ("ask", ask.as_str()), ("name", "agent-1")]
                        .into_iter()
                        .find(|it| it.0 == name);
                match parameter["in"].as_str().unwrap() {
                    "path" => {
                        path = path.replace(
                            &format!("{{{name}}}"),
                            real.filter(|_| round % 8 > 0).map_or(&format!("0{value}"), |it| it.1),
                        )
                    }
                    "query" if round % 3 > 0 => query += &format!("{name}={value}&"),
                    "header" if round % 3 > 0 => headers.push((name, value)),
                    _ => {}
                }
            }
            let body = sample(&operation["requestBody"]["content"]["application/json"]["schema"]);
            let request = caller.request(method.clone(), &format!("/api{path}?{query}"));
            let request = if caller.user.is_empty() { request.bearer_auth(TOKEN) } else { request };
            let response = headers
                .into_iter()
                .fold(request, |it, (name, value)| it.header(name, value))
                .body(body.to_string())
                .send()
                .await?;
            let (status, case) = (
                response.status(),
                format!("{method} {path:.200}?{query:.200} {:.200}", body.to_string()),
            );
            assert!(!status.is_server_error(), "{case}: {status}");
            if let Some(validator) = &validators[usize::from(status != 200)] {
                let answer = serde_json::from_slice(&response.bytes().await?)
                    .map_err(|error| format!("{case}: {status}, {error}"))?;
                assert!(validator.is_valid(&answer), "{case}: {answer}");
            }
        }
    }
    Ok(())
}
