//! An agent mends a failing test in a scratch project. With no `DEEPSEEK_API_KEY`, a script plays the model.

use dsh_core::prelude::*;
use dsh_core::testing::{ScriptedModel, call, say};

const CODE: &str = "fn twice(n: u8) -> u8 { n + 2 }\n#[test] fn ten() { assert!(twice(5) == 10) }";
const TEST: &str = "rustc --test lib.rs -o tests && ./tests --quiet";

#[tokio::main]
async fn main() -> Result<()> {
    let project = tempfile::tempdir()?;
    std::fs::write(project.path().join("lib.rs"), CODE)?;
    let script = ScriptedModel::new([
        call("bash", json!({ "command": TEST })),
        call("read", json!({ "file_path": "lib.rs" })),
        call("edit", json!({ "file_path": "lib.rs", "old_string": "+", "new_string": "*" })),
        call("bash", json!({ "command": TEST })),
        say("`twice` added two. It multiplies now, and the test passes."),
    ]);
    let has_key = std::env::var_os("DEEPSEEK_API_KEY").is_some();
    let model = if has_key { "deepseek/deepseek-flash" } else { "scripted/model" };

    let harness = Harness::builder().plugin(dsh_providers::models()).plugin(script);
    let harness = harness.plugin(dsh_providers::local_world(project.path())).start().await?;
    let agent = harness.agent(model).plugin(dsh_tools::coding_tools).create().await?;
    let mut run = agent.run(format!("Make `{TEST}` pass, without changing the test."));
    while let Some(event) = run.next().await {
        match event {
            RunEvent::ToolCall(call) => println!("> {} {:?}", call.name, call.arguments),
            RunEvent::ToolResult { result, .. } => println!("{:?}\n", result.text()),
            RunEvent::Asked { ask } => println!("It stops for approval: {:?}", ask.text),
            _ => {}
        }
    }
    println!("{:?}", run.await?.text());
    Ok(harness.shutdown().await?)
}
