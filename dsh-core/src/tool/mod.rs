//! Tools, and the pipeline that every call passes.
//!
//! | Stage | Listeners may |
//! |---|---|
//! | [`PreExecute`] | allow, ask or deny; the strictest wins |
//! | [`Asking`] | answer an approval or a tool's question at once; otherwise the turn parks |
//! | [`Guard`] | deny, which nothing overrides |
//! | [`Execute`] | wrap the body, or answer in its place |
//! | [`PostExecute`] | change or block the output, or add context |
//! | [`Finished`] | observe the result |
//!
//! No stage can change the arguments. An unknown tool, bad arguments, a denial, an error and a panic
//! each become a result that the model can act on, and the turn goes on.
//!
//! Calls run one at a time unless their tools are [parallel](Tool::parallel). Only bodies overlap:
//! the other stages, and the results in the history, follow the model's order.
//!
//! ```
//! use dsh_core::prelude::*;
//!
//! async fn read_only_mode(ctx: Context) -> Result<()> {
//!     ctx.on(|call: PreExecute| async move {
//!         Ok(if call.is_read_only() { Verdict::Allow } else { Verdict::deny("changes are off") })
//!     });
//!     Ok(())
//! }
//! ```

mod ask;
pub(crate) mod batch;
mod call;
mod definition;
mod events;
mod inner;
pub(crate) mod name;
mod output;
mod pipeline;
pub(crate) mod signature;
pub(crate) mod spill;

use std::sync::Arc;

use cordis::{Context, Effect, EffectKind, Event, Fiber, Registered, Registry, Result};
use dsh_session::ToolSchema;

pub use call::{Call, FromCall, State, With};
pub use definition::{IntoTool, NoArgs, Tool, ToolFn};
pub use events::{Asking, Execute, Finished, Guard, PostExecute, PreExecute, Verdict};
pub use inner::{InnerCalls, Returned};
pub use name::legal_name;
pub use output::{IntoToolOutput, ToolOutput};

use crate::{LocalAgent, SetupError};

const LIST_LABEL: &str = "tool list";

/// The registry of tools. An agent sees its own, then its preset's, then the global ones.
#[cordis::service(name = "tools")]
#[derive(Debug)]
pub struct Tools {
    registry: Registry<Tool>,
    /// Holds the reader of spilled output, which no list hides.
    built_in: Registry<Tool>,
}

/// Plugin: provides [`Tools`], with no tool yet.
///
/// # Errors
/// If the service is provided already.
pub async fn tools(ctx: Context) -> Result<()> {
    let tools = Tools { registry: Registry::new("tool"), built_in: Registry::new("built-in tool") };
    tools.built_in.insert(&ctx, spill::READER, spill::reader())?;
    ctx.provide(Arc::new(tools))?;
    Ok(())
}

/// Whether a plugin, or one that it mounted, has a say in which calls run or what they return. A
/// preset doesn't count: its agents go with it.
pub(crate) fn is_policy(fiber: &Fiber) -> bool {
    let stages = [PreExecute::NAME, Guard::NAME, Execute::NAME, PostExecute::NAME];
    let mut effects = vec![fiber.effects()];
    while let Some(siblings) = effects.pop() {
        if siblings.iter().any(crate::Preset::is_registered_by) {
            continue;
        }
        for effect in siblings {
            let listens = matches!(effect.kind, EffectKind::Listener { event, .. } if stages.contains(&event));
            if listens || [LIST_LABEL, crate::sandbox::POLICY_LABEL].contains(&&*effect.label) {
                return true;
            }
            effects.extend(effect.child.iter().map(Fiber::effects).chain([effect.adopted]));
        }
    }
    false
}

impl Tools {
    /// Offers `tool` to the agents in the scope of `ctx`, from their next step. When the effect is
    /// undone, calls in flight may finish.
    ///
    /// # Errors
    /// If its name or schema is one that providers refuse, or that scope has a tool of its name.
    #[track_caller]
    pub fn register(&self, ctx: &Context, tool: impl IntoTool) -> Result<Effect, SetupError> {
        let tool = tool.into_tool();
        tool.check().map_err(SetupError::Invalid)?;
        let schema = tool.schema().clone();
        Ok(self.registry.insert(ctx, &schema.name, tool)?)
    }

    /// Narrows the tools that the scope of `ctx` inherits to `names`. Its own tools stay, and
    /// several lists intersect.
    #[track_caller]
    pub fn allow(&self, ctx: &Context, names: impl IntoIterator<Item: Into<String>>) -> Effect {
        self.registry.allow(ctx, names).label(LIST_LABEL)
    }

    /// Like [`allow`](Self::allow), but hides `names` and leaves the rest.
    #[track_caller]
    pub fn deny(&self, ctx: &Context, names: impl IntoIterator<Item: Into<String>>) -> Effect {
        self.registry.deny(ctx, names).label(LIST_LABEL)
    }

    /// The tools that the scope of `ctx` sees, by name.
    pub fn schemas(&self, ctx: &Context) -> Vec<Arc<ToolSchema>> {
        self.registry.list(ctx).iter().map(|tool| tool.schema().clone()).collect()
    }

    /// The tools that a step of `agent` offers: those of its scope, and `read_output` once there is something to read.
    pub fn offered(&self, agent: &LocalAgent) -> Vec<Arc<ToolSchema>> {
        let mut tools = self.schemas(agent.context());
        if spill::has_spills(agent.session()) && tools.iter().all(|it| it.name != spill::READER) {
            tools.extend(self.find(agent.context(), spill::READER).map(|it| it.schema().clone()));
        }
        tools
    }

    fn find(&self, ctx: &Context, name: &str) -> Option<Registered<Tool>> {
        self.registry.get(ctx, name).or_else(|| self.built_in.get(ctx, name))
    }
}
