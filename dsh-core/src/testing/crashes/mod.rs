//! Crashing a scenario at every event.

pub(super) mod family;
mod promises;
mod witness;

use std::fmt;
use std::sync::Arc;

use cordis::{Context, Inject, Result};
use dsh_session::event::{Answer, Ask};
use dsh_session::store::{MemoryStore, SessionStore};
use dsh_session::{MessageId, SessionState, Sessions};

use crate::agent::AgentBuilder;
use crate::{Harness, HarnessBuilder, LocalAgent, Prompt};
use family::{Family, Timeline};
use witness::Witnesses;

const SESSION: &str = "check-crashes";

/// How often one prompt's turns may park before the scenario counts as endless.
const MAX_ANSWERS: usize = 1000;

type Answerer = Arc<dyn Fn(&Ask) -> Answer + Send + Sync>;

/// What a user does: prompts, each sent once the agent is idle, and answers. An array of prompts converts
/// into one.
#[derive(Clone)]
#[must_use = "pass it to `check_crashes`"]
pub struct Scenario {
    prompts: Vec<Prompt>,
    answerer: Option<Answerer>,
}

impl fmt::Debug for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scenario").field(&self.prompts).finish()
    }
}

impl<P: Into<Prompt>, const N: usize> From<[P; N]> for Scenario {
    fn from(prompts: [P; N]) -> Self {
        Self::new(prompts)
    }
}

impl Scenario {
    /// These prompts, in order.
    pub fn new(prompts: impl IntoIterator<Item: Into<Prompt>>) -> Self {
        Self { prompts: prompts.into_iter().map(Into::into).collect(), answerer: None }
    }

    /// Answers each approval or question once its turn has parked.
    pub fn answer(self, answerer: impl Fn(&Ask) -> Answer + Send + Sync + 'static) -> Self {
        Self { answerer: Some(Arc::new(answerer)), ..self }
    }

    /// Like [`check_crashes`], but returns the failure, or else how many crashes were tried.
    ///
    /// # Errors
    /// Where that would panic.
    pub async fn check(
        &self,
        setup: impl AsyncFn(HarnessBuilder) -> Result<AgentBuilder>,
    ) -> Result<u64> {
        let agent = start(&setup, &Family::new()).await?;
        let (first, timeline) = (Witnesses::watch(&agent), Timeline::of(&agent));
        let sent = self.play(&agent, 0).await?;
        let (whole, events, root) =
            (timeline.family(&agent, &Family::new()).await?, timeline.events(), agent.id());
        agent.dispose().await?;
        promises::check_scenario(&whole[root])?;
        for (at, (session, last)) in events.iter().enumerate() {
            let crash = async {
                let stored = family::stored_part(&whole, &events[..=at])?;
                let agent = start(&setup, &stored).await?;
                let (second, timeline) = (Witnesses::watch(&agent), Timeline::of(&agent));
                second.stand_in(&agent, &whole, &stored)?;
                self.play(
                    &agent,
                    promises::sent_by_users(&stored[root]).filter(|id| sent.contains(id)).count(),
                )
                .await?;
                let resumed = timeline.family(&agent, &stored).await?;
                agent.dispose().await?;
                promises::check_family(root, (&whole, &first), &stored, (&resumed, &second))
            };
            let of = whole[session]
                .header()
                .subagent
                .as_ref()
                .map(|name| format!(" of {name}"))
                .unwrap_or_default();
            let place =
                format!("after a crash at event {}{of} (`{}`)", last.seq, last.event.kind());
            crash.await.map_err(|error| format!("{place}, {error}"))?;
        }
        Ok(events.len() as u64)
    }

    /// Finishes what is under way, and sends the prompts after the first `skip`.
    async fn play(&self, agent: &LocalAgent, skip: usize) -> Result<Vec<MessageId>> {
        let mut sent = Vec::new();
        if agent.session().read(|log| !log.is_empty() && log.state() == SessionState::Idle) {
            // It fails only if there has been no turn.
            agent.proceed().await.ok();
        }
        self.settle(agent).await?;
        for prompt in self.prompts.iter().skip(skip) {
            sent.push(agent.follow_up(prompt.clone()).await?);
            self.settle(agent).await?;
        }
        Ok(sent)
    }

    async fn settle(&self, agent: &LocalAgent) -> Result<()> {
        for _round in 0..MAX_ANSWERS {
            agent.idle().await?;
            family::subagents_at_rest(agent).await?;
            let log = agent.log().await?;
            let run = match (log.asks().next(), &self.answerer) {
                _ if log.state() == SessionState::Idle => return Ok(()),
                (Some(ask), Some(answerer)) => agent.answer(&ask.id, answerer(ask)),
                (Some(ask), None) if log.is_parked() => {
                    let name = &ask.call.name;
                    return Err(format!("`{name}` waits; give the scenario an `.answer(…)`").into());
                }
                _ => agent.proceed(),
            };
            drop(run.start().await?);
        }
        Err("the agent never comes to rest".into())
    }
}

/// A new process, in effect, whose store has `stored`.
async fn start(
    setup: &impl AsyncFn(HarnessBuilder) -> Result<AgentBuilder>,
    stored: &Family,
) -> Result<LocalAgent> {
    let store = MemoryStore::default();
    for log in stored.values() {
        store.import(log.header().clone(), log.records().cloned().collect(), log.state()).await?;
    }
    let shared = store.clone();
    let register = |ctx: Context, sessions: Inject<Sessions>| async move {
        sessions.register_store(&ctx, shared)?;
        Ok(())
    };
    let agent = setup(Harness::builder().store(register)).await?.open(SESSION).await?;
    let own_store = "the agent must come from the given builder, with the store that that has";
    store.info(agent.id().clone()).await.map_err(|_| own_store)?;
    Ok(agent.local().ok_or("the agent must be in this process")?)
}

/// Runs a scenario once, and then, for each event of its log and its subagents', restarts from the logs as a crash after
/// that event would leave them and finishes the scenario. Needs the `testing` feature.
///
/// `setup` adds your plugins to a harness and describes the agent. It is called for each restart, so
/// make in it whatever a process would lose. The loop, the plugins and the tools are real, and a tool
/// runs once for each crash that comes before its call. Requests get the replies of the first run.
///
/// It asserts that after each restart:
///
/// - the loop's [replay](crate::turn#replay) takes the path that the log shows;
/// - no call runs again unless its tool declared that safe, and no answered request is sent again;
/// - every prompt gets one turn, every turn ends, and the loop doesn't panic;
/// - no subagent is started twice;
/// - if the tools and memos return what they first did, the conversation comes out the same.
///
/// ```
/// use dsh_core::prelude::*;
/// use dsh_core::testing::{ScriptedModel, call, check_crashes, say};
///
/// /// Sends a letter.
/// #[tool]
/// async fn send(to: String) -> String {
///     format!("sent to {to}")
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// check_crashes(["Write to Ada."], async |harness| {
///     let model = ScriptedModel::new([call("send", json!({ "to": "Ada" })), say("Sent.")]);
///     Ok(harness.plugin(model).start().await?.agent("scripted/model").tool(send))
/// })
/// .await;
/// # }
/// ```
///
/// # Panics
/// At the first promise that is broken, naming the event.
pub async fn check_crashes(
    scenario: impl Into<Scenario>,
    setup: impl AsyncFn(HarnessBuilder) -> Result<AgentBuilder>,
) {
    if let Err(error) = scenario.into().check(setup).await {
        panic!("the scenario doesn't survive every crash: {error}");
    }
}
