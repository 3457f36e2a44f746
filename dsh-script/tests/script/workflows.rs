//! Scripts that direct subagents.

use dsh_core::HarnessBuilder;
use dsh_core::subagent::Subagent;

use crate::support::*;

fn setup(builder: HarnessBuilder) -> HarnessBuilder {
    builder.plugin(dsh_tools::subagent_tools).plugin(dsh_script::workflow_tool)
}

fn workflow(script: &str) -> String {
    line("workflow", json!({ "script": script, "meta": { "name": "test" }, "args": ["a", "b"] }))
}

#[tokio::test]
async fn agents_run_in_sequence_and_give_typed_answers() -> Result<()> {
    let user = User::new(setup).await?;
    let script = "phase('Count');
        const schema = { type: 'object', properties: { n: { type: 'integer' } }, required: ['n'] };
        const { n } = await agent(`say {\"n\": ${args.length}}`, { schema });
        log('got', n);
        return [await agent(`say twice is ${2 * n}`), ...await parallel([() => agent('say {\"n\": \"x\"}', { schema }), () => agent('say ok')])];";
    assert_has(
        user.says(workflow(script)).await,
        &["Phase: Count\ngot 2\nItem 0 failed, and is null: ", r#"["twice is 4",null,"ok"]"#],
    );
    let progress = user
        .events()
        .into_iter()
        .filter_map(|it| if let LogEvent::ToolProgress(it) = it { Some(it.text) } else { None });
    assert_eq!(Vec::from_iter(progress.take(2)), ["Phase: Count", "got 2"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_pipeline_has_no_barrier_and_concurrency_is_bounded() -> Result<()> {
    let user = User::with_agent(setup, |it| it.limits(|it| it.parallel_calls = 3)).await?;
    let look = "const look = (note, ms) => agent('look ' + JSON.stringify({ note, ms }));";
    let script = format!(
        "{look} return (await pipeline([5000, 10], (ms) => look('first ' + ms, ms), (_, ms, at) => look('second ' + at))).length"
    );
    assert_eq!(user.says(workflow(&script)).await, "2");
    assert_eq!(user.ran.all()[2..], ["second 1", "second 0"]);

    let start = tokio::time::Instant::now();
    user.says(workflow(&format!("{look} await parallel(Array(7).fill(() => look('', 1000)))")))
        .await;
    assert_eq!(start.elapsed().as_secs(), 3);
    Ok(())
}

#[tokio::test]
async fn mistakes_and_limits_are_named() -> Result<()> {
    let user = User::new(setup).await?;
    for (script, saying) in [
        ("await parallel(Array(1001).fill(() => agent('x')))", "more than 1000 calls"),
        ("await parallel([1])", "this takes functions"),
        ("await agent('x', { model: 'y' })", "no option `model`"),
        ("await tools.pay({})", "tools is not defined"),
    ] {
        assert_has(user.says(workflow(script)).await, &[saying]);
    }
    assert!(Subagent::all(&user.agent).is_empty());
    assert_has(
        user.says(workflow("await agent('x', { schema: { type: 'array' } })")).await,
        &["it needs `\"type\": \"object\"`"],
    );
    let barred = User::with_agent(setup, |it| it.deny_tools(["subagent"])).await?;
    assert_has(barred.says(workflow("await agent('x')")).await, &["needs the tool `subagent`"]);
    Ok(())
}

#[tokio::test]
async fn cancel_reaches_the_subagents() -> Result<()> {
    let user = User::new(setup).await?;
    let run = user.agent.run(workflow("await parallel(args.map((note) => () => agent('look ' + JSON.stringify({ note, ms: 1e9 }))))")).start().await?;
    eventually(|| user.ran.all().len() == 2).await;
    user.agent.cancel().await?;
    assert!(matches!(run.await?.reason, EndReason::Cancelled { .. }));
    for child in Subagent::all(&user.agent) {
        assert!(!user.harness.read_session(child.id()).await?.in_turn());
    }
    Ok(())
}

#[tokio::test]
async fn approvals_surface_and_a_crash_starts_no_twin() -> Result<()> {
    let prompt = workflow(
        "return [await agent('say first'), ...await parallel(args.map((note) => () => agent('launch ' + JSON.stringify({ note }))))]",
    );
    let user = User::new(|it| setup(it).plugin(CodeMode::new().both())).await?;
    let expected = r#"["first","{\"note\":\"a\"}","{\"note\":\"b\"}"]"#;
    assert_eq!(user.says(&prompt).await, expected);
    // From a program too, where the asks lie three calls deep.
    assert_eq!(
        user.runs(&format!("return tools.workflow({})", prompt.trim_start_matches("workflow ")))
            .await,
        expected
    );
    assert_eq!((Subagent::all(&user.agent).len(), user.ran.all().len()), (6, 4));
    crate::recovery::survives(&[prompt], setup).await.map(drop)
}
