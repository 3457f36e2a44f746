//! A script that stands in for a model. It lists the folder, reads the file that the prompt names
//! or else the README, and reports what the tools returned.

use dsh_core::prelude::*;
use dsh_core::session::{Request, Source, ToolResult};
use dsh_core::testing::{ScriptedModel, ScriptedReply, call, say};

pub const NAME: &str = "scripted/stand-in";

pub const NOTICE: &str = "\
No model is set up, so a script stands in for one. It is not an AI: it calls the real tools
through the real loop and store, and repeats what they return. For a real model, set
DEEPSEEK_API_KEY or OPENAI_API_KEY, or set OPENAI_BASE_URL and pass --model openai/NAME.";

pub fn model() -> ScriptedModel {
    ScriptedModel::from_fn(reply)
}

fn reply(request: &Request) -> ScriptedReply {
    let history = request.history();
    let prompt = history.iter().rfind(|message| message.source == Source::User);
    let prompt = prompt.map(|prompt| prompt.text()).unwrap_or_default();
    let this_turn = history.iter().rev().take_while(|message| message.source != Source::User);
    let mut results: Vec<_> = this_turn.filter_map(|message| message.tool_result()).collect();

    let offered = |name: &str| request.header().tools.iter().any(|tool| tool.name == name);
    let mut answer = Vec::new();
    let mut path = named_file(&prompt);
    if offered("list") {
        let Some(listing) = results.pop() else { return call("list", json!({})) };
        let text = listing.text();
        let names: Vec<_> = text.lines().collect();
        answer.push(format!("This folder has {} entries: {}.", names.len(), names.join(", ")));
        let readme = names.iter().find(|name| name.to_lowercase().starts_with("readme"));
        path = path.or(readme.map(|name| (*name).to_owned()));
    }
    if offered("read") {
        let path = path.unwrap_or_else(|| "README.md".into());
        let Some(file) = results.pop() else { return call("read", json!({ "path": path })) };
        answer.push(describe(&path, file));
    }
    if answer.is_empty() {
        answer.push("I have no tool to look at files with.".into());
    }
    say(answer.join("\n\n"))
}

/// The first word that looks like a file's name.
fn named_file(prompt: &str) -> Option<String> {
    let words = prompt.split_whitespace().map(|word| word.trim_end_matches(['.', ',', '?', '!']));
    words
        .map(|word| word.trim_matches(['`', '"', '\'']))
        .find(|word| word.contains('.'))
        .map(Into::into)
}

fn describe(path: &str, file: &ToolResult) -> String {
    let text = file.text();
    if file.is_error {
        return format!("I could not read it: {text}");
    }
    let opening: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).take(3).collect();
    format!("{path} begins:\n\n  {}", opening.join("\n  "))
}
