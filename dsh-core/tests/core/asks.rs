//! Approvals and questions.

use std::time::Duration;

use dsh_core::agent::Status;
use dsh_core::model::LlmStream;
use dsh_core::prelude::*;
use dsh_core::session::event::AskKind;
use dsh_core::session::store::Filter;
use dsh_core::session::{LogEvent, SessionState};
use dsh_core::testing::{assert_logged, assert_replays, call};
use dsh_core::tool::{Asking, Execute, Guard, PostExecute};
use tokio::time::sleep;

use crate::support::*;

const NOT_RUN: &str = "The turn was interrupted before this call started. It did not run.";

/// A shop whose model looks, pays and ships, in any number of processes.
#[derive(Default)]
struct Shop {
    disk: Disk,
    ran: Notes,
}

impl Shop {
    async fn process(&self) -> Result<Rig> {
        let model = calling(call("look", "").call("pay", "{}").call("ship", ""));
        let harness = self.disk.start(&model).await?;
        let tools = ["look", "pay", "ship"].map(|name| self.ran.tool(name));
        let agent = harness.agent(MODEL).tools(tools).plugin(ask_before_paying).open("a").await?;
        Ok(Rig { harness, agent, model })
    }

    async fn parked(&self) -> Result<(Rig, Outcome)> {
        let rig = self.process().await?;
        let outcome = rig.agent.run("buy").await?;
        assert_eq!((&outcome.reason, self.ran.take()), (&EndReason::Waiting, vec!["look".into()]));
        Ok((rig, outcome))
    }
}

