//! The suites for providers of subagents and of passages.

use std::sync::Arc;

use cordis::Result;
use dsh_session::Source;

use crate::memory::{Query, Retriever};
use crate::subagent::{Subagent, SubagentProvider};
use crate::testing::{ScriptedModel, call, say};
use crate::tool::NoArgs;
use crate::{Call, HarnessBuilder, LocalAgent, Prompt, Tool};

/// Checks that a [`SubagentProvider`] keeps its contract. `harness` must have all that its subagents need, and they
/// must be able to answer "Hello.".
///
/// # Panics
/// At the first rule that is broken, which it names.
pub async fn check_subagents(harness: HarnessBuilder, provider: impl SubagentProvider) {
    let provider = Arc::new(provider);
    let exercise = move |_: NoArgs, call: Call| async move {
        let subagent = Subagent::of_call(&call, "check").await?;
        for key in ["first", "first", "second"] {
            let child = subagent.open(&*provider).await?;
            if !child.run(Prompt::new("Hello.").key(key)).await?.is_completed() {
                return Err("a subagent completes its turn".into());
            }
            child.dispose().await?;
        }
        let child = subagent.open(&*provider).await?;
        let turns = child
            .history()
            .await?
            .iter()
            .filter(|it| it.source == Source::User && it.text() == "Hello.")
            .count();
        Ok(turns)
    };
    let check = async {
        let model = ScriptedModel::from_fn(|request| match request.history().last() {
            Some(last)
                if request.history().iter().all(|it| it.text() != "Hello.")
                    && last.tool_result().is_none() =>
            {
                call("exercise", "{}")
            }
            _ => say("Done."),
        });
        let harness = harness.plugin(model.provider("check")).start().await?;
        let agent = harness
            .agent("check/model")
            .tool(Tool::new("exercise", "", exercise).resumable())
            .create()
            .await?;
        agent.run("Go.").await?;
        let said = agent.history().await?.iter().find_map(|it| Some(it.tool_result()?.text()));
        harness.shutdown().await?;
        Ok::<_, cordis::Error>(said.unwrap_or_default())
    };
    let said = check.await.unwrap_or_else(|error| panic!("the harness fails: {error}"));
    assert_eq!(said, "2", "a subagent can be opened again, and goes on with each prompt once");
}

/// Checks that a [`Retriever`] keeps its contract. For `agent` it must have at least two passages with `word`, and for
/// each of `strangers` none.
///
/// # Panics
/// At the first rule that is broken, which it names.
pub async fn check_retriever(
    retriever: &dyn Retriever,
    word: &str,
    agent: &LocalAgent,
    strangers: &[LocalAgent],
) {
    let find = async |agent, text: &str, limit| {
        let found: Result<_> = retriever.retrieve(&Query::new(agent, text, limit)).await;
        found.unwrap_or_else(|error| {
            panic!("any text is a valid query, but {text:.40?} fails: {error}")
        })
    };
    let found = find(agent, word, 10).await;
    assert!(found.len() >= 2, "what it has is found");
    assert!(
        found.iter().all(|it| !it.source.is_empty() && !it.text.is_empty()),
        "a passage has a text and a source"
    );
    assert_eq!(find(agent, word, 1).await, found[..1], "a limit keeps the best");
    for odd in [
        "",
        " ",
        "\"",
        "a AND (b",
        "*",
        "x:y NEAR/3 -",
        "'; --",
        "\0\u{1f980}",
        &"long words ".repeat(100_000),
    ] {
        find(agent, odd, 3).await;
    }
    for stranger in strangers {
        assert_eq!(find(stranger, word, 10).await, [], "nothing is found in another realm");
    }
}
