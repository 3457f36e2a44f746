//! How a model sets and changes a goal.

use dsh_core::prelude::*;
use dsh_core::serde_json::Value;
use serde::Deserialize;

use super::state::{GoalChanged, State};
use super::{Goal, MAX_ROUNDS, Phase, new_goal, of};
use crate::{invalid, note};

/// Before that, the model is to try other ways.
const ROUNDS_TO_BLOCK: u32 = 3;
const NO_PERSON: &str = "Only the user can ask for that, and they have not spoken in this turn.";

pub(super) fn all() -> [Tool; 3] {
    [create_goal().contained(), get_goal(), update_goal().contained()]
}

/// Logs what `change` gives, which is told whether a person has spoken. A call that is entered again changes nothing.
fn change(call: &Call, change: impl FnOnce(bool) -> Result<Goal>) -> Result<Value> {
    let agent = call.agent();
    if agent.parent().is_some() {
        return Err("A subagent has no goal.".into());
    }
    let (latest, has_person) =
        agent.session().project(|it: &State| (it.latest.clone(), it.has_person));
    if latest.as_ref().is_none_or(|it| it.call.as_ref() != Some(call.id())) {
        let values = latest.filter(|_| !has_person).map_or_else(|| call.values(), |it| it.values);
        note(
            agent,
            &GoalChanged { goal: change(has_person)?, call: Some(call.id().clone()), values },
        )?;
    }
    Ok(json!({ "goal": of(agent) }))
}

/// Sets a goal, when the user asks for work that is to go on until it is achieved. After each of your turns you then
/// get another, until you mark it complete or blocked.
#[tool(idempotent)]
async fn create_goal(
    /// What is to be achieved, so that it can be checked.
    objective: String,
    /// How many further turns it may take. The default, and the most, is 256.
    max_goal_rounds: Option<u32>,
    call: Call,
) -> Result<Value> {
    change(&call, |has_person| match of(call.agent()) {
        _ if !has_person => Err(NO_PERSON.into()),
        Some(old) if old.phase == Phase::Active => {
            Err(format!("{} is active. Edit or end that one.", old.id).into())
        }
        _ => new_goal(call.agent(), objective, max_goal_rounds),
    })
}

/// Returns the session's goal.
#[tool(read_only)]
async fn get_goal(agent: LocalAgent) -> Value {
    json!({ "goal": of(&agent) })
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Action {
    Edit,
    Pause,
    Resume,
    Complete,
    Blocked,
}

/// Changes the goal. Edit, pause or resume it only when the user asks. Mark it complete once you have checked that it
/// is, or blocked if you can get no further.
#[tool(idempotent)]
async fn update_goal(
    goal_id: String,
    /// The one that it has now.
    revision: u32,
    action: Action,
    objective: Option<String>,
    max_goal_rounds: Option<u32>,
    blocked_reason: Option<String>,
    call: Call,
) -> Result<Value> {
    change(&call, |has_person| {
        let mut goal = of(call.agent()).ok_or("There is no goal.")?;
        if (&goal.id, goal.revision) != (&goal_id, revision) {
            return Err(invalid(format_args!("That is out of date. The goal is {}.", json!(goal))));
        }
        match action {
            _ if goal.phase == Phase::Complete => return Err("The goal is complete.".into()),
            Action::Edit | Action::Pause | Action::Resume if !has_person => {
                return Err(NO_PERSON.into());
            }
            Action::Edit => {
                goal.objective =
                    objective.filter(|it| !it.trim().is_empty()).unwrap_or(goal.objective);
                goal.max_rounds = max_goal_rounds
                    .filter(|it| *it > 0)
                    .map_or(goal.max_rounds, |it| it.min(MAX_ROUNDS));
            }
            Action::Pause => goal.phase = Phase::Paused,
            Action::Resume => goal.resume(),
            Action::Complete => goal.phase = Phase::Complete,
            Action::Blocked if !has_person && goal.rounds < ROUNDS_TO_BLOCK => {
                return Err(
                    "It is too early to give up. Try another way, for three rounds in all.".into(),
                );
            }
            Action::Blocked => {
                let reason = blocked_reason.filter(|it| !it.trim().is_empty());
                goal.blocked_reason =
                    Some(reason.ok_or_else(|| invalid("Give a `blocked_reason`."))?);
                goal.phase = Phase::Blocked;
            }
        }
        Ok(Goal { revision: revision + 1, ..goal })
    })
}
