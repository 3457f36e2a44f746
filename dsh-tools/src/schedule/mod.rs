//! Follow-ups that a model sets for later. They are in the log, and are delivered while the agent is open.

mod state;
mod timers;

use dsh_core::agent::{AgentCreated, Agents};
use dsh_core::prelude::*;
use dsh_core::tool::Tools;
use jiff::{Timestamp, ZonedDateTime};
use serde::Deserialize;
use state::Schedule;
pub use state::{Reminder, ScheduleChanged, When};
use timers::Timers;

use crate::{invalid, register};

/// Whether `agent` has a reminder that is yet to come, which it gets only while it is open.
pub fn is_pending(agent: &LocalAgent) -> bool {
    agent.session().project(|it: &Schedule| !it.open.is_empty())
}

const MIN_INTERVAL: u32 = 300;
const MAX_OPEN: usize = 100;

#[derive(Deserialize, JsonSchema)]
struct New {
    /// What you are told then.
    prompt: String,
    after_seconds: Option<u32>,
    /// Such as `2031-05-17T09:00:00+02:00`, or `2031-05-17T09:00[Europe/Oslo]`.
    at: Option<String>,
    /// At least 300.
    every_seconds: Option<u32>,
}

impl New {
    fn when(&self, now: u64) -> Result<When> {
        Ok(match (self.after_seconds, &self.at, self.every_seconds) {
            (Some(seconds), None, None) => When::AfterSeconds(seconds),
            (None, None, Some(seconds @ MIN_INTERVAL..)) => When::EverySeconds(seconds),
            (None, None, Some(_)) => {
                return Err(invalid("An interval must be 300 seconds or more."));
            }
            (None, Some(at), None) => {
                let time = if at.contains('[') {
                    at.trim().parse::<ZonedDateTime>().map(Timestamp::from)
                } else {
                    at.trim().parse()
                };
                let time = time.map_err(|error| {
                    invalid(format_args!(
                        "`at` needs a date, a time, and an offset or a zone: {error}"
                    ))
                })?;
                let millis = u64::try_from(time.as_millisecond()).ok().filter(|it| *it > now);
                When::At(
                    millis.ok_or_else(|| {
                        invalid(format_args!("That is past. It is {}.", show(now)))
                    })?,
                )
            }
            _ => {
                return Err(invalid(
                    "Give exactly one of `after_seconds`, `at` and `every_seconds`.",
                ));
            }
        })
    }
}

fn show(millis: u64) -> String {
    Timestamp::from_second((millis / 1000) as i64).map_or("never".into(), |it| it.to_string())
}

async fn create(new: New, call: Call, timers: Timers) -> Result<String> {
    let agent = call.agent();
    if agent.parent().is_some() {
        return Err("A subagent can't set reminders.".into());
    }
    let (made, count, open) = agent.session().project(|it: &Schedule| {
        (it.calls.iter().rposition(|id| id == call.id()), it.calls.len(), it.open.len())
    });
    let id = format!("schedule-{}", made.unwrap_or(count) + 1);
    if made.is_none() {
        if open >= MAX_OPEN || new.prompt.trim().is_empty() {
            return Err(invalid("A reminder needs a prompt, and a session may have 100."));
        }
        let (when, values) = (new.when(timers::now(agent.context()))?, call.values());
        let reminder =
            Reminder { id: id.clone(), prompt: new.prompt, when, call: call.id().clone(), values };
        agent.record(&ScheduleChanged::Created(reminder)).await?;
    }
    timers.set(agent);
    Ok(format!("{id} is set."))
}

/// Lists your reminders.
#[tool(read_only)]
async fn schedule_list(agent: LocalAgent) -> String {
    let line = |(due, it): &(u64, Reminder)| match it.when {
        When::EverySeconds(span) => {
            format!("{} at {}, and every {span} s: {}\n", it.id, show(*due), it.prompt)
        }
        _ => format!("{} at {}: {}\n", it.id, show(*due), it.prompt),
    };
    let lines =
        agent.session().project(|it: &Schedule| String::from_iter(it.open.iter().map(line)));
    if lines.is_empty() || agent.parent().is_some() { "There are none.".into() } else { lines }
}

/// Deletes a reminder.
#[tool(idempotent)]
async fn schedule_delete(id: String, agent: LocalAgent) -> Result<String> {
    let number = id.strip_prefix("schedule-").and_then(|it| it.parse::<usize>().ok());
    if !agent.session().project(|it: &Schedule| {
        number.is_some_and(|number| (1..=it.calls.len()).contains(&number))
    }) {
        return Err(invalid("There has been no reminder with that id."));
    }
    agent.record(&ScheduleChanged::Deleted(id.clone())).await?;
    Ok(format!("{id} will not come."))
}

/// Plugin: the tools `schedule_create`, `schedule_list` and `schedule_delete`. A [reminder](crate::schedule) that came
/// due while its agent was closed is delivered once that is open again.
pub async fn schedule_tools(
    ctx: Context,
    tools: Inject<Tools>,
    agents: Inject<Agents>,
) -> Result<()> {
    const NAME: &str = "schedule_create";
    let timers = Timers::new(&ctx, agents.0.clone());
    let own = timers.clone();
    let description = "Has you woken later with a prompt, once or again and again, while this session is open. Give one of the three times.";
    let create =
        Tool::new(NAME, description, move |new, call: Call| create(new, call, own)).idempotent();
    register(&ctx, &tools, [create.contained(), schedule_list(), schedule_delete().contained()])?;
    // After a reload, those that are open already.
    for agent in agents.list().iter().filter_map(Agent::local) {
        if tools.schemas(agent.context()).iter().any(|it| it.name == NAME) {
            timers.set(&agent);
        }
    }
    ctx.on(move |created: &AgentCreated| timers.set(&created.agent));
    Ok(())
}
