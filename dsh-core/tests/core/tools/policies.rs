//! Policies, guards, and the listeners around a body.

use dsh_core::prelude::*;
use dsh_core::session::ErrorCode::*;
use dsh_core::testing::call;
use dsh_core::tool::{Asking, Execute, Finished, Guard, PostExecute};

use super::support::*;

fn denied(why: &str) -> Seen {
    error(Denied, &format!("The call was denied, and did not run: {why}"))
}

/// The answer to one call under these listeners, and whether its body ran.
async fn under(listen: impl FnOnce(&Context)) -> (Seen, bool) {
    let trace = Trace::new();
    let rig = Rig::new(naps([("t", 0)]), |agent| agent.tool(trace.tool("t"))).await;
    listen(&rig.context());
    (rig.run().await.remove(0), !trace.entries().is_empty())
}

#[tokio::test(start_paused = true)]
async fn deny_beats_ask_beats_allow_in_any_order() {
    let verdicts = [Verdict::Allow, Verdict::ask("risky"), Verdict::deny("never")];
    let asked = denied("it was not approved: too risky");
    let expected = [(ok("0"), true), (asked, false), (denied("never"), false)];
    for order in (0..27).map(|n| [n % 3, n / 3 % 3, n / 9]) {
        let answer = under(|ctx| {
            ctx.on(|_: Asking| async { Ok(Some(Answer::reject("ada", "too risky"))) });
            for verdict in order.map(|index| verdicts[index].clone()) {
                ctx.on(|_: PreExecute| async { Ok(verdict) });
            }
        });
        assert_eq!(answer.await, expected[order.into_iter().max().unwrap()], "{order:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_guards_denial_stands_and_still_passes_post_execute() {
    let answer = under(|ctx| {
        ctx.on(|_: PreExecute| async { Ok(Verdict::Allow) });
        ctx.on(|_: &Guard| None::<String>);
        ctx.on(|call: &Guard| Some(format!("not {}", call.name())));
        ctx.on(|event: PostExecute, next: Next<PostExecute>| async {
            Ok(next.run(event).await?.and("!"))
        });
    });
    assert_eq!(answer.await, (denied("not t!"), false));
}

#[tokio::test(start_paused = true)]
async fn a_listener_that_fails_never_means_allow() {
    type Listen = fn(&Context) -> cordis::Effect;
    let cases: [(Listen, _, _); 5] = [
        (|ctx| ctx.on(|_: PreExecute| async { Err("boom".into()) }), Denied, false),
        (|ctx| ctx.on(|_: PreExecute| async { panic!("boom") }), Denied, false),
        (|ctx| ctx.on(|_: &Guard| -> Option<String> { panic!("boom") }), Denied, false),
        (|ctx| ctx.on(|_: Execute, _: Next<Execute>| async { panic!("boom") }), ToolFailed, false),
        (
            |ctx| ctx.on(|_: PostExecute, _: Next<PostExecute>| async { panic!("boom") }),
            Denied,
            true,
        ),
    ];
    for (listen, code, runs) in cases {
        let ((got, text), ran) = under(|ctx| drop(listen(ctx))).await;
        assert_eq!((got, ran), (Some(code), runs), "{text}");
        assert!(text.contains("boom"), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_failing_observer_changes_no_result() {
    let answer = under(|ctx| drop(ctx.on(|_: &Finished| -> () { panic!("boom") })));
    assert_eq!(answer.await, (ok("0"), true));
}

#[tokio::test(start_paused = true)]
async fn an_execute_listener_can_answer_in_the_bodys_place() {
    let cached = |_: Execute, _: Next<Execute>| async { Ok(ToolOutput::new("cached")) };
    assert_eq!(under(|ctx| drop(ctx.on(cached))).await, (ok("cached"), false));
}

#[tokio::test(start_paused = true)]
async fn post_execute_changes_outputs_and_its_context_follows_all_results_in_call_order() {
    let tool = Trace::new().tool("t").parallel();
    let rig = Rig::new(naps([("t", 9), ("t", 1)]), |agent| agent.tool(tool)).await;
    rig.context().on(|event: PostExecute, _: Next<PostExecute>| async move {
        let output = match tag(&event) {
            "0" => ToolOutput::new("changed"),
            _ => ToolOutput::error(Denied, "blocked"),
        };
        Ok(output.add_context(Message::context("test", format!("about {}", tag(&event)))))
    });
    assert_eq!(rig.run().await, [ok("changed"), error(Denied, "blocked")]);
    let request = &rig.model.requests()[1];
    let seen = request.messages().skip(2).map(|m| m.tool_result().map_or(m.text(), |r| r.text()));
    assert_eq!(seen.collect::<Vec<_>>(), ["changed", "blocked", "about 0", "about 1"]);
}

#[tokio::test]
async fn lists_intersect_and_hide_inherited_tools_but_not_the_agents_own() {
    let tools = ["a", "b", "c", "d"].map(|name| constant(name, "ran"));
    let harness = tools.into_iter().fold(Harness::builder(), |harness, tool| harness.tool(tool));
    let preset = Preset::new("p").model("scripted/model").allow_tools(["a", "b", "c"]);
    let rig = Rig::on(harness.plugin(preset), call("c", "").call("own", ""), |harness| {
        let agent = harness.preset("p").allow_tools(["b", "c", "d"]).deny_tools(["c", "own"]);
        agent.tool(constant("own", "ran"))
    });
    let rig = rig.await;
    let hidden = error(UnknownTool, r#"There is no tool "c". The tools are: ["b", "own"]."#);
    assert_eq!(rig.run().await, [hidden, ok("ran")]);
    assert_eq!(rig.offered(), ["b", "own"]);
}

#[tokio::test(start_paused = true)]
async fn no_tool_runs_while_a_presets_policy_is_down() {
    #[cordis::service(name = "rules")]
    struct Rules;
    async fn policy(ctx: Context, _: Inject<Rules>) -> Result<()> {
        ctx.on(|_: PreExecute| async { Ok(Verdict::Allow) });
        Ok(())
    }
    let trace = Trace::new();
    let model = dsh_core::testing::ScriptedModel::new([naps([("t", 10), ("t", 10)])]);
    let harness = Harness::builder().plugin(model).start().await.unwrap();
    let rules = harness.context().provide(std::sync::Arc::new(Rules)).unwrap();
    let preset = Preset::new("p").model("scripted/model").tool(trace.tool("t")).plugin(policy);
    harness.context().plugin(preset).ready().await.unwrap();
    let agent = harness.preset("p").create().await.unwrap();

    let run = agent.run("go").start().await.unwrap();
    tokio::time::sleep(ms(5)).await;
    rules.dispose().await.unwrap();
    run.await.unwrap_err();

    let answers = answers(&agent.log().await.unwrap());
    assert_eq!((&answers[0], &answers[1].0), (&ok("0"), &Some(Denied)));
    assert!(answers[1].1.contains("a policy is down"), "{answers:?}");
    assert_eq!(trace.timeline(), ["start 0 at 0", "end 0 at 10"]);
}

#[tokio::test]
async fn a_tool_that_the_step_did_not_offer_is_unknown() {
    async fn narrow(turn: &mut Turn) -> Result<()> {
        while let Some(mut step) = turn.step().await? {
            step.use_tools(&["a"]);
            let reply = step.request().await?;
            step.call_tools(&reply).await?;
        }
        Ok(())
    }
    let tools = ["a", "b"].map(|name| constant(name, "ran"));
    let rig = Rig::new(call("b", ""), |agent| agent.tools(tools).run_loop(narrow)).await;
    let hidden = error(UnknownTool, r#"There is no tool "b". The tools are: ["a"]."#);
    assert_eq!(rig.run().await, [hidden]);
}
