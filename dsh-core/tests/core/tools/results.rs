//! What becomes of a call's arguments and its return value.

use std::collections::BTreeMap;

use dsh_core::prelude::*;
use dsh_core::session::ErrorCode::*;
use dsh_core::session::{Block, Failure};
use dsh_core::testing::call;

use super::support::*;

#[tokio::test]
async fn plain_values_and_any_kind_of_error_are_rendered() {
    #[derive(serde::Serialize)]
    struct Point {
        y: f32,
        x: u8,
    }
    /// Plain.
    #[tool]
    async fn point() -> Point {
        Point { y: 0.1, x: 1 }
    }
    /// Ours.
    #[tool]
    async fn quote() -> Result<String> {
        Ok("a \"b\"\n".into())
    }
    /// A standard error.
    #[tool]
    fn io() -> std::io::Result<u8> {
        Err(std::io::Error::other("disk"))
    }
    /// Text for an error.
    #[tool]
    async fn text() -> Result<u8, String> {
        Err("no".into())
    }
    /// An error with a code.
    #[tool]
    async fn coded() -> Result<u8, Failure> {
        Err(Failure::new(Quota, "spent"))
    }
    let calls =
        call("point", "").call("quote", "").call("io", "").call("text", "").call("coded", "");
    let rig = Rig::new(calls, |agent| agent.tools([point, quote, io, text, coded])).await;
    let expected = [
        ok(r#"{"y":0.1,"x":1}"#),
        ok("a \"b\"\n"),
        error(ToolFailed, "disk"),
        error(ToolFailed, "no"),
        error(Quota, "spent"),
    ];
    assert_eq!(rig.run().await, expected);
}

#[tokio::test]
async fn bad_arguments_are_explained() {
    /// Doubles.
    #[tool]
    async fn double(n: u8, times: Option<u8>) -> u8 {
        n * times.unwrap_or(2)
    }
    let arguments =
        ["{", "[1]", "", r#"{"n":300}"#, r#"{"n":1,"time":3}"#, r#"{"n":1,"times":null}"#];
    let calls = arguments.iter().fold(call("double", r#"{"n":2}"#), |all, a| all.call("double", a));
    let expected = [
        ok("4"),
        invalid("they are not JSON (EOF while parsing an object at line 1 column 1)"),
        invalid("they must be a JSON object"),
        invalid("`n` is missing"),
        invalid("`n`: invalid value: integer `300`, expected u8"),
        invalid(r#"there is no argument `time`, only ["n", "times"]"#),
        ok("2"),
    ];
    assert_eq!(run_tool(double(), calls).await, expected);
}

#[tokio::test]
async fn an_unknown_tool_is_answered_with_the_known_ones() {
    let answers = run_tool(constant("real", "ran"), call("fake", "").call("real", "")).await;
    let unknown = error(UnknownTool, r#"There is no tool "fake". The tools are: ["real"]."#);
    assert_eq!(answers, [unknown, ok("ran")]);
}

#[tokio::test]
async fn a_panic_in_a_body_is_its_result() {
    /// Panics.
    #[tool]
    async fn soon() -> u8 {
        panic!("soon")
    }
    /// Panics on its own thread.
    #[tool]
    fn blocking() -> u8 {
        panic!("blocking")
    }
    let early = |_: NoArgs| -> std::future::Ready<Result<u8>> { panic!("early") };
    let calls = call("soon", "").call("early", "").call("blocking", "");
    let rig = Rig::new(calls, |a| a.tools([soon(), blocking(), Tool::new("early", "", early)]));
    let expected = ["The tool panicked: soon", "The tool panicked: early", "panicked: blocking"];
    assert_eq!(rig.await.run().await, expected.map(|text| error(ToolFailed, text)));
}

#[tokio::test]
async fn an_output_that_cannot_be_logged_is_an_error_result() {
    /// Has keys that JSON can't.
    #[tool]
    async fn keys() -> BTreeMap<[u8; 1], u8> {
        [([1], 1)].into()
    }
    /// Nests too deeply.
    #[tool]
    async fn deep() -> ToolOutput {
        ToolOutput::new("x").meta((0..200).fold(json!(1), |inner, _| json!([inner])))
    }
    /// Returns what only a model may.
    #[tool]
    async fn thought() -> ToolOutput {
        ToolOutput::new(Block::Reasoning { text: "hm".into() })
    }
    let calls = call("keys", "").call("deep", "").call("thought", "");
    let answers = Rig::new(calls, |agent| agent.tools([keys, deep, thought])).await.run().await;
    let codes: Vec<_> = answers.into_iter().map(|(code, _)| code).collect();
    assert_eq!(codes, vec![Some(InvalidToolOutput); 3]);
}

#[tokio::test]
async fn a_concluding_result_ends_the_turn_once_its_batch_is_done() {
    let submit =
        Tool::new("submit", "", |_: NoArgs| async { Ok(ToolOutput::new("in").conclude()) });
    let calls = call("submit", "").call("after", "");
    let rig = Rig::new(calls, |agent| agent.tools([submit, constant("after", "ran")])).await;
    let outcome = rig.agent.run("go").await.unwrap();
    assert_eq!((outcome.reason, rig.model.requests().len()), (EndReason::Completed, 1));
    assert_eq!(rig.answers().await, [ok("in"), ok("ran")]);
}
