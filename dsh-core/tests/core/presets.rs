//! Presets, and the scopes that keep them and their agents apart.

use std::sync::Arc;

use dsh_core::agent::StatusChanged;
use dsh_core::cordis::BoxPlugin;
use dsh_core::prelude::*;
use dsh_core::system_prompt::{Section, SystemPrompt};

use crate::support::*;

async fn greet(ctx: Context, prompt: Inject<SystemPrompt>, name: Config<String>) -> Result<()> {
    prompt.section(&ctx, Section::text("name", format!("Greet {}.", name.0)))?;
    Ok(())
}

fn support() -> Preset {
    Preset::new("support").model(MODEL)
}

fn listener(name: &'static str, notes: &Notes) -> BoxPlugin {
    let notes = notes.clone();
    let plugin = move |ctx: Context| async move {
        let note = move |event: &StatusChanged| notes.add(format!("{name} {}", event.agent.id()));
        ctx.listen().once().on(note);
        Ok(())
    };
    plugin.named(name)
}

#[tokio::test]
async fn resume_restores_the_preset_its_parameters_and_the_owner() -> Result<()> {
    let model = echo();
    let builder = Harness::builder().plugin(model.clone()).plugin(support().each_agent(greet));
    let harness = builder.start().await?;
    harness.preset("support").owner("ada").params("Ada").open("a").await?.dispose().await?;
    harness.resume("a").await?.run("hi").await?;
    assert_eq!(model.requests()[0].header().system, "Greet Ada.");
    assert_fails(harness.preset("support").params(7).open("b").await, "string");
    Ok(())
}

#[tokio::test]
async fn resume_keeps_the_model_that_was_chosen_over_the_presets() -> Result<()> {
    let model = echo();
    let harness = Harness::builder().plugin(model.clone()).plugin(support()).start().await?;
    harness.preset("support").model("scripted/large").open("a").await?.dispose().await?;
    harness.resume("a").await?.run("hi").await?;
    assert_eq!(model.requests()[0].header().settings.model.as_str(), "scripted/large");
    Ok(())
}

#[tokio::test]
async fn a_session_opens_only_as_it_was_made() -> Result<()> {
    let other = Preset::new("other").model(MODEL);
    let harness = Harness::builder().plugin(support()).plugin(other).start().await?;
    harness.preset("support").params(1).open("a").await?.dispose().await?;
    harness.preset("support").tool(noop).open("extra").await?.dispose().await?;
    harness.agent(MODEL).open("plain").await?.dispose().await?;

    assert_fails(harness.preset("other").open("a").await, "preset `support`");
    assert_fails(harness.agent(MODEL).open("a").await, "preset `support`");
    assert_fails(harness.preset("support").params(2).open("a").await, "other parameters");
    assert_fails(harness.preset("support").open("plain").await, "without a preset");
    assert_fails(harness.resume("plain").await, "has no preset");
    assert_fails(harness.resume("extra").await, "supply that again");
    assert_fails(harness.resume("absent").await, "no session");
    assert_fails(harness.preset("suport").create().await, r#"["other", "support"]"#);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn unloading_a_preset_disposes_its_agents_and_bars_their_sessions() -> Result<()> {
    let (harness, probe) = (start(&echo()).await?, Arc::new(()));
    let preset = harness.context().plugin(support());
    preset.ready().await?;
    let agent = harness.preset("support").state(probe.clone()).open("a").await?;
    let run = under_way(&agent, "hang").await?;
    preset.dispose().await?;
    assert_eq!(run.await?.reason, BY_DISPOSAL);
    assert_whole(&harness.read_session("a").await?);
    assert_fails(harness.preset("support").tool(noop).open("a").await, "no preset `support`");
    drop(agent);
    assert_eq!(Arc::strong_count(&probe), 1);
    Ok(())
}

#[tokio::test]
async fn agents_see_their_own_scope_their_preset_and_the_global_one() -> Result<()> {
    let (model, notes) = (echo(), Notes::default());
    let preset =
        support().system("preset").tool(named_tool("shared")).plugin(listener("preset", &notes));
    let builder = Harness::builder().plugin(model.clone()).tool(named_tool("global"));
    let harness = builder.plugin(preset).start().await?;
    let own = harness.preset("support").system("own").tool(named_tool("own"));
    let own = own.plugin(listener("own", &notes)).open("c").await?;
    for agent in
        [harness.agent(MODEL).open("a").await?, harness.preset("support").open("b").await?, own]
    {
        agent.run("hi").await?;
    }
    let requests = model.requests();
    let seen = requests.iter().map(|request| (&*request.header().system, tool_names(request)));
    let expected = [
        ("", vec!["global"]),
        ("preset", vec!["global", "shared"]),
        ("own", vec!["global", "own", "shared"]),
    ];
    assert_eq!(Vec::from_iter(seen), expected);
    assert_eq!(notes.take(), ["preset b", "own c"]);
    Ok(())
}

#[tokio::test]
async fn no_step_opens_while_a_plugin_of_the_preset_is_down() -> Result<()> {
    #[cordis::service(name = "rules")]
    struct Rules;

    let model = echo();
    let harness = start(&model).await?;
    let rules = harness.context().provide(Arc::new(Rules))?;
    let policy = |_: Context, _: Inject<Rules>| async { Ok(()) };
    harness.context().plugin(support().plugin(policy)).ready().await?;
    let agent = harness.preset("support").create().await?;
    rules.dispose().await?;
    assert_fails(agent.run("a").await, "rules");
    assert_eq!(model.requests().len(), 0);
    harness.context().provide(Arc::new(Rules))?;
    assert_eq!(agent.run("b").await?.text(), "re: b");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_creation_whose_preset_unloads_meanwhile_leaves_no_session() -> Result<()> {
    let harness = start(&echo()).await?;
    let preset = harness.context().plugin(support());
    preset.ready().await?;
    let slow = |_: Context| async {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        Ok(())
    };
    let creation = tokio::spawn(harness.preset("support").plugin(slow).open("a"));
    settle().await;
    preset.dispose().await?;
    assert_fails(creation.await?, "was unloaded");
    assert_fails(harness.read_session("a").await, "no session");
    Ok(())
}
