use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use dsh_core::budget::Budget;
use dsh_core::sandbox::Sandbox;
use dsh_core::session::store::Filter;
use dsh_core::session::{Log, SessionState};
use dsh_core::subagent::{Forked, Fresh, Subagent};
use dsh_core::testing::{call, check_subagents};
use dsh_tools::subagents::in_background;
use dsh_tools::{agent_tool, file_tools, question_tool, subagent_tools, typed_agent_tool};

use super::*;

fn sub(prompt: impl Into<String>) -> String {
    line("subagent", json!({ "prompt": prompt.into() }))
}

fn later(prompt: impl Into<String>) -> String {
    line("subagent", json!({ "prompt": prompt.into(), "run_in_background": true }))
}

/// Pays.
#[tool]
async fn pay(count: State<AtomicUsize>) -> String {
    format!("Paid {}.", count.fetch_add(1, SeqCst) + 1)
}

fn paying(builder: HarnessBuilder) -> HarnessBuilder {
    let asking = pay().policy(|_: Call| async { Ok(Verdict::ask("it costs")) });
    builder.plugin(subagent_tools).state(AtomicUsize::new(0)).tool(asking)
}

impl User {
    async fn child(&self, at: usize) -> Log {
        self.harness.read_session(Subagent::all(&self.local())[at].id()).await.unwrap()
    }

    async fn at_rest(&self) {
        eventually(|| in_background(&self.local()).is_empty()).await;
        self.agent.idle().await.unwrap();
    }

    async fn until_child_asks_its_model(&self, at: usize) {
        let is_asking = |it: &Subagent| {
            self.harness
                .agents()
                .get(it.id())
                .is_some_and(|it| it.local().unwrap().session().read(Log::in_step))
        };
        eventually(|| Subagent::all(&self.local()).get(at).is_some_and(is_asking)).await;
    }
}

fn ending(log: &Log) -> Option<EndReason> {
    log.records().rev().find_map(|it| {
        if let LogEvent::TurnEnd(end) = &it.event { Some(end.reason.clone()) } else { None }
    })
}

#[tokio::test]
async fn the_providers_keep_the_contract() {
    check_subagents(Harness::builder(), Fresh).await;
    check_subagents(Harness::builder(), Forked).await;
    check_subagents(harness(), Preset::new("own").model(MODEL)).await;
}

#[tokio::test]
async fn a_child_has_a_linked_log_that_is_empty_or_forked_and_goes_with_its_parent() -> Result<()> {
    let harness = harness().plugin(subagent_tools).start().await?;
    let user = User { agent: harness.agent(MODEL).owner("ada").create().await?, harness };
    let held = user.local().maintain()?;
    let both = format!("{}\n{}", sub("One"), line("subagent_fork", json!({ "prompt": "Two" })));
    let runs = [user.agent.run("Earlier").start().await?, user.agent.run(both).start().await?];
    drop(held);
    let [_, both] = runs;
    assert_eq!(
        both.await?.text(),
        "Heard: One\n[agent-1 has finished]\nHeard: Two\n[agent-2 has finished]"
    );
    let (fresh, fork) = (user.child(0).await, user.child(1).await);
    assert_eq!(
        (fresh.history().len(), fork.history().len(), fork.history().get(0).unwrap().text()),
        (2, 4, "Earlier".into())
    );
    let header = fresh.header();
    assert_eq!(
        (header.parent.as_ref(), header.owner.as_ref(), header.depth),
        (Some(user.agent.id()), Some(&"ada".into()), 1)
    );

    let outside = || user.harness.agent(MODEL).owner("ada");
    assert_has(
        &outside().open(&header.id).await.unwrap_err().to_string(),
        "only inside its parent",
    );
    assert_has(
        &outside().fork(&header.id).create().await.unwrap_err().to_string(),
        "its parent's guards",
    );
    user.agent.dispose().await?;
    user.harness.delete_session(user.agent.id()).await?;
    assert_eq!(user.harness.list_sessions(Filter::all()).await?.sessions, []);
    Ok(())
}

