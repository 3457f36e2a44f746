//! Plan mode: an agent changes nothing until a person has approved its plan.
//!
//! ```
//! use dsh_core::prelude::*;
//! use dsh_core::testing::{ScriptedModel, call, say};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<()> {
//! let model = ScriptedModel::new([call("exit_plan_mode", json!({ "plan": "# Plan\nRename it." })), say("Done.")]);
//! let harness = Harness::builder().plugin(model).plugin(dsh_tools::plan_mode).start().await?;
//! let agent = harness.agent("scripted/model").create().await?.local().unwrap();
//! dsh_tools::plan::set(&agent, true).await?;
//!
//! let outcome = agent.run("Tidy up.").await?;
//! agent.answer(&outcome.asks[0].id, Answer::approve("ada")).await?;
//! assert!(!dsh_tools::plan::is_on(&agent));
//! # Ok(()) }
//! ```

use dsh_core::commands::Commands;
use dsh_core::prelude::*;
use dsh_core::sandbox::Sandbox;
use dsh_core::session::{CustomEvent, Projection, Record};
use dsh_core::system_prompt::SystemPrompt;
use dsh_core::tool::{Guard, Tools};
use serde::{Deserialize, Serialize};

const FACT: &str = "Plan mode is on: nothing can be changed. Study the task, and then call `exit_plan_mode` with your plan.";
const FOR_SUBAGENT: &str = "Plan mode is on: nothing can be changed.";
const REFUSAL: &str =
    "plan mode is on, so nothing may be changed until the user has approved a plan";

/// `plan/mode`: whether the session is in plan mode from here on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PlanModeSet {
    /// Whether it is.
    pub on: bool,
}

impl CustomEvent for PlanModeSet {
    const TYPE: &'static str = "plan/mode";
}

#[derive(Default)]
struct Planning(bool);

impl Projection for Planning {
    fn apply(&mut self, record: &Record) {
        if let Some(set) = record.event.decode::<PlanModeSet>() {
            self.0 = set.map_or(true, |it| it.on);
        }
    }
}

/// Whether `agent` is in plan mode. A subagent is whenever its topmost parent is.
pub fn is_on(agent: &LocalAgent) -> bool {
    agent.root().session().project(|Planning(on)| *on)
}

/// Turns plan mode on or off, durably, from the next call. What runs already goes on.
///
/// # Errors
/// If the agent doesn't have the plugin [`plan_mode`], which is what enforces it, or the store fails.
pub async fn set(agent: &LocalAgent, on: bool) -> Result<()> {
    if on && agent.context().bail(&IsEnforced)?.is_none() {
        return Err("this agent has no plan mode; mount the plugin `plan_mode`".into());
    }
    agent.root().record(&PlanModeSet { on }).await
}

#[derive(Event)]
#[event(name = "plan/is-enforced", bail(()))]
struct IsEnforced;

/// Shows the user your plan. If they approve it, plan mode ends; otherwise you get their feedback.
#[tool(idempotent)]
async fn exit_plan_mode(
    /// In Markdown, beginning with a heading.
    plan: String,
    call: Call,
) -> Result<&'static str> {
    let _for_the_user = plan;
    if !call.is_approved() {
        return Err("The plan was not approved.".into());
    }
    if is_on(call.agent()) {
        set(call.agent(), false).await?;
    }
    Ok("The plan is approved, and plan mode is off. Carry it out.")
}

async fn review(call: Call) -> Result<Verdict> {
    Ok(match call.arguments()["plan"].as_str().unwrap_or_default().trim() {
        _ if call.is_approved() => Verdict::Allow,
        _ if call.agent().parent().is_some() => {
            Verdict::deny("a subagent can't end plan mode; give your plan as your answer")
        }
        _ if !is_on(call.agent()) => Verdict::deny("plan mode is not on"),
        "" => Verdict::deny("it needs a `plan`"),
        _ => Verdict::ask("this ends plan mode, and lets the plan be carried out"),
    })
}

fn refusal(call: &Call) -> Option<String> {
    (is_on(call.agent()) && !call.is_contained()).then(|| REFUSAL.into())
}

async fn switch(agent: LocalAgent, rest: String) -> Result<String> {
    let on = !rest.eq_ignore_ascii_case("off");
    set(&agent, on).await?;
    if on && !rest.is_empty() && !rest.eq_ignore_ascii_case("on") {
        agent.follow_up(rest).await?;
    }
    Ok(format!("Plan mode is {}.", if on { "on" } else { "off" }))
}

/// Plugin: [plan mode](crate::plan), with the tool `exit_plan_mode` and the command `/plan`.
///
/// While it is on, the sandbox is read-only and has no network, and only [contained](Tool::contained) calls run, in subagents too.
pub async fn plan_mode(
    ctx: Context,
    tools: Inject<Tools>,
    prompt: Inject<SystemPrompt>,
    sandbox: Inject<Sandbox>,
    commands: Option<Inject<Commands>>,
) -> Result<()> {
    // The first spares the user a useless approval, and the second covers a switch while they decide.
    ctx.on(
        |call: PreExecute| async move { Ok(refusal(&call).map_or(Verdict::Allow, Verdict::Deny)) },
    );
    ctx.on(|call: &Guard| refusal(call));
    ctx.on(|_: &IsEnforced| Some(()));
    sandbox.seal(&ctx, is_on);
    prompt.fact(&ctx, "plan", |agent| match (is_on(agent), agent.parent()) {
        (false, _) => String::new(),
        (true, None) => FACT.into(),
        (true, Some(_)) => FOR_SUBAGENT.into(),
    })?;
    tools.register(&ctx, exit_plan_mode().contained().policy(review))?;
    commands
        .map(|it| {
            it.register(&ctx, "plan", "Starts plan mode, with any task; /plan off ends it.", switch)
        })
        .transpose()?;
    Ok(())
}