#[tokio::test]
async fn another_process_answers_once_while_the_first_still_has_its_handle() -> Result<()> {
    let shop = Shop::default();
    let (first, waiting) = shop.parked().await?;
    let [ask] = &waiting.asks[..] else { panic!("{waiting:?}") };
    assert_eq!((&*ask.call.name, &*ask.text, &ask.kind), ("pay", "it costs", &AskKind::Approval));

    let second = shop.process().await?;
    let listed = second.harness.list_sessions(Filter::all().state(SessionState::Waiting)).await?;
    assert_eq!((listed.sessions.len(), second.agent.asks().await?), (1, waiting.asks.clone()));
    let outcome = second.agent.answer(&ask.id, Answer::approve("ada")).await?;
    assert_eq!((&outcome.prompt, outcome.steps), (&waiting.prompt, 2));
    assert_eq!((outcome.text(), second.model.requests().len()), ("look | pay | ship".into(), 1));
    assert_logged(&second.harness, &second.model).await;

    assert_fails(first.agent.answer(&ask.id, Answer::approve("bob")).await, "open elsewhere");
    second.harness.shutdown().await?;
    assert_eq!(first.agent.asks().await?, []);
    assert_fails(first.agent.answer(&ask.id, Answer::approve("bob")).await, "answered already");
    assert_eq!(first.agent.attach(waiting.prompt).await?, outcome);
    assert_eq!(shop.ran.take(), ["pay", "ship"]);
    let log = first.agent.log().await?;
    let answers = log.records().filter_map(|record| match &record.event {
        LogEvent::Answered(answered) => Some(&answered.answer),
        _ => None,
    });
    assert!(answers.eq([&Answer::approve("ada")]));
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn of_answers_that_race_in_two_processes_one_counts() -> Result<()> {
    for _ in 0..100 {
        let shop = Shop::default();
        let ((first, waiting), second) = (shop.parked().await?, shop.process().await?);
        let answer =
            |rig: &Rig| tokio::spawn(rig.agent.answer(&waiting.asks[0].id, Answer::approve("a")));
        let racing = [answer(&first), answer(&second), answer(&first), answer(&second)];
        let outcomes = futures_util::future::try_join_all(racing).await?;
        assert_eq!(
            outcomes.iter().flatten().filter(|it| it.is_completed()).count(),
            1,
            "{outcomes:?}"
        );
        assert_eq!(shop.ran.take(), ["pay", "ship"]);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_parked_turn_has_no_task_and_looking_at_it_logs_nothing() -> Result<()> {
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let (shop, before) = (Shop::default(), tasks());
    let (Rig { agent, .. }, waiting) = shop.parked().await?;
    let len = agent.log().await?.len();
    assert_eq!(agent.proceed().await?, waiting);
    assert_eq!(agent.attach(waiting.prompt.clone()).await?, waiting);
    settle().await;
    assert_eq!((tasks(), agent.status().await?), (before, Status::Idle));
    agent.dispose().await?;
    assert_eq!(shop.process().await?.agent.log().await?.len(), len);
    Ok(())
}

#[tokio::test]
async fn a_rejection_tells_the_model_why_and_the_run_streams_only_what_is_new() -> Result<()> {
    let shop = Shop::default();
    let agent = shop.process().await?.agent;
    let before = events(agent.run("buy")).await;
    let [.., RunEvent::Asked { ask }, RunEvent::Finished(_)] = &before[..] else {
        panic!("{before:?}")
    };
    assert_fails(agent.answer(&ask.id, Answer::reply("ada", 1)).await, "approve or reject it");
    assert_fails(agent.answer("other", Answer::approve("ada")).await, "is not waiting");

    let after = events(agent.answer(&ask.id, Answer::reject("ada", "too dear"))).await;
    let RunEvent::ToolResult { result, .. } = &after[0] else { panic!("{after:?}") };
    assert_eq!(
        result.text(),
        "The call was denied, and did not run: it was not approved: too dear"
    );
    assert_eq!(shop.ran.take(), ["look", "ship"]);
    Ok(())
}

#[tokio::test]
async fn an_approval_serves_one_call_and_lifts_no_guard() -> Result<()> {
    let (ran, harness) =
        (Notes::default(), start(&calling(call("pay", "").call("pay", ""))).await?);
    let agent =
        harness.agent(MODEL).tool(ran.tool("pay")).plugin(ask_before_paying).create().await?;
    let first = agent.run("buy").await?;
    let second = agent.answer(&first.asks[0].id, Answer::approve("ada")).await?;
    assert_ne!(first.asks[0].call.id, second.asks[0].call.id);
    harness.context().on(|_: &Guard| Some("closed".to_owned()));
    let outcome = agent.answer(&second.asks[0].id, Answer::approve("ada")).await?;
    assert_eq!(outcome.text(), "pay | The call was denied, and did not run: closed");
    assert_eq!(ran.take(), ["pay"]);
    Ok(())
}

#[tokio::test]
async fn an_ask_binds_a_build_that_has_lost_its_policy() -> Result<()> {
    let shop = Shop::default();
    let log = shop.parked().await?.0.agent.log().await?;
    let harness = Disk::cut_after(&log, "ask/opened").await?.start(&echo()).await?;
    let agent =
        harness.agent(MODEL).tool(shop.ran.tool("pay")).allow_fewer_guards().open("a").await?;
    assert_eq!((agent.proceed().await?.reason, shop.ran.take()), (EndReason::Waiting, vec![]));
    Ok(())
}

#[tokio::test]
async fn only_a_cancel_or_a_persons_prompt_closes_a_parked_turn() -> Result<()> {
    for cancels in [true, false] {
        let shop = Shop::default();
        let (Rig { agent, .. }, parked) = shop.parked().await?;
        agent.steer("hurry").await?;
        let queued = agent.run(Message::context("timer", "tick")).await?;
        assert_eq!((queued.reason, &queued.asks), (EndReason::Waiting, &parked.asks));

        let other = shop.process().await?;
        if cancels {
            other.agent.cancel().await?;
        } else {
            other.agent.follow_up("never mind").await?;
        }
        let ended = other.agent.attach(parked.prompt).await?;
        assert_eq!(ended.reason, if cancels { BY_USER } else { EndReason::Interrupted });
        let history = other.agent.history().await?;
        let results = history.iter().filter_map(|it| Some(it.tool_result()?.text()));
        assert!(results.take(3).eq(["look", NOT_RUN, NOT_RUN]));
        assert_fails(
            other.agent.answer(&parked.asks[0].id, Answer::approve("a")).await,
            "not waiting",
        );
        assert!(!shop.ran.take().contains(&"pay".to_owned()));
    }
    Ok(())
}

#[tokio::test]
async fn a_run_that_said_waiting_can_still_be_cancelled() -> Result<()> {
    let shop = Shop::default();
    let agent = shop.process().await?.agent;
    let mut run = agent.run("buy");
    assert_eq!((&mut run).await?.reason, EndReason::Waiting);
    run.cancel();
    assert_eq!(run.await?.reason, BY_USER);
    assert_whole(&agent.log().await?);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_listener_answers_at_once_and_one_that_fails_or_stalls_never_approves() -> Result<()> {
    let shop = Shop::default();
    let (Rig { harness, agent, .. }, parked) = shop.parked().await?;
    let failing = harness.context().on(|_: Asking| async { panic!("boom") });
    assert_eq!(agent.proceed().await?.asks, parked.asks);
    failing.dispose().await?;

    let stalled = harness.context().on(|_: Asking| std::future::pending());
    let run = agent.proceed().start().await?;
    settle().await;
    assert_eq!((agent.status().await?, shop.ran.take()), (Status::Running, vec![]));
    drop(agent.answer(&parked.asks[0].id, Answer::approve("ada")).start().await?);
    assert_eq!(run.await?.text(), "look | pay | ship");
    stalled.dispose().await?;

    let parks = count(&agent.log().await?, "turn/park");
    harness.context().on(|_: Asking| async { Ok(Some(Answer::approve("a script"))) });
    assert_eq!(agent.run("again").await?.text(), "look | pay | ship");
    assert_eq!(count(&agent.log().await?, "turn/park"), parks);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn calls_that_have_started_finish_and_an_answer_meanwhile_is_not_missed() -> Result<()> {
    let slow = Tool::new("slow", "", |_: NoArgs| async {
        sleep(Duration::from_secs(1)).await;
        Ok("slow")
    });
    let harness = start(&calling(call("slow", "").call("pay", ""))).await?;
    let tools = [slow.parallel(), Notes::default().tool("pay").parallel()];
    let agent = harness.agent(MODEL).tools(tools).plugin(ask_before_paying).create().await?;
    let run = under_way(&agent, "buy").await?;
    drop(agent.answer(&agent.asks().await?[0].id, Answer::approve("ada")).start().await?);
    assert_eq!(run.await?.text(), "slow | pay");
    assert_eq!(count(&agent.log().await?, "turn/park"), 0);
    Ok(())
}

#[tokio::test]
async fn a_loop_cannot_swallow_a_park() -> Result<()> {
    let after = Notes::default();
    let notes = after.clone();
    let stubborn = async move |turn: &mut Turn| {
        while let Ok(Some(mut step)) = turn.step().await {
            let reply = step.request().await?;
            notes.add(step.call_tools(&reply).await.is_ok());
        }
        Ok(())
    };
    let harness = start(&calling(call("pay", ""))).await?;
    let agent = harness.agent(MODEL).tool(named_tool("pay")).plugin(ask_before_paying);
    let agent = agent.run_loop(stubborn).create().await?;
    assert_eq!((agent.run("buy").await?.reason, after.take()), (EndReason::Waiting, vec![]));
    Ok(())
}

fn booking(quotes: &Notes) -> Tool {
    let quotes = quotes.clone();
    let book = move |_: NoArgs, call: Call| async move {
        let quote = async {
            quotes.add("quoted");
            Ok(120)
        };
        let price: u32 = call.memo("quote", quote).await?;
        let out = call.ask_with("seat", "Which seat?", json!(["1A", "2B"])).await?;
        Ok(format!("{price} {out} {}", call.ask("seat", "And back?").await?))
    };
    Tool::new("book", "", book).resumable().parallel()
}

#[tokio::test]
async fn a_tool_is_entered_again_for_each_answer_with_its_memos() -> Result<()> {
    let (disk, quotes, model) = (Disk::default(), Notes::default(), calling(call("book", "")));
    let process =
        async || Ok::<_, Error>(disk.start(&model).await?.agent(MODEL).tool(booking(&quotes)));
    let first = process().await?.open("a").await?.run("book").await?;
    assert_eq!(
        (&*first.asks[0].text, &first.asks[0].details),
        ("Which seat?", &json!(["1A", "2B"]))
    );

    let agent = process().await?.open("a").await?;
    assert_fails(agent.answer(&first.asks[0].id, Answer::approve("ada")).await, "reply to it");
    let second = agent.answer(&first.asks[0].id, Answer::reply("ada", "1A")).await?;
    let agent = process().await?.open("a").await?;
    let done = agent.answer(&second.asks[0].id, Answer::reply("ada", "2B")).await?;
    assert_eq!((done.text(), quotes.take()), (r#"120 "1A" "2B""#.into(), vec!["quoted".into()]));

    let folder = tempfile::tempdir()?;
    agent.log().await?.write_jsonl(folder.path().join("a.jsonl"))?;
    assert_replays(folder.path().join("a.jsonl"), &process().await?.create().await?).await;
    Ok(())
}

#[tokio::test]
async fn what_finished_behind_a_question_is_kept_and_reviewed_once() -> Result<()> {
    let (ran, harness) =
        (Notes::default(), start(&calling(call("book", "").call("fast", ""))).await?);
    harness.context().on(|event: PostExecute, next: Next<PostExecute>| async {
        Ok(next.run(event).await?.and("!"))
    });
    let tools = [booking(&Notes::default()), ran.tool("fast").parallel()];
    let slow_start = |ctx: Context| async move {
        ctx.on(|call: Execute, next: Next<Execute>| async move {
            tokio::task::yield_now().await;
            next.run(call).await
        });
        Ok(())
    };
    let agent = harness.agent(MODEL).tools(tools).plugin(slow_start).create().await?;
    let parked = agent.run("book").await?;
    assert_eq!(ran.take(), ["fast"]);
    let done = agent.answer(&parked.asks[0].id, Answer::reject("ada", "not now")).await?;
    assert_eq!(
        (done.text(), ran.take()),
        ("The user declined to answer: not now! | fast!".into(), vec![])
    );
    Ok(())
}

#[tokio::test]
async fn a_tool_that_cannot_be_entered_again_cannot_ask() -> Result<()> {
    let plain =
        Tool::new("book", "", |_: NoArgs, call: Call| async move { Ok(call.ask("k", "?").await?) });
    let harness = start(&calling(call("book", ""))).await?;
    let outcome = harness.agent(MODEL).tool(plain).create().await?.run("book").await?;
    assert_eq!(outcome.text(), "`book` uses `ask`, so it must be declared `resumable`");
    Ok(())
}

#[tokio::test]
async fn another_build_finishes_a_parked_turn_with_its_own_prompt_and_loop() -> Result<()> {
    async fn sign_off(turn: &mut Turn) -> Result<()> {
        turn.add_input("Sign off.");
        if let Some(mut step) = turn.step().await? {
            step.request().await?;
        }
        Ok(())
    }
    let shop = Shop::default();
    let parked = shop.parked().await?.1;
    let model = echo();
    let harness = shop.disk.start(&model).await?;
    let tools = ["pay", "ship"].map(|name| shop.ran.tool(name));
    let agent = harness.agent(MODEL).tools(tools).plugin(ask_before_paying).system("Version 2.");
    let agent = agent.run_loop(sign_off).open("a").await?;
    let outcome = agent.answer(&parked.asks[0].id, Answer::approve("ada")).await?;

    assert_eq!((outcome.text(), shop.ran.take()), ("re: Sign off.".into(), vec!["pay".into()]));
    let said =
        ["buy", "look()pay()ship()", "-> look", "-> pay", "-> error", "Sign off.", "re: Sign off."];
    assert_eq!(transcript(&agent).await?, said);
    assert_eq!(model.requests()[0].header().system, "Version 2.");
    assert_eq!(count(&agent.log().await?, "turn/restart"), 1);
    assert_logged(&harness, &model).await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_pause_outlasts_an_answer() -> Result<()> {
    let shop = Shop::default();
    let (Rig { agent, .. }, parked) = shop.parked().await?;
    agent.pause().await?;
    let answered = agent.answer(&parked.asks[0].id, Answer::approve("ada")).await?;
    assert_eq!((answered.reason, shop.ran.take()), (EndReason::Waiting, vec![]));
    assert_eq!(agent.log().await?.state(), SessionState::Paused);
    assert_eq!(agent.proceed().await?.text(), "look | pay | ship");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_comes_during_a_shutdown_is_left_to_the_next_process() -> Result<()> {
    let shop = Shop::default();
    let (parked, harness) = (shop.parked().await?.1, shop.disk.start(&echo()).await?);
    let _busy = under_way(&harness.agent(MODEL).create().await?, "hang").await?;
    let late = async {
        settle().await;
        let agent = harness.agent(MODEL).tool(shop.ran.tool("pay")).plugin(ask_before_paying);
        let run = agent.open("a").await?.answer(&parked.asks[0].id, Answer::approve("ada"));
        Ok::<_, Error>(run.await?.reason)
    };
    let (stopped, reason) = tokio::join!(harness.shutdown(), late);
    assert_eq!((stopped?, reason?, shop.ran.take()), ((), EndReason::Waiting, vec![]));
    assert_eq!(shop.process().await?.agent.proceed().await?.text(), "look | pay | ship");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_policy_that_hangs_does_not_hold_up_the_cancel_of_a_parked_turn() -> Result<()> {
    let Rig { harness, agent, .. } = Shop::default().parked().await?.0;
    harness.context().on(|_: PostExecute, _: Next<PostExecute>| std::future::pending());
    agent.cancel().await?;
    tokio::time::timeout(Duration::from_secs(11), agent.idle()).await??;
    assert_whole(&agent.log().await?);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_run_says_waiting_only_once_a_plugins_side_request_has_freed_the_writer() -> Result<()> {
    let shop = Shop::default();
    let Rig { harness, agent, .. } = shop.process().await?;
    harness.context().on(|event: LlmStream, next: Next<LlmStream>| async move {
        sleep(Duration::from_secs(if event.request().extra().is_empty() { 0 } else { 5 })).await;
        next.run(event).await
    });
    let title =
        tokio::spawn(agent.local().unwrap().side("title").message("Name it.").into_future());
    settle().await;
    let parked = agent.run("buy").await?;
    let other = shop.process().await?.agent;
    assert!(other.answer(&parked.asks[0].id, Answer::approve("ada")).await?.is_completed());
    Ok(title.await?.map(drop)?)
}

#[tokio::test(start_paused = true)]
async fn a_memo_that_runs_beside_a_question_finishes_before_the_turn_parks() -> Result<()> {
    let quotes = Notes::default();
    let noted = quotes.clone();
    let book = Tool::new("book", "", move |_: NoArgs, call: Call| async move {
        let quote = call.memo("quote", async {
            noted.add("quoted");
            sleep(Duration::from_secs(1)).await;
            Ok(120)
        });
        let nested = call.memo("again", async { Ok(call.ask("sure", "Sure?").await?) });
        let (price, seat) = tokio::try_join!(quote, call.ask("seat", "Which?"))?;
        Ok(format!("{price} {seat} {}", nested.await?))
    });
    let harness = start(&calling(call("book", ""))).await?;
    let agent = harness.agent(MODEL).tool(book.resumable()).create().await?;
    let mut outcome = agent.run("book").await?;
    while let Some(ask) = outcome.asks.pop() {
        outcome = agent.answer(ask.id, Answer::reply("ada", 1)).await?;
    }
    assert_eq!((outcome.text(), quotes.take()), ("120 1 1".into(), vec!["quoted".into()]));
    Ok(())
}

#[tokio::test]
async fn asking_again_and_again_about_a_call_that_is_to_be_repeated_keeps_its_ask() -> Result<()> {
    let (model, tool) = (calling(call("pay", "")), named_tool("pay").idempotent());
    let first =
        Disk::default().start(&model).await?.agent(MODEL).tool(tool.clone()).open("a").await?;
    first.run("buy").await?;
    let harness = Disk::cut_after(&first.log().await?, "tool/call").await?.start(&model).await?;
    harness.context().on(|_: Asking| async { Ok(None) });
    let agent = harness.agent(MODEL).tool(tool).plugin(ask_before_paying).open("a").await?;
    for _ in 0..5 {
        assert_eq!(agent.proceed().await?.asks.len(), 1);
    }
    assert_eq!(
        agent.answer(&agent.asks().await?[0].id, Answer::approve("ada")).await?.text(),
        "done"
    );
    Ok(())
}
