//! The subject of the agent benchmark, with default settings: `bench_agent BASE_URL AGENTS PROMPT`.
//!
//! It runs that many agents at once and reads every delta. With `SESSION_DIR` set, it stores the
//! sessions there.

use dsh_core::prelude::*;
use dsh_providers::Provider;

/// Return the text, padded.
#[tool]
async fn echo(text: String) -> String {
    let padding = ".".repeat(1024usize.saturating_sub(text.len()));
    text + &padding
}

async fn converse(harness: Harness, prompt: String) -> Result<()> {
    let mut run = harness.preset("bench").create().await?.run(prompt);
    let mut streamed = 0;
    while let Some(event) = run.next().await {
        if let RunEvent::Text { text } = event {
            streamed += text.len();
        }
    }
    let answer = run.await?.text();
    if !answer.ends_with("DONE") || streamed < answer.len() {
        return Err("the answer is not whole".into());
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [base_url, agents, prompt] = &arguments[..] else {
        return Err("usage: bench_agent BASE_URL AGENTS PROMPT".into());
    };
    let preset = Preset::new("bench").model("bench/bench").system("You are a benchmark agent.");
    let mut builder = Harness::builder()
        .plugin(Provider::compatible("bench", base_url))
        .plugin(preset.tool(echo));
    if let Some(folder) = std::env::var_os("SESSION_DIR") {
        builder = builder.store(jsonl_store(folder));
    }
    let harness = builder.start().await?;

    let spawn = |_| tokio::spawn(converse(harness.clone(), prompt.clone()));
    for conversation in (0..agents.parse::<usize>()?).map(spawn).collect::<Vec<_>>() {
        conversation.await??;
    }
    Ok(harness.shutdown().await?)
}
