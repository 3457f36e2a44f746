//! Defining tools, and what the model is told of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use dsh_core::prelude::*;
use dsh_core::testing::call;
use serde::Deserialize;
use serde_json::Value;

use super::support::*;

fn object(properties: Value, required: &[&str]) -> Value {
    json!({
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": false,
    })
}

async fn refusal(tool: Tool) -> String {
    Harness::builder()
        .start()
        .await
        .unwrap()
        .agent("a/b")
        .tool(tool)
        .create()
        .await
        .unwrap_err()
        .to_string()
}

#[test]
fn doc_comments_describe_the_tool_and_its_arguments() {
    /// Finds books.
    ///
    /// - by title
    ///   or author
    #[tool]
    async fn find(
        /// What to
        /// look for.
        query: String,
        exact: Option<bool>,
        _call: Call,
    ) -> String {
        format!("{query}{exact:?}")
    }
    let properties = json!({
        "query": { "type": "string", "description": "What to\nlook for." },
        "exact": { "type": ["boolean", "null"] },
    });
    let expected = json!({
        "name": "find",
        "description": "Finds books.\n\n- by title\n  or author",
        "parameters": object(properties, &["query"]),
    });
    assert_eq!(json!(find().schema()), expected);
}

#[tokio::test]
async fn nested_types_are_written_in_place_and_errors_give_their_path() {
    #[derive(Debug, Deserialize, JsonSchema)]
    #[serde(rename_all = "lowercase")]
    enum Size {
        Small,
        Large,
    }
    #[derive(Deserialize, JsonSchema)]
    struct Item {
        /// How big.
        size: Size,
    }
    /// Orders.
    #[tool]
    async fn order(items: Vec<Item>) -> String {
        format!("{:?}", items[0].size)
    }
    let size = json!({ "type": "string", "enum": ["small", "large"], "description": "How big." });
    let item = json!({ "type": "object", "properties": { "size": size }, "required": ["size"] });
    let expected = object(json!({ "items": { "type": "array", "items": item } }), &["items"]);
    assert_eq!(order().schema().parameters, expected);

    let sized = |size| json!({ "items": [{ "size": size }] });
    let answers = run_tool(order(), call("order", sized("large")).call("order", sized("xl"))).await;
    let problem = "`items[0].size`: unknown variant `xl`, expected `small` or `large`";
    assert_eq!(answers, [ok("Large"), invalid(problem)]);
}

#[test]
fn a_recursive_type_refers_to_its_definition() {
    #[derive(Deserialize, JsonSchema)]
    struct Tree {
        kids: Vec<Tree>,
    }
    /// Counts.
    #[tool]
    async fn count(tree: Tree) -> usize {
        tree.kids.len()
    }
    let kids = json!({ "type": "array", "items": { "$ref": "#/$defs/Tree" } });
    let tree = json!({ "type": "object", "properties": { "kids": kids }, "required": ["kids"] });
    let mut expected = object(json!({ "tree": tree }), &["tree"]);
    expected["$defs"] = json!({ "Tree": tree });
    assert_eq!(count().schema().parameters, expected);
}

#[test]
fn an_argument_of_any_type_has_an_object_for_its_schema() {
    /// Echoes.
    #[tool]
    async fn echo(value: Value) -> Value {
        value
    }
    assert_eq!(echo().schema().parameters, object(json!({ "value": {} }), &[]));
}

