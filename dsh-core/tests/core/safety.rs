//! Nothing runs under the wrong identity, behind its caller's back, or past a guard that is gone.

use std::sync::Arc;

use dsh_core::cordis::FiberState;
use dsh_core::prelude::*;
use dsh_core::testing::{ScriptedModel, call, say};
use dsh_core::tool::PostExecute;

use crate::support::*;

#[derive(serde::Serialize, serde::Deserialize)]
struct User(String);

impl PromptValue for User {
    const NAME: &'static str = "user";
}

/// Says who asks.
#[tool]
async fn who(user: With<User>) -> String {
    user.0.0
}

/// Calls `tool` for each prompt, and repeats its result.
fn relay(tool: &'static str) -> ScriptedModel {
    ScriptedModel::from_fn(move |request| {
        let result = request.history().last().and_then(|message| message.tool_result());
        result.map_or_else(|| call(tool, "{}"), |result| say(result.text()))
    })
}

async fn deny_all(ctx: Context) -> Result<()> {
    ctx.on(|_: PreExecute| async { Ok(Verdict::deny("no")) });
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_early_return_before_the_values_sends_nothing() -> Result<()> {
    let rig = Rig::new(echo()).await?;
    let ask =
        async { Ok::<_, Error>(rig.agent.run("pay").with(Err::<User, _>("bad token")?).await?) };
    assert_fails(ask.await, "bad token");
    settle().await;
    assert_eq!(rig.agent.log().await?.len(), 0);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn steering_by_someone_else_gets_a_turn_of_its_own() -> Result<()> {
    let harness = start(&relay("who")).await?;
    let agent = harness.agent(MODEL).tool(who).create().await?;
    let release = hold_steps(harness.context());
    let admin = agent.run("one").with(User("admin".into())).start().await?;
    settle().await;
    let guest = agent.steer(Prompt::new("two").with(User("guest".into()))).await?;
    release.cancel();
    assert_eq!([admin.await?.text(), agent.attach(guest).await?.text()], ["admin", "guest"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn at_a_disposal_a_cancelled_prompt_never_runs_and_a_waiting_one_runs_once() -> Result<()> {
    let model = echo();
    let harness = start(&model).await?;
    let agent = harness.agent(MODEL).open("a").await?;
    let release = hold_steps(harness.context());
    let (claimed, queued) = (under_way(&agent, "one").await?, under_way(&agent, "two").await?);
    agent.dispose().await?;
    let (claimed, queued) = (claimed.await?, queued.await?);
    assert_eq!([claimed.reason, queued.reason], [BY_DISPOSAL, EndReason::Waiting]);

    release.cancel();
    let reopened = harness.agent(MODEL).open("a").await?;
    assert_eq!(reopened.attach(queued.prompt).await?.text(), "re: two");
    assert_eq!(model.requests().iter().map(last_text).collect::<Vec<_>>(), ["two"]);
    Ok(())
}

#[tokio::test]
async fn a_session_does_not_open_with_fewer_guards_than_it_had() -> Result<()> {
    let harness = start(&echo()).await?;
    let guarded = || harness.agent(MODEL).plugin(deny_all).deny_tools(["x"]);
    guarded().open("a").await?.dispose().await?;
    let fewer = || harness.agent(MODEL).system("Hi").plugin(deny_all);
    assert_fails(
        fewer().open("a").await,
        "had 2 plugins and tool lists of its own, and this one has 1",
    );
    guarded().open("a").await?.dispose().await?;
    assert_eq!(fewer().allow_fewer_guards().open("a").await?.id().as_str(), "a");
    Ok(())
}

#[tokio::test]
async fn a_global_policy_that_lost_its_service_denies() -> Result<()> {
    #[cordis::service(name = "acl")]
    struct Acl;

    let policy = |ctx: Context, _: Inject<Acl>| async move {
        ctx.on(|_: PreExecute| async { Ok(Verdict::Allow) });
        Ok(())
    };
    let builder = Harness::builder().plugin(relay("noop")).plugin(policy).provide(Arc::new(Acl));
    let harness = builder.tool(noop).start().await?;
    let agent = harness.agent(MODEL).create().await?;
    assert_eq!(agent.run("go").await?.text(), "done");

    let mounted = harness.context().fiber().effects();
    let provider =
        mounted.into_iter().find(|effect| effect.label == "acl").and_then(|acl| acl.child);
    assert_eq!(provider.ok_or("no provider")?.dispose().await?, FiberState::Disposed);
    let answer = agent.run("go").await?.text();
    assert!(
        answer.starts_with("The call was denied, and did not run: a policy is down"),
        "{answer}"
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn output_that_a_slow_policy_redacts_never_reaches_the_log() -> Result<()> {
    let harness = start(&relay("secret")).await?;
    harness.context().on(|_: PostExecute, _: Next<PostExecute>| async {
        settle().await;
        Ok(ToolOutput::new("***"))
    });
    let secret = Tool::new("secret", "", |_: NoArgs| async { Ok("hunter2") });
    let agent = harness.agent(MODEL).tool(secret).create().await?;
    assert_eq!(agent.run("go").await?.text(), "***");
    let log = serde_json::to_string(&agent.log().await?.records().collect::<Vec<_>>())?;
    assert!(log.contains("tool/outcome") && !log.contains("hunter2"), "{log}");
    Ok(())
}
