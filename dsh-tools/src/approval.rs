//! Calls that need more than their sandbox gives: a wider mode that the model asks for, or a command on a machine
//! that can't confine it.

use dsh_core::prelude::*;
use dsh_core::sandbox::{Mode, Sandbox, Workspace};
use dsh_core::session::{ErrorCode, Failure};
use dsh_core::world::Processes;
use serde::Deserialize;

pub(crate) const HOW_TO_WIDEN: &str = "If the task needs that, repeat the call with `sandbox_permissions` and a `justification`, and the user is asked.";

/// What a tool does in its world.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Uses {
    Files,
    Commands,
}

pub(crate) fn own_mode(agent: &LocalAgent) -> Result<Mode> {
    Ok(agent.context().get::<Sandbox>().ok_or("no plugin provides `sandbox`")?.mode(agent))
}

impl Uses {
    /// The mode that `call` is to run in, and why that needs approval if it does.
    async fn mode_for(self, call: &Call) -> Result<(Mode, Option<String>)> {
        let (arguments, mut mode, mut reasons) =
            (call.arguments(), own_mode(call.agent())?, Vec::new());
        if let Some(wider) =
            Mode::deserialize(&arguments["sandbox_permissions"]).ok().filter(|it| *it > mode)
        {
            let why = arguments["justification"].as_str().unwrap_or_default();
            reasons.push(format!(
                "it is to run as `{wider}`, and not `{mode}`. The model says: {why:?}"
            ));
            mode = wider;
        }
        let processes = call.agent().context().get::<dyn Processes>();
        if let Some(processes) =
            processes.filter(|_| self == Self::Commands && mode != Mode::FullAccess)
            && let Err(why) = processes.can_confine().await
        {
            reasons.push(format!("it would run with no sandbox, since {why}"));
            mode = Mode::FullAccess;
        }
        Ok((mode, (!reasons.is_empty()).then(|| reasons.join("\n"))))
    }

    /// Makes `tool` ask for what [`workspace`](Self::workspace) needs.
    pub(crate) fn guard(self, tool: Tool) -> Tool {
        let may_widen = tool.schema().parameters["properties"].get("sandbox_permissions").is_some();
        tool.policy(move |call: Call| async move {
            let arguments = call.arguments();
            let wider = Mode::deserialize(&arguments["sandbox_permissions"])
                .is_ok_and(|wanted| own_mode(call.agent()).is_ok_and(|own| wanted > own));
            let justified =
                arguments["justification"].as_str().is_some_and(|why| !why.trim().is_empty());
            Ok(match self.mode_for(&call).await?.1 {
                _ if wider && !may_widen => Verdict::deny("this tool has no `sandbox_permissions`"),
                _ if wider && !justified => {
                    Verdict::deny("`sandbox_permissions` needs a `justification`")
                }
                Some(reason) => Verdict::Ask(reason),
                None => Verdict::Allow,
            })
        })
    }

    pub(crate) async fn workspace(self, call: &Call) -> Result<Workspace> {
        match self.mode_for(call).await? {
            (_, Some(_)) if !call.is_approved() => Err(unapproved()),
            (mode, _) => Workspace::in_mode(call.agent(), mode).await,
        }
    }
}

/// For a call whose sandbox was narrowed after the policies had seen it.
pub(crate) fn unapproved() -> Error {
    Failure::new(
        ErrorCode::Denied,
        "The sandbox has just changed, so the call did not run. Try it again.",
    )
    .into()
}