#[tokio::test]
async fn children_run_at_once_and_at_most_three_deep() -> Result<()> {
    let barrier = Arc::new(tokio::sync::Barrier::new(3));
    let meet =
        Tool::new("meet", "", move |_: NoArgs| async move { Ok(barrier.wait().await.is_leader()) });
    let user = User::of(harness().plugin(subagent_tools).plugin(question_tool).tool(meet)).await?;
    assert_eq!(
        user.agent
            .run(vec![sub("meet {}"); 3].join("\n"))
            .await?
            .text()
            .matches("has finished")
            .count(),
        3
    );
    let deep = user.agent.run(sub(sub(sub(sub("Hi"))))).await?.text();
    assert!(
        deep.starts_with("Subagents may lie only 3 deep") && deep.contains("[agent-4.1.1 has"),
        "{deep}"
    );
    let question =
        line("ask_user_question", json!({ "questions": [{ "id": "a", "question": "Why?" }] }));
    assert_has(&user.agent.run(sub(question)).await?.text(), "can't ask the user");
    user.fails("subagent", json!({ "prompt": "Hi", "provider": "other" }), r#"["fork", "fresh"]"#)
        .await;
    Ok(())
}

#[tokio::test]
async fn a_child_never_has_more_permission_or_budget_than_its_parent() -> Result<()> {
    /// Its sandbox.
    #[tool(read_only)]
    async fn rights(agent: LocalAgent, sandbox: Inject<Sandbox>) -> String {
        format!("{} {}", sandbox.mode(&agent), sandbox.has_network(&agent))
    }
    let no_payments = |ctx: Context| async move {
        ctx.on(|call: PreExecute| async move {
            Ok(if call.name() == "pay" { Verdict::deny("not you") } else { Verdict::Allow })
        });
        Ok(())
    };
    let bold = Preset::new("bold")
        .tool(rights)
        .tool(pay)
        .plugin(SandboxPolicy::new().mode(Mode::FullAccess).network());
    let harness =
        paying(harness()).plugin(MemoryFs::new()).plugin(file_tools).tool(rights).start().await?;
    let agent = harness
        .agent(MODEL)
        .deny_tools(["write"])
        .plugin(no_payments)
        .tool(agent_tool("bold", "", bold));
    let user = User { agent: agent.create().await?, harness };
    for tool in ["subagent", "subagent_fork", "bold"] {
        let said = user.ok(tool, json!({ "prompt": "pay {}\nwrite {}\nrights {}" })).await;
        assert!(
            said.contains("not you\nThere is no tool \"write\"")
                && said.contains("workspace-write false"),
            "{said}"
        );
    }
    assert_has(
        &user.ok("bold", json!({ "prompt": "read {}" })).await,
        r#"The tools are: ["pay", "rights"]"#,
    );
    for (mode, expected) in
        [(Mode::ReadOnly, "read-only false"), (Mode::FullAccess, "danger-full-access true")]
    {
        user.local().context().get::<Sandbox>().unwrap().set_mode(&user.local(), mode).await?;
        assert_has(&user.agent.run(sub(sub("rights {}"))).await?.text(), expected);
    }

    let agent = user.harness.agent(MODEL).plugin(Budget::per_session().steps(3)).create().await?;
    assert!(matches!(agent.run(sub(sub("rights {}"))).await?.reason, EndReason::Limit { .. }));
    let user = User { agent, ..user };
    assert_eq!(user.child(0).await.position().step, 1);
    Ok(())
}

#[tokio::test]
async fn no_task_outlasts_a_budget_per_turn_or_escapes_one_that_comes_later() -> Result<()> {
    let user = User::of(harness().plugin(subagent_tools)).await?;
    user.agent.run(sub("Hi")).await?;
    user.harness.context().plugin(Budget::per_turn().steps(3)).ready().await?;
    let again = line("send_message", json!({ "subagent_id": "agent-1", "message": "nothing {}" }));
    assert!(matches!(
        user.agent.run([&*again; 4].join("\n")).await?.reason,
        EndReason::Limit { .. }
    ));
    let steps = user
        .child(0)
        .await
        .records()
        .filter(|it| matches!(it.event, LogEvent::StepStart(_)))
        .count();
    assert_eq!((steps, in_background(&user.local())), (3, vec![]));
    Ok(())
}

#[tokio::test]
async fn approvals_surface_at_the_parent_through_a_restart() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let start = async || {
        let harness = paying(harness()).store(jsonl_store(folder.path())).start().await?;
        Ok::<_, Error>(User { agent: harness.agent(MODEL).open("one").await?, harness })
    };
    let user = start().await?;
    let first = user.agent.run(sub(sub("pay {}\npay {}"))).await?.asks.remove(0);
    assert_eq!(
        (&*first.to_approve().unwrap().name, &*first.text),
        ("pay", "agent-1: agent-1.1: it costs")
    );
    user.harness.shutdown().await?;

    let user = start().await?;
    let second = user.agent.answer(&first.id, Answer::approve("ada")).await?.asks.remove(0);
    let said = user.agent.answer(&second.id, Answer::reject("ada", "once will do")).await?.text();
    assert!(
        said.starts_with("Paid 1.\nThe call was denied") && said.contains("once will do"),
        "{said}"
    );
    assert_eq!(user.harness.list_sessions(Filter::all()).await?.sessions.len(), 3);
    Ok(())
}

