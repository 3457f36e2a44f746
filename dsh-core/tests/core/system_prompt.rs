//! Sections, templates, facts and the order of tools.

use std::sync::Arc;

use dsh_core::prelude::*;
use dsh_core::system_prompt::{Assemble, Section, SystemPrompt};
use parking_lot::Mutex;

use crate::support::*;

async fn prompt_of(sections: impl IntoIterator<Item = Section>) -> Result<String> {
    let model = echo();
    let harness = start(&model).await?;
    let prompt = harness.context().get::<SystemPrompt>().ok_or("no service")?;
    prompt.variable(harness.context(), "user", |_| "{{model}}".into())?;
    let builder = harness.agent(MODEL).cwd("project");
    let builder = sections.into_iter().fold(builder, |builder, section| builder.section(section));
    builder.create().await?.run("a").await?;
    Ok(model.requests()[0].header().system.clone())
}

#[tokio::test]
async fn sections_go_by_order_then_name_and_empty_ones_are_dropped() -> Result<()> {
    let text = |name: &str| Section::text(name, name);
    let sections = [text("b"), text("z").order(-1), Section::text("empty", " "), text("a")];
    assert_eq!(prompt_of(sections).await?, "z\n\na\n\nb");
    Ok(())
}

#[tokio::test]
async fn templates_expand_once_and_refuse_unknown_variables() -> Result<()> {
    let known = Section::template("a", "{{model}} in {{ cwd }} for {{user}} {{");
    assert_eq!(prompt_of([known]).await?, "scripted/model in project for {{model}} {{");
    assert_eq!(prompt_of([Section::text("a", "{{x}}")]).await?, "{{x}}");
    assert_fails(prompt_of([Section::template("a", "{{x}}")]).await, "`a` uses `{{x}}`");
    Ok(())
}

#[tokio::test]
async fn one_complete_section_is_the_whole_prompt() -> Result<()> {
    let complete = |name: &str| Section::text(name, name).complete();
    assert_eq!(prompt_of([Section::text("a", "a"), complete("b")]).await?, "b");
    assert_fails(prompt_of([complete("a"), complete("b")]).await, "`a` and `b`");
    Ok(())
}

#[tokio::test]
async fn a_listener_changes_the_assembly() -> Result<()> {
    let rig = Rig::new(echo()).await?;
    rig.ctx().on(|mut event: Assemble, next: Next<Assemble>| async {
        event.assembly.sections.push(("extra".into(), "Be kind.".into()));
        event.assembly.tools.clear();
        next.run(event).await
    });
    rig.agent.run("a").await?;
    let sent = &rig.model.requests()[0];
    assert_eq!((&*sent.header().system, tool_names(sent)), ("Be kind.", vec![]));
    Ok(())
}

#[tokio::test]
async fn facts_enter_after_the_input_and_only_when_they_change() -> Result<()> {
    let rig = Rig::scripted(std::iter::repeat_n(dsh_core::testing::say("."), 6)).await?;
    let mode = Arc::new(Mutex::new(""));
    let (prompt, current) = (rig.ctx().get::<SystemPrompt>().unwrap(), mode.clone());
    prompt.fact(rig.ctx(), "mode", move |_| current.lock().to_string())?;
    for next in ["", "plan", "plan", "edit", "", ""] {
        *mode.lock() = next;
        rig.agent.run("a").await?;
    }
    let fact = |mode| format!("Runtime context, replacing any given earlier:\n\n{mode}");
    let gone = "The runtime context given earlier no longer holds.";
    let last: Vec<_> = rig.model.requests().iter().map(last_text).collect();
    assert_eq!(last, ["a", &fact("plan"), "a", &fact("edit"), gone, "a"]);
    Ok(())
}

#[tokio::test]
async fn tools_go_by_the_configured_order_and_then_by_name() -> Result<()> {
    for (order, expected) in [
        (json!([]), ["a", "b", "c", "d"]),
        (json!(["c"]), ["c", "a", "b", "d"]),
        (json!(["d", "*", "a"]), ["d", "b", "c", "a"]),
    ] {
        let model = echo();
        let ordered = dsh_core::plugins::system_prompt.config(json!({ "tool_order": order }));
        let builder = Harness::builder().plugin(model.clone()).replace("system_prompt", ordered);
        let agent = builder.start().await?.agent(MODEL).tools(["c", "a", "d", "b"].map(named_tool));
        agent.create().await?.run("a").await?;
        assert_eq!(tool_names(&model.requests()[0]), expected);
    }
    Ok(())
}
