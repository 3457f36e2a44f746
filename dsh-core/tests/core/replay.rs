//! A recorded session as the model and the expected result.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dsh_core::agent::AgentBuilder;
use dsh_core::compaction::Compaction;
use dsh_core::cordis::Next;
use dsh_core::model::{ChooseSettings, RequestError, Retry};
use dsh_core::prelude::*;
use dsh_core::session::{ErrorCode, Log, Message};
use dsh_core::testing::{
    Replay, Rerecord, ScriptedModel, ScriptedReply, assert_replays, call, fail, say,
};
use dsh_core::tool::{PostExecute, PreExecute, State, ToolOutput, Verdict};
use tempfile::TempDir;

use crate::support::*;

/// Counts its own calls.
#[tool]
async fn count(calls: State<Arc<AtomicUsize>>) -> ToolOutput {
    let number = calls.fetch_add(1, Relaxed) + 1;
    ToolOutput::new(number.to_string()).add_context(Message::context("count", "Counted."))
}

struct Recording {
    _folder: TempDir,
    file: PathBuf,
    system: &'static str,
    calls: Arc<AtomicUsize>,
}

impl Recording {
    fn new() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let (file, system) = (folder.path().join("a.jsonl"), "Be brief.\nBe kind.");
        Ok(Self { file, system, _folder: folder, calls: Arc::default() })
    }

    /// Two turns, of which the first calls `count`.
    async fn usual(setup: impl FnOnce(AgentBuilder) -> AgentBuilder) -> Result<Self> {
        let recording = Self::new()?;
        let replies = [say("Hm. ").think("Count.").call("count", "{}"), say("One."), say("Bye.")];
        let agent = setup(recording.agent(replies).await?).create().await?;
        agent.inject(Message::context("app", "It is Monday.")).await?;
        agent.run("Count.").await?;
        agent.run("Thanks.").await?;
        recording.save(&agent).await?;
        Ok(recording)
    }

    async fn save(&self, agent: &Agent) -> Result<()> {
        self.calls.store(0, Relaxed);
        Ok(agent.log().await?.write_jsonl(&self.file)?)
    }

    async fn agent(
        &self,
        replies: impl IntoIterator<Item = ScriptedReply>,
    ) -> Result<AgentBuilder> {
        let harness =
            Harness::builder().without("retry").plugin(ScriptedModel::new(replies)).start().await?;
        Ok(harness.agent(MODEL).system(self.system).tool(count).state(self.calls.clone()))
    }

    fn replay(&self) -> Replay {
        Replay::new(&self.file)
    }
}

async fn retry(ctx: Context) -> Result<()> {
    ctx.on(|_: RequestError| async { Ok(Some(Retry::Same)) });
    Ok(())
}

async fn deny(ctx: Context) -> Result<()> {
    ctx.on(|_: PreExecute| async { Ok(Verdict::deny("no")) });
    Ok(())
}

async fn stamp(ctx: Context) -> Result<()> {
    ctx.on(|event: PostExecute, next: Next<PostExecute>| async move {
        Ok(next.run(event).await?.and("checked"))
    });
    Ok(())
}

#[tokio::test]
async fn the_same_agent_replays_with_its_real_tools_and_no_provider() -> Result<()> {
    let recording = Recording::usual(|agent| agent).await?;
    let harness = Harness::builder().start().await?;
    let agent = harness.agent(MODEL).system(recording.system).tool(count);
    let agent = agent.state(recording.calls.clone()).create().await?;
    assert_replays(&recording.file, &agent).await;
    assert_eq!((recording.calls.load(Relaxed), agent.history().await?.len()), (1, 8));
    assert_fails(recording.replay().check(&agent).await, "replay on a new one");
    assert_fails(agent.run("More.").await, "scripted");
    Ok(())
}

