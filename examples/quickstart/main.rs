//! An agent that answers a question about the files in the current folder. It streams its answer
//! and stores its session, which a later run can continue.

mod files;
mod options;
mod stand_in;

use std::io::Write;
use std::process::ExitCode;

use dsh_core::prelude::*;
use dsh_core::session::Role;
use dsh_core::system_prompt::Assemble;
use options::Options;

const SYSTEM: &str = "You answer questions about the files in this folder. Use the tools to look.";

#[tokio::main]
async fn main() -> ExitCode {
    let done = async { run(Options::parse(std::env::args().skip(1))?).await };
    done.await.unwrap_or_else(|error| {
        eprintln!("error: {}", printable(&error.to_string()));
        ExitCode::FAILURE
    })
}

async fn run(options: Options) -> Result<ExitCode> {
    let harness = Harness::builder()
        .plugin(dsh_providers::models())
        .plugin(stand_in::model())
        .store(jsonl_store(&options.folder))
        .start()
        .await?;

    match &options.model {
        Some(model) => eprintln!("Model: {model}\n"),
        None => eprintln!("{}\n", stand_in::NOTICE),
    }
    let agent = harness
        .agent(options.model.as_deref().unwrap_or(stand_in::NAME))
        .system(SYSTEM)
        .tools(options.tools()?)
        .plugin(answer_when_stuck)
        .limits(|limits| limits.steps = 12);
    let agent = match &options.session {
        Some(id) => agent.open(id).await?,
        None => agent.create().await?,
    };
    let earlier = agent.history().await?.len();
    if earlier > 0 {
        eprintln!("Continuing after {earlier} earlier messages.");
    }

    eprintln!("> {}", printable(&options.prompt));
    let mut run = agent.run(&options.prompt);
    while let Some(event) = run.next().await {
        show(&event)?;
    }
    let outcome = run.await;
    harness.shutdown().await?;

    eprintln!("\nThe session is stored in {}. To continue it:", options.folder.display());
    let again = format!("--session {} {}", agent.id(), options.flags);
    eprintln!("  cargo run --example quickstart -- {again}\"What is in Cargo.toml?\"");
    match outcome?.reason {
        EndReason::Completed => Ok(ExitCode::SUCCESS),
        other => Err(format!("the turn stopped early: {other:?}").into()),
    }
}

/// A plugin. A small model may repeat one call for ever; offered no tools, it has to answer.
async fn answer_when_stuck(ctx: Context) -> Result<()> {
    ctx.on(|mut step: Assemble, next: Next<Assemble>| async move {
        let history = step.agent.session().history();
        let replies = history.iter().rev().filter(|message| message.role == Role::Assistant);
        let mut calls =
            replies.map(|reply| reply.tool_calls().next().map(|c| (&c.name, &c.arguments)));
        if calls.next().flatten().is_some_and(|last| calls.next() == Some(Some(last))) {
            step.assembly.tools.clear();
        }
        next.run(step).await
    });
    Ok(())
}

/// The answer goes to standard output, and the rest to standard error.
fn show(event: &RunEvent) -> std::io::Result<()> {
    let mut out = std::io::stdout();
    match event {
        RunEvent::Text { text } => write!(out, "{}", printable(text))?,
        RunEvent::ToolCall(call) => {
            eprintln!("[{} {}]", printable(&call.name), printable(&call.arguments))
        }
        RunEvent::ToolResult { result, error: Some(_), .. } => {
            eprintln!("[{}]", printable(&result.text()))
        }
        RunEvent::ToolResult { result, .. } => eprintln!("[{} bytes]", result.text().len()),
        RunEvent::Finished(outcome) if outcome.reply.is_some() => writeln!(out)?,
        _ => {}
    }
    out.flush()
}

/// A model's or a file's text must not drive the terminal.
fn printable(text: &str) -> String {
    text.chars().filter(|c| !c.is_control() || matches!(c, '\n' | '\t')).collect()
}