#[tokio::test]
async fn the_users_names_never_clash_with_ours() {
    #[derive(Deserialize, JsonSchema)]
    struct State(String);
    /// Joins.
    #[tool]
    async fn r#match(r#type: State, r#match: String, mut call: String) -> String {
        call.push_str(&r#match);
        r#type.0 + &call
    }
    /// Has the name of one of the macro's variables.
    #[tool]
    fn arguments(schema: bool, value_0: bool) -> bool {
        schema && value_0
    }
    let text = json!({ "type": "string" });
    let properties = json!({ "type": text, "match": text, "call": text });
    assert_eq!(r#match().schema().parameters, object(properties, &["type", "match", "call"]));
    let calls = call("match", json!({ "type": "a", "call": "b", "match": "c" }))
        .call("arguments", json!({ "schema": true, "value_0": true }));
    let rig = Rig::new(calls, |agent| agent.tool(r#match).tool(arguments)).await;
    assert_eq!(rig.run().await, [ok("abc"), ok("true")]);
}

#[tokio::test]
async fn a_function_that_is_not_async_runs_off_the_executors_thread() {
    /// Names its thread.
    #[tool]
    fn thread() -> String {
        format!("{:?}", std::thread::current().id())
    }
    let (code, name) = run_tool(thread(), call("thread", "")).await.remove(0);
    assert_eq!(code, None);
    assert_ne!(name, format!("{:?}", std::thread::current().id()));
}

#[tokio::test(start_paused = true)]
async fn options_name_the_tool_and_set_how_it_runs() {
    /// Hangs.
    #[tool(name = "slow-read", read_only, timeout = ms(7), crate = dsh_core)]
    async fn slow() {
        std::future::pending().await
    }
    /// Waits.
    #[tool(parallel)]
    async fn wait(call: Call) -> bool {
        tokio::time::sleep(ms(5)).await;
        call.is_read_only()
    }
    let trace = Trace::new();
    let rig = Rig::new(call("slow-read", "").call("wait", ""), |a| a.tool(slow).tool(wait)).await;
    let answers = rig.run().await;
    assert_eq!(answers[0].0, Some(dsh_core::session::ErrorCode::ToolTimeout));
    assert_eq!((&answers[1], trace.now()), (&ok("false"), 7));
}

#[tokio::test]
async fn a_closure_shares_its_state_between_calls() {
    let count = Arc::new(AtomicU32::new(0));
    let next =
        Tool::new("next", "", move |_: NoArgs| async move { Ok(count.fetch_add(1, SeqCst)) });
    let closed = json!({ "type": "object", "properties": {}, "additionalProperties": false });
    assert_eq!(next.schema().parameters, closed);
    assert_eq!(run_tool(next, call("next", "{}").call("next", " ")).await, [ok("0"), ok("1")]);
}

#[tokio::test]
async fn a_closure_refuses_a_misspelt_argument_unless_it_takes_a_map() {
    let plain = Tool::new("t", "", |_: NoArgs| async { Ok("ran") });
    let refused = invalid("there is no argument `dry_run`");
    assert_eq!(run_tool(plain, call("t", r#"{"dry_run":true}"#)).await, [refused]);
    let map = |given: std::collections::BTreeMap<String, bool>| async move { Ok(given.len()) };
    assert_eq!(
        run_tool(Tool::new("t", "", map), call("t", r#"{"dry_run":true}"#)).await,
        [ok("1")]
    );
}

#[tokio::test]
async fn a_misspelt_field_is_refused_at_any_depth_and_an_alias_is_not() {
    #[derive(serde::Deserialize, JsonSchema)]
    struct Order {
        #[serde(alias = "trial")]
        dry_run: Option<bool>,
    }
    /// Orders.
    #[tool]
    async fn place(order: Option<Order>) -> Option<bool> {
        order?.dry_run
    }
    let calls =
        call("place", r#"{"order":{"dryRun":true}}"#).call("place", r#"{"order":{"trial":true}}"#);
    assert_eq!(
        run_tool(place(), calls).await,
        [invalid("there is no argument `order.dryRun`"), ok("true")]
    );
}

fn from_schema(schema: Value) -> Tool {
    Tool::from_schema("echo", "", schema, |arguments: Value| async { Ok(arguments) })
}

#[tokio::test]
async fn a_run_time_schema_is_sent_as_it_is_and_checks_the_arguments() {
    let mut schema = object(json!({ "n": { "$ref": "#/$defs/n" } }), &["n"]);
    schema["$defs"] = json!({ "n": { "type": "integer" } });
    let tool = from_schema(schema.clone());
    assert_eq!(tool.schema().parameters, schema);
    let calls = call("echo", r#"{"n":1}"#).call("echo", r#"{"n":"1"}"#).call("echo", "{}");
    let expected = [
        ok(r#"{"n":1}"#),
        invalid("at `/n`: value is not of type \"integer\""),
        invalid("at ``: \"n\" is a required property"),
    ];
    assert_eq!(run_tool(tool, calls).await, expected);
}

#[tokio::test]
async fn an_invalid_schema_or_one_that_points_outside_is_refused_without_a_fetch() {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "{}").unwrap();
    for property in [
        json!({ "type": "whole number" }),
        json!({ "$ref": "#/$defs/missing" }),
        json!({ "$ref": format!("http://{}/n.json", server.local_addr().unwrap()) }),
        json!({ "$ref": format!("file://{}", file.path().display()) }),
    ] {
        let why = refusal(from_schema(object(json!({ "n": property }), &[]))).await;
        assert!(why.starts_with("the tool \"echo\" can't be used: its schema is invalid"), "{why}");
    }
    assert_eq!(server.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[tokio::test]
async fn a_tool_that_providers_would_refuse_is_refused_when_it_is_registered() {
    /// Adds.
    #[tool]
    async fn pair((a, b): (u8, u8)) -> u8 {
        a + b
    }
    for name in ["", "a b", "1st", "é", &"a".repeat(65)] {
        assert!(refusal(constant(name, "")).await.contains("name it with 1 to 64"), "{name}");
    }
    let bare = Tool::new("bare", "", |text: String| async { Ok(text) });
    assert!(refusal(bare).await.contains("its arguments must be a struct"));
    assert!(refusal(pair()).await.ends_with("give each argument a plain name, not a pattern"));
}