#[tokio::test]
async fn the_first_difference_is_shown_as_a_diff() -> Result<()> {
    let mut recording = Recording::usual(|agent| agent).await?;
    let kind = std::mem::replace(&mut recording.system, "Be brief.\nBe rude.");
    let agent = recording.agent([]).await?.create().await?;
    let error = recording.replay().check(&agent).await.unwrap_err().to_string();
    let changed = |line: &&str| line.starts_with(['-', '+']);
    assert!(error.contains("request/header"), "{error}");
    assert_eq!(
        error.lines().filter(changed).collect::<Vec<_>>(),
        [r#"- Be kind.","#, r#"+ Be rude.","#]
    );

    recording.system = kind;
    recording.calls.store(6, Relaxed);
    let agent = recording.agent([]).await?.create().await?;
    assert_fails(recording.replay().check(&agent).await, r#""text": "7""#);
    Ok(())
}

#[tokio::test]
async fn logged_tools_do_not_run_and_their_results_are_not_processed_twice() -> Result<()> {
    let recording = Recording::usual(|agent| agent.plugin(stamp)).await?;
    let agent = recording.agent([]).await?.plugin(stamp).create().await?;
    assert_replays(recording.replay().logged_tools(), &agent).await;
    assert_eq!(recording.calls.load(Relaxed), 0);
    Ok(())
}

#[tokio::test]
async fn a_policy_that_is_added_or_lost_shows_with_logged_tools_too() -> Result<()> {
    let allowed = Recording::usual(|agent| agent).await?;
    let agent = allowed.agent([]).await?.plugin(deny).create().await?;
    assert_fails(allowed.replay().logged_tools().check(&agent).await, "was denied");

    let denied = Recording::usual(|agent| agent.plugin(deny)).await?;
    let agent = denied.agent([]).await?.create().await?;
    assert_fails(
        denied.replay().logged_tools().check(&agent).await,
        "did not run in the recording",
    );
    let rerecord = denied.replay().logged_tools().rerecord(Rerecord::Expected);
    assert_fails(rerecord.check(&denied.agent([]).await?.create().await?).await, "with real tools");
    assert_eq!(denied.calls.load(Relaxed), 0);
    Ok(())
}

#[tokio::test]
async fn retries_and_summaries_replay() -> Result<()> {
    let recording = Recording::new()?;
    let setup = |agent: AgentBuilder| {
        agent.plugin(retry).plugin(Compaction::new().context_window(100)).create()
    };
    let replies =
        [fail(ErrorCode::Server, "down"), say("A").usage(90, 1), say("So far."), say("B")];
    let agent = setup(recording.agent(replies).await?).await?;
    agent.run("word ".repeat(80)).await?;
    assert_eq!(agent.run("Next.").await?.text(), "B");
    recording.save(&agent).await?;

    assert_replays(&recording.file, &setup(recording.agent([]).await?).await?).await;
    let without_retries = recording.agent([]).await?.create().await?;
    assert_fails(recording.replay().check(&without_retries).await, "turn/stop");
    Ok(())
}

#[tokio::test]
async fn a_prompt_that_a_tool_sends_is_not_sent_twice() -> Result<()> {
    /// Queues another turn.
    #[tool]
    async fn later(agent: LocalAgent) -> Result<()> {
        agent.follow_up("Again.").await?;
        Ok(())
    }
    let recording = Recording::new()?;
    let replies = [call("later", "{}"), say("A"), say("B"), say("C")];
    let agent = recording.agent(replies).await?.tool(later).create().await?;
    agent.run("Go.").await?;
    agent.idle().await?;
    agent.steer("Last.").await?;
    agent.idle().await?;
    recording.save(&agent).await?;
    for replay in [recording.replay(), recording.replay().logged_tools()] {
        assert_replays(replay, &recording.agent([]).await?.tool(later).create().await?).await;
    }
    Ok(())
}

#[tokio::test]
async fn rerecording_replaces_the_file_only_if_nothing_is_lost() -> Result<()> {
    let mut recording = Recording::usual(|agent| agent).await?;
    let [expected, live] =
        [Rerecord::Expected, Rerecord::Live].map(|what| recording.replay().rerecord(what));
    let before = std::fs::read(&recording.file)?;
    let hasty = recording.agent([]).await?.limits(|limits| limits.steps = 1).create().await?;
    assert_fails(expected.check(&hasty).await, "re-record it live");
    assert_fails(live.check(&recording.agent([]).await?.create().await?).await, "turn 1 failed");
    assert_eq!(std::fs::read(&recording.file)?, before);

    recording.system = "New.";
    for replay in [expected, recording.replay()] {
        recording.calls.store(0, Relaxed);
        assert_replays(replay, &recording.agent([]).await?.create().await?).await;
    }
    assert_replays(live, &recording.agent([say("X"), say("Y")]).await?.create().await?).await;
    let history = Log::read_jsonl(&recording.file)?.history().clone();
    let texts: Vec<_> = history.iter().map(|message| message.text()).collect();
    assert_eq!(texts, ["It is Monday.", "Count.", "X", "Thanks.", "Y"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_recording_that_is_missing_empty_or_cancelled_is_refused() -> Result<()> {
    let recording = Recording::new()?;
    let new = recording.agent([]).await?.create().await?;
    assert_fails(recording.replay().check(&new).await, "a.jsonl");
    std::fs::write(&recording.file, "")?;
    assert_fails(recording.replay().check(&new).await, "no session header");
    recording.save(&new).await?;
    assert_fails(recording.replay().check(&new).await, "it has no turn");

    let agent = recording.agent([say("So").hang()]).await?.create().await?;
    let _run = under_way(&agent, "Go.").await?;
    agent.cancel().await?;
    agent.idle().await?;
    recording.save(&agent).await?;
    assert_fails(recording.replay().check(&new).await, "cancelled or cut short");
    Ok(())
}

#[tokio::test]
async fn an_export_continues_in_another_store_and_never_overwrites_an_open_session() -> Result<()> {
    let recording = Recording::usual(|agent| agent).await?;
    let (log, folder) = (Log::read_jsonl(&recording.file)?, tempfile::tempdir()?);
    let harness =
        Harness::builder().plugin(echo()).store(jsonl_store(folder.path())).start().await?;
    harness.import_session(&log, None).await?;
    let stored = folder.path().join(format!("{}.jsonl", log.header().id));
    assert_eq!(std::fs::read(&stored)?, std::fs::read(&recording.file)?);

    let agent = harness.agent(MODEL).open(log.header().id.as_str()).await?;
    assert_eq!(agent.run("More.").await?.text(), "re: More.");
    assert_fails(log.write_jsonl(&stored), "is open");
    assert_eq!(Log::read_jsonl(&stored)?.history().len(), 10);
    Ok(())
}

#[tokio::test]
async fn a_lost_retry_shows_though_the_turn_fails_alike() -> Result<()> {
    async fn retry_once(ctx: Context) -> Result<()> {
        ctx.on(|error: RequestError| async move {
            Ok((error.failed.len() == 1).then_some(Retry::Same))
        });
        Ok(())
    }
    let recording = Recording::new()?;
    let replies = [fail(ErrorCode::Server, "down"), fail(ErrorCode::Server, "down")];
    let agent = recording.agent(replies).await?.plugin(retry_once).create().await?;
    assert_fails(agent.run("Go.").await, "down");
    recording.save(&agent).await?;

    let same = recording.agent([]).await?.plugin(retry_once).create().await?;
    assert_replays(&recording.file, &same).await;
    let without = recording.agent([]).await?.create().await?;
    assert_fails(recording.replay().check(&without).await, "more or fewer requests");
    Ok(())
}

#[tokio::test]
async fn rerecording_does_not_drop_steering() -> Result<()> {
    /// Stands in for a user who steers in mid-turn.
    #[tool]
    async fn interrupt(agent: LocalAgent) -> Result<()> {
        agent.steer("In French.").await?;
        Ok(())
    }
    let recording = Recording::new()?;
    let replies = [call("interrupt", "{}"), say("Oui.")];
    let agent = recording.agent(replies).await?.tool(interrupt).create().await?;
    agent.run("Go.").await?;
    recording.save(&agent).await?;
    for what in [Rerecord::Expected, Rerecord::Live] {
        let agent = recording.agent([say("Yes.")]).await?.create().await?;
        let result = recording.replay().rerecord(what).check(&agent).await;
        assert_fails(result, r#""In French." would be lost"#);
    }
    Ok(())
}

#[tokio::test]
async fn rerecording_a_stored_session_waits_for_it_to_close_and_keeps_its_id() -> Result<()> {
    let (recording, folder) = (Recording::new()?, tempfile::tempdir()?);
    let harness =
        Harness::builder().plugin(echo()).store(jsonl_store(folder.path())).start().await?;
    let agent = harness.agent(MODEL).open("chat").await?;
    agent.run("Hi.").await?;
    let replay = Replay::new(folder.path().join("chat.jsonl")).rerecord(Rerecord::Expected);
    assert_fails(replay.check(&recording.agent([]).await?.create().await?).await, "is open");

    agent.dispose().await?;
    replay.check(&recording.agent([]).await?.create().await?).await?;
    assert_eq!(harness.agent(MODEL).open("chat").await?.history().await?.len(), 2);
    Ok(())
}

#[cfg(unix)]
#[tokio::test]
async fn an_export_replaces_a_file_whole_and_through_a_link() -> Result<()> {
    let recording = Recording::usual(|agent| agent).await?;
    let (before, reader) =
        (std::fs::read_to_string(&recording.file)?, std::fs::File::open(&recording.file)?);
    let link = recording.file.with_file_name("link.jsonl");
    std::os::unix::fs::symlink(&recording.file, &link)?;
    Log::new(Log::read_jsonl(&link)?.header().clone()).write_jsonl(&link)?;
    assert_eq!(std::io::read_to_string(reader)?, before);
    assert!(link.is_symlink() && Log::read_jsonl(&recording.file)?.history().is_empty());
    Ok(())
}

#[tokio::test]
async fn an_agent_that_never_gives_up_does_not_hang_the_replay() -> Result<()> {
    async fn insist(ctx: Context) -> Result<()> {
        ctx.on(|event: ChooseSettings, next: Next<ChooseSettings>| async move {
            event.agent.follow_up("Again.").await?;
            next.run(event).await
        });
        Ok(())
    }
    let recording = Recording::usual(|agent| agent).await?;
    let agent = recording.agent([]).await?.plugin(insist).create().await?;
    assert_fails(recording.replay().check(&agent).await, "Again.");
    Ok(())
}

#[tokio::test]
async fn queued_prompts_side_requests_and_a_resume_replay() -> Result<()> {
    async fn best_of_two(turn: &mut Turn) -> Result<()> {
        while let Some(mut step) = turn.step().await? {
            let (_, second) = tokio::try_join!(step.side("draft"), step.side("draft"))?;
            let reply = step.commit(second)?;
            step.call_tools(&reply).await?;
        }
        Ok(())
    }
    let (recording, folder) = (Recording::new()?, tempfile::tempdir()?);
    let replies = ["A", "Z"].map(|text| say(text).call("noop", "{}").call("noop", "{}"));
    let model =
        ScriptedModel::new(replies.into_iter().chain(["B", "C", "D", "E", "F", "G"].map(say)));
    let harness =
        Harness::builder().plugin(model).store(jsonl_store(folder.path())).start().await?;
    let builder = || harness.agent(MODEL).tool(noop).run_loop(best_of_two);
    for prompts in [&["One.", "Two."][..], &["Three."]] {
        let agent = builder().open("chat").await?;
        for prompt in prompts {
            agent.follow_up(*prompt).await?;
        }
        agent.idle().await?;
        recording.save(&agent).await?;
        agent.dispose().await?;
    }
    assert_eq!(Log::read_jsonl(&recording.file)?.history().len(), 9);
    assert_replays(folder.path().join("chat.jsonl"), &builder().create().await?).await;
    Ok(())
}
