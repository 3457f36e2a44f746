//! The parts of the preset `standard`.

mod acp;
mod context;
mod goals;
mod hooks;
mod instructions;
mod parrot;
mod plan;
mod recall;
mod schedule;
mod skills;
mod subagents;
mod whole;

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use dsh_core::HarnessBuilder;
use dsh_core::cordis::testing::check_plugins;
use dsh_core::cordis::{BoxFuture, BoxPlugin, Runtime, TokioRuntime};
use dsh_core::session::event::{Ask, HistoryEdit, Replacement};
use dsh_core::session::{LogEvent, Role, Source};
use dsh_core::testing::{Replay, Scenario, ScriptedModel, ScriptedReply, say};

use self::parrot::parrot;
use crate::support::*;

fn line(tool: &str, arguments: Value) -> String {
    format!("{tool} {arguments}")
}

fn harness() -> HarnessBuilder {
    Harness::builder().plugin(ScriptedModel::from_fn(parrot)).plugin(dsh_core::plugins::commands)
}

/// What has been reported.
#[derive(Clone, Default)]
struct Reports(Arc<Mutex<Vec<String>>>);

impl Reports {
    fn of(&self, builder: HarnessBuilder) -> HarnessBuilder {
        let own = self.clone();
        builder.on_report(move |report| own.0.lock().unwrap().push(report.error.to_string()))
    }

    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

impl User {
    fn local(&self) -> LocalAgent {
        self.agent.local().unwrap()
    }

    /// The texts in the history whose source begins with `plugin`.
    fn told(&self, plugin: &str) -> Vec<String> {
        let is_from = |it: &&Arc<Message>| matches!(&it.source, Source::Plugin { plugin: own } if own.starts_with(plugin));
        self.local().session().history().iter().filter(is_from).map(|it| it.text()).collect()
    }

    /// What `plugin` adds in the turn of `prompt`.
    async fn news(&self, plugin: &str, prompt: impl Into<String>) -> String {
        let known = self.told(plugin).len();
        self.agent.run(prompt.into()).await.unwrap();
        self.told(plugin)[known..].join("\n")
    }

    async fn command(&self, line: &str) -> Result<String> {
        self.local()
            .context()
            .get::<dsh_core::commands::Commands>()
            .unwrap()
            .run(&self.local(), line)
            .await
    }

    /// Replaces the whole history.
    fn compact(&self) {
        let (range, messages) = (
            0..self.local().session().history().len(),
            vec![Arc::new(Message::context("summary", "All is well."))],
        );
        let edit =
            HistoryEdit { by: "test".into(), replacements: vec![Replacement { range, messages }] };
        self.local().session().append(LogEvent::HistoryEdit(edit)).unwrap();
    }

    async fn resumed(self) -> Result<Self> {
        self.agent.dispose().await?;
        Ok(Self { agent: self.harness.agent(MODEL).open(self.agent.id()).await?, ..self })
    }

    async fn fork(&self) -> Result<Self> {
        Ok(Self {
            agent: self.harness.agent(MODEL).fork(self.agent.id()).create().await?,
            harness: self.harness.clone(),
        })
    }
}

fn agree(ask: &Ask) -> Answer {
    if ask.to_approve().is_some() { Answer::approve("ada") } else { Answer::reply("ada", "Tea") }
}

/// Checks that `prompts` replay, with real tools and with logged ones, and survive a crash at any event.
async fn replays_and_survives(
    prompts: &[String],
    setup: impl Fn(HarnessBuilder) -> HarnessBuilder,
) -> Result<()> {
    let base = || harness().runtime(Clock::stopped());
    let (user, folder) = (User::of(setup(base())).await?, tempfile::tempdir()?);
    for prompt in prompts {
        let mut outcome = user.agent.run(prompt).await?;
        while let Some(ask) = outcome.asks.first() {
            outcome = user.agent.answer(&ask.id, agree(ask)).await?;
        }
        user.agent.idle().await?;
    }
    let (mut replay, mut logs) =
        (Replay::new(folder.path().join("root")), vec![user.agent.export().await?]);
    logs[0].write_jsonl(folder.path().join("root"))?;
    while let Some(log) = logs.pop() {
        for id in dsh_core::subagent::sessions_of(&log) {
            let (child, file) =
                (user.harness.export_session(&id).await?, folder.path().join(id.as_str()));
            child.write_jsonl(&file)?;
            replay = replay.subagent(file);
            logs.push(child);
        }
    }
    for replay in [replay.clone(), replay.logged_tools()] {
        replay.check(&User::of(setup(base())).await?.agent).await?;
    }
    survives(prompts, setup).await
}

async fn survives(
    prompts: &[String],
    setup: impl Fn(HarnessBuilder) -> HarnessBuilder,
) -> Result<()> {
    let start = async |builder: HarnessBuilder| {
        let builder = builder.plugin(ScriptedModel::from_fn(parrot)).runtime(Clock::stopped());
        Ok(setup(builder).start().await?.agent(MODEL))
    };
    Scenario::new(prompts).answer(agree).check(start).await.map(drop)
}

/// Checks that `plugins` unload without a trace, while agents are given `prompts`.
fn unloads(plugins: impl IntoIterator<Item = BoxPlugin>, with: HarnessBuilder, prompts: &[String]) {
    let mut check = check_plugins(plugins).dependencies(with).cases(24);
    for prompt in prompts.iter().cloned() {
        check = check.action(format!("{prompt:.40}"), move |ctx: Context| async move {
            if let Some(agents) = ctx.get::<dsh_core::agent::Agents>()
                && let Ok(agent) = agents.agent(MODEL).create().await
            {
                // A turn may fail while a plugin is down.
                agent.run(prompt).await.ok();
                agent.dispose().await.ok();
            }
            Ok(())
        });
    }
    check.run();
}

/// Tokio, with a wall clock that begins in 2031 and then follows Tokio's own, or stands still.
struct Clock(TokioRuntime, Option<tokio::time::Instant>);

impl Clock {
    fn running() -> Self {
        Self(TokioRuntime::current().unwrap(), Some(tokio::time::Instant::now()))
    }

    fn stopped() -> Self {
        Self(TokioRuntime::current().unwrap(), None)
    }
}

impl Runtime for Clock {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.0.spawn(task);
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        self.0.spawn_blocking(work);
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        self.0.sleep(duration)
    }

    fn elapsed(&self) -> Duration {
        self.0.elapsed()
    }

    fn now(&self) -> SystemTime {
        UNIX_EPOCH
            + Duration::from_secs(1_924_992_000)
            + self.1.map(|start| start.elapsed()).unwrap_or_default()
    }

    fn random(&self) -> u64 {
        self.0.random()
    }
}
