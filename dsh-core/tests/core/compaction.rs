//! Pruning and summarising a history, under pressure, on overflow and by hand.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dsh_core::compaction::{Compaction, CompactionEnded, Job, Strategy, estimate_tokens};
use dsh_core::cordis::testing::check_plugin;
use dsh_core::cordis::testing::proptest::prelude::*;
use dsh_core::cordis::testing::proptest::strategy::Strategy as _;
use dsh_core::cordis::testing::proptest::test_runner::RngSeed;
use dsh_core::model::LlmStream;
use dsh_core::model::{RequestError, Retry};
use dsh_core::prelude::*;
use dsh_core::session::event::Replacement;
use dsh_core::session::{ErrorCode, LogEvent, Request, RequestId};
use dsh_core::system_prompt::SystemPrompt;
use dsh_core::testing::{ScriptedModel, ScriptedReply, assert_logged, call, fail, say};

use crate::support::*;

const SUMMARY: &str = "<compacted-summary>\nSo far.\n</compacted-summary>";

/// Returns that many bytes.
#[tool]
async fn dump(bytes: usize) -> String {
    "é".repeat(bytes / 2)
}

/// A model with a window. `dump N` makes it call the tool, and it reports usage as it would count it.
fn model(
    window: u64,
    summary: impl Fn() -> ScriptedReply + Send + Sync + 'static,
) -> ScriptedModel {
    ScriptedModel::from_fn(move |request: &Request| {
        let tokens: u64 = request.messages().map(|message| estimate_tokens(message)).sum();
        match (request.id(), last_text(request).strip_prefix("dump ")) {
            _ if tokens > window => fail(ErrorCode::ContextWindowExceeded, "too long"),
            (RequestId::Side(_), _) => summary(),
            (_, Some(bytes)) => call("dump", format!(r#"{{"bytes":{bytes}}}"#)).usage(tokens, 9),
            _ => say("ok").usage(tokens, 5),
        }
    })
}

async fn agent_with(model: &ScriptedModel, compaction: Compaction) -> Result<(Harness, Agent)> {
    let harness = start(model).await?;
    let agent = harness.agent(MODEL).system("Hi.").tool(dump).plugin(compaction).open("a").await?;
    Ok((harness, agent))
}

fn words(tokens: usize) -> String {
    "word".repeat(tokens)
}

async fn editors(agent: &Agent) -> Result<Vec<String>> {
    let log = agent.log().await?;
    let edits = log.records().filter_map(|record| match &record.event {
        LogEvent::HistoryEdit(edit) => Some(edit.by.clone()),
        _ => None,
    });
    Ok(edits.collect())
}

async fn errors(agent: &Agent) -> Result<Vec<String>> {
    let log = agent.log().await?;
    let ends = log.records().filter_map(|record| record.event.decode::<CompactionEnded>()?.ok());
    Ok(ends.filter_map(|end| Some(end.error?.message)).collect())
}

#[tokio::test]
async fn nothing_is_pruned_below_the_threshold_and_pruning_alone_may_be_enough() -> Result<()> {
    let model = model(20_000, || say("So far."));
    let (harness, agent) = agent_with(&model, Compaction::new().context_window(10_000)).await?;
    agent.run("dump 20000").await?;
    assert_eq!(editors(&agent).await?, [""; 0]);

    agent.run("dump 20000").await?;
    assert_eq!(editors(&agent).await?, ["prune"]);
    let pruned = format!("{}\n[14880 bytes pruned]\n{}", "é".repeat(2048), "é".repeat(512));
    let history = agent.history().await?;
    let results: Vec<_> =
        history.iter().filter_map(|message| Some(message.tool_result()?.text())).collect();
    assert_eq!(results, [pruned.clone(), pruned]);
    assert!(
        serde_json::to_string(&agent.log().await?.records().collect::<Vec<_>>())?
            .contains(&"é".repeat(10_000))
    );
    assert_logged(&harness, &model).await;
    Ok(())
}

#[tokio::test]
async fn pressure_summarises_the_oldest_part_with_the_conversations_own_header() -> Result<()> {
    let model = model(2_000, || say("So far."));
    let (harness, agent) = agent_with(&model, Compaction::new().context_window(1_000)).await?;
    for prompt in [words(400), words(300), words(100), "last".into()] {
        agent.run(prompt).await?;
    }
    let texts: Vec<_> = agent.history().await?.iter().map(|message| message.text()).collect();
    assert_eq!(texts, [SUMMARY, "ok", &words(100), "ok", "last", "ok"]);

    let [.., before, summary, _] = &model.requests()[..] else { panic!("too few requests") };
    let (theirs, ours) = (before.header(), summary.header());
    assert_eq!(
        (&ours.system, &ours.tools, ours.settings.max_tokens),
        (&theirs.system, &theirs.tools, Some(8192))
    );
    assert_logged(&harness, &model).await;

    agent.dispose().await?;
    let stored = harness.read_session("a").await?;
    assert!(stored.history().iter().map(|message| message.text()).eq(texts));
    Ok(())
}

#[tokio::test]
async fn an_overflow_is_compacted_and_retried_even_if_the_first_summary_does_not_fit() -> Result<()>
{
    let model = model(1_000, || say("So far."));
    let (harness, agent) = agent_with(&model, Compaction::new()).await?;
    for prompt in [words(480), words(480), words(400)] {
        assert_eq!(agent.run(prompt).await?.text(), "ok");
    }
    let summaries =
        model.requests().into_iter().filter(|request| matches!(request.id(), RequestId::Side(_)));
    assert_eq!(summaries.map(|request| request.history().len()).collect::<Vec<_>>(), [4, 2]);
    assert_eq!(agent.history().await?.get(0).map(|first| first.text()).as_deref(), Some(SUMMARY));
    assert_logged(&harness, &model).await;
    Ok(())
}

#[tokio::test]
async fn a_prompt_that_no_request_can_hold_does_not_block_the_next() -> Result<()> {
    let model = model(3_000, || say("So far."));
    let (harness, agent) = agent_with(&model, Compaction::new()).await?;
    agent.run("first").await?;
    assert!(agent.run(words(10_000)).await.is_err());
    assert_eq!(agent.run("never mind").await?.text(), "ok");
    assert!(agent.history().await?.iter().any(|it| it.text().contains("[34880 bytes pruned]")));
    assert_logged(&harness, &model).await;
    Ok(())
}

/// The texts of the last request, after `prompts` with a fact that `fact` gives for each step.
async fn last_request_with_a_fact(
    compaction: Compaction,
    fact: fn(usize) -> String,
    prompts: &[String],
) -> Result<Vec<String>> {
    let model = model(1_000, || say("So far."));
    let (harness, agent) = agent_with(&model, compaction).await?;
    let (ctx, steps) = (harness.context(), AtomicUsize::new(0));
    ctx.get::<SystemPrompt>()
        .ok_or("no system prompt")?
        .fact(ctx, "place", move |_| fact(steps.fetch_add(1, Relaxed)))?;
    for prompt in prompts {
        agent.run(prompt.as_str()).await?;
    }
    assert_logged(&harness, &model).await;
    Ok(model
        .requests()
        .last()
        .ok_or("no request")?
        .messages()
        .map(|message| message.text())
        .collect())
}

#[tokio::test]
async fn the_facts_stay_in_view_in_the_step_that_compacts() -> Result<()> {
    let prompts = [words(850), words(200)];
    for compaction in [Compaction::new(), Compaction::new().context_window(1_000)] {
        let texts = last_request_with_a_fact(compaction, |_| "In Oslo.".into(), &prompts).await?;
        assert_eq!(texts[0], SUMMARY);
        assert_eq!(texts.iter().filter(|text| text.ends_with("In Oslo.")).count(), 1);
    }
    Ok(())
}

#[tokio::test]
async fn the_prompt_is_kept_whole_though_context_follows_it() -> Result<()> {
    let (fact, prompts) = (|step| format!("Day {step}."), [words(850), words(200)]);
    let texts = last_request_with_a_fact(Compaction::new(), fact, &prompts).await?;
    assert_eq!(texts[..2], [SUMMARY, &prompts[1]]);
    assert!(texts[2].ends_with("Day 1."));
    Ok(())
}

#[tokio::test]
async fn a_request_that_can_not_be_shortened_is_not_sent_again() -> Result<()> {
    let model = model(100, || say("So far."));
    let (_harness, agent) = agent_with(&model, Compaction::new()).await?;
    assert_eq!(
        agent.run(words(200)).await.map_err(|failure| failure.code),
        Err(ErrorCode::ContextWindowExceeded)
    );
    assert_eq!(model.requests().len(), 1);
    Ok(())
}

#[tokio::test]
async fn a_summary_that_fails_is_cut_off_or_is_no_smaller_loses_nothing_and_the_turn_goes_on()
-> Result<()> {
    for (reply, error) in [
        (fail(ErrorCode::Server, "down"), "down"),
        (say("So").cut_off(), "the model gave no whole summary"),
        (call("dump", "{}"), "the model gave no whole summary"),
        (say("Let me look.").call("dump", "{}"), "the model gave no whole summary"),
        (say(words(2_000)), "`summarise` changed nothing: its result is no smaller"),
    ] {
        let model = model(10_000, move || reply.clone());
        let (_harness, agent) = agent_with(&model, Compaction::new().context_window(1_000)).await?;
        agent.run(words(900)).await?;
        assert_eq!(agent.run("next").await?.text(), "ok");
        assert_eq!(
            (agent.history().await?.len(), errors(&agent).await?),
            (4, vec![error.to_owned()])
        );
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_prompt_waits_for_a_compaction_by_hand() -> Result<()> {
    let model = model(10_000, || say("So far."));
    let (harness, agent) = agent_with(&model, Compaction::new()).await?;
    agent.run(words(50)).await?;
    harness.context().on(|event: LlmStream, next: Next<LlmStream>| async move {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        next.run(event).await
    });
    let (local, compaction) = (agent.local().ok_or("not local")?, Compaction::new());
    let (compacted, ran) = tokio::join!(biased; compaction.compact(&local), agent.run("next"));
    assert!(compacted? && ran?.is_completed());
    assert_eq!(transcript(&agent).await?, [SUMMARY, "ok", "next", "ok"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn by_hand_it_needs_an_idle_agent_and_keeps_the_newest_message() -> Result<()> {
    let model = model(10_000, || say("So far."));
    let (harness, agent) = agent_with(&model, Compaction::new()).await?;
    let local = agent.local().ok_or("not local")?;
    let release = hold_steps(harness.context());
    let run = under_way(&agent, &words(50)).await?;
    assert_fails(Compaction::new().compact(&local).await, "try again when the agent is idle");
    release.cancel();
    run.await?;
    assert_eq!(
        [Compaction::new().compact(&local).await?, Compaction::new().compact(&local).await?],
        [true, false]
    );
    let stored = harness.read_session("a").await?;
    assert!(stored.history().iter().map(|message| message.text()).eq([SUMMARY, "ok"]));
    Ok(())
}

#[tokio::test]
async fn a_strategy_of_ones_own_can_not_part_a_call_from_its_result() -> Result<()> {
    struct Forget(std::ops::Range<usize>);

    #[cordis::service]
    impl Strategy for Forget {
        fn name(&self) -> &str {
            "forget"
        }

        async fn plan(&self, _: &Job) -> Result<Vec<Replacement>> {
            Ok(vec![Replacement { range: self.0.clone(), messages: Vec::new() }])
        }
    }
    let forget = |range| Compaction::with([Arc::new(Forget(range)) as Arc<dyn Strategy>]);
    let (_harness, agent) = agent_with(&model(10_000, || say("")), Compaction::new()).await?;
    agent.run("dump 10").await?;
    let local = agent.local().ok_or("not local")?;
    for range in [0..2, 2..3, 3..9, 0..usize::MAX] {
        assert_fails(forget(range).compact(&local).await, "the log can't take `history/replace`");
    }
    assert!(forget(std::ops::Range { start: 3, end: 1 }).compact(&local).await.is_err());
    assert!(forget(1..3).compact(&local).await?);
    assert_eq!(transcript(&agent).await?, ["dump 10", "ok"]);
    Ok(())
}

fn summaries(model: &ScriptedModel) -> Vec<Request> {
    model.requests().into_iter().filter(|it| matches!(it.id(), RequestId::Side(_))).collect()
}

#[tokio::test]
async fn a_failed_summary_is_not_asked_for_again_until_the_history_has_grown() -> Result<()> {
    let model = model(100_000, || fail(ErrorCode::Quota, "down"));
    let (_harness, agent) = agent_with(&model, Compaction::new().context_window(10_000)).await?;
    agent.run(words(7_000)).await?;
    // Pruning this helps, but not enough.
    agent.run("dump 20000").await?;
    for _ in 0..5 {
        agent.run("next").await?;
    }
    assert_eq!((summaries(&model).len(), errors(&agent).await?.len()), (1, 1));
    agent.run(words(400)).await?;
    agent.run("next").await?;
    assert_eq!(summaries(&model).len(), 2);
    Ok(())
}

#[tokio::test]
async fn a_reported_count_of_zero_does_not_hide_the_pressure() -> Result<()> {
    let model = ScriptedModel::from_fn(|_| say("ok").usage(0, 0));
    let (_harness, agent) = agent_with(&model, Compaction::new().context_window(1_000)).await?;
    agent.run(words(900)).await?;
    agent.run("next").await?;
    assert_eq!(editors(&agent).await?, ["summarise"]);
    Ok(())
}

#[tokio::test]
async fn an_overflow_is_compacted_though_other_failures_came_first() -> Result<()> {
    let down = || fail(ErrorCode::Server, "down");
    let long = fail(ErrorCode::ContextWindowExceeded, "too long");
    let model =
        ScriptedModel::new([say("ok"), down(), down(), down(), long, say("So far."), say("done")]);
    let (harness, agent) = agent_with(&model, Compaction::new()).await?;
    harness.context().on(|error: RequestError| async move {
        Ok((error.failure.code == ErrorCode::Server).then_some(Retry::Same))
    });
    agent.run(words(100)).await?;
    assert_eq!(agent.run("next").await?.text(), "done");
    Ok(())
}

#[tokio::test]
async fn after_a_resume_the_summary_goes_to_the_agents_new_model() -> Result<()> {
    let model = model(2_000, || say("So far."));
    let (harness, agent) = agent_with(&model, Compaction::new()).await?;
    agent.run(words(900)).await?;
    agent.dispose().await?;
    let newer = format!("{MODEL}-2");
    let compaction = Compaction::new().context_window(1_000);
    let agent = harness.agent(newer.as_str()).tool(dump).plugin(compaction).open("a").await?;
    agent.run("next").await?;
    assert_eq!(summaries(&model)[0].header().settings.model.to_string(), newer);
    assert_logged(&harness, &model).await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_cancel_during_a_summary_loses_nothing_and_blocks_nothing() -> Result<()> {
    let model = ScriptedModel::new([say("ok"), say("So").hang(), say("So far."), say("done")]);
    let (_harness, agent) = agent_with(&model, Compaction::new().context_window(1_000)).await?;
    agent.run(words(900)).await?;
    let run = under_way(&agent, "next").await?;
    assert_eq!(summaries(&model).len(), 1);
    agent.cancel().await?;
    assert!(!run.await.is_ok_and(|outcome| outcome.is_completed()));
    assert_eq!(editors(&agent).await?, [""; 0]);
    assert_eq!(agent.run("again").await?.text(), "done");
    Ok(())
}

#[test]
fn the_plugin_leaves_nothing_behind() {
    let prompt = |ctx: Context| async move {
        let Some(agents) = ctx.get::<dsh_core::agent::Agents>() else { return Ok(()) };
        if let Ok(agent) = agents.agent(MODEL).open("a").await {
            agent.run(words(300)).await.ok();
        }
        Ok(())
    };
    let harness = Harness::builder().plugin(model(1_000, || say("So far.")));
    let check = check_plugin(Compaction::new().context_window(700)).dependencies(harness);
    assert!(check.action("prompt", prompt).cases(64).try_run().is_ok());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_conversation_goes_on_and_each_request_is_the_one_in_the_log(
        prompts in prop::collection::vec(prop_oneof![
            (1..900usize).prop_map(words),
            (0..30_000usize).prop_map(|bytes| format!("dump {bytes}")),
        ], 1..14),
        window_is_known in any::<bool>(),
    ) {
        let conversation = async {
            let model = model(4_000, || say("So far."));
            let compaction = if window_is_known { Compaction::new().context_window(4_000) } else { Compaction::new() };
            let (harness, agent) = agent_with(&model, compaction).await?;
            for prompt in prompts {
                assert_eq!(agent.run(prompt).await?.text(), "ok");
            }
            assert_logged(&harness, &model).await;
            assert!(harness.read_session("a").await?.history().iter().eq(agent.history().await?.iter()));
            Ok::<_, Error>(())
        };
        let outcome = tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(conversation);
        prop_assert!(outcome.is_ok(), "{outcome:?}");
    }
}
