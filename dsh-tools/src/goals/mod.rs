//! Goals: an agent gets turn after turn, until its goal is met, blocked or out of budget.
//!
//! ```
//! use dsh_core::prelude::*;
//! use dsh_core::testing::{ScriptedModel, call, say};
//! use dsh_tools::goals::{self, Phase};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
//! let complete = json!({ "goal_id": "goal-1", "revision": 1, "action": "complete" });
//! let model = ScriptedModel::new([say("Two still fail."), call("update_goal", complete), say("All pass.")]);
//! let harness = Harness::builder().plugin(model).plugin(dsh_tools::goal_tools).start().await?;
//! let agent = harness.agent("scripted/model").create().await?.local().unwrap();
//!
//! goals::start(&agent, "Make the tests pass.").await?;
//! agent.idle().await?;
//! assert_eq!(goals::of(&agent).map(|goal| (goal.phase, goal.rounds)), Some((Phase::Complete, 2)));
//! # Ok(()) }
//! ```

mod state;
mod tools;

use dsh_core::commands::Commands;
use dsh_core::prelude::*;
use dsh_core::session::event::Queue;
use dsh_core::system_prompt::SystemPrompt;
use dsh_core::tool::Tools;
use dsh_core::turn::{PreStep, TurnStopping};
pub use state::{Goal, GoalChanged, Phase};
use state::{ROUND_KEY, SOURCE, State};

use crate::context::Place;
use crate::{invalid, register};

const MAX_ROUNDS: u32 = 256;
const ROUND: &str = "Go on with the goal. If you have checked that it is achieved, or can get no further, say so with `update_goal`.";

impl Goal {
    /// One that is out of rounds gets as many again.
    fn resume(&mut self) {
        (self.phase, self.blocked_reason) = (Phase::Active, None);
        if self.rounds >= self.max_rounds {
            self.rounds = 0;
        }
    }

    fn summary(&self) -> String {
        let Self { id, revision, objective, phase, .. } = self;
        format!(
            "The goal {id}, at revision {revision}, is {}: {objective}",
            json!(phase).as_str().unwrap_or_default()
        )
    }
}

/// The goal of `agent`, if it has had one. A subagent has none.
pub fn of(agent: &LocalAgent) -> Option<Goal> {
    agent
        .session()
        .project(|it: &State| Some(it.latest.as_ref()?.goal.clone()))
        .filter(|_| agent.parent().is_none())
}

fn new_goal(agent: &LocalAgent, objective: String, max_rounds: Option<u32>) -> Result<Goal> {
    if objective.trim().is_empty() {
        return Err(invalid("A goal needs an objective."));
    }
    let id = format!("goal-{}", agent.session().project(|it: &State| it.count) + 1);
    let max_rounds = max_rounds.filter(|it| *it > 0).map_or(MAX_ROUNDS, |it| it.min(MAX_ROUNDS));
    Ok(Goal {
        id,
        revision: 1,
        objective,
        phase: Phase::Active,
        rounds: 0,
        max_rounds,
        blocked_reason: None,
    })
}

/// Gives `agent` a goal on a person's behalf, in the place of any other, and starts its first round.
///
/// # Errors
/// If `objective` is blank, or the store fails.
pub async fn start(agent: &LocalAgent, objective: impl Into<String>) -> Result<()> {
    let goal = new_goal(agent, objective.into(), None)?;
    agent.record(&GoalChanged { goal, call: None, values: Default::default() }).await?;
    next_round(agent, "start").await
}

/// Queues a round, if one is due and no other input waits. Its key makes it one, through any crash.
async fn next_round(agent: &LocalAgent, cause: &str) -> Result<()> {
    let is_due =
        |it: &GoalChanged| it.goal.phase == Phase::Active && it.goal.rounds < it.goal.max_rounds;
    let (turn, is_busy) = agent.session().read(|log| {
        (
            log.position().turn,
            [Queue::NextTurn, Queue::NextStep]
                .iter()
                .any(|it| log.inbox().waiting(*it).any(|it| it.wakes)),
        )
    });
    let due = agent.session().project(|it: &State| it.latest.clone().filter(is_due));
    if let Some(GoalChanged { goal, values, .. }) =
        due.filter(|_| !is_busy && agent.parent().is_none())
    {
        let key = format!("{ROUND_KEY}{turn}/{}/{}/{cause}", goal.id, goal.revision);
        agent
            .follow_up(Prompt::new(Message::context(SOURCE, ROUND)).key(key).with_values(values))
            .await?;
    }
    Ok(())
}

async fn command(agent: LocalAgent, line: String) -> Result<String> {
    match &*line.to_lowercase() {
        "" => {}
        word @ ("pause" | "resume") => {
            let latest = agent.session().project(|it: &State| it.latest.clone());
            let mut changed = latest
                .filter(|it| it.goal.phase != Phase::Complete)
                .ok_or("there is no open goal")?;
            (changed.goal.revision, changed.goal.phase, changed.call) =
                (changed.goal.revision + 1, Phase::Paused, None);
            if word == "resume" {
                changed.goal.resume();
            }
            agent.record(&changed).await?;
            next_round(&agent, word).await?;
        }
        word if !word.contains(char::is_whitespace) && word.is_ascii() => {
            return Err(
                "give `pause`, `resume`, a goal of several words, or nothing to see the goal"
                    .into(),
            );
        }
        _ => start(&agent, line).await?,
    }
    Ok(of(&agent).map_or("There is no goal.".into(), |goal| goal.summary()))
}

/// Plugin: [goals](crate::goals), with the tools `create_goal`, `get_goal` and `update_goal`, and the command `/goal`.
pub async fn goal_tools(
    ctx: Context,
    tools: Inject<Tools>,
    prompt: Inject<SystemPrompt>,
    commands: Option<Inject<Commands>>,
) -> Result<()> {
    register(&ctx, &tools, tools::all())?;
    prompt.fact(&ctx, "goal", |agent| {
        of(agent)
            .filter(|it| it.phase != Phase::Complete)
            .map(|it| it.summary())
            .unwrap_or_default()
    })?;
    // After those that may have the turn go on.
    ctx.listen().priority(-1).on(|turn: TurnStopping| async move {
        next_round(&turn.agent, "turn").await.map(|()| None)
    });
    ctx.listen().priority(Place::Goal.priority()).on(
        |mut step: PreStep, next: Next<PreStep>| async move {
            // The goal may have ended while its round waited.
            if step.messages.iter().any(|it| it.is_context_from(SOURCE))
                && of(&step.agent).is_none_or(|it| it.phase != Phase::Active)
            {
                step.messages.retain(|it| {
                    !it.is_context_from(SOURCE) && !it.is_context_from("runtime-context")
                });
            }
            next.run(step).await
        },
    );
    commands
        .map(|it| {
            it.register(
                &ctx,
                "goal",
                "Shows the goal, sets one, or takes pause or resume.",
                command,
            )
        })
        .transpose()?;
    Ok(())
}