#[tokio::test]
async fn a_cancel_reaches_children_in_the_foreground_and_the_background() -> Result<()> {
    let user = User::of(harness().plugin(subagent_tools)).await?;
    user.agent.run(later("hang")).await?;
    let run = user.agent.run(sub("hang")).start().await?;
    user.until_child_asks_its_model(1).await;
    user.agent.cancel().await?;
    assert!(matches!(run.await?.reason, EndReason::Cancelled { .. }));
    user.agent.run(later("hang")).await?;
    user.until_child_asks_its_model(2).await;
    let turns = user.agent.log().await?.position().turn;
    user.agent.cancel().await?;
    user.at_rest().await;
    eventually(|| user.harness.agents().list().len() == 1).await;
    for at in 0..3 {
        assert_eq!(
            ending(&user.child(at).await),
            Some(dsh_core::session::event::CancelCause::Parent.into())
        );
    }
    assert_eq!(user.agent.log().await?.position().turn, turns);
    user.agent.run("Hi").await?;
    assert_eq!(user.told("subagents").concat().matches("was stopped").count(), 2);
    Ok(())
}

#[tokio::test]
async fn a_child_in_the_background_reports_answers_and_can_be_continued_and_stopped() -> Result<()>
{
    let user = User::of(paying(harness())).await?;
    user.agent.run(later(line("report", json!({ "output": "Halfway." })))).await?;
    user.at_rest().await;
    let told = user.told("subagents");
    assert!(
        told.len() == 2 && told[0].contains("Halfway.") && told[1].contains("It has been told."),
        "{told:?}"
    );

    let user = user.resumed().await?;
    let send = async |message| {
        user.ok("send_message", json!({ "subagent_id": "agent-1", "message": message })).await
    };
    send("pay {}").await;
    user.at_rest().await;
    assert_has(&user.told("subagents")[2], "Call `wait_agent`");
    assert_has(&user.ok("list_agents", json!({})).await, "agent-1 (fresh) is waiting");
    user.fails(
        "send_message",
        json!({ "subagent_id": "agent-1", "message": "Well?" }),
        "waits for the user",
    )
    .await;
    let (asked, paid) =
        user.asked("wait_agent", json!({ "subagent_id": "agent-1" }), Answer::approve("ada")).await;
    assert_eq!(
        (&*asked, &*paid.result.text()),
        ("agent-1: it costs", "Paid 1.\n[agent-1 has finished]")
    );

    send("hang").await;
    user.until_child_asks_its_model(0).await;
    assert_has(&user.ok("list_agents", json!({})).await, "is at work");
    send("And now?").await;
    user.ok("interrupt_agent", json!({ "agent_id": "agent-1" })).await;
    user.at_rest().await;
    assert_has(&user.told("subagents").concat(), "Heard: And now?");
    assert_eq!(user.child(0).await.position().turn, 4);
    user.fork()
        .await?
        .fails(
            "send_message",
            json!({ "subagent_id": "agent-1", "message": "Hi" }),
            "no such subagent",
        )
        .await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn after_a_shutdown_the_parent_finds_its_children_again() -> Result<()> {
    let (folder, naps) = (tempfile::tempdir()?, Arc::new(AtomicUsize::new(0)));
    let start = async || {
        let naps = naps.clone();
        let nap = Tool::new("nap", "", move |_: NoArgs| async move {
            naps.fetch_add(1, SeqCst);
            tokio::time::sleep(Duration::from_secs(3)).await;
            Ok("Rested.")
        });
        let harness = harness()
            .plugin(subagent_tools)
            .tool(nap)
            .store(jsonl_store(folder.path()))
            .start()
            .await?;
        Ok::<_, Error>(User { agent: harness.agent(MODEL).open("one").await?, harness })
    };
    let user = start().await?;
    user.agent.run(later("nap {}")).await?;
    drop(user.agent.run(sub("nap {}")).start().await?);
    eventually(|| naps.load(SeqCst) == 2).await;
    let began = tokio::time::Instant::now();
    user.harness.shutdown().await?;
    assert!(began.elapsed() <= Duration::from_secs(3));

    let user = start().await?;
    assert_eq!(
        user.harness
            .list_sessions(Filter::all().state(SessionState::Unfinished))
            .await?
            .sessions
            .len(),
        3
    );
    user.agent.proceed().await?;
    user.at_rest().await;
    let results = Vec::from_iter(
        user.agent.history().await?.iter().filter_map(|it| Some(it.tool_result()?.text())),
    );
    assert_eq!((&*results[1], naps.load(SeqCst)), ("Rested.\n[agent-2 has finished]", 2));
    assert!(matches!(&user.told("subagents")[..], [one] if one.contains("Rested.")));
    Ok(())
}

#[tokio::test]
async fn an_agent_as_a_tool_gives_a_typed_answer_for_its_caller() -> Result<()> {
    #[derive(serde::Serialize, serde::Deserialize, JsonSchema)]
    struct Rating {
        stars: u8,
    }
    impl PromptValue for Rating {
        const NAME: &'static str = "rating";
    }
    /// The last rating.
    #[tool(read_only)]
    async fn earlier(rating: With<Rating>) -> u8 {
        rating.stars
    }
    let critic = ScriptedModel::new([call("earlier", "{}"), say("Fine."), say(r#"{"stars": 4}"#)])
        .provider("critic");
    let rate = typed_agent_tool::<Rating>(
        "rate",
        "Rates.",
        Preset::new("critic").model("critic/model").tool(earlier),
    );
    let user = User::of(harness().plugin(critic).tool(rate)).await?;
    assert_eq!(
        user.start("rate", json!({ "prompt": "Tea" })).with(Rating { stars: 2 }).await?.text(),
        r#"{"stars":4}"#
    );
    assert!(
        user.child(0)
            .await
            .history()
            .iter()
            .any(|it| it.tool_result().is_some_and(|it| it.text() == "2"))
    );
    Ok(())
}

#[tokio::test]
async fn it_replays_and_survives_crashes_of_the_whole_family() -> Result<()> {
    let fixed = || {
        Tool::new("pay", "", |_: NoArgs| async { Ok("Paid.") })
            .policy(|_: Call| async { Ok(Verdict::ask("it costs")) })
    };
    let setup = |it: HarnessBuilder| {
        it.plugin(subagent_tools).tool(fixed()).tool(agent_tool("own", "", Preset::new("own")))
    };
    let together = [
        sub(sub("pay {}")),
        line("subagent_fork", json!({ "prompt": "Two" })),
        line("own", json!({ "prompt": "Three" })),
    ];
    replays_and_survives(&["Hi".into(), together.join("\n")], setup).await
}

#[tokio::test(start_paused = true)]
async fn a_task_in_the_background_survives_crashes() -> Result<()> {
    // It ends well after its parent's turn.
    let nap = Tool::new("nap", "", |_: NoArgs| async {
        tokio::time::sleep(Duration::from_secs(3)).await;
        Ok("Rested.")
    });
    survives(&[later("nap {}")], |it| it.plugin(subagent_tools).tool(nap.clone().idempotent()))
        .await
}

#[test]
fn it_unloads_without_a_trace() {
    unloads([subagent_tools.into_plugin()], harness(), &[sub("Hi"), later("Hi"), later("hang")]);
}
